//! Postgres's heavyweight locks, on tables and on pg_ring's own advisory tags, for the layers from
//! `storage` up. Unless stated otherwise, a lock lasts until the transaction ends.
//!
//! Each kind of advisory lock must have tags of its own, distinct also from those that users can
//! take in SQL. Otherwise unrelated work would block, or a worker would appear to be running.

mod ledger;

use pgrx::pg_sys::{self, LOCKMODE, LockTagType, Oid};

pub use self::ledger::{LedgerLock, Sessions, announce, is_announced, process, sessions};
use super::{catalog, compat};

#[derive(Clone, Copy)]
pub enum Mode {
    AccessShare = pg_sys::AccessShareLock as isize,
    RowShare = pg_sys::RowShareLock as isize,
    RowExclusive = pg_sys::RowExclusiveLock as isize,
    /// Conflicts with all but `AccessShare`.
    Exclusive = pg_sys::ExclusiveLock as isize,
    AccessExclusive = pg_sys::AccessExclusiveLock as isize,
}

pub fn table(table: Oid, mode: Mode) {
    // SAFETY: any id may be locked, and callers are in a transaction.
    unsafe { pg_sys::LockRelationOid(table, mode as LOCKMODE) }
}

pub fn try_table(table: Oid, mode: Mode) -> bool {
    // SAFETY: any id may be locked, and callers are in a transaction.
    unsafe { pg_sys::ConditionalLockRelationOid(table, mode as LOCKMODE) }
}

pub fn release_table(table: Oid, mode: Mode) {
    // SAFETY: releasing a lock that is not held only warns.
    unsafe { pg_sys::UnlockRelationOid(table, mode as LOCKMODE) }
}

/// What at most one process per database may be doing. Each is a session-level advisory lock.
pub enum Sole {
    MaintenanceWorker = 1,
    Job = 3,
    Migration = 4,
    /// Held by the maintenance worker while it has collections' tables left to make or drop.
    MakingTables = 5,
}

/// Waits for any earlier worker of this kind in this database to exit, and blocks later ones while
/// this one runs.
pub fn become_sole(worker: Sole) {
    // SAFETY: the tag is fully initialized and outlives the call. This is a session lock, which
    // Postgres releases when the process exits.
    unsafe {
        pg_sys::LockAcquire(&advisory(worker as u32), Mode::Exclusive as LOCKMODE, true, false)
    };
}

/// Takes the lock as [`become_sole`] does, or releases it.
pub fn set_sole(worker: Sole, is_on: bool) {
    if is_on {
        return become_sole(worker);
    }
    // SAFETY: the tag is valid, and releasing a lock that is not held only warns.
    unsafe { pg_sys::LockRelease(&advisory(worker as u32), Mode::Exclusive as LOCKMODE, true) };
}

/// Lets one transaction at a time make or drop the heap of the collection with this id.
pub fn heap_of(collection: u64) {
    let tag = pg_sys::LOCKTAG {
        locktag_field2: (collection >> 32) as u32,
        // Keeps these tags apart from our other locks, and from users'.
        locktag_field4: u16::from_be_bytes(*b"rh"),
        ..advisory(collection as u32)
    };
    // SAFETY: the tag is valid, and callers are in a transaction.
    unsafe { pg_sys::LockAcquire(&tag, Mode::Exclusive as LOCKMODE, false, false) };
}

/// Runs `work`, and releases the locks that it took if `table` then returns a table that this
/// transaction created, which no other session can see. `work` must touch no other table whose lock
/// has to be kept.
pub fn released_if_new<T>(table: impl FnOnce() -> Option<Oid>, work: impl FnOnce() -> T) -> T {
    use pg_sys::ResourceReleasePhase::*;
    // SAFETY: as for a portal, the new resource owner is a child of the current one, so an abort
    // cleans it up with its parent. It is no longer current when it is deleted. Releasing it as a
    // commit hands its locks to the parent. The relation is read only while it is open.
    unsafe {
        let outer = pg_sys::CurrentResourceOwner;
        let owner = pg_sys::ResourceOwnerCreate(outer, c"pg_ring".as_ptr());
        pg_sys::CurrentResourceOwner = owner;
        let result = work();
        let is_new = table().is_some_and(|table| {
            let relation = pg_sys::relation_open(table, Mode::AccessShare as LOCKMODE);
            let is_new = (*relation).rd_createSubid != 0;
            pg_sys::relation_close(relation, Mode::AccessShare as LOCKMODE);
            is_new
        });
        pg_sys::CurrentResourceOwner = outer;
        for phase in
            [RESOURCE_RELEASE_BEFORE_LOCKS, RESOURCE_RELEASE_LOCKS, RESOURCE_RELEASE_AFTER_LOCKS]
        {
            pg_sys::ResourceOwnerRelease(owner, phase, !is_new, false);
        }
        pg_sys::ResourceOwnerDelete(owner);
        result
    }
}

