//! Reads and changes the values at [paths](crate::document::path) in an object's text.
//!
//! An object is taken apart only if a path leads through it, and then only once, however many do.
//! All other values are copied as they were printed.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use super::{Json, fields_of, is_object};
use crate::document::path;

/// A value whose parts can be looked up.
pub struct Lookup<'j> {
    text: &'j str,
    fields: OnceCell<BTreeMap<String, Lookup<'j>>>,
}

impl<'j> Lookup<'j> {
    pub fn new(json: &'j Json) -> Self {
        Lookup { text: json.as_str(), fields: OnceCell::new() }
    }

    pub fn text(&self) -> &'j str {
        self.text
    }

    /// Empty unless this is an object.
    pub fn fields(&self) -> &BTreeMap<String, Lookup<'j>> {
        let unparsed = |(name, text)| (name, Lookup { text, fields: OnceCell::new() });
        self.fields
            .get_or_init(|| fields_of(self.text).into_iter().flatten().map(unparsed).collect())
    }

    /// The value at a path, through objects only.
    pub fn get(&self, path: &str) -> Option<&'j str> {
        path::names(path).try_fold(self, |outer, name| outer.fields().get(name)).map(Self::text)
    }

    /// The first of the path's parents that is there, but is not an object, and its value.
    pub fn obstacle<'p>(&self, path: &'p str) -> Option<(&'p str, &'j str)> {
        let mut values = path::parents(path).map_while(|parent| Some((parent, self.get(parent)?)));
        values.find(|(_, value)| !is_object(value))
    }
}

/// An object that is being changed.
pub struct Draft<'j>(BTreeMap<String, Node<'j>>);

enum Node<'j> {
    Text(&'j str),
    Object(Draft<'j>),
}

impl<'j> Node<'j> {
    fn is_object(&self) -> bool {
        !matches!(self, Node::Text(text) if !is_object(text))
    }

    /// Any other value is replaced by an empty object.
    fn open(&mut self) -> &mut Draft<'j> {
        match self {
            Node::Object(draft) => draft,
            Node::Text(text) => {
                *self = Node::Object(Draft::of(text));
                self.open()
            }
        }
    }
}

impl<'j> Draft<'j> {
    pub fn new(json: &'j Json) -> Self {
        Draft::of(json.as_str())
    }

    pub fn empty() -> Self {
        Draft(BTreeMap::new())
    }

    fn of(text: &'j str) -> Self {
        let fields = fields_of(text).into_iter().flatten();
        Draft(fields.map(|(name, value)| (name, Node::Text(value))).collect())
    }

    /// Sets a field, and makes each of its parents an object if it is not. With no value, removes
    /// the field and changes nothing else. An object mark makes its field an object.
    pub fn write(&mut self, key: &str, value: Option<&'j str>) {
        if let Some(field) = path::marked(key) {
            self.made(path::names(field));
            return;
        }
        let mut names = Vec::from_iter(path::names(key));
        let name = names.pop().expect("a path has a name");
        if let Some(value) = value {
            self.made(names).0.insert(name.into(), Node::Text(value));
        } else if let Some(parent) = self.existing(names) {
            parent.0.remove(name);
        }
    }

    pub fn has_object(&mut self, path: &str) -> bool {
        self.existing(path::names(path)).is_some()
    }

    fn made<'n>(&mut self, names: impl IntoIterator<Item = &'n str>) -> &mut Self {
        names
            .into_iter()
            .fold(self, |outer, name| outer.0.entry(name.into()).or_insert(Node::Text("{}")).open())
    }

    fn existing<'n>(&mut self, names: impl IntoIterator<Item = &'n str>) -> Option<&mut Self> {
        names.into_iter().try_fold(self, |outer, name| {
            outer.0.get_mut(name).filter(|node| node.is_object()).map(Node::open)
        })
    }

    pub fn finish(&self) -> Json {
        let mut text = String::new();
        Self::print(self.0.iter(), &mut text);
        Json(text.into())
    }

    /// Prints nested objects exactly as Postgres does, shorter names first, because fields' values
    /// are compared as text.
    fn print<'d>(fields: impl Iterator<Item = (&'d String, &'d Node<'j>)>, text: &mut String)
    where
        'j: 'd,
    {
        text.push('{');
        for (at, (name, node)) in fields.enumerate() {
            text.push_str(if at == 0 { "" } else { ", " });
            text.push_str(&serde_json::to_string(name).expect("a string can be printed"));
            text.push_str(": ");
            match node {
                Node::Text(value) => text.push_str(value),
                Node::Object(Draft(inner)) => {
                    let mut inner = Vec::from_iter(inner);
                    inner.sort_by_key(|(name, _)| name.len());
                    Self::print(inner.into_iter(), text);
                }
            }
        }
        text.push('}');
    }
}
