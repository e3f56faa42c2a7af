//! One `INSERT … ON CONFLICT`: finds the documents that its rows conflict with. `table::modify`
//! drives it.
//!
//! The committed documents are read for a batch of rows at once. The transaction's own writes are
//! laid over them only at each row's turn, since an earlier row of the batch may have had that id.

use std::collections::{BTreeMap, BTreeSet};

use ring_core::cluster::quorum::Level;
use ring_core::coordinator::documents::batch;
use ring_core::coordinator::read::Sources;
use ring_core::coordinator::scan::ScanRow;
use ring_core::coordinator::write_set::Seen;
use ring_core::document::key::Key;

use super::document::{self, NewDocument};
use super::{host, insert};
use crate::runtime::error::OrRaise;
use crate::storage::catalog::Found;

pub struct Upsert {
    collection: Found,
    level: Level,
    /// False for `DO NOTHING`, which needs no document's content.
    updates: bool,
    committed: BTreeMap<Key, Option<Seen>>,
}

impl Upsert {
    pub fn new(collection: Found, level: Level, updates: bool) -> Self {
        Upsert { collection, level, updates, committed: BTreeMap::new() }
    }

    /// Begins a batch of rows.
    pub fn look_ahead<'n>(&mut self, rows: impl Iterator<Item = &'n NewDocument>) {
        let keys = rows.filter(|new| !new.is_fresh).map(|new| new.key);
        self.committed = self.read(keys.collect());
    }

    /// The document that has this row's id.
    pub fn conflict_of(&mut self, new: &NewDocument) -> Option<ScanRow> {
        if new.is_fresh {
            return None;
        }
        let read = || self.read([new.key].into()).remove(&new.key).flatten();
        let committed = self.committed.get(&new.key).cloned().unwrap_or_else(read);
        document::row_over(self.collection.id, new.key, committed)
    }

    /// Adds a row that has no conflict to the write set.
    pub fn add(&self, new: NewDocument) {
        let key = new.key;
        new.record(&self.collection, self.level);
        if let Some(committed) = self.committed.get(&key) {
            let latest_time = committed.as_ref().map(|it| it.document.versions.latest_time());
            insert::keep_floor(&self.collection, key, self.level, latest_time);
        }
    }

    fn read(&self, mut keys: BTreeSet<Key>) -> BTreeMap<Key, Option<Seen>> {
        let Upsert { collection, level, .. } = self;
        keys.retain(|&key| document::shows_committed(collection.id, key));
        let sources = if self.updates { Sources::Nearest } else { Sources::Nobody };
        host::run(async |host| batch::read(host, collection.id, *level, sources, &keys).await)
            .or_raise()
    }
}
