//! Histories that random runs seldom reach, played step by step on a cluster with no other faults.

pub mod joins;
pub mod leases;
pub mod ledgers;
pub mod moves;
pub mod restores;
pub mod scans;
pub mod scripted;
pub mod suspicion;
pub mod three_nodes;
pub mod upgrades;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::reference::json_path::JsonPath;
use ring_core::cluster::reference::{Action, ParentLink, Reference};
use ring_core::cluster::state::{CollectionId, CollectionName, Definition};
use ring_core::control::{collections, references};
use ring_core::coordinator;
use ring_core::coordinator::documents::DocumentTarget;
use ring_core::coordinator::write_set::WriteSet;
use ring_core::document::identity::{Identity, Path};
use ring_core::document::merge::Document;
use ring_core::maintenance::sweep::undo::Undo;
use ring_core::maintenance::{Pace, purge, sweep};
use ring_core::ports::host::Host;
use ring_core::ports::store::Store;
use ring_core::ports::task_store::{Policy, TaskStore};
use uuid::Uuid;

use crate::checks;
use crate::extension::commit::commit;
use crate::extension::row_locks::RowLocks;
use crate::extension::server::Backend;
use crate::extension::transaction::Transaction;
use crate::history::fields::{BASE_FIELD, Fields, PARENT_FIELD, key_numbered, to_fields, to_json};
use crate::history::{CoveragePoint, DocumentId, Promise};
use crate::scenario::{form, tidy_up};
use crate::users::maintenance_user;
use crate::users::statements::Session;
use crate::world::World;
use crate::world::plan::{Plan, Rule};
use crate::world::rng::Rng;

const GRACE: Duration = Duration::from_secs(5);
/// Maintenance workers leave the first purges to the script.
const TOMBSTONE_MIN_AGE: Duration = Duration::from_secs(100);
/// Long enough for the maintenance workers to sweep.
const A_WHILE: Duration = Duration::from_secs(30);
const PARENT: u64 = 1;

/// Three nodes, with one copy of a parent and of its child.
#[derive(Clone)]
struct Stage {
    world: Rc<World>,
    parent: DocumentId,
    child: DocumentId,
    /// The node that holds the child, and one that does not.
    holder: usize,
    outsider: usize,
}

fn play(action: Action, script: impl AsyncFnOnce(Stage) + 'static) -> Rc<World> {
    play_by(Rule { action, grace: GRACE, missing_grace: None }, script)
}

fn play_by(rule: Rule, script: impl AsyncFnOnce(Stage) + 'static) -> Rc<World> {
    let rng = Rng::new(0);
    let plan =
        Plan { tombstone_min_age: TOMBSTONE_MIN_AGE, rule: Some(rule), ..Plan::calm(&rng, 3) };
    let world = World::with_plan(plan, rng);
    let staged = world.clone();
    world.run(async move { script(Stage::set(staged).await).await });
    assert!(world.history().violations.is_empty(), "{:#?}", world.history.borrow().violations);
    world
}

/// Plays to the end of all maintenance, and applies the checks of a random run.
fn assert_keeps_promises(script: impl AsyncFnOnce(&Stage) + 'static) {
    let world = play(Action::Delete, async |stage| {
        script(&stage).await;
        tidy_up(&stage.world).await;
    });
    let plan = Plan { tombstone_min_age: Duration::ZERO, ..world.plan };
    checks::history(&plan, &mut world.history());
    let history = world.history.borrow();
    assert!(history.violations.is_empty(), "{:#?}", history.violations);
}

impl Stage {
    async fn set(world: Rc<World>) -> Stage {
        form(&world).await;
        let [parents, children] = world.session(0, declare).await.unwrap();
        let (parent, child) = ((parents, key_numbered(PARENT)), (children, key_numbered(2)));
        let replica = world.nodes[0].cluster().placement(children).unwrap().replicas(&child.1)[0];
        let holder = world.nodes.iter().position(|node| node.cluster().me == replica).unwrap();
        let stage = Stage { world, parent, child, holder, outsider: (holder + 1) % 3 };
        stage.put(0, Level::All, parent, &[("a", 7)]).await;
        stage
    }

