//! Turns one database's gossip into messages, at the pace of its rounds.
//!
//! It accepts rumours only from its own cluster, and only if they are addressed to this node, so
//! another node at a member's address cannot make that member look alive. The
//! [`super::router::Router`] calls it.

use bytes::Bytes;

use super::gossip::{self, Gossip};
use super::link::MemberList;
use super::socket::LinkHost;
use crate::cluster::state::Address;
use crate::document::version::NodeId;
use crate::ports::host::Instant;
use crate::protocol::gossip::Rumours;
use crate::protocol::message::{Failure, Outcome, Reply, Request};

pub struct Gossiper {
    pub member_list: MemberList,
    pub gossip: Gossip,
    next_round: Instant,
}

impl Gossiper {
    pub fn new(host: &impl LinkHost, member_list: MemberList, now: Instant) -> Self {
        let gossip = Gossip::new(member_list.me, host.release(), host.phi_threshold(), now);
        let mut gossiper = Gossiper { member_list: member_list.clone(), gossip, next_round: now };
        gossiper.follow(member_list, now);
        gossiper
    }

    pub fn follow(&mut self, member_list: MemberList, now: Instant) {
        let peers: Vec<NodeId> = member_list.peers.iter().map(|(node, _)| *node).collect();
        self.gossip.set_members(member_list.me, member_list.epoch, &peers, now);
        (self.member_list, self.next_round) = (member_list, now);
    }

    pub fn address_of(&self, node: NodeId) -> Option<&Address> {
        self.member_list.peers.iter().find(|(peer, _)| *peer == node).map(|(_, address)| address)
    }

    /// The envelopes to send, if a round is due.
    pub fn round(
        &mut self,
        host: &impl LinkHost,
        now: Instant,
        in_trouble: impl Fn(&Address) -> bool,
    ) -> Vec<(Address, Bytes)> {
        if now < self.next_round {
            return Vec::new();
        }
        self.next_round = now + gossip::INTERVAL;
        self.gossip.phi_threshold = host.phi_threshold();
        let MemberList { peers, .. } = &self.member_list;
        let troubled =
            |node| peers.iter().any(|(peer, address)| *peer == node && in_trouble(address));
        let targets = self.gossip.round(now, troubled, || host.random());
        let envelope = |to| {
            let request = Request::Gossip(self.gossip.rumours(host.wall_clock()));
            Some((self.address_of(to)?.clone(), self.member_list.envelope(to, request)))
        };
        targets.into_iter().filter_map(envelope).collect()
    }

    pub fn answer(
        &mut self,
        host: &impl LinkHost,
        cluster: uuid::Uuid,
        to: NodeId,
        rumours: Rumours,
        now: Instant,
    ) -> Outcome {
        if (cluster, to) != (self.member_list.cluster, self.member_list.me) {
            return Err(Failure::Stranger);
        }
        self.gossip.hear(rumours, now);
        Ok(Reply::Gossip(self.gossip.rumours(host.wall_clock())))
    }
}
