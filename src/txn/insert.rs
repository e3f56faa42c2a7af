//! One `INSERT` or `COPY`, with its checks for duplicate ids. `table::modify` drives it.
//!
//! Asking the replicas about each row would take a round trip per row, so ids are locked and checked
//! in batches. The last batch must be checked before the statement ends, or a duplicate would silently
//! replace the stored document.

use std::collections::BTreeMap;
use std::mem::take;

use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::OnDuplicate;
use ring_core::coordinator::documents;
use ring_core::coordinator::write_set::{Body, PendingChange};
use ring_core::document::key::Key;
use ring_core::document::version::Micros;

use super::document::NewDocument;
use super::locked_rows::{BATCH_ROWS, lock_in_order, lock_while_free};
use super::transaction::{self, WRITES};
use super::{host, locks};
use crate::pg::os;
use crate::runtime::error::{OrRaise, UserError};
use crate::storage::catalog::Found;

pub struct Insert {
    collection: Found,
    level: Level,
    /// Keys that are already in the write set, but have yet to be locked and looked for among the
    /// committed documents.
    unchecked: Vec<Key>,
    /// Those that only have to be locked, since their rows replace whatever is committed.
    unlocked: Vec<Key>,
    /// For `ON CONFLICT DO NOTHING`: what the current batch of rows has found.
    claims: Claims,
}

/// What the transaction's own writes say about an id.
enum Own {
    Exists,
    Absent,
    Unknown,
}

#[derive(Clone, Copy)]
enum Claim {
    Taken,
    /// With the time of the dead document that had the id, if any had.
    Free(Option<Micros>),
}

type Claims = BTreeMap<Key, Claim>;

impl Insert {
    pub fn new(collection: Found, level: Level) -> Self {
        let (unchecked, unlocked, claims) = Default::default();
        Insert { collection, level, unchecked, unlocked, claims }
    }

    /// Adds a row to the write set. Call [`Self::finish`] after the last row.
    pub fn add(&mut self, new: NewDocument) {
        let replaces = self.collection.definition.on_duplicate == OnDuplicate::Replace;
        if !new.is_fresh {
            match if replaces { Own::Absent } else { self.own(new.key) } {
                Own::Exists => self.refuse(new.key),
                Own::Absent => self.unlocked.push(new.key),
                Own::Unknown => self.unchecked.push(new.key),
            }
        }
        new.record(&self.collection, self.level);
        if self.unchecked.len() + self.unlocked.len() >= BATCH_ROWS {
            self.finish();
        }
    }

    /// Locks and checks the keys that are left, and raises an error for a duplicate.
    pub fn finish(&mut self) {
        lock_in_order(&self.collection, &take(&mut self.unlocked), LockMode::Exclusive, self.level);
        let unchecked = take(&mut self.unchecked);
        for (key, claim) in self.claim(&unchecked, |key| self.refuse(key)) {
            if let Claim::Free(latest_time) = claim {
                keep_floor(&self.collection, key, self.level, latest_time);
            }
        }
    }

    /// Begins a batch of `ON CONFLICT DO NOTHING` with these rows, unless the first needs none.
    pub fn look_ahead(&mut self, keys: impl Iterator<Item = Key>) {
        let is_unknown = |key: &Key| matches!(self.own(*key), Own::Unknown);
        let mut keys = keys.peekable();
        if keys.peek().is_some_and(|first| !self.claims.contains_key(first) && is_unknown(first)) {
            self.claims = self.claim(&Vec::from_iter(keys.filter(is_unknown)), |_| ());
        }
    }

    /// Whether a document has the id of a row that [`Self::look_ahead`] has had.
    pub fn is_taken(&self, key: Key) -> bool {
        match self.own(key) {
            Own::Exists => true,
            Own::Absent => false,
            Own::Unknown => matches!(self.claims[&key], Claim::Taken),
        }
    }

    /// Adds such a row, whose id is not taken.
    pub fn add_claimed(&mut self, new: NewDocument) {
        let key = new.key;
        match self.claims.get(&key) {
            Some(&Claim::Free(latest_time)) => {
                new.record(&self.collection, self.level);
                keep_floor(&self.collection, key, self.level, latest_time);
            }
            _ => self.add(new),
        }
    }

    fn own(&self, key: Key) -> Own {
        match transaction::pending(self.collection.id, key) {
            Some(change) if change.hides_document(os::wall_clock()) => Own::Absent,
            Some(_) => Own::Exists,
            None => Own::Unknown,
        }
    }

    /// Finds out which of the ids are taken, and locks only the others. Like a heap's unique index, it
    /// waits for whoever may be writing one, and not for those who only share its row.
    fn claim(&self, keys: &[Key], on_taken: impl Fn(Key)) -> Claims {
        let (Insert { collection, level, .. }, mut claims) = (self, Claims::new());
        let (mut keys, mut waited_for) = (keys.to_vec(), None);
        while let Some(&first) = keys.first() {
            let mark = locks::mark();
            let locked = lock_while_free(collection, &keys, LockMode::Exclusive, *level);
            // Two that have waited for the same holder must not go on giving way to each other.
            let is_probing = locked == 0 && waited_for.replace(first) != Some(first);
            if locked == 0 {
                let mode = if is_probing { LockMode::Share } else { LockMode::Exclusive };
                locks::lock_row(collection, first, mode, *level);
            }
            let batch = &keys[..locked.max(1)];
            let mut found = self.look_for(batch);
            let is_taken = |key: &Key| matches!(found[key], Claim::Taken);
            let taken = Vec::from_iter(batch.iter().copied().filter(is_taken));
            taken.iter().copied().for_each(&on_taken);
            if is_probing
                || taken.iter().any(|&key| locks::is_held(collection, key, LockMode::Share))
            {
                locks::give_back(mark);
                found.retain(|_, claim| matches!(claim, Claim::Taken));
            }
            keys.retain(|key| !found.contains_key(key));
            claims.append(&mut found);
        }
        claims
    }

    fn look_for(&self, keys: &[Key]) -> Claims {
        let keys = keys.iter().copied().collect();
        let committed = host::run(async |host| {
            documents::predecessors(host, self.collection.id, self.level, &keys).await
        });
        let (committed, now) = (committed.or_raise(), os::wall_clock());
        let claim = |key| match committed.get(&key) {
            Some(it) if it.is_visible(now) => Claim::Taken,
            dead => Claim::Free(dead.map(|it| it.latest_time)),
        };
        keys.into_iter().map(|key| (key, claim(key))).collect()
    }

    fn refuse(&self, key: Key) -> ! {
        let report = UserError::from(Error::Duplicate {
            collection: self.collection.name.clone(),
            id: key.id,
        });
        let paths = &self.collection.identity().key;
        match transaction::pending(self.collection.id, key) {
            Some(PendingChange::Put(Body { content, .. })) if !paths.is_empty() => report
                .detail(format!(
                    "Its key is {}.",
                    self.collection.identity().describe_key(&content)
                ))
                .raise(),
            _ => report.raise(),
        }
    }
}

/// Records the time that the version of the write just made must exceed. The search for a duplicate
/// has already found it, which saves the commit from asking again.
pub(super) fn keep_floor(collection: &Found, key: Key, level: Level, latest_time: Option<Micros>) {
    WRITES.with_borrow_mut(|set| {
        set.learn_floor(collection.id, key, level, latest_time.unwrap_or(0))
    });
}
