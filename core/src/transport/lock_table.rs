//! The row locks of one replica set in one term, and the queues for them.
//!
//! No two transactions hold conflicting locks. A lock is freed only on request, never by a timer,
//! since its holder's writes may be on their way. `lock_manager` keeps one table for each set.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use crate::cluster::lock::{Lock, LockMode, LockScope};
use crate::cluster::state::CollectionId;
use crate::cluster::transaction::TxnId;
use crate::document::version::Micros;
use crate::ports::host::Instant;
use crate::protocol::locking::{ALL_NUMBERS, Acquire, LockNumber, Wait};

#[derive(Clone, Copy, PartialEq)]
struct Entry {
    txn: TxnId,
    number: LockNumber,
    lock: Lock,
}

struct Waiter {
    entry: Entry,
    since: Micros,
    deadlock_timeout: Duration,
}

#[derive(Default)]
struct Slot {
    held: BTreeMap<LockScope, Vec<Entry>>,
    queue: Vec<Waiter>,
}

struct Owner {
    since: Instant,
    /// What it holds or awaits. A survivor's locks all have the number zero.
    locks: BTreeSet<(LockNumber, Lock)>,
}

#[derive(Default)]
pub struct LockTable {
    slots: BTreeMap<(CollectionId, usize), Slot>,
    owners: BTreeMap<TxnId, Owner>,
}

fn slot_of(lock: &Lock) -> (CollectionId, usize) {
    (lock.collection, lock.slot())
}

impl Slot {
    /// Those whom `entry` must wait for, if it stands behind this many waiters.
    fn blockers(&self, entry: Entry, ahead: usize) -> Vec<TxnId> {
        let Entry { txn, lock, .. } = entry;
        let holders: Vec<&Entry> = match lock.scope {
            LockScope::Slot(_) => self.held.values().flatten().collect(),
            row => [row, lock.escalated().scope]
                .iter()
                .filter_map(|scope| self.held.get(scope))
                .flatten()
                .collect(),
        };
        // As in PostgreSQL, a share lock and a holder's upgrade wait only for holders. An upgrade that
        // queued behind a waiter would be in a deadlock with it.
        let passes = lock.mode <= LockMode::Share || holders.iter().any(|held| held.txn == txn);
        let is_whole = matches!(lock.scope, LockScope::Slot(_));
        let waiters = self.queue[..ahead].iter().map(|waiter| &waiter.entry);
        let waiters = waiters.filter(|it| is_whole || (!passes && it.lock.scope == lock.scope));
        let rivals = holders.into_iter().chain(waiters);
        let rivals = rivals.filter(|it| it.txn != txn && it.lock.mode.conflicts_with(lock.mode));
        BTreeSet::from_iter(rivals.map(|it| it.txn)).into_iter().collect()
    }

    fn hold(&mut self, entry: Entry) {
        // Nearly every row has one holder, and a push would make room for four.
        self.held.entry(entry.lock.scope).or_insert_with(|| Vec::with_capacity(1)).push(entry);
    }

    /// Grants, in order, what nothing blocks any more.
    fn advance(&mut self, granted: &mut Vec<(TxnId, LockNumber)>) {
        let (mut at, mut exclusive) = (0, BTreeMap::new());
        while let Some(&Waiter { entry, .. }) = self.queue.get(at) {
            // A short cut for the queue of a hot row, which would otherwise take quadratic time.
            let is_behind_writer = entry.lock.mode > LockMode::KeyShare
                && exclusive.get(&entry.lock.scope).is_some_and(|&holder| holder != entry.txn);
            if is_behind_writer || !self.blockers(entry, at).is_empty() {
                at += 1;
                continue;
            }
            if entry.lock.mode >= LockMode::NoKeyExclusive {
                exclusive.insert(entry.lock.scope, entry.txn);
            }
            self.queue.remove(at);
            self.hold(entry);
            granted.push((entry.txn, entry.number));
        }
    }
}

impl LockTable {
    /// Begins with the survivors' locks. They may conflict, if one of the two is bound to abort.
    pub fn new(survivors: &[(TxnId, Vec<Lock>)], now: Instant) -> LockTable {
        let mut table = LockTable::default();
        for (txn, locks) in survivors {
            for &lock in locks {
                let entry = Entry { txn: *txn, number: 0, lock };
                table.enter(entry, now).hold(entry);
            }
        }
        table
    }

