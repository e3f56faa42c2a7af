//! Turns unacknowledged outbox entries into hints, and delivers those.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use super::Chores;
use crate::coordinator::gather::{Gather, Spread, done};
use crate::host::{Destination, Host};
use crate::message::{Envelope, Reply, Request, Write};
use crate::outbox::{self, Receipt};
use crate::quorum::Level;
use crate::version::NodeId;

/// Long enough for a half that was locked at its turn to have another.
const RECEIPTS_KEPT_FOR_DRAINS: usize = 4;
const DELIVERY_BYTES: usize = 1 << 20;
/// Just after a drain, when new hints may exist.
const DELIVERY_DELAY: Duration = Duration::from_millis(20);

pub async fn drain_outbox(host: &impl Host, chores: &impl Chores) {
    let mut recent = VecDeque::<HashSet<Receipt>>::new();
    loop {
        host.receive(&[], outbox::next_drain(host.now())).await;
        let cluster = host.cluster();
        let ask = Envelope::new(&cluster, cluster.me, Request::Receipts);
        if let Ok(Reply::Receipts(receipts)) =
            host.call(Destination::Local, ask, host.timeout()).await
        {
            recent.truncate(RECEIPTS_KEPT_FOR_DRAINS - 1);
            recent.push_front(receipts.into_iter().collect());
        }
        let idle = 1 - outbox::active_half(host.now());
        chores.drain_outbox(idle, &|receipt| {
            recent.iter().any(|receipts| receipts.contains(&receipt))
        });
    }
}

pub async fn deliver_hints(host: &impl Host, chores: &impl Chores) {
    loop {
        let mut nodes = chores.hinted_nodes();
        let refresh_at = outbox::next_drain(host.now()) + DELIVERY_DELAY;
        // Nodes take turns, so that one long backlog does not keep the others waiting.
        while !nodes.is_empty() && host.now() < refresh_at {
            for node in std::mem::take(&mut nodes) {
                if !host.suspects(node) && deliver_some(host, chores, node).await {
                    nodes.push(node);
                }
            }
        }
        host.receive(&[], refresh_at).await;
    }
}

/// Returns whether it got anywhere.
async fn deliver_some(host: &impl Host, chores: &impl Chores, node: NodeId) -> bool {
    let hints = chores.hints(node, DELIVERY_BYTES);
    let cluster = host.cluster();
    // Writes to a collection that has since been dropped are for nobody.
    let is_for_node = |write: &Write| {
        cluster
            .placement(write.collection)
            .is_ok_and(|placement| placement.replicas(&write.key).contains(&node))
    };
    let places: Vec<_> = hints.iter().map(|hint| hint.place).collect();
    let share = hints.into_iter().flat_map(|hint| hint.writes).filter(is_for_node);
    // A missing base has its own hint somewhere, and merging does not care which comes first.
    let share: Vec<Write> = share.map(|write| Write { needs_base: None, ..write }).collect();
    if !share.is_empty() {
        let needs = &[Level::One.of(&[node])];
        let gather = Gather {
            cluster: &cluster,
            needs,
            purpose: &String::new,
            spread: Spread::Everyone(None),
        };
        if gather.run(host, |_| Request::Merge(share.clone()), done).await.is_err() {
            return false;
        }
    }
    chores.remove_hints(node, &places);
    !places.is_empty()
}
