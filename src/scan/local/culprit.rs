//! Names the document whose value made a condition, a column or an aggregate of a local plan throw.
//!
//! An error context stays in place while a scan of a heap runs, or an aggregate that takes all of its
//! rows straight from one. A parallel worker's errors name none.

use std::cell::RefCell;
use std::ffi::c_void;

use pgrx::pg_sys::{self, EState, NodeTag, PlanState, QueryDesc, ScanState, TupleTableSlot};
use pgrx::{PgMemoryContexts, pg_guard};

use super::sources::Source;
use crate::pg::nodes::has_row;
use crate::pg::role::{self, Privilege};
use crate::scan::culprit;
use crate::storage::catalog::{self, Found};
use crate::storage::copies::ID_COLUMN;
use crate::table::row;

thread_local! {
    /// Each statement that is running, with the heaps whose documents it may name.
    static NAMED: RefCell<Vec<(*mut EState, u32, Found)>> = const { RefCell::new(Vec::new()) };
}

/// Lives as long as a statement's state.
struct Registration(*mut EState);

impl Drop for Registration {
    fn drop(&mut self) {
        NAMED.with_borrow_mut(|named| named.retain(|it| it.0 != self.0));
    }
}

/// # Safety
/// The statement has started, with a plan that reads these sources.
pub unsafe fn watch(query: *mut QueryDesc, sources: &[Source]) {
    // SAFETY: the caller's promise. The query's context drops the registration even on an error.
    unsafe {
        let state = (*query).estate;
        PgMemoryContexts::For((*state).es_query_cxt).leak_and_drop_on_delete(Registration(state));
        // Whoever reads through a view must not learn the ids that it hides.
        for it in sources.iter().filter(|it| role::has(it.table.into(), Privilege::Select)) {
            let collection = catalog::collection_behind(it.table.into());
            NAMED.with_borrow_mut(|named| named.push((state, it.heap.table, collection)));
        }
        wrap((*query).planstate, std::ptr::null_mut());
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn wrap(node: *mut PlanState, context: *mut c_void) -> bool {
    // SAFETY: the walker passes live nodes. One that is timed keeps its own wrapper.
    unsafe {
        if heap_under(node).is_some() && (*node).instrument.is_null() {
            (*node).ExecProcNode = Some(run);
            return false;
        }
        pg_sys::planstate_tree_walker(node, Some(wrap), context)
    }
}

/// The scan of a heap whose current row is the one that the node works on.
unsafe fn heap_under(node: *mut PlanState) -> Option<*mut ScanState> {
    // SAFETY: callers pass a live node, which is cast only to the type that its tag names.
    unsafe {
        match (*node).type_ {
            NodeTag::T_AggState => {
                let strategy = (*node.cast::<pg_sys::AggState>()).aggstrategy;
                let takes_all = [pg_sys::AggStrategy::AGG_PLAIN, pg_sys::AggStrategy::AGG_HASHED];
                takes_all.contains(&strategy).then(|| heap_under((*node).lefttree))?
            }
            NodeTag::T_SeqScanState
            | NodeTag::T_IndexScanState
            | NodeTag::T_BitmapHeapScanState => {
                let number = (*(*node).plan.cast::<pg_sys::Scan>()).scanrelid as usize;
                let entries = &*(*(*node).state).es_range_table;
                let entry = (*entries.elements.add(number - 1)).ptr_value;
                super::heap::is_stand_in(&*entry.cast()).then_some(node.cast())
            }
            _ => None,
        }
    }
}

/// It has no guard and nothing to drop, so that an error jumps over it and stays as it was raised.
unsafe extern "C-unwind" fn run(node: *mut PlanState) -> *mut TupleTableSlot {
    // SAFETY: the executor passes a live node that `wrap` has chosen.
    unsafe {
        culprit::in_context(name, node.cast(), || (*node).ExecProcNodeReal.unwrap_unchecked()(node))
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn name(node: *mut c_void) {
    // SAFETY: Postgres calls this while it builds a report, with the node that is running. The slot has
    // a heap's columns.
    unsafe {
        let Some(scan) = heap_under(node.cast()).map(|scan| &*scan) else { return };
        let (slot, heap) = (scan.ss_ScanTupleSlot, (*scan.ss_currentRelation).rd_id.to_u32());
        NAMED.with_borrow(|named| {
            if let Some((.., collection)) =
                named.iter().find(|it| (it.0, it.1) == (scan.ps.state, heap))
                && has_row(slot)
                && let Some(id) = row::id_in(slot, ID_COLUMN as i16)
            {
                culprit::say(uuid::Uuid::from_bytes(*id.as_bytes()), collection);
            }
        });
    }
}
