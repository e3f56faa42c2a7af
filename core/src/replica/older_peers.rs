//! Serves a peer that runs an earlier release, and so speaks an earlier version of the protocol.
//!
//! Such a peer is never sent what it cannot read, and takes no part in a cluster whose feature
//! level it cannot run. Instead it gets a refusal that it can read and show to its users.
//! [`super::serve_peer`] calls this.

use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::Cluster;
use crate::protocol::message::{Envelope, Failure, Outcome, Reply};
use crate::protocol::properties::{Admission, level_of_outcome};

/// Refuses a peer that cannot run this cluster's feature level. Requests from another cluster pass,
/// since this node may be about to join that cluster.
pub fn admit(cluster: &Cluster, version: FeatureLevel, envelope: &Envelope) -> Result<(), Failure> {
    let is_shut_out = version < cluster.level
        && envelope.cluster == cluster.id
        && envelope.request.properties().admission != Admission::AnyRelease;
    if is_shut_out { Err(Failure::NotDone(too_old_for(cluster.level))) } else { Ok(()) }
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