/// Something that only one transaction at a time may work on.
#[derive(Clone, Copy)]
pub enum WorkClaim {
    /// A collection's table, by a hash of its name.
    Table(u32),
    /// An index that is not committed yet, by its ticket.
    Index(u32),
}

impl WorkClaim {
    fn tag(self) -> pg_sys::LOCKTAG {
        let (kind, number) = match self {
            WorkClaim::Table(number) => (b"rt", number),
            WorkClaim::Index(number) => (b"ri", number),
        };
        pg_sys::LOCKTAG { locktag_field4: u16::from_be_bytes(*kind), ..advisory(number) }
    }
}

pub fn claim(claim: WorkClaim) {
    // SAFETY: the tag is valid, and callers are in a transaction.
    unsafe { pg_sys::LockAcquire(&claim.tag(), Mode::Exclusive as LOCKMODE, false, false) };
}

pub fn try_claim(claim: WorkClaim) -> bool {
    // SAFETY: the tag is valid, and callers are in a transaction.
    let result =
        unsafe { pg_sys::LockAcquire(&claim.tag(), Mode::Exclusive as LOCKMODE, false, true) };
    result != pg_sys::LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
}

pub fn release_claim(claim: WorkClaim) {
    // SAFETY: the tag is valid, and releasing a lock that is not held only warns.
    unsafe { pg_sys::LockRelease(&claim.tag(), Mode::Exclusive as LOCKMODE, false) };
}

/// Whether another process holds the claim.
pub fn is_claimed(claim: WorkClaim) -> bool {
    would_wait(&claim.tag(), Mode::RowShare)
}

/// Lets one session of this database at a time change the cluster's state.
pub fn one_change_at_a_time<T>(change: impl FnOnce() -> T) -> T {
    let tag = advisory(2);
    // SAFETY: the tag is valid. If `change` fails, the abort releases the lock.
    unsafe {
        pg_sys::LockAcquire(&tag, Mode::Exclusive as LOCKMODE, false, false);
        let result = change();
        pg_sys::LockRelease(&tag, Mode::Exclusive as LOCKMODE, false);
        result
    }
}

/// Marks this transaction as one that writes in this round of the GC watermark.
pub fn share_round(round: u64) {
    // SAFETY: the tag is valid, and callers are in a transaction.
    unsafe { pg_sys::LockAcquire(&of_round(round), Mode::RowShare as LOCKMODE, false, false) };
}

/// Whether another transaction that called [`share_round`] for this round is still open.
pub fn round_is_shared(round: u64) -> bool {
    would_wait(&of_round(round), Mode::Exclusive)
}

/// The other transactions that called [`share_round`] for this round, and whose commits are not
/// visible yet. Each is given as [`own_number`] gives it.
pub fn sharers_of_round(round: u64) -> Vec<u64> {
    super::in_scratch(|| {
        let mut count = 0;
        // SAFETY: the tag is valid. The call returns `count` entries, in the scratch context.
        let sharers = unsafe {
            let first = pg_sys::GetLockConflicts(
                &of_round(round),
                Mode::Exclusive as LOCKMODE,
                &raw mut count,
            );
            std::slice::from_raw_parts(first, count as usize)
        };
        sharers.iter().map(compat::number_of).collect()
    })
}

/// This transaction's virtual id.
pub fn own_number() -> u64 {
    compat::number_of(&compat::own_virtual_id())
}

