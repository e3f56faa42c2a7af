//! The maintenance worker, which the link starts for each database. It serves this node's requests
//! to itself, keeps the collections' tables in step with the installed cluster state, and runs the
//! tasks of [`ring_core::maintenance::tasks`].
//!
//! The whole node depends on this one process. So its transactions are short and give up on locks
//! quickly, and no user's session can stall it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use pgrx::PgSqlErrorCode::{ERRCODE_LOCK_NOT_AVAILABLE, ERRCODE_T_R_DEADLOCK_DETECTED};
use pgrx::pg_sys::Oid;
use ring_core::cluster::lease::{LeaseTable, LeaseTime};
use ring_core::cluster::state::{Cluster, CollectionId};
use ring_core::control::indexes;
use ring_core::document::version::{NodeId, micros};
use ring_core::maintenance::indexes::IndexReconciler;
use ring_core::maintenance::tables::TableReconciler;
use ring_core::maintenance::tasks;
use ring_core::ports::host::{Host, Instant};
use ring_core::ports::leases::LeaseMemory;
use ring_core::ports::store::Store;
use ring_core::ports::task_store::{Hint, HintPlace, Policy, TaskStore};
use ring_core::ports::trust::Trust;
use ring_core::protocol::incarnation::IncarnationCounter;
use ring_core::protocol::outbox::DroppedHints;
use ring_core::protocol::paxos::Ballot;
use ring_core::protocol::report::{MoveProgress, TaskKind, Trouble};
use ring_core::transport::link::{Command, MemberList};

use super::job::{self, PgIndexJobs};
use super::migration::Runner;
use super::table_reconciler::PgTables;
use crate::pg::lock::{Mode, Sole, WorkClaim};
use crate::pg::xact::Aborted;
use crate::pg::{self, spi};
use crate::runtime::settings;
use crate::storage::report::{LAST_REPAIR, MOVED, TROUBLES};
use crate::storage::{self, Tables, catalog, heaps, incarnation, outbox};
use crate::txn::host::{self, PgHost};
use crate::txn::serve;

pub const FUNCTION: &str = "pg_ring_keeper";
/// Well inside the five seconds that `DROP DATABASE` waits for other sessions to go, so that the
/// worker notices the command and exits in time.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
/// How often to look for commands that a job blocks. It is well inside the default
/// `deadlock_timeout`, since a build may in turn wait for the command, and one of the two would
/// then be aborted.
const GIVE_WAY_INTERVAL: Duration = Duration::from_millis(250);
const SET_ASIDE_AGAIN_AFTER: Duration = Duration::from_millis(200);

pg::worker::entry_point!(pg_ring_keeper, main);

fn main(database: Oid) {
    pg::worker::begin(Some(database));
    pg::lock::become_sole(Sole::MaintenanceWorker);
    pg::shmem::shared().this_database().maintenance_worker_steps_aside.store(false, SeqCst);
    settings::SERVING.iter().for_each(|(name, value)| pg::guc::force(name, value));
    pg::guc::force("role", "none");
    host::run(async |host| {
        let maintenance_worker = MaintenanceWorker {
            host,
            published: Cell::default(),
            table_reconciler: RefCell::default(),
            index_reconciler: RefCell::default(),
            runner: RefCell::default(),
        };
        maintenance_worker.reconcile();
        maintenance_worker.finish_setting_aside();
        let mut tasks = if settings::is_standalone() {
            // A standalone node dials no peer, so it need not wait for one to vouch for it.
            maintenance_worker.raise_trust(Trust::Isolated);
            Vec::new()
        } else {
            let mut tasks = tasks::tasks(host, &maintenance_worker);
            tasks.push(Box::pin(drop_abandoned_indexes(host)));
            tasks
        };
        tasks.push(Box::pin(async {
            loop {
                host.sleep(HOUSEKEEPING_INTERVAL).await;
                maintenance_worker.table_reconciler.borrow_mut().tick(&PgTables);
                maintenance_worker.reconcile();
            }
        }));
        tasks.push(Box::pin(maintenance_worker.reconcile_rest()));
        tasks.push(Box::pin(async {
            loop {
                host.sleep(GIVE_WAY_INTERVAL).await;
                maintenance_worker.make_jobs_give_way();
            }
        }));
        poll_fn(|context| {
            // Exit, because the next link starts maintenance workers of its own.
            if host.has_lost_link() {
                return Poll::Ready(());
            }
            pg::worker::reload_settings_if_asked();
            maintenance_worker.serve();
            if maintenance_worker.index_reconciler.borrow().has_finished(&PgIndexJobs) {
                maintenance_worker.tend_indexes();
            }
            for task in &mut tasks {
                let _ = task.as_mut().poll(context);
            }
            Poll::Pending
        })
        .await;
    });
}

