//! What each request needs and does, stated once: [`Request::properties`].
//!
//! Routing, batching and admission read these, and never look at the kind of request. The table has
//! no wildcard arm, so a new request does not compile until it has a row here and an answer in
//! `replica`.

use std::slice;

use super::copies::{Read, Write};
use super::gossip::Rumours;
use super::incarnation::CatchUp;
use super::leasing::LeaseRequest;
use super::locking::LockRequest;
use super::message::{Failure, Outcome, Reply, Request};
use super::paxos::{Proposal, Vote};
use super::staging::{LedgerRequest, ReadOrQuery, Stage};
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::{Address, CollectionId};
use crate::cluster::transaction::TxnId;
use crate::document::merge::Versions;
use crate::document::version::NodeId;
use crate::query::Query;

#[derive(Clone, Copy, Debug)]
pub struct Properties<'r> {
    /// The lowest feature level whose release can read the request. The link never sends it to a
    /// peer that runs an earlier release.
    pub level: FeatureLevel,
    pub traffic: Traffic,
    pub served_by: ServedBy<'r>,
    pub admission: Admission,
    pub access: Access<'r>,
    pub disk: Disk,
}

/// How long a request takes to serve, which decides its connection and whether it shares a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// Answered by a link, without a table being opened.
    Gossip,
    /// Short, and alone in its batch.
    Control,
    /// A read of a few documents. It shares a batch with others.
    PointRead,
    /// Shares a batch with others, unless its size makes it bulk work.
    Write,
    /// Slow, and alone in its batch.
    Bulk,
}

