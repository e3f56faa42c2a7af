//! One database's gossip, fed with this server's clocks and settings.

use bytes::Bytes;
use ring_core::cluster::state::Address;
use ring_core::document::codec;
use ring_core::document::version::NodeId;
use ring_core::ports::host::Instant;
use ring_core::protocol::gossip::Rumours;
use ring_core::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use ring_core::transport::gossip::{self, Gossip};
use ring_core::transport::link::MemberList;

use crate::pg::os;
use crate::runtime::{RELEASE, settings};

pub struct Gossiper {
    pub member_list: MemberList,
    pub gossip: Gossip,
    next_round: Instant,
}

impl Gossiper {
    pub fn new(member_list: MemberList, now: Instant) -> Self {
        let gossip = Gossip::new(member_list.me, RELEASE, settings::phi_threshold(), now);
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
        now: Instant,
        in_trouble: impl Fn(&Address) -> bool,
    ) -> Vec<(Address, Bytes)> {
        if now < self.next_round {
            return Vec::new();
        }
        self.next_round = now + gossip::INTERVAL;
        self.gossip.phi_threshold = settings::phi_threshold();
        let MemberList { cluster, epoch, peers, .. } = &self.member_list;
        let troubled =
            |node| peers.iter().any(|(peer, address)| *peer == node && in_trouble(address));
        let targets = self.gossip.round(now, troubled, os::random);
        let envelope = |to| {
            let request = Request::Gossip(self.gossip.rumours(os::wall_clock()));
            let envelope = Envelope {
                cluster: *cluster,
                to,
                epoch: *epoch,
                placement_epoch: 0,
                round: 0,
                request,
            };
            Some((self.address_of(to)?.clone(), codec::encode(&envelope)))
        };
        targets.into_iter().filter_map(envelope).collect()
    }

    pub fn answer(
        &mut self,
        cluster: uuid::Uuid,
        to: NodeId,
        rumours: Rumours,
        now: Instant,
    ) -> Outcome {
        if (cluster, to) != (self.member_list.cluster, self.member_list.me) {
            return Err(Failure::Stranger);
        }
        self.gossip.hear(rumours, now);
        Ok(Reply::Gossip(self.gossip.rumours(os::wall_clock())))
    }
}
