//! All that the link does for one database: routing to peers and to the keeper, gossip, receipts.

use std::collections::BTreeMap;
use std::ffi::c_int;

use bytes::Bytes;
use pgrx::pg_sys::Oid;
use ring_core::cluster::state::Address;
use ring_core::control::lineage::Trust;
use ring_core::document::codec;
use ring_core::ports::host::{Destination, Instant, Ticket};
use ring_core::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use ring_core::protocol::outbox::Receipt;
use ring_core::transport::gossip::PeerStatus;
use ring_core::transport::lane::{Finished, Item, Lane, LaneKind};
use ring_core::transport::link::{Command, Dispatch, Notice};

use super::ClientId;
use super::gossiper::Gossiper;
use super::line::{Line, Turn};
use super::peer::Peer;
use super::supervisor::{Change, Supervisor};
use crate::pg::os;
use crate::pg::shmem::shared;
use crate::pg::wait::Interest;
use crate::runtime::{login, settings};

/// If the keeper stops collecting them, the rest are dropped, and their writes delivered twice.
const MOST_RECEIPTS: usize = 1 << 20;

/// Whom an outcome is for.
enum Owner {
    Client { id: ClientId, ticket: Ticket, receipt: Option<Receipt> },
    Gossip { address: Address, asked: Instant },
}

pub struct Database {
    oid: Oid,
    pub keeper: Supervisor,
    pub notices: Vec<(ClientId, Notice)>,
    /// Whether something has come that may clear a peer of suspicion.
    pub has_news_of_peers: bool,
    to_keeper: BTreeMap<LaneKind, Lane<Owner>>,
    peers: BTreeMap<Address, Peer<Owner>>,
    gossiper: Option<Gossiper>,
    receipts: Vec<Receipt>,
    finished: Vec<Finished<Owner>>,
}

impl Database {
    pub fn new(oid: Oid) -> Self {
        let (notices, to_keeper, peers, gossiper, receipts, finished) = Default::default();
        Database {
            oid,
            keeper: Supervisor::new(oid),
            notices,
            has_news_of_peers: false,
            to_keeper,
            peers,
            gossiper,
            receipts,
            finished,
        }
    }

    pub fn obey(&mut self, id: ClientId, command: Command, now: Instant) {
        match command {
            Command::Send(Dispatch { ticket, to, lane, timeout, receipt, envelope }) => {
                self.keeper.want();
                let item = Item {
                    owner: Owner::Client { id, ticket, receipt },
                    envelope,
                    deadline: now.saturating_add(timeout),
                };
                self.route(to, lane, item, now);
            }
            Command::Installed(roster) => {
                self.keeper.client = Some(id);
                match &mut self.gossiper {
                    Some(gossiper) => gossiper.follow(roster, now),
                    None => self.gossiper = Some(Gossiper::new(roster, now)),
                }
            }
            Command::Served(lane, result) if self.keeper.client == Some(id) => {
                self.finished.extend(
                    self.to_keeper
                        .get_mut(&lane)
                        .into_iter()
                        .flat_map(|lane| lane.complete(result.clone(), now)),
                );
            }
            Command::Served(..) => {}
        }
    }

