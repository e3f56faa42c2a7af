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
    let askers = store.incarnation_counter_of(asker);
    // Another node that is catching up can tell by this that it cannot compare with this one yet.
    if store.trust() == Trust::CatchingUp {
        return Ok(Reply::Vouch { own: None, askers });
    }
    // It may be that this node can be dialled, and cannot dial.
    if asker != cluster.me && store.trust() >= Trust::Isolated {
        store.raise_trust(Trust::AtHome);
    }
    Ok(Reply::Vouch { own: store.own_incarnation_counter(), askers })
}

/// Why this node does not answer from its disk yet. Catching up may take long, so nobody should wait for it.
pub(super) fn not_yet(trust: Trust) -> Failure {
    match trust {
        Trust::CatchingUp => Failure::NotDone(
            "it was started from a copy of its data directory, and is catching up".into(),
        ),
        _ => Failure::Starting,
    }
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
