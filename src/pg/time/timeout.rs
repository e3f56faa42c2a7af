//! `statement_timeout` for the work of a commit, before which Postgres stops its timer.

use std::ffi::c_int;

use pgrx::pg_sys::{self, TimestampTz};

/// Its place in `TimeoutId`, of `utils/timeout.h`.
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
        // SAFETY: every backend has registered this timer. The indicator words a pending cancel.
        unsafe { disable_timeout(STATEMENT_TIMEOUT, true) };
    }
}

/// Gives `work` what the last statement has left of its time.
pub fn within_statement_timeout<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: every backend has registered this timer, and these calls raise no error.
    let running = unsafe {
        // It still runs under a procedure's COMMIT.
        (pg_sys::StatementTimeout > 0 && !get_timeout_active(STATEMENT_TIMEOUT)).then(|| {
            let now = pg_sys::GetCurrentTimestamp();
            let latest = now + i64::from(pg_sys::StatementTimeout) * 1000;
            // If it has passed without firing, the client took that time before it sent Sync.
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
