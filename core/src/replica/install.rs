//! Answers a request to install a cluster state.
//!
//! A node never goes back to an earlier state, and takes another cluster's only to join it, or on
//! an operator's word.

use super::fencing::fence;
use crate::cluster::state::State;
use crate::ports::store::Store;
use crate::protocol::message::{Failure, Outcome, Reply};

/// Installs a later state, or fences this node if that state shows that its disk was restored.
pub(super) fn install(store: &impl Store, state: &State) -> Outcome {
    let cluster = store.cluster();
    let same_cluster = state.id == cluster.id;
    // Only this node's own join can have put its id into another cluster's state.
    let is_joiner =
        cluster.is_alone() && cluster.collections.is_empty() && cluster.former_id.is_none();
    let is_forced = state.former_id == Some(cluster.id);
    // An operator who names a fenced node as a survivor chooses to trust its disk again.
    let me = if is_forced { cluster.unfenced_me() } else { cluster.me };
    let admitted = state.member(me).is_some() && (is_joiner || is_forced);
    if !same_cluster && !admitted {
        return Err(Failure::Stranger);
    }
    if same_cluster && state.epoch < cluster.epoch {
        return Err(Failure::Ahead(Box::new(cluster.state.clone())));
    }
    if same_cluster && !state.descends_from(&cluster) {
        return Err(Failure::Stranger);
    }
    // No round of the GC watermark begins before every member has installed the previous one. So a
    // member that is further behind must have been restored from a backup. It keeps its old round
    // once it is fenced, since that shows `control::forcing` how far behind it is.
    if (same_cluster || is_forced)
        && state.member(cluster.unfenced_me()).is_some()
        && !state.watermark.admits(cluster.watermark.round)
    {
        return fence(store, &cluster);
    }
    // A lone node trusts its disk unchecked. But nobody can join it without its vote, so if it has
    // no record of voting, its disk is from before the join.
    if same_cluster
        && state.epoch > cluster.epoch
        && cluster.member_ids() == [me]
        && !state.is_alone()
        && store.acceptor().accepted().is_none()
    {
        return fence(store, &cluster);
    }
    if !same_cluster || state.epoch > cluster.epoch {
        store.install(me, state);
    }
    Ok(Reply::Done)
}
