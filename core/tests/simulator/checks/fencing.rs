//! A backup or a clone never comes to stand in for the node that it was made of.

use ring_core::control::lineage::Trust;
use ring_core::protocol::message::Outcome;

use crate::history::{Feat, Promise};
use crate::impostors::Impostor;
use crate::server::Server;

/// A clone that cannot reach its original may pass for a node that has moved.
pub fn earned(server: &Server, trust: Trust) {
    let node = server.node();
    match (node.impostor.get(), trust) {
        (None, _) | (_, Trust::Unchecked | Trust::Isolated) => {}
        // There is nobody in its state to check it against.
        _ if node.cluster().is_alone() => {}
        (Some(Impostor::Clone), Trust::Vouched) => {
            server.world.history().count(Feat::CloneVouchedFor)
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

/// For a peer's request that only the node's real disk can answer.
pub fn answered_from_disk(server: &Server, outcome: &Outcome) {
    let node = server.node();
    match (node.impostor.get(), outcome) {
        (Some(kind), Ok(reply)) => {
            let what = format!("{}, a {kind:?}, answers {reply:?}", node.name);
            server.world.broke(Promise::Fencing, None, what);
        }
        (Some(Impostor::Backup), Err(_)) => server.world.history().count(Feat::BackupRefusedPeer),
        _ => {}
    }
}
