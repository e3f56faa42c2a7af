//! A node's answers when a peer checks its incarnation, and how it fences itself.
//!
//! A node that is shown a counter which its disk lacks has lost acknowledged writes, and must stop
//! acting as that member. The replica's request handling calls this. `control::incarnation` is the
//! asking side, and explains the design.

use crate::cluster::state::Cluster;
use crate::document::version::NodeId;
use crate::ports::store::Store;
use crate::ports::trust::Trust;
use crate::protocol::incarnation::IncarnationCounter;
use crate::protocol::message::{Failure, Outcome, Reply, Request};

/// The maintenance worker's answer to `Request::Vouch`. `remembered` is the last of this node's
/// counters that the asker has seen.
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
    // Giving no counter tells another node that is catching up to ask with `Request::CatchUp`.
    if store.trust() == Trust::CatchingUp {
        return Ok(Reply::Vouch { own: None, askers });
    }
    // A peer has reached this node at its address. That counts, since the node may be unable to
    // dial out and check for itself.
    if asker != cluster.me && store.trust() >= Trust::Isolated {
        store.raise_trust(Trust::AtHome);
    }
    Ok(Reply::Vouch { own: store.own_incarnation_counter(), askers })
}

/// The trust that this node needs to answer `request`, where its disk usually needs `usual`.
pub(super) fn trust_for(request: &Request, usual: Trust) -> Trust {
    match request {
        Request::CatchUp(_) => usual.min(Trust::CatchingUp),
        _ if request.relies_on_disk() => usual,
        _ => Trust::Unchecked,
    }
}

/// The failure for a request that this node cannot answer from its disk yet. Catching up may take
/// long, so it is not reported as `Starting`, which askers wait out.
pub(super) fn not_yet(trust: Trust) -> Failure {
    match trust {
        Trust::CatchingUp => Failure::CatchingUp,
        _ => Failure::Starting,
    }
}

/// Whether this disk has not got as far as `counter`, which a peer heard from this node.
pub fn lacks(store: &impl Store, counter: IncarnationCounter) -> bool {
    store.count_of_incarnation(counter.incarnation) < Some(counter.count)
}

/// Makes this node take an id that no member has. The outcome is always `Failure::Restored`.
pub fn fence(store: &impl Store, cluster: &Cluster) -> Outcome {
    if cluster.check_member().is_ok() {
        store.install(cluster.me.fenced(), cluster);
    }
    Err(Failure::Restored)
}
