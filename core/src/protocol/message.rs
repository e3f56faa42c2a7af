//! The requests that a node can be sent, and its replies. Coordinators and the layers above them
//! send these, and `replica` or the link answers.
//!
//! Enums go on the wire by variant number, so no variant is ever reordered or changed, and a new
//! one goes last. For a new request, the compiler then asks for its row in [`super::properties`],
//! which names the feature level that brings it, and for its answer in `replica`. Its payload goes
//! in the file of its service, beside this one.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::copies::{Page, Read, Write};
use super::gossip::{PeerStatus, Rumours};
use super::incarnation::{CatchUp, IncarnationCounter};
use super::jobs::{Assignment, IndexProgress, MigrationProgress};
use super::leasing::{Answer, LeaseReply, LeaseRequest, Standing};
use super::locking::{LockReply, LockRequest, SessionStatus};
use super::maintenance::{Part, Place, Search, WatermarkStatus};
use super::outbox::{Backlog, Receipt};
use super::paxos::{Proposal, Vote};
use super::report::NodeReport;
use super::staging::{Learn, LedgerReply, LedgerRequest, Stage, StrongRead};
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::{Address, CollectionId, State};
use crate::cluster::transaction::TxnId;
use crate::document::key::Key;
use crate::document::merge::Versions;
use crate::document::version::NodeId;
use crate::query::excerpt::Excerpt;
use crate::query::{Content, Digest, Query, Summary};

/// A request, with what its sender believed when sending it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub cluster: Uuid,
    pub to: NodeId,
    pub epoch: u64,
    pub placement_epoch: u64,
    /// The sender's round of the GC watermark.
    pub round: u64,
    pub request: Request,
}

impl Envelope {
    pub fn new(state: &State, to: NodeId, request: Request) -> Self {
        let State { id, epoch, placement_epoch, watermark, .. } = *state;
        Envelope { cluster: id, to, epoch, placement_epoch, round: watermark.round, request }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    Read(Read),
    /// Merge these and commit durably.
    Merge(Vec<Write>),
    Ping,
    Gossip(Rumours),
    /// Who are you? Open to nodes of other clusters.
    Hello,
    /// Say hello to this address, and tell me what it answered.
    Probe(Address),
    /// Install this state, or tell me your later one.
    Install(Box<State>),
    /// Vote on the state that follows the envelope's epoch.
    Agree(Box<Proposal<State>>),
    /// Drop some of the copies that are not yours, from this slot on.
    DropUnowned(CollectionId, usize),
    Backlog,
    /// Only from the node itself: go on as this cluster of one, under its new identity. A node that
    /// was removed first sets its copies aside.
    RestartAlone(Box<State>),
    /// Only from the node itself, to its link: what gossip knows.
    Peers,
    /// Only from the node itself, to its link: the acknowledgements since this was last asked.
    Receipts,
    /// How far have you got with each declared index?
    Indexes,
    Query(Query),
    /// What does your clock say, and are your commits of the last round over?
    WatermarkStatus,
    /// What holds your maintenance back?
    Report,
    /// A digest of your copies in each of these parts of the ring.
    Digests(CollectionId, Vec<Part>),
    Find(CollectionId, Search),
    /// Forget each of these copies, if it still has exactly these versions.
    Purge(CollectionId, Vec<(Key, Versions)>),
    /// Only from the node itself: keep this for the migration that is about to be declared.
    Assign(Box<Assignment>),
    /// How far have you got with the migrations that you run?
    Migrations,
    /// Sent by the named node, with the incarnation counter that it remembers for you: give me your
    /// current counter, and the one that you remember for me.
    Vouch(NodeId, Option<IncarnationCounter>),
    /// Only from the node itself: fence yourself.
    Fence,
    /// Merge this, commit durably, and show me the copy that you then have.
    Exchange(Box<Write>, Content),
    /// Answer `Done` if your library and your schema can run this level.
    CanRun(FeatureLevel),
    /// From a node that is catching up: answer this even if you are catching up too.
    CatchUp(CatchUp),
    StrongRead(Box<StrongRead>),
    Stage(Box<Stage>),
    Learn(Box<Learn>),
    Ledger(Box<LedgerRequest>),
    Locking(Box<LockRequest>),
    /// Is each of these transactions of yours still open?
    AreOpen(Vec<TxnId>),
    /// Which transactions are open on your node, and who waits for an ordinary lock?
    Sessions,
    /// Put [`Request::AreOpen`] to this member, which the sender cannot reach.
    AreOpenOn(NodeId, Vec<TxnId>),
    Leasing(LeaseRequest),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Page(Page),
    /// The writes were merged, but a patch among them has no base here to apply to.
    LacksBase,
    Gossip(Rumours),
    Hello {
        node: NodeId,
        state: Box<State>,
    },
    Vote(Box<Vote<State>>),
    /// The slot to go on from, if any.
    Tidied(Option<usize>),
    Backlog(Option<Backlog>),
    Peers(Vec<PeerStatus>),
    Receipts(Vec<Receipt>),
    /// The probed address did not answer, for this reason.
    NoHello(String),
    Indexes(Vec<IndexProgress>),
    TopN(Vec<(Key, String)>),
    /// None if this replica cannot compute the summary.
    Summary(Option<Summary>),
    WatermarkStatus(WatermarkStatus),
    Report(Box<NodeReport>),
    Digests(Vec<Digest>),
    /// None if the index for this search is not ready here.
    Found(Option<Vec<Place>>),
    /// The progress of each migration, by the ticket of its assignment.
    Migrations(Vec<(u64, MigrationProgress)>),
    Vouch {
        own: Option<IncarnationCounter>,
        askers: Option<IncarnationCounter>,
    },
    Ledger(LedgerReply),
    Locking(LockReply),
    AreOpen(Vec<bool>),
    Sessions(Vec<SessionStatus>),
    Leasing(LeaseReply),
    /// See [`Reply::split`].
    UnderLeases(Answer, Standing),
    /// None if this replica may not answer alone, cannot evaluate the query, or finds it too large.
    Excerpt(Option<Box<Excerpt>>),
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    #[error("it has not installed the cluster's latest state")]
    Behind,
    #[error("it has a later cluster state")]
    Ahead(Box<State>),
    #[error("its address leads to a fenced node, another node or another cluster")]
    Stranger,
    /// Nothing was done, and trying again soon may work.
    #[error("it is overloaded, or waiting for a lock")]
    Busy,
    /// Nothing was done: the request never left this node, or it was rolled back.
    #[error("{0}")]
    NotDone(String),
    /// The request may or may not have been carried out.
    #[error("{0}")]
    Failed(String),
    #[error("it was restored from a backup or cloned, and has fenced itself")]
    Restored,
    /// Nothing was done, and trying again soon may work.
    #[error("it has just started, and has yet to compare its disk with what other nodes remember")]
    Starting,
    /// Nothing was done, and that may last long. Release 0.1.0 gets [`Failure::NotDone`] instead.
    #[error("it was started from a copy of its data directory, and is catching up")]
    CatchingUp,
}

impl Failure {
    pub fn timed_out() -> Failure {
        Failure::Failed("it did not answer in time".into())
    }

    pub fn not_served() -> Failure {
        Failure::Failed("it does not serve such a request".into())
    }

    pub fn unexpected_reply() -> Failure {
        Failure::Failed("its reply does not fit the request".into())
    }
}

pub type Outcome = Result<Reply, Failure>;
