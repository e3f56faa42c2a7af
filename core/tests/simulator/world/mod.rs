//! The machines, and all else that outlives a crash.

pub mod executor;
pub mod gate;
pub mod plan;
pub mod rng;

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::layout::Site;
use ring_core::cluster::state::{Address, Cluster};
use ring_core::control::membership::Candidate;
use ring_core::document::merge::Document;
use ring_core::document::version::{Micros, NodeId};

use self::executor::{Executor, Signal};
use self::gate::Gate;
use self::plan::{Plan, Sabotage};
use self::rng::Rng;
use crate::extension::disk::Disk;
use crate::extension::leases::CLOCK_RATES;
use crate::extension::server::{Backend, Server};
use crate::faults::disk_clones::DiskClone;
use crate::history::{DocumentId, Event, History, Promise, Stored, Violation};

const START_OF_TIME: Micros = 1_700_000_000_000_000;

#[derive(Clone, Copy, Debug)]
pub enum WallClock {
    Running { ahead_micros: i64 },
    Frozen(Micros),
}

pub struct Node {
    pub index: usize,
    pub name: String,
    pub address: Address,
    pub site: Site,
    /// The highest level that its release can run.
    pub release: Cell<FeatureLevel>,
    pub disk: RefCell<Disk>,
    /// The disk as it was before each commit that is not flushed yet. A crash goes back to one of
    /// these.
    pub unflushed: RefCell<Vec<Disk>>,
    /// Only the checks and the operator know this. To the cluster it is a node like any other.
    pub disk_clone: Cell<Option<DiskClone>>,
    /// One operator has plans for it, so the others do not make it join.
    pub is_reserved: Cell<bool>,
    pub wall_clock: Cell<WallClock>,
    /// What the clock that times leases showed when the run began, and how fast it goes.
    pub booted_for: Cell<Duration>,
    pub clock_rate: Cell<f64>,
    pub is_read_often: Cell<bool>,
    /// None while the node is down.
    pub server: RefCell<Option<Rc<Server>>>,
}

impl Node {
    fn new(index: usize, plan: &Plan, rng: &Rng) -> Node {
        let name = char::from(b'A' + index as u8).to_string();
        let (dc, zone) = (index % plan.dcs, index / plan.dcs % plan.zones);
        Node {
            index,
            address: Address { host: name.clone(), port: 5432, dbname: "ring".into() },
            name,
            site: Site {
                dc: format!("dc{dc}"),
                zone: format!("zone{zone}"),
                weight: rng.pick(plan.weights),
            },
            release: Cell::new(FeatureLevel::NEWEST),
            disk: RefCell::new(Disk::blank()),
            unflushed: RefCell::default(),
            disk_clone: Cell::new(None),
            is_reserved: Cell::new(false),
            wall_clock: Cell::new(WallClock::Running { ahead_micros: 0 }),
            booted_for: Cell::new(Duration::from_secs(3600) * (1 + index as u32)),
            clock_rate: Cell::new(rng.pick(&CLOCK_RATES)),
            is_read_often: Cell::new(rng.chance(plan.leases)),
            server: RefCell::new(None),
        }
    }

    pub fn cluster(&self) -> Rc<Cluster> {
        self.disk.borrow().cluster.clone()
    }

    pub fn candidate(&self) -> Candidate {
        Candidate {
            name: self.name.clone(),
            address: self.address.clone(),
            site: self.site.clone(),
        }
    }

    /// Whether its `init` or its `join` has taken effect on it.
    pub fn has_enrolled(&self) -> bool {
        self.cluster().members[0].address.is_some()
    }

    pub fn takes_itself_for_member(&self) -> bool {
        self.has_enrolled() && self.cluster().check_member().is_ok()
    }

    /// Whether it considers itself a member, and is not a backup or a clone.
    pub fn is_member(&self) -> bool {
        self.takes_itself_for_member() && self.disk_clone.get().is_none()
    }

