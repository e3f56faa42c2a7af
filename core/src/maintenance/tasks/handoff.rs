//! Hinted handoff: turns unacknowledged outbox entries into hints, and delivers the hints. The
//! maintenance worker runs both tasks.
//!
//! An owed write leaves the outbox only with a receipt, or in the transaction that makes it a hint
//! or a record of dropped hints. Otherwise the GC watermark could pass a write that a replica still
//! lacks.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use crate::cluster::quorum::Level;
use crate::coordinator::gather::{Fanout, Gather, done};
use crate::coordinator::replicate::share;
use crate::document::version::NodeId;
use crate::ports::host::{Destination, Host, TimerKind};
use crate::ports::outbox::OutboxTables;
use crate::ports::task_store::{Hint, Task, TaskStore};
use crate::protocol::copies::Write;
use crate::protocol::message::{Envelope, Reply, Request};
use crate::protocol::outbox::Receipt;
use crate::transport::router::MOST_RECEIPTS;

/// The pause between a swap of the outbox's halves and the drain, which lets the last
/// acknowledgements arrive. The same pause comes between the drain and the next swap.
const HALF_TURN: Duration = Duration::from_millis(500);
/// Receipts are kept for several drains, because one can arrive a turn before its entry is in the
/// outbox, and each half is drained only every other turn.
const RECEIPTS_KEPT_FOR_DRAINS: usize = 3;
const DELIVERY_BYTES: usize = 1 << 20;
/// A delivery is one transaction on the receiver, which takes several locks for each collection.
const COLLECTIONS_PER_DELIVERY: usize = 32;
const LOOK_FOR_HINTS_EVERY: Duration = Duration::from_millis(500);
const LONGEST_DELIVERY: Duration = Duration::from_secs(600);

pub async fn drain_outbox(host: &impl Host, task_store: &impl TaskStore) {
    let mut recent = VecDeque::from([HashSet::<Receipt>::new()]);
    loop {
        host.sleep(host.scaled(TimerKind::Period, HALF_TURN)).await;
        let cluster = host.cluster();
        let ask = Envelope::new(&cluster, cluster.me, Request::Receipts);
        if let Ok(Reply::Receipts(receipts)) =
            host.call(Destination::Local, ask, host.timeout()).await
            && recent[0].len() < MOST_RECEIPTS
        {
            recent[0].extend(receipts);
        }
        let delivered = |receipt: &Receipt| recent.iter().any(|it| it.contains(receipt));
        let is_drained = task_store.with_outbox("drain the outbox", |outbox| {
            let is_drained = drain_idle_half(outbox, delivered);
            outbox.measure();
            is_drained
        });
        if is_drained == Some(true) {
            recent.truncate(RECEIPTS_KEPT_FOR_DRAINS - 1);
            recent.push_front(HashSet::new());
            host.sleep(host.scaled(TimerKind::Period, HALF_TURN)).await;
            task_store.swap_halves();
        }
    }
}

/// Empties the idle half of the outbox, and leaves a hint, or a record of dropped hints, for each
/// owed entry that is not `delivered`. Returns false, with nothing done, while a transaction is
/// still appending to that half.
fn drain_idle_half(outbox: &impl OutboxTables, delivered: impl Fn(&Receipt) -> bool) -> bool {
    let half = 1 - outbox.active_half();
    if outbox.is_empty(half) {
        return true;
    }
    if !outbox.try_lock(half) {
        return false;
    }
    let undelivered = outbox.owed(half).into_iter().filter(|owed| !delivered(&owed.receipt));
    let (hints, dropped): (Vec<_>, Vec<_>) = undelivered.partition(|owed| owed.has_writes);
    if !hints.is_empty() {
        outbox.add_hints(half, hints);
    }
    if !dropped.is_empty() {
        outbox.add_dropped_hints(half, dropped);
    }
    outbox.truncate(half);
    true
}

