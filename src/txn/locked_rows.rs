//! Locks the rows that a statement is about to change, and reads them under those locks, many in one
//! round trip.
//!
//! A statement must wait for its rows in its own order and hold none of the later ones meanwhile, or
//! two that go through the same rows could deadlock where on a heap they would not. So a batch never
//! waits: it ends before the first row that is not free.

use std::collections::{BTreeMap, BTreeSet};

use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::coordinator::documents::batch;
use ring_core::coordinator::write_set::Seen;
use ring_core::document::key::Key;

use super::locks::{self, Waiting};
use super::{document, host};
use crate::pg::os;
use crate::runtime::error::OrRaise;
use crate::storage::catalog::Found;
use crate::storage::drafts;

pub const BATCH_ROWS: usize = 500;
pub const BATCH_BYTES: usize = 1 << 20;

/// Locks as many of the first rows as are free, and returns how many that is.
pub fn lock_while_free(
    collection: &Found,
    mut keys: &[Key],
    mode: LockMode,
    level: Level,
) -> usize {
    let cluster = drafts::cluster();
    let placement = cluster.placement(collection.id).or_raise();
    while !keys.is_empty() {
        // Neighbours with the same replicas share a request.
        let mut grouped = keys.to_vec();
        grouped.sort_unstable_by_key(|key| (placement.replica_sets(placement.list_of(key)), *key));
        grouped.dedup();
        let mark = locks::mark();
        let refused =
            BTreeSet::from_iter(locks::lock(collection, &grouped, mode, level, Waiting::Try));
        let Some(first) = keys.iter().position(|key| refused.contains(key)) else { break };
        locks::give_back(mark);
        keys = &keys[..first];
    }
    keys.len()
}

/// Locks all the rows, and waits for each that is not free.
pub fn lock_in_order(collection: &Found, mut keys: &[Key], mode: LockMode, level: Level) {
    while let [first, later @ ..] = keys {
        let locked =
            if later.is_empty() { 0 } else { lock_while_free(collection, keys, mode, level) };
        if locked == 0 {
            locks::lock_row(collection, *first, mode, level);
        }
        keys = &keys[locked.max(1)..];
    }
}

#[derive(Clone)]
pub struct Reading {
    /// False at a weak level.
    pub is_locked: bool,
    /// Even if it is dead. None also where nothing was read.
    pub committed: Option<Seen>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The rows were found before. So one that gets no lock is not read again, and one that has gone
    /// needs no lock.
    Recheck,
    Upsert,
}

pub struct LockedRows {
    collection: Found,
    level: Level,
    purpose: Purpose,
    /// The latest batch of each mode.
    batches: BTreeMap<LockMode, BTreeMap<Key, Reading>>,
    /// How many rows the next batch tries for. It shrinks while batches are cut short.
    window: usize,
    /// [`locks::rollbacks`] when the batches were read.
    rollbacks: u64,
}

impl LockedRows {
    pub fn new(collection: Found, level: Level, purpose: Purpose) -> Self {
        let (batches, rollbacks) = (BTreeMap::new(), locks::rollbacks());
        LockedRows { collection, level, purpose, batches, window: BATCH_ROWS, rollbacks }
    }

    /// Begins a batch with these rows, unless the first is in one already.
    pub fn read_ahead(&mut self, mode: LockMode, keys: impl Iterator<Item = Key>) {
        let mut keys = keys.peekable();
        if keys.peek().is_none_or(|&first| self.find(first, mode).is_some()) {
            return;
        }
        let keys = Vec::from_iter(keys.take(self.window));
        if keys.len() > 1 {
            let locked = lock_while_free(&self.collection, &keys, mode, self.level);
            let batch = self.read(&keys[..locked], mode);
            self.window = (batch.len() * 2).clamp(2, BATCH_ROWS);
            self.batches.insert(mode, batch);
        } else {
            self.batches.remove(&mode);
        }
    }

    /// Locks and reads the row, unless a batch has. None if `waiting` went without it.
    pub fn get(&mut self, key: Key, mode: LockMode, waiting: Waiting) -> Option<Reading> {
        if let Some(reading) = self.find(key, mode) {
            return Some(reading.clone());
        }
        let mark = locks::mark();
        if !locks::lock(&self.collection, &[key], mode, self.level, waiting).is_empty() {
            return None;
        }
        let alone = self.read(&[key], mode);
        let reading = alone[&key].clone();
        let is_visible = |seen: &Seen| seen.document.versions.is_visible(os::wall_clock());
        if self.purpose == Purpose::Recheck
            && document::shows_committed(self.collection.id, key)
            && !reading.committed.as_ref().is_some_and(is_visible)
        {
            locks::give_back(mark);
        }
        self.batches.insert(mode, alone);
        Some(reading)
    }

    fn find(&mut self, key: Key, mode: LockMode) -> Option<&Reading> {
        if std::mem::replace(&mut self.rollbacks, locks::rollbacks()) != self.rollbacks {
            self.batches.clear();
        }
        let covering = self.batches.iter().filter(|(its, _)| its.covers(mode));
        // A cursor's locks go with the savepoint under which it fetched their rows.
        covering
            .filter_map(|(_, batch)| batch.get(&key))
            .find(|reading| !reading.is_locked || locks::is_held(&self.collection, key, mode))
    }

    /// It leaves some rows out if they are large.
    fn read(&self, keys: &[Key], mode: LockMode) -> BTreeMap<Key, Reading> {
        let LockedRows { collection, level, purpose, .. } = self;
        let is_locked = |key| locks::is_held(collection, key, mode);
        let (wanted, others): (BTreeSet<Key>, _) = keys.iter().partition(|&&key| {
            (*purpose == Purpose::Upsert || is_locked(key))
                && document::shows_committed(collection.id, key)
        });
        let read = host::run(async |host| batch::read(host, collection.id, *level, &wanted).await);
        let all = read.or_raise().into_iter().chain(others.into_iter().map(|key| (key, None)));
        all.map(|(key, committed)| (key, Reading { is_locked: is_locked(key), committed }))
            .collect()
    }
}
