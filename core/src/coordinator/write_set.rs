//! A transaction's document writes, which its statements record and `commit` sends.
//!
//! The set is a log. Each record holds a document's whole pending change, earlier statements
//! included, and points at the record that it replaces. So a savepoint is a length, and a scan can
//! go on seeing the set as it was when the scan began. Contents go to a [`Spill`], and only the
//! index stays in memory.
//!
//! A large change that is edited again and again would be copied each time. So it gets a
//! [`Skeleton`], and the records that follow hold only their own edits, until those add up to the
//! size of the change.

mod change;
pub mod skeleton;

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

pub use self::change::{Body, Edit, PendingChange, Seen};
use crate::cluster::quorum::{Level, Levels};
use crate::cluster::state::CollectionId;
use crate::document::codec;
use crate::document::key::{Key, Span};
use crate::document::version::{Micros, NEVER};
use skeleton::Skeleton;

/// A smaller change than this gets no skeleton, since it is cheap enough to copy.
const LEAST_BYTES_FOR_SKELETON: u32 = 2 << 10;
/// The total size of changes with skeletons past which all skeletons are dropped. A skeleton takes
/// a few times as much memory as its change.
const MOST_BYTES_WITH_SKELETONS: usize = 16 << 20;

/// Append-only storage for the records' contents.
pub trait Spill {
    /// Returns where the bytes begin.
    fn append(&mut self, bytes: &[u8]) -> u64;
    fn read(&self, offset: u64, length: usize) -> Vec<u8>;
}

impl Spill for Vec<u8> {
    fn append(&mut self, bytes: &[u8]) -> u64 {
        self.extend_from_slice(bytes);
        (self.len() - bytes.len()) as u64
    }

    fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        self[offset as usize..][..length].to_vec()
    }
}

/// The time that a write's stamp must exceed. `None` until replicas have been asked.
pub type Floor = Option<Micros>;

/// The floor for a generated id, which nobody can have written before.
pub const FRESH: Floor = Some(0);

/// What `put_if` requires of the committed document. The condition applies to whatever the
/// transaction finally writes to that document.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub collection: CollectionId,
    pub key: Key,
    /// The expected [`crate::document::merge::Versions`] as text. `None` if the document must be
    /// absent.
    pub expected: Option<String>,
}

/// A position in the log: its length at a savepoint, or at the start of a scan.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogPosition(u32);

#[derive(Debug)]
pub struct WriteRecord {
    pub collection: CollectionId,
    pub key: Key,
    pub levels: Levels,
    pub floor: Floor,
    /// The encoded size of the whole change, amendments included.
    pub bytes: u32,
    pub is_patch: bool,
    /// From this time on, the commit must check the document's expiry.
    pub check_expiry_from: Micros,
    /// Whether the record holds only an edit of the record that it replaces, not a whole change.
    is_amendment: bool,
    offset: u64,
    length: u32,
    replaces: Option<u32>,
}

#[derive(Debug, Default)]
pub struct WriteSet<S> {
    log: Vec<WriteRecord>,
    latest: BTreeMap<(CollectionId, Key), u32>,
    spill: S,
    oldest_round: Option<u64>,
    /// The `put_if` condition, and the position of the record that brought it.
    condition: Option<(Condition, u32)>,
    /// The expiry that the condition also requires, and the position of the record that keeps it.
    kept_expiry: Option<(Option<Micros>, u32)>,
    /// Each skeleton describes its document as of that document's last record.
    skeletons: BTreeMap<(CollectionId, Key), Skeleton>,
    /// The size of the changes that were given skeletons since all skeletons were last dropped.
    bytes_with_skeletons: usize,
}

impl<S: Spill> WriteSet<S> {
    pub fn is_empty(&self) -> bool {
        self.log.is_empty()
    }

    pub fn mark(&self) -> LogPosition {
        LogPosition(
            u32::try_from(self.log.len()).expect("a transaction has fewer than 2^32 writes"),
        )
    }

