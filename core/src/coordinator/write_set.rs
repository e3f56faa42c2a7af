//! A transaction's document writes, which its statements record and `commit` sends.
//!
//! The set is a log. Each record holds a document's whole pending change, earlier statements
//! included, and points at the record that it replaces. So a savepoint is a position, and a scan can
//! go on seeing the set as it was when the scan began. Contents and replaced records go to a
//! [`Spill`], and so does most of a large index, so memory does not grow with the writes.
//!
//! A large change that is edited again and again would be copied each time. So it gets a
//! [`Skeleton`], and the records that follow hold only their own edits, until those add up to the
//! size of the change.

mod change;
mod index;
pub mod skeleton;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::change::{Body, Edit, PendingChange, Seen};
use crate::cluster::quorum::{Level, Levels};
use crate::cluster::state::CollectionId;
use crate::document::codec;
use crate::document::key::{Key, Span};
use crate::document::version::{Micros, NEVER};
use index::Index;
use skeleton::Skeleton;

/// A smaller change than this gets no skeleton, since it is cheap enough to copy.
const LEAST_BYTES_FOR_SKELETON: u32 = 2 << 10;
/// The total size of changes with skeletons past which all skeletons are dropped. A skeleton takes
/// a few times as much memory as its change.
const MOST_BYTES_WITH_SKELETONS: usize = 16 << 20;

/// Storage for what need not be in memory.
pub trait Spill {
    /// Returns where the bytes begin.
    fn append(&mut self, bytes: &[u8]) -> u64;
    fn read(&self, offset: u64, length: usize) -> Vec<u8>;
    /// Replaces the start of what one call appended.
    fn overwrite(&mut self, offset: u64, bytes: &[u8]);
}

impl Spill for Vec<u8> {
    fn append(&mut self, bytes: &[u8]) -> u64 {
        self.extend_from_slice(bytes);
        (self.len() - bytes.len()) as u64
    }

    fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        self[offset as usize..][..length].to_vec()
    }

    fn overwrite(&mut self, offset: u64, bytes: &[u8]) {
        self[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// Where a value is in the spill.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Spilled {
    offset: u64,
    length: u32,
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogPosition(u32);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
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
    position: u32,
    content: Spilled,
    replaces: Option<Spilled>,
}

#[derive(Debug, Default)]
pub struct WriteSet<S> {
    next_position: u32,
    /// The positions that were rolled back, in ascending order. Their records are passed over rather
    /// than removed, since a rollback must not touch the spill, which can fail.
    rolled_back: Vec<Range<u32>>,
    latest: RefCell<Index>,
    spill: RefCell<S>,
    oldest_round: Option<u64>,
    /// The `put_if` condition, and the position of the record that brought it.
    condition: Option<(Condition, u32)>,
    /// The expiry that the condition also requires, and the position of the record that keeps it.
    kept_expiry: Option<(Option<Micros>, u32)>,
    /// Each skeleton describes its document as of that document's last record, and comes with the
    /// position of the record that it was made for.
    skeletons: BTreeMap<(CollectionId, Key), (u32, Skeleton)>,
    /// The size of the changes that were given skeletons since all skeletons were last dropped.
    bytes_with_skeletons: usize,
}

impl<S: Spill> WriteSet<S> {
    pub fn is_empty(&self) -> bool {
        self.next_position == 0 || self.rolled_back.first() == Some(&(0..self.next_position))
    }

    pub fn mark(&self) -> LogPosition {
        LogPosition(self.next_position)
    }

    /// Keeps a value out of memory until the set is dropped.
    pub fn spill(&self, value: &impl Serialize) -> Spilled {
        let encoded = codec::encode(value);
        Spilled { offset: self.spill.borrow_mut().append(&encoded), length: encoded.len() as u32 }
    }

    pub fn unspill<T: DeserializeOwned>(&self, Spilled { offset, length }: Spilled) -> T {
        let bytes = self.spill.borrow().read(offset, length as usize);
        codec::decode(&bytes).expect("the spill returns what was appended")
    }

    /// Counts the record before the index can fail, so that a rollback always covers it.
    fn push(&mut self, record: WriteRecord) {
        self.next_position =
            self.next_position.checked_add(1).expect("a transaction has fewer than 2^32 writes");
        self.latest.get_mut().put(self.spill.get_mut(), record);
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
        let (content, earlier) = (self.spill(change), self.last_record(collection, key));
        let levels = earlier.map(|it| it.levels).unwrap_or_default().with(level);
        let check_expiry_from = match change {
            PendingChange::Patch { edit, .. } if edit.expires_at.is_some() => 0,
            PendingChange::Patch { seen, .. } => {
                seen.document.versions.expires_at().unwrap_or(NEVER)
            }
            _ => NEVER,
        };
        self.skeletons.remove(&(collection, key));
        self.push(WriteRecord {
            collection,
            key,
            levels,
            floor,
            bytes: content.length,
            is_patch: matches!(change, PendingChange::Patch { .. }),
            check_expiry_from,
            is_amendment: false,
            position: self.next_position,
            content,
            replaces: earlier.map(|it| self.spill(&it)),
        });
        if let PendingChange::Patch { seen, .. } = change {
            self.oldest_round = Some(seen.round.min(self.oldest_round.unwrap_or(u64::MAX)));
        }
    }

    /// Records an edit by itself. The document's skeleton must have admitted it.
    pub fn amend(&mut self, collection: CollectionId, key: Key, edit: &Edit, level: Level) {
        let earlier = self.last_record(collection, key).expect("it has a skeleton");
        let (content, position) = (self.spill(edit), self.next_position);
        self.push(WriteRecord {
            levels: earlier.levels.with(level),
            // A patch keeps its floor, since the statement has just read the same versions at this
            // level too. A put has read nothing at this level, so its floor becomes unknown.
            floor: earlier.floor.filter(|_| earlier.is_patch),
            bytes: earlier.bytes + content.length,
            is_amendment: true,
            position,
            content,
            replaces: Some(self.spill(&earlier)),
            ..earlier
        });
        let (_, skeleton) = self.skeletons.get_mut(&(collection, key)).expect("it has a skeleton");
        skeleton.amend(edit, position);
    }

    pub fn skeleton(&self, collection: CollectionId, key: Key) -> Option<&Skeleton> {
        self.skeletons.get(&(collection, key)).map(|(_, skeleton)| skeleton)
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
        self.skeletons.insert((collection, key), (self.next_position - 1, skeleton));
    }

    pub fn last_record(&self, collection: CollectionId, key: Key) -> Option<WriteRecord> {
        self.record_as_of(collection, key, self.mark())
    }

    /// The position of the document's last record.
    pub fn last_written(&self, collection: CollectionId, key: Key) -> Option<LogPosition> {
        self.last_record(collection, key).map(|record| LogPosition(record.position))
    }

    /// Notes a floor that was read at `level`, which saves the commit a read of the document's
    /// versions. Ignored if the document was written at another level too.
    pub fn learn_floor(&mut self, collection: CollectionId, key: Key, level: Level, floor: Micros) {
        let lacks_it = |it: &WriteRecord| it.floor.is_none() && it.levels.each().eq([level]);
        if let Some(record) = self.last_record(collection, key).filter(lacks_it) {
            let record = WriteRecord { floor: Some(floor), ..record };
            self.latest.get_mut().put(self.spill.get_mut(), record);
        }
    }

    /// Makes the record that was just made meet one more level.
    pub fn add_level(&mut self, collection: CollectionId, key: Key, level: Level) {
        let last = self.last_record(collection, key).expect("it was just made");
        let record = WriteRecord { levels: last.levels.with(level), ..last };
        self.latest.get_mut().put(self.spill.get_mut(), record);
    }

    /// Attaches a `put_if` condition to the record that was just made, and adds the level `quorum`.
    pub fn require(&mut self, condition: Condition) {
        self.add_level(condition.collection, condition.key, Level::Quorum);
        self.condition.get_or_insert((condition, self.next_position - 1));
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
    pub fn roll_back_to(&mut self, LogPosition(mark): LogPosition) {
        if mark >= self.next_position {
            return;
        }
        self.condition.take_if(|(_, position)| *position >= mark);
        self.kept_expiry.take_if(|(_, position)| *position >= mark);
        self.skeletons.retain(|_, (made_at, skeleton)| {
            skeleton.undo(mark);
            *made_at < mark
        });
        let mut first = mark;
        while let Some(earlier) = self.rolled_back.pop_if(|earlier| earlier.end >= mark) {
            first = first.min(earlier.start);
        }
        self.rolled_back.push(first..self.next_position);
    }

    pub fn pending(
        &self,
        collection: CollectionId,
        key: Key,
        as_of: LogPosition,
    ) -> Option<PendingChange> {
        self.record_as_of(collection, key, as_of).map(|record| self.change(&record))
    }

    /// The least key in `span` that had a pending change at `as_of`.
    pub fn first_key(
        &self,
        collection: CollectionId,
        span: Span,
        as_of: LogPosition,
    ) -> Option<Key> {
        self.records_in(collection, span, as_of).next().map(|record| record.key)
    }

    /// Each document's last record, in the order of collection and key.
    pub fn records(&self) -> impl Iterator<Item = WriteRecord> {
        self.records_after(None)
    }

    /// Those of [`Self::records`] that follow this document's.
    pub fn records_after(
        &self,
        last: Option<(CollectionId, Key)>,
    ) -> impl Iterator<Item = WriteRecord> {
        let next = |from: Bound<CollectionId>| {
            self.latest.borrow().directories.range((from, Bound::Unbounded)).next().map(|it| *it.0)
        };
        let first = next(last.map_or(Bound::Unbounded, |(it, _)| Bound::Included(it)));
        let collections = std::iter::successors(first, move |&it| next(Bound::Excluded(it)));
        collections.flat_map(move |collection| {
            let last = last.filter(|(its, _)| *its == collection);
            let span = last.map_or(Some(Span::ALL), |(_, key)| Span::ALL.after(key));
            span.into_iter().flat_map(move |span| self.records_in(collection, span, self.mark()))
        })
    }

    pub(super) fn records_in(
        &self,
        collection: CollectionId,
        span: Span,
        as_of: LogPosition,
    ) -> impl Iterator<Item = WriteRecord> {
        let mut rest = Some(span);
        let latest = std::iter::from_fn(move || {
            let (span, mut spill) = (rest.take()?, self.spill.borrow_mut());
            let record = self.latest.borrow_mut().seek(&mut *spill, collection, span.first)?;
            rest = span.after(record.key);
            (record.key <= span.last).then_some(record)
        });
        latest.filter_map(move |record| self.as_of(record, as_of))
    }

    /// The whole change as of `record`, with its amendments applied.
    pub fn change(&self, record: &WriteRecord) -> PendingChange {
        let (mut whole, mut amendments) = (*record, Vec::new());
        while let Some(earlier) = whole.replaces.filter(|_| whole.is_amendment) {
            amendments.push(whole.content);
            whole = self.unspill(earlier);
        }
        let change = self.unspill(whole.content);
        if amendments.is_empty() {
            return change;
        }
        let later = Edit::chain(amendments.into_iter().rev().map(|edit| self.unspill(edit)));
        match change {
            PendingChange::Put(body) => PendingChange::Put(later.over(&body)),
            PendingChange::Patch { edit, seen } => {
                PendingChange::Patch { edit: edit.then(later), seen }
            }
            PendingChange::Delete => unreachable!("a delete has no skeleton"),
        }
    }

    /// Moves each collection's writes to the id that `new_id` gives, or drops them if it gives
    /// none. Earlier records keep their old ids, so only a commit may follow.
    pub fn readdress(&mut self, new_id: impl Fn(CollectionId) -> Option<CollectionId>) {
        self.skeletons.clear();
        let latest = self.latest.get_mut();
        let moved =
            Vec::from_iter(latest.directories.extract_if(.., |&old, _| new_id(old) != Some(old)));
        for (old, directory) in moved {
            let Some(collection) = new_id(old) else { continue };
            for leaf in directory.into_values() {
                for record in self.latest.get_mut().leaf(self.spill.get_mut(), leaf).to_vec() {
                    let Some(record) = self.as_of(record, self.mark()) else { continue };
                    // What was read under the old id says nothing of the versions to beat.
                    let record = WriteRecord { collection, floor: None, ..record };
                    self.latest.get_mut().put(self.spill.get_mut(), record);
                }
            }
        }
        self.condition = self.condition.take().and_then(|(condition, at)| {
            Some((Condition { collection: new_id(condition.collection)?, ..condition }, at))
        });
    }

    pub fn into_spill(self) -> S {
        self.spill.into_inner()
    }

    fn record_as_of(
        &self,
        collection: CollectionId,
        key: Key,
        as_of: LogPosition,
    ) -> Option<WriteRecord> {
        let latest =
            self.latest.borrow_mut().get(&mut *self.spill.borrow_mut(), collection, key)?;
        self.as_of(latest, as_of)
    }

    fn as_of(
        &self,
        mut record: WriteRecord,
        LogPosition(mark): LogPosition,
    ) -> Option<WriteRecord> {
        let is_rolled_back = |position| {
            let next = self.rolled_back.partition_point(|range| range.end <= position);
            self.rolled_back.get(next).is_some_and(|range| range.contains(&position))
        };
        while record.position >= mark || is_rolled_back(record.position) {
            record = self.unspill(record.replaces?);
        }
        Some(record)
    }
}

#[cfg(test)]
mod tests;
