//! Turns unacknowledged outbox entries into hints, and delivers those.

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
use crate::ports::task_store::{Hint, Task, TaskStore};
use crate::protocol::copies::Write;
use crate::protocol::message::{Envelope, Reply, Request};
use crate::protocol::outbox::Receipt;

/// From a swap to the drain, for the last acknowledgements to come, and from there to the next swap.
const HALF_TURN: Duration = Duration::from_millis(500);
/// A receipt can come a turn before its entry's, and the halves are drained in turn.
const RECEIPTS_KEPT_FOR_DRAINS: usize = 3;
/// Past this, while a drain is held up, receipts are dropped and their writes delivered twice.
const MOST_RECEIPTS: usize = 1 << 20;
const DELIVERY_BYTES: usize = 1 << 20;
/// A delivery is one transaction, which takes several locks for each.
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
        if task_store
            .drain_outbox(&|receipt| recent.iter().any(|receipts| receipts.contains(&receipt)))
        {
            recent.truncate(RECEIPTS_KEPT_FOR_DRAINS - 1);
            recent.push_front(HashSet::new());
            host.sleep(host.scaled(TimerKind::Period, HALF_TURN)).await;
            task_store.swap_halves();
        }
    }
}

/// Each node has a delivery of its own, so that a slow one holds up no other.
pub async fn deliver_hints(host: &impl Host, task_store: &impl TaskStore) {
    let mut deliveries = BTreeMap::<NodeId, Task>::new();
    loop {
        for node in task_store.hinted_nodes() {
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
            // Lets the maintenance worker's other work in, also when there was nothing to send.
            host.sleep(Duration::from_millis(1)).await;
        } else if host.now() >= began + patience {
            // Each try starts from the first byte, so over a slow link only a longer one can succeed.
            patience = (2 * patience).min(LONGEST_DELIVERY.max(host.timeout()));
        } else {
            host.sleep(host.scaled(TimerKind::Period, LOOK_FOR_HINTS_EVERY)).await;
        }
    }
}

/// Returns whether the node now has them.
async fn deliver(host: &impl Host, hints: Vec<Hint>, node: NodeId, patience: Duration) -> bool {
    let cluster = host.cluster();
    // What is owed to a removed node is for nobody, unless no other replica is left to have it.
    let needs_of = |write: &Write| {
        let placement = cluster.placement(write.collection).ok()?;
        if cluster.member(node).is_none() && placement.is_lost(&write.key) {
            return Some(placement.needs(placement.list_of(&write.key), Level::All));
        }
        placement.replicas(&write.key).contains(&node).then(|| vec![Level::One.of(&[node])])
    };
    // A missing base has its own hint somewhere, and merging does not care which comes first.
    let owed = |write: Write| Some((needs_of(&write)?, Write { needs_base: None, ..write }));
    let writes = hints.into_iter().flat_map(|hint| hint.writes).filter_map(owed);
    let writes: Vec<_> = writes.map(|(needs, write)| (write, needs)).collect();
    let needs = writes.iter().flat_map(|(_, needs)| needs).cloned().collect::<BTreeSet<_>>();
    let gather = Gather {
        cluster: &cluster,
        needs: &Vec::from_iter(needs),
        purpose: &String::new,
        spread: Fanout::Patiently(patience),
    };
    cluster.check_member().is_ok()
        && gather.run(host, |to| Request::Merge(share(&writes, to)), done).await.is_ok()
}
