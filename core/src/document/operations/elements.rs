//! Changes to an array that is used as a set or as a list.
//!
//! Elements must compare as `jsonb` values do, or a set could hold both `1` and `1.0`. Coordinators
//! build the changes, and a field's journal applies them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::number::without_trailing_zeros;
use crate::document::json::value_text;

/// One change to an array. Each variant holds one JSON value, as Postgres prints it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ElementChange {
    /// Appends the value, unless an equal element is there.
    Add(#[serde(deserialize_with = "value_text")] String),
    /// Removes every equal element.
    Remove(#[serde(deserialize_with = "value_text")] String),
    Append(#[serde(deserialize_with = "value_text")] String),
}

impl ElementChange {
    pub fn value(&self) -> &str {
        let (Self::Add(value) | Self::Remove(value) | Self::Append(value)) = self;
        value
    }
}

/// The text of the array that these changes make of `elements`.
pub fn changed<'a>(
    elements: Vec<&'a str>,
    changes: impl Iterator<Item = &'a ElementChange>,
) -> String {
    let mut places = BTreeMap::<String, Vec<usize>>::new();
    for (place, element) in elements.iter().enumerate() {
        places.entry(identity(element)).or_default().push(place);
    }
    let mut elements: Vec<Option<&str>> = elements.into_iter().map(Some).collect();
    for change in changes {
        let equal = places.entry(identity(change.value())).or_default();
        match change {
            ElementChange::Add(_) if !equal.is_empty() => {}
            ElementChange::Add(value) | ElementChange::Append(value) => {
                equal.push(elements.len());
                elements.push(Some(value));
            }
            ElementChange::Remove(_) => equal.drain(..).for_each(|place| elements[place] = None),
        }
    }
    format!("[{}]", elements.into_iter().flatten().collect::<Vec<_>>().join(", "))
}

/// A text that is the same for values that are equal as `jsonb`. Postgres prints keys in one order
/// and strings in one way, so only spacing and the zeros at the end of a number can differ.
fn identity(json: &str) -> String {
    let (mut identity, mut rest) = (String::with_capacity(json.len()), json);
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '"' => string_length(rest),
            '-' | '0'..='9' => rest.find([',', ']', '}', ' ']).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let token;
        (token, rest) = rest.split_at(length);
        identity.push_str(without_trailing_zeros(token.trim()));
    }
    identity
}

/// The length of the string that `json` begins with, quotes included.
fn string_length(json: &str) -> usize {
    let mut is_escaped = true;
    let is_end = |byte| {
        let is_end = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        is_end
    };
    json.bytes().position(is_end).map_or(json.len(), |last| last + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_equal_as_in_jsonb() {
        let equal = |one, other| identity(one) == identity(other);
        assert!(equal("1", "1.00") && equal(r#"{"a": [0.50, 10]}"#, r#"{"a":[0.5,10.0]}"#));
        for (one, other) in [
            ("10", "1"),
            ("1", r#""1""#),
            (r#""1.0""#, r#""1""#),
            (r#""a b""#, r#""ab""#),
            (r#"["\" 1.0"]"#, r#"["\"1"]"#),
            (r#"["\\", " "]"#, r#"["\\", ""]"#),
        ] {
            assert!(!equal(one, other), "{one} and {other}");
        }
    }
}
