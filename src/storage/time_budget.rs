//! Bounds the time that one statement of a request takes, so that a costly filter, top-N or
//! aggregate cannot hold up a connection that many requests share. A row limit cannot do that: a
//! row's cost depends on its size, which compression hides, and on the expression.

use std::cell::Cell;
use std::time::Instant;

use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use pgrx::pg_extern;
use ring_core::coordinator::query::WORK_TIME;
use ring_core::ports::host::TimerKind;

use crate::runtime::{error, settings};

/// An expression that is true once the time is up.
pub(super) const IS_LATE: &str = "ring_store.is_late()";
/// A condition that raises a data error once the time is up, so that callers fall back as they do
/// for a bad value. In this form the planner expects nearly all rows to meet it, and so plans as it
/// would without it.
pub(super) const IN_TIME: &str = "ring_store.require_time() IS NOT NULL";

thread_local! {
    static FIRST_ROW_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Resets the budget for the next statement. The time counts from its first row, so that it always
/// gets past at least one.
pub(super) fn renew() {
    FIRST_ROW_AT.set(None);
}

#[pg_extern]
fn is_late() -> bool {
    let Some(first) = FIRST_ROW_AT.get() else {
        FIRST_ROW_AT.set(Some(Instant::now()));
        return false;
    };
    first.elapsed() >= settings::scaled(TimerKind::Patience, WORK_TIME)
}

#[pg_extern]
fn require_time() {
    if is_late() {
        error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "the request has used its time").raise();
    }
}
