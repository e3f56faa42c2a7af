//! Documents, and the merge that makes replicas converge.
//!
//! A document is a base (the last put or delete) and the top-level fields written since. Merging
//! keeps the later base and the later write of each field, and drops field writes that the base
//! covers. It must stay commutative, associative and idempotent, since replicas and coordinators
//! merge writes in any order and any number of times. "Later" is the order of [`Version`]: time,
//! then node, then serial number. The kind of write plays no part in it.
//!
//! Content is kept assembled. A field write lists only its version: its value is in the content, or
//! missing from it if the field was unset. Field writes over a delete, or over a base that has not
//! arrived, stay hidden in the content, because a put that is older than they are may still come.
//!
//! The expiry merges like one more field. The sweeper writes a [`Removal`], since a delete would
//! beat a concurrent patch. A removal hides the document only until a write comes that the sweeper
//! did not see.
//!
//! A field may also have [operations](crate::document::operations), on top of what was last
//! assigned to it. Merging keeps those of both sides that follow that assignment.

mod canonical;
mod versions;

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::json::Json;
use super::operations::{Journal, Operation};
use super::version::{Micros, Stamp, Version};
pub use versions::{Base, Expiry, FieldWrite, MAX_VERSIONS_BYTES, Removal, Versions};

/// A document's versions and content. The default is a document that was never written, and merging
/// with it changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Document {
    pub versions: Versions,
    pub content: Json,
}

impl Document {
    pub fn put(version: Version, content: Json) -> Self {
        Self::based(Base::Put(version), content)
    }

    pub fn tombstone(version: Version) -> Self {
        Self::based(Base::Delete(version), Json::default())
    }

    /// Writes the named fields: those in `values` are set, and the others unset.
    pub fn patch(version: Version, names: impl IntoIterator<Item = String>, values: Json) -> Self {
        let fields = names.into_iter().map(|name| (name, FieldWrite::Assigned(version))).collect();
        Document { versions: Versions { fields, ..Versions::default() }, content: values }
    }

    pub fn operation(stamp: Stamp, operations: BTreeMap<String, Operation>) -> Self {
        let journals = operations.into_iter().map(|(name, it)| (name, Journal::of(stamp, it)));
        Document::default().with_journals(journals.collect())
    }

    /// Replaces the journals of these fields, and updates the fields' values. Empty journals are
    /// dropped.
    fn with_journals(mut self, journals: BTreeMap<String, Journal>) -> Self {
        let values = journals.iter().map(|(name, its)| (name.clone(), its.value())).collect();
        self.versions.operations.extend(journals);
        self.versions.operations.retain(|_, journal| journal.span().is_some());
        Document { content: self.content.with(&values), ..self }
    }

    /// The content as it was last assigned, with no operation applied.
    pub fn assigned_content(&self) -> Json {
        let journals = self.versions.operations.iter();
        self.content.with(&journals.map(|(name, its)| (name.clone(), its.under.clone())).collect())
    }

    /// This document without its tallies of archived increments, so that it can be sent to a
    /// replica. A tally is of no use without the archive that it sums up.
    #[must_use]
    pub fn listed_only(mut self) -> Self {
        let tallied = self.versions.operations.extract_if(.., |_, its| its.unlisted_count() > 0);
        let journals = tallied.map(|(name, its)| (name, its.listed_only())).collect();
        self.with_journals(journals)
    }

    /// The patch that replaces the operations up to `time`, all of which this document must have.
    /// The patch's versions derive from those operations, so two nodes that fold at once write the
    /// same patch.
    pub fn fold(&self, time: Micros) -> Document {
        let (mut versions, mut values) = (Versions::default(), BTreeMap::new());
        for (name, journal) in &self.versions.operations {
            let Some((user, value)) = journal.until(time) else { continue };
            let background = self.versions.of_field(name).and_then(|version| version.background);
            versions
                .fields
                .insert(name.clone(), FieldWrite::Assigned(Version { user, background }));
            values.insert(name.clone(), value);
        }
        Document { versions, content: Json::default().with(&values) }
    }

    /// Makes a put or a patch with this version also say when the document expires.
    #[must_use]
    pub fn expiring(mut self, version: Version, at: Option<Micros>) -> Self {
        self.versions.expiry = Some(Expiry { version, at });
        self
    }

