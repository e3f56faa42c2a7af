//! Catches up a node that was started from a copy of its data directory, such as a promoted standby
//! or a base backup. It runs as one of the maintenance worker's tasks.
//!
//! Incarnation counters cannot show that such a node lacks nothing: they are about a second old,
//! and the peer that has the latest may be down. So the node counts in no quorum until it has
//! compared its documents and its Paxos vote with those of every peer. Whatever it had acknowledged
//! at `quorum` is on one of those peers. That may be one which is catching up too, so such nodes
//! answer each other: see [`CatchUp`]. Its votes on transactions are dealt with in `ledger`.

mod ledger;

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use super::Pace;
use super::repair::Comparison;
use crate::cluster::error::Error;
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::quorum::Level;
use crate::cluster::state::{Cluster, CollectionId};
use crate::coordinator::gather::{Fanout, Gather, ask_each_with, ask_one};
use crate::coordinator::own_node::install_here;
use crate::coordinator::under_latest_state;
use crate::document::key::Span;
use crate::document::token::SLOTS;
use crate::document::version::{Micros, NodeId, Stamp};
use crate::ports::host::{Destination, Host, Instant, Ticket, TimerKind};
use crate::ports::stats::Stats;
use crate::ports::task_store::TaskStore;
use crate::ports::trust::Trust;
use crate::protocol::incarnation::CatchUp;
use crate::protocol::message::{Envelope, Outcome, Reply, Request};
use crate::protocol::outbox::Receipt;
use crate::protocol::paxos::{Ballot, Proposal, Vote};

const RETRY_AFTER: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(2);

pub async fn run(host: &impl Host, task_store: &impl TaskStore) {
    while task_store.is_copy() != Some(false) {
        if host.trust() == Trust::CatchingUp && catch_up(host, task_store).await.is_some() {
            task_store.adopt_directory();
            // Every peer has just vouched for this node. Without this, their requests would be
            // refused until the next exchange of incarnation counters.
            task_store.raise_trust(Trust::Vouched);
        }
        host.sleep(RETRY_AFTER).await;
    }
    pending().await
}

/// Recovers this node's vote, then repairs its slots of every collection. Returns `None` if the
/// attempt must start over, or is no longer needed.
async fn catch_up(host: &impl Host, task_store: &impl TaskStore) -> Option<()> {
    let mut trusting = Trusting(host, await_peers(host, task_store).await?);
    // The vote comes first, because recovering it also installs the latest cluster state, which may
    // name collections that the copied directory has never heard of.
    under_latest_state(&trusting, async |it| recover_vote(&trusting, it).await).await.ok()?;
    under_latest_state(&trusting, async |it| ledger::vote_again(&trusting, it).await).await.ok()?;
    let cluster = host.cluster();
    for collection in &cluster.collections {
        let slots = own_slots(&cluster, collection.id)?;
        let mut comparison = Comparison::new(collection.id, slots, task_store.policy());
        loop {
            comparison.follow(task_store.policy());
            match comparison.step(&trusting, &[], Pace::AT_ONCE).await {
                Ok(true) => {}
                Ok(false) | Err(Error::CollectionDropped) => break,
                Err(_) => {
                    host.sleep(RETRY_AFTER).await;
                    trusting.1 = await_peers(host, task_store).await?;
                }
            }
        }
    }
    Some(())
}

fn own_slots(
    cluster: &Cluster,
    collection: CollectionId,
) -> Option<impl Iterator<Item = usize> + use<>> {
    let (placement, me) = (cluster.placement(collection).ok()?, cluster.me);
    Some(
        (0..SLOTS)
            .filter(move |&slot| placement.replicas(&Span::of_slot(slot).first).contains(&me)),
    )
}

/// Waits until every peer answers, and returns the peers that are catching up too.
/// Returns `None` if this node is no longer a member, or not known to run on a copy.
async fn await_peers(host: &impl Host, task_store: &impl TaskStore) -> Option<Vec<NodeId>> {
    while task_store.is_copy()? && host.cluster().check_member().is_ok() {
        let cluster = host.cluster();
        let peers: Vec<NodeId> = cluster.peers().map(|peer| peer.id).collect();
        let request = |peer| Request::Vouch(cluster.me, task_store.incarnation_counter_of(peer));
        let outcomes = ask_each_with(host, &cluster, &peers, request, PATIENCE).await;
        let mut catching_up = Vec::new();
        let is_ready = |(&peer, outcome): (&NodeId, Outcome)| match outcome {
            // The peer remembers a count that this disk may lack, which gets this node fenced.
            Ok(Reply::Vouch { askers: Some(counter), .. })
                if task_store.lacks(counter) != Some(false) =>
            {
                false
            }
            Ok(Reply::Vouch { own: Some(_), .. }) => true,
            Ok(Reply::Vouch { own: None, .. }) => {
                catching_up.push(peer);
                true
            }
            _ => false,
        };
        if peers.iter().zip(outcomes).all(is_ready) {
            return Some(catching_up);
        }
        host.sleep(RETRY_AFTER).await;
    }
    None
}