    /// What no crash can take from it.
    pub fn flushed_disk(&self) -> Ref<'_, Disk> {
        Ref::filter_map(self.unflushed.borrow(), |it| it.first()).unwrap_or(self.disk.borrow())
    }

    /// The disk, for a commit that is flushed and so also flushes all earlier commits.
    pub fn disk_to_flush(&self) -> RefMut<'_, Disk> {
        self.unflushed.take();
        self.disk.borrow_mut()
    }
}

pub struct World {
    pub plan: Plan,
    pub rng: Rng,
    pub executor: Executor,
    pub nodes: Vec<Node>,
    /// Messages from the first node of a pair do not reach the second.
    pub cuts: RefCell<BTreeSet<(usize, usize)>>,
    /// What each message from the first node of a pair to the second takes longer.
    pub delays: RefCell<BTreeMap<(usize, usize), Duration>>,
    /// These nodes reach only each other, whatever else heals.
    pub exiles: RefCell<BTreeSet<usize>>,
    /// Pauses the maintenance workers, so that neither hints nor repair do what a script expects a
    /// read to do.
    pub maintenance_workers_stand_still: Cell<bool>,
    /// Where a script holds processes, by node and by the name of the failpoint.
    pub gates: RefCell<BTreeMap<(usize, String), Rc<Gate>>>,
    pub faults_are_on: Cell<bool>,
    pub users_have_left: Cell<bool>,
    /// The numbers of the ids that clients know of.
    pub ids: RefCell<Vec<u64>>,
    /// How many copies have been purged.
    pub purges: Cell<u64>,
    pub purged: Signal,
    pub installed: Signal,
    pub history: RefCell<History>,
}

impl World {
    pub fn new(seed: u64, sabotage: Option<Sabotage>) -> Rc<World> {
        let rng = Rng::new(seed);
        World::with_plan(Plan::new(&rng, sabotage), rng)
    }

    pub fn with_plan(plan: Plan, rng: Rng) -> Rc<World> {
        let ids = (0..=rng.below(6)).map(|_| rng.any()).collect();
        Rc::new(World {
            nodes: (0..plan.nodes + plan.spares)
                .map(|index| Node::new(index, &plan, &rng))
                .collect(),
            plan,
            rng,
            executor: Executor::default(),
            cuts: RefCell::default(),
            delays: RefCell::default(),
            exiles: RefCell::default(),
            maintenance_workers_stand_still: Cell::default(),
            gates: RefCell::default(),
            faults_are_on: Cell::new(false),
            users_have_left: Cell::new(false),
            ids: RefCell::new(ids),
            purges: Cell::new(0),
            purged: Signal::default(),
            installed: Signal::default(),
            history: RefCell::default(),
        })
    }

    /// Until `main` ends.
    pub fn run(&self, main: impl Future<Output = ()> + 'static) {
        self.executor.run(main);
        // A server refers to its world, which would keep both for ever.
        self.nodes.iter().for_each(|node| drop(node.server.take()));
    }