    fn enter(&mut self, entry: Entry, now: Instant) -> &mut Slot {
        let owner = Owner { since: now, locks: BTreeSet::new() };
        self.owners.entry(entry.txn).or_insert(owner).locks.insert((entry.number, entry.lock));
        self.slots.entry(slot_of(&entry.lock)).or_default()
    }

    /// Returns the locks that conflict, each with those in its way.
    pub fn acquire(
        &mut self,
        request: &Acquire,
        now: Instant,
        wall_clock: Micros,
    ) -> Vec<(LockNumber, Vec<TxnId>)> {
        let (mut conflicts, unused) = (Vec::new(), Slot::default());
        // No release could name a lock with the last number.
        for &(number, lock) in request.locks.iter().filter(|it| ALL_NUMBERS.contains(&it.0)) {
            let entry = Entry { txn: request.txn, number, lock };
            let slot = self.slots.get(&slot_of(&lock)).unwrap_or(&unused);
            if slot.held.get(&lock.scope).is_some_and(|held| held.contains(&entry)) {
                continue;
            }
            let place = slot.queue.iter().position(|waiter| waiter.entry == entry);
            let blockers = slot.blockers(entry, place.unwrap_or(slot.queue.len()));
            if blockers.is_empty() {
                let slot = self.enter(entry, now);
                slot.queue.retain(|waiter| waiter.entry != entry);
                slot.hold(entry);
                continue;
            }
            conflicts.push((number, blockers));
            if let Some(deadlock_timeout) = request.queues {
                if place.is_none() {
                    let waiter = Waiter { entry, since: wall_clock, deadlock_timeout };
                    self.enter(entry, now).queue.push(waiter);
                }
                break;
            }
        }
        conflicts
    }

    /// Returns the waits that have been granted in turn.
    pub fn release(&mut self, txn: TxnId, numbers: &Range<LockNumber>) -> Vec<(TxnId, LockNumber)> {
        let mut granted = Vec::new();
        let Some(owner) = self.owners.get_mut(&txn) else { return granted };
        let newest_first = owner.locks.iter().rev().take_while(|it| it.0 >= numbers.start);
        let freed: Vec<_> = newest_first.filter(|it| it.0 < numbers.end).copied().collect();
        for lock in &freed {
            owner.locks.remove(lock);
        }
        if owner.locks.is_empty() {
            self.owners.remove(&txn);
        }
        let mut touched = BTreeSet::new();
        for (number, lock) in freed {
            let entry = Entry { txn, number, lock };
            let Some(slot) = self.slots.get_mut(&slot_of(&lock)) else { continue };
            slot.queue.retain(|waiter| waiter.entry != entry);
            if let Some(held) = slot.held.get_mut(&lock.scope) {
                held.retain(|it| *it != entry);
                if held.is_empty() {
                    slot.held.remove(&lock.scope);
                }
            }
            touched.insert(slot_of(&lock));
        }
        for at in touched {
            let slot = self.slots.get_mut(&at).expect("it was just changed");
            slot.advance(&mut granted);
            if slot.held.is_empty() {
                self.slots.remove(&at);
            }
        }
        granted
    }

    /// The transactions that first came no later than `then`.
    pub fn owners_since(&self, then: Instant) -> impl Iterator<Item = TxnId> {
        self.owners.iter().filter(move |(_, owner)| owner.since <= then).map(|(&txn, _)| txn)
    }

    pub fn holds(&self) -> impl Iterator<Item = (TxnId, Lock)> {
        let entries = self.slots.values().flat_map(|slot| slot.held.values().flatten());
        entries.map(|entry| (entry.txn, entry.lock))
    }

    pub fn waits(&self) -> impl Iterator<Item = Wait> {
        self.slots.values().flat_map(|slot| {
            slot.queue.iter().enumerate().map(|(ahead, waiter)| Wait {
                txn: waiter.entry.txn,
                lock: waiter.entry.lock,
                blockers: slot.blockers(waiter.entry, ahead),
                since: waiter.since,
                deadlock_timeout: waiter.deadlock_timeout,
            })
        })
    }
}
