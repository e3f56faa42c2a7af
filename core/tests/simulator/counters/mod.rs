//! Random runs in which clients work on hot counters, sets and lists.
//!
//! A field's operation number `n` adds 10^n to a counter, or the element `n` to a set or a list. So
//! a value says how often each operation has counted.

mod check;
mod scripts;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use ring_core::cluster::error::Error;
use ring_core::cluster::quorum::Level;
use ring_core::document::json::Json;
use ring_core::document::operations::Operation;
use ring_core::document::operations::elements::ElementChange;

use crate::history::{CoveragePoint, DocumentId, Fate, Promise, Tick};
use crate::scenario::{endure, tidy_up};
use crate::suite::Suite;
use crate::users::calls::{self, Calls};
use crate::world::World;
use crate::world::plan::{Plan, Sabotage};
use crate::world::rng::Rng;

/// After this many, clients go on to another document, since the sums get slow to compute.
const MOST_INCREMENTS: usize = 300;
const LONGEST_BURST: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Field {
    Counter,
    Set,
    List,
}

impl Field {
    const EACH: [Field; 3] = [Field::Counter, Field::Set, Field::List];

    fn name(self) -> String {
        format!("{self:?}")
    }

    fn operation(self, number: usize) -> Operation {
        match self {
            Field::Counter => increment(&format!("1{}", "0".repeat(number))),
            Field::Set => Operation::Elements(vec![ElementChange::Add(number.to_string())]),
            Field::List => Operation::Elements(vec![ElementChange::Append(number.to_string())]),
        }
    }

    /// The numbers of the operations that have counted, each as often as it has, in ascending
    /// order.
    fn counted_in(self, content: &Json) -> Vec<usize> {
        let Some(value) = content.fields().remove(&self.name()) else { return Vec::new() };
        if self == Field::Counter {
            let digits = value.bytes().rev().map(|digit| usize::from(digit - b'0')).enumerate();
            return digits.flat_map(|(number, count)| [number].repeat(count)).collect();
        }
        let mut numbers: Vec<usize> = serde_json::from_str(value).unwrap();
        numbers.sort();
        numbers
    }
}

fn increment(step: &str) -> Operation {
    Operation::Increment(step.to_string().try_into().unwrap())
}

#[derive(Clone, Copy, Debug)]
struct Step {
    level: Level,
    fate: Fate,
}

struct Reading {
    level: Level,
    began: Tick,
    ended: Tick,
    content: Json,
}

#[derive(Default)]
struct Record {
    /// By number.
    steps: BTreeMap<Field, Vec<Step>>,
    /// In the order in which they ended.
    readings: Vec<Reading>,
}

/// The documents whose put was acknowledged. Clients work on the last.
type Records = Rc<RefCell<Vec<(DocumentId, Record)>>>;

/// An operation, and whether its transaction rolls it back to a savepoint.
#[derive(Clone, Copy, Debug)]
struct Statement {
    field: Field,
    number: usize,
    is_undone: bool,
}

fn run(seed: u64, sabotage: Option<Sabotage>) -> Rc<World> {
    let rng = Rng::new(seed);
    let world = World::with_plan(Plan::without_rewrites(&rng, sabotage), rng);
    let (staged, records) = (world.clone(), Records::default());
    world.run(async move {
        let world = &staged;
        let has_converged = endure(world, || client(world.clone(), records.clone())).await;
        let records = records.take();
        records.iter().for_each(|(id, record)| check::readings(world, *id, record));
        let check_copies = || records.iter().for_each(|(id, it)| check::copies(world, *id, it));
        if has_converged {
            check_copies();
        }
        if has_converged && !world.plan.bad_clocks {
            tidy_up(world).await;
            check_copies();
        }
    });
    world
}

/// Works in bursts, so that increments pile up between two folds.
async fn client(world: Rc<World>, records: Records) {
    let rng = &world.rng;
    while !world.users_have_left.get() {
        for _ in 0..rng.below(LONGEST_BURST) {
            let Some(node) = world.any_server().filter(|_| !world.users_have_left.get()) else {
                break;
            };
            let level = rng.pick(world.plan.levels);
            let has_room = |(_, record): &(_, Record)| {
                record.steps.get(&Field::Counter).is_none_or(|steps| steps.len() < MOST_INCREMENTS)
            };
            if !records.borrow().last().is_some_and(has_room) {
                create(&world, node, &records).await;
            } else if rng.chance(0.2) {
                read(&world, node, level, &records).await;
            } else {
                write(&world, node, level, &records).await;
            }
            world.executor.sleep(rng.millis(0..5)).await;
        }
        world
            .executor
            .sleep(rng.millis(0..if world.plan.is_leisurely { 6000 } else { 2000 }))
            .await;
    }
}

