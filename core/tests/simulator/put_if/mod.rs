//! Random runs in which clients race with `put_if` to claim, swap and delete a few documents.
//!
//! Each put writes a number of its own and nothing patches, so a number stands for a version.
//!
//! At feature level 1 a `put_if` is decided by votes, and later under a lock. So a run is at either
//! level, or goes from one to the other.

mod check;
mod scripts;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::quorum::Level;
use ring_core::document::json::Json;

use crate::extension::releases;
use crate::history::fields::{BASE_FIELD, to_fields};
use crate::history::{CoveragePoint, DocumentId, Promise, Tick};
use crate::scenario::{endure, tidy_up};
use crate::scripts::upgrades::upgrade_all;
use crate::suite::Suite;
use crate::users::calls::{self, Calls, Ending};
use crate::world::World;
use crate::world::plan::{Plan, Sabotage};
use crate::world::rng::Rng;

/// After this many calls a document is left alone, since the search for a linearization takes
/// exponential time.
const MOST_CALLS: usize = 24;
const DOCUMENTS_AT_ONCE: usize = 3;
/// Clients wake together this often, and go for the same document.
const BEAT: Duration = Duration::from_millis(400);

/// None for a document that is absent.
type Value = Option<u64>;

#[derive(Debug)]
enum Action {
    Read(Value),
    PutIf {
        expected: Value,
        new: Value,
        /// Another document that the transaction puts.
        companion: Option<DocumentId>,
        ending: Ending,
    },
}

#[derive(Debug)]
struct Call {
    began: Tick,
    ended: Tick,
    action: Action,
}

#[derive(Default)]
struct Arena {
    /// The documents in play, with how many calls have begun on each.
    current: [Option<(DocumentId, usize)>; DOCUMENTS_AT_ONCE],
    calls: Vec<(DocumentId, Call)>,
}

fn content(number: u64) -> String {
    format!(r#"{{"{BASE_FIELD}": {number}}}"#)
}

fn value_of(content: Option<&Json>) -> Value {
    Some(to_fields(content?)[BASE_FIELD])
}

fn run(seed: u64, sabotage: Option<Sabotage>) -> Rc<World> {
    let rng = Rng::new(seed);
    let world = World::with_plan(Plan::without_rewrites(&rng, sabotage), rng);
    let (staged, arena) = (world.clone(), Rc::new(RefCell::default()));
    let (begins_old, is_upgraded) = match sabotage {
        Some(Sabotage::BallotsAreNotSaved | Sabotage::BallotsAreKept) => (true, false),
        Some(_) => (false, false),
        None => world.rng.pick(&[(false, false), (true, false), (true, true)]),
    };
    if begins_old {
        world.nodes.iter().for_each(|node| releases::install_old(&world, node));
    }
    world.run(async move {
        if is_upgraded {
            staged.executor.spawn(None, upgrade_all(staged.clone()));
        }
        let client = || Client { world: staged.clone(), arena: arena.clone() }.run();
        let has_converged = endure(&staged, client).await;
        if has_converged && !staged.plan.bad_clocks {
            tidy_up(&staged).await;
        }
        check::all(&staged, arena.take().calls, has_converged);
    });
    world
}

struct Client {
    world: Rc<World>,
    arena: Rc<RefCell<Arena>>,
}

impl Client {
    async fn run(self) {
        let (world, rng) = (&self.world, &self.world.rng);
        let beat = if world.plan.is_leisurely { 3 * BEAT } else { BEAT };
        while !world.users_have_left.get() {
            let next = world.executor.now().div_duration_f64(beat) as u32 + 1;
            if rng.chance(0.1) {
                world.await_purge(4 * beat).await;
            } else {
                let spread = rng.millis(0..rng.pick(&[2, 30, 300]));
                world
                    .executor
                    .sleep((beat * next).saturating_sub(world.executor.now()) + spread)
                    .await;
            }
            if let (Some(node), Some(id)) = (world.any_server(), self.document(next as usize)) {
                self.act(node, id).await;
            }
        }
    }

    fn document(&self, beat: usize) -> Option<DocumentId> {
        let current = &mut self.arena.borrow_mut().current[beat % DOCUMENTS_AT_ONCE];
        if current.is_none_or(|(_, calls)| calls >= MOST_CALLS) {
            *current = Some((calls::new_id(&self.world)?, 0));
        }
        let (id, calls) = current.as_mut()?;
        *calls += 2;
        Some(*id)
    }

    async fn act(&self, node: usize, id: DocumentId) {
        let rng = &self.world.rng;
        let is_claim = rng.chance(0.2);
        let seen = if is_claim { Some((None, None)) } else { self.read(node, id).await };
        if let Some((expected, version)) = seen.filter(|_| is_claim || rng.chance(0.8)) {
            self.put_if(node, id, expected, version).await;
        }
    }

    async fn read(&self, node: usize, id: DocumentId) -> Option<(Value, Option<String>)> {
        let began = self.world.executor.serial();
        let (content, version) = calls::get(&self.world, node, Level::Quorum, id).await?;
        let found = value_of(content.as_ref());
        self.record(node, id, began, Action::Read(found));
        Some((found, version))
    }

    async fn put_if(&self, node: usize, id: DocumentId, expected: Value, version: Option<String>) {
        let (world, rng) = (&self.world, &self.world.rng);
        let began = world.executor.serial();
        let new = rng.chance(if expected.is_some() { 0.6 } else { 0.95 }).then_some(began);
        let companion = calls::new_id(world).filter(|_| rng.chance(0.3));
        let statements = async move |calls: &mut Calls| {
            if let Some(other) = companion {
                calls.put(other, &content(began)).await?;
            }
            calls.put_if(id, &content(began), version).await?;
            if new.is_none() {
                calls.delete(id).await?;
            }
            Ok(())
        };
        let ending = calls::transact(world, node, rng.pick(world.plan.levels), statements).await;
        self.record(node, id, began, Action::PutIf { expected, new, companion, ending });
    }

    fn record(&self, node: usize, id: DocumentId, began: Tick, action: Action) {
        self.world.note(node, Some(id), format!("{action:?}, since #{began}"));
        let ended = self.world.executor.serial();
        self.arena.borrow_mut().calls.push((id, Call { began, ended, action }));
    }
}

const SUITE: Suite = Suite { scenario: run, default_seeds: 50 };

#[test]
fn put_if_is_linearizable_under_faults() {
    use CoveragePoint::*;
    SUITE.assert_keeps_promises_through(&[
        ClaimWon,
        SwapWon,
        DeleteWon,
        ConditionFailed,
        WonInDoubt,
        LevelRoseUnderFaults,
        TombstonePurged,
        RecordPurged,
        PurgeUnderFaults,
        LeftTidy,
        Crash,
        RepeatedMessage,
        JoinWithData,
        Leave,
        RemovalOfDead,
    ]);
}

#[test]
fn two_winners_are_caught() {
    SUITE.assert_caught(Sabotage::BallotsAreNotSaved, &[Promise::Linearizability]);
}

#[test]
fn a_refused_put_if_that_takes_effect_is_caught() {
    SUITE.assert_caught(Sabotage::DoubtIsReportedAsRefusal, &[Promise::Atomicity]);
}

#[test]
fn a_winner_that_comes_back_after_a_purge_is_caught() {
    SUITE.assert_caught(Sabotage::PurgesUncoverPuts, &[Promise::DeletesStay]);
}

#[test]
fn votes_that_stay_are_caught() {
    SUITE.assert_caught(Sabotage::BallotsAreKept, &[Promise::PurgesHappen]);
}
