//! Keeps expected errors out of the server's log.

use std::cell::Cell;
use std::ffi::c_int;

use pgrx::PgSqlErrorCode::ERRCODE_LOCK_NOT_AVAILABLE;
use pgrx::{pg_guard, pg_sys};

thread_local! {
    static EARLIER_HOOK: Cell<Option<pg_sys::emit_log_hook_type>> = const { Cell::new(None) };
}

/// For the rest of a process that gives up on locks quickly, and whose work is then tried again. Its
/// client still gets the error.
pub fn omit_lock_timeouts() {
    #[pg_guard]
    extern "C-unwind" fn on_report(report: *mut pg_sys::ErrorData) {
        // SAFETY: the report is live, and a hook may turn this flag off. The earlier hook expects to be
        // called from this one, and only for what is logged.
        unsafe {
            if (*report).sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE as c_int
                && (*report).elevel == pg_sys::PGERROR as c_int
            {
                (*report).output_to_server = false;
            } else if let Some(hook) = EARLIER_HOOK.get().flatten() {
                pg_sys::ffi::pg_guard_ffi_boundary(|| hook(report));
            }
        }
    }
    if EARLIER_HOOK.get().is_none() {
        // SAFETY: a backend is single-threaded, and the hook lives as long as it does.
        unsafe {
            EARLIER_HOOK.set(Some(pg_sys::emit_log_hook));
            pg_sys::emit_log_hook = Some(on_report);
        }
    }
}
