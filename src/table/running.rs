//! Which statements are changing a collection's table right now, innermost last. The access method's
//! callbacks are told only the table, and find the rest here.
//!
//! A row may come without an id, which is then generated or derived. But the executor checks the
//! primary key's `NOT NULL` before it hands the row over. So while a statement is listed, that check
//! is switched off in this process's description of the table.

use std::cell::{Cell, RefCell};

use pgrx::pg_sys::{self, Relation};

use super::feed::Feed;
use super::method;
use super::modify::Modify;
use crate::pg::xact::{self, TransactionEvent};

/// It lives in its statement's memory context.
pub struct Running {
    pub table: Relation,
    /// A `COPY` has none until its first row, so that a restore can load no rows into a table that is
    /// no collection's yet.
    pub modify: Option<Modify>,
    pub feed: Option<Feed>,
    /// The function of the `ModifyTable` node that ours has replaced.
    pub wrapped: pg_sys::ExecProcNodeMtd,
}

#[derive(Clone, Copy)]
struct Entry {
    subtransaction: u32,
    table: Relation,
    statement: *mut Running,
}

thread_local! {
    static STACK: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
    static IS_LISTENING: Cell<bool> = const { Cell::new(false) };
}

/// Lists the statement while `work` runs. It has nothing to drop, so an error may jump over it, and
/// the abort then takes the statement off the list.
///
/// # Safety
/// The statement is live, and its table stays open.
pub unsafe fn during<T>(statement: *mut Running, work: impl FnOnce() -> T) -> T {
    // SAFETY: the caller's promise. The callback lives as long as the process.
    unsafe {
        if !IS_LISTENING.replace(true) {
            pg_sys::CacheRegisterRelcacheCallback(Some(on_rebuilt_table), 0.into());
        }
        let entry =
            Entry { subtransaction: xact::subtransaction(), table: (*statement).table, statement };
        STACK.with_borrow_mut(|stack| stack.push(entry));
        check_nulls(entry.table, false);
        let result = work();
        STACK.with_borrow_mut(Vec::pop);
        check_nulls(entry.table, true);
        allow_null_ids();
        result
    }
}

/// Call it after the statement's last row.
#[pgrx::pg_guard]
pub unsafe extern "C-unwind" fn finish(statement: *mut Running) {
    // SAFETY: callers pass a live statement.
    unsafe { &mut (*statement).modify }.iter_mut().for_each(Modify::finish);
}

pub fn on_event(event: TransactionEvent) {
    let first_aborted = match event {
        TransactionEvent::Aborted => 0,
        TransactionEvent::SavepointRolledBack(id) => id,
        _ => return,
    };
    STACK.with_borrow_mut(|stack| stack.retain(|entry| entry.subtransaction < first_aborted));
}

/// The innermost statement.
pub fn innermost() -> Option<*mut Running> {
    STACK.with_borrow(|stack| Some(stack.last()?.statement))
}

/// Whether the innermost statement reads its plan's rows in batches.
pub fn is_read_ahead() -> bool {
    // SAFETY: a listed statement is live.
    innermost().is_some_and(|statement| unsafe { (*statement).feed.is_some() })
}

/// The state of the statement that is changing `table`. Raises an error if something else does so,
/// such as a subscription, a rewrite or `CREATE TABLE AS`.
///
/// # Safety
/// The table is open. The result is dropped before the callback that asks returns.
pub unsafe fn modify<'s>(table: Relation) -> &'s mut Modify {
    // SAFETY: the caller's promise, and a listed statement is live.
    unsafe {
        let statement = innermost().filter(|&it| (*it).table == table);
        let statement = statement.unwrap_or_else(|| method::refuse("this way of writing rows"));
        (*statement).modify.get_or_insert_with(|| Modify::of_copy(table))
    }
}

extern "C-unwind" fn on_rebuilt_table(_argument: pg_sys::Datum, _table: pg_sys::Oid) {
    allow_null_ids();
}

fn allow_null_ids() {
    // SAFETY: a listed table is open.
    STACK.with_borrow(|stack| stack.iter().for_each(|it| unsafe { check_nulls(it.table, false) }));
}

unsafe fn check_nulls(table: Relation, is_checked: bool) {
    // SAFETY: callers pass an open table. It has no constraint but the id's `NOT NULL`.
    if let Some(constraints) = unsafe { (*(*table).rd_att).constr.as_mut() } {
        constraints.has_not_null = is_checked;
    }
}