    async fn on<T: 'static>(
        &self,
        node: usize,
        work: impl AsyncFnOnce(Backend) -> T + 'static,
    ) -> T {
        self.world.session(node, work).await.unwrap()
    }

    async fn write(
        &self,
        node: usize,
        level: Level,
        statement: impl AsyncFnOnce(&mut Session) -> Result<(), Error> + 'static,
    ) {
        self.on(node, async move |host| {
            let mut session = Session::begin(&host, level);
            statement(&mut session).await.unwrap();
            commit(session).await;
        })
        .await;
    }

    async fn put(&self, node: usize, level: Level, id: DocumentId, values: &[(&str, u64)]) {
        let mut fields = fields(values);
        fields.insert(BASE_FIELD.into(), self.world.executor.serial());
        self.write(node, level, async move |session| session.put(id, fields, None).await).await;
    }

    async fn delete(&self, id: DocumentId) {
        self.write((self.holder + 2) % 3, Level::All, async move |session| {
            session.delete(id).await
        })
        .await;
    }

    async fn child(&self) -> Option<Fields> {
        let (collection, key) = self.child;
        let get = async move |host: Backend| {
            DocumentTarget { host: &host, collection, key, level: Level::All, pending: None }
                .get()
                .await
        };
        let mut found = to_fields(&self.on(0, get).await.unwrap()?);
        found.remove(BASE_FIELD);
        Some(found)
    }

    fn cut_outsider_from_holder(&self) {
        self.world.cuts.borrow_mut().insert((self.outsider, self.holder));
    }

    async fn sleep(&self, duration: Duration) {
        self.world.executor.sleep(duration).await;
    }

    /// Returns whether every node answered.
    async fn purge(self, pace: Pace) -> bool {
        let mut all = [self.parent.0, self.child.0];
        all.sort();
        self.on(self.holder, async move |host| {
            let policy = Policy { tombstone_min_age: Duration::ZERO, ..host.server.policy() };
            purge::run(&host, &all, policy, pace).await.is_ok()
        })
        .await
    }
}

/// The parents' id is the lower, so a purge takes them first.
async fn declare(host: Backend) -> [CollectionId; 2] {
    for table in ["x", "y"] {
        let name = CollectionName { schema: "public".into(), table: table.into() };
        collections::create(&host, &name, "owner", &Definition::plain(1)).await.unwrap();
    }
    let mut ids = [0, 1].map(|at| host.cluster().users_collections().nth(at).unwrap().id);
    ids.sort();
    let reference = maintenance_user::reference(&host.server.world, ids[0]).unwrap();
    references::add(&host, ids[1], &reference).await.unwrap();
    ids
}

fn fields(values: &[(&str, u64)]) -> Fields {
    values.iter().map(|&(name, value)| (name.into(), value)).collect()
}

#[test]
fn a_child_that_is_in_an_outbox_when_a_purge_begins_is_swept() {
    assert_keeps_promises(async |stage| {
        stage.cut_outsider_from_holder();
        stage.put(stage.outsider, Level::Any, stage.child, &[(PARENT_FIELD, PARENT)]).await;
        stage.delete(stage.parent).await;
        stage.sleep(Duration::from_millis(10)).await;
        stage.world.cuts.take();
        assert!(stage.clone().purge(Pace::AT_ONCE).await);
        stage.sleep(A_WHILE).await;
        assert_eq!(stage.child().await, None);
    });
}

