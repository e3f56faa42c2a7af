//! Faults of a server that stays up: it freezes, its link restarts, or one process stalls.

use std::rc::Rc;

use super::crash_point;
use crate::extension::link;
use crate::extension::server::Server;
use crate::history::CoveragePoint;
use crate::world::World;

/// Long enough for a failover and a recovery.
const LONGEST_STALL_MILLIS: u64 = 3000;

pub async fn strike(world: Rc<World>) {
    loop {
        world.executor.sleep(world.rng.millis(0..3000)).await;
        if !world.faults_are_on.get() {
            return;
        }
        let node = world.rng.below(world.nodes.len());
        if world.rng.chance(0.5) {
            restart_link(&world, node);
        } else {
            freeze(&world, node);
            world.executor.sleep(world.rng.millis(0..LONGEST_STALL_MILLIS)).await;
            thaw(&world, node);
        }
    }
}

/// Its connections stay open, and nothing answers on them.
pub fn freeze(world: &World, node: usize) {
    world.note(node, None, "freezes");
    world.history().count(CoveragePoint::Freeze);
    world.executor.freeze(node);
}

pub fn thaw(world: &World, node: usize) {
    world.note(node, None, "thaws");
    world.executor.thaw(node);
}

pub fn restart_link(world: &World, node: usize) {
    if let Some(server) = &*world.nodes[node].server.borrow() {
        world.note(node, None, "restarts its link");
        world.history().count(CoveragePoint::LinkRestart);
        link::restart(server);
    }
}

/// Where the core has a failpoint, a script may hold the process, and a random run may stall it.
pub async fn failpoint(server: &Server, name: &str) {
    let world = &server.world;
    let gate = world.gates.borrow().get(&(server.index, name.into())).cloned();
    if let Some(gate) = gate {
        gate.pass().await;
    }
    if world.plan.upsets_processes {
        if world.fault(if name.starts_with("commit") { 0.02 } else { 0.2 }) {
            world.note(server.index, None, format!("stalls at {name}"));
            world.executor.sleep(world.rng.millis(0..LONGEST_STALL_MILLIS)).await;
        }
        crash_point(server).await;
    }
}
