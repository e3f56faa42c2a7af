//! The time by which a local plan tells which copies have expired. It stands still for each statement,
//! or one could find a document in one scan and miss it in the next. Under `REPEATABLE READ` it does so
//! from the transaction's first such statement on.

use std::cell::{Cell, RefCell};

use pgrx::pg_sys::{self, EState, QueryDesc, Snapshot};
use pgrx::{PgMemoryContexts, pg_extern};
use ring_core::document::version::Micros;

use crate::pg::{lock, os, xact};
use crate::runtime::settings;

thread_local! {
    /// The local plans that have started, oldest first.
    static STARTED: RefCell<Vec<(*mut EState, Snapshot, Micros)>> = const { RefCell::new(Vec::new()) };
    /// The transaction of the last, and its time.
    static LAST: Cell<Option<(u64, Micros)>> = const { Cell::new(None) };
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
    let kept = LAST.get().filter(|it| xact::promises_isolation() && it.0 == lock::own_number());
    let time = kept.map_or_else(os::wall_clock, |it| it.1);
    LAST.set(Some((lock::own_number(), time)));
    // SAFETY: the caller's promise. The query's context drops the entry even on an error.
    unsafe {
        let state = (*query).estate;
        PgMemoryContexts::For((*state).es_query_cxt).leak_and_drop_on_delete(Stopped(state));
        STARTED.with_borrow_mut(|all| all.push((state, (*state).es_snapshot, time)));
        if (*(*query).plannedstmt).parallelModeNeeded {
            settings::set_leaders_time(time);
        }
    }
}

/// A statement runs with its snapshot as the active one.
#[pg_extern]
fn copy_clock() -> i64 {
    // SAFETY: a function is called with a snapshot active, and the number is only read.
    let (active, is_worker) =
        unsafe { (pg_sys::GetActiveSnapshot(), pg_sys::ParallelWorkerNumber >= 0) };
    let started = STARTED.with_borrow(|all| all.iter().rfind(|it| it.1 == active).map(|it| it.2));
    started.or_else(|| is_worker.then(settings::leaders_time)).unwrap_or_else(os::wall_clock) as i64
}
