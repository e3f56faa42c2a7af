//! Where documents live: their keys, and the replicas of each slot of the ring.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::ring::{self, Ring, Token};
use crate::version::NodeId;

/// Orders as the primary key of stored copies does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub token: Token,
    pub id: Uuid,
}

impl Key {
    pub const MIN: Key = Key { token: Token::MIN, id: Uuid::nil() };

    pub fn of(id: Uuid) -> Key {
        Key { token: ring::token(&id), id }
    }

    pub fn slot(&self) -> usize {
        ring::slot_of(self.token)
    }
}

/// The ring worked out for one number of copies. Many slots share a list of replicas, and
/// whole-collection work reasons about those lists instead of about slots.
#[derive(Debug)]
pub struct Placement {
    lists: Vec<Vec<NodeId>>,
    list_of_slot: Vec<usize>,
}

impl Placement {
    pub fn new(ring: &Ring, members: &[NodeId], copies: usize) -> Self {
        let mut numbers = BTreeMap::new();
        let mut lists = Vec::new();
        let number_of = |indexes: Vec<u16>| {
            *numbers.entry(indexes).or_insert_with_key(|indexes| {
                lists.push(indexes.iter().map(|&index| members[usize::from(index)]).collect());
                lists.len() - 1
            })
        };
        let list_of_slot = ring.replicas(copies).into_iter().map(number_of).collect();
        Placement { lists, list_of_slot }
    }

    /// The owner first.
    pub fn replicas(&self, key: &Key) -> &[NodeId] {
        &self.lists[self.list_of_slot[key.slot()]]
    }

    /// The distinct lists of replicas.
    pub fn lists(&self) -> &[Vec<NodeId>] {
        &self.lists
    }

    /// For each slot, its index into [`Self::lists`].
    pub fn list_of_slot(&self) -> &[usize] {
        &self.list_of_slot
    }

    /// The fraction of all keys of which `node` holds a copy.
    pub fn share(&self, node: NodeId) -> f64 {
        let held = self.list_of_slot.iter().filter(|&&list| self.lists[list].contains(&node));
        held.count() as f64 / ring::SLOTS as f64
    }
}

/// One bit for each slot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotSet(Vec<u8>);

impl SlotSet {
    pub fn of(mut included: impl FnMut(usize) -> bool) -> Self {
        let byte = |at: usize| (0..8).map(|bit| u8::from(included(at * 8 + bit)) << bit).sum();
        SlotSet((0..ring::SLOTS / 8).map(byte).collect())
    }

    pub fn contains(&self, slot: usize) -> bool {
        self.0.get(slot / 8).is_some_and(|byte| byte >> (slot % 8) & 1 == 1)
    }
}