/// The nodes that have hints waiting. Hints for a node that the cluster state no longer names
/// cannot be delivered, and are freed once no other hints are left.
fn hinted_nodes(outbox: &impl OutboxTables, host: &impl Host) -> Vec<NodeId> {
    let nodes = outbox.hinted_among(&host.cluster().all_node_ids());
    if nodes.is_empty() {
        outbox.free_hints();
    }
    nodes
}

/// Delivers hints for ever. Each node has a delivery of its own, so a slow node holds up no other.
pub async fn deliver_hints(host: &impl Host, task_store: &impl TaskStore) {
    let mut deliveries = BTreeMap::<NodeId, Task>::new();
    loop {
        let hinted = task_store.with_outbox("read hints", |outbox| hinted_nodes(outbox, host));
        for node in hinted.unwrap_or_default() {
            deliveries.entry(node).or_insert_with(|| Box::pin(deliver_all(host, task_store, node)));
        }
        let mut pause = pin!(host.sleep(host.scaled(TimerKind::Period, LOOK_FOR_HINTS_EVERY)));
        poll_fn(|context| -> Poll<()> {
            deliveries.retain(|_, delivery| delivery.as_mut().poll(context).is_pending());
            pause.as_mut().poll(context)
        })
        .await;
    }
}

async fn deliver_all(host: &impl Host, task_store: &impl TaskStore, node: NodeId) {
    let mut patience = host.timeout();
    loop {
        while host.suspects(node) {
            host.sleep(host.scaled(TimerKind::Period, LOOK_FOR_HINTS_EVERY)).await;
        }
        let (mut hints, began) = (task_store.hints(node, DELIVERY_BYTES), host.now());
        let mut collections = BTreeSet::new();
        hints.retain(|hint| {
            let has_room = collections.len() < COLLECTIONS_PER_DELIVERY;
            collections.extend(hint.writes.iter().map(|write| write.collection));
            has_room
        });
        let places: Vec<_> = hints.iter().map(|hint| hint.place).collect();
        if places.is_empty() {
            return;
        }
        if deliver(host, hints, node, patience).await {
            task_store.remove_hints(node, &places);
            // Yield to the maintenance worker's other tasks, even if nothing had to be sent.
            host.sleep(Duration::from_millis(1)).await;
        } else if host.now() >= began + patience {
            // Each try starts from the first byte, so a slow network needs a longer timeout.
            patience = (2 * patience).min(LONGEST_DELIVERY.max(host.timeout()));
        } else {
            host.sleep(host.scaled(TimerKind::Period, LOOK_FOR_HINTS_EVERY)).await;
        }
    }
}

/// Sends hints to `node`, and returns whether they were acknowledged and may be removed.
async fn deliver(host: &impl Host, hints: Vec<Hint>, node: NodeId, patience: Duration) -> bool {
    let cluster = host.cluster();
    // A write owed to a removed node is discarded, unless no other replica is left to have it.
    let needs_of = |write: &Write| {
        let placement = cluster.placement(write.collection).ok()?;
        if cluster.member(node).is_none() && placement.is_lost(&write.key) {
            return Some(placement.needs(placement.list_of(&write.key), Level::All));
        }
        placement.replicas(&write.key).contains(&node).then(|| vec![Level::One.of(&[node])])
    };
    // Ask for no base: a missing one has its own hint somewhere, and merging works in any order.
    let owed = |write: Write| Some((needs_of(&write)?, Write { needs_base: None, ..write }));
    let writes = hints.into_iter().flat_map(|hint| hint.writes).filter_map(owed);
    let writes: Vec<_> = writes.map(|(needs, write)| (write, needs)).collect();
    let needs = writes.iter().flat_map(|(_, needs)| needs).cloned().collect::<BTreeSet<_>>();
    let gather = Gather {
        cluster: &cluster,
        needs: &Vec::from_iter(needs),
        purpose: &String::new,
        fanout: Fanout::Patiently(patience),
    };
    cluster.check_member().is_ok()
        && gather.run(host, |to| Request::Merge(share(&writes, to)), done).await.is_ok()
}
