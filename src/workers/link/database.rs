//! All that the link does for one database: routing to peers and to the maintenance worker, gossip, receipts.

use std::collections::BTreeMap;
use std::ffi::c_int;

use bytes::Bytes;
use pgrx::pg_sys::Oid;
use ring_core::cluster::state::Address;
use ring_core::document::codec;
use ring_core::ports::host::{Destination, Instant, Ticket};
use ring_core::ports::trust::Trust;
use ring_core::protocol::gossip::PeerStatus;
use ring_core::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use ring_core::protocol::outbox::Receipt;
use ring_core::transport::link::{Command, Dispatch, Notice};
use ring_core::transport::queue::{BatchQueue, Finished, Item, TrafficClass};

use super::ClientId;
use super::connection::{PeerConnection, Turn};
use super::gossiper::Gossiper;
use super::peer::Peer;
use super::supervisor::{Supervisor, WorkerEvent};
use crate::pg::os;
use crate::pg::shmem::shared;
use crate::pg::wait::Interest;
use crate::runtime::{login, settings};

/// If the maintenance worker stops collecting them, the rest are dropped, and their writes delivered twice.
const MOST_RECEIPTS: usize = 1 << 20;

/// Whom an outcome is for.
enum Owner {
    Client { id: ClientId, ticket: Ticket, receipt: Option<Receipt> },
    Gossip { address: Address, asked: Instant },
}

pub struct Database {
    oid: Oid,
    pub maintenance_worker: Supervisor,
    pub notices: Vec<(ClientId, Notice)>,
    /// Whether something has come that may clear a peer of suspicion.
    pub has_news_of_peers: bool,
    to_maintenance_worker: BTreeMap<TrafficClass, BatchQueue<Owner>>,
    peers: BTreeMap<Address, Peer<Owner>>,
    gossiper: Option<Gossiper>,
    receipts: Vec<Receipt>,
    finished: Vec<Finished<Owner>>,
}

impl Database {
    pub fn new(oid: Oid) -> Self {
        let (notices, to_maintenance_worker, peers, gossiper, receipts, finished) =
            Default::default();
        Database {
            oid,
            maintenance_worker: Supervisor::new(oid),
            notices,
            has_news_of_peers: false,
            to_maintenance_worker,
            peers,
            gossiper,
            receipts,
            finished,
        }
    }

    pub fn obey(&mut self, id: ClientId, command: Command, now: Instant) {
        match command {
            Command::Send(Dispatch { ticket, to, class, timeout, receipt, envelope }) => {
                self.maintenance_worker.want();
                let item = Item {
                    owner: Owner::Client { id, ticket, receipt },
                    envelope,
                    deadline: now.saturating_add(timeout),
                };
                self.route(to, class, item, now);
            }
            Command::Installed(member_list) => {
                self.maintenance_worker.client = Some(id);
                match &mut self.gossiper {
                    Some(gossiper) => gossiper.follow(member_list, now),
                    None => self.gossiper = Some(Gossiper::new(member_list, now)),
                }
            }
            Command::Served(class, result) if self.maintenance_worker.client == Some(id) => {
                self.finished.extend(
                    self.to_maintenance_worker
                        .get_mut(&class)
                        .into_iter()
                        .flat_map(|queue| queue.complete(result.clone(), now)),
                );
            }
            Command::Served(..) => {}
        }
    }

    fn route(&mut self, to: Destination, kind: TrafficClass, item: Item<Owner>, now: Instant) {
        let queue = match to {
            Destination::Local if kind == TrafficClass::Gossip => {
                let outcome = codec::encode(&self.answer(&item.envelope, now));
                return self.finished.push((item.owner, outcome));
            }
            Destination::Local => {
                self.to_maintenance_worker.entry(kind).or_insert_with(|| BatchQueue::new(kind))
            }
            Destination::Peer(address) => {
                &mut self.peers.entry(address).or_default().connection(kind).queue
            }
        };
        self.finished.extend(queue.push(item).err());
    }

