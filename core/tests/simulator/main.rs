//! A whole cluster in one thread, in virtual time, running the real core under faults.
//!
//! A seed decides everything in a run, so a failure comes back with:
//!
//! ```text
//! PG_RING_SIM_FIRST_SEED=<seed> PG_RING_SIM_SEEDS=1 cargo test -p ring-core --test simulator promises
//! ```
//!
//! - `server`, `link`, `transaction`, `disk`, `indexes` and `commit` stand in for the extension.
//! - `network`, `faults` and `losses` are what goes wrong, as often as the seed's `plan` says.
//! - `client`, `statements`, `operator`, `mover` and `caretaker` are the users. They and `background` fill
//!   the `history`, in which documents are `fields`.
//! - `scenario` is the course of a run, and `checks` judges it. `scripts` and `moves` are
//!   runs with a set course.

mod background;
mod caretaker;
mod checks;
mod client;
mod commit;
mod dice;
mod disk;
mod executor;
mod faults;
mod fields;
mod history;
mod indexes;
mod link;
mod losses;
mod mover;
mod moves;
mod network;
mod operator;
mod plan;
mod scenario;
mod scripts;
mod server;
mod statements;
mod transaction;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Mutex;
use std::{env, iter, panic, thread};

use history::{Event, Feat, Promise, Violation};
use plan::Sabotage;
use world::World;

const DEFAULT_SEEDS: u64 = 300;
/// Fewer runs than this may miss a kind of event by chance.
const SEEDS_FOR_EVERY_FEAT: u64 = 200;
const SEEDS_TO_CATCH_SABOTAGE: u64 = 500;
const TIMELINE_EVENTS: usize = 40;

fn seeds() -> Range<u64> {
    let setting = |name, default| {
        let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is no number"));
        env::var(name).map_or(default, parse)
    };
    let first = setting("PG_RING_SIM_FIRST_SEED", 0);
    first..first + setting("PG_RING_SIM_SEEDS", DEFAULT_SEEDS)
}

fn run(seed: u64, sabotage: Option<Sabotage>) -> Rc<World> {
    panic::catch_unwind(|| scenario::run(seed, sabotage))
        .unwrap_or_else(|_| panic!("seed {seed} panicked"))
}

/// The violation, with the last events that touched its document or the whole cluster.
fn report(seed: u64, world: &World, violation: &Violation) -> String {
    let Violation { promise, document, tick, what } = violation;
    let history = world.history.borrow();
    let matters = |event: &&Event| event.document.is_none() || event.document == *document;
    let events: Vec<_> = history.timeline.iter().filter(matters).collect();
    // A write is noted when its commit ends, which may be just after others have seen it.
    let end = events.len().min(events.partition_point(|event| event.tick <= *tick) + 3);
    let lines = events[end.saturating_sub(TIMELINE_EVENTS)..end].iter().map(|event| {
        format!("{:9.3}s #{:<6} {}\n", event.at.as_secs_f64(), event.tick, event.text)
    });
    let timeline: String = lines.collect();
    format!("seed {seed} broke {promise:?} at #{tick}: {what}\n{:?}\n{timeline}", world.plan)
}

/// What a run did, and its first broken promise with a report.
type Summary = (BTreeMap<Feat, u64>, Option<(u64, Promise, String)>);

fn summarize(seed: u64) -> Summary {
    let world = run(seed, None);
    let history = world.history.borrow();
    let failure = |broken: &Violation| (seed, broken.promise, report(seed, &world, broken));
    (history.feats.clone(), history.violations.first().map(failure))
}

#[test]
fn the_promises_hold_under_faults() {
    let unplayed = Mutex::new(seeds());
    let next_seed = || unplayed.lock().unwrap().next();
    let summaries: Vec<Summary> = thread::scope(|scope| {
        let play = || iter::from_fn(next_seed).map(summarize).collect::<Vec<_>>();
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let players: Vec<_> = (0..cores).map(|_| scope.spawn(play)).collect();
        players.into_iter().flat_map(|player| player.join().unwrap()).collect()
    });
    let (mut feats, mut failures) = (BTreeMap::<Feat, u64>::new(), Vec::new());
    for (done, failure) in summaries {
        done.into_iter().for_each(|(feat, count)| *feats.entry(feat).or_default() += count);
        failures.extend(failure);
    }
    failures.sort_by_key(|&(seed, ..)| seed);
    if let Some((.., report)) = failures.first() {
        let all: Vec<_> = failures.iter().map(|(seed, promise, _)| (seed, promise)).collect();
        panic!("{report}\nAll seeds that failed: {all:?}");
    }
    println!("seeds {:?}: {feats:?}", seeds());
    if seeds().end - seeds().start >= SEEDS_FOR_EVERY_FEAT {
        assert_eq!(feats.len(), Feat::COUNT, "some things never happened");
    }
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    let timeline = |seed| run(seed, None).history.take().timeline;
    for seed in 0..10 {
        assert!(timeline(seed) == timeline(seed), "seed {seed} gave two histories");
    }
    assert!(timeline(0) != timeline(1));
}

