//! Two tasks of the maintenance worker that make all nodes converge on one cluster state. One
//! spreads the latest state, and the other finishes changes that their proposers abandoned.
//!
//! A node takes a peer's state only if that follows its own, so its state never goes back.

use std::time::Duration;

use crate::cluster::state::Cluster;
use crate::control::agree::change_state;
use crate::coordinator::own_node::install_here;
use crate::ports::host::{Destination, Host};
use crate::ports::task_store::TaskStore;
use crate::protocol::message::{Envelope, Failure, Reply, Request};

const SPREAD_INTERVAL: Duration = Duration::from_millis(250);
/// A proposer that is alive finishes its change well within this time.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);

/// Repeatedly picks a peer that gossip shows at another epoch, and brings whichever of the two
/// nodes is behind up to date.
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
                    // If this fails, the next turn of the loop tries again.
                    let _ = install_here(host, &Cluster::new(cluster.me, *later)).await;
                }
            }
        }
        host.sleep(SPREAD_INTERVAL).await;
    }
}

/// Settles a Paxos vote of this node that stays open. An accepted state that nobody saw chosen
/// would otherwise take effect with the next change, however much later that is.
pub async fn finish_abandoned_changes(host: &impl Host, task_store: &impl TaskStore) {
    let mut vote_before = None;
    loop {
        host.sleep(ABANDONED_AFTER).await;
        // A failure below is left to the next turn of the loop.
        let vote = task_store.open_vote();
        if vote.is_some() && vote == vote_before {
            // Proposing an empty change closes the vote: either Paxos completes the accepted state,
            // or the empty change outvotes a state that only a minority has.
            let epoch = host.cluster().epoch;
            let _ =
                change_state(host, |state| Ok((state.epoch == epoch).then(|| state.next(|_| {}))))
                    .await;
        }
        vote_before = vote;
    }
}
