//! Applies `statement_timeout` to the work of a commit, for `txn::transaction`. Postgres stops its
//! timer before it commits, so a commit that waits for other nodes would otherwise ignore the
//! setting.

use std::ffi::c_int;

use pgrx::pg_sys::{self, TimestampTz};

/// The timer's number in the enum `TimeoutId`, in `utils/timeout.h`.
const STATEMENT_TIMEOUT: c_int = 3;

unsafe extern "C-unwind" {
    fn enable_timeout_at(id: c_int, time: TimestampTz);
    fn disable_timeout(id: c_int, keep_indicator: bool);
    fn get_timeout_active(id: c_int) -> bool;
    fn get_timeout_finish_time(id: c_int) -> TimestampTz;
}

struct Running;

impl Drop for Running {
    fn drop(&mut self) {
        // SAFETY: every backend has registered this timer. Its indicator is kept, so that a pending
        // cancel is reported as a timeout.
        unsafe { disable_timeout(STATEMENT_TIMEOUT, true) };
    }
}

/// Runs `work` with the time that the last statement had left.
pub fn within_statement_timeout<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: every backend has registered this timer, and these calls raise no error.
    let running = unsafe {
        // The timer is still running during a procedure's COMMIT.
        (pg_sys::StatementTimeout > 0 && !get_timeout_active(STATEMENT_TIMEOUT)).then(|| {
            let now = pg_sys::GetCurrentTimestamp();
            let latest = now + i64::from(pg_sys::StatementTimeout) * 1000;
            // A deadline that passed without firing was used up by the client before it sent Sync,
            // so the commit gets a full timeout.
            let left = Some(get_timeout_finish_time(STATEMENT_TIMEOUT)).filter(|&end| end > now);
            enable_timeout_at(STATEMENT_TIMEOUT, left.unwrap_or(latest).min(latest));
            Running
        })
    };
    let result = work();
    if running.is_some() {
        drop(running);
        // A cancel that came at the last moment must not be left for whatever runs next.
        pgrx::check_for_interrupts!();
    }
    result
}
