//! The calls that differ between PostgreSQL 15 and 18.

use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid};

pub(super) fn new_wait_event_set(events: c_int) -> *mut pg_sys::WaitEventSet {
    // SAFETY: both forms make a set that lasts until it is freed.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        let owner = pg_sys::TopMemoryContext;
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        let owner = null_mut();
        pg_sys::CreateWaitEventSet(owner, events)
    }
}

/// # Safety
/// `handler` is safe to run as a signal handler.
pub(super) unsafe fn set_signal_handler(
    signal: c_int,
    handler: unsafe extern "C-unwind" fn(c_int),
) {
    #[cfg(not(feature = "pg18"))]
    use pg_sys::pqsignal;
    #[cfg(feature = "pg18")]
    use pg_sys::pqsignal_be as pqsignal;
    // SAFETY: the caller's promise.
    unsafe { pqsignal(signal, Some(handler)) };
}

pub(super) fn check_schema(
    schema: Oid,
    role: Oid,
    mode: pg_sys::AclMode,
) -> pg_sys::AclResult::Type {
    // SAFETY: a catalog look-up, which raises an error for an unknown id.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::pg_namespace_aclcheck(schema, role, mode);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::object_aclcheck(pg_sys::NamespaceRelationId, schema, role, mode);
    }
}

pub(super) fn owns_table(table: Oid, role: Oid) -> bool {
    // SAFETY: a catalog look-up, which raises an error for an unknown id.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::pg_class_ownercheck(table, role);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::object_ownercheck(pg_sys::RelationRelationId, table, role);
    }
}

/// An unordered path over `rel`, which takes values from the relations in `outer`.
///
/// # Safety
/// The arguments are those of a `GetForeignPaths` call.
pub unsafe fn foreign_scan_path(
    root: *mut pg_sys::PlannerInfo,
    rel: *mut pg_sys::RelOptInfo,
    outer: pg_sys::Relids,
    rows: f64,
    startup_cost: f64,
    total_cost: f64,
) -> *mut pg_sys::Path {
    // SAFETY: the caller's promise. Each null stands for "none" or "the default".
    unsafe {
        pg_sys::create_foreignscan_path(
            root,
            rel,
            null_mut(),
            rows,
            #[cfg(feature = "pg18")]
            0,
            startup_cost,
            total_cost,
            null_mut(),
            outer,
            null_mut(),
            #[cfg(any(feature = "pg17", feature = "pg18"))]
            null_mut(),
            null_mut(),
        )
        .cast()
    }
}

/// An unordered path that gives the rows of a grouping.
///
/// # Safety
/// The arguments are those of a `GetForeignUpperPaths` call, and a list of nodes.
pub unsafe fn foreign_upper_path(
    root: *mut pg_sys::PlannerInfo,
    rel: *mut pg_sys::RelOptInfo,
    rows: f64,
    cost: f64,
    private: *mut pg_sys::List,
) -> *mut pg_sys::Path {
    // SAFETY: the caller's promise. Each null stands for "none".
    unsafe {
        pg_sys::create_foreign_upper_path(
            root,
            rel,
            (*rel).reltarget,
            rows,
            #[cfg(feature = "pg18")]
            0,
            cost,
            cost,
            null_mut(),
            null_mut(),
            #[cfg(any(feature = "pg17", feature = "pg18"))]
            null_mut(),
            private,
        )
        .cast()
    }
}
