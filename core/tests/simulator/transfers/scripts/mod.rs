//! Set histories of transactions, judged as a random run is.
//!
//! Most are played again with a safeguard taken out, which must then break a promise.

mod commits;
mod locks;
mod members;
mod snapshots;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::layout::Copies;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::replica_set::ReplicaSet;

use super::books::{Account, Books};
use super::check;
use super::teller::{Outcome, Statement, Teller};
use crate::extension::link;
use crate::extension::server::Server;
use crate::faults::halt;
use crate::history::fields::key_numbered;
use crate::history::{DocumentId, Fate, Promise};
use crate::scenario::{await_condition, tidy_up};
use crate::scripts::scripted::{A_WHILE, AT_ONCE, ScriptedCluster};
use crate::users::calls;
use crate::world::World;
use crate::world::executor::Handle;
use crate::world::gate::Gate;
use crate::world::plan::{Plan, Sabotage};
use crate::world::rng::Rng;

/// Long enough for a failover or a recovery, and for suspicions to begin or end.
const SETTLING: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Stage {
    scripted: Rc<ScriptedCluster>,
    books: Rc<RefCell<Books>>,
}

/// A transaction that runs beside the script. Its result is None if its node crashed.
type Running = Handle<Option<Outcome>>;

/// The nodes and copies of a script. There is one spare machine.
#[derive(Clone, Copy)]
struct Cast {
    nodes: usize,
    copies: usize,
    writes_per_batch: usize,
}

const THREE: Cast = Cast { nodes: 3, copies: 3, writes_per_batch: 500 };

impl Cast {
    /// Asserts that the script breaks no promise, and breaks the given one under each sabotage.
    #[track_caller]
    fn play(
        self,
        sabotages: &[(Sabotage, Promise)],
        script: impl AsyncFnOnce(&Stage) + Copy + 'static,
    ) {
        let Cast { nodes, copies, writes_per_batch } = self;
        let history_under = |sabotage| {
            let rng = Rng::new(0);
            let plan = Plan { spares: 1, writes_per_batch, sabotage, ..Plan::calm(&rng, nodes) };
            Stage::play_in(World::with_plan(plan, rng), copies, script).history.take()
        };
        let violations = history_under(None).violations;
        assert!(violations.is_empty(), "{violations:#?}");
        for &(sabotage, promise) in sabotages {
            let violations = history_under(Some(sabotage)).violations;
            let is_caught = violations.iter().any(|it| it.promise == promise);
            assert!(is_caught, "{sabotage:?} does not break {promise:?}, but {violations:#?}");
        }
    }
}

impl Stage {
    /// Plays to the end of all maintenance, with all faults healed, and checks the books.
    pub fn play_in(
        world: Rc<World>,
        copies: usize,
        script: impl AsyncFnOnce(&Stage) + 'static,
    ) -> Rc<World> {
        let staged = world.clone();
        world.run(async move {
            let scripted = ScriptedCluster::form(staged, Copies::Anywhere(copies)).await;
            let stage = Stage { scripted: Rc::new(scripted), books: Rc::default() };
            stage.sleep(SETTLING).await;
            script(&stage).await;
            stage.heal();
            stage.sleep(SETTLING).await;
            tidy_up(stage.world()).await;
            check::all(stage.world(), &stage.books.borrow());
        });
        world
    }

    pub fn world(&self) -> &Rc<World> {
        &self.scripted.world
    }

    pub async fn any_row(&self) -> DocumentId {
        self.inserted((self.scripted.collection, key_numbered(self.world().rng.any()))).await
    }

    /// A new row with exactly these replicas.
    async fn row_on(&self, nodes: &[usize]) -> DocumentId {
        let is_new = |id: &DocumentId| !self.books.borrow().rows.contains_key(id);
        self.inserted(self.scripted.all_held_by(nodes).find(is_new).unwrap()).await
    }

    async fn inserted(&self, row: DocumentId) -> DocumentId {
        let outcome = self.transact(0, Level::All, &[Statement::Insert(row)]).await;
        assert!(is_acknowledged(&outcome), "{outcome:?}");
        self.sleep(Duration::from_millis(50)).await;
        row
    }

    /// Two rows on three nodes, and those nodes with the manager of the rows' locks first.
    async fn two_rows(&self) -> ([DocumentId; 2], [usize; 3]) {
        let rows = [self.row_on(&[0, 1, 2]).await, self.row_on(&[0, 1, 2]).await];
        self.sleep(SETTLING).await;
        let nodes = &self.world().nodes[..3];
        let set = ReplicaSet::new(nodes.iter().map(|node| node.cluster().me));
        let manager = nodes[0].disk.borrow().ledger.terms[&set].0.manager;
        let first = self.world().node_of(manager).unwrap().index;
        (rows, [0, 1, 2].map(|step| (first + step) % 3))
    }

    pub async fn transact(
        &self,
        node: usize,
        level: Level,
        statements: &[Statement],
    ) -> Option<Outcome> {
        let (books, statements) = (self.books.clone(), statements.to_vec());
        let session = async move |host| Teller::new(host, books).transact(level, &statements).await;
        self.world().session(node, session).await
    }

