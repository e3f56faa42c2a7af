//! Keeps expected errors out of the server's log. A client still gets every error.
//!
//! `api::peer` turns this on in peers' sessions, whose errors come at the rate of the whole
//! cluster's load and would flood the log.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use pgrx::PgSqlErrorCode::{
    ERRCODE_FEATURE_NOT_SUPPORTED, ERRCODE_LOCK_NOT_AVAILABLE,
    ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
};
use pgrx::{pg_guard, pg_sys};

thread_local! {
    static EARLIER_HOOK: Cell<Option<pg_sys::emit_log_hook_type>> = const { Cell::new(None) };
    static OMITS_REPEATS: Cell<bool> = const { Cell::new(false) };
    /// A hash of the last refusal's message. Storing the text would make the hook allocate.
    static LAST_REFUSAL: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Stops logging lock timeouts in this process. This suits a process that gives up on locks
/// quickly, and whose work is then retried.
fn omit_lock_timeouts() {
    if EARLIER_HOOK.get().is_none() {
        // SAFETY: only the main thread touches the hook variable, and the library is never
        // unloaded, so the function pointer stays valid.
        unsafe {
            EARLIER_HOOK.set(Some(pg_sys::emit_log_hook));
            pg_sys::emit_log_hook = Some(on_report);
        }
    }
}

/// As [`omit_lock_timeouts`], and also logs a repeated refusal only once. A node that cannot serve,
/// as between its restart and `ALTER EXTENSION`, refuses every batch from its peers with the same
/// message.
pub fn omit_lock_timeouts_and_repeated_refusals() {
    omit_lock_timeouts();
    OMITS_REPEATS.set(true);
}

#[pg_guard]
extern "C-unwind" fn on_report(report: *mut pg_sys::ErrorData) {
    // SAFETY: the report is live, its message is null or a C string, and Postgres allows a hook to
    // clear `output_to_server`. The previous hook gets the same report, inside a guard.
    unsafe {
        let message = (*report).message;
        let message = if message.is_null() { c"" } else { CStr::from_ptr(message) };
        if (*report).elevel == pg_sys::PGERROR as c_int && is_omitted((*report).sqlerrcode, message)
        {
            (*report).output_to_server = false;
        } else if let Some(hook) = EARLIER_HOOK.get().flatten() {
            pg_sys::ffi::pg_guard_ffi_boundary(|| hook(report));
        }
    }
}

fn is_omitted(code: c_int, message: &CStr) -> bool {
    let refusals = [ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, ERRCODE_FEATURE_NOT_SUPPORTED];
    if OMITS_REPEATS.get() && refusals.into_iter().any(|refusal| code == refusal as c_int) {
        let hash = Some(BuildHasherDefault::<DefaultHasher>::default().hash_one(message));
        return LAST_REFUSAL.replace(hash) == hash;
    }
    code == ERRCODE_LOCK_NOT_AVAILABLE as c_int
}