/// For those that few runs show. It only saves time: if it stops working, the search finds another.
fn likely_seed(sabotage: Sabotage) -> Option<u64> {
    match sabotage {
        Sabotage::GraceIsSkipped => Some(28),
        Sabotage::MovesCopyNothing => Some(65),
        Sabotage::StampsIgnoreTheHorizon => Some(70),
        Sabotage::NoPurgeFence => Some(104),
        Sabotage::RemovalsAreFinal => Some(168),
        _ => None,
    }
}

#[track_caller]
fn assert_caught(sabotage: Sabotage, promises: &[Promise]) {
    let mut unbroken = promises.to_vec();
    for seed in likely_seed(sabotage).into_iter().chain(0..SEEDS_TO_CATCH_SABOTAGE) {
        let violations = run(seed, Some(sabotage)).history.take().violations;
        unbroken.retain(|&promise| violations.iter().all(|broken| broken.promise != promise));
        if unbroken.is_empty() {
            return println!("caught by seed {seed}");
        }
    }
    panic!("{sabotage:?} never broke {unbroken:?}");
}

#[test]
fn a_disk_that_loses_acknowledged_writes_is_caught() {
    assert_caught(Sabotage::CrashLosesCopies, &[Promise::Durability, Promise::Completeness]);
}

#[test]
fn a_disk_that_loses_votes_is_caught() {
    assert_caught(Sabotage::VotesAreNotSaved, &[Promise::OneStatePerEpoch]);
}

#[test]
fn a_keeper_that_mends_nothing_is_caught() {
    assert_caught(
        Sabotage::NoHintsAndNoRepair,
        &[Promise::Convergence, Promise::SyncMeansDelivered],
    );
}

#[test]
fn level_one_passed_off_as_quorum_is_caught() {
    let promises = [Promise::Durability, Promise::FreshReads, Promise::LaterWriteWins];
    assert_caught(Sabotage::QuorumMeansOne, &promises);
}

#[test]
fn a_savepoint_that_undoes_nothing_is_caught() {
    let promises = [Promise::Atomicity, Promise::OwnWritesAreSeen];
    assert_caught(Sabotage::RollbackToSavepointDoesNothing, &promises);
}

#[test]
fn a_refused_write_that_takes_effect_is_caught() {
    assert_caught(Sabotage::DoubtIsReportedAsRefusal, &[Promise::Atomicity]);
}

#[test]
fn a_partial_scan_is_caught() {
    assert_caught(Sabotage::RangesEndEarly, &[Promise::Completeness]);
}

#[test]
fn two_writes_with_one_version_are_caught() {
    assert_caught(Sabotage::SerialsRestartAtZero, &[Promise::UniqueVersions]);
}

#[test]
fn a_purge_without_its_fence_is_caught() {
    assert_caught(Sabotage::NoPurgeFence, &[Promise::DeletesStay]);
}

#[test]
fn a_write_stamped_below_a_purged_tombstone_is_caught() {
    assert_caught(Sabotage::StampsIgnoreTheHorizon, &[Promise::DeletesStay]);
}

#[test]
fn a_sweep_that_beats_a_users_patch_is_caught() {
    assert_caught(Sabotage::RemovalsAreFinal, &[Promise::UsersWin]);
}

#[test]
fn a_sweep_before_the_end_of_grace_is_caught() {
    assert_caught(Sabotage::GraceIsSkipped, &[Promise::SweepsAreSafe]);
}

#[test]
fn a_sweep_that_is_not_in_the_log_is_caught() {
    assert_caught(Sabotage::LogIsNotSaved, &[Promise::SweepsAreSafe]);
}

#[test]
fn a_move_that_leaves_documents_behind_is_caught() {
    assert_caught(Sabotage::MovesCopyNothing, &[Promise::Durability, Promise::Completeness]);
}

#[test]
fn a_node_that_keeps_what_it_gave_up_is_caught() {
    assert_caught(Sabotage::OldCopiesAreKept, &[Promise::Convergence]);
}

#[test]
fn a_backup_that_is_not_fenced_is_caught() {
    assert_caught(Sabotage::AnyMarkIsAccepted, &[Promise::Fencing]);
}
