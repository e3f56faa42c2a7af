//! A node between a start and a crash, and the core's [`Host`] for its processes.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::iter;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::lease::LeaseTable;
use ring_core::cluster::state::{Cluster, CollectionId};
use ring_core::cluster::transaction::TxnId;
use ring_core::document::clock::Clock;
use ring_core::document::version::{Micros, NodeId, Stamp};
use ring_core::maintenance::tables::TableReconciler;
use ring_core::maintenance::{tasks, watermark};
use ring_core::ports::host::{Destination, Host, Instant, Ticket};
use ring_core::ports::leases::LeaseMemory;
use ring_core::ports::trust::Trust;
use ring_core::protocol::frame::Header;
use ring_core::protocol::leasing::{Answer, LeaseReply};
use ring_core::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use ring_core::protocol::outbox::Receipt;
use ring_core::protocol::properties::ServedBy;
use ring_core::replica;
use ring_core::transport::queue::{batch_reply, open_batch};

use super::link::{self, Link};
use super::outbox::OutboxChange;
use super::transaction::{Locks, Transaction};
use super::{leases, releases, tables, tampering};
use crate::checks;
use crate::checks::outbox::versions_in;
use crate::faults::disk_clones::DiskClone;
use crate::faults::{crash_point, partition_point, processes};
use crate::history::{CoveragePoint, background};
use crate::world::executor::{Handle, Subtask};
use crate::world::plan::Sabotage;
use crate::world::{Node, World};

const LOCK_POLL: Duration = Duration::from_millis(1);
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);
const SLOWEST_START_MILLIS: u64 = 3000;

pub struct Server {
    pub world: Rc<World>,
    pub index: usize,
    pub link: Link,
    pub locks: Locks,
    pub leases: RefCell<Box<LeaseTable>>,
    /// The peers that answered the last read of a collection under a lease.
    leases_met: RefCell<BTreeSet<(NodeId, CollectionId)>>,
    /// By process, the open transactions that other nodes may know of.
    pub announced: RefCell<BTreeMap<u32, TxnId>>,
    pub doubts: Cell<u64>,
    pub active_half: Cell<usize>,
    /// The changes that the maintenance worker's open transaction has made to the outbox.
    pub outbox_changes: RefCell<Vec<OutboxChange>>,
    pub reconciler: RefCell<TableReconciler>,
    /// From the moment of a crash until its processes have been ended.
    pub is_crashing: Cell<bool>,
    /// Whether this node has written since it last gave out an incarnation counter.
    pub has_written: Cell<bool>,
    trust: Cell<Trust>,
    clock: Clock,
}

impl Server {
    /// Does nothing to a node that is up.
    pub fn start(world: &Rc<World>, index: usize) {
        let node = &world.nodes[index];
        if node.server.borrow().is_some() {
            return;
        }
        releases::open_disk(world, node);
        let is_random = !world.is_sabotaged(Sabotage::SerialsRestartAtZero);
        let server = Rc::new(Server {
            world: world.clone(),
            index,
            link: Link::default(),
            locks: Locks::default(),
            leases: RefCell::new(leases::at_start(world, node)),
            leases_met: RefCell::default(),
            announced: RefCell::default(),
            doubts: Cell::new(0),
            active_half: Cell::new(0),
            outbox_changes: RefCell::default(),
            reconciler: RefCell::default(),
            is_crashing: Cell::new(false),
            has_written: Cell::new(false),
            trust: Cell::default(),
            clock: Clock::new(if is_random { world.rng.any() as u32 } else { 0 }),
        });
        link::start(&server);
        server.spawn(tables::reconcile);
        server.spawn(keep);
        server.spawn(leases::demand);
        node.server.replace(Some(server));
    }

    pub fn node(&self) -> &Node {
        &self.world.nodes[self.index]
    }

    pub fn trust(&self) -> Trust {
        let is_unearned = self.world.is_sabotaged(Sabotage::TrustIsNotEarned);
        if is_unearned { Trust::AtHome } else { self.trust.get() }
    }

    pub fn earn(&self, trust: Trust) {
        if trust > self.trust.get() {
            self.trust.set(trust);
            checks::fencing::earned(self, trust);
        }
    }

