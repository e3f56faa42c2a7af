//! Names the document whose value made a scan's condition or column throw.
//!
//! Postgres works those out after our callback has returned. So the plan node's own function is
//! wrapped, to keep an error context in place around both.

use std::cell::Cell;
use std::ffi::{CString, c_void};

use pgrx::pg_guard;
use pgrx::pg_sys::{self, ForeignScanState, Oid, PlanState, TupleTableSlot};

use super::scan::Execution;
use crate::pg::errors;
use crate::pg::role::{self, Privilege};

pub struct Culprit {
    /// The document that is being worked on.
    pub id: Cell<Option<uuid::Uuid>>,
    wrapped: pg_sys::ExecProcNodeMtd,
}

impl Culprit {
    /// # Safety
    /// The node is being initialized, and gets an [`Execution`] that holds the result.
    pub unsafe fn watch(node: *mut ForeignScanState, table: Oid) -> Culprit {
        // SAFETY: the caller's promise. Postgres adds its own wrappers once the node is initialized.
        let function = unsafe { &mut (*node).ss.ps.ExecProcNode };
        let wrapped = *function;
        // Whoever reads through a view must not learn the ids that it hides.
        if role::has(table, Privilege::Select) {
            *function = Some(run);
        }
        Culprit { id: Cell::new(None), wrapped }
    }
}

/// It has no guard and nothing to drop, so that an error jumps over it and stays as it was raised.
unsafe extern "C-unwind" fn run(node: *mut PlanState) -> *mut TupleTableSlot {
    // SAFETY: the executor passes its live node. Whoever catches an error restores the stack of frames.
    unsafe {
        let Culprit { id, wrapped } = &Execution::of(node.cast()).culprit;
        id.set(None);
        let wrapped = wrapped.unwrap_unchecked();
        let previous = pg_sys::error_context_stack;
        let mut frame =
            pg_sys::ErrorContextCallback { previous, callback: Some(name), arg: node.cast() };
        pg_sys::error_context_stack = &raw mut frame;
        let slot = wrapped(node);
        pg_sys::error_context_stack = previous;
        slot
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn name(node: *mut c_void) {
    // SAFETY: Postgres calls this while it builds a report, with the node that is running.
    unsafe {
        let Execution { collection, culprit, .. } = Execution::of(node.cast());
        if let Some(id) = culprit.id.get().filter(|_| errors::is_data_exception()) {
            let line = format!("document {id} of collection {:?}", collection.name.to_string());
            errors::add_context(&CString::new(line).unwrap_or_default());
        }
    }
}
