//! A session that runs transactions on accounts as SQL would, and keeps the books as it goes, since
//! a crash may end it at any point.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::coordinator::locks::{LockMark, WaitPolicy};
use ring_core::coordinator::read::Sources;
use ring_core::coordinator::scan::Cursor;
use ring_core::coordinator::write_set::{Edit, FRESH, LogPosition};
use ring_core::document::key::Span;
use ring_core::document::operations::Operation;
use ring_core::ports::host::Host;

use super::books::{
    Account, BALANCE, Books, COUNTER, Counter, Hold, MOST_STEPS, Number, Reading, Step, Transaction,
};
use crate::extension::leases;
use crate::extension::row_locks::waiting;
use crate::extension::server::Backend;
use crate::history::{CoveragePoint, DocumentId, Fate, Promise, Tick};
use crate::users::calls::{Calls, json, put_of};
use crate::world::World;
use crate::world::gate::Gate;
use crate::world::plan::Sabotage;

#[derive(Clone, Debug)]
pub enum Statement {
    /// Reads the row, and writes it back with this amount added. It leaves an absent row alone.
    Update(DocumentId, i64),
    /// The same for the first of these rows that nobody has locked.
    UpdateUnlocked(Vec<DocumentId>),
    /// The same through `put_if`, with the version that a read under the lock finds.
    PutIf(DocumentId),
    /// It leaves an existing row alone.
    Insert(DocumentId),
    /// Of an id that nobody else writes before this commits, and which so needs no lock.
    InsertGenerated(DocumentId),
    Increment(DocumentId),
    Lock(DocumentId, LockMode),
    Read(DocumentId),
    /// Of the committed rows of this one's collection.
    Scan(DocumentId),
    /// The same by a local plan, if one is admitted.
    Audit(DocumentId),
    /// Rolls these back if one runs out of time for a lock or deadlocks, and in any case if so flagged.
    Savepoint(Vec<Statement>, bool),
    LockTimeout(Duration),
    Idle(Duration),
    Await(Rc<Gate>),
    Rollback,
    /// The session is killed.
    Die,
}

/// How a transaction ended.
#[derive(Debug)]
pub struct Outcome {
    pub fate: Fate,
    pub error: Option<Rc<Error>>,
}

pub struct Teller {
    calls: Calls,
    world: Rc<World>,
    books: Rc<RefCell<Books>>,
    number: Number,
    /// The open transaction's steps that are not undone.
    steps: Vec<(DocumentId, usize)>,
}

/// Why a transaction ends before its commit.
enum End {
    Failed(Error),
    Chosen,
}

impl From<Error> for End {
    fn from(error: Error) -> End {
        End::Failed(error)
    }
}

struct Savepoint {
    marks: (LogPosition, LockMark),
    steps: usize,
    holds: usize,
}

impl Teller {
    pub fn new(host: Backend, books: Rc<RefCell<Books>>) -> Teller {
        let (world, calls) = (host.server.world.clone(), Calls::begin(host, Level::Quorum));
        Teller { calls, world, books, number: 0, steps: Vec::new() }
    }

    /// `level` must be strong.
    pub async fn transact(&mut self, level: Level, statements: &[Statement]) -> Outcome {
        self.number = self.books.borrow().transactions.len();
        self.books.borrow_mut().transactions.push(Transaction::default());
        (self.calls.level, self.calls.locks.policy, self.steps) =
            (level, waiting(None), Vec::new());
        let trace = self.transaction().trace.clone();
        let error = match self.run(statements).await {
            Ok(()) => {
                self.transaction().commit_began = Some(self.tick());
                self.note_on_rows("begins to commit");
                self.calls.commit(&trace).await.err()
            }
            Err(End::Failed(error)) => Some(error),
            Err(End::Chosen) => None,
        };
        self.calls.end(false);
        let outcome =
            Outcome { fate: trace.conclude(&self.world, self.node()), error: error.map(Rc::new) };
        if matches!(outcome.error.as_deref(), Some(Error::LocksLost)) {
            self.world.history().count(CoveragePoint::LocksLost);
        }
        let cause = outcome.error.as_ref().map(|error| error.cause().with_detail());
        self.note_on_rows(&format!("ends as {:?}, {cause:?}", outcome.fate));
        self.transaction().error = outcome.error.clone();
        outcome
    }

