//! Every decision of the link for one database: where a request goes, which acknowledgements become
//! receipts, when to gossip, and which peers are suspects.
//!
//! Each request gets one outcome, and a receipt is kept only for a write that its replica has
//! committed. The link worker and the simulator call this, with their own sockets. It never waits.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use super::connection::{LinkPass, PeerConnection};
use super::gossiper::Gossiper;
use super::link::{Dispatch, MemberList, Notice};
use super::lock_manager::LockManager;
use super::peer::{Peer, STALLED_AFTER};
use super::queue::{BatchQueue, Finished, Item, TrafficClass};
use super::socket::{LinkHost, Socket};
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::Address;
use crate::document::codec;
use crate::document::version::{Micros, NodeId};
use crate::ports::host::{Destination, Instant, Ticket, TimerKind};
use crate::ports::trust::Trust;
use crate::protocol::gossip::PeerStatus;
use crate::protocol::locking::LockRequest;
use crate::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use crate::protocol::outbox::Receipt;
use crate::protocol::properties::LinkRequest;

/// How often [`Router::tick`] is due. No request waits for it.
pub const TICK: Duration = Duration::from_millis(100);
/// The most receipts that wait to be collected. Further ones are dropped, which only means that
/// their writes are delivered twice.
pub const MOST_RECEIPTS: usize = 1 << 20;

/// Whom an outcome is for.
enum Asker<C> {
    Client { id: C, ticket: Ticket, receipt: Option<Receipt> },
    Gossip { address: Address, asked: Instant },
    Nobody,
}

/// `C` names one of the processes that use the link.
pub struct Router<C, S> {
    /// Messages for the caller to deliver, after it has published the suspects.
    pub notices: Vec<(C, Notice)>,
    /// Whether something has come that may clear a peer of suspicion. The caller resets it.
    pub has_news_of_peers: bool,
    to_worker: BTreeMap<TrafficClass, BatchQueue<Asker<C>>>,
    peers: BTreeMap<Address, Peer<Asker<C>, S>>,
    gossiper: Option<Gossiper>,
    locks: LockManager<Asker<C>>,
    receipts: Vec<Receipt>,
    finished: Vec<Finished<Asker<C>>>,
    /// [`STALLED_AFTER`], as the host scaled it at the last tick.
    stalled_after: Duration,
}

impl<C, S> Default for Router<C, S> {
    fn default() -> Self {
        let (notices, has_news_of_peers, to_worker, peers, gossiper, receipts, finished) =
            Default::default();
        Router {
            notices,
            has_news_of_peers,
            to_worker,
            peers,
            gossiper,
            locks: LockManager::default(),
            receipts,
            finished,
            stalled_after: STALLED_AFTER,
        }
    }
}

impl<C: Copy, S: Socket> Router<C, S> {
    pub fn send(&mut self, host: &impl LinkHost, id: C, dispatch: Dispatch, now: Instant) {
        let Dispatch { ticket, to, class, timeout, receipt, level, envelope } = dispatch;
        let owner = Asker::Client { id, ticket, receipt };
        let item = Item { owner, level, envelope, deadline: now.saturating_add(timeout) };
        self.route(host, to, class, item, now);
    }

    /// Updates gossip's members, after the maintenance worker has installed another state.
    pub fn follow(&mut self, host: &impl LinkHost, member_list: MemberList, now: Instant) {
        let identity = |list: &MemberList| (list.cluster, list.me);
        if self
            .gossiper
            .as_ref()
            .is_some_and(|it| identity(&it.member_list) != identity(&member_list))
        {
            self.locks = LockManager::default();
        }
        match &mut self.gossiper {
            Some(gossiper) => gossiper.follow(member_list, now),
            None => self.gossiper = Some(Gossiper::new(host, member_list, now)),
        }
    }

    /// Takes the result of the oldest [`Notice::Serve`] in this class.
    pub fn served(&mut self, class: TrafficClass, result: Result<Bytes, Failure>, now: Instant) {
        if let Some(queue) = self.to_worker.get_mut(&class) {
            self.finished.extend(queue.complete(result, now));
        }
    }

    fn route(
        &mut self,
        host: &impl LinkHost,
        to: Destination,
        class: TrafficClass,
        mut item: Item<Asker<C>>,
        now: Instant,
    ) {
        let queue = match to {
            Destination::Local if class == TrafficClass::Gossip => {
                return self.serve(host, item, now);
            }
            Destination::Local => {
                self.to_worker.entry(class).or_insert_with(|| BatchQueue::new(class))
            }
            Destination::Peer(address) => {
                if let Some(gossiper) = &self.gossiper {
                    item.level = item.level.max(gossiper.member_list.level_needed_at(&address));
                }
                &mut self.peers.entry(address).or_default().connection(class).queue
            }
        };
        self.finished.extend(queue.push(item).err());
    }

