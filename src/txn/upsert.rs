//! One `INSERT … ON CONFLICT DO UPDATE`: locks its rows' ids, and finds the documents that have them.
//! `table::modify` drives it.
//!
//! One lock serves whether a row is then inserted or updated, since it keeps out every other writer.
//! The transaction's own writes are laid over what is committed only at each row's turn, since an
//! earlier row of the batch may have had that id.

use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::coordinator::scan::ScanRow;
use ring_core::document::key::Key;

use super::document::{self, NewDocument};
use super::insert;
use super::locked_rows::{LockedRows, Purpose, Reading};
use super::locks::Waiting;
use crate::storage::catalog::Found;

pub struct Upsert {
    collection: Found,
    level: Level,
    pub mode: LockMode,
    rows: LockedRows,
}

impl Upsert {
    pub fn new(collection: Found, level: Level, mode: LockMode) -> Self {
        let rows = LockedRows::new(collection.clone(), level, Purpose::Upsert);
        Upsert { collection, level, mode, rows }
    }

    pub fn look_ahead(&mut self, keys: impl Iterator<Item = Key>) {
        self.rows.read_ahead(self.mode, keys);
    }

    /// The document that has this id.
    pub fn existing(&mut self, key: Key) -> Option<ScanRow> {
        document::row_over(self.collection.id, key, self.read(key).committed)
    }

    /// Adds a row that has no conflict to the write set.
    pub fn add(&mut self, new: NewDocument) {
        let key = new.key;
        let is_read = !new.is_fresh && document::shows_committed(self.collection.id, key);
        let reading = is_read.then(|| self.read(key));
        new.record(&self.collection, self.level);
        if let Some(Reading { committed, .. }) = reading {
            let latest_time = committed.map(|it| it.document.versions.latest_time());
            insert::keep_floor(&self.collection, key, self.level, latest_time);
        }
    }

    fn read(&mut self, key: Key) -> Reading {
        self.rows.get(key, self.mode, Waiting::Wait).expect("a wait ends with the lock")
    }
}
