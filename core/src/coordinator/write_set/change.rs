//! What a transaction has done to one document, and how a later statement adds to that.
//!
//! The write set keeps one [`PendingChange`] for each document, which the commit turns into one
//! write. So combining two edits must have the same effect as making one after the other.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::document::json::{Draft, Json, Lookup};
use crate::document::merge::Document;
use crate::document::operations::Operation;
use crate::document::path;
use crate::document::version::Micros;

/// A whole document, as users see it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Body {
    pub content: Json,
    pub expires_at: Option<Micros>,
}

impl Body {
    pub fn of(document: &Document) -> Body {
        Body { content: document.content.clone(), expires_at: document.versions.expires_at() }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Edit {
    /// The [paths](path) that are written. Those in `values` are set, and the others are unset. An
    /// object mark among them keeps an object that the transaction made, and then emptied.
    pub names: BTreeSet<String>,
    pub values: Json,
    /// The new expiry, if the edit writes it. `Some(None)` clears the expiry.
    pub expires_at: Option<Option<Micros>>,
    /// Operations, by path. None of those fields is in `names`, or lies in one that is.
    pub operations: BTreeMap<String, Operation>,
}

impl Edit {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.expires_at.is_none() && self.operations.is_empty()
    }

    /// Whether the edit writes this field, a part of it, or a field that holds it.
    pub fn writes(&self, field: &str) -> bool {
        path::lineage(field).any(|it| self.names.contains(it))
            || self.names.range(path::beneath(field)).next().is_some()
            || self.operations.range(path::within(field)).next().is_some()
    }

    pub fn written(&self) -> impl Iterator<Item = &String> {
        self.names.iter().chain(self.operations.keys())
    }

    /// `body` with this edit applied.
    pub fn over(&self, body: &Body) -> Body {
        Body {
            content: operated(&body.content.graft(&self.values, &self.names), &self.operations),
            expires_at: self.expires_at.unwrap_or(body.expires_at),
        }
    }

    /// The keys that the edit adds to a document's versions, at most.
    pub fn keys(&self) -> BTreeSet<String> {
        let with_marks = |name: &String| Vec::from_iter(path::marks_above(name));
        self.written().flat_map(with_marks).chain(self.written().cloned()).collect()
    }

    #[must_use]
    pub fn then(self, later: Edit) -> Edit {
        Edit::chain([self, later].into_iter())
    }

    /// The edit that has the effect of these, one after the other.
    pub(super) fn chain(edits: impl Iterator<Item = Edit>) -> Edit {
        let (steps, values): (Vec<_>, Vec<_>) =
            edits.map(|it| ((it.names, it.operations, it.expires_at), it.values)).unzip();
        let (mut all, mut draft) = (Edit::default(), Draft::empty());
        for ((names, operations, expires_at), values) in steps.into_iter().zip(&values) {
            let values = Lookup::new(values);
            for name in names {
                all.assign(&mut draft, values.get(&name), name);
            }
            add_operations(&mut all.operations, operations);
            all.expires_at = expires_at.or(all.expires_at);
        }
        // An operation on a field that this transaction has assigned just changes the assigned
        // value.
        let is_assigned = |name: &String| path::lineage(name).any(|it| all.names.contains(it));
        let on_own = all.operations.extract_if(.., |name, _| is_assigned(name)).collect();
        Edit { values: operated(&draft.finish(), &on_own), ..all }
    }

    /// Adds one assignment, in place of the earlier writes at and beneath its path.
    fn assign<'v>(&mut self, values: &mut Draft<'v>, value: Option<&'v str>, name: String) {
        let replaced = self.operations.extract_if(path::within(&name), |_, _| true);
        let had_made_parent = replaced.filter(|(_, operation)| operation.creates()).count() > 0;
        self.names.extract_if(path::beneath(&name), |_| true).for_each(drop);
        // The parent that a replaced write has made outlasts that write.
        let parent = path::parents(&name).last().filter(|_| value.is_none());
        let mark = parent.filter(|it| had_made_parent || values.has_object(it));
        let mark = mark.map(|it| (path::object_mark(it), None));
        for (key, value) in mark.into_iter().chain([(name, value)]) {
            values.write(&key, value);
            if !path::has_parent_in(&self.names, &key) {
                self.names.insert(key);
            }
        }
    }
}

fn add_operations(all: &mut BTreeMap<String, Operation>, later: BTreeMap<String, Operation>) {
    for (name, operation) in later {
        let both = all.remove(&name).into_iter().chain([operation]);
        all.extend(both.reduce(Operation::then).map(|joint| (name, joint)));
    }
}

fn operated(content: &Json, operations: &BTreeMap<String, Operation>) -> Json {
    let fields = Lookup::new(content);
    let value = |(name, it): (&String, &Operation)| (name.clone(), it.over(fields.get(name)));
    content.with(&operations.iter().map(value).collect())
}

/// A committed document, and a round of the GC watermark that had begun before it was read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seen {
    pub document: Document,
    pub round: u64,
}

/// All that a transaction has done to one document. The whole change gets one stamp.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(
    clippy::large_enum_variant,
    reason = "changes are kept encoded, and decoded one at a time"
)]
pub enum PendingChange {
    Put(Body),
    Delete,
    Patch {
        edit: Edit,
        /// The document that the patch was checked against. Replicas that lack it are sent it.
        seen: Seen,
    },
}

impl PendingChange {
    /// Whether the transaction sees no document, whatever is committed.
    pub fn hides_document(&self, now: Micros) -> bool {
        let expires_at = match self {
            PendingChange::Put(body) => body.expires_at,
            PendingChange::Delete => return true,
            PendingChange::Patch { edit, .. } => edit.expires_at.flatten(),
        };
        expires_at.is_some_and(|at| at <= now)
    }

    /// What the transaction sees, given what other transactions have committed.
    pub fn over(self, committed: Option<&Body>, now: Micros) -> Option<Body> {
        let body = match self {
            PendingChange::Put(body) => body,
            PendingChange::Delete => return None,
            PendingChange::Patch { edit, .. } => edit.over(committed?),
        };
        body.expires_at.is_none_or(|at| now < at).then_some(body)
    }
}