    /// Serves a request that is for the link itself, and passes on the grants that follow from it.
    fn serve(&mut self, host: &impl LinkHost, item: Item<Asker<C>>, now: Instant) {
        let envelope = codec::decode::<Envelope>(&item.envelope);
        if let Ok(Envelope { request: Request::Locking(request), .. }) = &envelope
            && let LockRequest::Await(grant) = **request
        {
            self.locks.await_grant(grant, item.owner, item.deadline);
        } else {
            let envelope = envelope.map_err(|error| Failure::NotDone(error.to_string()));
            let outcome = envelope.and_then(|envelope| self.answer(host, envelope, now));
            self.finished.push((item.owner, codec::encode(&outcome)));
        }
        let woken = self.locks.woken.drain(..);
        self.finished.extend(woken.map(|it| (it, codec::encode(&Outcome::Ok(Reply::Done)))));
        for grant in std::mem::take(&mut self.locks.to_send) {
            let Some(gossiper) = &self.gossiper else { break };
            let Some(address) = gossiper.address_of(grant.txn.node).cloned() else { continue };
            let request = Request::Locking(Box::new(LockRequest::Granted(grant)));
            let envelope = gossiper.member_list.envelope(grant.txn.node, request);
            let (level, deadline) = (FeatureLevel::V2, now + host.timeout());
            let item = Item { owner: Asker::Nobody, level, envelope, deadline };
            self.route(host, Destination::Peer(address), TrafficClass::Read, item, now);
        }
    }

    fn answer(&mut self, host: &impl LinkHost, envelope: Envelope, now: Instant) -> Outcome {
        let Envelope { cluster, to, request, .. } = envelope;
        let request = request.for_link().ok_or(Failure::Busy)?;
        match (request, &mut self.gossiper) {
            (LinkRequest::Receipts, _) => Ok(Reply::Receipts(std::mem::take(&mut self.receipts))),
            (LinkRequest::Gossip(rumours), Some(gossiper)) => {
                self.has_news_of_peers = true;
                gossiper.answer(host, cluster, to, rumours.clone(), now)
            }
            (LinkRequest::Peers, Some(_)) => Ok(Reply::Peers(self.statuses(now))),
            (LinkRequest::Locking(request), Some(Gossiper { member_list, .. })) => {
                if (cluster, to) != (member_list.cluster, member_list.me) {
                    return Err(Failure::Stranger);
                }
                self.locks.answer(host, to, request, now)
            }
            (LinkRequest::Gossip(_) | LinkRequest::Peers | LinkRequest::Locking(_), None) => {
                Err(Failure::Busy)
            }
        }
    }

    /// Fails the batches that the maintenance worker was serving when it went. `failure` says
    /// whether it may have carried them out.
    pub fn fail_served(&mut self, failure: Failure) {
        let queues = self.to_worker.values_mut();
        self.finished.extend(queues.flat_map(|queue| queue.fail_in_flight(failure.clone())));
    }

    /// Fails the requests that wait for a maintenance worker, when none will come.
    pub fn fail_unserved(&mut self, cause: &str) {
        self.finished
            .extend(self.to_worker.values_mut().flat_map(|queue| queue.fail_waiting(cause)));
    }

    /// Closes every connection, and fails what was on it.
    pub fn disconnect(&mut self, cause: &str) {
        let peers = std::mem::take(&mut self.peers).into_values();
        for PeerConnection { mut queue, .. } in
            peers.flat_map(|peer| peer.connections.into_values())
        {
            self.finished.extend(queue.fail_in_flight(Failure::Failed(cause.into())));
            self.finished.extend(queue.fail_waiting(cause));
        }
    }

    /// Moves batches both ways, and adds to the notices. `worker` is the maintenance worker, if one
    /// is ready.
    pub fn exchange(
        &mut self,
        context: &S::Context,
        worker: Option<C>,
        ticking: bool,
        now: Instant,
    ) {
        let me = self.gossiper.as_ref().map(|gossiper| gossiper.member_list.me);
        let pass = LinkPass { context, ticking, now, me };
        for (address, peer) in &mut self.peers {
            let was_in_trouble = peer.trouble(now, self.stalled_after).is_some();
            peer.exchange(address, &pass, &mut self.finished);
            self.has_news_of_peers |=
                was_in_trouble && peer.trouble(now, self.stalled_after).is_none();
        }
        if let Some(worker) = worker {
            for (&class, queue) in &mut self.to_worker {
                while let Some(batch) = queue.next_batch(now) {
                    self.notices.push((worker, Notice::Serve(class, batch)));
                }
            }
        }
        for (asker, outcome) in std::mem::take(&mut self.finished) {
            self.conclude(asker, outcome, now);
        }
    }

