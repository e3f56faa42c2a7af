//! Reports which peers are up, and waits until the members have delivered their outboxes.
//!
//! A wait must not succeed while any member still owes an earlier write, because the GC watermark
//! advances on the strength of it. `maintenance::watermark`, `agree` and the SQL functions for
//! monitoring and maintenance call this.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::cluster::error::Error;
use crate::cluster::transaction::TxnId;
use crate::coordinator::gather::{ask_each, ask_one};
use crate::coordinator::ledger::{list_unfinished, unfinished_in};
use crate::document::version::NodeId;
use crate::ports::host::{Host, Instant, TimerKind};
use crate::protocol::gossip::PeerStatus;
use crate::protocol::message::{Reply, Request};

const POLL: Duration = Duration::from_millis(100);
/// The least time that nodes get to answer, so that even a timeout of zero can find them in sync.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

/// Waits up to `timeout` until earlier writes are delivered and no documents are moving. Returns
/// whether that happened.
pub async fn await_sync(host: &impl Host, timeout: Duration) -> bool {
    let deadline = host.now().saturating_add(timeout);
    loop {
        let before = host.cluster();
        if await_delivery(host, deadline.saturating_sub(host.now())).await.is_err()
            || !await_merges(host, deadline).await
        {
            return false;
        }
        // Delivery is not enough while the placement changes, because new replicas get their
        // documents from the move, not from an outbox.
        if before.target().is_none()
            && !before.awaits_removal()
            && host.cluster().placement_epoch == before.placement_epoch
        {
            return before.check_member().is_ok();
        }
        if host.now() >= deadline {
            return false;
        }
        host.sleep(POLL).await;
    }
}

/// Waits until every member has merged or dropped what it had staged when it first answered.
async fn await_merges(host: &impl Host, deadline: Instant) -> bool {
    let mut awaited = BTreeMap::<NodeId, BTreeSet<TxnId>>::new();
    let request = list_unfinished();
    loop {
        let cluster = host.cluster();
        let mut nodes = cluster.member_ids();
        nodes.retain(|node| awaited.get(node).is_none_or(|txns| !txns.is_empty()));
        if nodes.is_empty() || !cluster.has_locks() {
            return true;
        }
        let outcomes = ask_each(host, &cluster, &nodes, &request, patience(host, deadline)).await;
        for (&node, outcome) in nodes.iter().zip(outcomes) {
            if let Some(records) = outcome.ok().and_then(unfinished_in) {
                let staged = records.into_iter().filter(|(_, record)| record.parts > 0);
                let staged: BTreeSet<TxnId> = staged.map(|(txn, _)| txn).collect();
                awaited
                    .entry(node)
                    .or_insert_with(|| staged.clone())
                    .retain(|it| staged.contains(it));
            }
        }
        if nodes.iter().all(|node| awaited.get(node).is_some_and(BTreeSet::is_empty)) {
            return true;
        } else if host.now() >= deadline {
            return false;
        }
        host.sleep(POLL).await;
    }
}

fn patience(host: &impl Host, deadline: Instant) -> Duration {
    let least = host.scaled(TimerKind::Patience, LEAST_PATIENCE);
    deadline.saturating_sub(host.now()).max(least).min(host.timeout())
}

/// Waits until every member has the same state and has delivered all that it owed when it first
/// answered. Later writes do not prolong the wait. On timeout, returns the members still awaited.
pub async fn await_delivery(host: &impl Host, timeout: Duration) -> Result<(), Vec<NodeId>> {
    let deadline = host.now().saturating_add(timeout);
    let mut waiting = BTreeMap::<NodeId, Option<u64>>::new();
    let mut listed = BTreeSet::new();
    loop {
        // This node may learn only now of a member that joined earlier.
        let cluster = host.cluster();
        let unlisted = cluster.member_ids().into_iter().filter(|&node| listed.insert(node));
        waiting.extend(unlisted.map(|node| (node, None)));
        waiting.retain(|&node, _| cluster.member(node).is_some());
        let nodes: Vec<NodeId> = waiting.keys().copied().collect();
        let patience = patience(host, deadline);
        for (node, outcome) in
            nodes.iter().zip(ask_each(host, &cluster, &nodes, &Request::Backlog, patience).await)
        {
            let (Ok(Reply::Backlog(backlog)), Some(newest_then)) = (outcome, waiting.get_mut(node))
            else {
                continue;
            };
            if backlog
                .is_none_or(|backlog| backlog.oldest > *newest_then.get_or_insert(backlog.newest))
            {
                waiting.remove(node);
            }
        }
        if waiting.is_empty() {
            return Ok(());
        }
        if host.now() >= deadline {
            return Err(waiting.into_keys().collect());
        }
        host.sleep(POLL).await;
    }
}

/// What this node's gossip knows of the others.
pub async fn peer_statuses(host: &impl Host) -> Result<Vec<PeerStatus>, Error> {
    let cluster = &host.cluster();
    if cluster.is_alone() || cluster.check_member().is_err() {
        return Ok(Vec::new());
    }
    let peers = |reply| if let Reply::Peers(peers) = reply { Some(peers) } else { None };
    ask_one(host, cluster, cluster.me, "list the nodes", &Request::Peers, peers).await
}