/// Whether this database has such a worker. The probe uses a shared mode, so concurrent callers do
/// not mistake each other for the worker.
pub fn is_running(worker: Sole) -> bool {
    would_wait(&advisory(worker as u32), Mode::RowShare)
}

fn would_wait(tag: &pg_sys::LOCKTAG, mode: Mode) -> bool {
    // SAFETY: the tag is valid, and the lock is released only if it was taken.
    unsafe {
        let is_held = pg_sys::LockAcquire(tag, mode as LOCKMODE, false, true)
            == pg_sys::LockAcquireResult::LOCKACQUIRE_NOT_AVAIL;
        if !is_held {
            pg_sys::LockRelease(tag, mode as LOCKMODE, false);
        }
        is_held
    }
}

/// The high bit keeps these apart from our other locks.
fn of_round(round: u64) -> pg_sys::LOCKTAG {
    advisory(round as u32 | 1 << 31)
}

/// Whether a command is waiting to drop, rename or copy this database. Each of those first takes a
/// lock on the database, which conflicts with the one that a login takes.
pub fn database_is_wanted() -> bool {
    let tag = pg_sys::LOCKTAG {
        locktag_field1: 0,
        locktag_field2: pg_sys::DatabaseRelationId.to_u32(),
        locktag_field3: catalog::database().to_u32(),
        locktag_field4: 0,
        locktag_type: LockTagType::LOCKTAG_OBJECT as u8,
        locktag_lockmethodid: pg_sys::DEFAULT_LOCKMETHOD as u8,
    };
    // SAFETY: the tag is the one that LockSharedObject makes, and callers are in a transaction.
    let result =
        unsafe { pg_sys::LockAcquire(&tag, pg_sys::RowExclusiveLock as LOCKMODE, false, true) };
    result == pg_sys::LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
}

/// A SQL condition on `pg_locks` that matches the lock held by this database's index or migration
/// worker.
pub fn marks_job() -> String {
    let [index, migration] = [Sole::Job, Sole::Migration].map(|worker| advisory(worker as u32));
    format!(
        "locktype = 'advisory' AND granted AND (database, classid, objsubid) = ('{}', '{}', {})
         AND objid IN ('{}', '{}')",
        index.locktag_field1,
        index.locktag_field2,
        index.locktag_field4,
        index.locktag_field3,
        migration.locktag_field3
    )
}

fn advisory(number: u32) -> pg_sys::LOCKTAG {
    pg_sys::LOCKTAG {
        locktag_field1: catalog::database().to_u32(),
        locktag_field2: u32::from_be_bytes(*b"ring"),
        locktag_field3: number,
        // SQL's advisory locks have 1 or 2 here, so no user can take ours.
        locktag_field4: 3,
        locktag_type: LockTagType::LOCKTAG_ADVISORY as u8,
        locktag_lockmethodid: pg_sys::USER_LOCKMETHOD as u8,
    }
}

/// Runs `read`, and then releases the locks that it took. A user's transaction may stay open for
/// hours, and while it locks a table the maintenance worker cannot truncate that. `read` must write
/// nothing.
pub fn briefly<T>(read: impl FnOnce() -> T) -> T {
    use pg_sys::ResourceReleasePhase::*;
    // SAFETY: callers are in a transaction, so there is a parent owner. These are the steps by
    // which a failed portal releases its resources, and the new owner is no longer current when it
    // is deleted. If `read` fails, the abort releases it with its parent.
    unsafe {
        let parent = pg_sys::CurrentResourceOwner;
        let owner = pg_sys::ResourceOwnerCreate(parent, c"pg_ring brief read".as_ptr());
        pg_sys::CurrentResourceOwner = owner;
        let result = read();
        pg_sys::CurrentResourceOwner = parent;
        for phase in
            [RESOURCE_RELEASE_BEFORE_LOCKS, RESOURCE_RELEASE_LOCKS, RESOURCE_RELEASE_AFTER_LOCKS]
        {
            pg_sys::ResourceOwnerRelease(owner, phase, false, false);
        }
        pg_sys::ResourceOwnerDelete(owner);
        result
    }
}
