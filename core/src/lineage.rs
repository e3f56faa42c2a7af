//! Finds out that a node was started from a backup or as a clone, and so lacks writes that it has
//! acknowledged.
//!
//! A node keeps a count for each of its runs, and raises it durably when asked after it has written.
//! Each peer remembers the last such mark that it got by dialling the node's address. A node that is
//! shown a mark of its own which its disk does not have is not the node that gave it. Neither is one
//! that finds another run of itself at its own address.
//!
//! It then fences itself by taking an id that no member has. To all others it is a stranger from then
//! on, and to itself a node that was removed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::coordinator::agree::ask_self;
use crate::coordinator::gather::ask_each_with;
use crate::host::{Destination, Host};
use crate::keeper::Chores;
use crate::message::{Envelope, Failure, Outcome, Reply, Request};
use crate::state::Cluster;
use crate::store::Store;
use crate::version::NodeId;

const INTERVAL: Duration = Duration::from_secs(1);
/// How many peers a node asks as it starts, and then in each interval.
const PEERS_ASKED: [usize; 2] = [8, 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// Random.
    pub run: u64,
    pub count: u64,
}

/// The keeper's answer to [`Request::Vouch`].
pub fn vouch(
    store: &impl Store,
    cluster: &Cluster,
    asker: NodeId,
    remembered: Option<Mark>,
) -> Outcome {
    if remembered.is_some_and(|mark| lacks(store, mark)) {
        return fence(store, cluster);
    }
    Ok(Reply::Vouch { own: store.own_mark(), askers: store.mark_of(asker) })
}

pub fn lacks(store: &impl Store, mark: Mark) -> bool {
    store.count_of_run(mark.run) < Some(mark.count)
}

pub fn fence(store: &impl Store, cluster: &Cluster) -> Outcome {
    if cluster.check_member().is_ok() {
        store.install(cluster.me.fenced(), cluster);
    }
    Err(Failure::Restored)
}

pub async fn run(host: &impl Host, chores: &impl Chores) {
    let run = host.random();
    while !chores.begin_run(run) {
        host.sleep(INTERVAL).await;
    }
    let mut is_at_home = host.cluster().is_alone();
    for turn in 0u64.. {
        let cluster = host.cluster();
        if !cluster.is_alone() && cluster.check_member().is_ok() {
            let mut peers: Vec<NodeId> = cluster.peers().map(|peer| peer.id).collect();
            // As it starts, a node has no opinion of its peers yet.
            peers.retain(|&peer| turn == 0 || !host.suspects(peer));
            peers.sort_by_cached_key(|_| host.random());
            peers.truncate(PEERS_ASKED[usize::from(turn > 0)]);
            swap_marks(host, chores, &cluster, &peers).await;
            // Once is enough: an original that starts later gives marks which its clone lacks.
            if !is_at_home && (turn == 0 || turn.is_power_of_two()) {
                match run_at_home(host, &cluster).await {
                    // If this fails, a later turn finds the same.
                    Some(other) if other != run => {
                        drop(ask_self(host, &cluster, &Request::Fence).await)
                    }
                    found => is_at_home = found.is_some(),
                }
            }
        }
        host.sleep(INTERVAL).await;
    }
}

async fn swap_marks(host: &impl Host, chores: &impl Chores, cluster: &Cluster, peers: &[NodeId]) {
    let request = |peer| Request::Vouch(cluster.me, chores.mark_of(peer));
    for (&peer, outcome) in
        peers.iter().zip(ask_each_with(host, cluster, peers, request, INTERVAL).await)
    {
        if let Ok(Reply::Vouch { own, askers }) = outcome {
            own.into_iter().for_each(|mark| chores.remember(cluster.id, peer, mark));
            if askers.is_some_and(|mark| chores.lacks(mark)) {
                let _ = ask_self(host, cluster, &Request::Fence).await;
            }
        }
    }
}

async fn run_at_home(host: &impl Host, cluster: &Cluster) -> Option<u64> {
    let address = cluster.member(cluster.me)?.address.clone()?;
    let question = Envelope::new(cluster, cluster.me, Request::Vouch(cluster.me, None));
    match host.call(Destination::Peer(address), question, INTERVAL).await {
        Ok(Reply::Vouch { own, .. }) => Some(own?.run),
        _ => None,
    }
}
