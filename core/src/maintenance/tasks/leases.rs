//! Gets and keeps this node's read leases, on the collections that are read here often enough.
//!
//! One task renews the grants, one catches up with their grantors, and one settles the writes that
//! were marked. If any of them falls behind, reads only go to a quorum again.

mod catch_up;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::catch_up::{CatchUp, writers_on};
use crate::cluster::error::Error;
use crate::cluster::lease::{GRANT_TIME, Mark};
use crate::cluster::state::{Cluster, CollectionId};
use crate::coordinator::gather::send;
use crate::coordinator::own_copies;
use crate::coordinator::scan::PAGE_ROWS;
use crate::document::version::NodeId;
use crate::ports::host::Host;
use crate::ports::task_store::TaskStore;
use crate::ports::trust::Trust;
use crate::protocol::leasing::{LeaseReply, LeaseRequest};
use crate::protocol::message::{Reply, Request};

const RENEW_EVERY: Duration = Duration::from_millis(250);
/// How long a catch-up that waits for reads, and a mark, may go without a look.
const POLL: Duration = Duration::from_millis(50);

/// The collections on which this node should hold leases now. Writes go to a node's address, so one
/// that is not found there could miss them.
fn wanted(host: &impl Host, task_store: &impl TaskStore, cluster: &Cluster) -> Vec<CollectionId> {
    let may_hold = host.trust() == Trust::AtHome
        && cluster.has_locks()
        && cluster.check_member().is_ok()
        && cluster.target().is_none()
        && !cluster.awaits_removal();
    let mut wanted = task_store.leases(|table, _| table.wanted(cluster.me));
    wanted.retain(|&it| may_hold && cluster.collection(it).is_ok());
    wanted
}

/// The other nodes that share a slot of the collection with this one.
fn fellow_replicas(cluster: &Cluster, collection: CollectionId) -> BTreeSet<NodeId> {
    let Ok(placement) = cluster.placement(collection) else { return BTreeSet::new() };
    let own = placement.lists().iter().filter(|list| list.contains(&cluster.me));
    own.flatten().copied().filter(|&node| node != cluster.me).collect()
}

pub async fn renew_grants(host: &impl Host, task_store: &impl TaskStore) {
    loop {
        let (cluster, next_turn) = (&host.cluster(), host.now() + RENEW_EVERY);
        let asked_at = task_store.change_leases(|table, now| {
            table.expire(cluster, now);
            now
        });
        let wanted = wanted(host, task_store, cluster).into_iter();
        let mut grantors = BTreeSet::from_iter(wanted.flat_map(|it| fellow_replicas(cluster, it)));
        grantors.retain(|&node| !host.suspects(node));
        let request = Request::Leasing(LeaseRequest::Grant(cluster.me));
        let ask = |node| (send(host, cluster, node, request.clone(), None, GRANT_TIME), node);
        let mut asked = BTreeMap::from_iter(grantors.into_iter().map(ask));
        // A slow answer is still of use, but must not hold up the next turn for too long.
        while !asked.is_empty()
            && let tickets = Vec::from_iter(asked.keys().copied())
            && let Some((ticket, outcome)) = host.receive(&tickets, next_turn + RENEW_EVERY).await
        {
            if let (Some(grantor), Ok(Reply::Leasing(LeaseReply::Granted(Some(generation))))) =
                (asked.remove(&ticket), outcome)
            {
                task_store
                    .change_leases(|it, _| it.take(cluster.me, grantor, generation, asked_at));
            }
        }
        asked.into_keys().for_each(|ticket| host.forget(ticket));
        host.sleep(next_turn.saturating_sub(host.now())).await;
    }
}

/// Collections take turns, so that a large one holds up no other.
pub async fn catch_up(host: &impl Host, task_store: &impl TaskStore) {
    let mut running = BTreeMap::<CollectionId, CatchUp>::new();
    loop {
        let wanted = wanted(host, task_store, &host.cluster());
        running.retain(|collection, _| wanted.contains(collection));
        let mut pause = if wanted.is_empty() { RENEW_EVERY } else { POLL };
        for collection in wanted {
            let earlier = running.remove(&collection).filter(|it| it.may_go_on(host, task_store));
            let Some(mut catch_up) =
                earlier.or_else(|| CatchUp::begin(host, task_store, collection))
            else {
                continue;
            };
            match catch_up.step(host, task_store).await {
                catch_up::Progress::Ended => continue,
                catch_up::Progress::Made => pause = Duration::ZERO,
                catch_up::Progress::None => {}
            }
            running.insert(collection, catch_up);
        }
        host.sleep(pause).await;
    }
}

pub async fn settle_marks(host: &impl Host, task_store: &impl TaskStore) {
    loop {
        let cluster = &host.cluster();
        let wanted = wanted(host, task_store, cluster);
        for &collection in &wanted {
            if settle(host, task_store, cluster, collection).await.is_err() {
                host.sleep(RENEW_EVERY).await;
            }
        }
        host.sleep(if wanted.is_empty() { RENEW_EVERY } else { POLL }).await;
    }
}

async fn settle(
    host: &impl Host,
    task_store: &impl TaskStore,
    cluster: &Cluster,
    collection: CollectionId,
) -> Result<(), Error> {
    let me = cluster.me;
    let mut marks: Vec<Mark> =
        task_store.leases(|it, _| it.marks_of(me, collection).copied().collect());
    if marks.is_empty() {
        return Ok(());
    }
    let writers = writers_on(host, cluster, me).await?;
    marks.retain(|mark| !writers.contains(&mark.writer));
    for marks in marks.chunks(PAGE_ROWS as usize) {
        own_copies::settle(host, collection, marks).await?;
        let numbers = Vec::from_iter(marks.iter().map(|mark| mark.number));
        task_store.change_leases(|table, _| table.unmark(me, collection, &numbers));
    }
    Ok(())
}
