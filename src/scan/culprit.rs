//! Names the document whose value made a scan's condition or column throw.
//!
//! Postgres works those out after our callback has returned the row. So an error context stays in
//! place around both.

use std::cell::Cell;
use std::ffi::{CString, c_void};

use pgrx::pg_guard;
use pgrx::pg_sys::{self, CustomScanState, Oid};
use ring_core::cluster::state::Collection;

use super::execution::Execution;
use crate::pg::errors;
use crate::pg::role::{self, Privilege};

pub struct Culprit {
    /// The document that is being worked on.
    pub id: Cell<Option<uuid::Uuid>>,
    /// Whoever reads through a view must not learn the ids that it hides.
    may_be_named: bool,
}

impl Culprit {
    pub fn new(table: Oid) -> Culprit {
        Culprit { id: Cell::new(None), may_be_named: role::has(table, Privilege::Select) }
    }
}

/// It has nothing to drop, so an error may jump over it.
///
/// # Safety
/// The node is live, and has its [`Execution`].
pub unsafe fn watching<T>(node: *mut CustomScanState, work: impl FnOnce() -> T) -> T {
    // SAFETY: the caller's promise.
    unsafe {
        Execution::of(node).culprit.id.set(None);
        in_context(name, node.cast(), work)
    }
}

/// Runs `work` under an error context. It has nothing to drop, so an error may jump over it.
///
/// # Safety
/// `callback` takes `arg`, which stays live.
pub unsafe fn in_context<T>(
    callback: unsafe extern "C-unwind" fn(*mut c_void),
    arg: *mut c_void,
    work: impl FnOnce() -> T,
) -> T {
    // SAFETY: the caller's promise. Whoever catches an error restores the stack of frames.
    unsafe {
        let previous = pg_sys::error_context_stack;
        let mut frame = pg_sys::ErrorContextCallback { previous, callback: Some(callback), arg };
        pg_sys::error_context_stack = &raw mut frame;
        let result = work();
        pg_sys::error_context_stack = previous;
        result
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn name(node: *mut c_void) {
    // SAFETY: Postgres calls this while it builds a report, with the node that is running.
    unsafe {
        let Execution { collection, culprit, .. } = Execution::of(node.cast());
        if let Some(id) = culprit.id.get().filter(|_| culprit.may_be_named) {
            say(id, collection);
        }
    }
}

/// # Safety
/// Postgres is building a report.
pub unsafe fn say(id: uuid::Uuid, collection: &Collection) {
    // SAFETY: the caller's promise.
    unsafe {
        if errors::is_data_exception() {
            let line = format!("document {id} of collection {:?}", collection.name.to_string());
            errors::add_context(&CString::new(line).unwrap_or_default());
        }
    }
}
