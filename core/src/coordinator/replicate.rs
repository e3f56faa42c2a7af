//! Sends writes to replicas, for commits and for read repair alike.

use std::collections::{BTreeMap, BTreeSet};

use super::gather::{Fanout, Gather, Unmet};
use crate::cluster::quorum::Need;
use crate::cluster::state::Cluster;
use crate::document::version::NodeId;
use crate::ports::host::Host;
use crate::protocol::message::{Reply, Request, Write};
use crate::protocol::outbox::EntryId;

/// Writes move in write batches, so that memory and each wait are bounded however many there are.
pub const WRITE_BATCH_BYTES: usize = 1 << 20;

/// Sends each node its share of `writes`, and waits until every need is met. Returns the nodes
/// that merged their share, and for each whether it had the bases that the share's patches need.
pub async fn replicate(
    host: &impl Host,
    cluster: &Cluster,
    writes: &[(Write, Vec<Need>)],
    entry: Option<EntryId>,
    purpose: &dyn Fn() -> String,
) -> Result<BTreeMap<NodeId, bool>, Unmet> {
    let distinct: BTreeSet<&Need> = writes.iter().flat_map(|(_, needs)| needs).collect();
    let needs: Vec<Need> = distinct.into_iter().cloned().collect();
    let gather = Gather { cluster, needs: &needs, purpose, spread: Fanout::Everyone(entry) };
    let had_bases = |reply| match reply {
        Reply::Done => Some(true),
        Reply::LacksBase => Some(false),
        _ => None,
    };
    gather.run(host, |node| Request::Merge(share(writes, node)), had_bases).await
}

pub fn share(writes: &[(Write, Vec<Need>)], node: NodeId) -> Vec<Write> {
    let for_node =
        writes.iter().filter(|(_, needs)| needs.iter().any(|need| need.nodes.contains(&node)));
    for_node.map(|(write, _)| write.clone()).collect()
}
