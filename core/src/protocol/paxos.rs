//! Single-decree Paxos: a majority of acceptors chooses one value, with no leader.
//!
//! Both roles are plain state machines, and `control::agree` runs the proposer. The caller moves
//! the messages, and must make an acceptor durable before its vote leaves the node, or a crash
//! could let two values be chosen.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use crate::cluster::acceptor::{Acceptor, Ballot};
use crate::document::version::NodeId;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Proposal<V> {
    Prepare(Ballot),
    Accept(Ballot, V),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Vote<V> {
    Promised { ballot: Ballot, accepted: Option<(Ballot, V)> },
    Accepted(Ballot),
    Outbid(Ballot),
}

impl<V: Clone> Acceptor<V> {
    pub fn vote(&mut self, proposal: Proposal<V>) -> Vote<V> {
        let (Proposal::Prepare(ballot) | Proposal::Accept(ballot, _)) = proposal;
        if let Some(higher) = self.promised.filter(|&promised| promised > ballot) {
            return Vote::Outbid(higher);
        }
        self.promised = Some(ballot);
        match proposal {
            Proposal::Prepare(_) => Vote::Promised { ballot, accepted: self.accepted.clone() },
            Proposal::Accept(_, value) => {
                self.accepted = Some((ballot, value));
                Vote::Accepted(ballot)
            }
        }
    }

    pub fn accepted(&self) -> Option<&(Ballot, V)> {
        self.accepted.as_ref()
    }
}

/// Where one attempt stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttemptStatus<V> {
    Waiting,
    /// A majority promised, and none of them has accepted anything, so any value may be proposed.
    Free,
    /// A majority promised, and this earlier value may have been chosen, so it must be proposed.
    Bound(V),
    Chosen(V),
    /// Only a round above this ballot's can succeed.
    Outbid(Ballot),
}

/// One attempt, under one ballot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Proposer<V> {
    ballot: Ballot,
    majority: usize,
    promised: BTreeSet<NodeId>,
    inherited: Option<(Ballot, V)>,
    proposed: Option<V>,
    accepted: BTreeSet<NodeId>,
    outbid_by: Option<Ballot>,
}

impl<V: Clone> Proposer<V> {
    pub fn new(ballot: Ballot, acceptors: usize) -> Self {
        Proposer {
            ballot,
            majority: acceptors / 2 + 1,
            promised: BTreeSet::new(),
            inherited: None,
            proposed: None,
            accepted: BTreeSet::new(),
            outbid_by: None,
        }
    }

    pub fn prepare(&self) -> Proposal<V> {
        Proposal::Prepare(self.ballot)
    }

    /// Takes votes in any order, also repeated ones and those meant for other attempts.
    pub fn hear(&mut self, from: NodeId, vote: Vote<V>) {
        match vote {
            Vote::Promised { ballot, accepted } if ballot == self.ballot => {
                self.promised.insert(from);
                let ballot_of = |accepted: &Option<(Ballot, V)>| accepted.as_ref().map(|a| a.0);
                if ballot_of(&accepted) > ballot_of(&self.inherited) {
                    self.inherited = accepted;
                }
            }
            Vote::Accepted(ballot) if ballot == self.ballot => {
                self.accepted.insert(from);
            }
            Vote::Outbid(higher) if higher > self.ballot => {
                self.outbid_by = self.outbid_by.max(Some(higher));
            }
            _ => {}
        }
    }

    pub fn progress(&self) -> AttemptStatus<V> {
        match (&self.proposed, &self.inherited) {
            (Some(value), _) if self.accepted.len() >= self.majority => {
                AttemptStatus::Chosen(value.clone())
            }
            (None, None) if self.promised.len() >= self.majority => AttemptStatus::Free,
            (None, Some((_, value))) if self.promised.len() >= self.majority => {
                AttemptStatus::Bound(value.clone())
            }
            _ => self.outbid_by.map_or(AttemptStatus::Waiting, AttemptStatus::Outbid),
        }
    }

    /// Starts the second phase. `value` is what [`AttemptStatus::Bound`] gave, or any after `Free`.
    pub fn propose(&mut self, value: V) -> Proposal<V> {
        assert!(self.promised.len() >= self.majority && self.proposed.is_none());
        self.proposed = Some(value.clone());
        Proposal::Accept(self.ballot, value)
    }
}