    fn conclude(&mut self, asker: Asker<C>, outcome: Bytes, now: Instant) {
        match asker {
            Asker::Client { id, ticket, receipt } => {
                let acknowledged = |_: &Receipt| matches!(codec::decode(&outcome), Ok(Outcome::Ok(it)) if it.is_done());
                if self.receipts.len() < MOST_RECEIPTS {
                    self.receipts.extend(receipt.filter(acknowledged));
                }
                self.notices.push((id, Notice::Outcome(ticket, outcome)));
            }
            Asker::Nobody => {}
            Asker::Gossip { address, asked } => {
                let (Some(gossiper), Some(peer)) =
                    (&mut self.gossiper, self.peers.get_mut(&address))
                else {
                    return;
                };
                self.has_news_of_peers = true;
                peer.trouble = match codec::decode::<Outcome>(&outcome) {
                    Ok(Ok(Reply::Gossip(rumours))) => {
                        gossiper.gossip.hear_answer(rumours, asked, now);
                        None
                    }
                    // The peer's maintenance worker is still starting, which is no trouble.
                    Ok(Err(Failure::Busy)) => None,
                    Ok(Err(failure)) => Some(failure),
                    _ => Some(Failure::unexpected_reply()),
                };
            }
        }
    }

    /// Expires requests, chooses the connections to keep, and starts a round of gossip if one is
    /// due.
    pub fn tick(&mut self, host: &impl LinkHost, now: Instant) {
        self.stalled_after = host.scaled(TimerKind::Patience, STALLED_AFTER);
        let connections = self.peers.values_mut().flat_map(|peer| peer.connections.values_mut());
        let queues = connections.map(|it| &mut it.queue).chain(self.to_worker.values_mut());
        self.finished.extend(queues.flat_map(|queue| queue.expire(now)));
        self.locks.expire(now);

        let Some(gossiper) = &mut self.gossiper else { return };
        let in_trouble = |address: &Address| {
            self.peers
                .get(address)
                .is_some_and(|peer| peer.trouble(now, self.stalled_after).is_some())
        };
        let round = gossiper.round(host, now, in_trouble);
        // Seeds and probed addresses are dialled once, and need not stay connected.
        self.peers.retain(|address, peer| {
            gossiper.member_list.peers.iter().any(|(_, member)| member == address)
                || peer.connections.values().any(|connection| !connection.queue.is_idle())
        });
        // A node whose address is unconfirmed may be a clone, and should hold no idle connections.
        if host.trust() == Trust::AtHome && host.has_room_for_peers() {
            for (_, address) in &gossiper.member_list.peers {
                self.peers.entry(address.clone()).or_default().stay_connected();
            }
        }
        for (address, envelope) in round {
            let peer = self.peers.get(&address);
            let connection = peer.and_then(|peer| peer.connections.get(&TrafficClass::Gossip));
            if connection.is_none_or(|connection| connection.queue.is_idle()) {
                let owner = Asker::Gossip { address: address.clone(), asked: now };
                let (level, deadline) = (FeatureLevel::V1, now + host.timeout());
                let item = Item { owner, level, envelope, deadline };
                self.route(host, Destination::Peer(address), TrafficClass::Gossip, item, now);
            }
        }
    }

    pub fn sockets(&self) -> impl Iterator<Item = &S> {
        self.peers.values().flat_map(|peer| peer.connections.values()).map(|it| &it.socket)
    }

    /// Whether the next [`Self::exchange`] has an outcome to give.
    pub fn owes_outcomes(&self) -> bool {
        !self.finished.is_empty()
    }

    /// This method and the next two return None until [`Self::follow`] has been called.
    pub fn peer_count(&self) -> Option<usize> {
        Some(self.gossiper.as_ref()?.member_list.peers.len())
    }

    pub fn clock_is_disputed(&self, wall_clock: Micros, now: Instant) -> Option<bool> {
        Some(self.gossiper.as_ref()?.gossip.clock_is_disputed(wall_clock, now))
    }

    pub fn clock_is_skewed(&self, wall_clock: Micros, now: Instant) -> Option<bool> {
        Some(self.gossiper.as_ref()?.gossip.clock_is_skewed(wall_clock, now))
    }

    /// Adds the peers that this node's requests should avoid.
    pub fn add_opinions(&self, host: &impl LinkHost, now: Instant, opinions: &mut PeerView) {
        for peer in self.statuses(now) {
            if peer.trouble.is_some() || peer.phi >= host.phi_threshold() {
                opinions.suspects.push(peer.node);
            }
            opinions.laggards.extend(peer.lags.then_some(peer.node));
        }
    }

    fn statuses(&self, now: Instant) -> Vec<PeerStatus> {
        let Some(gossiper) = &self.gossiper else { return Vec::new() };
        let peer = |node| self.peers.get(gossiper.address_of(node)?);
        let mut statuses =
            gossiper.gossip.statuses(now, |node| peer(node)?.trouble(now, self.stalled_after));
        for status in &mut statuses {
            let Some(peer) = peer(status.node) else { continue };
            status.is_only_slow = status.trouble.is_some() && peer.trouble.is_none();
            status.missing_connection = peer.missing_connection();
        }
        statuses
    }
}

/// What the link tells its server's other processes, on each tick and after news of peers.
#[derive(Default)]
pub struct PeerView {
    /// The peers that seem unable to answer. They are asked only if the others are too few.
    pub suspects: Vec<NodeId>,
    /// The peers that answer much more slowly than the quickest.
    pub laggards: Vec<NodeId>,
}
