//! Paths to fields, as the keys of a document's versions and of an edit.
//!
//! A path is its names joined by a NUL and a dot. `jsonb` allows no NUL in a name, so the path of a
//! top-level field is just its name, whatever dots that has. A path followed by a lone NUL is the
//! *object mark* of that field, which says that something was put into it.
//!
//! In the order of strings, a path comes first, then its object mark, and then all else that lies
//! beneath it. Merging relies on that order. These keys are stored, so their form never changes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The most names in a path. What lies deeper is part of the value there. Each level is parsed
/// anew, so this bounds the time that one write takes.
pub const MAX_PATH_NAMES: usize = 100;

const NUL: char = '\0';
const SEPARATOR: &str = "\0.";

pub fn of(names: &[impl AsRef<str>]) -> String {
    Vec::from_iter(names.iter().map(AsRef::as_ref)).join(SEPARATOR)
}

pub fn child(parent: &str, name: &str) -> String {
    [parent, SEPARATOR, name].concat()
}

pub fn object_mark(path: &str) -> String {
    format!("{path}{NUL}")
}

/// The field whose object mark this is, if it is one.
pub fn marked(key: &str) -> Option<&str> {
    key.strip_suffix(NUL)
}

/// False only for the name of a top-level field.
pub fn is_nested(key: &str) -> bool {
    key.contains(NUL)
}

pub fn top(key: &str) -> &str {
    key.split_once(NUL).map_or(key, |(top, _)| top)
}

/// A path from a peer may be longer than any that this node makes, and must not overflow the stack.
pub fn names(path: &str) -> impl Iterator<Item = &str> {
    path.splitn(MAX_PATH_NAMES + 1, SEPARATOR)
}

/// The paths of the objects that hold this key, outermost first. An object mark lies in its field.
pub fn parents(key: &str) -> impl Iterator<Item = &str> {
    key.match_indices(NUL).take(MAX_PATH_NAMES).map(|(end, _)| &key[..end])
}

/// The keys whose assignment replaces this one: its parents, and then itself.
pub fn lineage(key: &str) -> impl Iterator<Item = &str> {
    parents(key).chain([key])
}

/// The object marks that giving this key a value implies.
pub fn marks_above(key: &str) -> impl Iterator<Item = String> {
    parents(key).map(object_mark)
}

/// The range of the keys that lie beneath a path.
pub fn beneath(path: &str) -> Range<String> {
    object_mark(path)..format!("{path}\u{1}")
}

/// The range of a path and the keys beneath it.
pub fn within(path: &str) -> Range<String> {
    path.into()..beneath(path).end
}

pub fn has_beneath<T>(keys: &BTreeMap<String, T>, path: &str) -> bool {
    keys.range(beneath(path)).next().is_some()
}

/// Whether one of `keys` is a parent of `key`.
pub fn has_parent_in(keys: &BTreeSet<String>, key: &str) -> bool {
    parents(key).any(|parent| keys.contains(parent))
}

/// The path as a user would write it, for a message.
pub fn dotted(path: &str) -> String {
    path.replace(NUL, "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_followed_by_exactly_what_lies_beneath_it() {
        let inside = [object_mark("a"), of(&["a", ""]), of(&["a", "", ""]), of(&["a", "b"])];
        assert!(inside.is_sorted() && inside.iter().all(|key| beneath("a").contains(key)));
        for outside in ["", "a", "a\u{1}", "a.b", "ab"] {
            assert!(!beneath("a").contains(&outside.to_string()), "{outside:?}");
        }
    }

    #[test]
    fn dots_and_empty_names_stay_names() {
        let path = of(&["a.b", "", "."]);
        assert_eq!(Vec::from_iter(names(&path)), ["a.b", "", "."]);
        assert_eq!(Vec::from_iter(parents(&path)), ["a.b", &of(&["a.b", ""])]);
        assert_eq!((top(&path), marked(&of(&["a", ""]))), ("a.b", None));
    }
}