/// Creates a document. A put that ends in doubt is never used or retried, since it might arrive
/// late and reset the counter.
async fn create(world: &World, node: usize, records: &Records) {
    let Some(id) = calls::new_id(world) else { return };
    let content = world.rng.pick(&["{}", r#"{"Counter": 0, "Set": [], "List": []}"#]);
    let put = async move |calls: &mut Calls| calls.put(id, content).await;
    if calls::transact(world, node, Level::Quorum, put).await.is_acknowledged() {
        records.borrow_mut().push((id, Record::default()));
    }
}

fn current(records: &Records) -> (usize, DocumentId) {
    let place = records.borrow().len() - 1;
    (place, records.borrow()[place].0)
}

async fn read(world: &World, node: usize, level: Level, records: &Records) {
    let ((place, id), began) = (current(records), world.executor.serial());
    let Some((content, version)) = calls::get(world, node, level, id).await else { return };
    world.note(node, Some(id), format!("reads {version:?} at {level}, since #{began}"));
    let (ended, content) = (world.executor.serial(), content.unwrap_or_default());
    records.borrow_mut()[place].1.readings.push(Reading { level, began, ended, content });
}

async fn write(world: &World, node: usize, level: Level, records: &Records) {
    let ((place, id), rng) = (current(records), &world.rng);
    let plan_statement = |_| {
        let field = if rng.chance(0.8) { Field::Counter } else { rng.pick(&Field::EACH) };
        let mut records = records.borrow_mut();
        let steps = records[place].1.steps.entry(field).or_default();
        steps.push(Step { level, fate: Fate::Refused });
        Statement { field, number: steps.len() - 1, is_undone: rng.chance(0.05) }
    };
    let statements: Vec<_> = (0..rng.pick(&[1, 1, 1, 1, 1, 3])).map(plan_statement).collect();
    let submit = || {
        let statements = statements.clone();
        calls::transact(world, node, level, async move |calls| play(calls, id, statements).await)
    };
    let mut ending = submit().await;
    if ending.fate == Fate::InDoubt && world.is_sabotaged(Sabotage::DoubtIsRetried) {
        ending = submit().await;
    }
    world.note(node, Some(id), format!("{statements:?} at {level}: {ending:?}"));
    for Statement { field, number, .. } in statements.into_iter().filter(|it| !it.is_undone) {
        records.borrow_mut()[place].1.steps.get_mut(&field).unwrap()[number].fate = ending.fate;
    }
}

async fn play(calls: &mut Calls, id: DocumentId, statements: Vec<Statement>) -> Result<(), Error> {
    let world = calls.host.server.world.clone();
    for Statement { field, number, is_undone } in statements {
        let savepoint = calls.savepoint();
        calls.operate(id, &field.name(), field.operation(number)).await?;
        if is_undone && !world.is_sabotaged(Sabotage::RollbackToSavepointDoesNothing) {
            calls.roll_back_to(savepoint);
            world.history().count(CoveragePoint::RollbackToSavepoint);
        }
    }
    // What it has read may be folded before it commits.
    if world.rng.chance(0.003) {
        world.executor.sleep(world.rng.millis(0..6000)).await;
    }
    Ok(())
}

const SUITE: Suite = Suite { scenario: run, default_seeds: 30 };

#[test]
fn every_operation_counts_once_under_faults() {
    use CoveragePoint::*;
    SUITE.assert_keeps_promises_through(&[
        AcknowledgedCommit,
        CommitInDoubt,
        RefusedCommit,
        RollbackToSavepoint,
        Archived,
        ArchiveReopened,
        LeftTidy,
        Hint,
        DroppedHints,
        Crash,
        RepeatedMessage,
        JoinWithData,
        Leave,
        RemovalOfDead,
    ]);
}

#[test]
fn an_operation_that_counts_twice_is_caught() {
    SUITE.assert_caught(Sabotage::DoubtIsRetried, &[Promise::CountsOnce]);
}

#[test]
fn an_operation_that_is_lost_is_caught() {
    SUITE.assert_caught(Sabotage::CrashLosesCopies, &[Promise::Durability]);
}

#[test]
fn a_refused_or_undone_operation_that_counts_is_caught() {
    SUITE.assert_caught(Sabotage::DoubtIsReportedAsRefusal, &[Promise::Atomicity]);
    SUITE.assert_caught(Sabotage::RollbackToSavepointDoesNothing, &[Promise::Atomicity]);
}

#[test]
fn a_stale_count_is_caught() {
    SUITE.assert_caught(Sabotage::QuorumMeansOne, &[Promise::FreshReads]);
}

#[test]
fn operations_or_chunks_that_stay_are_caught() {
    SUITE.assert_caught(Sabotage::NothingIsFolded, &[Promise::FoldsHappen]);
    SUITE.assert_caught(Sabotage::ChunksAreKept, &[Promise::FoldsHappen]);
}
