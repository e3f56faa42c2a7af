//! Documents, and the merge that makes replicas converge.
//!
//! A document is a base (the last put or delete) and the fields written since, at any depth. Merging
//! keeps the later base and the later write of each field, and drops field writes that the base
//! covers. It must stay commutative, associative and idempotent, since replicas and coordinators
//! merge writes in any order and any number of times. "Later" is the order of [`Version`]: time,
//! then node, then serial number. The kind of write plays no part in it.
//!
//! Content is kept assembled. A field write lists only its version: its value is in the content, or
//! missing from it if the field was unset. Field writes over a delete, or over a base that has not
//! arrived, stay hidden in the content, because a put that is older than they are may still come.
//!
//! A write to a field is to the writes beneath it what a base is to all: see [`nested`].
//!
//! The expiry merges like one more field. The sweeper writes a [`Removal`], since a delete would
//! beat a concurrent patch. A removal hides the document only until a write comes that the sweeper
//! did not see.
//!
//! A field may also have [operations](crate::document::operations), on top of what was last
//! assigned to it. Merging keeps those of both sides that follow that assignment.

mod background;
mod canonical;
mod nested;
mod versions;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::json::{Draft, Json, Lookup};
use super::operations::{Journal, Operation};
use super::path;
use super::version::{Micros, Stamp, Version};
pub use nested::MOST_NESTED_WRITES;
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

    /// Writes the fields at these paths: those in `values` are set, and the others unset.
    pub fn patch(version: Version, names: impl IntoIterator<Item = String>, values: Json) -> Self {
        let fields = nested::written_keys(names.into_iter().collect(), &values).into_iter();
        let fields = fields.map(|key| (key, FieldWrite::Assigned(version))).collect();
        Document { versions: Versions { fields, ..Versions::default() }, content: values }
    }

    pub fn operation(stamp: Stamp, operations: BTreeMap<String, Operation>) -> Self {
        let creating = operations.iter().filter(|(_, operation)| operation.creates());
        let marks: BTreeSet<_> = creating.flat_map(|(name, _)| path::marks_above(name)).collect();
        let objects = Json::default().graft(&Json::default(), &marks);
        let journals = operations.into_iter().map(|(name, it)| (name, Journal::of(stamp, it)));
        Document::patch(stamp.into(), marks, objects).with_journals(journals.collect())
    }

    /// Replaces the journals of these fields, and updates the fields' values. Empty journals are
    /// dropped. The content must have every assignment already.
    fn with_journals(mut self, journals: BTreeMap<String, Journal>) -> Self {
        let has_value = |(name, journal): &(&String, &Journal)| {
            !journal.is_over_object() && !self.versions.is_marked_as_object(name)
        };
        let values = journals.iter().filter(has_value);
        let values = values.map(|(name, its)| (name.clone(), its.value())).collect();
        self.versions.operations.extend(journals);
        self.versions.operations.retain(|_, journal| journal.span().is_some());
        self.versions.forget_split_objects();
        Document { content: self.content.with(&values), ..self }
    }

    /// The content as it was last assigned, with no operation applied.
    pub fn assigned_content(&self) -> Json {
        let journals = self.versions.operations.iter().filter(|(_, its)| !its.is_over_object());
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

    /// Makes a put or a patch with this version also say when the document expires.
    #[must_use]
    pub fn expiring(mut self, version: Version, at: Option<Micros>) -> Self {
        self.versions.expiry = Some(Expiry { version, at });
        self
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
        kept.take_field_writes(&other);
        kept.versions.expiry = kept.versions.later_expiry(&other.versions);
        kept.versions.removal = kept.versions.joint_removal(&other.versions);
        kept.versions.migrated_by = kept.versions.migrated_by.max(other.versions.migrated_by);
        kept.with_journals(journals)
    }

    /// Adds the field writes of `other` that are later, and drops the own ones that those cover.
    fn take_field_writes(&mut self, other: &Document) {
        let taken: Vec<_> = self.versions.missing(&other.versions).collect();
        if taken.is_empty() {
            return;
        }
        let (own, its) = (Lookup::new(&self.content), Lookup::new(&other.content));
        // A taken value replaces all that lies beneath it, so later writes there are made again.
        let mut values = BTreeMap::new();
        if self.versions.fields.keys().any(|key| path::is_nested(key)) {
            self.versions.fields.retain(|key, write| {
                let is_taken = |parent: &&str| {
                    taken.binary_search_by(|(taken, _)| taken.as_str().cmp(parent)).is_ok()
                };
                let Some(parent) = path::parents(key).filter(is_taken).last() else { return true };
                let is_kept = Some(write.version()) > other.versions.of_field(parent);
                if is_kept {
                    values.insert(key.clone(), own.get(key));
                }
                is_kept
            });
        }
        for (key, write) in taken {
            values.insert(key.clone(), its.get(key));
            self.versions.fields.insert(key.clone(), *write);
        }
        let mut draft = Draft::new(&self.content);
        values.into_iter().for_each(|(key, value)| draft.write(&key, value));
        self.content = draft.finish();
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
    let contents = [&*one, &*other].map(|side| Lookup::new(&side.content));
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
