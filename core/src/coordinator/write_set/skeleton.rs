//! A summary of a large document, enough to allow one more edit without decoding the document.
//!
//! A skeleton may decline a valid edit, but must never admit an invalid one. A declined edit is
//! checked against the whole document, which is where every error comes from. The write set keeps
//! skeletons, and `documents::edit` makes and consults them.

use std::collections::BTreeMap;

use super::{Body, Edit};
use crate::document::identity::Identity;
use crate::document::merge::Versions;
use crate::document::operations::Operation;
use crate::document::operations::elements::ElementChange;
use crate::document::operations::number::MAX_STEP_LENGTH;
use crate::document::version::{Micros, NEVER};

/// The most bytes that one byte of a name can take once JSON has escaped it.
const ESCAPED_BYTES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Counter,
    Array,
    Other,
    /// The document's id depends on this field.
    Fixed,
}

impl Shape {
    fn of(value: &str) -> Shape {
        match value.as_bytes().first() {
            Some(b'[') => Shape::Array,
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
    /// The shape of each field that the transaction sees.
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
        let fields = body.content.fields().into_iter();
        let mut shapes: BTreeMap<_, _> = fields.map(|(name, its)| (name, Shape::of(its))).collect();
        shapes.extend(identity.fields().iter().map(|path| (path.0[0].clone(), Shape::Fixed)));
        let expires_at = body.expires_at.unwrap_or(NEVER);
        Skeleton { shapes, replaced: Vec::new(), committed, expires_at, room }
    }

    pub fn has(&self, field: &str) -> bool {
        self.shapes.contains_key(field)
    }

    /// Whether `edit` is sure to be valid. `committed` is what the statement has just read.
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

/// An upper bound on the bytes that an edit adds to the document, and on those it adds to its
/// versions.
fn cost(edit: &Edit) -> usize {
    let name = |name: &String| Versions::field_bytes(name) + ESCAPED_BYTES * name.len();
    edit.written().map(name).sum::<usize>()
        + edit.values.bytes()
        + edit.operations.values().map(Operation::bytes).sum::<usize>()
}
