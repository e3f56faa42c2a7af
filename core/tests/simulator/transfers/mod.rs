//! Random runs in which transactions lock, read and write accounts in several collections.
//!
//! A `teller` runs them and keeps the `books`, which `check` judges. `scripts` has set histories,
//! and `failover` measures how long a node's death holds requests up.

mod books;
mod check;
mod failover;
mod scripts;
mod teller;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;

use self::books::Books;
use self::teller::{Statement, Teller};
use crate::checks::documents::is_majority;
use crate::history::{CoveragePoint, DocumentId, Promise};
use crate::scenario::{endure, tidy_up};
use crate::suite::Suite;
use crate::users::calls;
use crate::world::World;
use crate::world::plan::{Plan, Sabotage};
use crate::world::rng::Rng;

/// A row with this many steps is replaced by one that is yet to be inserted.
const STEPS_PER_ROW: usize = 40;

fn run(seed: u64, sabotage: Option<Sabotage>) -> Rc<World> {
    let rng = Rng::new(seed);
    let plan = Plan::without_rewrites(&rng, sabotage);
    let (upsets_processes, promotes_standbys) = (rng.chance(0.6), rng.chance(0.5));
    let plan = Plan { upsets_processes, promotes_standbys, clients: plan.clients + 1, ..plan };
    play(World::with_plan(plan, rng), true)
}

/// Here only sessions fail: they are killed, give up on a lock, or deadlock.
fn run_without_faults(seed: u64, sabotage: Option<Sabotage>) -> Rc<World> {
    let rng = Rng::new(seed);
    let plan = Plan::without_rewrites(&rng, sabotage).without_faults();
    play(
        World::with_plan(Plan { clients: 2 * plan.clients, is_leisurely: false, ..plan }, rng),
        false,
    )
}

fn play(world: Rc<World>, has_faults: bool) -> Rc<World> {
    let rows = RefCell::new(vec![None; world.rng.pick(&[2, 4, 8])]);
    let bank = Rc::new(Bank { world: world.clone(), books: Rc::default(), rows, has_faults });
    world.run(async move {
        let world = &bank.world;
        if endure(world, || bank.clone().client()).await {
            if !world.plan.bad_clocks && world.plan.sabotage.is_none() {
                tidy_up(world).await;
            }
            check::all(world, &bank.books.borrow());
        }
    });
    world
}

struct Bank {
    world: Rc<World>,
    books: Rc<RefCell<Books>>,
    /// The rows in play.
    rows: RefCell<Vec<Option<DocumentId>>>,
    has_faults: bool,
}

impl Bank {
    async fn client(self: Rc<Self>) {
        let (world, rng) = (&self.world, &self.world.rng);
        while !world.users_have_left.get() {
            if let Some(node) = world.any_server() {
                let bank = self.clone();
                let session =
                    async move |host| bank.session(Teller::new(host, bank.books.clone())).await;
                world.session(node, session).await;
            }
            let pause = if world.plan.is_leisurely { 2000 } else { 200 };
            world.executor.sleep(rng.millis(0..pause)).await;
        }
    }

    /// Several transactions, since a session remembers its managers from one to the next.
    async fn session(&self, mut teller: Teller) {
        let (world, rng) = (&self.world, &self.world.rng);
        for _ in 0..rng.pick(&[1, 2, 6]) {
            let Some(statements) = self.transaction().filter(|_| !world.users_have_left.get())
            else {
                return;
            };
            let level = Some(rng.pick(world.plan.levels)).filter(|&level| is_majority(level));
            let must_succeed = !self.has_faults && self.is_formed();
            let outcome = teller.transact(level.unwrap_or(Level::Quorum), &statements).await;
            match outcome.error.as_deref() {
                // A collection takes a moment to reach every node.
                None
                | Some(Error::Deadlock(_) | Error::LockTimeout(_) | Error::CollectionDropped) => {}
                Some(error) if must_succeed => {
                    let what = format!("{statements:?} fails with no fault: {error:?}");
                    world.broke(Promise::Progress, None, what);
                }
                Some(_) => {}
            }
            world.executor.sleep(rng.millis(0..rng.pick(&[1, 50]))).await;
        }
    }

    fn is_formed(&self) -> bool {
        self.world.nodes.iter().map(|node| node.cluster()).all(|cluster| {
            cluster.members.len() == self.world.nodes.len() && cluster.change.is_none()
        })
    }

