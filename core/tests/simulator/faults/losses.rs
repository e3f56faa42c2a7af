//! Nodes that die, are cut off for good, are restored or are cloned, and the operator who deals
//! with them.
//!
//! The next loss waits until the last has been made up for. So a write at quorum never loses more
//! than one of its two or more copies, and the checks need no exceptions.

use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::change::ChangeKind;
use ring_core::cluster::state::{Cluster, State};
use ring_core::control::changes;
use ring_core::document::version::NodeId;

use super::{disk_clones, swap_disk};
use crate::extension::disk::Disk;
use crate::history::{CoveragePoint, Promise};
use crate::users::operator::{join, report};
use crate::world::{Node, World};

pub const POLL: Duration = Duration::from_millis(100);
/// How long a node may take to fence itself once faults have stopped. A node that crashed just
/// before is back well within this.
const LONGEST_UNFENCED: Duration = Duration::from_secs(60);

pub async fn run(world: Rc<World>) {
    loop {
        world.executor.sleep(world.rng.millis(0..3000)).await;
        if world.users_have_left.get() {
            return;
        }
        let Some(latest) = world.latest() else { continue };
        let joiner = latest.joiner().filter(|_| world.rng.chance(0.5));
        let id = joiner.unwrap_or_else(|| world.rng.pick(&latest.member_ids()));
        let Some(victim) = world.node_of(id).filter(|_| can_lose(&world, id)) else { continue };
        victim.is_reserved.set(true);
        match world.rng.below(if world.plan.promotes_standbys { 8 } else { 4 }) {
            0 => {
                world.note(victim.index, None, "loses its disk");
                swap_disk(&world, victim, Disk::blank());
                dismiss(&world, victim, id, CoveragePoint::RemovalOfDead).await;
            }
            1 => exile(&world, victim, id).await,
            2 => {
                if disk_clones::restore(&world, victim, id).await {
                    dismiss(&world, victim, id, CoveragePoint::RemovalOfDead).await;
                }
            }
            3 => disk_clones::clone(&world, victim, id).await,
            _ => disk_clones::promote_standby(&world, victim, id).await,
        }
        victim.is_reserved.set(false);
    }
}

/// A majority of voters must be left, even if a leave that has begun takes effect.
pub fn can_lose(world: &World, id: NodeId) -> bool {
    let latest = latest(world);
    let survivors = latest.member_ids().into_iter().filter(|&node| node != id);
    let states = survivors.filter_map(|node| Some(world.node_of(node)?.cluster()));
    let best_known = states.filter(|state| state.id == latest.id).max_by_key(|state| state.epoch);
    let is_leaving =
        |node| latest.change.as_ref().is_some_and(|it| it.kind == ChangeKind::Leave(node));
    let staying = latest.voters().into_iter().filter(|&node| !is_leaving(node)).count();
    staying >= 3
        && best_known.is_some_and(|known| !is_one_of_two_voters(&known, id))
        && latest.member(id).is_some()
        && !latest.is_rereplicating()
}

/// Survivors who have yet to hear of a third voter cannot find out without the second. That is the
/// manual's case for `force_new_cluster`.
pub fn is_one_of_two_voters(known: &State, id: NodeId) -> bool {
    matches!(known.voters()[..], [one, other] if one == id || other == id)
}

pub fn latest(world: &World) -> Rc<Cluster> {
    world.latest().expect("the cluster was founded")
}

/// Cuts a node off for good. It goes on serving its clients, at times along with a second node that
/// does not hear of the removal either.
async fn exile(world: &Rc<World>, victim: &Node, id: NodeId) {
    world.exiles.borrow_mut().insert(victim.index);
    if latest(world).voters().len() >= 5 && latest(world).change.is_none() {
        let (world, friend) = (world.clone(), world.rng.below(world.nodes.len()));
        if world.exiles.borrow_mut().insert(friend) {
            world.clone().executor.spawn(None, async move {
                world.executor.sleep(world.rng.millis(0..5000)).await;
                world.exiles.borrow_mut().remove(&friend);
            });
        }
    }
    world.note(victim.index, None, format!("is in exile: {:?}", world.exiles.borrow()));
    dismiss(world, victim, id, CoveragePoint::RemovalOfCutOff).await;
    world.executor.sleep(world.rng.millis(0..2000)).await;
    world.exiles.take();
    if await_fence(world, victim, || false).await {
        world.history().count(CoveragePoint::RemovedFenced);
    }
}

/// Whether it stopped taking itself for a member, before it was excused from having to.
pub async fn await_fence(world: &World, node: &Node, is_excused: impl Fn() -> bool) -> bool {
    let is_out = || node.cluster().check_member().is_err();
    let mut deadline = world.executor.now() + LONGEST_UNFENCED;
    while !is_out() && !is_excused() {
        if world.faults_are_on.get() {
            deadline = world.executor.now() + LONGEST_UNFENCED;
        } else if world.executor.now() > deadline {
            world.broke(Promise::Fencing, None, format!("{} is never fenced", node.name));
            break;
        }
        let news = world.installed.until(|| (is_out() || is_excused()).then_some(()));
        world.executor.before(world.executor.now() + POLL, news).await;
    }
    is_out()
}

/// Removes the member, or replaces it by its own machine or by one that is outside.
async fn dismiss(world: &World, victim: &Node, id: NodeId, coverage_point: CoveragePoint) {
    if latest(world).joiner() == Some(id) {
        world.history().count(CoveragePoint::JoinerLost);
    }
    while latest(world).member(id).is_some() {
        let (node, name) = (&world.nodes[world.rng.below(world.nodes.len())], victim.name.clone());
        if node.is_member() {
            let remove = async move |host| {
                let removed = changes::remove(&host, &name).await.map(drop);
                report(&host, &format!("removes {name}"), &removed);
                removed.is_ok()
            };
            if world.rng.chance(0.5) && world.session(node.index, remove).await == Some(true) {
                world.history().count(coverage_point);
                if !world.cuts.borrow().is_empty() {
                    world.history().count(CoveragePoint::RemovalDuringCut);
                }
            }
        } else {
            world.session(node.index, async move |host| join(&host, Some(&name)).await).await;
        }
        world.executor.sleep(world.rng.millis(0..300)).await;
    }
}
