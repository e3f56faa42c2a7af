//! How far a node has checked its disk since it started.
//!
//! A restored or cloned disk may lack acknowledged writes, so it must not count towards a quorum
//! unchecked. `control::incarnation` raises the trust, and replicas and coordinators refuse what it
//! does not allow.

use crate::cluster::state::Cluster;

/// How far a node has checked its disk since it started. Until a peer has vouched for the node, its
/// answers are never combined with another node's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    /// The node serves nobody. This lasts until its peers have answered, or have failed to.
    #[default]
    Unchecked,
    /// No peer has answered. The node serves its own clients, at levels that need no other node.
    Isolated,
    /// The node was started from a copy of its data directory, and has yet to get what its peers
    /// have. It serves its own clients' reads at levels that need no other node.
    CatchingUp,
    /// A peer has answered, but this node's address does not lead to it. It has moved, or is the
    /// clone of a member that is down. It takes no writes, since no other node would find them
    /// here.
    Vouched,
    /// Vouched for, and found at its own address.
    AtHome,
}

impl Trust {
    /// What a node needs before it answers its own clients from its disk.
    pub const FOR_OWN_CLIENTS: Trust = Trust::Isolated;

    /// Whether this is at least `needed`. A node that is alone always passes, since it has nobody
    /// to check its disk against.
    pub fn reaches(self, needed: Trust, cluster: &Cluster) -> bool {
        cluster.is_alone() || self >= needed
    }
}
