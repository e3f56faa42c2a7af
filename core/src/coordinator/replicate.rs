//! Sends writes to their replicas, for commits, read repair and maintenance alike.
//!
//! Success means that every write's needs are met. Nothing here adds to the outbox, so reaching the
//! remaining replicas is left to the caller or to repair.

use std::collections::{BTreeMap, BTreeSet};

use super::gather::{Fanout, Gather, Holders, Reliance, Unmet};
use super::under_latest_state;
use crate::cluster::error::Error;
use crate::cluster::quorum::{Level, Need};
use crate::cluster::state::{Cluster, CollectionId};
use crate::document::key::Key;
use crate::document::merge::Document;
use crate::document::version::NodeId;
use crate::ports::host::Host;
use crate::protocol::copies::Write;
use crate::protocol::message::{Reply, Request};
use crate::protocol::outbox::EntryId;

/// The rough size of a write batch, which bounds memory and each wait however many writes there
/// are.
pub const WRITE_BATCH_BYTES: usize = 1 << 20;

/// Sends each node its share of `writes`, and waits until every need is met. Returns the nodes
/// that merged their share, and for each whether it had the bases that the share's patches need.
pub async fn replicate(
    host: &impl Host,
    cluster: &Cluster,
    writes: &[(Write, Vec<Need>)],
    entry: Option<EntryId>,
    holders: Option<&Holders>,
    purpose: &dyn Fn() -> String,
) -> Result<BTreeMap<NodeId, bool>, Unmet> {
    let distinct: BTreeSet<&Need> = writes.iter().flat_map(|(_, needs)| needs).collect();
    let needs: Vec<Need> = distinct.into_iter().cloned().collect();
    let gather = Gather { cluster, needs: &needs, purpose, fanout: Fanout::Everyone(entry) };
    let had_bases = |_, reply| match reply {
        Reply::Done => Some(true),
        Reply::LacksBase => Some(false),
        _ => None,
    };
    let request = |node| Request::Merge(share(writes, node));
    gather.run_heeding(host, holders, Reliance::Nothing, request, had_bases).await
}

/// The writes whose needs name `node`.
pub fn share(writes: &[(Write, Vec<Need>)], node: NodeId) -> Vec<Write> {
    let for_node =
        writes.iter().filter(|(_, needs)| needs.iter().any(|need| need.nodes.contains(&node)));
    for_node.map(|(write, _)| write.clone()).collect()
}

/// Sends whole documents that were read, or made, in this `round` of the GC watermark. They go in
/// no outbox: the caller retries after a failure, and repair brings them to the replicas that
/// `level` leaves out.
pub(crate) async fn write_all(
    host: &impl Host,
    collection: CollectionId,
    level: Level,
    round: u64,
    documents: &[(Key, Document)],
) -> Result<(), Error> {
    for write_batch in write_batches(documents, |(_, document)| document.bytes()) {
        under_latest_state(host, async |cluster| {
            cluster.watermark.check_admits(round)?;
            let placement = cluster.placement(collection)?;
            let write = |(key, document): &(Key, Document)| {
                let (key, document) = (*key, document.clone());
                let write = Write { collection, key, document, needs_base: None, round };
                (write, placement.needs(placement.list_of(&key), level))
            };
            let writes: Vec<_> = write_batch.iter().map(write).collect();
            let purpose = &|| format!("write to {}", cluster.describe(collection));
            let is_strong =
                |(key, _): &(Key, _)| cluster.is_strong(&placement, placement.list_of(key), level);
            let holders = write_batch.iter().any(is_strong).then(Holders::default);
            Ok(replicate(host, cluster, &writes, None, holders.as_ref(), purpose).await?)
        })
        .await?;
    }
    Ok(())
}

/// Splits `items` into batches of about [`WRITE_BATCH_BYTES`].
pub(crate) fn write_batches<T>(items: &[T], bytes_of: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let mut bytes = 0;
    let is_last = |item: &T| {
        bytes += bytes_of(item);
        let is_full = bytes >= WRITE_BATCH_BYTES;
        bytes *= usize::from(!is_full);
        is_full
    };
    items.split_inclusive(is_last).collect()
}
