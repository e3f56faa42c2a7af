//! The custom scan's path, plan node and executor node, as Postgres knows them.

use std::ffi::CStr;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, CustomScanState, List, NodeTag, RelOptInfo, ScanState, TupleTableSlot};

use super::execution::{self, Execution};
use super::{explain, plan};
use crate::pg::nodes::{Callbacks, has_row, new_node};

const NAME: &CStr = c"Ring";

static PATH: Callbacks<pg_sys::CustomPathMethods> = Callbacks(pg_sys::CustomPathMethods {
    CustomName: NAME.as_ptr(),
    PlanCustomPath: Some(plan::make_plan),
    ReparameterizeCustomPathByChild: None,
});

pub static SCAN: Callbacks<pg_sys::CustomScanMethods> = Callbacks(pg_sys::CustomScanMethods {
    CustomName: NAME.as_ptr(),
    CreateCustomScanState: Some(new_state),
});

static EXECUTION: Callbacks<pg_sys::CustomExecMethods> = Callbacks(pg_sys::CustomExecMethods {
    CustomName: NAME.as_ptr(),
    BeginCustomScan: Some(execution::begin),
    ExecCustomScan: Some(run),
    EndCustomScan: Some(execution::end),
    ReScanCustomScan: Some(execution::restart),
    ExplainCustomScan: Some(explain::explain_scan),
    // SAFETY: all zeros means that no callback is set.
    ..unsafe { std::mem::zeroed() }
});

unsafe extern "C-unwind" {
    /// Without pgrx's guard, so that the errors of a query's expressions never pass through it.
    fn ExecScan(
        node: *mut ScanState,
        next: pg_sys::ExecScanAccessMtd,
        recheck: pg_sys::ExecScanRecheckMtd,
    ) -> *mut TupleTableSlot;
}

#[repr(C)]
pub struct State {
    node: CustomScanState,
    pub execution: *mut Execution,
}

#[derive(Clone, Copy)]
pub struct Estimate {
    pub rows: f64,
    pub startup: f64,
    pub total: f64,
}

/// Offers an unordered path for `rel`.
///
/// # Safety
/// `rel` is live, `parameters` is null or made for it, and `private` is a list of nodes.
pub unsafe fn add_path(
    rel: *mut RelOptInfo,
    parameters: *mut pg_sys::ParamPathInfo,
    Estimate { rows, startup, total }: Estimate,
    private: *mut List,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let path = pg_sys::Path {
            type_: NodeTag::T_CustomPath,
            pathtype: NodeTag::T_CustomScan,
            parent: rel,
            pathtarget: (*rel).reltarget,
            param_info: parameters,
            rows,
            startup_cost: startup,
            total_cost: total,
            ..Default::default()
        };
        let custom = new_node(pg_sys::CustomPath {
            path,
            flags: pg_sys::CUSTOMPATH_SUPPORT_PROJECTION,
            custom_private: private,
            methods: &raw const PATH.0,
            ..Default::default()
        });
        pg_sys::add_path(rel, custom.cast());
    }
}

/// The plan node that gives `targets` for the rows that pass `filters`. The rest of it is `scan`.
pub fn new_plan(
    targets: *mut List,
    filters: *mut List,
    table: pg_sys::Index,
    mut scan: pg_sys::CustomScan,
) -> *mut pg_sys::Plan {
    let plan = &mut scan.scan.plan;
    (plan.type_, plan.targetlist, plan.qual) = (NodeTag::T_CustomScan, targets, filters);
    scan.scan.scanrelid = table;
    (scan.flags, scan.methods) = (pg_sys::CUSTOMPATH_SUPPORT_PROJECTION, &raw const SCAN.0);
    new_node(scan).cast()
}

#[pg_guard]
extern "C-unwind" fn new_state(_plan: *mut pg_sys::CustomScan) -> *mut pg_sys::Node {
    let mut node = CustomScanState { methods: &raw const EXECUTION.0, ..Default::default() };
    node.ss.ps.type_ = NodeTag::T_CustomScanState;
    new_node(State { node, execution: std::ptr::null_mut() }).cast()
}

/// It has no guard and nothing to drop, so that an error jumps over it and stays as it was raised.
unsafe extern "C-unwind" fn run(node: *mut CustomScanState) -> *mut TupleTableSlot {
    // SAFETY: the executor passes its live node, and `ExecScan` returns null or a slot.
    unsafe {
        let scan = || ExecScan(node.cast(), Some(execution::next_row), Some(execution::recheck));
        let slot = super::culprit::watching(node, scan);
        if let Some(images) = Execution::of(node).images.as_ref().filter(|_| has_row(slot)) {
            images.keep_offered();
        }
        slot
    }
}
