//! A path through objects and arrays, such as `items[].product`, and edits along it.
//!
//! The sweeper uses it to find a child's references, to cut out the dangling ones, and to put those
//! back on an undo. Values off the path are copied as text, so an edit never alters them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Action, ReferenceError};
use crate::document::identity::Path;
use crate::document::json::{Json, elements_of, fields_of};

/// Bounds the depth to which the edits in this file recurse.
const MOST_STEPS: usize = 32;
const LONGEST_TEXT: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum PathSegment {
    Field(String),
    Each,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct JsonPath(Vec<PathSegment>);

impl fmt::Display for JsonPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(at, step)| match step {
            PathSegment::Field(name) => write!(f, "{}{name}", if at == 0 { "" } else { "." }),
            PathSegment::Each => f.write_str("[]"),
        })
    }
}

impl JsonPath {
    pub fn parse(text: &str) -> Result<JsonPath, ReferenceError> {
        let mut steps = Vec::new();
        for part in text.split('.') {
            let name = part.trim_end_matches("[]");
            steps.push(PathSegment::Field(name.into()));
            steps.extend(std::iter::repeat_n(PathSegment::Each, (part.len() - name.len()) / 2));
        }
        // `tags[0]` and `tags[*]` would otherwise name fields that no document has.
        let is_name = |step: &PathSegment| !matches!(step, PathSegment::Field(name) if name.is_empty() || name.ends_with(']'));
        let json_path = JsonPath(steps);
        if text.len() <= LONGEST_TEXT
            && json_path.is_well_formed()
            && json_path.0.iter().all(is_name)
        {
            return Ok(json_path);
        }
        Err(ReferenceError::BadPath(text.chars().take(LONGEST_TEXT).collect()))
    }

    pub fn is_well_formed(&self) -> bool {
        self.0.len() <= MOST_STEPS && matches!(self.0.first(), Some(PathSegment::Field(_)))
    }

    /// The top-level field at which the path starts.
    pub fn field(&self) -> &str {
        if let Some(PathSegment::Field(name)) = self.0.first() { name } else { "" }
    }

    pub fn has_array(&self) -> bool {
        self.0.contains(&PathSegment::Each)
    }

    pub fn ends_in_array(&self) -> bool {
        self.0.last() == Some(&PathSegment::Each)
    }

    /// Whether `path` is this path, or lies inside it.
    pub fn holds(&self, path: &Path) -> bool {
        path.0.iter().cloned().map(PathSegment::Field).collect::<Vec<_>>().starts_with(&self.0)
    }

    /// The text of each value that the path leads to, paired with true. A value that stands where
    /// the path expects an object or an array is paired with false. Nulls are left out.
    pub fn values<'d>(&self, document: &'d Json) -> Vec<(&'d str, bool)> {
        let (mut reached, mut misfits) = (vec![document.as_str()], Vec::new());
        for step in &self.0 {
            let inside = |json: &'d str| {
                let inner = match step {
                    PathSegment::Field(name) => {
                        fields_of(json).map(|mut all| Vec::from_iter(all.remove(name)))
                    }
                    PathSegment::Each => elements_of(json),
                };
                misfits.extend(inner.is_none().then_some((json, false)));
                inner.unwrap_or_default()
            };
            reached = reached.into_iter().flat_map(inside).filter(|&json| json != "null").collect();
        }
        reached.into_iter().map(|json| (json, true)).chain(misfits).collect()
    }

    /// The document without the values for which `is_doomed` is true. `Unset` removes their fields,
    /// and `Pull` removes the innermost array elements that hold them.
    pub fn cut(&self, document: &Json, action: Action, is_doomed: &dyn Fn(&str) -> bool) -> Json {
        let cutter = Cutter { pulls: action == Action::Pull, is_doomed };
        as_document(cutter.cut(document.as_str(), &self.0))
    }

    /// `current` with what [`Self::cut`] took out of `before`, wherever there still is a place for
    /// it.
    pub fn put_back(
        &self,
        current: &Json,
        before: &Json,
        action: Action,
        is_doomed: &dyn Fn(&str) -> bool,
    ) -> Json {
        let cutter = Cutter { pulls: action == Action::Pull, is_doomed };
        as_document(
            cutter
                .put_back(current.as_str(), before.as_str(), &self.0)
                .or(Some(current.as_str().into())),
        )
    }
}

fn as_document(text: Option<String>) -> Json {
    text.and_then(|text| Json::try_from(std::sync::Arc::from(text)).ok())
        .expect("only what is inside a document is cut")
}

struct Cutter<'a> {
    pulls: bool,
    is_doomed: &'a dyn Fn(&str) -> bool,
}

impl Cutter<'_> {
    /// What is left of `json`, if anything.
    fn cut(&self, json: &str, steps: &[PathSegment]) -> Option<String> {
        match steps {
            [] if (self.is_doomed)(json) => return None,
            [] => {}
            [PathSegment::Field(name), rest @ ..] => {
                if let Some(inner) = fields_of(json).and_then(|mut fields| fields.remove(name)) {
                    let left = self.cut(inner, rest);
                    return (left.is_some() || !self.pulls)
                        .then(|| with_field(json, name, left))?;
                }
            }
            [PathSegment::Each, rest @ ..] => {
                if let Some(elements) = elements_of(json) {
                    return Some(array(
                        elements.into_iter().filter_map(|each| self.cut(each, rest)),
                    ));
                }
            }
        }
        Some(json.into())
    }

    /// `current` with the cut values restored, or None if it no longer has a place for them.
    fn put_back(&self, current: &str, before: &str, steps: &[PathSegment]) -> Option<String> {
        match steps.split_first()? {
            (PathSegment::Field(name), rest) => {
                let was = fields_of(before)?.remove(name)?;
                let restored = match fields_of(current)?.remove(name) {
                    Some(inner) => self.put_back(inner, was, rest)?,
                    None if !self.pulls && rest.is_empty() && (self.is_doomed)(was) => was.into(),
                    None => return None,
                };
                with_field(current, name, Some(restored))
            }
            (PathSegment::Each, rest) => {
                let (now, was) = (elements_of(current)?, elements_of(before)?);
                if self.pulls && !rest.contains(&PathSegment::Each) {
                    return Some(self.with_pulled(&now, &was, rest));
                }
                // Elements can be paired only by position, so the length must be unchanged.
                let restored = |(now, was): (&&str, &&str)| {
                    self.put_back(now, was, rest).unwrap_or(now.to_string())
                };
                (now.len() == was.len()).then(|| array(now.iter().zip(&was).map(restored)))
            }
        }
    }

    /// The array `now`, with each pulled element back at its old position, or as near as possible.
    fn with_pulled(&self, now: &[&str], was: &[&str], rest: &[PathSegment]) -> String {
        let present: std::collections::BTreeSet<_> = now.iter().collect();
        let (mut merged, mut now) = (Vec::new(), now.iter());
        for element in was {
            let is_owed = !present.contains(element) && self.cut(element, rest).is_none();
            merged.extend(if is_owed { Some(element) } else { now.next() });
        }
        array(merged.into_iter().chain(now).map(|element| element.to_string()))
    }
}

fn with_field(object: &str, name: &str, value: Option<String>) -> Option<String> {
    let mut fields = fields_of(object)?;
    match &value {
        Some(value) => fields.insert(name.into(), value),
        None => fields.remove(name),
    };
    Some(Json::of_fields(fields).as_str().into())
}

fn array(elements: impl Iterator<Item = String>) -> String {
    format!("[{}]", elements.collect::<Vec<_>>().join(", "))
}
