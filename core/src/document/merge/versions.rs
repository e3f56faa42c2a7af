//! What a copy records about the writes that made it. Reads and repair compare these versions in
//! place of the content, so equal versions must imply equal content.
//!
//! [`Base`] and [`FieldWrite`] are stored by variant number. A new kind of either must be a new
//! last variant, so that stored bytes keep their meaning.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher24;

use crate::document::frozen::Format1;
use crate::document::operations::{Chunk, Journal};
use crate::document::version::{Micros, NEVER, Stamp, Version};
use crate::document::{codec, path};

const VERSION_BYTES: usize = 64;
/// How far a user's patch may grow [`Versions::assignment_bytes`]: about 50,000 fields. Every read
/// decodes them.
pub const MAX_VERSIONS_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Base {
    Put(Version),
    Delete(Version),
}

impl Base {
    pub fn version(self) -> Version {
        match self {
            Base::Put(version) | Base::Delete(version) => version,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FieldWrite {
    /// The field was set or unset.
    Assigned(Version),
}

impl FieldWrite {
    pub fn version(self) -> Version {
        match self {
            FieldWrite::Assigned(version) => version,
        }
    }
}

/// When a document expires, as set by its put or by a later patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Expiry {
    pub version: Version,
    pub at: Option<Micros>,
}

/// The users' writes that a sweeper saw in a document when it removed it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Removal {
    pub(super) base: Version,
    pub(super) fields: BTreeMap<String, Stamp>,
    pub(super) expiry: Option<Stamp>,
    pub(super) time: Micros,
}

impl Removal {
    pub(super) fn of(seen: &Versions, time: Micros) -> Box<Removal> {
        Box::new(Removal {
            base: seen.base_version().expect("the document has a base"),
            fields: seen.field_stamps().map(|(name, stamp)| (name.clone(), stamp)).collect(),
            expiry: seen.expiry.map(|expiry| expiry.version.user),
            time,
        })
    }

    fn join(mut self: Box<Self>, other: Box<Self>) -> Box<Self> {
        if self.base != other.base {
            return if self.base > other.base { self } else { other };
        }
        for (name, stamp) in other.fields {
            self.fields.entry(name).and_modify(|own| *own = stamp.max(*own)).or_insert(stamp);
        }
        (self.expiry, self.time) = (self.expiry.max(other.expiry), self.time.max(other.time));
        self
    }
}

/// Everything about a document but its content. Equal versions imply equal content.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Versions {
    pub base: Option<Base>,
    /// The field writes and object marks, by [`path`]. Each is later than the base, and than the
    /// writes of its parents.
    pub fields: BTreeMap<String, FieldWrite>,
    /// Its version is never earlier than the base's.
    pub expiry: Option<Expiry>,
    /// The sweeper's removal of the current base, if any.
    pub removal: Option<Box<Removal>>,
    /// The job of the last migration that changed the document, or zero.
    pub migrated_by: u64,
    /// The journal of each field that has operations, by path. No journal here is empty.
    pub operations: BTreeMap<String, Journal>,
}

impl Versions {
    pub fn is_visible(&self, now: Micros) -> bool {
        now < self.visible_until()
    }

    /// The time at which readers stop seeing the document. Zero if it is hidden at any time.
    pub fn visible_until(&self) -> Micros {
        match self.base {
            Some(Base::Put(_)) if self.removed_at().is_none() => self.expires_at().unwrap_or(NEVER),
            _ => 0,
        }
    }

    pub fn expires_at(&self) -> Option<Micros> {
        self.expiry?.at
    }

    /// When the sweeper removed the document, unless a user's write has undone that.
    pub fn removed_at(&self) -> Option<Micros> {
        let removal = self.removal.as_ref()?;
        let was_seen = |(name, stamp): (&String, Stamp)| {
            stamp <= *removal.fields.get(name).unwrap_or(&removal.base.user)
        };
        (self.field_stamps().all(was_seen) && self.expiry.map(|e| e.version.user) <= removal.expiry)
            .then_some(removal.time)
    }

