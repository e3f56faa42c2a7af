//! Reports any error of a commit that has already sent its writes as `40003` (in doubt). With its
//! original code, the client would assume that nothing was written. `txn::transaction` turns this
//! on around each commit that has writes or declarations.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use pgrx::{PgSqlErrorCode, pg_sys};

use super::xact::SQLSTATE_CLASS;

/// Between `begin` and `end`, and while `exposed` is set, every error in this process is reported
/// as `40003`.
///
/// A commit can still fail after our callback has sent its writes: by a cancel, or in Postgres's
/// own last steps, where none of our code is on the stack. Only an error context callback sees them
/// all.
pub struct DoubtWatch {
    /// Set once another node may have received part of the commit.
    pub exposed: Cell<bool>,
    frame: Cell<pg_sys::ErrorContextCallback>,
}

thread_local! {
    pub static DOUBT: DoubtWatch = const {
        let frame = pg_sys::ErrorContextCallback { previous: null_mut(), callback: Some(restate_error), arg: null_mut() };
        DoubtWatch { exposed: Cell::new(false), frame: Cell::new(frame) }
    };
}

impl DoubtWatch {
    /// Pushes the callback. Call this directly from the handler of
    /// [`super::xact::TransactionEvent::PreCommit`], and call [`Self::end`] on commit and on abort.
    pub fn begin(&self) {
        // SAFETY: the frame is thread-local, so it lives as long as the process. Code that catches
        // an error restores `error_context_stack`, which unlinks the frame before the older frames
        // that it points to are gone. So every frame on the stack is live.
        unsafe {
            // Pushing the frame a second time would make the stack a cycle.
            let mut pushed = pg_sys::error_context_stack;
            while !pushed.is_null() {
                if pushed == self.frame.as_ptr() {
                    return;
                }
                pushed = (*pushed).previous;
            }
            (*self.frame.as_ptr()).previous = pg_sys::error_context_stack;
            pg_sys::error_context_stack = self.frame.as_ptr();
        }
    }

    /// Pops the callback, clears `exposed`, and returns whether that was set.
    pub fn end(&self) -> bool {
        // SAFETY: if the frame is still on top, nothing has unwound, so the one below it is live.
        unsafe {
            if pg_sys::error_context_stack == self.frame.as_ptr() {
                pg_sys::error_context_stack = self.frame.get().previous;
            }
        }
        self.exposed.take()
    }
}

unsafe extern "C-unwind" fn restate_error(_: *mut c_void) {
    unsafe extern "C-unwind" {
        fn geterrcode() -> c_int;
        fn errcode(code: c_int) -> c_int;
        fn set_errcontext_domain(domain: *const c_char) -> c_int;
        fn errcontext_msg(format: *const c_char, ...) -> c_int;
    }
    // SAFETY: Postgres calls this while it builds a report, which is when these calls are valid.
    unsafe {
        let class = geterrcode() & SQLSTATE_CLASS;
        let is_error = class != 0 && class != PgSqlErrorCode::ERRCODE_WARNING as c_int;
        if is_error && DOUBT.with(|doubt| doubt.exposed.get()) {
            errcode(PgSqlErrorCode::ERRCODE_T_R_STATEMENT_COMPLETION_UNKNOWN as c_int);
            set_errcontext_domain(null());
            errcontext_msg(c"committing documents, any of which may have been written".as_ptr());
        }
    }
}
