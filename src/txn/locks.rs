//! The current transaction's row locks. Statements and SQL functions take them here, and
//! `transaction` ties them to savepoints and to the commit.
//!
//! Lock a row first, and read it afterwards at the same level. What was read before the lock may
//! have been changed by its last holder.

use std::cell::{Cell, RefCell};

use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::CollectionId;
use ring_core::cluster::transaction::TxnId;
pub use ring_core::coordinator::locks::LockMark;
use ring_core::coordinator::locks::{Locker, Locks, WaitPolicy};
use ring_core::document::key::Key;
use ring_core::ports::ledger::Session;

use super::host::{self, PgHost};
use crate::pg::{self, guc};
use crate::runtime::error::OrRaise;
use crate::storage::catalog::{self, Found};
use crate::storage::{drafts, refusals};

thread_local! {
    static LOCKS: RefCell<Locks> = RefCell::new(Locks::new(Backend));
    /// How often locks have been asked for, and how often a rollback may have freed some.
    static ASKED: Cell<u64> = const { Cell::new(0) };
    static ROLLBACKS: Cell<u64> = const { Cell::new(0) };
}

struct Backend;

impl Session for Backend {
    fn process(&self) -> u32 {
        pg::lock::process()
    }

    fn announce(&self, txn: TxnId) {
        pg::lock::announce(txn);
    }
}

/// What to do about a row that another transaction has locked. See [`WaitPolicy`].
#[derive(Clone, Copy, PartialEq)]
pub enum Waiting {
    /// Wait, as long as the session's `lock_timeout` allows.
    Wait,
    Skip,
    Try,
}

/// Locks those of the rows for which `level` is strong, in the order given, and returns the ones that
/// `waiting` went without. A row need not exist.
pub fn lock(
    collection: &Found,
    keys: &[Key],
    mode: LockMode,
    level: Level,
    waiting: Waiting,
) -> Vec<Key> {
    let refused = with_locker(collection.id, waiting, |mut locker| {
        host::run(async |host| locker.acquire(host, collection.id, keys, mode, level).await)
    });
    refused.or_raise()
}

pub fn lock_row(collection: &Found, key: Key, mode: LockMode, level: Level) {
    lock(collection, &[key], mode, level, Waiting::Wait);
}

/// Runs code of the core that locks rows of `collection` as it goes.
pub fn with_locker<T>(
    collection: CollectionId,
    waiting: Waiting,
    work: impl FnOnce(Locker) -> T,
) -> T {
    refusals::refuse_if_standalone();
    let policy = match waiting {
        Waiting::Wait => WaitPolicy::Wait {
            lock_timeout: guc::lock_timeout(),
            deadlock_timeout: guc::deadlock_timeout(),
        },
        Waiting::Skip => WaitPolicy::Skip,
        Waiting::Try => WaitPolicy::Try,
    };
    if is_private(collection) {
        return work(Locker { locks: None, policy });
    }
    host::keep_channel(true);
    ASKED.set(ASKED.get() + 1);
    LOCKS.with_borrow_mut(|locks| work(Locker { locks: Some(locks), policy }))
}

/// Whether no other transaction can write the collection before this one commits. That covers all that
/// a transaction can write after `CREATE EXTENSION`, when no worker could open a term for it.
fn is_private(collection: CollectionId) -> bool {
    drafts::is_empty(collection) || catalog::is_maintenance_worker_shut_out()
}

/// Whether writes at `level` lock this row, or with no key, every row.
pub fn applies(collection: &Found, key: Option<Key>, level: Level) -> bool {
    let cluster = drafts::cluster();
    let placement = cluster.placement(collection.id).or_raise();
    let is_strong = |list| cluster.is_strong(&placement, list, level);
    match key {
        Some(key) => is_strong(placement.list_of(&key)),
        None => (0..placement.lists().len()).all(is_strong),
    }
}

/// Whether the transaction has this lock or a stronger one, or has the collection to itself.
pub fn is_held(collection: &Found, key: Key, mode: LockMode) -> bool {
    LOCKS.with_borrow(|locks| locks.holds(collection.id, key, mode)) || is_private(collection.id)
}

pub fn mark() -> LockMark {
    LOCKS.with_borrow(Locks::mark)
}

/// Frees the locks that were taken since `mark`. Nothing may have been written under them. Like
/// [`end`], this cannot fail, since it also runs during an abort.
pub fn give_back(mark: LockMark) {
    unless_in_use(|locks, host| locks.roll_back_to(Some(host), mark));
}

/// None for a subtransaction that begins while locks are being taken or committed. It is one of
/// pg_ring's own, and takes none.
pub(super) fn mark_for_savepoint() -> Option<SavepointMark> {
    LOCKS.with(|locks| Some(SavepointMark(locks.try_borrow().ok()?.mark(), ASKED.get())))
}

pub(super) struct SavepointMark(LockMark, u64);

pub(super) fn roll_back_to(SavepointMark(mark, asked): SavepointMark) {
    ROLLBACKS.set(ROLLBACKS.get() + u64::from(ASKED.get() != asked));
    give_back(mark);
}

/// While this stays the same, a lock that [`is_held`] has been held since it was first taken. A
/// cursor outlasts a rollback to a savepoint, and its lock may have been freed and taken again.
pub fn rollbacks() -> u64 {
    ROLLBACKS.get()
}

pub(super) fn exist() -> bool {
    !LOCKS.with_borrow(Locks::is_empty)
}

/// Whether the transaction has asked for a lock, or is asking for one.
pub(super) fn were_asked_for() -> bool {
    LOCKS.with(|locks| locks.try_borrow().ok().is_none_or(|locks| locks.has_asked()))
}

pub(super) fn for_commit<T>(commit: impl FnOnce(&mut Locks) -> T) -> T {
    LOCKS.with_borrow_mut(commit)
}

pub(super) fn end(is_committed: bool) {
    host::keep_channel(false);
    unless_in_use(|locks, host| locks.end(Some(host), is_committed));
}

/// A `FATAL` error aborts the transaction without unwinding, so the code that it interrupted may
/// still have the locks borrowed. Their managers' nodes then find that the transaction is gone.
fn unless_in_use(release: impl FnOnce(&mut Locks, &PgHost)) {
    LOCKS.with(|locks| {
        if let Ok(mut locks) = locks.try_borrow_mut() {
            host::send_only(|host| release(&mut locks, host));
        }
    });
}