async fn drop_abandoned_indexes(host: &PgHost) {
    let is_open =
        |ticket| transaction(|| pg::lock::is_claimed(WorkClaim::Index(ticket))).unwrap_or(true);
    let mut without_any = None;
    loop {
        host.sleep(HOUSEKEEPING_INTERVAL).await;
        let cluster = host.cluster();
        if without_any != identity(&cluster) && indexes::has_uncommitted(&cluster) {
            // If this fails, the next turn tries again.
            let _ = indexes::drop_abandoned(host, is_open).await;
        } else {
            without_any = identity(&cluster);
        }
    }
}

thread_local! {
    /// True while a batch may have committed but has not been answered. An exit then must not count
    /// as stepping aside, which would tell the batch's senders that nothing was done.
    static OWES_ANSWER: Cell<bool> = const { Cell::new(false) };
}

/// Identifies an installed cluster state: the cluster's id, the epoch, and this node's id.
type InstalledState = (uuid::Uuid, u64, NodeId);

fn identity(cluster: &Cluster) -> Option<InstalledState> {
    Some((cluster.id, cluster.epoch, cluster.me))
}

struct MaintenanceWorker<'a> {
    host: &'a PgHost,
    /// The state that the link was last told of.
    published: Cell<Option<InstalledState>>,
    table_reconciler: RefCell<TableReconciler>,
    index_reconciler: RefCell<IndexReconciler<PgIndexJobs>>,
    runner: RefCell<Runner>,
}

impl MaintenanceWorker<'_> {
    fn serve(&self) {
        for (class, batch) in self.host.take_batches_to_serve() {
            let result = transaction(|| serve::own(&batch));
            // Reconcile before answering, so that whoever changed the state finds its tables in
            // place.
            if self.published.get() != identity(&self.host.cluster()) {
                OWES_ANSWER.set(true);
                self.reconcile();
                OWES_ANSWER.set(false);
            }
            let result = result
                .map_err(|aborted| serve::rolled_back(waited_for_lock(&aborted), aborted.message));
            self.host.command(&Command::Served(class, result));
            self.finish_setting_aside();
        }
    }

    /// Tells the link of a new cluster state, and tends tables, indexes and migrations. What is
    /// left of a large change of tables goes on in `reconcile_rest`.
    fn reconcile(&self) {
        let Ok(catalog) = transaction(catalog::current) else { return };
        let cluster = &catalog.cluster;
        if self.published.replace(identity(cluster)) != identity(cluster) {
            self.host.command(&Command::Installed(MemberList::of(cluster)));
            self.in_transaction("note which cluster has a member here", |_| {
                incarnation::displacement::follow(cluster)
            });
        }
        if settings::is_standalone() {
            return;
        }
        self.table_reconciler.borrow_mut().catch_up(&PgTables);
        self.tend_indexes();
        self.runner.borrow_mut().tend(cluster, cluster.me);
    }

    fn tend_indexes(&self) {
        let mut index_reconciler = self.index_reconciler.borrow_mut();
        index_reconciler.tend(&PgIndexJobs, &self.host.cluster());
        if index_reconciler.is_building()
            && let Err(aborted) = transaction(job::end_wait_for_snapshots)
        {
            complain(&aborted, "finish an index");
        }
    }

    async fn reconcile_rest(&self) {
        loop {
            let has_work = || self.table_reconciler.borrow().has_work();
            poll_fn(|_| if has_work() { Poll::Ready(()) } else { Poll::Pending }).await;
            self.table_reconciler.borrow_mut().work_between_requests(&PgTables);
            self.host.sleep(Duration::from_millis(1)).await;
        }
    }

    fn finish_setting_aside(&self) {
        while !settings::is_standalone()
            && !self.table_reconciler.borrow_mut().finish_setting_aside(&PgTables)
        {
            pg::wait::for_latch(pg::os::now() + SET_ASIDE_AGAIN_AFTER);
        }
    }

    /// Terminates jobs that block a user's command. Unlike [`transaction`], this locks none of
    /// pg_ring's tables, since that command may hold locks on them.
    fn make_jobs_give_way(&self) {
        if (self.index_reconciler.borrow().is_busy() || self.runner.borrow().is_busy())
            && let Err(aborted) = pg::xact::run(job::end_those_in_the_way)
        {
            complain(&aborted, "look for commands that wait for a job");
        }
    }

    /// Runs `work` in a transaction, and returns the default value if that fails. The calling task
    /// then tries again in its next turn.
    fn in_transaction<T: Default>(&self, purpose: &str, work: impl FnOnce(&Tables) -> T) -> T {
        try_in_store(purpose, work).unwrap_or_default()
    }
}

