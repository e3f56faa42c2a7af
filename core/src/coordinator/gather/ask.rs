//! Asks given nodes, where no level is involved: all members, one, or each of some.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Fanout, Gather, SLOW_AFTER, send};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::Cluster;
use crate::document::version::NodeId;
use crate::ports::host::Host;
use crate::protocol::message::{Failure, Outcome, Reply, Request};

/// Asks every member, and fails unless all answer. `purpose` is as in [`Gather`].
pub async fn ask_all<T>(
    host: &impl Host,
    cluster: &Cluster,
    purpose: &str,
    request: &Request,
    accept: impl Fn(Reply) -> Option<T>,
) -> Result<BTreeMap<NodeId, T>, Error> {
    let needs = &[Level::All.of(&cluster.member_ids())];
    let gather =
        Gather { cluster, needs, purpose: &|| purpose.into(), fanout: Fanout::Everyone(None) };
    Ok(gather.run(host, |_| request.clone(), accept).await?)
}

/// Like [`ask_all`], for one member.
pub async fn ask_one<T>(
    host: &impl Host,
    cluster: &Cluster,
    node: NodeId,
    purpose: &str,
    request: &Request,
    accept: impl Fn(Reply) -> Option<T>,
) -> Result<T, Error> {
    let needs = &[Level::One.of(&[node])];
    let gather =
        Gather { cluster, needs, purpose: &|| purpose.into(), fanout: Fanout::Fewest(SLOW_AFTER) };
    let mut answers = gather.run(host, |_| request.clone(), accept).await?;
    Ok(answers.remove(&node).expect("the need was met"))
}

/// Asks each node once, with no retry, and returns the outcomes in the order of `nodes`. A node
/// that does not answer within `patience` has timed out.
pub async fn ask_each(
    host: &impl Host,
    cluster: &Cluster,
    nodes: &[NodeId],
    request: &Request,
    patience: Duration,
) -> Vec<Outcome> {
    ask_each_with(host, cluster, nodes, |_| request.clone(), patience).await
}

/// Like [`ask_each`], with a separate request for each node.
pub async fn ask_each_with(
    host: &impl Host,
    cluster: &Cluster,
    nodes: &[NodeId],
    request_for: impl Fn(NodeId) -> Request,
    patience: Duration,
) -> Vec<Outcome> {
    let tickets: Vec<_> = nodes
        .iter()
        .map(|&node| send(host, cluster, node, request_for(node), None, patience))
        .collect();
    let deadline = host.now() + patience;
    let mut outcomes = Vec::new();
    for ticket in tickets {
        let received = host.receive(&[ticket], deadline).await;
        host.forget(ticket);
        outcomes.push(received.map_or_else(|| Err(Failure::timed_out()), |(_, outcome)| outcome));
    }
    outcomes
}