    /// Records `change` in place of the document's pending change.
    pub fn record(
        &mut self,
        collection: CollectionId,
        key: Key,
        change: &PendingChange,
        level: Level,
        floor: Floor,
    ) {
        let encoded = codec::encode(change);
        // Spilling can fail, so it comes before the index changes.
        let offset = self.spill.append(&encoded);
        let LogPosition(position) = self.mark();
        let replaces = self.latest.insert((collection, key), position);
        let earlier = replaces.map(|at| self.log[at as usize].levels).unwrap_or_default();
        let (levels, bytes) = (earlier.with(level), encoded.len() as u32);
        let check_expiry_from = match change {
            PendingChange::Patch { edit, .. } if edit.expires_at.is_some() => 0,
            PendingChange::Patch { seen, .. } => {
                seen.document.versions.expires_at().unwrap_or(NEVER)
            }
            _ => NEVER,
        };
        self.log.push(WriteRecord {
            collection,
            key,
            levels,
            floor,
            bytes,
            is_patch: matches!(change, PendingChange::Patch { .. }),
            check_expiry_from,
            is_amendment: false,
            offset,
            length: bytes,
            replaces,
        });
        self.skeletons.remove(&(collection, key));
        if let PendingChange::Patch { seen, .. } = change {
            self.oldest_round = Some(seen.round.min(self.oldest_round.unwrap_or(u64::MAX)));
        }
    }

    /// Records an edit by itself. The document's skeleton must have admitted it.
    pub fn amend(&mut self, collection: CollectionId, key: Key, edit: &Edit, level: Level) {
        let encoded = codec::encode(edit);
        let (offset, length) = (self.spill.append(&encoded), encoded.len() as u32);
        let LogPosition(position) = self.mark();
        let replaces = self.latest.insert((collection, key), position);
        let earlier = &self.log[replaces.expect("it has a skeleton") as usize];
        let (levels, bytes) = (earlier.levels.with(level), earlier.bytes + length);
        // A patch keeps its floor, since the statement has just read the same versions at this
        // level too. A put has read nothing at this level, so its floor becomes unknown.
        let floor = earlier.floor.filter(|_| earlier.is_patch);
        let is_amendment = true;
        self.log.push(WriteRecord {
            levels,
            floor,
            bytes,
            is_amendment,
            offset,
            length,
            replaces,
            ..*earlier
        });
        self.skeletons
            .get_mut(&(collection, key))
            .expect("it has a skeleton")
            .amend(edit, position);
    }

    pub fn skeleton(&self, collection: CollectionId, key: Key) -> Option<&Skeleton> {
        self.skeletons.get(&(collection, key))
    }

    /// Whether the document's change is large and has been rewritten already. Most documents are
    /// written once or twice, and a skeleton would only slow those down.
    pub fn is_worth_a_skeleton(&self, collection: CollectionId, key: Key) -> bool {
        self.last_record(collection, key)
            .is_some_and(|last| last.replaces.is_some() && last.bytes >= LEAST_BYTES_FOR_SKELETON)
    }

    /// Keeps a skeleton for the document of the record that was just made.
    pub fn keep_skeleton(&mut self, collection: CollectionId, key: Key, mut skeleton: Skeleton) {
        let bytes = self.last_record(collection, key).expect("it was just made").bytes as usize;
        // With this cap, reading the amendments takes no longer than reading the change.
        skeleton.room = skeleton.room.min(bytes);
        if self.bytes_with_skeletons > MOST_BYTES_WITH_SKELETONS {
            (self.skeletons, self.bytes_with_skeletons) = Default::default();
        }
        self.bytes_with_skeletons += bytes;
        self.skeletons.insert((collection, key), skeleton);
    }

    pub fn last_record(&self, collection: CollectionId, key: Key) -> Option<&WriteRecord> {
        self.latest.get(&(collection, key)).map(|&at| &self.log[at as usize])
    }

