//! Where a document lives: its id gives a token, the token a slot, and the slot its replicas.
//!
//! The token space is cut into a fixed number of equal slots, each with one owner. Boundaries
//! never move, so a slot is a stable unit for scans, digests and streaming, and the ring is a
//! small table that members agree on. A slot's copies go to its owner and to the next distinct
//! nodes clockwise, which lets one ring serve collections with any number of copies.
//!
//! Owners are chosen, not hashed: with a few dozen slots a node, chance would leave the fullest
//! node far above the mean. The `balance` module makes that choice.

mod balance;
mod draft;
mod spread;

use std::{iter, mem};

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher24;
use uuid::Uuid;

pub use self::spread::Seat;
pub(crate) use self::spread::Spread;

/// How many equal parts the token space is cut into.
pub const SLOTS: usize = 4096;

const _: () = assert!(SLOTS.is_power_of_two() && SLOTS <= u16::MAX as usize);

/// Stored rows are keyed by their token, so this can never change. It is not a secret.
const TOKEN_KEY: &[u8; 16] = b"pg_ring token v1";

/// A position on the ring. Signed, so that it is stored and ordered as a `bigint`.
pub type Token = i64;

/// The position of a document: SipHash-2-4 of its id's 16 bytes.
pub fn token(id: &Uuid) -> Token {
    SipHasher24::new_with_key(TOKEN_KEY).hash(id.as_bytes()).cast_signed()
}

/// The slot that holds a token. It rises with the token, so a slot is one range of an index.
pub fn slot_of(token: Token) -> usize {
    (token.abs_diff(Token::MIN) >> (Token::BITS - SLOTS.ilog2())) as usize
}

/// The owner of each slot, as an index into the member list. Every node owns at least one slot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
        let highest = self.owners.iter().max();
        highest.map_or(0, |&node| usize::from(node) + 1)
    }

    /// This ring with one more node, whose index is `self.nodes()`. It takes the slots that
    /// balance the ring best, copies and zones included, and no other slot changes owner. `seats` has
    /// each node's, the new one's last.
    ///
    /// # Panics
    ///
    /// If there are already [`SLOTS`] nodes, since none has a slot to spare.
    pub fn with_node_added(&self, seats: &[Seat]) -> Ring {
        assert!(self.nodes() < SLOTS, "a ring holds at most {SLOTS} nodes");
        balance::add_node(self, seats)
    }

    /// This ring with the node's slots given to the others. Those after it move down by one index, and
    /// no other slot changes owner. `seats` still has the node's own.
    pub fn without_node(&self, node: u16, seats: &[Seat]) -> Ring {
        assert!(self.nodes() > 1, "a ring needs a node");
        balance::remove_node(self, node, seats)
    }

    /// All the nodes in the order in which they first come, clockwise from a slot.
    pub fn order_from(&self, slot: usize) -> Vec<u16> {
        self.distinct_owners(slot, self.nodes())
    }

    /// Shows each slot with its [`Self::order_from`].
    pub fn for_each_order(&self, mut visit: impl FnMut(usize, &[u16])) {
        let mut order = self.order_from(0);
        for slot in (0..SLOTS).rev() {
            order = preceded_by(self.owners[slot], &order).collect();
            visit(slot, &order);
        }
    }

    /// For every slot, the nodes that hold it: its owner, then the next distinct nodes clockwise,
    /// `copies` in all, or every node if there are fewer.
    pub fn replicas(&self, copies: usize) -> Vec<Vec<u16>> {
        let copies = copies.min(self.nodes());
        // A walk from each slot would be quadratic where one node owns a long run. So walk once,
        // from slot 0, and derive each list from the one after it.
        let mut list = self.distinct_owners(0, copies);
        let mut replicas = vec![Vec::new(); SLOTS];
        for slot in (0..SLOTS).rev() {
            list = preceded_by(self.owners[slot], &list).collect();
            replicas[slot].clone_from(&list);
        }
        replicas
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

/// The replicas of a slot, from its owner and the replicas of the next slot clockwise.
fn preceded_by(owner: u16, next: &[u16]) -> impl Iterator<Item = u16> {
    let others = next.iter().copied().filter(move |&node| node != owner);
    iter::once(owner).chain(others).take(next.len())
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
