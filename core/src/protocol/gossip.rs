//! The payloads of gossip's requests and replies, which `transport::gossip` makes and interprets.
//!
//! Nodes of different releases gossip with each other, so [`Rumours`] must keep its layout.

use serde::{Deserialize, Serialize};

use super::message::Failure;
use crate::document::version::{Micros, NodeId};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct News {
    pub(crate) heartbeat: u64,
    pub(crate) epoch: u64,
    pub(crate) release: String,
}

impl News {
    /// Compares heartbeats with wraparound, so that a wrong one, however high, can still be
    /// overtaken.
    pub(crate) fn is_later_than(&self, other: &News) -> bool {
        self.heartbeat.wrapping_sub(other.heartbeat).cast_signed() > 0
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rumours {
    pub(crate) from: NodeId,
    pub(crate) wall_clock: Micros,
    pub(crate) news: Vec<(NodeId, News)>,
}

/// What the link knows about one peer. It tells this only to processes of its own server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerStatus {
    pub node: NodeId,
    pub alive: bool,
    pub phi: f64,
    /// Zero until the peer has been heard of as a member.
    pub epoch: u64,
    pub release: Option<String>,
    /// Why this node cannot get answers from the peer, if it cannot.
    pub trouble: Option<Failure>,
    /// Whether `trouble` is only a request which is taking long, and may yet succeed.
    pub is_only_slow: bool,
    /// Whether the peer answers much more slowly than the quickest one.
    pub lags: bool,
    /// Why one traffic class cannot reach the peer, though others may.
    pub missing_connection: Option<String>,
}

impl PeerStatus {
    /// Whether it is worth sending the peer the cluster state. A peer that answered as a stranger
    /// may be a joining node that had not yet learned of its admission.
    pub fn takes_a_state(&self) -> bool {
        matches!(self.trouble, None | Some(Failure::Stranger))
    }
}
