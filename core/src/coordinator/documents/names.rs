//! Works out which field a function's argument names, for `documents` and its `edit`.
//!
//! A dot leads into an object, as in a key or a reference. But JSON allows dots in names, so the
//! exact name of an existing top-level field means that field, and `\.` is always a literal dot. A
//! name that could mean two fields is refused, so that a guess never changes the wrong one.

use std::collections::BTreeMap;

use crate::cluster::error::Error;
use crate::cluster::feature_level::FeatureLevel;
use crate::coordinator::write_set::Edit;
use crate::coordinator::write_set::skeleton::Shape;
use crate::document::json::{Json, MAX_DOCUMENT_DEPTH, depth_of};
use crate::document::operations::Operation;
use crate::document::path::{self, MAX_PATH_NAMES};

/// The shape of what a document has at a path, if anything.
pub type Shapes<'a> = &'a dyn Fn(&str) -> Option<Shape>;

pub fn may_be_paths(edit: &Edit) -> bool {
    edit.written().any(|name| path_in(name).is_some())
}

/// The path of the field that a name stands for.
pub fn meaning(name: &str, shape_at: Shapes) -> Result<String, Error> {
    let Some(names) = path_in(name) else { return Ok(name.into()) };
    let (path, is_top_level) = (path::of(&names), shape_at(name).is_some());
    match is_top_level {
        true if names.len() > 1 && shape_at(&path).is_some() => {
            Err(unclear(name, "names both a top-level field and a nested one"))
        }
        true => Ok(name.into()),
        _ if names.len() > MAX_PATH_NAMES => Err(Error::TooDeep("the path", MAX_PATH_NAMES)),
        _ if root_of_expression(name).is_some_and(|root| shape_at(root).is_some()) => {
            Err(unclear(name, "is an expression, where a dotted path is expected"))
        }
        _ if leads_into_array(&path, shape_at) => Err(unclear(name, "leads into an array")),
        _ => Ok(path),
    }
}

/// Rewrites an edit whose names are a function's arguments as an edit of paths.
pub fn resolve(edit: &Edit, shape_at: Shapes) -> Result<Edit, Error> {
    let mut resolved = Edit { expires_at: edit.expires_at, ..Edit::default() };
    for (name, operation) in &edit.operations {
        let path = meaning(name, shape_at)?;
        if let Operation::Elements(changes) = operation {
            changes.iter().try_for_each(|it| check_depth(&path, 1 + depth_of(it.value())))?;
        }
        resolved.operations.insert(path, operation.clone());
    }
    let (given, mut values) = (edit.values.fields(), BTreeMap::new());
    for (name, value) in &given {
        let path = meaning_of_key(name, shape_at)?;
        check_depth(&path, depth_of(value))?;
        if values.insert(path, Some(value.to_string())).is_some() {
            return Err(unclear(name, "is set twice"));
        }
    }
    for name in edit.names.iter().filter(|name| !given.contains_key(*name)) {
        let path = meaning(name, shape_at)?;
        if path::lineage(&path).any(|it| values.get(it).is_some_and(Option::is_some)) {
            let complaint = match values.contains_key(&path) {
                true => "is both set and unset",
                false => "is unset, and lies in a field that is set",
            };
            return Err(unclear(name, complaint));
        }
        let parent = path::parents(&path).last();
        if parent.is_some() {
            // Unset the literal name too: another node may have written such a top-level field.
            values.insert(name.clone(), None);
        }
        if parent.is_none_or(|parent| shape_at(parent) == Some(Shape::Object)) {
            values.insert(path, None);
        }
    }
    let mut set = values.iter().filter(|(_, value)| value.is_some()).map(|(path, _)| path);
    let is_inside = |path: &&String| path::parents(path).any(|it| values.contains_key(it));
    if let Some(path) = set.find(is_inside) {
        return Err(unclear(&path::dotted(path), "is set, and lies in a field that is written"));
    }
    resolved.values = Json::default().with(&values);
    resolved.names = values.into_keys().collect();
    Ok(resolved)
}

/// The keys of a patch's object are often data, such as host names. So one is a path only if it
/// leads into an object that is there.
fn meaning_of_key(name: &str, shape_at: Shapes) -> Result<String, Error> {
    let has_parts = |first: &String| matches!(shape_at(first), Some(Shape::Object | Shape::Array));
    let is_path = path_in(name).is_some_and(|names| names.len() > 1 && has_parts(&names[0]));
    if is_path && shape_at(name).is_none() { meaning(name, shape_at) } else { Ok(name.into()) }
}

/// The edit as it may be written at this feature level. Before level 2, a write into an object is a
/// write of the top-level field, with the value that it then has in `document`.
pub fn at_level(edit: Edit, level: FeatureLevel, document: &Json) -> Result<Edit, Error> {
    if edit.operations.keys().any(|name| path::is_nested(name)) {
        level.allows("a counter, a set or a list inside an object", FeatureLevel::V2)?;
    }
    if level >= FeatureLevel::V2 {
        return Ok(edit);
    }
    let names = edit.names.iter().map(|name| path::top(name).into()).collect();
    let values = Json::default().graft(&document.graft(&edit.values, &edit.names), &names);
    Ok(Edit { names, values, ..edit })
}

fn check_depth(path: &str, depth_of_value: usize) -> Result<(), Error> {
    if path::names(path).count() + depth_of_value > MAX_DOCUMENT_DEPTH {
        return Err(Error::TooDeep("the document with this value", MAX_DOCUMENT_DEPTH));
    }
    Ok(())
}

/// Splits a name at its unescaped dots. `None` if it can only name a top-level field.
fn path_in(name: &str) -> Option<Vec<String>> {
    if !name.contains('.') && subscripted(name).or(root_of_expression(name)).is_none() {
        return None;
    }
    let mut path: Vec<String> = Vec::new();
    for part in name.split('.') {
        match path.last_mut().filter(|last| last.ends_with('\\')) {
            Some(last) => {
                last.pop();
                last.extend([".", part]);
            }
            None => path.push(part.into()),
        }
    }
    path.iter().all(|name| !name.is_empty()).then_some(path)
}

/// The `tags` of `tags[0]`.
fn subscripted(name: &str) -> Option<&str> {
    Some(name.strip_suffix(']')?.split_once('[')?.0)
}

/// The `card` of `$.card.number` and of `card->number`.
fn root_of_expression(name: &str) -> Option<&str> {
    match name.strip_prefix("$.") {
        Some(path) => path.split(['.', '[']).next(),
        None => Some(name.split_once("->")?.0.trim()),
    }
}

/// Whether a parent is an array, or a name is like `tags[0]` for an array `tags`.
fn leads_into_array(path: &str, shape_at: Shapes) -> bool {
    let is_array = |path: &str| shape_at(path) == Some(Shape::Array);
    let is_subscript = |it: &str| {
        let name = path::names(it).last().expect("a path has a name");
        let array = subscripted(name).map(|array| &it[..it.len() - name.len() + array.len()]);
        array.is_some_and(is_array) && shape_at(it).is_none()
    };
    path::parents(path).any(is_array) || path::lineage(path).any(is_subscript)
}

fn unclear(name: &str, complaint: &'static str) -> Error {
    Error::UnclearField { name: name.into(), complaint }
}
