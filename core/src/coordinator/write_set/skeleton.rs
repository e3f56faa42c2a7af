//! A summary of a large document, enough to allow one more edit without decoding the document.
//!
//! A skeleton may decline a valid edit, but must never admit an invalid one. A declined edit is
//! checked against the whole document, which is where every error comes from. The write set keeps
//! skeletons, and `documents::edit` makes and consults them.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::{Body, Edit};
use crate::document::identity::Identity;
use crate::document::json::{Lookup, fields_of};
use crate::document::merge::Versions;
use crate::document::operations::Operation;
use crate::document::operations::number::MAX_STEP_LENGTH;
use crate::document::path;
use crate::document::version::{Micros, NEVER};

/// The most bytes that one byte of a name can take once JSON has escaped it.
const ESCAPED_BYTES: usize = 6;
/// The fields of an object with a longer path are left out, since each would repeat that path.
const LONGEST_LISTED_PATH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Counter,
    Array,
    Object,
    Other,
    /// An object whose fields the skeleton does not list.
    Unlisted,
    /// The document's id depends on this field.
    Fixed,
}

impl Shape {
    pub fn of(value: &str) -> Shape {
        match value.as_bytes().first() {
            Some(b'[') => Shape::Array,
            Some(b'{') => Shape::Object,
            // No sum of increments makes a number this short too long to be a counter.
            Some(b'-' | b'0'..=b'9') if value.len() <= MAX_STEP_LENGTH => Shape::Counter,
            _ => Shape::Other,
        }
    }

    fn needed_by(operation: &Operation) -> Shape {
        match operation {
            Operation::Increment(_) => Shape::Counter,
            Operation::Elements(_) => Shape::Array,
        }
    }
}

#[derive(Debug)]
pub struct Skeleton {
    /// The shape of each field that the transaction sees, by path.
    shapes: BTreeMap<String, Shape>,
    /// For rolling back: each amendment's log position, with a field and the shape that it had
    /// before.
    replaced: Vec<(u32, String, Option<Shape>)>,
    /// The versions of the committed document under a patch. `None` under a put.
    committed: Option<Versions>,
    expires_at: Micros,
    /// How many bytes further edits may cost in total.
    pub(super) room: usize,
}

impl Skeleton {
    /// `room` is how many bytes the document and its versions can grow by without passing any
    /// limit.
    pub fn new(body: &Body, identity: &Identity, committed: Option<Versions>, room: usize) -> Self {
        let mut shapes = BTreeMap::new();
        for (name, value) in body.content.fields() {
            list(name, value, &mut |path, shape| shapes.extend([(path, shape)]));
        }
        shapes.extend(identity.fields().iter().map(|path| (path.0[0].clone(), Shape::Fixed)));
        let expires_at = body.expires_at.unwrap_or(NEVER);
        Skeleton { shapes, replaced: Vec::new(), committed, expires_at, room }
    }

    /// Lets `work` ask for the shapes at paths. None if it asked for one that is not known.
    pub fn consult<T>(&self, work: impl FnOnce(&dyn Fn(&str) -> Option<Shape>) -> T) -> Option<T> {
        let is_sure = Cell::new(true);
        let is_vague =
            |it: &str| matches!(self.shapes.get(it), Some(Shape::Unlisted | Shape::Fixed));
        let result = work(&|path| {
            is_sure.set(is_sure.get() && !path::lineage(path).any(is_vague));
            self.shapes.get(path).copied()
        });
        is_sure.get().then_some(result)
    }

    /// Whether `edit` is sure to be valid. `committed` is what the statement has just read.
    pub fn admits(&self, edit: &Edit, committed: Option<&Versions>, now: Micros) -> bool {
        let fits = |(name, operation): (&String, &Operation)| {
            self.shapes.get(name).is_none_or(|&shape| shape == Shape::needed_by(operation))
        };
        let may_hold = |parent| self.shapes.get(parent).is_none_or(|&it| it == Shape::Object);
        now < self.expires_at
            && edit.expires_at.is_none()
            && cost(edit) <= self.room
            && committed == self.committed.as_ref()
            && edit.names.iter().all(|name| self.shapes.get(name) != Some(&Shape::Fixed))
            && edit.written().flat_map(|name| path::parents(name)).all(may_hold)
            && edit.operations.iter().all(fits)
    }

    pub(super) fn amend(&mut self, edit: &Edit, position: u32) {
        self.room -= cost(edit);
        let (values, mut changes) = (Lookup::new(&edit.values), Vec::new());
        let as_objects = |name| path::parents(name).map(|it| (it.to_string(), Some(Shape::Object)));
        for name in &edit.names {
            let replaced = self.shapes.range(path::within(name));
            changes.extend(replaced.map(|(path, _)| (path.clone(), None)));
            if let Some(value) = values.get(name) {
                changes.extend(as_objects(name));
                list(name.clone(), value, &mut |path, shape| changes.push((path, Some(shape))));
            }
        }
        for (name, operation) in edit.operations.iter().filter(|(_, it)| it.creates()) {
            changes.extend(as_objects(name));
            changes.push((name.clone(), Some(Shape::needed_by(operation))));
        }
        for (path, shape) in changes {
            let before = self.reshape(path.clone(), shape);
            self.replaced.push((position, path, before));
        }
    }

    /// Undoes the amendments from this position in the log on.
    pub(super) fn undo(&mut self, position: u32) {
        while let Some((_, name, shape)) = self.replaced.pop_if(|(at, ..)| *at >= position) {
            self.reshape(name, shape);
        }
    }

    fn reshape(&mut self, name: String, shape: Option<Shape>) -> Option<Shape> {
        match shape {
            Some(shape) => self.shapes.insert(name, shape),
            None => self.shapes.remove(&name),
        }
    }
}

/// Gives `add` the shape of a field, and those of the fields in it.
fn list(path: String, value: &str, add: &mut impl FnMut(String, Shape)) {
    match Shape::of(value) {
        Shape::Object if path.len() > LONGEST_LISTED_PATH => add(path, Shape::Unlisted),
        Shape::Object => {
            for (name, inner) in fields_of(value).into_iter().flatten() {
                list(path::child(&path, &name), inner, add);
            }
            add(path, Shape::Object);
        }
        shape => add(path, shape),
    }
}

/// An upper bound on the bytes that an edit adds to the document, and on those it adds to its
/// versions.
fn cost(edit: &Edit) -> usize {
    let name = |name: &String| Versions::field_bytes(name) + ESCAPED_BYTES * name.len();
    edit.keys().iter().map(name).sum::<usize>()
        + edit.values.bytes()
        + edit.operations.values().map(Operation::bytes).sum::<usize>()
}