    /// Starts a process, which a crash ends.
    pub fn spawn<T: 'static>(
        self: &Rc<Self>,
        work: impl AsyncFnOnce(Backend) -> T + 'static,
    ) -> Handle<T> {
        let backend = Backend::new(self);
        self.world.executor.spawn(Some(self.index), async move { work(backend).await })
    }

    fn open(&self, batch: &[u8]) -> Vec<Envelope> {
        let mut envelopes = open_batch(batch).expect("a queue's batch decodes");
        if envelopes.len() > 1 {
            self.world.history().count(CoveragePoint::SharedBatch);
        }
        let watermark = self.node().cluster().watermark;
        for envelope in &mut envelopes {
            let Request::Merge(writes) = &mut envelope.request else { continue };
            if self.world.is_sabotaged(Sabotage::NoPurgeFence) {
                envelope.round = watermark.round;
                writes.iter_mut().for_each(|write| write.round = watermark.round);
            } else if writes.iter().any(|write| write.round + 2 <= watermark.round) {
                self.world.history().count(CoveragePoint::StaleData);
            }
        }
        envelopes
    }

    /// Waits while a trial of the batch meets the locks of other transactions.
    async fn give_way(&self, batch: &[u8]) {
        let meets_a_lock = || {
            let mut envelopes = open_batch(batch).expect("a queue's batch decodes");
            envelopes.retain(|it| matches!(it.request.properties().served_by, ServedBy::Session));
            let trial = Transaction::begin(self);
            replica::serve(&trial, envelopes);
            trial.has_met_a_lock()
        };
        self.locks.give_way(&self.world.executor, meets_a_lock).await;
    }

    /// The maintenance worker's answer to a batch from this node.
    pub async fn serve_self(&self, batch: &[u8]) -> Result<Bytes, Failure> {
        let deadline = self.world.executor.now() + LOCK_TIMEOUT;
        let (transaction, outcomes) = loop {
            self.give_way(batch).await;
            let transaction = Transaction::begin(self);
            let outcomes = replica::serve(&transaction, self.open(batch));
            if !transaction.awaits_cluster_lock() {
                break (transaction, outcomes);
            }
            drop(transaction);
            if self.world.executor.now() >= deadline {
                return Err(Failure::Busy);
            }
            self.world.executor.sleep(LOCK_POLL).await;
        };
        if transaction.installs() {
            // This stands for the exclusive lock: nobody can take the shared one in between.
            transaction.commit_at_once();
            partition_point(&self.world);
            crash_point(self).await;
            self.reconciler.borrow_mut().catch_up(self);
        } else {
            transaction.commit().await?;
        }
        Ok(batch_reply(batch, &outcomes))
    }
}

async fn keep(host: Backend) {
    let maintenance_worker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let tasks = tasks::tasks(&host, &*host.server).into_iter();
    let mut tasks: Vec<_> =
        tasks.map(|task| Subtask::new(task, maintenance_worker.clone())).collect();
    let world = &host.server.world;
    // Peers may come before it has checked the disk. That matters most where the disk is a backup.
    let is_backup = host.server.node().disk_clone.get() == Some(DiskClone::Backup);
    if world.fault(if is_backup { 0.8 } else { 0.05 }) {
        host.sleep(world.rng.millis(0..SLOWEST_START_MILLIS)).await;
    }
    loop {
        poll_fn(|_| {
            if world.maintenance_workers_stand_still.get() {
                return Poll::Ready(());
            }
            for task in &mut tasks {
                assert!(task.poll_if_woken().is_pending(), "a maintenance worker's task ended");
            }
            Poll::Pending
        })
        .await;
        world.executor.sleep(Duration::from_millis(100)).await;
    }
}

/// One process of a server.
pub struct Backend {
    pub server: Rc<Server>,
    /// The stamps that this process was given, in order.
    pub stamps: RefCell<Vec<Stamp>>,
    /// How many merges it sent that belong to no commit.
    pub repairs: Cell<u64>,
    /// The nodes that it sent a request to.
    pub asked: RefCell<BTreeSet<NodeId>>,
    /// The least and the greatest wall time that it was told.
    pub clock_readings: Cell<Option<(Micros, Micros)>>,
    /// After this many more reads, the process stalls while the GC watermark moves two rounds.
    pub reads_until_stall: Cell<Option<u32>>,
    /// Whether it is in a commit, which takes this node's locks as soon as it has its answers.
    is_committing: Cell<bool>,
    pub relies_on_leases: Cell<bool>,
}

impl Backend {
    pub fn new(server: &Rc<Server>) -> Backend {
        let (stamps, repairs, asked, clock_readings, reads_until_stall, is_committing) =
            Default::default();
        let (server, relies_on_leases) = (server.clone(), Cell::new(false));
        Backend {
            server,
            stamps,
            repairs,
            asked,
            clock_readings,
            reads_until_stall,
            is_committing,
            relies_on_leases,
        }
    }

    /// Runs the core's part of a commit, giving way to the writes that are under way on this node.
    pub async fn committing<T>(&self, commit: impl Future<Output = T>) -> T {
        self.is_committing.set(true);
        self.give_way().await;
        let result = commit.await;
        self.is_committing.set(false);
        result
    }

    async fn give_way(&self) {
        if self.is_committing.get() {
            self.server.locks.give_way(&self.server.world.executor, || true).await;
        }
    }

