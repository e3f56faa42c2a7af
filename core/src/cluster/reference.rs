//! References from documents to their parents, and what is to happen when a parent is gone.
//!
//! A rule must never change a field on which the child's id depends, or the document would no
//! longer match its id. `control::references` declares the rules, and `maintenance::sweep` applies
//! them.

pub mod json_path;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use self::json_path::JsonPath;
use super::state::CollectionId;
use crate::document::identity::{Identity, Path};
use crate::document::json::{Json, Scalar, value_at};
use crate::document::version::Micros;

pub const MAX_REFERENCES: usize = 32;
pub const MAX_COPIED_FIELDS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum ReferenceError {
    #[error("\"{0}\" is not a path such as author, subject.reference, tags[] or items[].product")]
    BadPath(String),
    #[error("on_dangling must be 'delete', 'unset', 'pull' or 'report', and is '{0}'")]
    BadAction(String),
    #[error("'pull' takes an element out of an array, and \"{0}\" has no []")]
    NothingToPull(JsonPath),
    #[error("'unset' removes a field, and \"{0}\" ends in an array's elements: use 'pull'")]
    NothingToUnset(JsonPath),
    #[error("the rule would change field \"{0}\", on which the document's id depends")]
    ChangesKey(Path),
    #[error("a prefix cannot be used with a parent whose key has several fields")]
    PrefixOfCompoundKey,
    #[error("copy needs one parent for each document, and \"{0}\" can name several")]
    CopyFromMany(JsonPath),
    #[error("copy would overwrite field \"{0}\", which holds a reference or another rule's copy")]
    CopyOverlaps(String),
    #[error("copy would make field \"{0}\" a copy of itself, which could change for ever")]
    CopyCycle(String),
    #[error("a collection can have at most {MAX_REFERENCES} references")]
    TooMany,
    #[error("the collection already has a reference at \"{0}\", with another definition")]
    DefinedDifferently(JsonPath),
    #[error("the collection has no reference at \"{0}\"")]
    NoReference(JsonPath),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Delete,
    Unset,
    Pull,
    Report,
}

impl Action {
    pub fn parse(name: &str) -> Result<Action, ReferenceError> {
        let each = [Action::Delete, Action::Unset, Action::Pull, Action::Report];
        let found = each.into_iter().find(|action| action.name() == name);
        found.ok_or_else(|| ReferenceError::BadAction(name.into()))
    }

    pub fn name(self) -> &'static str {
        match self {
            Action::Delete => "delete",
            Action::Unset => "unset",
            Action::Pull => "pull",
            Action::Report => "report",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reference {
    /// The epoch that declared the reference.
    pub id: u64,
    /// The parent collection's origin, which stays the same when it is truncated.
    pub parent: CollectionId,
    pub link: ParentLink,
    pub action: Action,
    pub grace: Micros,
    /// The grace period for a parent that was never seen. If None, such a parent is only reported.
    pub missing_grace: Option<Micros>,
    /// For each copied top-level field of the child, the path of its value in the parent.
    pub copy: BTreeMap<String, Path>,
}

impl Reference {
    pub fn is_well_formed(&self) -> bool {
        self.link.json_path.is_well_formed()
            && self.link.parent.is_well_formed()
            && self.copy.values().all(Path::is_well_formed)
            && self.check(&Identity::default(), &[]).is_ok()
    }

    /// Checks that this rule can apply to a collection with this identity and these other
    /// references.
    pub fn check(&self, child: &Identity, others: &[Reference]) -> Result<(), ReferenceError> {
        let json_path = &self.link.json_path;
        match self.action {
            Action::Pull if !json_path.has_array() => {
                Err(ReferenceError::NothingToPull(json_path.clone()))
            }
            Action::Unset if json_path.ends_in_array() => {
                Err(ReferenceError::NothingToUnset(json_path.clone()))
            }
            _ if self.link.prefix.is_some() && self.link.parent.key.len() > 1 => {
                Err(ReferenceError::PrefixOfCompoundKey)
            }
            _ if !self.copy.is_empty() && json_path.has_array() => {
                Err(ReferenceError::CopyFromMany(json_path.clone()))
            }
            _ if others.len() >= MAX_REFERENCES => Err(ReferenceError::TooMany),
            _ => Ok(()),
        }?;
        let is_changed = |path: &&Path| {
            self.copy.contains_key(&path.0[0])
                || (self.action == Action::Unset && json_path.holds(path))
        };
        if let Some(path) = child.fields().iter().find(is_changed) {
            return Err(ReferenceError::ChangesKey(path.clone()));
        }
        let all = || others.iter().chain([self]);
        let mut taken: BTreeSet<&str> = all().map(|each| each.link.json_path.field()).collect();
        let clash = all().flat_map(|each| each.copy.keys()).find(|name| !taken.insert(name));
        clash.map_or(Ok(()), |name| Err(ReferenceError::CopyOverlaps(name.clone())))
    }

    /// The copied fields as a child of this parent should have them.
    pub fn copied_from(&self, parent: &Json) -> Json {
        let value = |(name, path): (&String, &Path)| {
            Some((name.clone(), value_at(parent.as_str(), &path.0)?))
        };
        Json::of_fields(self.copy.iter().filter_map(value))
    }
}

/// How a document names its parents. Indexes store the ids that this derives, so the derivation
/// must never change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ParentLink {
    #[serde(rename = "trail")]
    pub json_path: JsonPath,
    pub prefix: Option<String>,
    pub parent: Identity,
}

/// One value that a child has at a reference's path.
pub struct Mention<'d> {
    /// The value's JSON text.
    pub value: &'d str,
    /// The ids of the parents that the value may mean. Empty if it cannot be a reference.
    pub ids: Vec<Uuid>,
}

impl ParentLink {
    pub fn mentions<'d>(&self, child: &'d Json) -> Vec<Mention<'d>> {
        let mention = |(value, fits)| Mention {
            value,
            ids: if fits { self.ids(value).unwrap_or_default() } else { Vec::new() },
        };
        self.json_path.values(child).into_iter().map(mention).collect()
    }

    fn ids(&self, value: &str) -> Option<Vec<Uuid>> {
        let text = || match Scalar::at(value, &[])? {
            Scalar::String(text) => {
                Some(text.strip_prefix(self.prefix.as_deref().unwrap_or(""))?.to_string())
            }
            Scalar::Literal(_) => None,
        };
        let id_for = |key: &str| {
            self.parent.id_for(&Json::try_from(std::sync::Arc::from(key)).ok()?, Uuid::nil()).ok()
        };
        let id_at = |path: &Path, value: &str| {
            let wrap = |inner: String, name: &String| {
                Json::of_fields([(name.clone(), inner.as_str())]).as_str().into()
            };
            id_for(&path.0.iter().rev().fold(value.to_string(), wrap))
        };
        Some(match self.parent.key.as_slice() {
            [] => vec![text()?.parse().ok()?],
            // What follows a prefix is text, and may stand for a string or for a number.
            [path] if self.prefix.is_some() => {
                let text = text()?;
                let is_number = text.bytes().all(|byte| b"-.0123456789".contains(&byte))
                    && serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
                let as_string = id_at(path, &serde_json::Value::from(text.as_str()).to_string());
                as_string
                    .into_iter()
                    .chain(is_number.then(|| id_at(path, &text)).flatten())
                    .collect()
            }
            [path] => vec![id_at(path, value)?],
            _ => vec![id_for(value)?],
        })
    }
}