    async fn run(&mut self, statements: &[Statement]) -> Result<(), End> {
        for statement in statements {
            match *statement {
                Statement::Update(row, amount) => self.update(row, amount).await.map(drop)?,
                Statement::UpdateUnlocked(ref rows) => self.update_unlocked(rows).await?,
                Statement::PutIf(row) => self.put_if(row).await?,
                Statement::Insert(row) => self.insert(row).await?,
                Statement::InsertGenerated(row) => {
                    let step = self.begin_step(row, 0).expect("the row is new");
                    let account = Account { counter: Counter::of_step(step), balance: 0 };
                    self.calls.write(row, &put_of(&account.to_text()), FRESH);
                    self.end_step(row, step);
                }
                Statement::Increment(row) => self.increment(row).await?,
                Statement::Lock(row, mode) => self.lock(row, mode).await.map(drop)?,
                Statement::Read(row) => self.read(row).await.map(drop)?,
                Statement::Scan(row) => self.scan(row).await?,
                Statement::Audit(row) => self.audit(row).await,
                Statement::Savepoint(ref inner, is_undone) => {
                    let savepoint = self.savepoint();
                    match Box::pin(self.run(inner)).await {
                        Ok(()) if !is_undone => {}
                        Ok(()) | Err(End::Failed(Error::LockTimeout(_) | Error::Deadlock(_))) => {
                            self.roll_back_to(savepoint);
                        }
                        Err(end) => return Err(end),
                    }
                }
                Statement::LockTimeout(limit) => self.calls.locks.policy = waiting(Some(limit)),
                Statement::Idle(duration) => self.calls.host.sleep(duration).await,
                Statement::Await(ref gate) => gate.pass().await,
                Statement::Rollback => return Err(End::Chosen),
                Statement::Die => {
                    self.calls.locks.abandon();
                    self.world.history().count(CoveragePoint::SessionKilled);
                    return Err(End::Chosen);
                }
            }
        }
        Ok(())
    }

    /// Returns whether it got the lock.
    async fn update(&mut self, row: DocumentId, amount: i64) -> Result<bool, Error> {
        let early = match self.world.is_sabotaged(Sabotage::ReadsPrecedeLocks) {
            true => self.read(row).await?,
            false => None,
        };
        if !self.lock(row, LockMode::NoKeyExclusive).await? {
            return Ok(false);
        }
        if let Some(account) = early.or(self.read(row).await?)
            && let Some(step) = self.begin_step(row, amount)
        {
            let values = json(&changed(account, step, amount));
            let names = [COUNTER.into(), BALANCE.into()].into();
            self.calls.patch(row, Edit { names, values, ..Edit::default() }).await?;
            self.end_step(row, step);
        }
        Ok(true)
    }

    async fn update_unlocked(&mut self, rows: &[DocumentId]) -> Result<(), Error> {
        let usual = std::mem::replace(&mut self.calls.locks.policy, WaitPolicy::Skip);
        let mut updated = Ok(false);
        for &row in rows {
            if matches!(updated, Ok(false)) {
                updated = self.update(row, 0).await;
            }
        }
        self.calls.locks.policy = usual;
        updated.map(drop)
    }

    async fn put_if(&mut self, row: DocumentId) -> Result<(), Error> {
        self.lock(row, LockMode::Exclusive).await?;
        let (Some(content), mut version) = self.calls.target(row).get_versioned().await? else {
            return Ok(());
        };
        let Some(step) = self.begin_step(row, 0) else { return Ok(()) };
        let new = changed(Account::of(&content), step, 0);
        while let Err(error) = self.calls.put_if(row, &new, version.clone()).await {
            if !matches!(error, Error::ConditionFailed { .. }) {
                return Err(error);
            }
            // A fold takes no lock, and changes only the version. Any rival changes the content too.
            let (now, later) = self.calls.target(row).get_versioned().await?;
            let counter_of = |it| Account::of(it).counter.0;
            if now.as_ref().map(counter_of) != Some(counter_of(&content)) || later == version {
                return Err(error);
            }
            version = later;
        }
        self.end_step(row, step);
        Ok(())
    }

    async fn insert(&mut self, row: DocumentId) -> Result<(), Error> {
        self.lock(row, LockMode::Exclusive).await?;
        if self.read(row).await?.is_some() {
            self.world.history().count(CoveragePoint::InsertLostRace);
        } else if let Some(step) = self.begin_step(row, 0) {
            self.calls.put(row, &changed(Account::default(), step, 0)).await?;
            self.end_step(row, step);
        }
        Ok(())
    }