    /// The time from which this copy only waits to be purged. It is never before the write that
    /// caused the death, or a search that follows deaths in order of time would miss the copy.
    pub fn dead_at(&self) -> Micros {
        let time = match self.base {
            Some(Base::Put(_)) => {
                let expired = self.expiry.and_then(|e| Some(e.at?.max(e.version.user.time)));
                expired.unwrap_or(NEVER).min(self.removed_at().unwrap_or(NEVER))
            }
            Some(Base::Delete(version)) => version.user.time,
            None => self.latest_time(),
        };
        time.min(NEVER)
    }

    /// No replica purges this copy before the GC watermark has reached this time.
    pub fn purgeable_at(&self) -> Micros {
        self.dead_at().max(self.latest_time())
    }

    pub fn base_version(&self) -> Option<Version> {
        self.base.map(Base::version)
    }

    /// The version of the last write that assigned this field, by itself or as part of a parent.
    pub fn of_field(&self, name: &str) -> Option<Version> {
        let writes = path::lineage(name).filter_map(|it| self.fields.get(it));
        writes.map(|write| write.version()).max().or(self.base_version())
    }

    /// When a user last assigned this field or a part of it, or operated on one of those.
    pub fn time_of_field(&self, name: &str) -> Option<Micros> {
        let operated = self.operations.range(path::within(name)).filter_map(|(_, its)| its.span());
        let parts = self.fields.range(path::beneath(name)).map(|(_, write)| write.version());
        let assigned = parts.chain(self.of_field(name)).map(|version| version.user);
        Some(assigned.chain(operated.map(|(_, last)| last)).max()?.time)
    }

    /// The time of the earliest write that awaits a fold: an operation, or if the document
    /// [is crowded](Self::is_crowded), any nested write.
    pub fn operated_at(&self) -> Micros {
        let spans = self.operations.values().filter_map(Journal::span);
        let first = spans.map(|(first, _)| first.time.min(NEVER - 1)).fold(NEVER, Micros::min);
        if self.is_crowded() { first.min(self.nested_at()) } else { first }
    }

    /// The time of a user's latest write, or zero if there was none.
    pub fn latest_time(&self) -> Micros {
        self.each().map(|version| version.user.time).max().unwrap_or(0)
    }

    /// Like [`Self::latest_time`], but counting background writes too.
    pub fn written_at(&self) -> Micros {
        let background = self.each().filter_map(|version| Some(version.background?.time));
        background.fold(self.latest_time(), Micros::max).min(NEVER)
    }

    fn each(&self) -> impl Iterator<Item = Version> {
        let fields = self.fields.values().map(|write| write.version());
        let fields = fields.chain(self.last_operations().map(|(_, stamp)| stamp.into()));
        fields.chain(self.base_version()).chain(self.expiry.map(|expiry| expiry.version))
    }

    fn last_operations(&self) -> impl Iterator<Item = (&String, Stamp)> {
        self.operations.iter().filter_map(|(name, journal)| Some((name, journal.span()?.1)))
    }

    /// The stamps of users' field writes and operations since the base. Where a field comes twice,
    /// the later stamp comes last. Object marks are left out, since each has a write beneath it.
    fn field_stamps(&self) -> impl Iterator<Item = (&String, Stamp)> {
        let writes = self.fields.iter().filter(|(key, _)| path::marked(key).is_none());
        let assigned = writes.map(|(name, write)| (name, write.version().user));
        assigned.chain(self.last_operations())
    }

    /// The stamp of the field's latest assignment on either side. Merging drops the operations up
    /// to it.
    pub(super) fn joint_floor(&self, other: &Versions, name: &str) -> Option<Stamp> {
        Some(self.of_field(name).max(other.of_field(name))?.user)
    }

    /// A field for which merging the two may lose increments, unless more are first listed from the
    /// archive.
    pub fn inexact_field(&self, other: &Versions) -> Option<String> {
        let none = Journal::default();
        let is_inexact = |name: &&String| {
            let [own, its] = [self, other].map(|it| it.operations.get(*name).unwrap_or(&none));
            !own.joins_exactly(its, self.joint_floor(other, name))
        };
        self.operations.keys().chain(other.operations.keys()).find(is_inexact).cloned()
    }

    /// Moves old increments out of the journals, and returns them as chunks for the archive.
    /// Versions are stored and compared in this short form.
    pub fn shorten(&mut self) -> BTreeMap<String, Vec<Chunk>> {
        let each = self.operations.iter_mut().map(|(name, its)| (name.clone(), its.shorten()));
        each.filter(|(_, chunks)| !chunks.is_empty()).collect()
    }