    /// None until there is a collection.
    fn transaction(&self) -> Option<Vec<Statement>> {
        use Statement::*;
        let rng = &self.world.rng;
        let amount = 1 + rng.below(100) as i64;
        let mut statements = match rng.below(10) {
            0..3 => vec![self.update(-amount)?, self.update(amount)?],
            3 => vec![Lock(self.row()?, LockMode::Exclusive), self.statement()?],
            4..7 => vec![self.statement()?],
            _ => (0..2 + rng.below(4)).map(|_| self.statement()).collect::<Option<_>>()?,
        };
        if rng.chance(0.2) {
            let inner = statements.split_off(rng.below(statements.len()));
            statements.extend([Savepoint(inner, rng.chance(0.5)), self.statement()?]);
        }
        if rng.chance(0.1) {
            let idle = Idle(rng.millis(0..rng.pick(&[100, 100, 2000])));
            statements.insert(1 + rng.below(statements.len()), idle);
        }
        // Most give up on a lock soon, or deadlocks would take up most of a run.
        if rng.chance(0.7) {
            statements.insert(0, LockTimeout(Duration::from_millis(rng.pick(&[1, 50, 300]))));
        }
        statements.extend(rng.chance(0.06).then(|| rng.pick(&[Rollback, Rollback, Die])));
        Some(statements)
    }

    fn statement(&self) -> Option<Statement> {
        use Statement::*;
        let (rng, row) = (&self.world.rng, self.row()?);
        Some(match rng.below(20) {
            0..4 => self.update(0)?,
            4..8 => Increment(row),
            8 | 9 => UpdateUnlocked(vec![row, self.row()?, self.row()?]),
            10 => PutIf(row),
            11 => InsertGenerated(calls::new_id(&self.world)?),
            12 | 13 => Lock(row, rng.pick(&LockMode::EACH)),
            14 => Scan(row),
            15 | 16 => Audit(row),
            _ => Read(row),
        })
    }

    /// Until some read has found the row, clients race to insert it.
    fn update(&self, amount: i64) -> Option<Statement> {
        let (row, books) = (self.row()?, self.books.borrow());
        let mut readings = books.rows.get(&row).into_iter().flat_map(|it| &it.readings);
        let exists = readings.any(|reading| reading.counter.0 > 0);
        Some(if exists { Statement::Update(row, amount) } else { Statement::Insert(row) })
    }

    fn row(&self) -> Option<DocumentId> {
        let (mut rows, books) = (self.rows.borrow_mut(), self.books.borrow());
        let place = self.world.rng.below(rows.len());
        let is_full = |row| books.rows.get(&row).is_some_and(|it| it.steps.len() >= STEPS_PER_ROW);
        if rows[place].is_none_or(is_full) {
            rows[place] = calls::new_id(&self.world);
        }
        rows[place]
    }
}

const SUITE: Suite = Suite { scenario: run, default_seeds: 40 };
const CALM_SUITE: Suite = Suite { scenario: run_without_faults, default_seeds: 10 };

#[test]
fn transactions_lose_nothing_under_faults() {
    use CoveragePoint::*;
    SUITE.assert_keeps_promises_through(&[
        AcknowledgedCommit,
        CommitInDoubt,
        WonInDoubt,
        LocksLost,
        LockSkipped,
        RowLockTimeout,
        Deadlock,
        InsertLostRace,
        RollbackToSavepoint,
        SessionKilled,
        SnapshotUnderLease,
        SurvivedFailover,
        RecoveredAsCommit,
        RecoveredAsAbort,
        LedgerPurged,
        LeftTidy,
        Crash,
        Freeze,
        LinkRestart,
        RepeatedMessage,
        LateMessage,
        JoinWithData,
        Leave,
        RemovalOfDead,
        RemovalOfCutOff,
        BackupFenced,
        StandbyCaughtUp,
    ]);
}

#[test]
fn without_a_fault_no_transaction_loses_its_locks() {
    use CoveragePoint::*;
    CALM_SUITE.assert_keeps_promises_through(&[AcknowledgedCommit, Deadlock, SessionKilled]);
}

#[test]
fn a_read_before_the_lock_is_caught() {
    CALM_SUITE.assert_caught(Sabotage::ReadsPrecedeLocks, &[Promise::NoLostUpdates]);
}

#[test]
fn a_refused_transaction_that_takes_effect_is_caught() {
    SUITE.assert_caught(Sabotage::DoubtIsReportedAsRefusal, &[Promise::Atomicity]);
}
