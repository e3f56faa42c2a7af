//! Injects partitions, crashes and bad clocks, as often as the run's plan says.

pub mod disk_clones;
pub mod losses;
pub mod network;
pub mod processes;

use std::rc::Rc;

use crate::checks;
use crate::extension::disk::Disk;
use crate::extension::releases;
use crate::extension::server::Server;
use crate::history::CoveragePoint;
use crate::world::plan::Sabotage;
use crate::world::{Node, WallClock, World};

pub const LONGEST_OUTAGE_MILLIS: u64 = 8000;
const SECOND_MICROS: i64 = 1_000_000;
const YEAR_SECS: i64 = 365 * 86_400;

pub fn start(world: &Rc<World>) {
    if !world.faults_are_on.replace(true) {
        if world.plan.bad_clocks {
            (0..world.nodes.len()).for_each(|node| upset_clock(world, node));
        }
        world.executor.spawn(None, strike(world.clone()));
        if world.plan.upsets_processes {
            world.executor.spawn(None, processes::strike(world.clone()));
        }
    }
}

/// Crashed nodes come back by themselves. Clocks stay wrong, since converging must not need them.
pub fn stop(world: &World) {
    world.faults_are_on.set(false);
    world.cuts.take();
}

async fn strike(world: Rc<World>) {
    while world.faults_are_on.get() {
        let node = world.rng.below(world.nodes.len());
        match world.rng.below(4) {
            0 if world.plan.partitions => partition(&world, node),
            1 if !world.cuts.take().is_empty() => world.note(node, None, "and all others heal"),
            2 if world.plan.crashes => crash(&world, node),
            3 if world.plan.bad_clocks => upset_clock(&world, node),
            _ => {}
        }
        world.executor.sleep(world.rng.millis(0..1000)).await;
        if world.plan.is_leisurely && world.rng.chance(0.3) {
            world.cuts.take();
            world.note(node, None, "and all others are left alone");
            world.executor.sleep(world.rng.millis(0..6000)).await;
        }
    }
}

/// Leaves some node behind just as a new state spreads.
pub fn partition_point(world: &World) {
    if world.fault(world.plan.install_partitions) {
        partition(world, world.rng.below(world.nodes.len()));
    }
}

fn partition(world: &World, node: usize) {
    let (deaf, mute) = world.rng.pick(&[(true, true), (true, false), (false, true)]);
    let from_all = world.rng.chance(0.5);
    for other in world.nodes.iter().filter(|other| other.index != node) {
        if from_all || world.rng.chance(0.5) {
            let cuts = [deaf.then_some((other.index, node)), mute.then_some((node, other.index))];
            world.cuts.borrow_mut().extend(cuts.into_iter().flatten());
        }
    }
    world.note(node, None, format!("is cut off: the cuts are {:?}", world.cuts.borrow()));
}

pub fn correct_clocks(world: &World) {
    for node in &world.nodes {
        node.wall_clock.set(WallClock::Running { ahead_micros: 0 });
        world.note(node.index, None, "has its clock corrected");
    }
}

fn upset_clock(world: &World, node: usize) {
    let clock = if world.rng.chance(0.3) {
        // Sharing a frozen time is what makes the stamps of two nodes tie.
        WallClock::Frozen(world.wall_time(world.rng.below(world.nodes.len())))
    } else {
        let secs = world.rng.pick(&[0, 0, 1, -1, 5, -5, 25, -25, 50, YEAR_SECS, -YEAR_SECS]);
        WallClock::Running { ahead_micros: secs * SECOND_MICROS }
    };
    world.nodes[node].wall_clock.set(clock);
    world.note(node, None, format!("has the clock {clock:?}"));
}

/// For the moments around a commit, which a crash at a random time would seldom hit.
pub async fn crash_point(server: &Server) {
    if server.world.fault(server.world.plan.commit_crashes) {
        crash(&server.world, server.index);
        std::future::pending().await
    }
}

/// For a transaction of the maintenance worker, which cannot wait at a [`crash_point`]. The node
/// may crash before or after its commit, and then commits no other such transaction.
pub fn short_transaction_commits(server: &Server) -> bool {
    let (world, index) = (&server.world, server.index);
    if server.is_crashing.get() {
        return false;
    }
    if world.fault(world.plan.commit_crashes) {
        server.is_crashing.set(true);
        let crashing = world.clone();
        world.executor.spawn(Some(index), async move { crash(&crashing, index) });
        return world.rng.chance(0.5);
    }
    !world.fault(world.plan.commit_faults)
}

/// May crash a node just after its answer has gone out. Any later, a flush could hide that the
/// answer was given before its data was flushed. That is done less often after a routine commit,
/// such as each merge of staged writes, or the node would hardly ever be up.
pub fn crash_before_next_flush(world: &Rc<World>, index: usize, is_routine: bool) {
    if world.plan.crashes && world.fault(if is_routine { 0.005 } else { 0.2 }) {
        let crashing = world.clone();
        world.executor.spawn(Some(index), async move {
            crashing.executor.sleep(crashing.rng.millis(0..20)).await;
            crash(&crashing, index);
        });
    }
}

/// False if it was down already.
pub fn halt(world: &World, index: usize) -> bool {
    let node = &world.nodes[index];
    let was_up = node.server.take().is_some();
    world.executor.kill(|owner| owner == Some(index));
    world.executor.thaw(index);
    let mut unflushed = node.unflushed.take();
    if !unflushed.is_empty() {
        let lost = node.disk.replace(unflushed.swap_remove(world.rng.below(unflushed.len())));
        world.note(index, None, "loses what it had not flushed");
        checks::disks::recovered(world, node, &lost);
    }
    was_up
}

/// Starts the machine again on another disk.
pub fn swap_disk(world: &Rc<World>, node: &Node, disk: Disk) {
    halt(world, node.index);
    let old = node.disk.replace(disk);
    releases::fit_to_disk(world, node);
    if node.disk_clone.take().is_none() {
        world.note_gone(&old, old.copies.keys().copied());
        world.note_votes_gone(&old);
    }
    Server::start(world, node.index);
}

fn crash(world: &Rc<World>, index: usize) {
    let node = &world.nodes[index];
    if !halt(world, index) {
        return;
    }
    world.note(index, None, "crashes");
    world.history().count(CoveragePoint::Crash);
    if world.is_sabotaged(Sabotage::CrashLosesCopies) {
        node.disk.borrow_mut().copies.clear();
    }
    let outage = world.rng.millis(0..world.rng.pick(&[20, 300, 1000, LONGEST_OUTAGE_MILLIS]));
    let restarting = world.clone();
    world.executor.spawn(None, async move {
        restarting.executor.sleep(outage).await;
        restarting.note(index, None, "starts");
        Server::start(&restarting, index);
    });
}
