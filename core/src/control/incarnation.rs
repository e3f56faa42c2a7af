//! Detects that a node was started from a backup or as a clone, and so lacks writes that it has
//! acknowledged. The maintenance worker runs this, and `replica::fencing` is the answering side.
//!
//! A node keeps a counter for each incarnation, and raises it durably when asked after it has
//! written. Each peer remembers the last counter that it got by dialling the node's address. A node
//! is not the original if it is shown a counter of its own that its disk lacks, or finds another
//! incarnation of itself at its own address. It then fences itself by taking an id that no member
//! has: others treat it as a stranger, and it treats itself as removed.
//!
//! A snapshot that was rolled back leaves no sign on the disk, so after every start a node has to
//! earn [`Trust`]. A node that can tell that it runs on a copy must also catch up: see
//! `maintenance::catch_up`.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use crate::cluster::state::Cluster;
use crate::coordinator::gather::ask_each_with;
use crate::coordinator::own_node::ask_self;
use crate::document::version::NodeId;
use crate::ports::host::{Destination, Host};
use crate::ports::task_store::{Task, TaskStore};
use crate::ports::trust::Trust;
use crate::protocol::message::{Envelope, Reply, Request};

const INTERVAL: Duration = Duration::from_secs(1);
const INTERVAL_UNTIL_VOUCHED: Duration = Duration::from_millis(250);
const PEERS_ASKED_UNTIL_VOUCHED: usize = 8;
const PEERS_ASKED: usize = 2;

/// Runs `task`, but pauses it while this node is catching up or is not found at its own address.
/// The task would otherwise base its decisions on a disk that is missing writes.
pub async fn unless_away(host: &impl Host, mut task: Task<'_>) {
    let is_away =
        || matches!(host.trust(), Trust::CatchingUp | Trust::Vouched) && !host.cluster().is_alone();
    loop {
        let has_ended = poll_fn(|context| match is_away() {
            true => Poll::Ready(false),
            false => task.as_mut().poll(context).map(|()| true),
        });
        if has_ended.await {
            return;
        }
        host.sleep(INTERVAL_UNTIL_VOUCHED).await;
    }
}

/// Begins an incarnation, then keeps comparing counters with peers, and raises this node's trust or
/// fences it accordingly. Never returns.
pub async fn run(host: &impl Host, task_store: &impl TaskStore) {
    let incarnation = host.random();
    while !task_store.begin_incarnation(incarnation) {
        host.sleep(INTERVAL).await;
    }
    let mut is_at_home = host.cluster().is_alone();
    for turn in 0u64.. {
        let (cluster, is_vouched) = (host.cluster(), host.trust() >= Trust::Vouched);
        if cluster.is_alone() {
            task_store.raise_trust(Trust::AtHome);
        } else if cluster.check_member().is_ok() {
            let mut peers: Vec<NodeId> = cluster.peers().map(|peer| peer.id).collect();
            // Until it is vouched for, a node has no basis for suspicion, and asks any peer.
            peers.retain(|&peer| !is_vouched || !host.suspects(peer));
            peers.sort_by_cached_key(|_| host.random());
            peers.truncate(if is_vouched { PEERS_ASKED } else { PEERS_ASKED_UNTIL_VOUCHED });
            let mut earned = exchange_counters(host, task_store, &cluster, &peers).await;
            // Finding this incarnation at its address once is enough. If this is a clone whose
            // original starts later, the original hands out counters that this disk lacks.
            if !is_at_home && (host.trust() < Trust::AtHome || turn.is_power_of_two()) {
                match incarnation_at_home(host, &cluster).await {
                    Some(other) if other != incarnation => earned = None,
                    found => is_at_home = found.is_some(),
                }
            }
            let is_copy = if is_vouched { Some(false) } else { task_store.is_copy() };
            match earned {
                // Whether this disk is a copy is not known yet. The next turn asks again.
                Some(_) if is_copy.is_none() => {}
                Some(_) if is_copy == Some(true) => task_store.raise_trust(Trust::CatchingUp),
                Some(Trust::Vouched) if is_at_home => task_store.raise_trust(Trust::AtHome),
                Some(trust) => task_store.raise_trust(trust),
                // If fencing fails, a later turn finds the same evidence and tries again.
                None => drop(ask_self(host, &cluster, &Request::Fence).await),
            }
        }
        let is_vouched = host.trust() >= Trust::Vouched;
        host.sleep(if is_vouched { INTERVAL } else { INTERVAL_UNTIL_VOUCHED }).await;
    }
}

/// Swaps incarnation counters with `peers`, and returns the trust that this earns. `None` if a peer
/// remembers a counter that this disk lacks.
async fn exchange_counters(
    host: &impl Host,
    task_store: &impl TaskStore,
    cluster: &Cluster,
    peers: &[NodeId],
) -> Option<Trust> {
    let request = |peer| Request::Vouch(cluster.me, task_store.incarnation_counter_of(peer));
    let mut earned = Trust::Isolated;
    for (&peer, outcome) in
        peers.iter().zip(ask_each_with(host, cluster, peers, request, patience(host)).await)
    {
        if let Ok(Reply::Vouch { own, askers }) = outcome {
            own.into_iter().for_each(|counter| task_store.remember(cluster.id, peer, counter));
            match askers.map_or(Some(false), |counter| task_store.lacks(counter)) {
                Some(true) => return None,
                Some(false) => earned = Trust::Vouched,
                None => {}
            }
        }
    }
    Some(earned)
}

/// The incarnation that answers at this node's own address, if any does.
async fn incarnation_at_home(host: &impl Host, cluster: &Cluster) -> Option<u64> {
    let address = cluster.member(cluster.me)?.address.clone()?;
    let question = Envelope::new(cluster, cluster.me, Request::Vouch(cluster.me, None));
    match host.call(Destination::Peer(address), question, patience(host)).await {
        Ok(Reply::Vouch { own, .. }) => Some(own?.incarnation),
        _ => None,
    }
}

/// How long to wait for an answer. The first check waits long, so that a slow peer is not taken for
/// one that is down. It stays under half the timeout, because a client's request may have to wait
/// for both the peers and the node's own address, and must still have time left.
fn patience(host: &impl Host) -> Duration {
    if host.trust() == Trust::Unchecked { host.timeout().mul_f64(0.4) } else { INTERVAL }
}
