//! What gossip's requests and replies carry. `transport::gossip` makes and judges them.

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
    /// Heartbeats go round, so that a wrong one, however high, is not the last that anybody believes.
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

/// A link tells these only to processes of its own server.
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
    /// Whether that is only a request which is taking long, and may yet succeed.
    pub is_only_slow: bool,
    /// Whether it answers much more slowly than the quickest peer.
    pub lags: bool,
    /// Why one kind of traffic cannot reach it, though others may.
    pub missing_connection: Option<String>,
}

impl PeerStatus {
    /// Whether it is worth sending it the cluster's state. A stranger may be a joiner that has yet to
    /// learn of its admission, or had when it was last asked.
    pub fn takes_a_state(&self) -> bool {
        matches!(self.trouble, None | Some(Failure::Stranger))
    }
}
