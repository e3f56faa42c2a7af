//! Three nodes that each hold every document, and no faults but a script's own.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::{CollectionId, CollectionName, Definition};
use ring_core::control::collections;
use ring_core::document::json::Json;
use ring_core::document::merge::Document;
use ring_core::ports::store::Store;

use crate::extension::releases;
use crate::extension::server::Backend;
use crate::extension::transaction::Transaction;
use crate::history::DocumentId;
use crate::history::fields::key_numbered;
use crate::scenario::{await_condition, form, tidy_up};
use crate::users::calls::{self, Calls, Trace};
use crate::world::World;
use crate::world::plan::Plan;
use crate::world::rng::Rng;

const LONGEST_WAIT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_micros(200);

#[derive(Clone)]
pub struct ThreeNodes {
    pub world: Rc<World>,
    pub collection: CollectionId,
}

/// Plays to the end of all maintenance, which must leave nothing behind.
pub fn on_three_nodes(seed: u64, script: impl AsyncFnOnce(&ThreeNodes) + 'static) {
    play(three_nodes(seed), script);
}

/// As [`on_three_nodes`], at feature level 1, where `put_if` votes and takes no lock.
pub fn on_three_old_nodes(seed: u64, script: impl AsyncFnOnce(&ThreeNodes) + 'static) {
    let world = three_nodes(seed);
    world.nodes.iter().for_each(|node| releases::install_old(&world, node));
    play(world, script);
}

fn three_nodes(seed: u64) -> Rc<World> {
    let rng = Rng::new(seed);
    World::with_plan(Plan { tombstone_min_age: Duration::ZERO, ..Plan::calm(&rng, 3) }, rng)
}

fn play(world: Rc<World>, script: impl AsyncFnOnce(&ThreeNodes) + 'static) {
    let staged = world.clone();
    world.run(async move {
        form(&staged).await;
        let create = async |host: Backend| {
            let name = CollectionName { schema: "public".into(), table: "x".into() };
            collections::create(&host, &name, "owner", &Definition::plain(3)).await.unwrap();
        };
        staged.session(0, create).await;
        let collection = staged.latest().unwrap().collections[0].id;
        let three_nodes = ThreeNodes { world: staged.clone(), collection };
        let is_known =
            || staged.members().all(|node| node.cluster().collection(collection).is_ok());
        three_nodes.until("the collection spreads", is_known).await;
        script(&three_nodes).await;
        tidy_up(&staged).await;
    });
    let history = world.history.borrow();
    assert!(history.violations.is_empty(), "{:#?}", history.violations);
}

/// Lets `work` go as far as it can without waiting. It then stands still until it is awaited.
pub async fn begin<T>(mut work: Pin<&mut impl Future<Output = T>>) {
    assert!(poll_fn(|context| Poll::Ready(work.as_mut().poll(context).is_pending())).await);
}

impl ThreeNodes {
    pub fn id(&self, number: u64) -> DocumentId {
        (self.collection, key_numbered(number))
    }

    pub async fn on<T: 'static>(
        &self,
        node: usize,
        work: impl AsyncFnOnce(Backend) -> T + 'static,
    ) -> T {
        self.world.session(node, work).await.unwrap()
    }

    pub async fn commit(
        &self,
        node: usize,
        level: Level,
        statements: impl AsyncFnOnce(&mut Calls) -> Result<(), Error> + 'static,
    ) {
        let ending = calls::transact(&self.world, node, level, statements).await;
        assert!(ending.is_acknowledged(), "{ending:?}");
    }

    pub async fn put(&self, node: usize, level: Level, id: DocumentId, content: &str) {
        let content = content.to_string();
        let put = async move |calls: &mut Calls| calls.put(id, &content).await;
        self.commit(node, level, put).await;
    }

    pub async fn delete(&self, id: DocumentId) {
        let delete = async move |calls: &mut Calls| calls.delete(id).await;
        self.commit(0, Level::All, delete).await;
    }

    /// Commits through the next node, while locks keep the write off every node but `holder`. No
    /// early repair follows, as when the coordinator has crashed.
    pub async fn leave_in_doubt(
        &self,
        holder: usize,
        id: DocumentId,
        statements: impl AsyncFnOnce(&mut Calls) + 'static,
    ) {
        let others = [1, 2].map(|step| (holder + step) % 3);
        let servers = others.map(|node| self.world.nodes[node].server.borrow().clone().unwrap());
        let blockers = servers.each_ref().map(|server| Transaction::begin(server));
        for blocker in &blockers {
            blocker.hold_cluster();
            blocker.insert_or_lock(id.0, &[(id.1, Document::default())]);
        }
        let before = self.copy_on(holder, id);
        let commit = async |host| {
            let mut calls = Calls::begin(host, Level::Quorum);
            statements(&mut calls).await;
            calls.commit(&Trace::default()).await.unwrap();
        };
        self.on(others[0], commit).await;
        self.world.executor.sleep(Duration::from_millis(10)).await;
        let has_it = |node| self.copy_on(node, id) != before;
        assert!(has_it(holder) && !others.into_iter().any(has_it));
    }

    pub async fn get(&self, node: usize, level: Level, id: DocumentId) -> Option<Json> {
        calls::get(&self.world, node, level, id).await.unwrap().0
    }

    pub fn copy_on(&self, node: usize, id: DocumentId) -> Option<Document> {
        self.world.nodes[node].disk.borrow().copies.get(&id).cloned()
    }

    /// The round of the GC watermark that a node has installed.
    pub fn round_on(&self, node: usize) -> u64 {
        self.world.nodes[node].cluster().watermark.round
    }

    pub async fn until(&self, what: &str, holds: impl Fn() -> bool) {
        await_condition(&self.world, POLL, LONGEST_WAIT, &holds).await;
        assert!(holds(), "it never happens that {what}");
    }
}