impl LeaseMemory for MaintenanceWorker<'_> {
    fn leases<T>(&self, read: impl FnOnce(&LeaseTable, LeaseTime) -> T) -> T {
        storage::leases::read(read)
    }

    fn change_leases<T>(&self, change: impl FnOnce(&mut LeaseTable, LeaseTime) -> T) -> T {
        storage::leases::change(change)
    }
}

impl TaskStore for MaintenanceWorker<'_> {
    type Outbox = Tables;

    fn with_outbox<T>(&self, purpose: &str, work: impl FnOnce(&Tables) -> T) -> Option<T> {
        try_in_store(purpose, work)
    }

    fn swap_halves(&self) {
        outbox::swap_halves();
    }

    fn hints(&self, node: NodeId, bytes: usize) -> Vec<Hint> {
        self.in_transaction("read hints", |tables| outbox::hints(tables, node, bytes))
    }

    fn remove_hints(&self, node: NodeId, places: &[HintPlace]) {
        self.in_transaction("remove hints", |tables| outbox::remove_hints(tables, node, places));
    }

    fn open_vote(&self) -> Option<Ballot> {
        self.in_transaction("read its vote", |tables| {
            tables.acceptor().accepted().map(|(ballot, _)| *ballot)
        })
    }

    fn doubts(&self) -> u64 {
        pg::shmem::shared().this_database().doubts.load(SeqCst)
    }

    fn note_doubt(&self) {
        pg::shmem::shared().this_database().doubts.fetch_add(1, SeqCst);
    }

    fn dropped_hints(&self) -> Vec<DroppedHints> {
        self.in_transaction("read its dropped hints", outbox::claim_dropped_hints)
    }

    fn clear_dropped_hints(&self, dropped_hints: &[DroppedHints]) {
        self.in_transaction("clear its dropped hints", |tables| {
            outbox::clear_dropped_hints(tables, dropped_hints)
        });
    }

    fn begin_incarnation(&self, incarnation: u64) -> bool {
        self.in_transaction("note its start", |tables| {
            incarnation::begin_incarnation(tables, incarnation);
            true
        })
    }

    fn incarnation_counter_of(&self, node: NodeId) -> Option<IncarnationCounter> {
        self.in_transaction("read a peer's incarnation counter", |tables| {
            tables.incarnation_counter_of(node)
        })
    }

    fn remember(&self, cluster: uuid::Uuid, node: NodeId, counter: IncarnationCounter) {
        self.in_transaction("keep a peer's incarnation counter", |tables| {
            incarnation::remember(tables, cluster, node, counter)
        });
    }

    fn lacks(&self, counter: IncarnationCounter) -> Option<bool> {
        self.in_transaction("read its incarnation counters", |tables| {
            Some(ring_core::replica::fencing::lacks(tables, counter))
        })
    }

    fn is_copy(&self) -> Option<bool> {
        self.in_transaction("check its data directory", |tables| {
            Some(incarnation::directory::is_copy(tables))
        })
    }

    fn adopt_directory(&self) {
        self.in_transaction("note its data directory", incarnation::directory::adopt);
    }

    fn raise_trust(&self, trust: Trust) {
        pg::shmem::shared().this_database().raise_trust(trust);
    }

    fn policy(&self) -> Policy {
        settings::policy()
    }

    fn written_at(&self, collection: CollectionId) -> Option<Instant> {
        heaps::written_at(collection)
    }

    fn note(&self, task_kind: TaskKind, trouble: Option<Trouble>) {
        TROUBLES.with_borrow_mut(|troubles| match trouble {
            Some(trouble) => troubles.insert(task_kind, trouble),
            None => troubles.remove(&task_kind),
        });
    }

    fn note_undecided(&self, count: usize, since: Option<Instant>) {
        let slot = pg::shmem::shared().this_database();
        slot.undecided.store(count as u64, SeqCst);
        slot.undecided_since.store(since.map_or(0, micros), SeqCst);
    }

    fn note_move(&self, progress: MoveProgress) {
        MOVED.set(Some(progress));
    }

    fn note_repair(&self) {
        LAST_REPAIR.set(Some(pg::os::wall_clock()));
    }
}

