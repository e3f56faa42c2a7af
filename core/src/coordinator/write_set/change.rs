//! What a transaction has done to one document, and how a later statement adds to that.
//!
//! The write set keeps one [`PendingChange`] for each document, which the commit turns into one
//! write. So combining two edits must have the same effect as making one after the other.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::document::json::Json;
use crate::document::merge::Document;
use crate::document::operations::Operation;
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
    /// The fields that are written. Those in `values` are set, and the others are unset.
    pub names: BTreeSet<String>,
    pub values: Json,
    /// The new expiry, if the edit writes it. `Some(None)` clears the expiry.
    pub expires_at: Option<Option<Micros>>,
    /// Operations, by field. None of those fields is in `names`.
    pub operations: BTreeMap<String, Operation>,
}

impl Edit {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.expires_at.is_none() && self.operations.is_empty()
    }

    pub fn writes(&self, field: &str) -> bool {
        self.names.contains(field) || self.operations.contains_key(field)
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

    #[must_use]
    pub fn then(mut self, later: Edit) -> Edit {
        self.values = self.values.graft(&later.values, &later.names);
        self.operations.retain(|name, _| !later.names.contains(name));
        self.names.extend(later.names);
        // An operation on a field that this transaction has assigned just changes the assigned
        // value.
        let (on_own, on_committed) =
            later.operations.into_iter().partition(|(name, _)| self.names.contains(name));
        self.values = operated(&self.values, &on_own);
        add_operations(&mut self.operations, on_committed);
        Edit { expires_at: later.expires_at.or(self.expires_at), ..self }
    }

    /// Combines edits like repeated [`Self::then`], but builds the combined values only once.
    pub(super) fn chain(edits: impl Iterator<Item = Edit>) -> Edit {
        let (mut values, mut rest) = (BTreeMap::new(), Edit::default());
        for edit in edits {
            let set = edit.values.fields();
            for name in edit.names {
                rest.operations.remove(&name);
                let value = set.get(&name).map(|value| value.to_string());
                values.insert(name, value);
            }
            add_operations(&mut rest.operations, edit.operations);
            rest.expires_at = edit.expires_at.or(rest.expires_at);
        }
        let set = Json::default().with(&values);
        Edit { values: set, names: values.into_keys().collect(), ..Edit::default() }.then(rest)
    }
}

fn add_operations(all: &mut BTreeMap<String, Operation>, later: BTreeMap<String, Operation>) {
    for (name, operation) in later {
        let both = all.remove(&name).into_iter().chain([operation]);
        all.extend(both.reduce(Operation::then).map(|joint| (name, joint)));
    }
}

fn operated(content: &Json, operations: &BTreeMap<String, Operation>) -> Json {
    let fields = LazyCell::new(|| content.fields());
    let value =
        |(name, it): (&String, &Operation)| (name.clone(), it.over(fields.get(name).copied()));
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
