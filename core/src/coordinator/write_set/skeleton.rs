//! As much of a document as shows that one more edit of it is allowed, without looking at the rest.
//!
//! A skeleton only ever says yes. An edit that it cannot vouch for is checked against the whole
//! document, which is where every error comes from.

use std::collections::BTreeMap;

use super::{Body, Edit};
use crate::document::identity::Identity;
use crate::document::merge::Versions;
use crate::document::operations::Operation;
use crate::document::operations::elements::ElementChange;
use crate::document::operations::number::MAX_STEP_LENGTH;
use crate::document::version::{Micros, NEVER};

/// The most bytes that JSON takes for one byte of a name.
const ESCAPED_BYTES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Counter,
    Array,
    Other,
    /// The id depends on it.
    Fixed,
}

impl Shape {
    fn of(value: &str) -> Shape {
        match value.as_bytes().first() {
            Some(b'[') => Shape::Array,
            // No sum of steps takes one of these to the length at which it stops being a counter.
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
    /// Of each field that the transaction sees.
    shapes: BTreeMap<String, Shape>,
    /// For savepoints: the position of each amendment, with the shapes that it replaced.
    replaced: Vec<(u32, String, Option<Shape>)>,
    /// Of the committed document that shows through a patch.
    committed: Option<Versions>,
    expires_at: Micros,
    /// How much the edits that are still to come may cost.
    pub(super) room: usize,
}

impl Skeleton {
    /// Within `room` more bytes, the document and its versions are sure to pass no limit.
    pub fn new(body: &Body, identity: &Identity, committed: Option<Versions>, room: usize) -> Self {
        let fields = body.content.fields().into_iter();
        let mut shapes: BTreeMap<_, _> = fields.map(|(name, its)| (name, Shape::of(its))).collect();
        shapes.extend(identity.fields().iter().map(|path| (path.0[0].clone(), Shape::Fixed)));
        let expires_at = body.expires_at.unwrap_or(NEVER);
        Skeleton { shapes, replaced: Vec::new(), committed, expires_at, room }
    }

    pub fn has(&self, field: &str) -> bool {
        self.shapes.contains_key(field)
    }

    /// `committed` is what the statement has just read.
    pub fn admits(&self, edit: &Edit, committed: Option<&Versions>, now: Micros) -> bool {
        let fits = |(name, operation): (&String, &Operation)| {
            self.shapes.get(name).is_none_or(|&shape| shape == Shape::needed_by(operation))
        };
        now < self.expires_at
            && edit.expires_at.is_none()
            && cost(edit) <= self.room
            && committed == self.committed.as_ref()
            && edit.names.iter().all(|name| self.shapes.get(name) != Some(&Shape::Fixed))
            && edit.operations.iter().all(fits)
    }

    pub(super) fn amend(&mut self, edit: &Edit, position: u32) {
        self.room -= cost(edit);
        let values = edit.values.fields();
        let assigned = edit.names.iter().map(|it| (it, values.get(it).copied().map(Shape::of)));
        let only_removes = |operation: &Operation| {
            matches!(operation, Operation::Elements(changes)
                if changes.iter().all(|change| matches!(change, ElementChange::Remove(_))))
        };
        let operated = edit.operations.iter().filter(|(_, operation)| !only_removes(operation));
        for (name, shape) in
            assigned.chain(operated.map(|(name, its)| (name, Some(Shape::needed_by(its)))))
        {
            let before = self.reshape(name.clone(), shape);
            self.replaced.push((position, name.clone(), before));
        }
    }

    /// Takes back the last amendment, which had this position.
    pub(super) fn undo(&mut self, position: u32) {
        while let Some((_, name, shape)) = self.replaced.pop_if(|(at, ..)| *at == position) {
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

/// At least what it adds to the document, and at least what it adds to its versions.
fn cost(edit: &Edit) -> usize {
    let name = |name: &String| Versions::field_bytes(name) + ESCAPED_BYTES * name.len();
    edit.written().map(name).sum::<usize>()
        + edit.values.bytes()
        + edit.operations.values().map(Operation::bytes).sum::<usize>()
}
