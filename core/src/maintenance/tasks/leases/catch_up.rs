//! Turns grants into a lease on one collection.
//!
//! From its grant on, a grantor names this node to every write. What it took before must be found
//! here too, and what this node took before must be settled. So the catch-up waits for the writes that
//! are under way, repairs this node's slots with all replicas that are up, and has the grants of the
//! others revoked. Only `leases` calls this.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::fellow_replicas;
use crate::cluster::error::Error;
use crate::cluster::lease::CatchUpId;
use crate::cluster::state::{Cluster, CollectionId};
use crate::cluster::transaction::TxnId;
use crate::coordinator::gather::{ask_one, revoke};
use crate::coordinator::ledger::{list_unfinished, unfinished_in};
use crate::document::token::SLOTS;
use crate::document::version::NodeId;
use crate::maintenance::Pace;
use crate::maintenance::repair::Comparison;
use crate::ports::host::{Host, Instant};
use crate::ports::task_store::TaskStore;
use crate::protocol::leasing::{LeaseReply, LeaseRequest};
use crate::protocol::message::{Reply, Request};

const PURPOSE: &str = "get a read lease";
/// The reads that began a catch-up pay for this many steps of its repair, which are taken with no rest.
/// That is enough for some 100,000 copies. Further reads pay for each further step, so a large
/// collection that is seldom read costs little.
const FREE_STEPS: u32 = 16;
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(super) struct CatchUp {
    cluster: Rc<Cluster>,
    collection: CollectionId,
    id: CatchUpId,
    grantors: Vec<NodeId>,
    /// This node and the grantors, until each has finished what it had begun before the grants.
    unfinished: Vec<(NodeId, Earlier)>,
    comparison: Comparison,
    steps: u32,
    /// The replicas that some step of the repair went without.
    left_out: BTreeSet<NodeId>,
    retry_at: Instant,
}

/// What is awaited on a node, once it has been listed. A writer may stage a write, so those come first.
enum Earlier {
    Writers(Option<BTreeSet<u64>>),
    Staged(Option<BTreeSet<TxnId>>),
}

pub(super) enum Progress {
    None,
    Made,
    Ended,
}

impl CatchUp {
    pub fn begin(
        host: &impl Host,
        task_store: &impl TaskStore,
        collection: CollectionId,
    ) -> Option<CatchUp> {
        let cluster = host.cluster();
        let (me, placement) = (cluster.me, cluster.placement(collection).ok()?);
        if !task_store.leases(|table, now| table.needs_catch_up(me, collection, now)) {
            return None;
        }
        let (id, mut grantors) = task_store.change_leases(|table, now| {
            table
                .pay_for_step(me, collection)
                .then(|| table.begin_catch_up(&cluster, collection, now))?
        })?;
        let fellows = fellow_replicas(&cluster, collection);
        grantors.retain(|node| fellows.contains(node));
        let unfinished =
            grantors.iter().chain([&me]).map(|&it| (it, Earlier::Writers(None))).collect();
        let is_own =
            |&slot: &usize| placement.lists()[placement.list_of_slot()[slot]].contains(&me);
        let comparison =
            Comparison::new(collection, (0..SLOTS).filter(is_own), task_store.policy());
        let (steps, left_out, retry_at) = Default::default();
        Some(CatchUp {
            cluster,
            collection,
            id,
            grantors,
            unfinished,
            comparison,
            steps,
            left_out,
            retry_at,
        })
    }

    /// If not, it could give no lease, or would wait for a grantor that is gone.
    pub fn may_go_on(&self, host: &impl Host, task_store: &impl TaskStore) -> bool {
        let CatchUp { cluster, collection, id, grantors, .. } = self;
        host.cluster().is_placed_like(cluster)
            && task_store
                .leases(|it, now| it.may_go_on(cluster.me, *collection, *id, grantors, now))
    }

    pub async fn step(&mut self, host: &impl Host, task_store: &impl TaskStore) -> Progress {
        if host.now() < self.retry_at {
            return Progress::None;
        }
        self.try_step(host, task_store).await.unwrap_or_else(|_| {
            self.retry_at = host.now() + RETRY_AFTER;
            Progress::None
        })
    }

    async fn try_step(
        &mut self,
        host: &impl Host,
        task_store: &impl TaskStore,
    ) -> Result<Progress, Error> {
        let (cluster, collection) = (&host.cluster(), self.collection);
        let mut still = Vec::new();
        for (node, earlier) in &mut self.unfinished {
            still.extend((!earlier.is_over(host, cluster, *node).await?).then_some(*node));
        }
        self.unfinished.retain(|(node, _)| still.contains(node));
        let is_free = self.steps < FREE_STEPS;
        if !still.is_empty()
            || !(is_free
                || task_store.change_leases(|it, _| it.pay_for_step(cluster.me, collection)))
        {
            return Ok(Progress::None);
        }
        self.steps += 1;
        let mut absent = Vec::from_iter(fellow_replicas(cluster, collection));
        absent.retain(|&node| host.suspects(node) && !self.grantors.contains(&node));
        self.left_out.extend(&absent);
        self.comparison.follow(task_store.policy());
        if self
            .comparison
            .step(host, &absent, if is_free { Pace::AT_ONCE } else { Pace::BRISK })
            .await?
        {
            return Ok(Progress::Made);
        }
        // This comes last, so that a later lease of theirs begins with what the repair has brought.
        let grantors = [&self.grantors[..], &[cluster.me]].concat();
        revoke(host, cluster, &grantors, &Vec::from_iter(self.left_out.iter().copied())).await?;
        task_store.change_leases(|table, _| table.end_catch_up(cluster.me, collection, self.id));
        Ok(Progress::Ended)
    }
}

impl Earlier {
    async fn is_over(
        &mut self,
        host: &impl Host,
        cluster: &Cluster,
        node: NodeId,
    ) -> Result<bool, Error> {
        if let Earlier::Writers(awaited) = self
            && are_gone(awaited, writers_on(host, cluster, node).await?)
        {
            *self = Earlier::Staged(None);
        }
        let Earlier::Staged(awaited) = self else { return Ok(false) };
        let records =
            ask_one(host, cluster, node, PURPOSE, &list_unfinished(), unfinished_in).await?;
        let staged = records.into_iter().filter(|(_, record)| record.parts > 0);
        Ok(are_gone(awaited, staged.map(|(txn, _)| txn).collect()))
    }
}

/// Whether none is `present` of those that were at the first call.
fn are_gone<T: Ord + Clone>(awaited: &mut Option<BTreeSet<T>>, present: BTreeSet<T>) -> bool {
    let awaited = awaited.get_or_insert_with(|| present.clone());
    awaited.retain(|it| present.contains(it));
    awaited.is_empty()
}

pub(super) async fn writers_on(
    host: &impl Host,
    cluster: &Cluster,
    node: NodeId,
) -> Result<BTreeSet<u64>, Error> {
    let accept =
        |reply| if let Reply::Leasing(LeaseReply::Writers(all)) = reply { Some(all) } else { None };
    let request = &Request::Leasing(LeaseRequest::Writers);
    Ok(BTreeSet::from_iter(ask_one(host, cluster, node, PURPOSE, request, accept).await?))
}