    /// The requests that are for the link itself.
    fn answer(&mut self, envelope: &[u8], now: Instant) -> Outcome {
        let Envelope { cluster, to, request, .. } =
            codec::decode(envelope).map_err(|error| Failure::NotDone(error.to_string()))?;
        match (request, &mut self.gossiper) {
            (Request::Receipts, _) => Ok(Reply::Receipts(std::mem::take(&mut self.receipts))),
            (Request::Gossip(rumours), Some(gossiper)) => {
                self.has_news_of_peers = true;
                gossiper.answer(cluster, to, rumours, now)
            }
            (Request::Peers, Some(_)) => Ok(Reply::Peers(self.statuses(now))),
            _ => Err(Failure::Busy),
        }
    }

    /// All that the client sent has been heard. Askers try again, and so reach the next maintenance worker.
    pub fn lose_client(&mut self, id: ClientId) {
        if self.maintenance_worker.has_stepped_aside(id) {
            let queues = self.to_maintenance_worker.values_mut();
            self.finished.extend(queues.flat_map(|queue| queue.fail_in_flight(Failure::Busy)));
        }
    }

    /// Returns whether it started one.
    pub fn tend_maintenance_worker(&mut self, now: Instant, may_start: bool) -> bool {
        let stopped = if self.maintenance_worker.is_starting() {
            self.maintenance_worker.check(now)
        } else {
            None
        };
        let change =
            stopped.or_else(|| may_start.then(|| self.maintenance_worker.start_if_due(now))?);
        let started = matches!(change, Some(WorkerEvent::Started));
        self.follow_maintenance_worker(change);
        started
    }

    fn follow_maintenance_worker(&mut self, change: Option<WorkerEvent>) {
        let (Some(WorkerEvent::Stopped) | Some(WorkerEvent::Unavailable(_))) = change else {
            return;
        };
        for queue in self.to_maintenance_worker.values_mut() {
            let stopped = Failure::Failed("its pg_ring keeper stopped".into());
            self.finished.extend(queue.fail_in_flight(stopped));
            if let Some(WorkerEvent::Unavailable(cause)) = change {
                self.finished.extend(queue.fail_waiting(cause));
            }
        }
        // The database or the extension is gone, and a frozen peer must not keep the others connected.
        if self.maintenance_worker.has_given_up() {
            const CAUSE: &str = "this node's pg_ring keeper does not start";
            let peers = std::mem::take(&mut self.peers).into_values();
            for PeerConnection { mut queue, .. } in
                peers.flat_map(|peer| peer.connections.into_values())
            {
                self.finished.extend(queue.fail_in_flight(Failure::Failed(CAUSE.into())));
                self.finished.extend(queue.fail_waiting(CAUSE));
            }
        }
    }

    pub fn exchange(&mut self, ready: &[c_int], ticking: bool, now: Instant) {
        let me = self.gossiper.as_ref().map(|gossiper| gossiper.member_list.me);
        for (address, peer) in &mut self.peers {
            let was_in_trouble = peer.trouble(now).is_some();
            peer.exchange(address, Turn { ready, ticking, now, me }, &mut self.finished);
            self.has_news_of_peers |= was_in_trouble && peer.trouble(now).is_none();
        }
        if let Some(maintenance_worker) = self.maintenance_worker.client {
            for (&kind, queue) in &mut self.to_maintenance_worker {
                while let Some(batch) = queue.next_batch(now) {
                    self.notices.push((maintenance_worker, Notice::Serve(kind, batch)));
                }
            }
        }
        for (owner, outcome) in std::mem::take(&mut self.finished) {
            self.conclude(owner, outcome, now);
        }
    }

