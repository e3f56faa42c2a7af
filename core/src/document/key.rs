//! Where documents lie on the ring: their keys, spans of keys, and sets of slots.
//!
//! A [`Key`] must sort as the primary key of the stored copies does, because scans, repair and the
//! other work that pages through a collection resume after the last key that they saw.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::token::Token;
use crate::document::token::{SLOTS, slot_of, token};

/// A document's position. Keys sort as the primary key of stored copies does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub token: Token,
    pub id: Uuid,
}

impl Key {
    pub const MIN: Key = Key { token: Token::MIN, id: Uuid::nil() };
    pub const MAX: Key = Key { token: Token::MAX, id: Uuid::max() };

    /// The key of a document in a collection with no `key` or `partition_by`.
    pub fn of(id: Uuid) -> Key {
        Key { token: token(&id), id }
    }

    pub fn slot(&self) -> usize {
        slot_of(self.token)
    }

    fn successor(self) -> Option<Key> {
        Some(match self.id.as_u128().checked_add(1) {
            Some(id) => Key { id: Uuid::from_u128(id), ..self },
            None => Key { token: self.token.checked_add(1)?, id: Uuid::nil() },
        })
    }
}

/// The keys from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    pub first: Key,
    pub last: Key,
}

impl Span {
    pub const ALL: Span = Span { first: Key::MIN, last: Key::MAX };

    pub fn of(key: Key) -> Span {
        Span { first: key, last: key }
    }

    pub fn of_slot(slot: usize) -> Span {
        Span::share(slot as u32, SLOTS as u32)
    }

    /// One of `parts` equal shares of all tokens. `part` is below `parts`.
    pub fn share(part: u32, parts: u32) -> Span {
        let start = |part: u32| {
            let scaled = i128::from(part) << 64;
            // Repair asks for thousands of these, and a division of 128 bits is slow.
            let is_even = parts.is_power_of_two();
            i128::from(Token::MIN)
                + if is_even { scaled >> parts.ilog2() } else { scaled / i128::from(parts) }
        };
        Span {
            first: Key { token: start(part) as Token, ..Key::MIN },
            last: Key { token: (start(part + 1) - 1) as Token, ..Key::MAX },
        }
    }

    /// The part of this span at or below `key`.
    pub fn up_to(self, key: Key) -> Option<Span> {
        (self.first <= key).then_some(Span { last: self.last.min(key), ..self })
    }

    /// The part of this span above `key`.
    pub fn after(self, key: Key) -> Option<Span> {
        let first = key.successor()?.max(self.first);
        (first <= self.last).then_some(Span { first, ..self })
    }
}

/// Spans that are yet to be read: disjoint and ascending.
#[derive(Clone, Debug)]
pub struct Spans(VecDeque<Span>);

impl Spans {
    pub fn new(spans: Vec<Span>) -> Self {
        Spans(spans.into())
    }

    pub fn iter(&self) -> impl Iterator<Item = Span> {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops everything up to and including `key`.
    pub fn pass(&mut self, key: Key) {
        while let Some(span) = self.0.pop_front() {
            if let Some(rest) = span.after(key) {
                return self.0.push_front(rest);
            }
        }
    }
}

/// One bit for each slot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotSet(Vec<u8>);

impl SlotSet {
    pub fn of(mut included: impl FnMut(usize) -> bool) -> Self {
        let byte = |at: usize| (0..8).map(|bit| u8::from(included(at * 8 + bit)) << bit).sum();
        SlotSet((0..SLOTS / 8).map(byte).collect())
    }

    /// A bit for each slot, from the lowest of the first byte on.
    pub fn bits(&self) -> &[u8] {
        &self.0
    }

    pub fn contains(&self, slot: usize) -> bool {
        self.0.get(slot / 8).is_some_and(|byte| byte >> (slot % 8) & 1 == 1)
    }
}
