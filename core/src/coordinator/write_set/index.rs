//! The last record of each document in a write set, in key order and in bounded memory.
//!
//! It is a B-tree of two levels. The directory stays in memory, at about two bytes for each record,
//! and the leaves that do not fit a cache go to the [`Spill`]. A spill that fails loses no record,
//! since the transaction may go on from a savepoint.

use std::collections::{BTreeMap, VecDeque};

use super::{Spill, WriteRecord};
use crate::cluster::state::CollectionId;
use crate::document::codec;
use crate::document::key::Key;

const RECORDS_PER_LEAF: usize = 64;
/// About 6 MB.
const CACHED_LEAVES: usize = if cfg!(test) { 4 } else { 1024 };

#[derive(Debug, Default)]
struct Leaf {
    /// Never empty while the leaf is cached.
    records: Vec<WriteRecord>,
    is_dirty: bool,
    /// Where it is in the spill, with its length and the room that it has there.
    place: Option<(u64, u32, u32)>,
}

/// Each leaf, by the least key that belongs in it.
pub type Directory = BTreeMap<Key, u32>;

#[derive(Debug, Default)]
pub struct Index {
    pub directories: BTreeMap<CollectionId, Directory>,
    leaves: Vec<Leaf>,
    /// Oldest first.
    cached: VecDeque<u32>,
}

impl Index {
    pub fn get(
        &mut self,
        spill: &mut impl Spill,
        collection: CollectionId,
        key: Key,
    ) -> Option<WriteRecord> {
        let (_, &number) = self.directories.get(&collection)?.range(..=key).next_back()?;
        let records = self.leaf(spill, number);
        records.binary_search_by_key(&key, |it| it.key).ok().map(|at| records[at])
    }

    /// The first record of the collection at or after `key`.
    pub fn seek(
        &mut self,
        spill: &mut impl Spill,
        collection: CollectionId,
        key: Key,
    ) -> Option<WriteRecord> {
        let directory = self.directories.get(&collection)?;
        let (&first, &number) = directory.range(..=key).next_back()?;
        let next = directory.range(first..).nth(1).map(|(_, &next)| next);
        let records = self.leaf(spill, number);
        let found = records.get(records.partition_point(|it| it.key < key)).copied();
        found.or_else(|| Some(self.leaf(spill, next?)[0]))
    }

    pub fn put(&mut self, spill: &mut impl Spill, record: WriteRecord) {
        let directory = self.directories.get(&record.collection);
        let Some((_, &number)) = directory.and_then(|it| it.range(..=record.key).next_back())
        else {
            self.make_room(spill);
            return self.add_leaf(Key::MIN, vec![record]);
        };
        self.leaf(spill, number);
        let Leaf { records, is_dirty, .. } = &mut self.leaves[number as usize];
        *is_dirty = true;
        let at = match records.binary_search_by_key(&record.key, |it| it.key) {
            Ok(at) => return records[at] = record,
            Err(at) => at,
        };
        if records.len() < RECORDS_PER_LEAF {
            return records.insert(at, record);
        }
        // A scan writes in key order, and would leave every leaf half empty.
        let mut upper =
            records.split_off(if at == RECORDS_PER_LEAF { at } else { RECORDS_PER_LEAF / 2 });
        match at.checked_sub(records.len()) {
            Some(at) => upper.insert(at, record),
            None => records.insert(at, record),
        }
        self.add_leaf(upper[0].key, upper);
        self.make_room(spill);
    }

    pub fn leaf(&mut self, spill: &mut impl Spill, number: u32) -> &[WriteRecord] {
        if let Leaf { records, place: Some((offset, length, _)), .. } =
            &self.leaves[number as usize]
            && records.is_empty()
        {
            let bytes = spill.read(*offset, *length as usize);
            self.make_room(spill);
            self.leaves[number as usize].records =
                codec::decode(&bytes).expect("the spill returns what was written");
            self.cached.push_back(number);
        }
        &self.leaves[number as usize].records
    }

    fn add_leaf(&mut self, first: Key, records: Vec<WriteRecord>) {
        let number = self.leaves.len() as u32;
        self.directories.entry(records[0].collection).or_default().insert(first, number);
        self.leaves.push(Leaf { records, is_dirty: true, place: None });
        self.cached.push_back(number);
    }

    fn make_room(&mut self, spill: &mut impl Spill) {
        while self.cached.len() >= CACHED_LEAVES {
            let leaf = &mut self.leaves[self.cached[0] as usize];
            if leaf.is_dirty {
                let mut bytes = Vec::from(codec::encode(&leaf.records));
                let length = bytes.len() as u32;
                leaf.place = Some(match leaf.place {
                    Some((offset, _, room)) if length <= room => {
                        spill.overwrite(offset, &bytes);
                        (offset, length, room)
                    }
                    _ => {
                        bytes.resize(bytes.len() * RECORDS_PER_LEAF / leaf.records.len(), 0);
                        (spill.append(&bytes), length, bytes.len() as u32)
                    }
                });
            }
            (leaf.records, leaf.is_dirty) = (Vec::new(), false);
            self.cached.pop_front();
        }
    }
}