    /// A peer's session: the outcomes of a batch, once they are durable.
    pub async fn serve_peer(self, batch: Bytes) -> Result<Vec<Outcome>, Failure> {
        self.server.give_way(&batch).await;
        let envelopes = self.server.open(&batch);
        let changes = |e: &Envelope| {
            use Request::{Agree, Exchange, Merge, Stage};
            matches!(e.request, Merge(_) | Exchange(..) | Agree(_) | Stage(_))
        };
        let changes = envelopes.iter().any(changes);
        let relies_on_disk: Vec<_> =
            envelopes.iter().map(|it| it.request.relies_on_disk()).collect();
        let merges: Vec<_> = envelopes.iter().map(|it| (it.to, versions_in(&it.request))).collect();
        let transaction = Transaction::begin(&self.server);
        let version = Header::of(&batch).expect("it was opened").version;
        let outcomes = replica::serve_peer(&self, &transaction, version, envelopes).await;
        for (outcome, _) in iter::zip(&outcomes, relies_on_disk).filter(|(_, it)| *it) {
            checks::fencing::answered_from_disk(&self.server, outcome);
        }
        transaction.commit().await?;
        for (outcome, (node, writes)) in iter::zip(&outcomes, merges) {
            if outcome.as_ref().is_ok_and(Reply::is_done) {
                self.server.world.history().deliveries.note_merged(node, writes);
            }
        }
        if changes {
            crash_point(&self.server).await;
        }
        Ok(outcomes)
    }
}

impl Host for Backend {
    fn newest_level(&self) -> FeatureLevel {
        self.server.node().release.get()
    }

    fn locks_before_escalation(&self) -> usize {
        10_000
    }

    fn writes_per_batch(&self) -> usize {
        self.server.world.plan.writes_per_batch
    }

    fn cluster(&self) -> Rc<Cluster> {
        self.server.node().cluster()
    }

    fn timeout(&self) -> Duration {
        self.server.world.plan.timeout
    }

    fn now(&self) -> Instant {
        self.server.world.executor.now()
    }

    fn wall_clock(&self) -> Micros {
        let time = self.server.world.wall_time(self.server.index);
        let (least, greatest) = self.clock_readings.get().unwrap_or((time, time));
        self.clock_readings.set(Some((least.min(time), greatest.max(time))));
        time
    }

    fn random(&self) -> u64 {
        self.server.world.rng.any()
    }

    fn stamp(&self, me: NodeId, floor: Micros) -> Stamp {
        let Server { world, index, clock, .. } = &*self.server;
        let stamp = clock.stamp(me, world.wall_time(*index), floor);
        self.stamps.borrow_mut().push(stamp);
        stamp
    }

    fn suspects(&self, node: NodeId) -> bool {
        link::with_opinions(&self.server, |opinions| opinions.suspects.contains(&node))
    }

    fn lags(&self, node: NodeId) -> bool {
        link::with_opinions(&self.server, |opinions| opinions.laggards.contains(&node))
    }

    fn clock_is_disputed(&self) -> bool {
        link::clock_is_disputed(&self.server)
    }

    fn clock_is_skewed(&self) -> bool {
        link::clock_is_skewed(&self.server)
    }

    fn trust(&self) -> Trust {
        self.server.trust()
    }

    fn relies_on_leases(&self) -> bool {
        self.relies_on_leases.get()
    }

    fn expects_lease(&self, node: NodeId, collection: CollectionId) -> bool {
        let cluster = self.cluster();
        match node == cluster.me {
            true => self.server.leases(|table, _| table.caught_up(&cluster, collection).is_some()),
            false => self.server.leases_met.borrow().contains(&(node, collection)),
        }
    }

    fn note_lease(&self, node: NodeId, collection: CollectionId, is_held: bool) {
        let mut met = self.server.leases_met.borrow_mut();
        met.remove(&(node, collection));
        if is_held {
            met.insert((node, collection));
            self.server.world.history().count(CoveragePoint::AnswerUnderLease);
        }
    }

    async fn failpoint(&self, name: &str) {
        processes::failpoint(&self.server, name).await;
        self.give_way().await;
    }

    fn send(
        &self,
        to: Destination,
        mut envelope: Envelope,
        receipt: Option<Receipt>,
        patience: Duration,
    ) -> Ticket {
        if let (Request::Merge(writes), None) = (&envelope.request, receipt) {
            writes.iter().for_each(|write| background::observe(self, write));
            self.repairs.update(|repairs| repairs + 1);
        }
        if let Some(receipt) = receipt {
            self.server.world.history().deliveries.note_sent(receipt, &envelope.request);
        }
        self.asked.borrow_mut().insert(envelope.to);
        tampering::tamper(&self.server.world, &mut envelope);
        link::send(&self.server, to, envelope, receipt, patience)
    }

    async fn receive(&self, tickets: &[Ticket], until: Instant) -> Option<(Ticket, Outcome)> {
        let Server { world, index, link, .. } = &*self.server;
        let received = world.executor.before(until, link.receive(tickets)).await;
        if let Some((_, Ok(Reply::Leasing(LeaseReply::Revoked(Some(_)))))) = received {
            world.history().count(CoveragePoint::GrantAwaited);
        }
        if let (
            Some((_, Ok(Reply::Page(_) | Reply::UnderLeases(Answer::Page(_), _)))),
            [_],
            Some(left),
        ) = (&received, tickets, self.reads_until_stall.get())
        {
            self.reads_until_stall.set(left.checked_sub(1));
            if left == 0 {
                world
                    .session(*index, async |other| watermark::advance(&other, 2).await.unwrap())
                    .await;
            }
        }
        self.give_way().await;
        received
    }

    fn forget(&self, ticket: Ticket) {
        self.server.link.forget(ticket);
    }
}
