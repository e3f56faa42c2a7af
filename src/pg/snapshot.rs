//! Brings a snapshot up to date while nothing has used it, or says how far it is behind.

use std::cell::Cell;
use std::ffi::CStr;

use pgrx::pg_sys::{self, Node, NodeTag, Oid, QueryDesc, Snapshot, TransactionId};

use super::{lock, xact};

thread_local! {
    /// The last transaction that has one snapshot for all its statements, and has used it.
    static USED_IN: Cell<Option<u64>> = const { Cell::new(None) };
}

unsafe extern "C-unwind" {
    /// pgrx's binding is a wrapper, at another address.
    fn ParamsErrorCallback(parameters: *mut std::ffi::c_void);
}

/// Gives the statement a new snapshot, if a client sent it, alone or as part of a command such as
/// `EXECUTE` or `COPY`. Nothing has used the old one then, so it is as if the statement had come a moment
/// later. A function or SPI would have put a context for errors in place.
///
/// Under `REPEATABLE READ` it must also be the first to use the transaction's, which is renewed with it.
///
/// # Safety
/// The statement is about to start.
pub unsafe fn renew_if_own(query: *mut QueryDesc) -> bool {
    // SAFETY: the caller's promise. Whoever starts such a statement has pushed the active snapshot for it
    // alone, and has registered it under the current resource owner.
    unsafe {
        let is_of_bind = |context: &pg_sys::ErrorContextCallback| {
            let bind = ParamsErrorCallback as unsafe extern "C-unwind" fn(_);
            context.previous.is_null()
                && context.callback.is_some_and(|it| std::ptr::fn_addr_eq(it, bind))
        };
        let is_own = (*query).snapshot == pg_sys::GetActiveSnapshot()
            && pg_sys::error_context_stack.as_ref().is_none_or(is_of_bind)
            && !is_used();
        if is_own {
            if xact::promises_isolation() {
                renew_for_transaction();
            }
            pg_sys::UnregisterSnapshot((*query).snapshot);
            pg_sys::PopActiveSnapshot();
            pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
            (*query).snapshot = pg_sys::RegisterSnapshot(pg_sys::GetActiveSnapshot());
        }
        is_own
    }
}

/// Postgres has no call for this. `xmin` stays, since registered snapshots are ordered by it. It is only a
/// bound below which all transactions have ended, and that still holds.
unsafe fn renew_for_transaction() {
    // SAFETY: under `REPEATABLE READ` the transaction's snapshot is a copy of its own, and statements get
    // copies of that. The new lists last as long as it does.
    unsafe {
        let (own, latest) = (&mut *pg_sys::GetTransactionSnapshot(), &*pg_sys::GetLatestSnapshot());
        let copy = |ids: *mut TransactionId, count: usize| {
            let bytes = count * size_of::<TransactionId>();
            let kept = pg_sys::MemoryContextAlloc(pg_sys::TopTransactionContext, bytes);
            kept.copy_from_nonoverlapping(ids.cast(), bytes);
            kept.cast()
        };
        (own.xip, own.xcnt) = (copy(latest.xip, latest.xcnt as usize), latest.xcnt);
        (own.subxip, own.subxcnt) = (copy(latest.subxip, latest.subxcnt as usize), latest.subxcnt);
        (own.xmax, own.suboverflowed) = (latest.xmax, latest.suboverflowed);
    }
}

/// Whether the transaction has one snapshot for all its statements, and may have read something with it.
pub fn is_used() -> bool {
    // A client reads large objects with no statement. Their table then stays locked.
    // SAFETY: the catalog always exists, and is closed again.
    let has_read_large_object = || unsafe {
        let table = pg_sys::RelationIdGetRelation(Oid::from_u32(2613));
        let is_locked = pg_sys::CheckRelationLockedByMe(table, pg_sys::AccessShareLock as _, true);
        pg_sys::RelationClose(table);
        is_locked
    };
    xact::promises_isolation()
        && (USED_IN.get() == Some(lock::own_number()) || has_read_large_object())
}

/// Call this as any statement starts. It raises no error.
pub fn note_statement() {
    if xact::promises_isolation() && !super::spi::is_running() {
        USED_IN.set(Some(lock::own_number()));
    }
}

/// As [`note_statement`], for a command that makes no plan. One that only runs a query leaves it to that.
///
/// # Safety
/// The command is live.
pub unsafe fn note_command(command: *mut Node) {
    use NodeTag::*;
    // SAFETY: the command is cast only to the type that its tag names, and a name is null or a string.
    let uses_snapshot = unsafe {
        match (*command).type_ {
            T_ExecuteStmt | T_PrepareStmt | T_DeclareCursorStmt | T_ExplainStmt
            | T_CreateTableAsStmt => false,
            T_CopyStmt => (*command.cast::<pg_sys::CopyStmt>()).query.is_null(),
            T_VariableSetStmt => {
                let name = (*command.cast::<pg_sys::VariableSetStmt>()).name;
                let imports = !name.is_null() && CStr::from_ptr(name) == c"TRANSACTION SNAPSHOT";
                // A cached plan may use an index that this older snapshot does not [see](sees_index).
                if imports {
                    pg_sys::ResetPlanCache();
                }
                imports
            }
            T_TransactionStmt => false,
            _ => pg_sys::FirstSnapshotSet,
        }
    };
    if uses_snapshot {
        note_statement();
    }
}

/// Whether the index was complete when the transaction took its snapshot. A later build has left out the
/// rows that were dead by then.
///
/// # Safety
/// The index is locked.
pub unsafe fn sees_index(index: Oid) -> bool {
    // SAFETY: the caller's promise. An open index has its row of `pg_index`.
    unsafe {
        let index = pg_sys::index_open(index, pg_sys::NoLock as _);
        let validator = pg_sys::HeapTupleHeaderGetXmin((*(*index).rd_indextuple).t_data);
        pg_sys::index_close(index, pg_sys::NoLock as _);
        !pg_sys::XidInMVCCSnapshot(validator, pg_sys::GetTransactionSnapshot())
    }
}

/// No transaction with a lower 64-bit id has ended since the snapshot was taken. None if none has.
///
/// # Safety
/// The snapshot is registered, and is an ordinary one.
pub unsafe fn first_missed_by(snapshot: Snapshot) -> Option<u64> {
    // SAFETY: the caller's promise. The latest snapshot is read before another is taken.
    unsafe {
        let (old, new) = (&*snapshot, &*pg_sys::GetLatestSnapshot());
        let running = |it: &pg_sys::SnapshotData| match it.xcnt {
            0 => &[][..],
            count => std::slice::from_raw_parts(it.xip, count as usize),
        };
        let still_running = running(new);
        let ended = running(old).iter().filter(|it| !still_running.contains(it));
        let missed = Vec::from_iter(ended.chain((old.xmax != new.xmax).then_some(&old.xmax)));
        let next = (!missed.is_empty()).then(|| pg_sys::ReadNextFullTransactionId().value)?;
        let age = |id: &TransactionId| (next as u32).wrapping_sub(id.into_inner());
        missed.into_iter().map(|id| next - u64::from(age(id))).min()
    }
}
