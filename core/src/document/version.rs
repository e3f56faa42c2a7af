//! Stamps and versions, which put all writes in one total order, and the times and node ids in
//! them.
//!
//! Merging picks the winner by the derived `Ord`, so the order of the fields is part of the
//! protocol: nodes that compared versions differently would never converge.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Microseconds since the Unix epoch.
pub type Micros = u64;

/// Later than any time, and still a `bigint`.
pub const NEVER: Micros = i64::MAX as Micros;

/// The highest epoch or round that is accepted from a peer. Counting never gets this far, and a
/// higher number could leave no room for its successor.
pub const MAX_COUNT: u64 = 1 << 62;

pub fn micros(duration: std::time::Duration) -> Micros {
    duration.as_micros().min(NEVER.into()) as Micros
}

/// A node's random identity. Its name and address are only labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl NodeId {
    /// The id that this node takes when it fences itself. Applied to a fenced id, it gives the
    /// original.
    #[must_use]
    pub fn fenced(self) -> NodeId {
        NodeId(!self.0)
    }
}

/// When and where something was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub time: Micros,
    pub node: NodeId,
    /// Tells apart writes to which one node gave the same time: see [`crate::document::clock`].
    pub serial: u32,
}

/// Orders by the user's stamp first. Background work keeps the user stamp that it read and adds
/// its own, so it beats what it saw and loses to every later write by a user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version {
    pub user: Stamp,
    pub background: Option<Stamp>,
}

impl From<Stamp> for Version {
    fn from(user: Stamp) -> Self {
        Version { user, background: None }
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:x}-{:x}", self.time, self.node.0, self.serial)
    }
}
