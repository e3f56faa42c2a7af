//! The messages between the link and the other processes of its server.
//!
//! Sessions and maintenance workers send [`Command`]s, and the link sends back [`Notice`]s. These
//! never leave the server, so they carry no version.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::queue::TrafficClass;
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::Address;
use crate::document::codec;
use crate::document::version::NodeId;
use crate::ports::host::{Destination, Ticket};
use crate::protocol::message::{Envelope, Failure, Request};
use crate::protocol::outbox::Receipt;

/// A message to the link. Envelopes and outcomes pass through the link as opaque bytes.
#[derive(Serialize, Deserialize)]
pub enum Command {
    Send(Dispatch),
    /// From a maintenance worker: it is ready to serve, and has installed a state with these
    /// members.
    Installed(MemberList),
    /// From a maintenance worker: the result of the oldest [`Notice::Serve`] in this traffic class.
    Served(TrafficClass, Result<Bytes, Failure>),
}

#[derive(Serialize, Deserialize)]
pub struct Dispatch {
    pub ticket: Ticket,
    pub to: Destination,
    pub class: TrafficClass,
    pub timeout: Duration,
    pub receipt: Option<Receipt>,
    /// The feature level that the receiver must be able to run.
    pub level: FeatureLevel,
    pub envelope: Bytes,
}

impl Dispatch {
    pub fn new(
        ticket: Ticket,
        to: Destination,
        envelope: &Envelope,
        receipt: Option<Receipt>,
        timeout: Duration,
    ) -> Dispatch {
        let (request, envelope) = (&envelope.request, codec::encode(envelope));
        let class = match to == Destination::Local && request.for_link().is_some() {
            true => TrafficClass::Gossip,
            false => TrafficClass::of(request, envelope.len()),
        };
        let level = request.properties().level;
        Dispatch { ticket, to, class, timeout, receipt, level, envelope }
    }
}

/// As much of the state as gossip needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberList {
    pub cluster: uuid::Uuid,
    pub me: NodeId,
    pub epoch: u64,
    pub level: FeatureLevel,
    pub peers: Vec<(NodeId, Address)>,
}

impl MemberList {
    pub fn of(cluster: &crate::cluster::state::Cluster) -> MemberList {
        // A node that was removed contacts nobody.
        let peers = cluster.peers().filter(|_| cluster.check_member().is_ok());
        let peers = peers.filter_map(|peer| Some((peer.id, peer.address.clone()?))).collect();
        MemberList {
            cluster: cluster.id,
            me: cluster.me,
            epoch: cluster.epoch,
            level: cluster.level,
            peers,
        }
    }

    /// For a request that relies on no placement.
    pub fn envelope(&self, to: NodeId, request: Request) -> Bytes {
        let MemberList { cluster, epoch, .. } = *self;
        codec::encode(&Envelope { cluster, to, epoch, placement_epoch: 0, round: 0, request })
    }

    /// The feature level that the node at this address must be able to run, to be sent anything.
    pub fn level_needed_at(&self, address: &Address) -> FeatureLevel {
        let is_member = self.peers.iter().any(|(_, its)| its == address);
        if is_member { self.level } else { FeatureLevel::OLDEST }
    }
}

/// A message from the link.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    Outcome(Ticket, Bytes),
    /// To a maintenance worker: a batch of this node's requests to itself.
    Serve(TrafficClass, Bytes),
}
