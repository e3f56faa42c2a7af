//! One `INSERT` or `COPY`, with its checks for duplicate ids. `table::modify` drives it.
//!
//! Asking the replicas about each row would take a round trip per row, so ids are checked in
//! batches. The last batch must be checked before the statement ends, or a duplicate would silently
//! replace the stored document.

use std::collections::{BTreeMap, BTreeSet};

use ring_core::cluster::error::Error;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::OnDuplicate;
use ring_core::coordinator::documents::{self, Predecessor};
use ring_core::coordinator::write_set::{Body, PendingChange};
use ring_core::document::key::Key;
use ring_core::document::version::Micros;

use super::document::NewDocument;
use super::host;
use super::transaction::{self, WRITES};
use crate::pg::os;
use crate::runtime::error::{OrRaise, UserError};
use crate::storage::catalog::Found;

pub const BATCH_ROWS: usize = 500;

pub struct Insert {
    collection: Found,
    level: Level,
    /// Keys that are already in the write set, but have yet to be looked for among the committed
    /// documents.
    unchecked: BTreeSet<Key>,
}

/// What the transaction's own writes say about an id.
enum Own {
    Exists,
    Absent,
    Unknown,
}

type Committed = BTreeMap<Key, Predecessor>;

fn exists(committed: &Committed, key: Key) -> bool {
    committed.get(&key).is_some_and(|it| os::wall_clock() < it.visible_until)
}

impl Insert {
    pub fn new(collection: Found, level: Level) -> Self {
        Insert { collection, level, unchecked: BTreeSet::new() }
    }

    /// Adds a row to the write set. Call [`Self::finish`] after the last row.
    pub fn add(&mut self, new: NewDocument) {
        if self.collection.definition.on_duplicate == OnDuplicate::Error {
            match self.own(&new) {
                Own::Exists => self.refuse(new.key),
                Own::Absent => {}
                Own::Unknown => drop(self.unchecked.insert(new.key)),
            }
        }
        new.record(&self.collection, self.level);
        if self.unchecked.len() >= BATCH_ROWS {
            self.finish();
        }
    }

    /// Checks the keys that are still unchecked, and raises an error for a duplicate.
    pub fn finish(&mut self) {
        let unchecked = std::mem::take(&mut self.unchecked);
        let committed = self.committed(&unchecked);
        for key in unchecked {
            if exists(&committed, key) {
                self.refuse(key);
            }
            keep_floor(
                &self.collection,
                key,
                self.level,
                committed.get(&key).map(|it| it.latest_time),
            );
        }
    }

    fn own(&self, new: &NewDocument) -> Own {
        if new.is_fresh {
            return Own::Absent;
        }
        match transaction::pending(self.collection.id, new.key) {
            Some(change) if change.hides_document(os::wall_clock()) => Own::Absent,
            Some(_) => Own::Exists,
            None => Own::Unknown,
        }
    }

    fn committed(&self, keys: &BTreeSet<Key>) -> Committed {
        host::run(async |host| {
            documents::predecessors(host, self.collection.id, self.level, keys).await
        })
        .or_raise()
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