/// Which process answers a request. All but [`ServedBy::Session`] and [`ServedBy::Link`] need it
/// to come alone in its batch.
#[derive(Clone, Copy, Debug)]
pub enum ServedBy<'r> {
    /// The session that receives it from a peer, or the maintenance worker if it is this node's
    /// own.
    Session,
    /// The session that receives it, by greeting this address.
    Dialling(&'r Address),
    /// The session that receives it, by asking this member about these transactions.
    Relaying(NodeId, &'r [TxnId]),
    /// The maintenance worker, which takes requests one at a time. A peer's session passes it on.
    Worker,
    /// The maintenance worker, and only for the node itself: a peer is refused.
    OwnWorker,
    /// The link. A peer's session passes it on.
    Link(LinkRequest<'r>),
    /// The link, and only for the node itself: a peer is refused.
    OwnLink(LinkRequest<'r>),
}

/// The requests that a link answers from its memory.
#[derive(Clone, Copy, Debug)]
pub enum LinkRequest<'r> {
    Gossip(&'r Rumours),
    Peers,
    Receipts,
    Locking(&'r LockRequest),
}

/// How much of the cluster's state the sender and the receiver must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Nothing: the request may come from another cluster.
    Anyone,
    /// The receiver must be the node that was meant, in the cluster that was meant.
    Addressee,
    /// As `Addressee`, but the sender need not be able to run the feature level. So a backup that
    /// was started under an earlier release still learns that it must fence itself.
    AnyRelease,
    /// As `Addressee`, and both must have the same placement. The receiver must also know each
    /// collection that is accessed.
    SamePlacement,
    /// As `SamePlacement`, but the sender's placement may be an earlier one. A replica set outlasts
    /// its slots, and a move waits for the transactions that were staged before it.
    NoLaterPlacement,
    /// As `Addressee`, and both must have the same epoch, and so the same state.
    SameEpoch,
}

/// What a request does to the receiver's tables. Every change that the sender relies on is flushed
/// before the reply.
#[derive(Clone, Copy, Debug)]
pub enum Access<'r> {
    /// It changes nothing, and reads no copies of documents.
    ReadsOther,
    /// It takes no lock on the placement, so its answer is withdrawn if that changed meanwhile.
    ReadsCopies(CollectionId, Reading<'r>),
    /// It merges writes, and holds the placement and pins the GC watermark until it commits.
    MergesCopies(&'r [Write]),
    /// It drops copies that belong elsewhere, and takes the same locks as a merge.
    DropsCopies(CollectionId),
    /// It removes copies only if they have the versions that it names, which is safe under any
    /// placement.
    PurgesCopies(CollectionId),
    /// It changes no table, and reads only terms or records.
    ReadsLedger,
    /// It stages writes, or merges staged ones, and takes the same locks as a merge.
    Stages(Option<&'r Stage>),
    /// It changes something other than copies of documents.
    ChangesOther,
}

/// What is made of the copies that are read.
#[derive(Clone, Copy, Debug)]
pub enum Reading<'r> {
    Page,
    Query(&'r Query),
    /// Digests or search results, which only maintenance asks for.
    Maintenance,
}

/// Whether the answer is wrong if it comes from a disk that was restored from a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disk {
    /// The answer could be wrong, so a node that has just started refuses the request until it has
    /// checked its disk.
    Checked,
    Any,
}

impl Request {
    #[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
    pub fn properties<'r>(&'r self) -> Properties<'r> {
        use Access::*;
        use Admission::*;
        use Disk::*;
        use ServedBy::*;
        use Traffic::{Bulk, Control, Gossip, PointRead};

        const V1: FeatureLevel = FeatureLevel::V1;
        const V2: FeatureLevel = FeatureLevel::V2;
        let row = |level, traffic, served_by, admission, access, disk| Properties {
            level,
            traffic,
            served_by,
            admission,
            access,
            disk,
        };
        let on_copies =
            |level, traffic, access| row(level, traffic, Session, SamePlacement, access, Checked);
        let merging = |writes: &'r [Write]| {
            let level = level_of_versions(writes.iter().map(|write| &write.document.versions));
            on_copies(level, Traffic::Write, MergesCopies(writes))
        };
        let in_link = |served_by| row(V1, Gossip, served_by, SameEpoch, ReadsOther, Any);
        let point_if = |is_narrow| if is_narrow { PointRead } else { Bulk };

        let of_read = |level, Read { collection, select, depth, .. }: &Read| {
            let traffic = point_if(select.is_narrow() && depth.is_shallow());
            on_copies(level, traffic, ReadsCopies(*collection, Reading::Page))
        };
        let of_query = |level, query| {
            let &Query { collection, span, .. } = query;
            let traffic = point_if(span.first.token == span.last.token);
            on_copies(level, traffic, ReadsCopies(collection, Reading::Query(query)))
        };
        let in_ledger =
            |traffic, access| row(V2, traffic, Session, NoLaterPlacement, access, Checked);
        let of_ledger = |request: &LedgerRequest| match request {
            LedgerRequest::Terms(_) => on_copies(V2, PointRead, ReadsLedger),
            LedgerRequest::Inquire(..) | LedgerRequest::Unfinished => {
                in_ledger(PointRead, ReadsLedger)
            }
            LedgerRequest::Fetch(..) => in_ledger(Bulk, ReadsLedger),
            LedgerRequest::Claim(..)
            | LedgerRequest::Open(..)
            | LedgerRequest::Fence(..)
            | LedgerRequest::Verdict(..) => in_ledger(Control, ChangesOther),
            LedgerRequest::Ended(_) | LedgerRequest::Purge => {
                row(V2, Bulk, OwnWorker, Addressee, ChangesOther, Checked)
            }
        };

        match self {
            // Documents.
            Request::Read(read) => of_read(read.select.level(), read),
            Request::Query(query) => of_query(query.question.level(), query),
            Request::StrongRead(strong) => match &strong.of {
                ReadOrQuery::Read(read) => of_read(V2, read),
                ReadOrQuery::Query(query) => of_query(V2, query),
            },
            Request::Merge(writes) => merging(writes),
            Request::Exchange(write, _) => merging(slice::from_ref(write)),
            Request::Ping => on_copies(V1, PointRead, ReadsOther),

            // Transactions.
            Request::Stage(stage) => in_ledger(Traffic::Write, Stages(Some(stage))),
            Request::Learn(_) => in_ledger(Traffic::Write, Stages(None)),
            Request::Ledger(request) => of_ledger(request),
            Request::Locking(request) => {
                let (traffic, by): (_, fn(_) -> _) = match **request {
                    LockRequest::Await(_) => (PointRead, OwnLink),
                    LockRequest::Holds => (Bulk, Link),
                    LockRequest::Acquire(_)
                    | LockRequest::Release(..)
                    | LockRequest::Granted(_)
                    | LockRequest::Nominate(..)
                    | LockRequest::Manage(..)
                    | LockRequest::Owners(_)
                    | LockRequest::Waits => (PointRead, Link),
                };
                row(V2, traffic, by(LinkRequest::Locking(request)), Addressee, ReadsOther, Any)
            }
            // It may wait for a dead node, so it keeps off the connection that recoveries vote on.
            Request::AreOpenOn(node, txns) => {
                row(V2, Bulk, Relaying(*node, txns), Addressee, ReadsOther, Any)
            }
            Request::AreOpen(_) | Request::Sessions => {
                row(V2, PointRead, Session, Addressee, ReadsLedger, Any)
            }

            // Leases. A holder that lacks the latest state may not know of a truncation.
            Request::Leasing(LeaseRequest::Grant(_)) => {
                row(V2, PointRead, Session, SameEpoch, ReadsLedger, Checked)
            }
            Request::Leasing(LeaseRequest::Revoke(_) | LeaseRequest::Writers) => {
                row(V2, PointRead, Session, Addressee, ReadsLedger, Any)
            }

            // Maintenance.
            Request::Digests(collection, _) | Request::Find(collection, _) => {
                on_copies(V1, Bulk, ReadsCopies(*collection, Reading::Maintenance))
            }
            Request::Purge(collection, _) => on_copies(V1, Bulk, PurgesCopies(*collection)),
            Request::DropUnowned(collection, _) => on_copies(V1, Bulk, DropsCopies(*collection)),
            Request::WatermarkStatus => row(V1, Control, Worker, SameEpoch, ReadsOther, Checked),
            Request::Backlog => row(V1, Control, Session, SameEpoch, ReadsOther, Checked),

            // Membership and agreement.
            Request::Hello => row(V1, Control, Session, Anyone, ReadsOther, Any),
            Request::Probe(address) => {
                row(V1, Control, Dialling(address), Addressee, ReadsOther, Any)
            }
            Request::Install(state) => row(state.level, Control, Worker, Anyone, ChangesOther, Any),
            Request::Agree(proposal) => {
                let level =
                    if let Proposal::Accept(_, next) = &**proposal { next.level } else { V1 };
                row(level, Control, Worker, SameEpoch, ChangesOther, Checked)
            }
            Request::CanRun(level) => row(*level, Control, Session, Addressee, ReadsOther, Any),
            Request::RestartAlone(state) => {
                row(state.level, Control, OwnWorker, SameEpoch, ChangesOther, Any)
            }

            // Fencing.
            Request::Vouch(..) => row(V1, Control, Worker, AnyRelease, ChangesOther, Any),
            Request::Fence => row(V1, Control, OwnWorker, Addressee, ChangesOther, Any),

            // Catching up.
            Request::CatchUp(CatchUp::Read(read)) => {
                on_copies(V2, Bulk, ReadsCopies(read.collection, Reading::Page))
            }
            Request::CatchUp(CatchUp::Digests(collection, _)) => {
                on_copies(V2, Bulk, ReadsCopies(*collection, Reading::Maintenance))
            }
            Request::CatchUp(CatchUp::Merge(writes)) => on_copies(V2, Bulk, MergesCopies(writes)),
            Request::CatchUp(CatchUp::Ledger(it)) => Properties { traffic: Bulk, ..of_ledger(it) },
            Request::CatchUp(CatchUp::Stage(stage)) => in_ledger(Bulk, Stages(Some(stage))),
            Request::CatchUp(CatchUp::Learn(_)) => in_ledger(Bulk, Stages(None)),
            Request::CatchUp(CatchUp::Prepare(_)) => {
                row(V2, Control, Worker, SameEpoch, ChangesOther, Checked)
            }

            // Jobs and health.
            Request::Indexes => row(V1, Control, Session, SameEpoch, ReadsOther, Any),
            Request::Assign(_) => row(V1, Control, OwnWorker, Addressee, ChangesOther, Any),
            Request::Migrations => row(V1, Control, Session, Addressee, ReadsOther, Any),
            Request::Report => row(V1, Control, Worker, Addressee, ReadsOther, Any),

            // The link.
            Request::Gossip(rumours) => in_link(Link(LinkRequest::Gossip(rumours))),
            Request::Peers => in_link(OwnLink(LinkRequest::Peers)),
            Request::Receipts => in_link(OwnLink(LinkRequest::Receipts)),
        }
    }

    /// The collection whose copies this reads, if that is all it does.
    pub fn reads(&self) -> Option<CollectionId> {
        let Access::ReadsCopies(collection, _) = self.properties().access else { return None };
        Some(collection)
    }

    /// The writes that this request asks to have merged.
    pub fn writes(&self) -> &[Write] {
        if let Access::MergesCopies(writes) = self.properties().access { writes } else { &[] }
    }

    /// Whether the answer may count towards a strong read or write, and so names the lease holders.
    pub fn names_holders(&self) -> bool {
        match self {
            Request::Merge(_) | Request::Stage(_) | Request::StrongRead(_) => true,
            Request::Ledger(request) => matches!(**request, LedgerRequest::Verdict(.., Some(_))),
            _ => false,
        }
    }

    pub fn relies_on_disk(&self) -> bool {
        self.properties().disk == Disk::Checked
    }

    /// The request as the link sees it, if the link is what answers it.
    pub fn for_link(&self) -> Option<LinkRequest<'_>> {
        match self.properties().served_by {
            ServedBy::Link(request) | ServedBy::OwnLink(request) => Some(request),
            ServedBy::Session
            | ServedBy::Dialling(_)
            | ServedBy::Relaying(..)
            | ServedBy::Worker
            | ServedBy::OwnWorker => None,
        }
    }
}

/// The lowest feature level whose release can read this outcome. A node that can make a request can
/// read its kind of reply, so only a state or versions inside the outcome matter.
pub fn level_of_outcome(outcome: &Outcome) -> FeatureLevel {
    match outcome {
        Ok(Reply::Hello { state, .. }) | Err(Failure::Ahead(state)) => state.level,
        Ok(Reply::Page(page)) => level_of_versions(page.copies.iter().map(|copy| &copy.versions)),
        Ok(Reply::UnderLeases(..)) => FeatureLevel::V2,
        Ok(Reply::Vote(vote)) => match &**vote {
            Vote::Promised { accepted: Some((_, state)), .. } => state.level,
            _ => FeatureLevel::V1,
        },
        _ => FeatureLevel::V1,
    }
}

/// An earlier release would decode nested paths, but take them for the names of top-level fields.
fn level_of_versions<'v>(mut each: impl Iterator<Item = &'v Versions>) -> FeatureLevel {
    if each.any(Versions::is_nested) { FeatureLevel::V2 } else { FeatureLevel::V1 }
}
