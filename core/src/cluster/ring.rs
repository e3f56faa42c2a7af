//! Which nodes hold the documents of each slot.
//!
//! The token space is cut into a fixed number of equal slots, each with one owner. Boundaries
//! never move, so a slot is a stable unit for scans, digests and streaming, and the ring is a
//! small table that members agree on. A slot's copies go to its owner and to the next distinct
//! nodes clockwise, which lets one ring serve collections with any number of copies.
//!
//! Owners are chosen, not hashed: with a few dozen slots a node, chance would leave the fullest
//! node far above the mean. The `balance` module makes that choice. Other code reaches the ring
//! through `layout`, which maps its indexes to nodes.

mod balance;
mod draft;
mod spread;

use std::ops::Range;
use std::{iter, mem};

use bytes::Bytes;
use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize, Serializer};

use crate::document::token::SLOTS;

pub use self::spread::NodeSite;
pub(crate) use self::spread::Spread;

/// The owner of each slot, as an index into the layout's nodes. Every node owns at least one slot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "UncheckedRing")]
pub struct Ring {
    owners: Vec<u16>,
}

impl Ring {
    /// The ring of a new cluster: node 0 owns every slot.
    pub fn of_one() -> Ring {
        Ring { owners: vec![0; SLOTS] }
    }

    /// How many nodes share the ring.
    pub fn nodes(&self) -> usize {
        usize::from(self.owners.iter().copied().fold(0, u16::max)) + 1
    }

    /// This ring with one more node, whose index is `self.nodes()`. The new node takes the slots
    /// that balance the ring best, copies and zones included, and no other slot changes owner.
    /// `seats` has one entry for each node, with the new node last.
    ///
    /// # Panics
    ///
    /// If there are already [`SLOTS`] nodes, since none has a slot to spare.
    pub fn with_node_added(&self, seats: &[NodeSite]) -> Ring {
        assert!(self.nodes() < SLOTS, "a ring holds at most {SLOTS} nodes");
        balance::add_node(self, seats)
    }

    /// This ring with the node's slots given to the others. Later nodes move down by one index, and
    /// no other slot changes owner. `seats` still includes the node that goes.
    pub fn without_node(&self, node: u16, seats: &[NodeSite]) -> Ring {
        assert!(self.nodes() > 1, "a ring needs a node");
        balance::remove_node(self, node, seats)
    }

    /// All the nodes in the order in which they first come, clockwise from a slot.
    pub fn order_from(&self, slot: usize) -> Vec<u16> {
        self.distinct_owners(slot, self.nodes())
    }

    /// Each run of slots that has one owner, in order, with what `choose` makes of the first
    /// `count` distinct owners clockwise from there.
    pub fn runs(&self, count: usize, mut choose: impl FnMut(&[u16]) -> Vec<u16>) -> Vec<SlotRun> {
        // A walk from each run would be quadratic. So walk once, from slot 0, and derive each order
        // from the one after it.
        let (mut order, mut end) = (self.distinct_owners(0, count.min(self.nodes())), SLOTS);
        let mut runs = Vec::new();
        for owners in self.owners.chunk_by(u16::eq).rev() {
            put_first(&mut order, owners[0]);
            runs.push(SlotRun { slots: end - owners.len()..end, nodes: choose(&order) });
            end -= owners.len();
        }
        runs.reverse();
        runs
    }

    /// For every slot, the nodes that hold it: its owner, then the next distinct nodes clockwise,
    /// `copies` in all, or every node if there are fewer.
    pub fn replicas(&self, copies: usize) -> Vec<Vec<u16>> {
        SlotRun::by_slot(self.runs(copies, <[u16]>::to_vec))
    }

    /// The first `count` distinct owners, clockwise from a slot.
    fn distinct_owners(&self, slot: usize, count: usize) -> Vec<u16> {
        let mut seen = [false; SLOTS];
        let owners = self.owners[slot..].iter().chain(&self.owners[..slot]).copied();
        owners
            .filter(|&node| !mem::replace(&mut seen[usize::from(node)], true))
            .take(count)
            .collect()
    }
}

/// Neighbouring slots with the same replicas.
pub struct SlotRun {
    pub slots: Range<usize>,
    pub nodes: Vec<u16>,
}

impl SlotRun {
    pub fn by_slot(runs: Vec<SlotRun>) -> Vec<Vec<u16>> {
        runs.into_iter().flat_map(|run| iter::repeat_n(run.nodes, run.slots.len())).collect()
    }
}

/// Moves `owner` to the front of `order`. If it was not in `order`, the last node drops out.
fn put_first(order: &mut [u16], owner: u16) {
    let Some(last) = order.len().checked_sub(1) else { return };
    let place = order.iter().position(|&node| node == owner).unwrap_or(last);
    order.copy_within(..place, 1);
    order[0] = owner;
}

/// Written by hand for speed: every state that is sent has a ring or two, which are most of its
/// bytes.
impl Serialize for Ring {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Postcard writes a number below 128 as that one byte, so a byte string has the same
        // encoding and is written in one step.
        let is_bytes = !serializer.is_human_readable() && self.nodes() <= 128;
        let mut ring = serializer.serialize_struct("Ring", 1)?;
        if is_bytes {
            let bytes = Bytes::from_iter(self.owners.iter().map(|&owner| owner as u8));
            ring.serialize_field("owners", &bytes)?;
        } else {
            ring.serialize_field("owners", &self.owners)?;
        }
        ring.end()
    }
}

/// A ring as it arrives from a disk or a peer.
#[derive(Deserialize)]
#[serde(rename = "Ring")]
struct UncheckedRing {
    owners: Vec<u16>,
}

impl TryFrom<UncheckedRing> for Ring {
    type Error = String;

    fn try_from(UncheckedRing { owners }: UncheckedRing) -> Result<Ring, String> {
        if owners.len() != SLOTS {
            return Err(format!("ring has {} slots, expected {SLOTS}", owners.len()));
        }
        let ring = Ring { owners };
        let nodes = ring.nodes();
        let mut owns_a_slot = vec![false; nodes];
        for &owner in &ring.owners {
            owns_a_slot[usize::from(owner)] = true;
        }
        match owns_a_slot.iter().position(|&owns| !owns) {
            Some(node) => Err(format!("node {node} of a ring of {nodes} owns no slot")),
            None => Ok(ring),
        }
    }
}
