//! What a replica durably knows of a transaction that stages its writes.
//!
//! This is Paxos Commit (Gray and Lamport). Each replica set that the transaction touches chooses
//! yes or no, with its replicas as the acceptors, and the transaction commits if all choose yes.
//! `replica::staging` and `replica::voting` change a [`Record`], and `coordinator::recovery` reads
//! the votes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::lock::Lock;
use super::replica_set::{Opening, ReplicaSet, Term};
use crate::document::version::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TxnId {
    /// The node and the process of the session that runs it.
    pub node: NodeId,
    pub process: u32,
    pub nonce: u64,
}

impl fmt::Display for TxnId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.nonce)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Decision {
    Commit,
    Abort,
}

/// One try at recovering a transaction in one set. Its term is one that has been opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RecoveryBallot {
    pub term: Term,
    pub number: u64,
    pub nonce: u64,
}

/// What a transaction needs of one set. It comes with the last of the writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Seal {
    /// The term in which the locks were granted.
    pub term: Term,
    /// How many parts a replica must have before it votes yes.
    pub parts: u32,
    /// A later manager holds these until the transaction is decided.
    pub locks: Vec<Lock>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Vote {
    /// None for the yes that answers the coordinator, which every recovery's vote overrides.
    pub ballot: Option<RecoveryBallot>,
    pub is_yes: bool,
}

/// A replica's state as an acceptor, for one transaction and one set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Share {
    /// How many parts it has.
    pub parts: u32,
    pub seal: Option<Seal>,
    /// The highest recovery that it has heard. With one, it refuses the coordinator.
    pub fence: Option<RecoveryBallot>,
    pub vote: Option<Vote>,
}

impl Share {
    pub fn is_whole(&self) -> bool {
        self.seal.as_ref().is_some_and(|seal| seal.parts <= self.parts)
    }

    pub fn has_voted_yes(&self) -> bool {
        self.vote.is_some_and(|vote| vote.is_yes)
    }

    /// Whether the vote is a yes that `opening` does not override.
    pub fn survives(&self, txn: TxnId, opening: &Opening) -> bool {
        let (Some(Vote { ballot, is_yes: true }), Some(seal)) = (self.vote, &self.seal) else {
            return false;
        };
        let latest = ballot.map_or(seal.term, |ballot| ballot.term.max(seal.term));
        latest >= opening.term || opening.survivors.contains(&txn)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Record {
    /// The round of the GC watermark in which the commit began. None while the transaction is only
    /// fenced and may still be open, since its commit could then begin in any round.
    pub round: Option<u64>,
    /// Every set that must choose yes. Empty until a seal has come, and again after the decision.
    pub manifest: Vec<ReplicaSet>,
    /// Empty after the decision.
    pub shares: BTreeMap<ReplicaSet, Share>,
    /// How many parts are stored. After a commit, those are yet to be merged.
    pub parts: u32,
    pub decision: Option<Decision>,
    /// After a commit: the sets in which this replica voted yes, and of which it does not know that a
    /// quorum has the decision. It names the transaction to each new manager of those, whose opening
    /// would otherwise vote against it.
    pub unconfirmed: BTreeSet<ReplicaSet>,
    /// Whether a recovery brought a part. That comes merged with its source's copy, and so with other
    /// writes, which may not be settled.
    pub has_copied_parts: bool,
}

impl Record {
    /// Whether strong reads of the staged keys must wait. An acknowledged commit has a yes on a
    /// quorum, so a transaction that is still being staged holds up nobody.
    pub fn marks_keys(&self) -> bool {
        self.parts > 0
            && (self.decision.is_some() || self.shares.values().any(Share::has_voted_yes))
    }

    /// Whether it may yet change a copy, or needs a decision. The next round waits for it.
    pub fn is_pending(&self) -> bool {
        self.parts > 0 || !self.manifest.is_empty()
    }

    /// Whether it only waits to be purged.
    pub fn is_finished(&self) -> bool {
        self.round.is_some() && !self.is_pending() && self.unconfirmed.is_empty()
    }
}
