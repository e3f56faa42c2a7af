//! Plays one kind of random run with many seeds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Mutex;
use std::{env, iter, panic, thread};

use crate::history::{CoveragePoint, Event, Promise, Violation};
use crate::world::World;
use crate::world::plan::Sabotage;

const SEEDS_TO_CATCH_SABOTAGE: usize = 500;
const MOST_SEEDS_FOR_A_COVERAGE_POINT: u64 = 1000;
const FURTHER_SEEDS: u64 = 10;
const TIMELINE_EVENTS: usize = 40;

pub struct Suite {
    pub scenario: fn(u64, Option<Sabotage>) -> Rc<World>,
    pub default_seeds: u64,
}

/// What a run did, and its first broken promise with a report.
type Summary = (BTreeMap<CoveragePoint, u64>, Option<(u64, Promise, String)>);

impl Suite {
    pub fn run(&self, seed: u64, sabotage: Option<Sabotage>) -> Rc<World> {
        panic::catch_unwind(|| (self.scenario)(seed, sabotage))
            .unwrap_or_else(|_| panic!("seed {seed} panicked"))
    }

    /// Runs the seeds, and requires each of `expected` to happen in some run, unless fewer runs
    /// than usual were asked for. Any change to the core gives each seed another history, so it
    /// goes on with further seeds until all have happened.
    pub fn assert_keeps_promises_through(&self, expected: &[CoveragePoint]) {
        let (mut seeds, mut coverage_points) = (self.seeds(), BTreeMap::new());
        let first = seeds.start;
        assert!(!seeds.is_empty(), "no seed was asked for");
        loop {
            self.play(seeds.clone(), &mut coverage_points);
            let missing: Vec<_> =
                expected.iter().filter(|it| !coverage_points.contains_key(it)).collect();
            let played = seeds.end - first;
            if missing.is_empty() || played < self.default_seeds {
                return println!("seeds {:?}: {coverage_points:?}", first..seeds.end);
            }
            assert!(played < MOST_SEEDS_FOR_A_COVERAGE_POINT, "{missing:?} never happened");
            seeds = seeds.end..seeds.end + FURTHER_SEEDS;
        }
    }

    fn play(&self, seeds: Range<u64>, coverage_points: &mut BTreeMap<CoveragePoint, u64>) {
        let unplayed = Mutex::new(seeds);
        let next_seed = || unplayed.lock().unwrap().next();
        let summaries: Vec<Summary> = thread::scope(|scope| {
            let play = || iter::from_fn(next_seed).map(|it| self.summarize(it)).collect::<Vec<_>>();
            let cores = thread::available_parallelism().map_or(1, usize::from);
            let players: Vec<_> = (0..cores).map(|_| scope.spawn(play)).collect();
            players.into_iter().flat_map(|player| player.join().unwrap()).collect()
        });
        let mut failures = Vec::new();
        for (done, failure) in summaries {
            done.into_iter().for_each(|(coverage_point, count)| {
                *coverage_points.entry(coverage_point).or_default() += count
            });
            failures.extend(failure);
        }
        failures.sort_by_key(|&(seed, ..)| seed);
        if let Some((.., report)) = failures.first() {
            let all: Vec<_> = failures.iter().map(|(seed, promise, _)| (seed, promise)).collect();
            panic!("{report}\nAll seeds that failed: {all:?}");
        }
    }

    #[track_caller]
    pub fn assert_caught(&self, sabotage: Sabotage, promises: &[Promise]) {
        let mut unbroken = promises.to_vec();
        for seed in (self.seeds().start..).take(SEEDS_TO_CATCH_SABOTAGE) {
            let violations = self.run(seed, Some(sabotage)).history.take().violations;
            unbroken.retain(|&promise| violations.iter().all(|broken| broken.promise != promise));
            if unbroken.is_empty() {
                return println!("{sabotage:?} is caught by seed {seed}");
            }
        }
        panic!("{sabotage:?} never broke {unbroken:?}");
    }

    fn seeds(&self) -> Range<u64> {
        let setting = |name, default| {
            let parse =
                |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is no number"));
            env::var(name).map_or(default, parse)
        };
        let first = setting("PG_RING_SIM_FIRST_SEED", 0);
        first..first + setting("PG_RING_SIM_SEEDS", self.default_seeds)
    }

    fn summarize(&self, seed: u64) -> Summary {
        let world = self.run(seed, None);
        let history = world.history.borrow();
        let failure = |broken: &Violation| (seed, broken.promise, report(seed, &world, broken));
        (history.coverage_points.clone(), history.violations.first().map(failure))
    }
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
