//! Keeps the cluster's state the same on all nodes, and finishes changes that their authors left.

use std::time::Duration;

use crate::cluster::state::Cluster;
use crate::control::agree::change_state;
use crate::coordinator::own_node::install_here;
use crate::ports::host::{Destination, Host};
use crate::ports::task_store::TaskStore;
use crate::protocol::message::{Envelope, Failure, Reply, Request};

const SPREAD_INTERVAL: Duration = Duration::from_millis(250);
/// An author that is alive finishes its change well within this.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);

/// Swaps states with one of the peers that gossip shows at another epoch.
pub async fn spread(host: &impl Host) {
    loop {
        let cluster = host.cluster();
        let ask = Envelope::new(&cluster, cluster.me, Request::Peers);
        if let Ok(Reply::Peers(mut peers)) =
            host.call(Destination::Local, ask, host.timeout()).await
        {
            peers.retain(|peer| peer.epoch != cluster.epoch && peer.takes_a_state());
            if let Some(peer) = peers.get(host.random() as usize % peers.len().max(1)) {
                let install = Envelope::new(
                    &cluster,
                    peer.node,
                    Request::Install(Box::new(cluster.state.clone())),
                );
                let outcome =
                    host.call(Destination::of(&cluster, peer.node), install, host.timeout()).await;
                if let Err(Failure::Ahead(later)) = outcome
                    && cluster.is_followed_by(&later)
                {
                    // The next round tries again.
                    let _ = install_here(host, &Cluster::new(cluster.me, *later)).await;
                }
            }
        }
        host.sleep(SPREAD_INTERVAL).await;
    }
}

/// An accepted state that nobody saw chosen would otherwise take effect with the next change,
/// however much later that is.
pub async fn finish_abandoned_changes(host: &impl Host, task_store: &impl TaskStore) {
    let mut vote_before = None;
    loop {
        host.sleep(ABANDONED_AFTER).await;
        // Failures are left to the next round.
        let vote = task_store.open_vote();
        if vote.is_some() && vote == vote_before {
            // An empty change outvotes a value that only a minority has, and so ends the matter.
            let epoch = host.cluster().epoch;
            let _ =
                change_state(host, |state| Ok((state.epoch == epoch).then(|| state.next(|_| {}))))
                    .await;
        }
        vote_before = vote;
    }
}
