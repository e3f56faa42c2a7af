//! A cluster with no faults but a script's own, judged as a random run is.

use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::layout::Copies;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::{CollectionId, CollectionName, Definition};
use ring_core::control::{changes, collections};
use ring_core::coordinator::write_set::{FRESH, Floor};
use ring_core::ports::host::Host;

use crate::checks;
use crate::extension::commit::commit;
use crate::extension::disk::Disk;
use crate::extension::server::{Backend, Server};
use crate::faults::halt;
use crate::history::fields::{BASE_FIELD, key_numbered};
use crate::history::{DocumentId, Fate, Promise, Violation};
use crate::scenario::{form, tidy_up};
use crate::users::operator;
use crate::users::statements::Session;
use crate::world::World;
use crate::world::plan::{Plan, Sabotage};
use crate::world::rng::Rng;

pub const A_WHILE: Duration = Duration::from_secs(20);
pub const AT_ONCE: Duration = Duration::from_micros(100);

/// A cluster with one collection, and one spare machine, which is the last.
pub struct ScriptedCluster {
    pub world: Rc<World>,
    pub collection: CollectionId,
}

/// Plays to the end of all maintenance, and applies the checks of a random run.
pub fn play(
    nodes: usize,
    dcs: usize,
    copies: Copies,
    script: impl AsyncFnOnce(&ScriptedCluster) + 'static,
) {
    let violations = violations_of(None, nodes, dcs, copies, script);
    assert!(violations.is_empty(), "{violations:#?}");
}

pub fn violations_of(
    sabotage: Option<Sabotage>,
    nodes: usize,
    dcs: usize,
    copies: Copies,
    script: impl AsyncFnOnce(&ScriptedCluster) + 'static,
) -> Vec<Violation> {
    let rng = Rng::new(0);
    let plan = Plan { spares: 1, dcs, sabotage, ..Plan::calm(&rng, nodes) };
    violations_in(World::with_plan(plan, rng), copies, script)
}

pub fn violations_in(
    world: Rc<World>,
    copies: Copies,
    script: impl AsyncFnOnce(&ScriptedCluster) + 'static,
) -> Vec<Violation> {
    let staged = world.clone();
    world.run(async move {
        let scripted = ScriptedCluster::form(staged, copies).await;
        script(&scripted).await;
        tidy_up(&scripted.world).await;
    });
    checks::history(&world.plan, &mut world.history());
    world.history.take().violations
}

impl ScriptedCluster {
    pub async fn form(world: Rc<World>, copies: Copies) -> ScriptedCluster {
        form(&world).await;
        let create = async move |host: Backend| {
            let name = CollectionName { schema: "public".into(), table: "x".into() };
            let definition = Definition { copies, ..Definition::plain(1) };
            collections::create(&host, &name, "owner", &definition).await.unwrap();
            host.cluster().collections[0].id
        };
        let collection = world.session(0, create).await.unwrap();
        ScriptedCluster { world, collection }
    }

    /// A document that has exactly these replicas, and would have them if a move took effect.
    pub fn held_by(&self, nodes: &[usize]) -> DocumentId {
        self.all_held_by(nodes).next().unwrap()
    }

    pub fn all_held_by(&self, nodes: &[usize]) -> impl Iterator<Item = DocumentId> {
        let placement = self.world.latest().unwrap().placement(self.collection).unwrap();
        let ids: Vec<_> = nodes.iter().map(|&node| self.world.nodes[node].cluster().me).collect();
        let fits = move |key: &_| {
            placement.replicas(key).len() == ids.len()
                && ids.iter().all(|&id| placement.stays_on(key, id))
        };
        (0..10_000).map(key_numbered).filter(fits).map(|key| (self.collection, key))
    }

    /// Returns whether it was acknowledged.
    pub async fn put(&self, node: usize, level: Level, id: DocumentId) -> bool {
        self.put_above(None, node, level, id).await
    }

    /// Under an id that was just generated, it needs no lock and is not staged.
    pub async fn insert(&self, node: usize, level: Level, id: DocumentId) -> bool {
        self.put_above(FRESH, node, level, id).await
    }

    async fn put_above(&self, floor: Floor, node: usize, level: Level, id: DocumentId) -> bool {
        let before = self.world.history().of(id).writes.len();
        let put = async move |host| {
            let mut session = Session::begin(&host, level);
            if session.put(id, [(BASE_FIELD.into(), session.tick())].into(), floor).await.is_ok() {
                commit(session).await;
            }
        };
        self.world.session(node, put).await;
        matches!(self.world.history().of(id).writes.get(before), Some(it) if matches!(it.fate, Fate::Acknowledged(_)))
    }

    /// Whether it was found, unless the read failed.
    pub async fn get(&self, node: usize, level: Level, id: DocumentId) -> Option<bool> {
        let get = async move |host| Session::begin(&host, level).get(id).await.ok();
        self.world.session(node, get).await??;
        Some(self.world.history().of(id).reads.last()?.found.is_some())
    }

    pub async fn join(&self) {
        let join = async |host| operator::join(&host, None).await;
        assert_eq!(self.world.session(self.world.plan.nodes, join).await, Some(true));
    }

    pub async fn leave(&self, node: usize) -> Result<u64, Error> {
        self.world.session(node, async |host| changes::leave(&host).await).await.unwrap()
    }

    /// Through the first node. The machine comes back empty.
    pub async fn remove(&self, node: usize) {
        self.wipe(node);
        let name = self.world.nodes[node].name.clone();
        self.world
            .session(0, async move |host| changes::remove(&host, &name).await)
            .await
            .unwrap()
            .unwrap();
    }

    pub fn wipe(&self, node: usize) {
        halt(&self.world, node);
        self.world.nodes[node].disk.replace(Disk::blank());
        Server::start(&self.world, node);
    }
}

/// Asserts that a script passes, and breaks these promises under `sabotage`. It is for sabotage
/// that few random runs expose.
#[track_caller]
pub fn assert_caught(
    sabotage: Sabotage,
    promises: &[Promise],
    nodes: usize,
    copies: Copies,
    script: impl AsyncFnOnce(&ScriptedCluster) + Copy + 'static,
) {
    play(nodes, 1, copies.clone(), script);
    let violations = violations_of(Some(sabotage), nodes, 1, copies, script);
    for promise in promises {
        assert!(
            violations.iter().any(|it| it.promise == *promise),
            "{promise:?} in {violations:?}"
        );
    }
}

/// Lets `work` go on until `holds`. It then stands still, as a stalled process does, until it is
/// awaited.
pub async fn run_until(world: &World, mut work: Pin<&mut impl Future>, holds: impl Fn() -> bool) {
    while !holds() {
        let ended = world.executor.before(world.executor.now() + AT_ONCE, work.as_mut()).await;
        assert!(ended.is_none(), "it ended too soon");
    }
}
