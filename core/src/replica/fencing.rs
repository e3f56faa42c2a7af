//! A node's answers when a peer checks its incarnation, and how it fences itself.
//!
//! `control::incarnation` is the asking side, and has the design.

use crate::cluster::state::Cluster;
use crate::document::version::NodeId;
use crate::ports::store::Store;
use crate::ports::trust::Trust;
use crate::protocol::incarnation::IncarnationCounter;
use crate::protocol::message::{Failure, Outcome, Reply};

/// The maintenance worker's answer to [`Request::Vouch`].
pub fn vouch(
    store: &impl Store,
    cluster: &Cluster,
    asker: NodeId,
    remembered: Option<IncarnationCounter>,
) -> Outcome {
    if remembered.is_some_and(|counter| lacks(store, counter)) {
        return fence(store, cluster);
    }
    // It may be that this node can be dialled, and cannot dial.
    if asker != cluster.me && store.trust() >= Trust::Isolated {
        store.raise_trust(Trust::AtHome);
    }
    Ok(Reply::Vouch {
        own: store.own_incarnation_counter(),
        askers: store.incarnation_counter_of(asker),
    })
}

pub fn lacks(store: &impl Store, counter: IncarnationCounter) -> bool {
    store.count_of_incarnation(counter.incarnation) < Some(counter.count)
}

pub fn fence(store: &impl Store, cluster: &Cluster) -> Outcome {
    if cluster.check_member().is_ok() {
        store.install(cluster.me.fenced(), cluster);
    }
    Err(Failure::Restored)
}
