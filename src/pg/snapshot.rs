//! Brings a statement's snapshot up to date, or says how far it is behind, under `READ COMMITTED`.

use pgrx::pg_sys::{self, QueryDesc, Snapshot, TransactionId};

unsafe extern "C-unwind" {
    /// pgrx's binding is a wrapper, at another address.
    fn ParamsErrorCallback(parameters: *mut std::ffi::c_void);
}

/// Gives the statement a new snapshot, if a client sent it, alone or as part of a command such as
/// `EXECUTE` or `COPY`. Nothing has used the old one then, so it is as if the statement had come a moment
/// later. A function or SPI would have put a context for errors in place.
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
            && pg_sys::error_context_stack.as_ref().is_none_or(is_of_bind);
        if is_own {
            pg_sys::UnregisterSnapshot((*query).snapshot);
            pg_sys::PopActiveSnapshot();
            pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
            (*query).snapshot = pg_sys::RegisterSnapshot(pg_sys::GetActiveSnapshot());
        }
        is_own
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
