//! Runs with two feature levels: machines begin with the earlier release, and are upgraded one at a
//! time.
//!
//! The users, the faults and the checks are those of any run. `releases` plays the earlier release.

use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::layout::Copies;
use ring_core::cluster::quorum::Level;
use ring_core::control::{changes, membership};

use super::scripted::{A_WHILE, ScriptedCluster, violations_in};
use crate::checks;
use crate::extension::disk::Disk;
use crate::extension::releases;
use crate::extension::server::Server;
use crate::faults::disk_clones::{DiskClone, impersonate, knows_better};
use crate::faults::losses::{POLL, await_fence};
use crate::faults::{halt, swap_disk};
use crate::history::{CoveragePoint, Promise};
use crate::scenario::{self, await_condition, await_no_change};
use crate::suite::Suite;
use crate::world::World;
use crate::world::plan::{Plan, Sabotage};
use crate::world::rng::Rng;

const SUITE: Suite = Suite { scenario: run, default_seeds: 40 };
/// From its restart until `ALTER EXTENSION UPDATE`, a node serves nobody.
const LONGEST_RESTART_MILLIS: u64 = 500;

fn run(seed: u64, sabotage: Option<Sabotage>) -> Rc<World> {
    let world = World::new(seed, sabotage);
    for node in &world.nodes {
        if node.index < world.plan.nodes || world.rng.chance(0.7) {
            releases::install_old(&world, node);
        }
    }
    let staged = world.clone();
    world.run(async move {
        let upgrades = staged.executor.spawn(None, upgrade_all(staged.clone()));
        scenario::direct(staged.clone()).await;
        upgrades.join().await;
        if !has_risen_within(&staged, A_WHILE).await {
            staged.broke(Promise::LevelRises, None, "all are upgraded, to no effect".into());
        }
    });
    checks::history(&world.plan, &mut world.history());
    world
}

pub async fn upgrade_all(world: Rc<World>) {
    let is_in_use = || !world.history().documents.is_empty() || world.users_have_left.get();
    await_condition(&world, POLL, Duration::MAX / 2, is_in_use).await;
    let mut order = Vec::from_iter(0..world.nodes.len());
    order.sort_by_cached_key(|_| world.rng.any());
    // Sometimes the spares are upgraded last, and then try to join a cluster whose level has risen.
    if world.rng.chance(0.5) {
        order.sort_by_key(|&index| index >= world.plan.nodes);
    }
    let longest_pause = world.plan.busy_time().as_millis() as u64 / order.len() as u64;
    for index in order {
        if !world.users_have_left.get() {
            world.executor.sleep(world.rng.millis(0..longest_pause)).await;
        }
        if world.nodes[index].is_old()
            && world.nodes[index].is_member()
            && world.faults_are_on.get()
        {
            world.history().count(CoveragePoint::UpgradeUnderFaults);
        }
        upgrade(&world, index).await;
    }
    let is_over = || !world.faults_are_on.get();
    await_condition(&world, POLL, A_WHILE, || is_over() || has_risen(&world)).await;
    if !is_over() {
        world.history().count(CoveragePoint::LevelRoseUnderFaults);
    }
}

pub async fn upgrade(world: &Rc<World>, index: usize) {
    halt(world, index);
    releases::open_disk(world, &world.nodes[index]);
    releases::install_new(world, &world.nodes[index]);
    world.executor.sleep(world.rng.millis(0..LONGEST_RESTART_MILLIS)).await;
    Server::start(world, index);
}

fn has_risen(world: &World) -> bool {
    let is_in_latest = |id| world.latest().is_some_and(|latest| latest.member(id).is_some());
    let mut members = world.members().map(|node| node.cluster()).filter(|it| is_in_latest(it.me));
    members.all(|cluster| cluster.level == FeatureLevel::NEWEST)
}

async fn has_risen_within(world: &World, limit: Duration) -> bool {
    await_condition(world, POLL, limit, || has_risen(world)).await;
    has_risen(world)
}

#[test]
fn the_promises_hold_through_a_rolling_upgrade() {
    use CoveragePoint::*;
    SUITE.assert_keeps_promises_through(&[
        UpgradeUnderFaults,
        LevelRoseUnderFaults,
        OldNodeRefused,
    ]);
}

#[test]
fn an_old_node_that_passes_for_a_new_one_is_caught() {
    let promises = [Promise::OldNodesUnderstand, Promise::LevelWaitsForAll];
    SUITE.assert_caught(Sabotage::OldNodesPassForNew, &promises);
}

#[test]
fn a_level_that_never_rises_is_caught() {
    SUITE.assert_caught(Sabotage::NewNodesPassForOld, &[Promise::LevelRises]);
}

