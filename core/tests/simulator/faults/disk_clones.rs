//! Machines that are started from a backup or as a clone.
//!
//! They run like any node, and nothing keeps them from the others. The operator only does what the
//! manual asks: a backup is not started, or left running, among nodes that cannot tell that it is
//! out of date.

use std::rc::Rc;
use std::time::Duration;

use ring_core::control::agree::change_state;
use ring_core::document::version::NodeId;
use ring_core::ports::host::Host;
use ring_core::protocol::incarnation::IncarnationCounter;

use super::losses::{POLL, await_fence, can_lose, latest};
use super::{halt, swap_disk};
use crate::extension::disk::Disk;
use crate::extension::server::{Backend, Server};
use crate::history::{CoveragePoint, Promise};
use crate::scenario::await_condition;
use crate::world::{Node, World};

const LONGEST_BACKUP_AGE: Duration = Duration::from_secs(10);
const LONGEST_LAG_MILLIS: u64 = 300;
const LONGEST_WAIT_FOR_SPARE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DiskClone {
    /// In its node's place.
    Backup,
    /// At another address, while the original goes on.
    Clone,
}

pub fn impersonate(world: &Rc<World>, node: &Node, kind: DiskClone, disk: Disk) {
    world.note(node.index, None, format!("starts as a {kind:?}"));
    swap_disk(world, node, disk);
    node.disk_clone.set(Some(kind));
}

/// Whether `peer` remembers an incarnation counter that the backup lacks.
pub fn knows_better(peer: &Node, backup: &Disk) -> bool {
    let is_in_backup = |counter: IncarnationCounter| {
        backup
            .incarnations
            .iter()
            .any(|it| it.incarnation == counter.incarnation && it.count >= counter.count)
    };
    peer.disk
        .borrow()
        .incarnation_counter_of(backup.cluster.me)
        .is_some_and(|counter| !is_in_backup(counter))
}

/// Returns whether it did restore the node, which is then out for good.
pub async fn restore(world: &Rc<World>, victim: &Node, id: NodeId) -> bool {
    let backup = victim.disk.borrow().clone();
    // One that is alone, or the last replica of something, serves its clients without asking
    // anybody.
    if backup.cluster.is_alone() || backup.cluster.awaits_removal() {
        return false;
    }
    let is_seen_through = || {
        let may_meet = |peer: &&Node| {
            let its = peer.cluster();
            (its.id == backup.cluster.id && its.me != id)
                && (peer.is_member() || backup.cluster.member(its.me).is_some())
        };
        let mut peers = world.nodes.iter().filter(may_meet).filter(|it| it.index != victim.index);
        peers.clone().any(|peer| latest(world).member(peer.cluster().me).is_some())
            && peers.all(|peer| knows_better(peer, &backup))
    };
    await_condition(world, POLL, LONGEST_BACKUP_AGE, is_seen_through).await;
    if !is_seen_through() || !can_lose(world, id) || world.users_have_left.get() {
        return false;
    }
    impersonate(world, victim, DiskClone::Backup, backup.clone());
    see_out(world, victim, CoveragePoint::BackupFenced, || !is_seen_through()).await;
    true
}

/// As `swap_disk`, for a node that can tell that its disk is a copy, and stays a member.
pub fn start_from_copy(world: &Rc<World>, index: usize, mut copy: Disk) {
    copy.is_copy = true;
    halt(world, index);
    world.note(index, None, "starts from a copy");
    world.nodes[index].disk.replace(copy);
    Server::start(world, index);
}

/// Puts a standby in the node's place, which lacks its last commits, and waits until it has caught
/// up. It does nothing if a peer may have heard of those commits, since that would fence the node.
pub async fn promote_standby(world: &Rc<World>, victim: &Node, id: NodeId) {
    let copy = victim.disk.borrow().clone();
    world.executor.sleep(world.rng.millis(0..LONGEST_LAG_MILLIS)).await;
    let is_unnoticed = |disk: &Disk| {
        disk.incarnations == copy.incarnations && disk.cluster.state == copy.cluster.state
    };
    if is_unnoticed(&victim.disk.borrow()) && can_lose(world, id) && latest(world).change.is_none()
    {
        start_from_copy(world, victim.index, copy);
        while victim.disk.borrow().is_copy && victim.is_member() {
            world.executor.sleep(POLL).await;
        }
        world.history().count(CoveragePoint::StandbyCaughtUp);
    }
}

pub async fn clone(world: &Rc<World>, original: &Node, id: NodeId) {
    let is_unused =
        |node: &&Node| !node.is_member() && latest(world).member_named(&node.name).is_err();
    let Some(spare) = world.nodes.iter().find(is_unused) else { return };
    // A join that is in doubt may yet make the machine a member, and then its disk would count.
    spare.is_reserved.set(true);
    halt(world, spare.index);
    Server::start(world, spare.index);
    let epoch = latest(world).epoch;
    await_condition(world, POLL, LONGEST_WAIT_FOR_SPARE, || latest(world).epoch > epoch).await;
    let is_worth_cloning = original.is_member() && can_lose(world, id);
    if latest(world).epoch > epoch && is_unused(&spare) && is_worth_cloning {
        let disk = original.disk.borrow().clone();
        impersonate(world, spare, DiskClone::Clone, disk);
        if world.plan.partitions && world.fault(0.5) {
            // Cut off from its original, the clone cannot detect at its start that it is one.
            world.cuts.borrow_mut().insert((spare.index, original.index));
        }
        see_out(world, spare, CoveragePoint::CloneFenced, || latest(world).member(id).is_none())
            .await;
    }
    spare.is_reserved.set(false);
}

/// Keeps using a backup or clone until it fences itself. If it has no way to detect what it is, its
/// disk is wiped.
async fn see_out(
    world: &Rc<World>,
    node: &Node,
    coverage_point: CoveragePoint,
    is_excused: impl Fn() -> bool,
) {
    let (used, index) = (world.clone(), node.index);
    world.executor.spawn(None, async move {
        while used.nodes[index].disk_clone.get().is_some() {
            used.session(index, declare).await;
            used.executor.sleep(used.rng.millis(0..300)).await;
        }
    });
    if !await_fence(world, node, is_excused).await {
        return swap_disk(world, node, Disk::blank());
    }
    node.disk_clone.take();
    // Otherwise it has only heard that the node which it took itself for was removed.
    if node.cluster().unfenced_me() != node.cluster().me {
        world.history().count(coverage_point);
    }
}

/// Tries to change the state from a backup or clone. Success is a violation, since it would mean a
/// second vote under one node's id.
pub async fn declare(host: Backend) {
    let epoch = host.cluster().epoch;
    let mut has_proposed = false;
    let declared = change_state(&host, |state| {
        has_proposed |= state.epoch == epoch;
        Ok((state.epoch == epoch).then(|| state.next(|_| {})))
    });
    if declared.await.is_ok() && has_proposed {
        let what = format!("{} changed the state as a disk clone", host.server.node().name);
        host.server.world.broke(Promise::Fencing, None, what);
    }
}