/// Runs `work` in a transaction. Exits the process instead if the extension is gone, or if a
/// command needs the database to itself. The link then starts a new maintenance worker, whose login
/// waits until that command is over.
pub(super) fn transaction<T>(work: impl FnOnce() -> T) -> Result<T, Aborted> {
    let result = pg::xact::run(|| {
        let is_installed = catalog::node_table().is_some_and(|node_table| {
            pg::lock::table(node_table, Mode::AccessShare);
            catalog::node_table().is_some()
        });
        let is_wanted = pg::lock::database_is_wanted();
        if is_wanted {
            let peers = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                         WHERE usename = 'ring_peer' AND datname = current_database()";
            spi::execute(peers, ());
        }
        if is_wanted || !is_installed {
            job::end_all();
            pg::shmem::shared()
                .this_database()
                .maintenance_worker_steps_aside
                .store(!OWES_ANSWER.get(), SeqCst);
            pg::worker::exit();
        }
        work()
    });
    // Load the catalog now, because tasks read it between transactions, when it cannot be loaded.
    if catalog::needs_loading()
        && let Err(aborted) = pg::xact::run(catalog::current)
    {
        complain(&aborted, "load the cluster's state");
        pg::worker::exit();
    }
    result
}

/// Runs `work` on pg_ring's tables in a transaction. Returns `None` if that was rolled back, and
/// logs a warning unless the cause was a wait for a lock.
pub(super) fn try_in_store<T>(purpose: &str, work: impl FnOnce(&Tables) -> T) -> Option<T> {
    transaction(|| storage::open(work)).inspect_err(|aborted| complain(aborted, purpose)).ok()
}

pub(super) fn waited_for_lock(aborted: &Aborted) -> bool {
    matches!(aborted.code, ERRCODE_LOCK_NOT_AVAILABLE | ERRCODE_T_R_DEADLOCK_DETECTED)
}

pub(super) fn complain(aborted: &Aborted, purpose: &str) {
    if !waited_for_lock(aborted) {
        warn(purpose, &aborted.message);
    }
}

pub(super) fn warn(purpose: &str, cause: &str) {
    pgrx::warning!("pg_ring could not {purpose}, and will try again: {cause:?}");
}