/// Three members and a spare, all of the earlier release.
fn play(script: impl AsyncFnOnce(&ScriptedCluster) + 'static) {
    let rng = Rng::new(0);
    let world = World::with_plan(Plan { spares: 1, ..Plan::calm(&rng, 3) }, rng);
    world.nodes.iter().for_each(|node| releases::install_old(&world, node));
    let violations = violations_in(world, Copies::Anywhere(3), script);
    assert!(violations.is_empty(), "{violations:#?}");
}

async fn upgrade_members(world: &Rc<World>) {
    for index in 0..3 {
        upgrade(world, index).await;
    }
}

#[test]
fn a_member_that_is_away_holds_the_level_back_though_it_is_upgraded() {
    play(async |scripted| {
        let world = &scripted.world;
        world.exiles.replace([2].into());
        upgrade_members(world).await;
        world.executor.sleep(A_WHILE).await;
        assert_eq!(world.latest().unwrap().level, FeatureLevel::V1);
        world.exiles.take();
        assert!(has_risen_within(world, A_WHILE).await);
    });
}

#[test]
fn a_new_node_joins_a_cluster_of_the_earlier_release_and_takes_its_level() {
    play(async |scripted| {
        let (world, id) = (&scripted.world, scripted.held_by(&[0, 1, 2]));
        upgrade(world, 3).await;
        swap_disk(world, &world.nodes[3], Disk::blank());
        assert_eq!(world.nodes[3].cluster().level, FeatureLevel::NEWEST);
        scripted.join().await;
        await_no_change(world).await;
        assert_eq!(world.nodes[3].cluster().level, FeatureLevel::V1);
        assert!(scripted.put(3, Level::All, id).await);
    });
}

#[test]
fn an_old_node_is_told_why_it_cannot_join_and_can_once_it_is_upgraded() {
    play(async |scripted| {
        let world = &scripted.world;
        upgrade_members(world).await;
        assert!(has_risen_within(world, A_WHILE).await);
        let (seeds, candidate) = ([world.nodes[0].address.clone()], world.nodes[3].candidate());
        let join = async move |host| membership::join(&host, &seeds, &candidate, None).await;
        let refusal = world.session(3, join).await.unwrap().unwrap_err().to_string();
        assert!(refusal.contains("feature level 2, which this node cannot run"), "{refusal}");
        upgrade(world, 3).await;
        world.executor.sleep(A_WHILE).await;
        scripted.join().await;
        await_no_change(world).await;
    });
}

#[test]
fn a_backup_that_returns_under_the_earlier_release_serves_no_quorum_and_is_fenced() {
    play(async |scripted| {
        let (world, id) = (&scripted.world, scripted.held_by(&[0, 1, 2]));
        let victim = &world.nodes[2];
        let backup = victim.disk.borrow().clone();
        upgrade_members(world).await;
        assert!(has_risen_within(world, A_WHILE).await);
        await_condition(world, POLL, A_WHILE, || knows_better(&world.nodes[0], &backup)).await;

        victim.release.set(FeatureLevel::V1);
        impersonate(world, victim, DiskClone::Backup, backup);
        assert_eq!(scripted.get(2, Level::Quorum, id).await, None);
        assert!(await_fence(world, victim, || false).await);
        swap_disk(world, victim, Disk::blank());
        scripted.remove(2).await;
        await_no_change(world).await;
    });
}

/// Removes the third node, which must be away, and upgrades the others until the level rises.
async fn remove_and_rise(world: &Rc<World>) {
    let name = world.nodes[2].name.clone();
    let remove = async move |host| changes::remove(&host, &name).await;
    world.session(0, remove).await.unwrap().unwrap();
    for index in 0..2 {
        upgrade(world, index).await;
    }
    assert!(has_risen_within(world, A_WHILE).await);
    world.executor.sleep(A_WHILE).await;
    assert!(world.nodes[2].is_member());
}

#[test]
fn an_old_node_that_was_removed_while_down_takes_no_write_after_the_level_has_risen() {
    play(async |scripted| {
        let (world, id) = (&scripted.world, scripted.held_by(&[0, 1, 2]));
        halt(world, 2);
        remove_and_rise(world).await;
        Server::start(world, 2);
        assert!(!scripted.put(2, Level::One, id).await);
        assert!(await_fence(world, &world.nodes[2], || false).await);
    });
}

#[test]
fn an_old_node_that_was_removed_while_cut_off_is_fenced_after_the_level_has_risen() {
    play(async |scripted| {
        let (world, id) = (&scripted.world, scripted.held_by(&[0, 1, 2]));
        world.exiles.replace([2].into());
        remove_and_rise(world).await;
        world.exiles.take();
        await_condition(world, POLL, A_WHILE, || !world.nodes[2].is_member()).await;
        assert!(!world.nodes[2].is_member());
        assert!(!scripted.put(2, Level::One, id).await);
    });
}
