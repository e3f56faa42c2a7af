//! The writes that maintenance makes of a document that it has read: folds and rewrites.
//!
//! Each takes its place among the users' writes that it saw, so it beats those and loses to any
//! that is later. Migrations, the sweeper and `maintenance::fold` send them.

use std::collections::{BTreeMap, BTreeSet};

use super::{Document, FieldWrite};
use crate::document::json::{Json, Lookup, is_object};
use crate::document::operations::Journal;
use crate::document::path;
use crate::document::version::{Micros, Stamp, Version};

impl Document {
    /// The patch that replaces the operations up to `time`, all of which this document must have.
    /// The patch's versions derive from those operations, so two nodes that fold at once write the
    /// same patch. It leaves the operations on a split object to [`Self::collapsed`].
    pub fn fold(&self, time: Micros) -> Document {
        let patch = |(name, journal): (&String, &Journal)| {
            let is_split_object = journal.is_over_object() && self.versions.is_split(name);
            let (user, value) = journal.until(time).filter(|_| !is_split_object)?;
            let background = self.versions.of_field(name).and_then(|version| version.background);
            let values = Json::default().with(&[(name.clone(), value)].into());
            Some(Document::patch(Version { user, background }, [name.clone()], values))
        };
        Document::merge_all(self.versions.operations.iter().filter_map(patch).collect())
    }

    /// The write that folds this document up to `time`, and also collapses its split fields if
    /// `collapses`, if it is crowded, or if operations on them cannot be folded otherwise. `stamp`
    /// must give a stamp above [`super::Versions::written_at`].
    pub fn folded(&self, time: Micros, collapses: bool, stamp: impl FnOnce() -> Stamp) -> Document {
        let patch = self.fold(time);
        if !self.versions.is_nested() {
            return patch;
        }
        let whole = self.clone().merge(patch.clone());
        let collapses = collapses || whole.versions.is_crowded();
        let assigned = whole.versions.fields.iter().filter(|(key, write)| {
            collapses && path::is_nested(key) && write.version().user.time <= time
        });
        let operated =
            whole.versions.operations.iter().filter(|(_, its)| its.until(time).is_some());
        let keys = assigned.map(|(key, _)| key).chain(operated.map(|(key, _)| key));
        let names: BTreeSet<String> = keys.map(|key| path::top(key).into()).collect();
        if names.is_empty() { patch } else { whole.collapsed(stamp(), &names, time) }
    }

    /// This document with the writes up to `time` in each of these top-level fields replaced by one
    /// assignment of that field. A write up to then that the document lacks will be lost. Operations
    /// up to then must have been folded, except those on objects, which do nothing.
    #[must_use]
    pub fn collapsed(mut self, stamp: Stamp, names: &BTreeSet<String>, time: Micros) -> Self {
        let (assigned, removed_at) = (self.assigned_content(), self.versions.removed_at());
        for name in names {
            let Some(user) = self.last_stamp_within(name, time) else { continue };
            let (version, fields) =
                (Version { user, background: Some(stamp) }, &mut self.versions.fields);
            fields.extract_if(path::within(name), |_, it| it.version() <= version).for_each(drop);
            fields.insert(name.clone(), FieldWrite::Assigned(version));
        }
        let collapsed = self.reassigned(names, &assigned);
        // The new assignments would count as writes that the sweeper did not see.
        match removed_at {
            Some(time) => collapsed.removed(time),
            None => collapsed,
        }
    }

    /// The last stamp up to `time` in a field. None if there is none, if the field was assigned
    /// later, or if `time` falls inside a tally.
    fn last_stamp_within(&self, name: &str, time: Micros) -> Option<Stamp> {
        let mut last = self.versions.of_field(name).map(|version| version.user);
        for (_, write) in self.versions.fields.range(path::beneath(name)) {
            last = last.max(Some(write.version().user).filter(|user| user.time <= time));
        }
        for (_, journal) in self.versions.operations.range(path::within(name)) {
            if journal.span().is_some_and(|(first, _)| first.time <= time) {
                last = last.max(Some(journal.until(time)?.0));
            }
        }
        last.filter(|last| last.time <= time)
    }

    /// This document after background work has set the named top-level fields to their `values`.
    /// Each field and each written part of it keeps its user's stamp, and its operations, which then
    /// apply to the new value. A field that [is held as an object](Self::holds_as_object) stays one.
    /// `stamp` must be above [`super::Versions::written_at`].
    #[must_use]
    pub fn rewritten(mut self, stamp: Stamp, names: &BTreeSet<String>, values: &Json) -> Self {
        let in_background =
            |read| FieldWrite::Assigned(Version { background: Some(stamp), ..read });
        let (found, mut marks) = (Lookup::new(values), Vec::new());
        for name in names {
            let read = self.versions.of_field(name).expect("the document has a base");
            self.versions.fields.insert(name.clone(), in_background(read));
            for (key, write) in self.versions.fields.range_mut(path::beneath(name)) {
                *write = in_background(write.version());
                if found.get(key).is_some() {
                    marks.extend(path::marks_above(key).map(|mark| (mark, *write)));
                }
            }
        }
        for (mark, write) in marks {
            if Some(write.version()) > self.versions.of_field(&mark) {
                self.versions.fields.insert(mark, write);
            }
        }
        // Writes that differed only in their background stamps no longer do.
        let is_covered = |(key, write): &(&String, &FieldWrite)| {
            let parent = path::parents(key).last();
            parent.is_some_and(|it| Some(write.version()) <= self.versions.of_field(it))
        };
        let covered = self.versions.fields.iter().filter(is_covered).map(|(key, _)| key.clone());
        for key in Vec::from_iter(covered) {
            self.versions.fields.remove(&key);
        }
        self.reassigned(names, values)
    }

    /// Whether a nested write keeps an object in this top-level field where `values` has none.
    /// Background work can then give the field that value only once it is collapsed.
    pub fn holds_as_object(&self, name: &str, values: &Lookup) -> bool {
        let keys = self.versions.fields.range(path::beneath(name));
        keys.filter_map(|(key, _)| path::marked(key))
            .any(|it| !values.get(it).is_some_and(is_object))
    }

    /// Gives these top-level fields, whose versions are in place, the assigned values in `values`.
    fn reassigned(mut self, names: &BTreeSet<String>, values: &Json) -> Self {
        let is_within = |key: &String| names.contains(path::top(key));
        let marks = self.versions.fields.keys().filter(|it| path::marked(it).is_some());
        let content =
            self.content.graft(values, names.iter().chain(marks.filter(|it| is_within(it))));
        let operated =
            Vec::from_iter(self.versions.operations.extract_if(.., |it, _| is_within(it)));
        let assigned = Lookup::new(&content);
        let over_new_value = |(name, journal): (String, Journal)| {
            let floor = self.versions.of_field(&name).map(|version| version.user);
            let journal = Journal::over(assigned.get(&name).map(String::from)).join(journal, floor);
            (name, journal)
        };
        let journals: BTreeMap<_, _> = operated.into_iter().map(over_new_value).collect();
        Document { content, ..self }.with_journals(journals)
    }
}