#[test]
fn a_patch_outlives_the_purge_of_the_swept_document_that_it_revives() {
    assert_keeps_promises(async |stage| {
        stage.put(0, Level::All, stage.child, &[(PARENT_FIELD, PARENT)]).await;
        let (user, repointed) = (stage.clone(), fields(&[(PARENT_FIELD, 3)]));
        let expected = Some(repointed.clone());
        let transaction = async move |host: Backend| {
            let mut session = Session::begin(&host, Level::Any);
            session.patch(user.child, repointed, Vec::new()).await.unwrap();
            user.delete(user.parent).await;
            user.sleep(A_WHILE).await;
            assert_eq!(user.child().await, None);

            // The slow purge pauses between the parent and the child, with its wait for the GC
            // watermark already over.
            let purge = user.world.executor.spawn(None, user.clone().purge(Pace(1000.0)));
            user.world.await_purge(TOMBSTONE_MIN_AGE).await;
            commit(session).await;
            user.cut_outsider_from_holder();
            purge.join().await;
        };
        stage.on(stage.outsider, transaction).await;
        assert!(stage.world.history().coverage_points.contains_key(&CoveragePoint::SweptPurged));
        stage.world.cuts.take();
        stage.sleep(A_WHILE).await;
        assert_eq!(stage.child().await, expected);
    });
}

#[test]
fn what_was_swept_can_be_put_back_even_after_a_purge_and_then_stays() {
    for action in [Action::Delete, Action::Unset, Action::Pull] {
        play(action, async move |stage| {
            let before = [(PARENT_FIELD, PARENT), ("a", 8)];
            stage.put(0, Level::All, stage.child, &before).await;
            stage.delete(stage.parent).await;
            let swept = (action != Action::Delete).then(|| fields(&before[1..]));
            while stage.child().await != swept {
                assert!(stage.world.executor.now() < 2 * A_WHILE, "{action:?} never acts");
                stage.sleep(Duration::from_millis(100)).await;
            }
            if action == Action::Delete {
                assert!(stage.clone().purge(Pace::AT_ONCE).await);
            }
            let children = stage.child.0;
            for restored in [1, 0] {
                assert_eq!(
                    stage.on(1, async move |host| undo(&host, children).await).await,
                    restored
                );
                stage.delete(stage.parent).await;
                stage.sleep(A_WHILE).await;
                assert_eq!(stage.child().await, Some(fields(&before)), "{action:?}");
            }
        });
    }
}

#[test]
fn sweeping_purging_and_undoing_go_on_when_the_watermark_passes_any_of_their_reads() {
    let rule = Rule { action: Action::Delete, grace: Duration::ZERO, missing_grace: None };
    let has_stalled = Rc::new(Cell::new(true));
    let mut plays = 0;
    for reads in (0..).take_while(|_| has_stalled.take()) {
        plays += 1;
        let has_stalled = has_stalled.clone();
        play_by(rule, async move |stage| {
            stage.put(0, Level::All, stage.child, &[(PARENT_FIELD, PARENT)]).await;
            stage.delete(stage.parent).await;
            let (parents, children) = (stage.parent.0, stage.child.0);
            let calls = async move |host: Backend| {
                host.reads_until_stall.set(Some(reads));
                let policy = Policy { tombstone_min_age: Duration::ZERO, ..host.server.policy() };
                sweep::now(&host, &[children], policy).await.unwrap();
                purge::run(&host, &[parents, children], policy, Pace::AT_ONCE).await.unwrap();
                assert_eq!(undo(&host, children).await, 1, "stalled after {reads} reads");
                has_stalled.set(host.reads_until_stall.get().is_none());
            };
            stage.on(1, calls).await;
        });
    }
    assert!(plays > 3, "hardly a read stalled");
}

async fn undo(host: &Backend, collection: CollectionId) -> u64 {
    let (cluster, level, own) =
        (host.cluster(), Level::Any, RefCell::<WriteSet<Vec<u8>>>::default());
    let mut locks = RowLocks::new(&host.server);
    let mut undo = Undo {
        host,
        collection: cluster.collection(collection).unwrap(),
        level,
        locker: locks.locker(),
        own: &own,
        record: &|of, key, change, floor| own.borrow_mut().record(of, key, change, level, floor),
    };
    let restored = undo.since(0, None).await.unwrap();
    // A commit holds the GC watermark back.
    let stall = host.reads_until_stall.take();
    let transaction = Transaction::begin(&host.server);
    let (mut set, exposed) = (own.take(), Cell::new(false));
    let sending =
        coordinator::commit::commit(host, &transaction, &mut set, &mut locks.core, &exposed);
    let after = host.committing(sending).await.unwrap();
    transaction.commit().await.unwrap();
    after.send(host);
    locks.end(true);
    host.reads_until_stall.set(stall);
    restored
}

