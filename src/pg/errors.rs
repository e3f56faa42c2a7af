//! Preserves all fields of a Postgres error that unwinds through Rust. `scan`, `api` and `pg::spi`
//! use it around calls that may run a user's code.
//!
//! pgrx turns an error into a panic, and raises it again where the Rust call returns to Postgres.
//! In between it keeps only the message, the detail, the hint, and a SQLSTATE that it knows. So one
//! context callback saves the rest when the error is first raised, and another puts it back.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use pgrx::pg_sys::{self, ErrorContextCallback};
use pgrx::{PgSqlErrorCode, pg_guard};

use super::in_scratch;

unsafe extern "C-unwind" {
    fn errcode(code: c_int) -> c_int;
    fn set_errcontext_domain(domain: *const c_char) -> c_int;
    fn errcontext_msg(format: *const c_char, ...) -> c_int;
}

struct ErrorFields {
    /// `message` and `line` identify the error when it is raised again.
    message: Option<CString>,
    line: c_int,
    code: c_int,
    context: Option<CString>,
    names: [(u8, Option<CString>); 5],
    position: c_int,
    internal_query: Option<CString>,
    internal_position: c_int,
}

thread_local! {
    /// The saved fields of the error that is unwinding.
    static LOST: Cell<Option<ErrorFields>> = const { Cell::new(None) };
    /// The context frame that restores the fields. It is static because it must outlive our stack
    /// frames. The code that catches the error takes it off `error_context_stack`.
    static RESTORER: Cell<ErrorContextCallback> = const {
        Cell::new(ErrorContextCallback { previous: null_mut(), callback: Some(restore), arg: null_mut() })
    };
}

/// Runs `work`, which may run a user's code, so that its errors reach the client as they were
/// raised.
pub fn keeping_fields<T>(work: impl FnOnce() -> T) -> T {
    let last = Cell::new(None);
    // SAFETY: copies a pointer from a global that only this process's main thread touches.
    let previous = unsafe { pg_sys::error_context_stack };
    let mut frame = ErrorContextCallback {
        previous,
        callback: Some(note),
        arg: (&raw const last).cast_mut().cast(),
    };
    let _watch = ErrorWatch { previous, last: &last };
    // SAFETY: `_watch` is dropped before `frame` and `last`, also on unwinding, and unlinks the
    // frame. So Postgres never sees a dangling pointer.
    unsafe { pg_sys::error_context_stack = &raw mut frame };
    work()
}

struct ErrorWatch<'a> {
    previous: *mut ErrorContextCallback,
    last: &'a Cell<Option<ErrorFields>>,
}

impl Drop for ErrorWatch<'_> {
    fn drop(&mut self) {
        let restorer = RESTORER.with(Cell::as_ptr);
        // SAFETY: the earlier frames belong to callers, so they are live, and the restorer lives as
        // long as the process. It is pushed only if it is not on the stack, so no cycle forms.
        unsafe {
            pg_sys::error_context_stack = self.previous;
            let Some(fields) = self.last.take().filter(|_| std::thread::panicking()) else {
                return;
            };
            LOST.set(Some(fields));
            let mut frames =
                std::iter::successors(self.previous.as_ref(), |frame| frame.previous.as_ref());
            if !frames.any(|frame| std::ptr::eq(frame, restorer)) {
                (*restorer).previous = self.previous;
                pg_sys::error_context_stack = restorer;
            }
        }
    }
}

/// Adds a line to the `CONTEXT` of the report that is being built.
///
/// # Safety
/// The caller is an error context callback.
pub unsafe fn add_context(line: &CStr) {
    // SAFETY: the caller's promise. Postgres copies the text.
    unsafe {
        set_errcontext_domain(null());
        errcontext_msg(c"%s".as_ptr(), line.as_ptr());
    }
}

/// Whether the report that is being built is of SQLSTATE class 22, a data exception.
///
/// # Safety
/// The caller is an error context callback.
pub unsafe fn is_data_exception() -> bool {
    // SAFETY: the caller's promise.
    let class = unsafe { pg_sys::geterrcode() } & super::xact::SQLSTATE_CLASS;
    class == PgSqlErrorCode::ERRCODE_DATA_EXCEPTION as c_int
}

#[pg_guard]
unsafe extern "C-unwind" fn note(last: *mut c_void) {
    // SAFETY: Postgres calls this only as a context callback. The argument is the `Cell` that
    // `keeping_fields` keeps alive for as long as its frame is linked.
    unsafe {
        if let Some(fields) = of_current_error() {
            (*last.cast::<Cell<Option<ErrorFields>>>()).set(Some(fields));
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn restore(_argument: *mut c_void) {
    // SAFETY: Postgres calls this while it builds a report, and copies each string.
    unsafe {
        let Some(current) = of_current_error() else { return };
        // The saved error may have been handled, and a different one raised since.
        let is_same = |it: &ErrorFields| (&it.message, it.line) == (&current.message, current.line);
        let Some(lost) = LOST.take().filter(is_same) else { return };
        errcode(lost.code);
        lost.context.iter().for_each(|context| add_context(context));
        for (field, name) in &lost.names {
            if let Some(name) = name {
                pg_sys::err_generic_string((*field).into(), name.as_ptr());
            }
        }
        pg_sys::errposition(lost.position);
        pg_sys::internalerrquery(lost.internal_query.as_deref().map_or(null(), CStr::as_ptr));
        pg_sys::internalerrposition(lost.internal_position);
    }
}

/// The fields of the report that is being built. None for a notice or a warning.
///
/// # Safety
/// The caller is an error context callback.
unsafe fn of_current_error() -> Option<ErrorFields> {
    // SAFETY: the caller's promise. Each string is null or valid, and is copied before its context
    // goes.
    unsafe {
        if pg_sys::geterrcode() == PgSqlErrorCode::ERRCODE_SUCCESSFUL_COMPLETION as c_int {
            return None;
        }
        in_scratch(|| {
            let data = &*pg_sys::CopyErrorData();
            let copy = |text: *mut c_char| (!text.is_null()).then(|| CStr::from_ptr(text).into());
            (data.elevel >= pg_sys::PGERROR as c_int).then(|| ErrorFields {
                message: copy(data.message),
                line: data.lineno,
                code: data.sqlerrcode,
                context: copy(data.context),
                names: [
                    (pg_sys::PG_DIAG_SCHEMA_NAME, copy(data.schema_name)),
                    (pg_sys::PG_DIAG_TABLE_NAME, copy(data.table_name)),
                    (pg_sys::PG_DIAG_COLUMN_NAME, copy(data.column_name)),
                    (pg_sys::PG_DIAG_DATATYPE_NAME, copy(data.datatype_name)),
                    (pg_sys::PG_DIAG_CONSTRAINT_NAME, copy(data.constraint_name)),
                ],
                position: data.cursorpos,
                internal_query: copy(data.internalquery),
                internal_position: data.internalpos,
            })
        })
    }
}