    /// Notes a floor that was read at `level`, which saves the commit a read of the document's
    /// versions. Ignored if the document was written at another level too.
    pub fn learn_floor(&mut self, collection: CollectionId, key: Key, level: Level, floor: Micros) {
        let record = self.latest.get(&(collection, key)).map(|&at| &mut self.log[at as usize]);
        if let Some(record) = record.filter(|record| record.levels.each().eq([level])) {
            record.floor.get_or_insert(floor);
        }
    }

    /// Makes the record that was just made meet one more level.
    pub fn add_level(&mut self, collection: CollectionId, key: Key, level: Level) {
        let levels = &mut self.log[self.latest[&(collection, key)] as usize].levels;
        *levels = levels.with(level);
    }

    /// Attaches a `put_if` condition to the record that was just made, and adds the level `quorum`.
    pub fn require(&mut self, condition: Condition) {
        self.add_level(condition.collection, condition.key, Level::Quorum);
        let position = self.latest[&(condition.collection, condition.key)];
        self.condition.get_or_insert((condition, position));
    }

    pub fn condition(&self) -> Option<&Condition> {
        self.condition.as_ref().map(|(condition, _)| condition)
    }

    /// Notes that the record just made carries this expiry over, so the condition holds only if the
    /// committed document still has that expiry.
    pub fn keep_expiry(&mut self, at: Option<Micros>) {
        let LogPosition(next) = self.mark();
        self.kept_expiry.get_or_insert((at, next - 1));
    }

    pub fn kept_expiry(&self) -> Option<Option<Micros>> {
        self.kept_expiry.map(|(at, _)| at)
    }

    /// Whether a patch may rest on what was read before this round of the GC watermark.
    pub fn has_read_before(&self, round: u64) -> bool {
        self.oldest_round.is_some_and(|oldest| oldest < round)
    }

    /// Discards the records since `mark`. This must not fail, as it runs while a transaction
    /// aborts.
    pub fn roll_back_to(&mut self, mark: LogPosition) {
        let kept = self.log.len().min(mark.0 as usize);
        self.condition.take_if(|(_, position)| *position >= mark.0);
        self.kept_expiry.take_if(|(_, position)| *position >= mark.0);
        for (count, record) in self.log.drain(kept..).enumerate().rev() {
            let WriteRecord { collection, key, replaces, is_amendment, .. } = record;
            match self.skeletons.get_mut(&(collection, key)) {
                Some(skeleton) if is_amendment => skeleton.undo((kept + count) as u32),
                _ => drop(self.skeletons.remove(&(collection, key))),
            }
            match replaces {
                Some(at) => self.latest.insert((collection, key), at),
                None => self.latest.remove(&(collection, key)),
            };
        }
    }

    pub fn pending(
        &self,
        collection: CollectionId,
        key: Key,
        as_of: LogPosition,
    ) -> Option<PendingChange> {
        let record = self.as_of(*self.latest.get(&(collection, key))?, as_of)?;
        Some(self.change(record))
    }

    /// The least key in `span` that had a pending change at `as_of`.
    pub fn first_key(
        &self,
        collection: CollectionId,
        span: Span,
        as_of: LogPosition,
    ) -> Option<Key> {
        let mut within = self.latest.range((collection, span.first)..=(collection, span.last));
        within.find_map(|(_, &at)| self.as_of(at, as_of)).map(|record| record.key)
    }

    /// Each document's last record, in the order of collection and key.
    pub fn records(&self) -> impl Iterator<Item = &WriteRecord> {
        self.latest.values().map(|&at| &self.log[at as usize])
    }

