//! The lowest layer: wrappers around Postgres, libpq and the operating system. All FFI except the
//! callbacks of tables and scans is here, and so is every difference between Postgres versions. It uses
//! `ring_core`'s types and no other layer of this crate.
//!
//! pgrx turns an error inside any `pg_sys` call into a panic, so these wrappers unwind like Rust.
//! Only a process's main thread may call Postgres, which is why its globals are used without locks.

pub mod analysis;
pub mod catalog;
pub mod channel;
pub mod compat;
pub mod conninfo;
pub mod ddl;
pub mod doubt;
pub mod errors;
pub mod guc;
pub mod heap;
pub mod indexed;
pub mod jsonb;
pub mod jsonb_size;
pub mod keyed;
pub mod libpq;
pub mod lock;
pub mod log;
pub mod nodes;
pub mod os;
pub mod permissions;
pub mod role;
pub mod shmem;
pub mod snapshot;
pub mod spi;
pub mod spill;
pub mod statement;
pub mod time;
pub mod tuplestore;
pub mod types;
pub mod wait;
pub mod worker;
pub mod xact;

use std::ffi::{CStr, CString, c_char};

use pgrx::pg_sys;

/// The pointers in a Postgres list.
///
/// # Safety
/// `list` is null, or a list of pointers to `T`.
pub unsafe fn items<T>(list: *const pg_sys::List) -> Vec<*mut T> {
    // SAFETY: the caller's promise. A list has `length` cells.
    unsafe {
        let Some(list) = list.as_ref() else { return Vec::new() };
        (0..list.length as usize).map(|at| (*list.elements.add(at)).ptr_value.cast()).collect()
    }
}

/// Converts to a C string, or raises an error if `text` holds a NUL. Text from Postgres never does,
/// but a peer's might.
fn c_string(text: &str) -> CString {
    CString::new(text).expect("text has no NUL character")
}

/// # Safety
/// `text` is null or ends in a NUL.
unsafe fn copy_c_string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise, and null is ruled out.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Runs `work` with `context` as the current memory context. If `work` fails, the context is not
/// restored, since the abort that follows sets its own.
///
/// # Safety
/// `context` is live, and stays so while `work` runs.
pub unsafe fn in_context<T>(context: pg_sys::MemoryContext, work: impl FnOnce() -> T) -> T {
    // SAFETY: the caller's promise.
    let outer = unsafe { pg_sys::MemoryContextSwitchTo(context) };
    let result = work();
    // SAFETY: the outer context was current a moment ago, and `work` runs inside its lifetime.
    unsafe { pg_sys::MemoryContextSwitchTo(outer) };
    result
}

/// A child of the current memory context.
pub fn new_context(name: &'static CStr) -> pg_sys::MemoryContext {
    // SAFETY: the name outlives the context, and the sizes are Postgres's defaults.
    unsafe {
        pg_sys::AllocSetContextCreateInternal(
            pg_sys::CurrentMemoryContext,
            name.as_ptr(),
            pg_sys::ALLOCSET_DEFAULT_MINSIZE as usize,
            pg_sys::ALLOCSET_DEFAULT_INITSIZE as usize,
            pg_sys::ALLOCSET_DEFAULT_MAXSIZE as usize,
        )
    }
}

/// Runs `work` in a memory context that is freed on return. `T` must not point into it.
pub fn in_scratch<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the context is live until it is deleted here, when it is no longer current. If `work`
    // fails, it is freed with its parent. Callers return nothing that points into it.
    unsafe {
        let scratch = new_context(c"pg_ring scratch");
        let result = in_context(scratch, work);
        pg_sys::MemoryContextDelete(scratch);
        result
    }
}

pub fn sql_id(id: uuid::Uuid) -> pgrx::Uuid {
    pgrx::Uuid::from_bytes(id.into_bytes())
}
