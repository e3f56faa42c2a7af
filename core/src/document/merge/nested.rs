//! What nesting adds to versions: object marks, and the fields that writes have split.
//!
//! The content is what one server would hold after taking the writes in the order of their versions.
//! A write replaces the earlier ones at and beneath its path, so those are dropped, and later ones
//! apply on top of it. A write that gives a field a value also makes each parent an object, in place
//! of anything else, so no value is ever hidden and the content can stand for them all. An unset, or
//! an operation that only removes, leaves the parents as they are.
//!
//! A parent stays an object even after the write that made it one is dropped. So that write also
//! leaves an object mark on each parent, which merges like a write to a field of the parent.

use std::collections::BTreeSet;

use super::Versions;
use crate::document::json::{Json, Lookup};
use crate::document::path;
use crate::document::version::{Micros, NEVER};

/// With more nested writes than this, a document is crowded, and a fold collapses them. An object
/// whose keys come and go would otherwise gather versions until it took no more.
pub const MOST_NESTED_WRITES: usize = 256;

/// The keys that a patch of these paths writes: those that no other covers, and the object marks
/// above each that has a value.
pub(super) fn written_keys(mut names: BTreeSet<String>, values: &Json) -> BTreeSet<String> {
    let values = Lookup::new(values);
    let nested = names.iter().filter(|name| path::is_nested(name));
    let set = nested.filter(|name| path::marked(name).is_some() || values.get(name).is_some());
    let marks: BTreeSet<String> = set.flat_map(|name| path::marks_above(name)).collect();
    names.extend(marks);
    let covered = names.iter().filter(|name| path::has_parent_in(&names, name));
    for name in Vec::from_iter(covered.cloned()) {
        names.remove(&name);
    }
    names
}

impl Versions {
    /// Whether any key is a nested path. Only feature level 2 allows that.
    pub fn is_nested(&self) -> bool {
        let removed = self.removal.iter().flat_map(|removal| removal.fields.keys());
        self.keys().chain(removed).any(|key| path::is_nested(key))
    }

    fn keys(&self) -> impl Iterator<Item = &String> {
        self.fields.keys().chain(self.operations.keys())
    }

    /// Whether parts of this field have been written by themselves since it was assigned.
    pub fn is_split(&self, name: &str) -> bool {
        path::has_beneath(&self.fields, name) || path::has_beneath(&self.operations, name)
    }

    pub fn has_operations_within(&self, name: &str) -> bool {
        self.operations.range(path::within(name)).next().is_some()
    }

    pub(super) fn is_marked_as_object(&self, name: &str) -> bool {
        self.fields.contains_key(&path::object_mark(name))
    }

    /// The fields whose merged value may be on no replica: the path of each that has operations, and
    /// the object mark of each that is split. `query::filter` says which of these a filter heeds.
    pub fn unsettled_keys(&self) -> BTreeSet<String> {
        let parents: BTreeSet<&str> = self.keys().flat_map(|key| path::parents(key)).collect();
        parents.into_iter().map(path::object_mark).chain(self.operations.keys().cloned()).collect()
    }

    pub fn is_crowded(&self) -> bool {
        self.fields.len() > MOST_NESTED_WRITES && self.nested_times().count() > MOST_NESTED_WRITES
    }

    /// The time of the earliest nested assignment or object mark.
    pub fn nested_at(&self) -> Micros {
        self.nested_times().map(|time| time.min(NEVER - 1)).fold(NEVER, Micros::min)
    }

    fn nested_times(&self) -> impl Iterator<Item = Micros> {
        let nested = self.fields.iter().filter(|(key, _)| path::is_nested(key));
        nested.map(|(_, write)| write.version().user.time)
    }

    /// Has each journal over a split object record only that it is an object. Its text would depend
    /// on the order in which its parts arrived. No other value's text is greater than `{}`, so this
    /// also wins where two journals are joined.
    pub(super) fn forget_split_objects(&mut self) {
        let split = self.operations.iter().filter(|(name, journal)| {
            self.is_marked_as_object(name) || (journal.is_over_object() && self.is_split(name))
        });
        for name in Vec::from_iter(split.map(|(name, _)| name.clone())) {
            self.operations.entry(name).or_default().under = Some("{}".into());
        }
    }
}
