//! The calls that differ between PostgreSQL 15 and 18, each behind one signature, so that callers
//! need no version checks. The other modules of `pg` use them, and so do `table` and `scan`.

pub mod tables;

use std::ffi::{CStr, c_int};

use pgrx::pg_sys::{self, Oid};

use super::role::login::Reserved;

pub(super) fn new_wait_event_set(events: c_int) -> *mut pg_sys::WaitEventSet {
    // SAFETY: neither `TopMemoryContext` nor a null resource owner frees the set, so it lasts until
    // it is freed explicitly.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        let owner = pg_sys::TopMemoryContext;
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        let owner = std::ptr::null_mut();
        pg_sys::CreateWaitEventSet(owner, events)
    }
}

/// Registers a named wait event, and returns its id. Shared memory must already be set up.
#[cfg(any(feature = "pg17", feature = "pg18"))]
pub(super) fn new_wait_event(name: &CStr) -> u32 {
    // SAFETY: Postgres copies the name.
    unsafe { pg_sys::WaitEventExtensionNew(name.as_ptr()) }
}

/// Before PostgreSQL 17, all extensions share one wait event.
#[cfg(any(feature = "pg15", feature = "pg16"))]
pub(super) fn new_wait_event(_name: &CStr) -> u32 {
    pg_sys::PG_WAIT_EXTENSION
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

/// Returns how many bytes it read, or -1 with `errno` set.
///
/// # Safety
/// The file is open.
pub(super) unsafe fn read_file(file: pg_sys::File, into: &mut [u8], offset: u64) -> isize {
    let (start, length) = (into.as_mut_ptr().cast(), into.len() as _);
    let event = pg_sys::WaitEventIO::WAIT_EVENT_BUFFILE_READ;
    // SAFETY: the caller's promise, and the buffer has that length.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return pg_sys::FileRead(file, start, length, offset as _, event) as isize;
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        return {
            let buffer = pg_sys::iovec { iov_base: start, iov_len: length };
            pg_sys::FileReadV(file, &raw const buffer, 1, offset as _, event)
        };
    }
}

/// Returns how many bytes it wrote, or -1 with `errno` set. It raises an error past
/// `temp_file_limit`.
///
/// # Safety
/// The file is open.
pub(super) unsafe fn write_file(file: pg_sys::File, bytes: &[u8], offset: u64) -> isize {
    let (start, length) = (bytes.as_ptr() as _, bytes.len() as _);
    let event = pg_sys::WaitEventIO::WAIT_EVENT_BUFFILE_WRITE;
    // SAFETY: the caller's promise, and Postgres only reads the bytes.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return pg_sys::FileWrite(file, start, length, offset as _, event) as isize;
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        return {
            let buffer = pg_sys::iovec { iov_base: start, iov_len: length };
            pg_sys::FileWriteV(file, &raw const buffer, 1, offset as _, event)
        };
    }
}

pub(super) fn own_virtual_id() -> pg_sys::VirtualTransactionId {
    // SAFETY: a process in a transaction has an entry, and only it writes these fields.
    unsafe {
        let own = pg_sys::MyProc;
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return pg_sys::VirtualTransactionId {
            backendId: (*own).backendId,
            localTransactionId: (*own).lxid,
        };
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        return pg_sys::VirtualTransactionId {
            procNumber: (*own).vxid.procNumber,
            localTransactionId: (*own).vxid.lxid,
        };
    }
}

pub(super) fn number_of(id: &pg_sys::VirtualTransactionId) -> u64 {
    #[cfg(any(feature = "pg15", feature = "pg16"))]
    let process = id.backendId;
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    let process = id.procNumber;
    u64::from(process.cast_unsigned()) << 32 | u64::from(id.localTransactionId)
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

pub(super) fn reserved_connections() -> Reserved {
    // SAFETY: these variables belong to this process, and only its main thread touches them.
    unsafe {
        #[cfg(feature = "pg15")]
        return Reserved { for_superusers: pg_sys::ReservedBackends as usize, for_privileged: 0 };
        #[cfg(not(feature = "pg15"))]
        return Reserved {
            for_superusers: pg_sys::SuperuserReservedConnections as usize,
            for_privileged: pg_sys::ReservedConnections as usize,
        };
    }
}

/// Overrides the numbers of reserved connections, in this process only.
pub(super) fn set_reserved_connections(new: Reserved) {
    // SAFETY: these variables belong to this process, and only its main thread touches them.
    unsafe {
        #[cfg(feature = "pg15")]
        {
            pg_sys::ReservedBackends = new.for_superusers as c_int;
        }
        #[cfg(not(feature = "pg15"))]
        {
            pg_sys::SuperuserReservedConnections = new.for_superusers as c_int;
            pg_sys::ReservedConnections = new.for_privileged as c_int;
        }
    }
}

#[cfg(feature = "pg15")]
pub(super) fn may_use_reserved_connections() -> bool {
    false
}

#[cfg(not(feature = "pg15"))]
pub(super) fn may_use_reserved_connections() -> bool {
    let role = Oid::from(pg_sys::ROLE_PG_USE_RESERVED_CONNECTIONS);
    // SAFETY: catalog look-ups, and callers are in a transaction.
    unsafe { pg_sys::has_privs_of_role(pg_sys::GetSessionUserId(), role) }
}

/// Whether at least `count` backend slots are free. `count` must be above zero.
pub(super) fn has_free_backends(count: c_int) -> bool {
    // SAFETY: Postgres reads its list of free processes under a lock, and the out-parameter
    // outlives the call.
    unsafe {
        pg_sys::HaveNFreeProcs(
            count,
            #[cfg(not(feature = "pg15"))]
            &mut 0,
        )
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

/// Updates a heap tuple, but no index. The caller sees from the new tuple's HOT flag whether it
/// needs index entries.
///
/// # Safety
/// The table is open, this transaction has locked the row at `place`, and the tuple is made for it.
pub(super) unsafe fn update_tuple(
    table: pg_sys::Relation,
    place: pg_sys::ItemPointer,
    tuple: pg_sys::HeapTuple,
) {
    // SAFETY: the caller's promise.
    unsafe {
        pg_sys::simple_heap_update(
            table,
            place,
            tuple,
            #[cfg(not(feature = "pg15"))]
            &mut Default::default(),
        );
    }
}

/// The role whose privileges are checked for a statement's target table: the owner of the view
/// through which it is reached, or else the current role.
///
/// # Safety
/// `table` is a result relation of the live `state`.
pub unsafe fn checked_role(state: *mut pg_sys::EState, table: *mut pg_sys::ResultRelInfo) -> Oid {
    // SAFETY: the caller's promise. A collection is never a partition, so it is in the range table.
    unsafe {
        #[cfg(feature = "pg15")]
        return {
            let index = (*table).ri_RangeTableIndex as usize - 1;
            let entry = (*(*(*state).es_range_table).elements.add(index)).ptr_value;
            let role = (*entry.cast::<pg_sys::RangeTblEntry>()).checkAsUser;
            if role == Oid::INVALID { pg_sys::GetUserId() } else { role }
        };
        #[cfg(not(feature = "pg15"))]
        return pg_sys::ExecGetResultRelCheckAsUser(table, state);
    }
}
