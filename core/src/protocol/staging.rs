//! The requests that stage a transaction's writes, vote on it and decide it, and their replies.
//!
//! `coordinator::commit`, `coordinator::terms` and `coordinator::recovery` send them, and
//! `replica::staging` and `replica::voting` answer.

use serde::{Deserialize, Serialize};

use super::copies::{Read, Write};
use super::message::Request;
use crate::cluster::replica_set::{Opening, ReplicaSet, Term};
use crate::cluster::state::CollectionId;
use crate::cluster::transaction::{Decision, Record, RecoveryBallot, Seal, Share, TxnId};
use crate::document::key::Span;
use crate::document::version::{MAX_COUNT, Micros, NodeId};
use crate::query::{Query, Question};

/// Writes to one collection in one set, in key order. There is at least one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// Tells it from the transaction's other parts, in all sets.
    pub number: u32,
    pub set: ReplicaSet,
    pub writes: Vec<Write>,
}

/// Store these parts where no read returns them. With seals, also vote yes in each of their sets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub txn: TxnId,
    pub round: u64,
    pub parts: Vec<Part>,
    pub seals: Vec<(ReplicaSet, Seal)>,
    pub manifest: Vec<ReplicaSet>,
    /// When a document expires whose expiry the transaction extends. From then on a reader may have
    /// seen it gone, so no replica votes yes.
    pub deadline: Option<Micros>,
    /// Whether a recovery has copied the parts from another replica.
    pub is_copied: bool,
}

impl Stage {
    /// Nobody would tell `receiver` the decision in a set that it is not in.
    pub fn is_well_formed(&self, receiver: NodeId) -> bool {
        let is_in_order =
            |one: &Write, next: &Write| one.collection == next.collection && one.key < next.key;
        self.round <= MAX_COUNT
            && self
                .seals
                .iter()
                .all(|(set, _)| set.contains(receiver) && self.manifest.contains(set))
            && self.parts.iter().all(|part| part.set.contains(receiver))
            && (self.parts.iter())
                .all(|it| !it.writes.is_empty() && it.writes.is_sorted_by(is_in_order))
    }
}

/// Record these decisions, and merge some of the committed parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Learn {
    pub decided: Vec<Decided>,
    /// The nodes that have these decisions on disk.
    pub known_by: Vec<NodeId>,
    pub first_part: u32,
    /// Usually there is no need, since the staged parts and the votes are on disk.
    pub must_flush: bool,
}

impl Learn {
    pub fn of(decided: Decided) -> Learn {
        Learn { decided: vec![decided], known_by: Vec::new(), first_part: 0, must_flush: false }
    }

    pub fn is_well_formed(&self) -> bool {
        self.decided.iter().all(|decided| decided.round <= Some(MAX_COUNT))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decided {
    pub txn: TxnId,
    pub decision: Decision,
    /// As [`Record::round`].
    pub round: Option<u64>,
}

/// A replica that knows a transaction's decision answers every request about it with that.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LedgerRequest {
    /// Which is the highest term that you have promised, in each of these sets?
    Terms(Vec<ReplicaSet>),
    /// Refuse earlier terms from now on, and report what may have committed in them.
    Claim(ReplicaSet, Term),
    Open(ReplicaSet, Opening),
    /// Before a recovery: what have you promised, and which opening do you have?
    Inquire(ReplicaSet, TxnId),
    /// Store the opening, refuse the coordinator and lower ballots from now on, and show your vote.
    Fence(ReplicaSet, TxnId, RecoveryBallot, Opening),
    /// Show the parts for this set from this number on, as far as they fill a batch.
    Fetch(ReplicaSet, TxnId, u32),
    /// Vote yes, for which you must have all parts, or with no proposal vote no.
    Verdict(ReplicaSet, TxnId, RecoveryBallot, Option<Proposal>),
    Unfinished,
    /// These transactions have ended on their nodes, so their fences can go in time.
    Ended(Vec<TxnId>),
    /// Purge the records that nothing can ask for any more.
    Purge,
}

impl LedgerRequest {
    /// As [`Stage::is_well_formed`].
    pub fn is_well_formed(&self, receiver: NodeId) -> bool {
        use LedgerRequest::*;
        match self {
            Verdict(set, _, _, Some(Proposal { round, manifest, .. })) => {
                set.contains(receiver) && manifest.contains(set) && *round <= MAX_COUNT
            }
            Claim(set, _) | Open(set, _) | Fence(set, ..) | Verdict(set, ..) => {
                set.contains(receiver)
            }
            Terms(_) | Inquire(..) | Fetch(..) | Unfinished | Ended(_) | Purge => true,
        }
    }
}

/// All that a yes needs besides the parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub round: u64,
    pub manifest: Vec<ReplicaSet>,
    pub seal: Seal,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LedgerReply {
    Decided(Decided),
    /// The request's term is over.
    Superseded(Term),
    /// A higher recovery has been heard.
    Outbid(RecoveryBallot),
    /// The coordinator gets no vote here, or the request's term is absurdly high.
    Refused,
    /// The replica lacks parts, so it has not voted.
    Incomplete,
    /// Committed parts are left to merge.
    Unmerged,
    Terms(Vec<Term>),
    Claimed {
        opening: Opening,
        yes: Vec<(TxnId, Share)>,
        committed: Vec<TxnId>,
    },
    Term {
        promised: Term,
        opening: Opening,
    },
    Fenced {
        share: Share,
        round: Option<u64>,
        manifest: Vec<ReplicaSet>,
    },
    /// The parts, and the number to go on from, if any.
    Parts(Vec<Part>, Option<u32>),
    Unfinished(Vec<(TxnId, Record)>),
    /// Whether more can be purged now, and whether enough would be left to be worth a round.
    Purged {
        has_more: bool,
        wants_round: bool,
    },
    /// The read must wait for these.
    Marked(Vec<Mark>),
}

/// A read at a strong level. The replica answers only once it has merged or dropped all that was
/// staged on those keys when the read first came.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StrongRead {
    pub of: ReadOrQuery,
    /// The transactions that the first try met. Later ones began after the read, and waiting for
    /// those too could take for ever.
    pub awaited: Option<Vec<TxnId>>,
    /// Whether the reader would ask no other replica if this one had a lease.
    pub wants_lease: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ReadOrQuery {
    Read(Read),
    Query(Query),
}

impl ReadOrQuery {
    pub fn into_request(self) -> Request {
        match self {
            ReadOrQuery::Read(read) => Request::Read(read),
            ReadOrQuery::Query(query) => Request::Query(query),
        }
    }

    pub fn at_strength(self, is_strong: bool) -> Request {
        match is_strong {
            true => Request::StrongRead(Box::new(StrongRead {
                of: self,
                awaited: None,
                wants_lease: false,
            })),
            false => self.into_request(),
        }
    }

    pub fn is_for_excerpt(&self) -> bool {
        matches!(self, ReadOrQuery::Query(Query { question: Question::Excerpt(_), .. }))
    }

    pub fn collection(&self) -> CollectionId {
        match self {
            ReadOrQuery::Read(read) => read.collection,
            ReadOrQuery::Query(query) => query.collection,
        }
    }

    pub fn spans(&self) -> Vec<Span> {
        match self {
            ReadOrQuery::Read(read) => read.select.spans().collect(),
            ReadOrQuery::Query(query) => vec![query.span],
        }
    }
}

/// A staged write that a read must wait for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Mark {
    pub txn: TxnId,
    pub part: u32,
    /// If so, the reader can have that part merged.
    pub is_committed: bool,
}