    /// The whole change as of `record`, with its amendments applied.
    pub fn change(&self, record: &WriteRecord) -> PendingChange {
        let (mut whole, mut amendments) = (record, Vec::new());
        while let Some(earlier) = whole.replaces.filter(|_| whole.is_amendment) {
            amendments.push(whole);
            whole = &self.log[earlier as usize];
        }
        let change = self.decode(whole);
        if amendments.is_empty() {
            return change;
        }
        let later = Edit::chain(amendments.into_iter().rev().map(|record| self.decode(record)));
        match change {
            PendingChange::Put(body) => PendingChange::Put(later.over(&body)),
            PendingChange::Patch { edit, seen } => {
                PendingChange::Patch { edit: edit.then(later), seen }
            }
            PendingChange::Delete => unreachable!("a delete has no skeleton"),
        }
    }

    fn decode<T: DeserializeOwned>(&self, record: &WriteRecord) -> T {
        let bytes = self.spill.read(record.offset, record.length as usize);
        codec::decode(&bytes).expect("the spill returns what was appended")
    }

    /// Moves each collection's writes to the id that `new_id` gives, or drops them if it gives
    /// none. Earlier records keep their old ids, so only a commit may follow.
    pub fn readdress(&mut self, new_id: impl Fn(CollectionId) -> Option<CollectionId>) {
        self.skeletons.clear();
        for ((old, key), at) in std::mem::take(&mut self.latest) {
            let Some(new) = new_id(old) else { continue };
            let record = &mut self.log[at as usize];
            // What was read under the old id says nothing of the versions to beat.
            record.floor = record.floor.filter(|_| new == old);
            record.collection = new;
            self.latest.insert((new, key), at);
        }
        self.condition = self.condition.take().and_then(|(condition, at)| {
            Some((Condition { collection: new_id(condition.collection)?, ..condition }, at))
        });
    }

    pub fn into_spill(self) -> S {
        self.spill
    }

    fn as_of(&self, mut at: u32, mark: LogPosition) -> Option<&WriteRecord> {
        while at >= mark.0 {
            at = self.log[at as usize].replaces?;
        }
        Some(&self.log[at as usize])
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    const DOCS: CollectionId = CollectionId(1);

    fn key(token: i64) -> Key {
        Key { token, id: Uuid::nil() }
    }

    #[test]
    fn rolling_back_restores_the_earlier_change_and_its_level() {
        let mut set = WriteSet::<Vec<u8>>::default();
        set.record(DOCS, key(1), &PendingChange::Put(Body::default()), Level::One, FRESH);
        let savepoint = set.mark();
        set.record(DOCS, key(1), &PendingChange::Delete, Level::All, None);
        set.record(DOCS, key(2), &PendingChange::Delete, Level::All, None);
        set.roll_back_to(savepoint);

        let [record] = set.records().collect::<Vec<_>>()[..] else { panic!("one record is left") };
        assert!(matches!(set.change(record), PendingChange::Put(_)));
        assert_eq!((record.levels.each().max(), record.floor), (Some(Level::One), FRESH));
    }

    #[test]
    fn a_floor_that_was_read_at_one_level_does_not_serve_another() {
        let mut set = WriteSet::<Vec<u8>>::default();
        set.record(DOCS, key(2), &PendingChange::Delete, Level::All, None);
        for token in 1..=2 {
            set.record(DOCS, key(token), &PendingChange::Delete, Level::One, None);
            set.learn_floor(DOCS, key(token), Level::One, 7);
        }
        assert_eq!(Vec::from_iter(set.records().map(|record| record.floor)), [Some(7), None]);
    }

    #[test]
    fn a_mark_hides_later_writes() {
        let mut set = WriteSet::<Vec<u8>>::default();
        set.record(DOCS, key(2), &PendingChange::Put(Body::default()), Level::One, None);
        let began = set.mark();
        for token in 1..=3 {
            set.record(DOCS, key(token), &PendingChange::Delete, Level::One, None);
        }

        assert_eq!(set.first_key(DOCS, Span::ALL, began), Some(key(2)));
        assert_eq!(set.first_key(DOCS, Span::ALL.after(key(2)).unwrap(), began), None);
        assert!(matches!(set.pending(DOCS, key(2), began), Some(PendingChange::Put(_))));
    }
}