/// Installs the latest cluster state, and adopts the peers' Paxos vote on the next. A vote that the
/// copied directory lost can only have counted together with a peer's, so theirs cover it.
async fn recover_vote(host: &impl Host, cluster: &Cluster) -> Result<(), Error> {
    install_here(host, cluster).await?;
    let asked: Vec<_> = cluster.peers().map(|it| it.id).collect();
    let (needs, purpose) = (&[Level::All.of(&asked)], "catch up");
    let gather =
        Gather { cluster, needs, purpose: &|| purpose.into(), fanout: Fanout::Everyone(None) };
    let vote = |reply| if let Reply::Vote(vote) = reply { Some(*vote) } else { None };
    // Prepare only under the highest ballot that a peer has shown, so as to outbid no proposer.
    let mut ballot = Ballot { round: 0, attempt: 0 };
    loop {
        let prepare = Request::Agree(Box::new(Proposal::Prepare(ballot)));
        let (mut highest, mut accepted) = (ballot, Vec::new());
        for vote in gather.run(host, |_| prepare.clone(), vote).await?.into_values() {
            match vote {
                Vote::Outbid(higher) => highest = highest.max(higher),
                Vote::Promised { accepted: its, .. } => accepted.extend(its),
                Vote::Accepted(_) => {}
            }
        }
        if highest == ballot {
            let latest = accepted.into_iter().max_by_key(|(ballot, _)| *ballot);
            let accept =
                latest.map(|(at, next)| Request::Agree(Box::new(Proposal::Accept(at, next))));
            for request in accept.into_iter().chain([prepare]) {
                ask_one(host, cluster, cluster.me, purpose, &request, vote).await?;
            }
            return Ok(());
        }
        ballot = highest;
    }
}

/// A host that reports full trust, for the requests of the catch-up alone. No other request of this
/// node may combine its peers' answers with its own yet.
///
/// The listed peers are catching up too, and are asked with [`CatchUp`]. The others get plain
/// requests, since they may run a release that lacks it.
struct Trusting<'a, H>(&'a H, Vec<NodeId>);

impl<H: Host> Host for Trusting<'_, H> {
    fn trust(&self) -> Trust {
        Trust::AtHome
    }

    fn needs_every_vote(&self) -> bool {
        true
    }

    fn cluster(&self) -> Rc<Cluster> {
        self.0.cluster()
    }

    fn timeout(&self) -> Duration {
        self.0.timeout()
    }

    fn now(&self) -> Instant {
        self.0.now()
    }

    fn wall_clock(&self) -> Micros {
        self.0.wall_clock()
    }

    fn random(&self) -> u64 {
        self.0.random()
    }

    fn stamp(&self, me: NodeId, floor: Micros) -> Stamp {
        self.0.stamp(me, floor)
    }

    fn suspects(&self, node: NodeId) -> bool {
        self.0.suspects(node)
    }

    fn lags(&self, node: NodeId) -> bool {
        self.0.lags(node)
    }

    fn clock_is_disputed(&self) -> bool {
        self.0.clock_is_disputed()
    }

    fn clock_is_skewed(&self) -> bool {
        self.0.clock_is_skewed()
    }

    fn newest_level(&self) -> FeatureLevel {
        self.0.newest_level()
    }

    fn writes_per_batch(&self) -> usize {
        self.0.writes_per_batch()
    }

    fn stats(&self) -> Option<&Stats> {
        self.0.stats()
    }

    fn scaled(&self, kind: TimerKind, usual: Duration) -> Duration {
        self.0.scaled(kind, usual)
    }

    async fn failpoint(&self, name: &str) {
        self.0.failpoint(name).await;
    }

    fn send(
        &self,
        to: Destination,
        mut envelope: Envelope,
        receipt: Option<Receipt>,
        patience: Duration,
    ) -> Ticket {
        // A recovery may be waiting for this node's vote, so these reads cannot wait for one.
        if let Request::StrongRead(strong) = envelope.request {
            envelope.request = strong.of.into_request();
        }
        if self.1.contains(&envelope.to) {
            envelope.request = CatchUp::wrap(envelope.request);
        }
        self.0.send(to, envelope, receipt, patience)
    }

    async fn receive(&self, tickets: &[Ticket], until: Instant) -> Option<(Ticket, Outcome)> {
        self.0.receive(tickets, until).await
    }

    fn forget(&self, ticket: Ticket) {
        self.0.forget(ticket);
    }
}
