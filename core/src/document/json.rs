//! A JSON object as text, which is how every layer holds a document's content.
//!
//! Only one level is taken apart at a time. Values are copied as they were printed, so no digit is
//! rounded and no nesting is too deep.

mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

pub use tree::{Draft, Lookup};

/// The most text that a user may write as one document.
pub const MAX_DOCUMENT_BYTES: usize = 16 << 20;
/// How deeply a user may nest objects and arrays, the document itself included.
pub const MAX_DOCUMENT_DEPTH: usize = 500;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Json(Arc<str>);

/// Checks all of the syntax, because the maintenance worker merges what peers send before Postgres
/// has parsed it, and outside any transaction that an error could abort.
impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Json::parse(Arc::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

/// Deserializes the text of one JSON value, which will become part of a document.
pub fn value_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    checked(String::deserialize(deserializer)?)
}

pub fn optional_value_text<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    Option::deserialize(deserializer)?.map(checked).transpose()
}

fn checked<E: Error>(text: String) -> Result<String, E> {
    serde_json::from_str::<IgnoredAny>(&text).map_err(E::custom)?;
    Ok(text)
}

#[derive(Debug, thiserror::Error)]
#[error("not a JSON object")]
pub struct NotAnObject;

impl TryFrom<Arc<str>> for Json {
    type Error = NotAnObject;

    /// Checks only the first character, so the text must have been printed by Postgres, or be built
    /// from such text.
    fn try_from(text: Arc<str>) -> Result<Self, NotAnObject> {
        if text.starts_with('{') { Ok(Json(text)) } else { Err(NotAnObject) }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Scalar {
    String(String),
    /// A number or a boolean.
    Literal(String),
}

impl Scalar {
    /// The value at `path`, through nested objects, unless it is an object, an array or null.
    pub fn at(json: &str, path: &[String]) -> Option<Scalar> {
        let json = value_at(json, path)?;
        match json.as_bytes().first()? {
            b'{' | b'[' | b'n' => None,
            b'"' => serde_json::from_str(json).ok().map(Scalar::String),
            _ => Some(Scalar::Literal(json.into())),
        }
    }

    /// The text that `->>` would give.
    pub fn text(&self) -> &str {
        let (Scalar::String(text) | Scalar::Literal(text)) = self;
        text
    }
}

/// The text of what lies at `path`, through nested objects.
pub fn value_at<'j>(json: &'j str, path: &[String]) -> Option<&'j str> {
    path.iter().try_fold(json, |json, name| fields_of(json)?.remove(name))
}

/// The text of each field, if this is an object.
pub fn fields_of(json: &str) -> Option<BTreeMap<String, &str>> {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    Some(fields.into_iter().map(|(name, value)| (name, value.get())).collect())
}

pub fn is_object(json: &str) -> bool {
    json.starts_with('{')
}

/// For an error message: what type a value has.
pub fn kind_of(json: &str) -> &'static str {
    match json.as_bytes().first() {
        Some(b'{') => "an object",
        Some(b'[') => "an array",
        Some(b'"') => "a string",
        Some(b't' | b'f') => "a boolean",
        Some(b'n') => "null",
        _ => "a number",
    }
}

