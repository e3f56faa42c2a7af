//! Raises the cluster's feature level once every member can run the next one.
//!
//! The level rises only in a state whose members have all just confirmed that they can. A node
//! confirms only if its library knows the level and its extension is updated, and neither can be
//! undone. So a member that is down, or has joined meanwhile, holds the level back until it
//! confirms. The first member's maintenance worker calls this, and `ring.health` asks who is
//! missing.

use std::time::Duration;

use super::agree::change_state;
use crate::cluster::error::Error;
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::{Cluster, State};
use crate::coordinator::gather::ask_each;
use crate::document::version::NodeId;
use crate::ports::host::{Host, TimerKind};
use crate::protocol::message::{Failure, Reply, Request};

const INTERVAL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(2);

/// The level after the cluster's, if there is one and this node can run it.
pub fn next_level(host: &impl Host, state: &State) -> Option<FeatureLevel> {
    state.level.next().filter(|&next| next <= host.newest_level())
}

/// Those of `nodes` that do not confirm that they can run `level`, each with the reason.
pub async fn holdouts(
    host: &impl Host,
    cluster: &Cluster,
    nodes: &[NodeId],
    level: FeatureLevel,
) -> Vec<(NodeId, Failure)> {
    let patience = host.scaled(TimerKind::Patience, PATIENCE);
    let outcomes = ask_each(host, cluster, nodes, &Request::CanRun(level), patience).await;
    let holdout = |(&node, outcome)| match outcome {
        Ok(Reply::Done) => None,
        Ok(_) => Some((node, Failure::unexpected_reply())),
        Err(failure) => Some((node, failure)),
    };
    nodes.iter().zip(outcomes).filter_map(holdout).collect()
}

/// Raises the level by one. Does nothing until every member has confirmed that it can run that.
pub async fn raise(host: &impl Host) -> Result<(), Error> {
    let cluster = host.cluster();
    let Some(level) = next_level(host, &cluster) else { return Ok(()) };
    let asked = cluster.member_ids();
    if !holdouts(host, &cluster, &asked, level).await.is_empty() {
        return Ok(());
    }
    host.failpoint("level-confirmed").await;
    change_state(host, |state| {
        let is_due = state.level < level && state.member_ids() == asked;
        Ok(is_due.then(|| state.at_level(level)))
    })
    .await
}

/// Calls [`raise`] each second while this node is the first member. Never returns.
pub async fn raise_when_possible(host: &impl Host) {
    loop {
        let cluster = host.cluster();
        if cluster.first_member().id == cluster.me {
            // After a failure, the next iteration tries again.
            let _ = raise(host).await;
        }
        host.sleep(INTERVAL).await;
    }
}