#[test]
fn a_copied_field_follows_its_parent_unless_the_sweep_is_paused() {
    play(Action::Report, async |stage| {
        let (parents, children) = (stage.parent.0, stage.child.0);
        let by_key = Identity::new(Some(&["c".into()]), None).unwrap();
        let id = by_key.id_for(&to_json(&fields(&[("c", 1)])), Uuid::nil()).unwrap();
        let parent = (parents, by_key.key_of(id));
        stage.put(0, Level::All, parent, &[("c", 1), ("a", 7)]).await;
        stage.put(0, Level::All, stage.child, &[("c", 1)]).await;
        let copying = async move |host: Backend| {
            let reference = Reference {
                link: ParentLink { json_path: JsonPath::parse("c")?, prefix: None, parent: by_key },
                copy: [("b".into(), Path::parse("a")?)].into(),
                ..maintenance_user::reference(&host.server.world, parents).unwrap()
            };
            references::add(&host, children, &reference).await?;
            sweep::now(&host, &[children], host.server.policy()).await
        };
        assert_eq!(stage.on(1, copying).await.unwrap(), 1);
        for (is_paused, written, copied) in [(false, 8, 8), (true, 9, 8), (false, 10, 10)] {
            let pause = async move |host| references::set_paused(&host, children, is_paused).await;
            stage.on(2, pause).await.unwrap();
            stage.put(0, Level::All, parent, &[("c", 1), ("a", written)]).await;
            stage.sleep(Duration::from_secs(10)).await;
            assert_eq!(stage.child().await, Some(fields(&[("c", 1), ("b", copied)])));
        }
    });
}

#[test]
fn a_parent_that_is_late_keeps_its_child_and_one_that_never_comes_does_not() {
    let rule = Rule { action: Action::Delete, grace: GRACE, missing_grace: Some(GRACE) };
    for is_late in [true, false] {
        play_by(rule, async move |stage| {
            let (parents, cluster) = (stage.parent.0, stage.world.nodes[stage.holder].cluster());
            let placement = cluster.placement(parents).unwrap();
            let is_on_holder =
                |&number: &u64| placement.replicas(&key_numbered(number)) == [cluster.me];
            let number = (PARENT + 1..).find(is_on_holder).unwrap();
            // A lock keeps the parent in an outbox, while every node answers.
            let server = stage.world.nodes[stage.holder].server.borrow().clone().unwrap();
            let (parent, blocker) = ((parents, key_numbered(number)), Transaction::begin(&server));
            blocker.hold_cluster();
            blocker.insert_or_lock(parents, &[(parent.1, Document::default())]);
            if is_late {
                stage.put(stage.outsider, Level::Any, parent, &[]).await;
            }
            stage.put(0, Level::All, stage.child, &[(PARENT_FIELD, number)]).await;
            stage.sleep(2 * A_WHILE).await;
            drop(blocker);
            stage.sleep(A_WHILE).await;
            assert_eq!(stage.child().await.is_some(), is_late);
        });
    }
}

#[test]
fn a_child_that_is_never_swept_is_caught() {
    play(Action::Delete, async |stage| {
        let children = stage.child.0;
        stage
            .on(0, async move |host| references::set_paused(&host, children, true).await)
            .await
            .unwrap();
        stage.put(0, Level::All, stage.child, &[(PARENT_FIELD, PARENT)]).await;
        stage.delete(stage.parent).await;
        stage.sleep(Duration::from_millis(10)).await;
        // As a purge would that did not wait for the sweep.
        for node in &stage.world.nodes {
            let Some(copy) = node.disk.borrow_mut().copies.remove(&stage.parent) else { continue };
            let purged = stage.world.stored(&node.disk.borrow(), copy);
            stage.world.history().purge(stage.parent, purged);
        }
        let leftover = checks::leftovers::find(&stage.world);
        assert!(matches!(leftover, Some((Promise::SweepsHappen, ..))), "{leftover:?}");
    });
}