/// How deeply a value nests objects and arrays. Zero for a scalar.
pub fn depth_of(json: &str) -> usize {
    let (mut depth, mut deepest, mut is_in_string, mut bytes) = (0usize, 0, false, json.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => drop(bytes.next()),
            b'{' | b'[' if !is_in_string => depth += 1,
            b'}' | b']' if !is_in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

/// The text of each element, if this is an array.
pub fn elements_of(json: &str) -> Option<Vec<&str>> {
    let elements: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    Some(elements.into_iter().map(RawValue::get).collect())
}

impl Default for Json {
    fn default() -> Self {
        Json("{}".into())
    }
}

impl Json {
    /// Checks the whole syntax, so the text may come from anywhere.
    pub fn parse(text: Arc<str>) -> Result<Json, NotAnObject> {
        let mut parser = serde_json::Deserializer::from_str(&text);
        parser.deserialize_map(IgnoredAny).and_then(|_| parser.end()).map_err(|_| NotAnObject)?;
        Json::try_from(text)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn field_names(&self) -> impl Iterator<Item = String> {
        self.fields().into_keys()
    }

    /// An object for each top-level field.
    pub fn single_fields(&self) -> impl Iterator<Item = Json> {
        self.fields().into_iter().map(|field| Json::of_fields([field]))
    }

    /// The top-level fields that differ in `later`, those that it lacks included.
    pub fn changed_in(&self, later: &Json) -> BTreeSet<String> {
        let (before, after) = (self.fields(), later.fields());
        let differs = |name: &&String| before.get(*name) != after.get(*name);
        before.keys().chain(after.keys()).filter(differs).cloned().collect()
    }

    /// This object with the field at each path as `source` has it: set if it is there, removed if
    /// not. See [`Draft::write`].
    pub fn graft<'n>(&self, source: &Json, names: impl IntoIterator<Item = &'n String>) -> Json {
        let mut names = names.into_iter().peekable();
        if names.peek().is_none() {
            return self.clone();
        }
        let source = Lookup::new(source);
        self.edited(names.map(|name| (name, source.get(name))))
    }

    /// This object with the field at each of these paths set, or removed if it has no value.
    pub fn with(&self, values: &BTreeMap<String, Option<String>>) -> Json {
        if values.is_empty() {
            return self.clone();
        }
        self.edited(values.iter().map(|(name, value)| (name, value.as_deref())))
    }

    fn edited<'n, 'v>(&self, values: impl Iterator<Item = (&'n String, Option<&'v str>)>) -> Json {
        let mut draft = Draft::new(self);
        values.for_each(|(path, value)| draft.write(path, value));
        draft.finish()
    }

    /// Builds an object, spaced as Postgres prints it, so that the size limit means the same on
    /// every code path.
    pub fn of_fields<'v>(fields: impl IntoIterator<Item = (String, &'v str)>) -> Json {
        let printed: Vec<String> = fields
            .into_iter()
            .map(|(name, value)| format!("{}: {value}", serde_json::Value::String(name)))
            .collect();
        Json(format!("{{{}}}", printed.join(", ")).into())
    }

    /// Serializes one of pg_ring's own records, which must be a struct so that it prints as an
    /// object.
    pub fn of_record(record: &impl Serialize) -> Json {
        Json(serde_json::to_string(record).expect("a record can be printed").into())
    }

    pub fn to_record<'j, T: Deserialize<'j>>(&'j self) -> Option<T> {
        serde_json::from_str(&self.0).ok()
    }

    /// The text of each top-level field.
    pub fn fields(&self) -> BTreeMap<String, &str> {
        fields_of(&self.0).expect("a document is a JSON object")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(text: &str) -> Json {
        Json::try_from(Arc::from(text)).unwrap()
    }

    #[test]
    fn grafting_sets_and_removes_only_the_named_fields() {
        let names = ["a".to_string(), "b\"\n".to_string()];
        let grafted =
            json(r#"{"a": 1, "c": 3}"#).graft(&json(r#"{"b\"\n": null, "c": 0}"#), &names);
        assert_eq!(grafted.as_str(), r#"{"b\"\n": null, "c": 3}"#);
    }

    #[test]
    fn grafting_keeps_every_digit_at_every_depth() {
        let depth = MAX_DOCUMENT_DEPTH;
        let value = format!("{}1{}.10{}", "[".repeat(depth), "0".repeat(400), "]".repeat(depth));
        let source = json(&format!(r#"{{"n": {value}}}"#));
        assert_eq!(Json::default().graft(&source, &["n".to_string()]), source);
    }
}
