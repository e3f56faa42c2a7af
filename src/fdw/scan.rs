//! Runs a scan.

use std::cell::Cell;

use pgrx::pg_sys::{self, ExprState, ForeignScanState};
use pgrx::{IntoDatum, PgMemoryContexts, pg_guard};
use ring_core::coordinator::scan::Scan;
use ring_core::merge::Document;
use ring_core::placement::Key;
use ring_core::quorum::Level;
use ring_core::state::CollectionId;
use ring_core::write_set::Mark;

use super::choice::{Choice, refuse_full_scan};
use super::nodes::{items, printed};
use super::plan::Plan;
use super::row;
use crate::pg::jsonb::Jsonb;
use crate::session::{document, transaction};
use crate::settings;
use crate::store::catalog::Found;

pub struct Execution {
    pub collection: Found,
    pub level: Level,
    pub plan: Plan,
    /// As the plan describes them.
    values: Vec<*mut ExprState>,
    /// Whether the statement changes the rows that this finds.
    is_target: bool,
    began: Mark,
    scan: Option<Scan>,
}

impl Execution {
    /// # Safety
    /// [`begin`] has run for this live node.
    pub unsafe fn of<'n>(node: *mut ForeignScanState) -> &'n mut Execution {
        // SAFETY: the caller's promise.
        unsafe { &mut *(*node).fdw_state.cast() }
    }
}

/// Which document was read, and at what level.
pub type Reading = (CollectionId, Key, Level);

thread_local! {
    /// What was committed under the last row found for changing. Unless a join has buffered rows,
    /// that is the next to be updated, which then needs no read of its own.
    pub static LAST_TARGET: Cell<Option<(Reading, Option<Document>)>> = const { Cell::new(None) };
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin(node: *mut ForeignScanState, _flags: i32) {
    // SAFETY: the executor passes its live node, with the table open and our plan in it. The query's
    // context outlives the node, and drops the state even on an error.
    unsafe {
        let (state, planned) =
            ((*node).ss.ps.state, (*node).ss.ps.plan.cast::<pg_sys::ForeignScan>());
        let is_target = pg_sys::ExecRelationIsTargetRelation(state, (*planned).scan.scanrelid);
        let execution = Execution {
            collection: row::collection_of((*node).ss.ss_currentRelation),
            level: if is_target {
                settings::write_level().max(Level::One)
            } else {
                settings::read_level()
            },
            plan: Plan::of(planned),
            values: items(pg_sys::ExecInitExprList((*planned).fdw_exprs, node.cast())),
            is_target,
            began: transaction::mark(),
            scan: None,
        };
        (*node).fdw_state =
            PgMemoryContexts::For((*state).es_query_cxt).leak_and_drop_on_delete(execution).cast();
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn next_row(
    node: *mut ForeignScanState,
) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: the executor passes its live node, and `begin` checked the slot's columns. The values
    // are in the per-row context, which the executor resets only when it wants the next row.
    unsafe {
        let (execution, slot) = (Execution::of(node), (*node).ss.ss_ScanTupleSlot);
        if execution.scan.is_none() {
            execution.scan = Some(start(execution, (*node).ss.ps.ps_ExprContext));
        }
        let Some(found) = execution.scan.as_mut().and_then(document::next_row) else {
            row::clear(slot);
            return slot;
        };
        if execution.is_target {
            LAST_TARGET.set(Some((
                (execution.collection.id, found.key, execution.level),
                found.committed,
            )));
        }
        let doc = if execution.plan.needs_doc { Jsonb(found.content).into_datum() } else { None };
        row::store(slot, found.key.id, doc);
        slot
    }
}

/// Values may come from a join's outer row, so they are worked out at each start.
unsafe fn start(execution: &Execution, context: *mut pg_sys::ExprContext) -> Scan {
    let Execution { collection, level, plan, values, began, .. } = execution;
    // SAFETY: this is what ExecEvalExpr does, with the node's own expressions and context.
    let evaluate = |&value: &*mut ExprState| unsafe {
        let (run, mut is_null) = ((*value).evalfunc.expect("an expression is ready to run"), false);
        let datum = pg_sys::ffi::pg_guard_ffi_boundary(|| run(value, context, &raw mut is_null));
        printed((!is_null).then_some(datum), pg_sys::exprType((*value).expr.cast()))
    };
    let choice = Choice::new(collection, plan, values.iter().map(evaluate).collect());
    if choice.is_full_scan() && !settings::allow_full_scan() {
        refuse_full_scan(collection);
    }
    let mut scan = Scan::new(collection.id, *level, choice.spans, *began);
    scan.committed.filter = choice.filter;
    scan
}

#[pg_guard]
pub unsafe extern "C-unwind" fn restart(node: *mut ForeignScanState) {
    // SAFETY: the executor passes its live node.
    unsafe { Execution::of(node).scan = None };
}

/// A scan holds nothing open on any node.
#[pg_guard]
pub extern "C-unwind" fn end(_node: *mut ForeignScanState) {
    LAST_TARGET.take();
}
