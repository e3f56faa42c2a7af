//! Checks that a backup or a clone never comes to stand in for the node that it was copied from.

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