    fn start(&self, node: usize, statements: &[Statement]) -> Running {
        let (stage, statements) = (self.clone(), statements.to_vec());
        let transact = async move { stage.transact(node, Level::Quorum, &statements).await };
        self.world().executor.spawn(None, transact)
    }

    /// Runs the statements, and leaves the transaction open until the gate is opened.
    async fn begin(&self, node: usize, statements: &[Statement]) -> (Running, Rc<Gate>) {
        let gate = Rc::new(Gate::default());
        let running = self.start(node, &[statements, &[Statement::Await(gate.clone())]].concat());
        self.until("the statements end", || gate.is_reached()).await;
        (running, gate)
    }

    /// Runs the statements and begins the commit, whose writes then do not get to `missed`.
    async fn commit_without(
        &self,
        node: usize,
        missed: &[usize],
        statements: &[Statement],
    ) -> Running {
        let stamped = self.hold_at(node, "commit-stamped");
        let running = self.start(node, statements);
        self.until("the commit has its stamps", || stamped.is_reached()).await;
        self.cut(missed.iter().map(|&other| (node, other)));
        stamped.open();
        running
    }

    /// Commits the statements, with as many tries as the faults so far may cost.
    async fn commit(&self, node: usize, statements: &[Statement]) {
        let deadline = self.world().executor.now() + A_WHILE;
        while !is_acknowledged(&self.transact(node, Level::Quorum, statements).await) {
            if self.world().executor.now() > deadline {
                return self.expect("a transaction commits", false);
            }
            self.sleep(Duration::from_millis(100)).await;
        }
    }

    async fn expect_balances(&self, node: usize, rows: &[DocumentId], expected: &[i64]) {
        let mut balances = Vec::new();
        for &row in rows {
            self.commit(node, &[Statement::Read(row)]).await;
            let found = calls::get(self.world(), node, Level::Quorum, row).await;
            balances.extend(found.and_then(|it| it.0).map(|content| Account::of(&content).balance));
        }
        self.expect(&format!("the balances {balances:?} are {expected:?}"), balances == expected);
    }

    async fn expect_commit(&self, running: Running) {
        let outcome = running.join().await.unwrap();
        self.expect(&format!("{outcome:?} is a commit"), is_acknowledged(&outcome));
    }

    async fn expect_lost_locks(&self, running: Running) {
        let outcome = running.join().await.unwrap();
        let is_so = outcome.as_ref().is_some_and(|Outcome { fate, error }| {
            *fate == Fate::Refused && matches!(error.as_deref(), Some(Error::LocksLost))
        });
        self.expect(&format!("{outcome:?} is a loss of locks"), is_so);
    }

    /// Under sabotage a script goes on whatever happens, since the checks must find the damage.
    fn expect(&self, what: &str, is_so: bool) {
        if !is_so && self.world().plan.sabotage.is_none() {
            let history = self.world().history.borrow();
            let events = history.timeline.iter().rev().take(20).rev();
            let timeline: String = events.map(|it| format!("{:?} {}\n", it.at, it.text)).collect();
            panic!("it is not so that {what}, after\n{timeline}");
        }
    }

    async fn until(&self, what: &str, holds: impl Fn() -> bool) {
        await_condition(self.world(), AT_ONCE, A_WHILE, &holds).await;
        self.expect(what, holds());
    }

    async fn until_staged_on(&self, node: usize) {
        self.until("a write is staged", || self.has_staged(node)).await;
    }

    fn has_staged(&self, node: usize) -> bool {
        !self.world().nodes[node].disk.borrow().ledger.parts.is_empty()
    }

    async fn sleep(&self, duration: Duration) {
        self.world().executor.sleep(duration).await;
    }

    fn hold_at(&self, node: usize, failpoint: &str) -> Rc<Gate> {
        let gate = Rc::new(Gate::default());
        self.world().gates.borrow_mut().insert((node, failpoint.into()), gate.clone());
        gate
    }

    /// Replaces all cuts.
    fn cut(&self, cuts: impl IntoIterator<Item = (usize, usize)>) {
        self.world().cuts.replace(cuts.into_iter().collect());
    }

    /// Cuts this node off, and no other.
    fn isolate(&self, node: usize) {
        self.cut([]);
        self.world().exiles.replace([node].into());
    }

    fn heal(&self) {
        self.cut([]);
        self.world().exiles.take();
        self.world().maintenance_workers_stand_still.set(false);
    }

    /// A crash that loses all that was not flushed, and a start.
    fn restart(&self, node: usize) {
        self.world().nodes[node].unflushed.borrow_mut().truncate(1);
        halt(self.world(), node);
        self.world().note(node, None, "restarts");
        Server::start(self.world(), node);
    }

    /// Waits until these two take each other for up, on connections that work.
    async fn reconnect(&self, nodes: [usize; 2]) {
        for node in nodes {
            link::disconnect(self.world().nodes[node].server.borrow().as_ref().unwrap());
        }
        self.sleep(SETTLING).await;
    }
}

fn is_acknowledged(outcome: &Option<Outcome>) -> bool {
    matches!(outcome, Some(Outcome { fate: Fate::Acknowledged(_), .. }))
}

fn transfer([from, to]: [DocumentId; 2]) -> [Statement; 2] {
    [Statement::Update(from, -10), Statement::Update(to, 10)]
}
