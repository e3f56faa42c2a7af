//! Brings a statement's snapshot up to date, or says how far it is behind, under `READ COMMITTED`.

use pgrx::pg_sys::{self, QueryDesc, Snapshot, TransactionId};

use super::items;

/// Gives the statement a new snapshot, if a client sent it. Nothing has used the old one then, so it is
/// as if the statement had come a moment later. Only such a statement starts in the unnamed portal.
///
/// # Safety
/// The statement is about to start.
pub unsafe fn renew_if_own(query: *mut QueryDesc) -> bool {
    // SAFETY: the caller's promise. A portal that is starting has pushed the active snapshot, and has
    // registered it for the statement under the current resource owner.
    unsafe {
        let is_own = pg_sys::ActivePortal.as_ref().is_some_and(|portal| {
            portal.status == pg_sys::PortalStatus::PORTAL_DEFINED
                && *portal.name == 0
                && items(portal.stmts) == [(*query).plannedstmt]
        });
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
