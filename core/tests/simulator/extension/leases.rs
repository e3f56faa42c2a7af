//! A server's read leases, the clock that times them, and the reads that rely on them.

use std::collections::BTreeMap;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::lease::{GRANT_TIME, LeaseTable, LeaseTime};
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::CollectionId;
use ring_core::coordinator::documents::DocumentTarget;
use ring_core::coordinator::own_copies::{self, settle_for_all};
use ring_core::document::json::Json;
use ring_core::document::key::Key;
use ring_core::ports::host::Host;
use ring_core::ports::leases::LeaseMemory;

use super::row_locks::RowLocks;
use super::server::{Backend, Server};
use super::transaction::Transaction;
use crate::history::CoveragePoint;
use crate::world::plan::Sabotage;
use crate::world::{Node, World};

/// The slowest and the fastest clock differ by just under the tenth that leases allow for.
pub const CLOCK_RATES: [f64; 3] = [0.953, 1.0, 1.048];

fn lease_time(world: &World, node: &Node) -> LeaseTime {
    node.booted_for.get() + world.executor.now().mul_f64(node.clock_rate.get())
}

/// Changes a clock's rate without making it jump.
pub fn set_clock_rate(world: &World, node: &Node, rate: f64) {
    let time = lease_time(world, node);
    node.clock_rate.set(rate);
    node.booted_for.set(time - world.executor.now().mul_f64(rate));
}

pub fn at_start(world: &World, node: &Node) -> Box<LeaseTable> {
    let skipped =
        if world.is_sabotaged(Sabotage::GrantsAreForgotten) { GRANT_TIME } else { Duration::ZERO };
    Box::new(LeaseTable::new(lease_time(world, node) - skipped, world.rng.any()))
}

impl LeaseMemory for Server {
    fn leases<T>(&self, read: impl FnOnce(&LeaseTable, LeaseTime) -> T) -> T {
        read(&self.leases.borrow(), lease_time(&self.world, self.node()))
    }

    fn change_leases<T>(&self, change: impl FnOnce(&mut LeaseTable, LeaseTime) -> T) -> T {
        let (table, cluster) = (&mut *self.leases.borrow_mut(), self.node().cluster());
        let result = change(table, lease_time(&self.world, self.node()));
        if self.world.is_sabotaged(Sabotage::MergesAreNotMarked) {
            for collection in table.wanted(cluster.me) {
                let marks =
                    Vec::from_iter(table.marks_of(cluster.me, collection).map(|it| it.number));
                table.unmark(cluster.me, collection, &marks);
            }
        }
        if self.world.is_sabotaged(Sabotage::TearsAreNotCounted) {
            table.tears = 0;
        }
        result
    }
}

/// Stands for the many reads that a lease takes, which the checks would take too long to judge.
pub async fn demand(host: Backend) {
    loop {
        host.sleep(Duration::from_millis(300)).await;
        let cluster = host.cluster();
        for collection in
            cluster.users_collections().filter(|_| host.server.node().is_read_often.get())
        {
            host.server.change_leases(|table, now| table.demand(cluster.me, collection.id, now));
        }
    }
}

/// Runs a user's read, as the extension does.
pub async fn relying<T>(host: &Backend, locks: &RowLocks, read: impl Future<Output = T>) -> T {
    host.relies_on_leases.set(!locks.core.has_asked());
    let result = read.await;
    host.relies_on_leases.set(false);
    result
}

/// As `ring.get` does, or else a scan for the id.
pub async fn get(
    target: DocumentTarget<'_, Backend>,
    locks: &RowLocks,
) -> Result<Option<Json>, Error> {
    let (host, id) = (target.host, (target.collection, target.key));
    let own = || {
        let copy = host.server.node().disk.borrow().copies.get(&id).cloned();
        copy.filter(|it| it.versions.is_visible(host.wall_clock())).map(|it| it.content)
    };
    let read = async {
        if host.server.world.rng.chance(0.5)
            && let Some(content) = target.read_own_copy(&Transaction::begin(&host.server), own)
        {
            if host.expects_lease(host.cluster().me, id.0) {
                host.server.world.history().count(CoveragePoint::OwnCopyUnderLease);
            }
            return Ok(content);
        }
        target.get().await
    };
    relying(host, locks, read).await
}

/// As a local plan does: the visible copies under one snapshot, if it is admitted.
pub async fn snapshot(
    host: &Backend,
    locks: &RowLocks,
    collection: CollectionId,
    level: Level,
) -> Option<BTreeMap<Key, Json>> {
    let (world, store) = (&host.server.world, || Transaction::begin(&host.server));
    let take = async || {
        // The process may stand still at any point.
        host.failpoint("snapshot").await;
        host.sleep(world.rng.millis(0..world.rng.pick(&[1, 1, 30]))).await;
        // A real plan has its heap locked, so no drop can empty that under it.
        host.cluster().collection(collection).ok()?;
        let rows = BTreeMap::from_iter(host.server.node().disk.borrow().copies.iter().filter_map(
            |(&(of, key), copy)| {
                let is_shown = of == collection && copy.versions.is_visible(host.wall_clock());
                is_shown.then(|| (key, copy.content.clone()))
            },
        ));
        host.sleep(world.rng.millis(0..3)).await;
        Some(rows)
    };
    let is_leased = host.expects_lease(host.cluster().me, collection);
    let read =
        async { own_copies::snapshot(host, &store(), &[collection], level, false, take).await };
    let (rows, unsettled) = relying(host, locks, read).await?;
    let marks = unsettled.concat();
    if !marks.is_empty() {
        settle_for_all(host, &store(), collection, &marks).await.ok()?;
        world.history().count(CoveragePoint::SnapshotAfterSettling);
    }
    if is_leased {
        world.history().count(CoveragePoint::SnapshotUnderLease);
    }
    Some(rows)
}
