//! What the link worker and its clients say to each other, and how the link batches requests.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::queue::TrafficClass;
use crate::cluster::state::Address;
use crate::document::version::NodeId;
use crate::ports::host::{Destination, Ticket};
use crate::protocol::message::Failure;
use crate::protocol::outbox::Receipt;

/// To the link. Envelopes and outcomes pass through it as opaque bytes.
#[derive(Serialize, Deserialize)]
pub enum Command {
    Send(Dispatch),
    /// From a maintenance worker: it is ready to serve, and has installed this.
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
    pub envelope: Bytes,
}

/// As much of the state as gossip needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberList {
    pub cluster: uuid::Uuid,
    pub me: NodeId,
    pub epoch: u64,
    pub peers: Vec<(NodeId, Address)>,
}

impl MemberList {
    pub fn of(cluster: &crate::cluster::state::Cluster) -> MemberList {
        // A node that was removed contacts nobody.
        let peers = cluster.peers().filter(|_| cluster.check_member().is_ok());
        let peers = peers.filter_map(|peer| Some((peer.id, peer.address.clone()?))).collect();
        MemberList { cluster: cluster.id, me: cluster.me, epoch: cluster.epoch, peers }
    }
}

/// From the link.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    Outcome(Ticket, Bytes),
    /// To a maintenance worker: a batch of this node's requests to itself.
    Serve(TrafficClass, Bytes),
}
