//! Serves a peer that runs an earlier release, and so speaks an earlier version of the protocol.
//!
//! Such a peer is never sent what it cannot read, and takes no part in a cluster whose feature
//! level it cannot run. Instead it gets a refusal that it can read and show to its users. If it
//! has been removed, it cannot read the state that says so, and is made to fence itself.
//! [`super::serve_peer`] calls this.

use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::Cluster;
use crate::protocol::incarnation::IncarnationCounter;
use crate::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use crate::protocol::properties::{Admission, level_of_outcome};

/// No disk has this counter, since incarnations are random.
const ON_NO_DISK: IncarnationCounter = IncarnationCounter { incarnation: 0, count: 1 };

/// Refuses a peer that cannot run this cluster's feature level. Requests from another cluster pass,
/// since this node may be about to join that cluster. So does a removed node's gossip, since a running
/// node checks its incarnation only with peers that answer its gossip.
pub fn admit(cluster: &Cluster, version: FeatureLevel, envelope: &Envelope) -> Result<(), Failure> {
    let is_shut_out = version < cluster.level
        && envelope.cluster == cluster.id
        && envelope.request.properties().admission != Admission::AnyRelease
        && !is_from_removed(cluster, version, envelope);
    if is_shut_out { Err(Failure::NotDone(too_old_for(cluster.level))) } else { Ok(()) }
}

/// Whether the request names its sender, and that is a removed node which cannot read the state. It
/// cannot be a member that this node has yet to hear of, because those can run the feature level.
pub fn is_from_removed(cluster: &Cluster, version: FeatureLevel, envelope: &Envelope) -> bool {
    let sender = match &envelope.request {
        Request::Gossip(rumours) => rumours.from,
        Request::Vouch(asker, _) => *asker,
        _ => return false,
    };
    version < cluster.level
        && envelope.cluster == cluster.id
        && envelope.epoch < cluster.epoch
        && cluster.member(sender).is_none()
}

/// Changes the answer to a removed node's check of its incarnation, so that the node fences itself.
/// It would otherwise go on acknowledging writes that no member will take from it.
pub fn fence_asker(outcome: &mut Outcome) {
    if let Ok(Reply::Vouch { askers, .. }) = outcome {
        *askers = Some(ON_NO_DISK);
    }
}

/// Returns `outcome` if a peer of this `version` can read it, and otherwise a refusal.
pub fn readable_at(version: FeatureLevel, mut outcome: Outcome) -> Outcome {
    // A new node begins at the highest level, but may join a cluster at any level. That cluster's
    // members greet it first, so it reports a level that they can read.
    if let Ok(Reply::Hello { state, .. }) = &mut outcome
        && state.is_alone()
        && state.collections.is_empty()
    {
        state.level = state.level.min(version);
    }
    if let (FeatureLevel::V1, Err(failure @ Failure::CatchingUp)) = (version, &outcome) {
        return Err(Failure::NotDone(failure.to_string()));
    }
    match level_of_outcome(&outcome) {
        level if level > version => Err(Failure::Failed(too_old_for(level))),
        _ => outcome,
    }
}

fn too_old_for(level: FeatureLevel) -> String {
    format!(
        "its cluster is at feature level {level}, which this node cannot run: upgrade pg_ring here to {} \
         or later",
        level.release()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_release_is_told_in_words_that_a_node_is_catching_up() {
        let told = |version| readable_at(version, Err(Failure::CatchingUp)).unwrap_err();
        assert!(matches!(told(FeatureLevel::NEWEST), Failure::CatchingUp));
        assert!(matches!(told(FeatureLevel::V1), Failure::NotDone(why) if why.contains("copy")));
    }
}
