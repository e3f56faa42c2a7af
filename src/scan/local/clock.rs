//! The time by which a local plan tells which copies have expired. It stands still for each statement,
//! or one could find a document in one scan and miss it in the next. Under `REPEATABLE READ` it does so
//! for the transaction.

use std::cell::{OnceCell, RefCell};

use pgrx::pg_sys::{self, EState, QueryDesc, Snapshot};
use pgrx::{PgMemoryContexts, pg_extern};
use ring_core::document::version::Micros;

use crate::pg::{os, time, xact};

thread_local! {
    /// The local plans that have started, oldest first.
    static STARTED: RefCell<Vec<(*mut EState, Snapshot, Micros)>> = const { RefCell::new(Vec::new()) };
    /// A parallel worker serves one statement, and goes by its own first look.
    static IN_WORKER: OnceCell<Micros> = const { OnceCell::new() };
}

/// Lives as long as a statement's state.
struct Stopped(*mut EState);

impl Drop for Stopped {
    fn drop(&mut self) {
        STARTED.with_borrow_mut(|all| all.retain(|it| it.0 != self.0));
    }
}

/// # Safety
/// The statement has just started.
pub unsafe fn stop_for(query: *mut QueryDesc) {
    // SAFETY: the caller's promise. The query's context drops the entry even on an error.
    unsafe {
        let state = (*query).estate;
        PgMemoryContexts::For((*state).es_query_cxt).leak_and_drop_on_delete(Stopped(state));
        STARTED.with_borrow_mut(|all| all.push((state, (*state).es_snapshot, os::wall_clock())));
    }
}

/// A statement runs with its snapshot as the active one.
#[pg_extern]
fn copy_clock() -> i64 {
    if xact::promises_isolation() {
        return time::of_transaction() as i64;
    }
    // SAFETY: a function is called with a snapshot active, and the number is only read.
    let (active, is_worker) =
        unsafe { (pg_sys::GetActiveSnapshot(), pg_sys::ParallelWorkerNumber >= 0) };
    let started = STARTED.with_borrow(|all| all.iter().rfind(|it| it.1 == active).map(|it| it.2));
    let in_worker = || is_worker.then(|| IN_WORKER.with(|it| *it.get_or_init(os::wall_clock)));
    started.or_else(in_worker).unwrap_or_else(os::wall_clock) as i64
}
