//! Checks that a backup or a clone never comes to stand in for the node that it was copied from.

use ring_core::cluster::state::Cluster;
use ring_core::ports::trust::Trust;
use ring_core::protocol::message::Outcome;

use crate::extension::server::Server;
use crate::faults::disk_clones::DiskClone;
use crate::history::{CoveragePoint, Promise};

/// Checks the trust that a node has just gained. A clone that cannot reach its original may pass
/// for a node that has moved.
pub fn earned(server: &Server, trust: Trust) {
    let node = server.node();
    match (node.disk_clone.get(), trust) {
        (None, _) | (_, Trust::Unchecked | Trust::Isolated) => {}
        // There is nobody in its state to check it against.
        _ if node.cluster().is_alone() => {}
        (Some(DiskClone::Clone), Trust::Vouched) => {
            server.world.history().count(CoveragePoint::CloneVouchedFor)
        }
        (Some(kind), _) => {
            server.world.broke(
                Promise::Fencing,
                None,
                format!("{}, a {kind:?}, is {trust:?}", node.name),
            );
        }
    }
}

/// Checks the answer to a peer's request that only the node's real disk may answer.
pub fn answered_from_disk(server: &Server, outcome: &Outcome) {
    let node = server.node();
    match (node.disk_clone.get(), outcome) {
        (Some(kind), Ok(reply)) => {
            let what = format!("{}, a {kind:?}, answers {reply:?}", node.name);
            server.world.broke(Promise::Fencing, None, what);
        }
        (Some(DiskClone::Backup), Err(_)) => {
            server.world.history().count(CoveragePoint::BackupRefusedPeer)
        }
        _ => {}
    }
}

/// Whether the node was removed from a cluster whose state its release can no longer read. Only
/// then may a node fence itself though its disk is its own.
pub fn cannot_read_its_removal(server: &Server, own: &Cluster) -> bool {
    let release = server.node().release.get();
    server.world.history().installed.iter().any(|(_, later)| {
        later.id == own.id
            && later.epoch > own.epoch
            && later.level > release
            && later.member(own.me).is_none()
    })
}
