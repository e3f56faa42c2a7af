//! A set of replicas as the unit of locking and of commits, and the terms of its lock manager.
//!
//! All slots with the same replicas share one manager and one vote on each transaction, whatever
//! their collection. A set is named by its nodes, so it never changes: a slot that moves belongs to
//! two sets for a while, and is locked and staged in both.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::quorum::{Level, Need};
use super::state::State;
use super::transaction::TxnId;
use crate::document::version::NodeId;

/// The nodes, in ascending order. Removed nodes stay in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Arc<[NodeId]>")]
pub struct ReplicaSet(Arc<[NodeId]>);

impl TryFrom<Arc<[NodeId]>> for ReplicaSet {
    type Error = &'static str;

    /// A node that was named twice would count twice towards a quorum.
    fn try_from(nodes: Arc<[NodeId]>) -> Result<ReplicaSet, Self::Error> {
        let is_sound = !nodes.is_empty() && nodes.is_sorted_by(|one, next| one < next);
        is_sound.then_some(ReplicaSet(nodes)).ok_or("not a set of replicas")
    }
}

impl ReplicaSet {
    pub fn new(nodes: impl IntoIterator<Item = NodeId>) -> ReplicaSet {
        ReplicaSet(BTreeSet::from_iter(nodes).into_iter().collect())
    }

    pub fn nodes(&self) -> &[NodeId] {
        &self.0
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.0.contains(&node)
    }

    /// A majority. As for any level, removed nodes count towards its size, but no more nodes are
    /// needed than are left.
    pub fn quorum(&self, state: &State) -> Need {
        let nodes: Vec<_> =
            self.0.iter().copied().filter(|&it| state.member(it).is_some()).collect();
        let count = Level::Quorum.needed(self.0.len()).min(nodes.len());
        Need { level: Level::Quorum, nodes, count, credit: 0 }
    }
}

/// The time for which one node's link manages a set's locks. Terms order as Paxos ballots do, and
/// depend on no clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Term {
    pub number: u64,
    pub manager: NodeId,
    /// Random, and kept only in the manager's memory, so that no term outlasts a restart.
    pub nonce: u64,
}

impl Term {
    /// Every set begins in this term, which has no manager.
    pub const FIRST: Term = Term { number: 0, manager: NodeId(0), nonce: 0 };

    /// A term that nobody manages. Replacing that replaces this one, even if its manager is well.
    #[must_use]
    pub fn just_above(self) -> Term {
        Term { nonce: self.nonce.saturating_add(1), ..self }
    }
}

impl Default for Term {
    fn default() -> Term {
        Term::FIRST
    }
}

/// The start of a term. It counts as a vote against every transaction of an earlier term, except
/// the survivors, since the new manager does not know of the others' locks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Opening {
    pub term: Term,
    pub survivors: BTreeSet<TxnId>,
}