    #[must_use]
    pub fn shortened(&self) -> Versions {
        let mut versions = self.clone();
        versions.shorten();
        versions
    }

    /// Undoes [`Self::shorten`].
    pub fn lengthen(&mut self, taken: BTreeMap<String, Vec<Chunk>>) {
        for (name, chunks) in taken {
            let journal = self.operations.get_mut(&name).expect("they were taken from it");
            assert!(chunks.into_iter().rev().all(|chunk| journal.lengthen(chunk)));
        }
    }

    /// The canonical encoding of these versions, however they are stored or sent. Digests, purge
    /// conditions and version tokens are made from it, and nodes of different releases compare
    /// those. So it must never change for versions that an earlier release could hold: a new part
    /// may add bytes only where it is used. `merge::canonical` lists the fields.
    pub fn canonical(&self) -> Bytes {
        codec::encode(&(self.format(), Format1(self)))
    }

    /// The first byte of [`Self::canonical`], which digests cover and version tokens do not. Format 2
    /// has the layout of format 1, but its keys are paths, which a release that knows only format 1
    /// would take for names.
    pub fn format(&self) -> u8 {
        if self.is_nested() { 2 } else { 1 }
    }

    /// Reads [`Self::latest_time`] back from a version token.
    pub fn time_in(text: &str) -> Option<Micros> {
        text.split_once('-')?.0.parse().ok()
    }

    pub fn unlisted_increments(&self) -> u64 {
        self.operations.values().map(Journal::unlisted_count).fold(0, u64::saturating_add)
    }

    /// Whether merging `other` into this would change nothing. False if that depends on increments
    /// that are not listed.
    pub fn covers(&self, other: &Versions) -> bool {
        self.base_version() >= other.base_version()
            && self.missing(other).next().is_none()
            && self.migrated_by >= other.migrated_by
            && self.expiry == self.later_expiry(other)
            && self.removal == self.joint_removal(other)
            && other.operations.iter().all(|(name, its)| self.covers_journal(other, name, its))
    }

    pub(super) fn covers_journal(&self, other: &Versions, name: &str, its: &Journal) -> bool {
        let none = Journal::default();
        let own = self.operations.get(name).unwrap_or(&none);
        own.covers(its, self.joint_floor(other, name))
            && (own.under >= its.under || self.of_field(name) > other.of_field(name))
    }

    /// The expiry after a merge. For this method and the next, `self` must be the side with the
    /// later base.
    pub(super) fn later_expiry(&self, other: &Versions) -> Option<Expiry> {
        self.expiry.max(other.expiry).filter(|expiry| Some(expiry.version) >= self.base_version())
    }

    pub(super) fn joint_removal(&self, other: &Versions) -> Option<Box<Removal>> {
        let both = self.removal.iter().chain(&other.removal).cloned();
        both.reduce(Removal::join).filter(|removal| Some(removal.base) == self.base_version())
    }

    pub(super) fn missing<'o>(
        &self,
        other: &'o Versions,
    ) -> impl Iterator<Item = (&'o String, &'o FieldWrite)> {
        other.fields.iter().filter(|(name, write)| Some(write.version()) > self.of_field(name))
    }

    /// Roughly how much room this takes, for budgets.
    pub fn bytes(&self) -> usize {
        let journal = |(name, its): (&String, &Journal)| Self::field_bytes(name) + its.bytes();
        self.assignment_bytes() + self.operations.iter().map(journal).sum::<usize>()
    }

    /// The share of [`Self::bytes`] that no fold takes away.
    pub fn assignment_bytes(&self) -> usize {
        let names = self.fields.keys().chain(self.removal.iter().flat_map(|r| r.fields.keys()));
        VERSION_BYTES + names.map(|name| Self::field_bytes(name)).sum::<usize>()
    }

    pub fn field_bytes(name: &str) -> usize {
        VERSION_BYTES + name.len()
    }
}

/// The token of `ring.version`: the latest time, then a digest that differs whenever any version
/// does.
impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digest = SipHasher24::new().hash(&self.canonical()[1..]);
        write!(f, "{}-{digest:016x}", self.latest_time())
    }
}
