//! Stands between a `ModifyTable` node and the plan that gives it rows, and reads a batch of those
//! ahead. So what they need from other nodes takes one round trip, and not one for each row.
//!
//! A volatile function must see the changes to all earlier rows, so a statement that may call one
//! which reads a collection is not read ahead.

mod target;

use std::collections::VecDeque;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, HeapTuple, ModifyTableState, PlanState, TupleTableSlot};

use self::target::Target;
use super::modify::Modify;
use super::running::{self, Running};
use crate::pg::tuplestore::clear_slot;
use crate::pg::{self, nodes};
use crate::txn::document::NewDocument;
use crate::txn::locked_rows::{BATCH_BYTES, BATCH_ROWS};

pub struct Feed {
    /// The plan's own function.
    source: pg_sys::ExecProcNodeMtd,
    node: *mut ModifyTableState,
    most_rows: usize,
    rows: VecDeque<Row>,
    bytes: usize,
    has_ended: bool,
    /// The row that was given last, and the tuple that its values point into.
    slot: *mut TupleTableSlot,
    given: HeapTuple,
}

struct Row {
    tuple: HeapTuple,
    proposal: Option<NewDocument>,
    target: Option<Target>,
}

impl Feed {
    /// # Safety
    /// The node is initialized, and its [`Running`] gets the result.
    pub unsafe fn install(node: *mut ModifyTableState, may_look_ahead: bool) -> Feed {
        // SAFETY: the caller's promise. A virtual slot suits every expression on the plan's rows.
        unsafe {
            let plan = (*node).ps.lefttree;
            let source = (*plan).ExecProcNodeReal;
            pg_sys::ExecSetExecProcNode(plan, Some(next));
            let columns = pg_sys::ExecGetResultType(plan);
            Feed {
                source,
                node,
                most_rows: if may_look_ahead { BATCH_ROWS } else { 1 },
                rows: VecDeque::new(),
                bytes: 0,
                has_ended: false,
                slot: pg_sys::ExecInitExtraTupleSlot(
                    (*plan).state,
                    columns,
                    &raw const pg_sys::TTSOpsVirtual,
                ),
                given: std::ptr::null_mut(),
            }
        }
    }
}

/// It has no guard and nothing to drop, so that the plan's errors jump over it.
unsafe extern "C-unwind" fn next(plan: *mut PlanState) -> *mut TupleTableSlot {
    // SAFETY: only the node above calls this, while it is listed as running.
    unsafe {
        let statement = running::innermost().unwrap_unchecked();
        let Feed { source, ref rows, has_ended, .. } = *parts(statement).0;
        if rows.is_empty() && !has_ended {
            while hold(statement, source.unwrap_unchecked()(plan)) {}
        }
        give(statement)
    }
}

unsafe fn parts<'s>(statement: *mut Running) -> (&'s mut Feed, &'s mut Modify) {
    // SAFETY: callers pass a live statement that has a feed, and so has its state too.
    unsafe { (*statement).feed.as_mut().zip((*statement).modify.as_mut()).unwrap_unchecked() }
}

/// Adds the plan's row to the batch. Returns whether there is room for another.
#[pg_guard]
unsafe extern "C-unwind" fn hold(statement: *mut Running, slot: *mut TupleTableSlot) -> bool {
    // SAFETY: `next` passes a live statement, and what its plan returned. The rows of an `INSERT`
    // begin with the table's columns.
    unsafe {
        let (feed, modify) = parts(statement);
        feed.has_ended = !nodes::has_row(slot);
        if !feed.has_ended {
            let proposal = modify.on_conflict.is_some().then(|| modify.new_document(slot));
            let copy = (*(*slot).tts_ops).copy_heap_tuple.expect("every slot can be copied");
            let tuple = pg::in_context((*feed.slot).tts_mcxt, || {
                pg_sys::ffi::pg_guard_ffi_boundary(|| copy(slot))
            });
            feed.bytes +=
                (*tuple).t_len as usize + proposal.as_ref().map_or(0, |it| it.body.content.bytes());
            let target = Target::of(feed.node, slot);
            feed.bytes += target.as_ref().map_or(0, Target::bytes);
            feed.rows.push_back(Row { tuple, proposal, target });
        }
        if !feed.has_ended && feed.rows.len() < feed.most_rows && feed.bytes < BATCH_BYTES {
            return true;
        }
        feed.bytes = 0;
        false
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn give(statement: *mut Running) -> *mut TupleTableSlot {
    // SAFETY: `next` passes a live statement. Its tuples have the slot's columns, and the executor is
    // done with the last one.
    unsafe {
        let (feed, modify) = parts(statement);
        let slot = feed.slot;
        clear_slot(slot);
        look_ahead(&feed.rows, modify);
        let row = feed.rows.pop_front();
        let tuple = row.as_ref().map_or(std::ptr::null_mut(), |row| row.tuple);
        let last = std::mem::replace(&mut feed.given, tuple);
        if !last.is_null() {
            pg_sys::heap_freetuple(last);
        }
        if let Some(Row { tuple, proposal, target }) = row {
            target.into_iter().for_each(Target::recall);
            pg_sys::heap_deform_tuple(
                tuple,
                (*slot).tts_tupleDescriptor,
                (*slot).tts_values,
                (*slot).tts_isnull,
            );
            pg_sys::ExecStoreVirtualTuple(slot);
            proposal.into_iter().for_each(|new| modify.propose(slot, new));
        }
        slot
    }
}

/// Sees to it that what the first row needs is locked and read, along with that of those after it.
fn look_ahead(rows: &VecDeque<Row>, modify: &mut Modify) {
    let key_of = |row: &Row| row.proposal.as_ref().filter(|new| !new.is_fresh).map(|new| new.key);
    match rows.front() {
        Some(Row { target: Some(first), .. }) => {
            first.read_ahead(rows.iter().filter_map(|row| row.target.as_ref()));
        }
        Some(first) if key_of(first).is_some() => modify.look_ahead(rows.iter().filter_map(key_of)),
        _ => {}
    }
}