    async fn increment(&mut self, row: DocumentId) -> Result<(), Error> {
        self.lock(row, LockMode::Operate).await?;
        let Some(step) = self.begin_step(row, 0) else { return Ok(()) };
        let by = Counter::of_step(step).0.to_string().try_into().unwrap();
        match self.calls.operate(row, COUNTER, Operation::Increment(by)).await {
            Ok(()) => self.end_step(row, step),
            Err(Error::NoDocument { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn lock(&mut self, row: DocumentId, mode: LockMode) -> Result<bool, Error> {
        let is_granted = self.calls.lock(row, mode).await?;
        if is_granted {
            let since = self.tick();
            self.transaction().holds.push(Hold { row, mode, since });
            let txn = self.calls.locks.txn().expect("a lock was asked for");
            self.note(row, &format!("holds it for {mode} as {txn}"));
        }
        Ok(is_granted)
    }

    async fn read(&mut self, row: DocumentId) -> Result<Option<Account>, Error> {
        let began = self.tick();
        let account =
            leases::get(self.calls.target(row), &self.calls.locks).await?.as_ref().map(Account::of);
        let counter = account.unwrap_or_default().counter;
        let is_own = |step| self.steps.contains(&(row, step));
        if let Some(step) = (0..MOST_STEPS).find(|&it| is_own(it) && counter.count_of(it) != 1) {
            let what = format!("transaction {} misses its step {step}", self.number);
            self.world.broke(Promise::OwnWritesAreSeen, Some(row), what);
        }
        self.observe(row, began, counter);
        Ok(account)
    }

    async fn scan(&mut self, (collection, _): DocumentId) -> Result<(), Error> {
        let began = self.tick();
        let rows = Vec::from_iter(self.books.borrow().rows.keys().copied());
        let mut cursor =
            Cursor::new(collection, self.calls.level, Sources::Nearest, vec![Span::ALL]);
        cursor.page_rows = self.world.rng.pick(&[3, 1000]);
        let Calls { host, locks, .. } = &self.calls;
        let found = leases::relying(host, locks, cursor.collect(host)).await?;
        for row in rows.into_iter().filter(|row| row.0 == collection) {
            let account = found.get(&row.1).map(|document| Account::of(&document.content));
            self.observe(row, began, account.unwrap_or_default().counter);
        }
        Ok(())
    }

    async fn audit(&mut self, (collection, _): DocumentId) {
        let (began, Calls { host, locks, level, .. }) = (self.tick(), &self.calls);
        let Some(found) = leases::snapshot(host, locks, collection, *level).await else { return };
        let rows = Vec::from_iter(self.books.borrow().rows.keys().copied());
        let mut is_seen = BTreeMap::new();
        for row in rows.into_iter().filter(|row| row.0 == collection) {
            let counter = found.get(&row.1).map(Account::of).unwrap_or_default().counter;
            let steps = self.books.borrow().rows[&row].steps.clone();
            for (at, step) in steps.into_iter().enumerate().filter(|it| !it.1.is_undone) {
                let counts = counter.count_of(at) > 0;
                if *is_seen.entry(step.transaction).or_insert(counts) != counts {
                    let what = format!("{} sees a part of {}", self.number, step.transaction);
                    self.world.broke(Promise::WholeStatements, Some(row), what);
                }
            }
            self.observe(row, began, counter);
        }
    }

    fn observe(&self, row: DocumentId, began: Tick, counter: Counter) {
        let steps = Vec::from_iter((0..MOST_STEPS).filter(|&step| counter.count_of(step) > 0));
        self.note(row, &format!("reads {steps:?}, since #{began}"));
        let reading = Reading { reader: self.number, began, ended: self.tick(), counter };
        self.books.borrow_mut().rows.entry(row).or_default().readings.push(reading);
    }

    /// None if the row is full.
    fn begin_step(&self, row: DocumentId, amount: i64) -> Option<usize> {
        let mut books = self.books.borrow_mut();
        let steps = &mut books.rows.entry(row).or_default().steps;
        let step = Some(steps.len()).filter(|&step| step < MOST_STEPS)?;
        steps.push(Step { transaction: self.number, amount, is_undone: true });
        Some(step)
    }

    fn end_step(&mut self, row: DocumentId, step: usize) {
        self.note(row, &format!("writes step {step}"));
        self.set_undone((row, step), false);
        self.steps.push((row, step));
    }

    fn set_undone(&self, (row, step): (DocumentId, usize), is_undone: bool) {
        self.books.borrow_mut().rows.get_mut(&row).unwrap().steps[step].is_undone = is_undone;
    }

    fn savepoint(&self) -> Savepoint {
        let holds = self.transaction().holds.len();
        Savepoint { marks: self.calls.savepoint(), steps: self.steps.len(), holds }
    }

    fn roll_back_to(&mut self, Savepoint { marks, steps, holds }: Savepoint) {
        self.note_on_rows("rolls back to a savepoint");
        self.calls.roll_back_to(marks);
        self.transaction().holds.truncate(holds);
        self.steps.split_off(steps).into_iter().for_each(|step| self.set_undone(step, true));
        self.world.history().count(CoveragePoint::RollbackToSavepoint);
    }

    fn transaction(&self) -> RefMut<'_, Transaction> {
        RefMut::map(self.books.borrow_mut(), |books| &mut books.transactions[self.number])
    }

    fn node(&self) -> usize {
        self.calls.host.server.index
    }

    fn tick(&self) -> Tick {
        self.world.executor.serial()
    }

    fn note(&self, row: DocumentId, what: &str) {
        self.world.note(self.node(), Some(row), format!("transaction {} {what}", self.number));
    }

    fn note_on_rows(&self, what: &str) {
        let mut rows = Vec::from_iter(self.transaction().holds.iter().map(|hold| hold.row));
        rows.extend(self.steps.iter().map(|(row, _)| row));
        rows.sort();
        rows.dedup();
        rows.into_iter().for_each(|row| self.note(row, what));
    }
}

fn changed(account: Account, step: usize, amount: i64) -> String {
    let counter = Counter(account.counter.0 + Counter::of_step(step).0);
    Account { counter, balance: account.balance + amount }.to_text()
}
