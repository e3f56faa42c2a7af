//! The world as protocol code sees it: clocks, randomness and other nodes.
//!
//! Coordinators and the layers above them must get all three from a [`Host`], or the simulator
//! could not replay a run from its seed. The extension's implementation is in `src/txn/host.rs`.

use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::stats::Stats;
use super::trust::Trust;
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::{Address, Cluster, CollectionId};
use crate::document::version::{Micros, NodeId, Stamp};
use crate::protocol::message::{Envelope, Failure, Outcome};
use crate::protocol::outbox::Receipt;

/// A point on a monotonic clock that all of a node's processes share.
pub type Instant = Duration;

/// How long a node may fail, or be silent once it is suspected, before it is taken for dead. That
/// costs transactions their locks.
pub const GRACE: Duration = Duration::from_millis(200);

/// How long a node that is not suspected may take over an answer from memory, before it is taken for
/// dead.
pub const PATIENCE: Duration = Duration::from_secs(1);

pub const LOCKS_BEFORE_ESCALATION: usize = 100_000;

/// Pairs a reply with its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Destination {
    /// This node, outside the caller's transaction.
    Local,
    Peer(Address),
}

impl Destination {
    pub fn of(cluster: &Cluster, node: NodeId) -> Destination {
        let peer = cluster.peers().find(|member| member.id == node);
        peer.and_then(|member| member.address.clone()).map_or(Destination::Local, Destination::Peer)
    }
}

/// The kinds of fixed timer, which a test can stretch or shorten one by one.
#[derive(Clone, Copy)]
pub enum TimerKind {
    /// A deadline after which work goes on without a node's answer.
    Patience,
    /// The wait before one more replica is asked.
    Hedge,
    /// The pause between turns of background work.
    Period,
}

pub trait Host {
    /// The state that this node has installed.
    fn cluster(&self) -> Rc<Cluster>;
    /// How long one wait on other nodes may last.
    fn timeout(&self) -> Duration;
    fn now(&self) -> Instant;
    fn wall_clock(&self) -> Micros;
    fn random(&self) -> u64;
    /// A stamp from this node's [`crate::document::clock::Clock`].
    fn stamp(&self, me: NodeId, floor: Micros) -> Stamp;
    /// Whether the node seems unable to answer. This decides only whom to ask first.
    fn suspects(&self, node: NodeId) -> bool;
    /// Whether the node answers much more slowly than others do. This too decides only whom to ask
    /// first.
    fn lags(&self, node: NodeId) -> bool;
    /// Whether most members disagree with this node's clock. It then commits no writes.
    fn clock_is_skewed(&self) -> bool;
    /// Whether the clock is skewed, or no peer bears it out against those that disagree. This node
    /// then neither judges nor writes expiries.
    fn clock_is_disputed(&self) -> bool;
    fn trust(&self) -> Trust;
    /// Whether a strong read may be left to one replica that holds a lease. Its freshness then depends
    /// on clocks' rates, so this must be false in a transaction that has asked for a lock.
    fn relies_on_leases(&self) -> bool {
        false
    }
    /// Whether the node is likely to answer a read alone. This decides only how many to ask first.
    fn expects_lease(&self, _: NodeId, _: CollectionId) -> bool {
        false
    }
    /// Says whether the node has just done so.
    fn note_lease(&self, _: NodeId, _: CollectionId, _is_held: bool) {}
    /// Whether a replica may have lost votes, so that only all of a set's replicas make a quorum.
    fn needs_every_vote(&self) -> bool {
        false
    }
    /// The highest feature level that this node can run. The simulator lowers it to play an earlier
    /// release.
    fn newest_level(&self) -> FeatureLevel {
        FeatureLevel::NEWEST
    }
    /// The most writes in one of a commit's batches. The simulator lowers it to play large commits.
    fn writes_per_batch(&self) -> usize {
        500
    }
    /// From how many locks on a transaction locks whole slots, and so holds up rows that it never
    /// touches. Two that do so at once could deadlock. But by the default, each has rows in nearly
    /// every slot, which keeps the other from taking it.
    fn locks_before_escalation(&self) -> usize {
        LOCKS_BEFORE_ESCALATION
    }
    /// Where this process's requests are counted, if they are.
    fn stats(&self) -> Option<&Stats> {
        None
    }
    /// How long a fixed timer lasts. Only tests on real servers make that differ from `usual`.
    fn scaled(&self, _: TimerKind, usual: Duration) -> Duration {
        usual
    }
    /// A point at which a test on real servers can hold this task, or make its process fail.
    async fn failpoint(&self, _name: &str) {}

    /// Starts a request, which the link gives up after `patience`. If the reply is `Done`, the link
    /// keeps `receipt` for the maintenance worker, whether or not anybody still waits for the
    /// reply.
    fn send(
        &self,
        to: Destination,
        envelope: Envelope,
        receipt: Option<Receipt>,
        patience: Duration,
    ) -> Ticket;
    /// Waits for the first outcome of any of `tickets`. Returns None if `until` comes first.
    async fn receive(&self, tickets: &[Ticket], until: Instant) -> Option<(Ticket, Outcome)>;
    /// Says that nobody will wait for this outcome. The request itself goes on.
    fn forget(&self, ticket: Ticket);

    async fn sleep(&self, duration: Duration) {
        self.receive(&[], self.now() + duration).await;
    }

    /// One request, with no retry.
    async fn call(&self, to: Destination, envelope: Envelope, patience: Duration) -> Outcome {
        let ticket = self.send(to, envelope, None, patience);
        let received = self.receive(&[ticket], self.now() + patience).await;
        self.forget(ticket);
        received.map_or_else(|| Err(Failure::timed_out()), |(_, outcome)| outcome)
    }
}