    /// This document after background work has set the named fields to their `values`. Each field
    /// keeps its user's stamp, and its operations, which then apply to the new value. `stamp` must
    /// be above [`Versions::written_at`].
    #[must_use]
    pub fn rewritten(mut self, stamp: Stamp, names: &BTreeSet<String>, values: &Json) -> Self {
        for name in names {
            let read = self.versions.of_field(name).expect("the document has a base");
            let version = Version { background: Some(stamp), ..read };
            self.versions.fields.insert(name.clone(), FieldWrite::Assigned(version));
        }
        let operated = self.versions.operations.extract_if(.., |name, _| names.contains(name));
        let mut journals: BTreeMap<_, _> = operated.collect();
        for (name, journal) in &mut journals {
            journal.under = values.fields().get(name).map(|value| value.to_string());
        }
        Document { content: self.content.graft(values, names), ..self }.with_journals(journals)
    }

    /// This document after the sweeper has removed it. The content stays, since a later write may
    /// undo the removal.
    #[must_use]
    pub fn removed(mut self, time: Micros) -> Self {
        self.versions.removal = Some(Removal::of(&self.versions, time));
        self
    }

    fn based(base: Base, content: Json) -> Self {
        Document { versions: Versions { base: Some(base), ..Versions::default() }, content }
    }

    /// The content that a reader sees at `now`, if any.
    pub fn visible(&self, now: Micros) -> Option<&Json> {
        self.versions.is_visible(now).then_some(&self.content)
    }

    /// Merges two copies. If they have a [`Versions::inexact_field`], the result may lack some old
    /// increments.
    #[must_use]
    pub fn merge(self, other: Document) -> Document {
        let (mut kept, mut other) = if self.versions.base_version() >= other.versions.base_version()
        {
            (self, other)
        } else {
            (other, self)
        };
        let journals = take_joint_journals([&mut kept, &mut other]);
        let taken: Vec<_> = kept.versions.missing(&other.versions).collect();
        kept.content = kept.content.graft(&other.content, taken.iter().map(|(name, _)| *name));
        kept.versions.fields.extend(taken.into_iter().map(|(name, write)| (name.clone(), *write)));
        kept.versions.expiry = kept.versions.later_expiry(&other.versions);
        kept.versions.removal = kept.versions.joint_removal(&other.versions);
        kept.versions.migrated_by = kept.versions.migrated_by.max(other.versions.migrated_by);
        kept.with_journals(journals)
    }

    /// Merges pairwise as a balanced tree, since each merge goes through all the operations that
    /// its two sides have.
    pub fn merge_all(mut documents: Vec<Document>) -> Document {
        if documents.len() <= 1 {
            return documents.pop().unwrap_or_default();
        }
        let second_half = documents.split_off(documents.len() / 2);
        Self::merge_all(documents).merge(Self::merge_all(second_half))
    }

    pub fn bytes(&self) -> usize {
        self.versions.bytes() + self.content.bytes()
    }
}

/// Takes the journals out of both sides and joins them, field by field. It skips a field whose
/// journal on the first side would not change, since recomputing a large set would slow every write
/// to its document.
fn take_joint_journals(sides: [&mut Document; 2]) -> BTreeMap<String, Journal> {
    let [one, other] = sides;
    let (own, its) = (&one.versions, &other.versions);
    let changes = |name: &&String| {
        own.of_field(name) < its.of_field(name)
            || its
                .operations
                .get(*name)
                .is_some_and(|journal| !own.covers_journal(its, name, journal))
    };
    let names = own.operations.keys().chain(its.operations.keys()).filter(changes);
    let names: BTreeSet<String> = names.cloned().collect();
    let mut journals = [&mut *one, &mut *other].map(|side| {
        BTreeMap::from_iter(side.versions.operations.extract_if(.., |name, _| names.contains(name)))
    });
    let contents = [&*one, &*other].map(|side| LazyCell::new(|| side.content.fields()));
    let joint = |name: String| {
        let floor = one.versions.joint_floor(&other.versions, &name);
        let [own, its] = journals.each_mut().map(|journals| journals.remove(&name));
        // Replicas may space one value differently, and must end up with the same text.
        let rank = |side: &Document, journal: &Option<Journal>| {
            (side.versions.of_field(&name), journal.as_ref().map(|journal| journal.under.clone()))
        };
        let (assigner, lead, rest) =
            if rank(one, &own) >= rank(other, &its) { (0, own, its) } else { (1, its, own) };
        let lead = lead.unwrap_or_else(|| {
            Journal::over(contents[assigner].get(&name).map(|value| value.to_string()))
        });
        (name, lead.join(rest.unwrap_or_default(), floor))
    };
    names.into_iter().map(joint).collect()
}