    fn route(&mut self, to: Destination, kind: LaneKind, item: Item<Owner>, now: Instant) {
        let lane = match to {
            Destination::Local if kind == LaneKind::Gossip => {
                let outcome = codec::encode(&self.answer(&item.envelope, now));
                return self.finished.push((item.owner, outcome));
            }
            Destination::Local => self.to_keeper.entry(kind).or_insert_with(|| Lane::new(kind)),
            Destination::Peer(address) => {
                &mut self.peers.entry(address).or_default().line(kind).lane
            }
        };
        self.finished.extend(lane.push(item).err());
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

    /// All that the client sent has been heard. Askers try again, and so reach the next keeper.
    pub fn lose_client(&mut self, id: ClientId) {
        if self.keeper.has_stepped_aside(id) {
            let lanes = self.to_keeper.values_mut();
            self.finished.extend(lanes.flat_map(|lane| lane.fail_in_flight(Failure::Busy)));
        }
    }

    /// Returns whether it started one.
    pub fn tend_keeper(&mut self, now: Instant, may_start: bool) -> bool {
        let stopped = if self.keeper.is_starting() { self.keeper.check(now) } else { None };
        let change = stopped.or_else(|| may_start.then(|| self.keeper.start_if_due(now))?);
        let started = matches!(change, Some(Change::Started));
        self.follow_keeper(change);
        started
    }

    fn follow_keeper(&mut self, change: Option<Change>) {
        let (Some(Change::Stopped) | Some(Change::Unavailable(_))) = change else { return };
        for lane in self.to_keeper.values_mut() {
            let stopped = Failure::Failed("its pg_ring keeper stopped".into());
            self.finished.extend(lane.fail_in_flight(stopped));
            if let Some(Change::Unavailable(cause)) = change {
                self.finished.extend(lane.fail_waiting(cause));
            }
        }
        // The database or the extension is gone, and a frozen peer must not keep the others connected.
        if self.keeper.has_given_up() {
            const CAUSE: &str = "this node's pg_ring keeper does not start";
            let peers = std::mem::take(&mut self.peers).into_values();
            for Line { mut lane, .. } in peers.flat_map(|peer| peer.lines.into_values()) {
                self.finished.extend(lane.fail_in_flight(Failure::Failed(CAUSE.into())));
                self.finished.extend(lane.fail_waiting(CAUSE));
            }
        }
    }

    pub fn exchange(&mut self, ready: &[c_int], ticking: bool, now: Instant) {
        let me = self.gossiper.as_ref().map(|gossiper| gossiper.roster.me);
        for (address, peer) in &mut self.peers {
            let was_in_trouble = peer.trouble(now).is_some();
            peer.exchange(address, Turn { ready, ticking, now, me }, &mut self.finished);
            self.has_news_of_peers |= was_in_trouble && peer.trouble(now).is_none();
        }
        if let Some(keeper) = self.keeper.client {
            for (&kind, lane) in &mut self.to_keeper {
                while let Some(batch) = lane.next_batch(now) {
                    self.notices.push((keeper, Notice::Serve(kind, batch)));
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
                    // Its keeper is still starting.
                    Ok(Err(Failure::Busy)) => None,
                    Ok(Err(failure)) => Some(failure),
                    _ => Some(Failure::unexpected_reply()),
                };
            }
        }
    }

    pub fn add_interests(&self, interests: &mut Vec<Interest>) {
        let lines = self.peers.values().flat_map(|peer| peer.lines.values());
        lines.for_each(|line| line.add_interests(interests));
    }

    /// None until its keeper has said.
    pub fn peer_count(&self) -> Option<usize> {
        Some(self.gossiper.as_ref()?.roster.peers.len())
    }

    pub fn tick(&mut self, now: Instant) {
        let change = self.keeper.check(now);
        self.follow_keeper(change);

        let to_peers = self
            .peers
            .values_mut()
            .flat_map(|peer| peer.lines.values_mut())
            .map(|line| &mut line.lane);
        self.finished
            .extend(to_peers.chain(self.to_keeper.values_mut()).flat_map(|lane| lane.expire(now)));

        let Some(gossiper) = &mut self.gossiper else { return };
        let in_trouble = |address: &Address| {
            self.peers.get(address).is_some_and(|peer| peer.trouble(now).is_some())
        };
        let round = gossiper.round(now, in_trouble);
        // Seeds and probed addresses are dialled once, and need not stay connected.
        self.peers.retain(|address, peer| {
            gossiper.roster.peers.iter().any(|(_, member)| member == address)
                || peer.lines.values().any(|line| !line.lane.is_idle())
        });
        // Until then this node may be a clone, which should take no more of its peers than it must.
        let is_at_home =
            shared().database(self.oid).is_some_and(|slot| slot.trust() == Trust::AtHome);
        // Where connections are short, idle ones would leave none for clients.
        if is_at_home && login::has_room_for_peers() {
            for (_, address) in &gossiper.roster.peers {
                self.peers.entry(address.clone()).or_default().keep_lines_open();
            }
        }
        for (address, envelope) in round {
            let line = self.peers.get(&address).and_then(|peer| peer.lines.get(&LaneKind::Gossip));
            if line.is_none_or(|line| line.lane.is_idle()) {
                let owner = Owner::Gossip { address: address.clone(), asked: now };
                let item = Item { owner, envelope, deadline: now + settings::timeout() };
                self.route(Destination::Peer(address), LaneKind::Gossip, item, now);
            }
        }
    }

    /// Its keeper will not come back, and nothing is left to tell anybody.
    pub fn is_abandoned(&self) -> bool {
        self.keeper.has_given_up() && self.finished.is_empty()
    }

    /// None if the database has never had a keeper.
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
