//! Lists the row locks that are held or awaited anywhere in the cluster, for `ring.locks`.
//!
//! The managers are not asked at one instant, and one that does not answer can only be named. So the
//! list serves people, and nothing decides by it.

use std::collections::{BTreeMap, BTreeSet};

use futures_lite::future;

use crate::cluster::lock::Lock;
use crate::cluster::state::Cluster;
use crate::cluster::transaction::TxnId;
use crate::coordinator::gather::ask_each;
use crate::coordinator::locks::open_among;
use crate::coordinator::terms;
use crate::document::version::{Micros, NodeId};
use crate::ports::host::Host;
use crate::protocol::locking::{LockReply, LockRequest};
use crate::protocol::message::{Reply, Request};

pub struct Queued {
    pub since: Micros,
    pub blockers: BTreeSet<TxnId>,
}

pub struct Listed {
    pub manager: NodeId,
    /// None if the lock is granted.
    pub queued: Option<Queued>,
}

/// Each lock with its transaction, and the members that did not say which locks they keep.
pub async fn list(
    host: &impl Host,
    cluster: &Cluster,
) -> (BTreeMap<(Lock, TxnId), Listed>, BTreeSet<NodeId>) {
    let mut nodes = cluster.member_ids();
    nodes.retain(|_| cluster.has_locks());
    let mut silent = BTreeSet::from_iter(nodes.iter().copied().filter(|&it| host.suspects(it)));
    nodes.retain(|node| !silent.contains(node));
    let ask = async |request: LockRequest| {
        let request = Request::Locking(request.into());
        ask_each(host, cluster, &nodes, &request, terms::patience(host)).await
    };
    let (holds, waits) = future::zip(ask(LockRequest::Holds), ask(LockRequest::Waits)).await;
    let mut listed = BTreeMap::new();
    // Waits come last. A row that is moving is locked in two sets, and is granted once both agree.
    for (&manager, outcome) in nodes.iter().cycle().zip(holds.into_iter().chain(waits)) {
        match outcome {
            Ok(Reply::Locking(LockReply::Holds(holds))) => {
                let granted = |(txn, lock)| ((lock, txn), Listed { manager, queued: None });
                listed.extend(holds.into_iter().map(granted));
            }
            Ok(Reply::Locking(LockReply::Waits(waits))) => {
                for wait in waits.into_iter().flat_map(|(.., waits)| waits) {
                    let blockers = wait.blockers.into_iter().collect();
                    let queued = Some(Queued { since: wait.since, blockers });
                    listed.insert((wait.lock, wait.txn), Listed { manager, queued });
                }
            }
            _ => {
                silent.insert(manager);
            }
        }
    }
    // A client hears that its transaction has ended before the manager does.
    let are_open = open_among(host, cluster, listed.keys().map(|&(_, txn)| txn)).await;
    listed.retain(|(_, txn), _| are_open[txn] != Some(false));
    (listed, silent)
}
