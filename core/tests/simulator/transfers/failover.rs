//! Runs in which one node dies under load, with the default `ring.timeout`. Every row must take a
//! write through every other node soon afterwards.

use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::quorum::Level;

use super::scripts::Stage;
use super::teller::Statement::Update;
use crate::extension::server::Server;
use crate::faults::halt;
use crate::faults::processes::{freeze, thaw};
use crate::history::{CoveragePoint, Fate, Promise};
use crate::suite::Suite;
use crate::world::World;
use crate::world::plan::{Plan, Sabotage};
use crate::world::rng::Rng;

const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const ROWS: usize = 6;

fn run(seed: u64, sabotage: Option<Sabotage>) -> Rc<World> {
    let rng = Rng::new(seed);
    let plan =
        Plan { timeout: DEFAULT_TIMEOUT, sabotage, ..Plan::calm(&rng, rng.pick(&[3, 3, 5])) };
    Stage::play_in(World::with_plan(plan, rng), 3, async |stage| {
        let (world, rng) = (stage.world(), &stage.world().rng);
        let mut rows = Vec::new();
        while rows.len() < ROWS {
            rows.push(stage.any_row().await);
        }
        let clients = Vec::from_iter((0..2 * world.nodes.len()).map(|client| {
            let (stage, rows) = (stage.clone(), rows.clone());
            world.executor.spawn(None, async move {
                let world = stage.world();
                while !world.users_have_left.get() {
                    // In the order of the rows, since a deadlock would pause them too.
                    let first = world.rng.below(ROWS - 1);
                    let second = first + 1 + world.rng.below(ROWS - 1 - first);
                    let transfer = [Update(rows[first], -1), Update(rows[second], 1)];
                    stage.transact(client / 2, Level::Quorum, &transfer).await;
                    world.executor.sleep(world.rng.millis(0..200)).await;
                }
            })
        }));
        world.executor.sleep(rng.millis(100..400)).await;

        let (victim, is_silent) = (rng.below(world.nodes.len()), rng.chance(0.5));
        if is_silent {
            freeze(world, victim);
        } else {
            halt(world, victim);
            world.note(victim, None, "dies");
            world.history().count(CoveragePoint::Crash);
        }
        world.users_have_left.set(true);
        let died_at = world.executor.now();
        let survivors = (0..world.nodes.len()).filter(|&node| node != victim);
        let probes = survivors.flat_map(|node| rows.iter().map(move |&row| (node, row)));
        for probe in Vec::from_iter(probes.map(|(node, row)| {
            let stage = stage.clone();
            world.executor.spawn(None, async move {
                let pause = || stage.world().executor.now() - died_at;
                while pause() < 10 * LONGEST_PAUSE {
                    let outcome = stage.transact(node, Level::Quorum, &[Update(row, 0)]).await;
                    if outcome.is_some_and(|it| matches!(it.fate, Fate::Acknowledged(_))) {
                        break;
                    }
                }
                if pause() > LONGEST_PAUSE {
                    let what = format!("node {node} resumes {:?} after {victim} died", pause());
                    stage.world().broke(Promise::Progress, Some(row), what);
                }
            })
        })) {
            probe.join().await;
        }
        thaw(world, victim);
        Server::start(world, victim);
        for client in clients {
            client.join().await;
        }
    })
}

#[test]
fn requests_resume_within_two_seconds_of_a_nodes_death() {
    use CoveragePoint::*;
    let suite = Suite { scenario: run, default_seeds: 30 };
    suite.assert_keeps_promises_through(&[Crash, Freeze, LocksLost, RecoveredAsCommit]);
}
