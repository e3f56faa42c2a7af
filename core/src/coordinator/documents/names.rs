//! Works out which field a function's argument names, for `documents` and its `edit`.
//!
//! A dot leads into an object, as in a key or a reference. But JSON allows dots in names, so the
//! exact name of an existing top-level field means that field, and `\.` is always a literal dot. A
//! name that could mean two fields is refused, so that a guess never changes the wrong one.

use std::collections::BTreeMap;

use crate::cluster::error::Error;
use crate::coordinator::write_set::Edit;
use crate::document::json::{Json, fields_of};

type FieldMap<'j> = BTreeMap<String, &'j str>;

pub enum Meaning {
    TopLevel(String),
    /// A path of at least two names.
    Nested(Vec<String>),
}

/// What a path leads to in a document.
#[derive(PartialEq)]
enum End {
    Value,
    Nothing,
    Array,
}

pub fn may_be_paths(edit: &Edit) -> bool {
    edit.written().any(|name| path_in(name).is_some())
}

/// Whether [`resolve`] is sure to leave the edit as it is, in a document that `has` these fields.
pub fn are_plain(edit: &Edit, has: impl Fn(&str) -> bool) -> bool {
    edit.written().all(|name| {
        path_in(name).is_none_or(|path| {
            let leads_nowhere = !has(&path[0]) && !subscripted(&path[0]).is_some_and(&has);
            leads_nowhere && (has(name) || edit.values.fields().contains_key(name))
        })
    })
}

pub fn meaning(name: &str, fields: &FieldMap) -> Result<Meaning, Error> {
    let Some(mut path) = path_in(name) else { return Ok(Meaning::TopLevel(name.into())) };
    match (fields.contains_key(name), end_of(&path, fields)) {
        (true, End::Value) if path.len() > 1 => {
            Err(unclear(name, "names both a top-level field and a nested one"))
        }
        (true, _) => Ok(Meaning::TopLevel(name.into())),
        _ if root_of_expression(name).is_some_and(|root| fields.contains_key(root)) => {
            Err(unclear(name, "is an expression, where a dotted path is expected"))
        }
        (false, End::Array) => Err(unclear(name, "leads into an array")),
        _ if path.len() == 1 => Ok(Meaning::TopLevel(path.remove(0))),
        _ => Ok(Meaning::Nested(path)),
    }
}

/// Rewrites an edit whose names may be paths as an edit of `document`'s top-level fields.
pub fn resolve(edit: Edit, document: &Json) -> Result<Edit, Error> {
    let (fields, set) = (document.fields(), edit.values.fields());
    let mut resolved = Edit { expires_at: edit.expires_at, ..Edit::default() };
    for (name, operation) in edit.operations {
        match meaning(&name, &fields)? {
            Meaning::TopLevel(field) => resolved.operations.insert(field, operation),
            Meaning::Nested(_) => return Err(Error::NestedOperation(name)),
        };
    }
    // The keys of a patch's object are data, not paths. A dotted key is refused only if it looks
    // like a path into an existing object or array.
    let is_aimed = |name: &&String| {
        let inner = name.split_once('.').and_then(|(first, _)| fields.get(first));
        !fields.contains_key(*name) && inner.is_some_and(|it| it.starts_with(['{', '[']))
    };
    if let Some(name) = set.keys().find(is_aimed) {
        return Err(unclear(name, "looks like a path, and a patch sets only top-level fields"));
    }

    let mut values = BTreeMap::<String, Option<String>>::new();
    for name in edit.names.iter().filter(|name| !set.contains_key(*name)) {
        match meaning(name, &fields)? {
            Meaning::TopLevel(field) => drop(values.insert(field, None)),
            Meaning::Nested(path) => {
                // Unset the literal name too: another node may have written such a top-level field.
                values.insert(name.clone(), None);
                if set.contains_key(&path[0]) {
                    return Err(unclear(name, "is unset, and lies in a field that is set"));
                }
                if let Some(outer) = fields.get(&path[0]).filter(|it| it.starts_with('{')) {
                    let value = values.entry(path[0].clone()).or_insert(Some(outer.to_string()));
                    *value = value.as_deref().map(|value| without(value, &path[1..]));
                }
            }
        }
    }
    if let Some(name) = values.keys().find(|name| set.contains_key(*name)) {
        return Err(unclear(name, "is both set and unset"));
    }
    resolved.values = edit.values.with(&values);
    resolved.names = values.into_keys().chain(set.into_keys()).collect();
    Ok(resolved)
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

fn end_of(path: &[String], fields: &FieldMap) -> End {
    let Some((name, rest)) = path.split_first() else { return End::Value };
    let is_array = |value: &&str| value.starts_with('[');
    match fields.get(name) {
        Some(_) if rest.is_empty() => End::Value,
        Some(value) if is_array(value) => End::Array,
        Some(value) => fields_of(value).map_or(End::Nothing, |inner| end_of(rest, &inner)),
        None if subscripted(name).and_then(|it| fields.get(it)).is_some_and(is_array) => End::Array,
        None => End::Nothing,
    }
}

/// `json` with the field at `path` removed.
fn without(json: &str, path: &[String]) -> String {
    let (Some(mut fields), Some((name, rest))) = (fields_of(json), path.split_first()) else {
        return json.into();
    };
    let left = fields.remove(name).filter(|_| !rest.is_empty()).map(|inner| without(inner, rest));
    let left = left.as_deref().map(|left| (name.clone(), left));
    Json::of_fields(fields.into_iter().chain(left)).as_str().into()
}

fn unclear(name: &str, complaint: &'static str) -> Error {
    Error::UnclearField { name: name.into(), complaint }
}