    fn conclude(&mut self, owner: Owner, outcome: Bytes, now: Instant) {
        match owner {
            Owner::Client { id, ticket, receipt } => {
                let acknowledged =
                    |_: &Receipt| matches!(codec::decode(&outcome), Ok(Outcome::Ok(Reply::Done)));
                if self.receipts.len() < MOST_RECEIPTS {
                    self.receipts.extend(receipt.filter(acknowledged));
                }
                self.notices.push((id, Notice::Outcome(ticket, outcome)));
            }
            Owner::Gossip { address, asked } => {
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
                    // Its maintenance worker is still starting.
                    Ok(Err(Failure::Busy)) => None,
                    Ok(Err(failure)) => Some(failure),
                    _ => Some(Failure::unexpected_reply()),
                };
            }
        }
    }

    pub fn add_interests(&self, interests: &mut Vec<Interest>) {
        let connections = self.peers.values().flat_map(|peer| peer.connections.values());
        connections.for_each(|connection| connection.add_interests(interests));
    }

    /// None until its maintenance worker has said.
    pub fn peer_count(&self) -> Option<usize> {
        Some(self.gossiper.as_ref()?.member_list.peers.len())
    }

    pub fn tick(&mut self, now: Instant) {
        let change = self.maintenance_worker.check(now);
        self.follow_maintenance_worker(change);

        let to_peers = self
            .peers
            .values_mut()
            .flat_map(|peer| peer.connections.values_mut())
            .map(|connection| &mut connection.queue);
        self.finished.extend(
            to_peers
                .chain(self.to_maintenance_worker.values_mut())
                .flat_map(|queue| queue.expire(now)),
        );

        let Some(gossiper) = &mut self.gossiper else { return };
        let in_trouble = |address: &Address| {
            self.peers.get(address).is_some_and(|peer| peer.trouble(now).is_some())
        };
        let round = gossiper.round(now, in_trouble);
        // Seeds and probed addresses are dialled once, and need not stay connected.
        self.peers.retain(|address, peer| {
            gossiper.member_list.peers.iter().any(|(_, member)| member == address)
                || peer.connections.values().any(|connection| !connection.queue.is_idle())
        });
        // Until then this node may be a clone, which should take no more of its peers than it must.
        let is_at_home =
            shared().database(self.oid).is_some_and(|slot| slot.trust() == Trust::AtHome);
        // Where connections are short, idle ones would leave none for clients.
        if is_at_home && login::has_room_for_peers() {
            for (_, address) in &gossiper.member_list.peers {
                self.peers.entry(address.clone()).or_default().keep_connections_open();
            }
        }
        for (address, envelope) in round {
            let connection = self
                .peers
                .get(&address)
                .and_then(|peer| peer.connections.get(&TrafficClass::Gossip));
            if connection.is_none_or(|connection| connection.queue.is_idle()) {
                let owner = Owner::Gossip { address: address.clone(), asked: now };
                let item = Item { owner, envelope, deadline: now + settings::timeout() };
                self.route(Destination::Peer(address), TrafficClass::Gossip, item, now);
            }
        }
    }

    /// Its maintenance worker will not come back, and nothing is left to tell anybody.
    pub fn is_abandoned(&self) -> bool {
        self.maintenance_worker.has_given_up() && self.finished.is_empty()
    }

    /// None if the database has never had a maintenance worker.
    pub fn clock_is_skewed(&self, now: Instant) -> Option<bool> {
        Some(self.gossiper.as_ref()?.gossip.clock_is_skewed(os::wall_clock(), now))
    }

    pub fn statuses(&self, now: Instant) -> Vec<PeerStatus> {
        let Some(gossiper) = &self.gossiper else { return Vec::new() };
        let peer = |node| self.peers.get(gossiper.address_of(node)?);
        let mut statuses = gossiper.gossip.statuses(now, |node| peer(node)?.trouble(now));
        for status in &mut statuses {
            let Some(peer) = peer(status.node) else { continue };
            status.is_only_slow = status.trouble.is_some() && peer.trouble.is_none();
            status.missing_connection = peer.missing_connection();
        }
        statuses
    }
}