    pub fn members(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.is_member())
    }

    pub fn any_member(&self) -> Option<usize> {
        let members: Vec<_> = self.members().map(|node| node.index).collect();
        (!members.is_empty()).then(|| self.rng.pick(&members))
    }

    /// Clients cannot tell a backup from the node that it was taken of.
    pub fn any_server(&self) -> Option<usize> {
        let is_dialled = |node: &&Node| {
            node.takes_itself_for_member() && node.disk_clone.get() != Some(DiskClone::Clone)
        };
        let servers: Vec<_> = self.nodes.iter().filter(is_dialled).map(|it| it.index).collect();
        (!servers.is_empty()).then(|| self.rng.pick(&servers))
    }

    /// As far as it is flushed.
    pub fn disk_of(&self, id: NodeId) -> Option<Ref<'_, Disk>> {
        Some(self.node_of(id)?.flushed_disk())
    }

    pub fn node_of(&self, id: NodeId) -> Option<&Node> {
        self.nodes.iter().find(|node| node.disk_clone.get().is_none() && node.cluster().me == id)
    }

    /// The latest state that any node has installed.
    pub fn latest(&self) -> Option<Rc<Cluster>> {
        self.history.borrow().latest.clone()
    }

    /// Slows the messages between these two, both ways.
    pub fn delay(&self, [one, other]: [usize; 2], by: Duration) {
        self.delays.borrow_mut().extend([((one, other), by), ((other, one), by)]);
    }

    pub fn is_cut(&self, from: usize, to: usize) -> bool {
        let exiles = self.exiles.borrow();
        self.cuts.borrow().contains(&(from, to)) || exiles.contains(&from) != exiles.contains(&to)
    }

    /// Keeps in the history that a node had these copies until now.
    pub fn note_gone(&self, disk: &Disk, ids: impl Iterator<Item = DocumentId>) {
        for id in ids {
            let gone = self.stored(disk, disk.copies[&id].clone());
            self.history().forget(id, gone);
        }
    }

    /// The same for the staged writes that it had voted for, which count towards a level as copies do.
    pub fn note_votes_gone(&self, disk: &Disk) {
        let staged = disk.ledger.parts.values().flat_map(|part| &part.writes);
        for id in BTreeSet::from_iter(staged.map(|write| (write.collection, write.key))) {
            for write in disk.ledger.vouched_writes(id) {
                let gone = self.stored(disk, write.clone());
                self.history().forget(id, gone);
            }
        }
    }

    pub fn stored(&self, disk: &Disk, copy: Document) -> Stored {
        let (tick, time, cluster) = (self.executor.serial(), self.true_time(), &disk.cluster);
        let (node, placement_epoch) = (cluster.me, cluster.placement_epoch);
        let join_cancelled_at = self.history.borrow().cancellation_unknown_to(cluster);
        Stored { tick, time, node, join_cancelled_at, placement_epoch, copy }
    }

    pub fn true_time(&self) -> Micros {
        START_OF_TIME + self.executor.now().as_micros() as Micros
    }

    pub fn wall_time(&self, node: usize) -> Micros {
        let true_time = self.true_time();
        match self.nodes[node].wall_clock.get() {
            WallClock::Running { ahead_micros } => true_time.saturating_add_signed(ahead_micros),
            WallClock::Frozen(time) => time,
        }
    }

    /// Runs `work` in a session on a node. Gives none if the node is down, or crashes meanwhile.
    pub async fn session<T: 'static>(
        &self,
        node: usize,
        work: impl AsyncFnOnce(Backend) -> T + 'static,
    ) -> Option<T> {
        let server = self.nodes[node].server.borrow().clone()?;
        server.spawn(work).join().await
    }

    /// Waits until some node purges a copy, which is the worst moment for anything old to come.
    pub async fn await_purge(&self, longest: Duration) {
        let before = self.purges.get();
        let purge = self.purged.until(|| (self.purges.get() > before).then_some(()));
        self.executor.before(self.executor.now() + longest, purge).await;
        // The other replicas' purges are on their way.
        self.executor.sleep(self.rng.millis(0..10)).await;
    }

    pub fn fault(&self, probability: f64) -> bool {
        self.faults_are_on.get() && self.rng.chance(probability)
    }

    pub fn is_sabotaged(&self, sabotage: Sabotage) -> bool {
        self.plan.sabotage == Some(sabotage)
    }

    pub fn history(&self) -> RefMut<'_, History> {
        self.history.borrow_mut()
    }

    pub fn note(&self, node: usize, document: Option<DocumentId>, what: impl Display) {
        let text = format!("{} {what}", self.nodes[node].name);
        let (at, tick) = (self.executor.now(), self.executor.serial());
        self.history().timeline.push(Event { at, tick, document, text });
    }

    /// For a promise that is seen to break at this moment.
    pub fn broke(&self, promise: Promise, document: Option<DocumentId>, what: String) {
        let tick = self.executor.serial();
        self.history().violations.push(Violation { promise, document, tick, what });
    }
}
