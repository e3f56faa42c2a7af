//! Scripted runs in which operations meet puts, migrations, sweeps and purges in ways that random
//! runs seldom reach.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::migration::{Migration, Status};
use ring_core::cluster::quorum::Level;
use ring_core::cluster::reference::json_path::JsonPath;
use ring_core::cluster::reference::{Action, ParentLink, Reference};
use ring_core::control::{migrations, references};
use ring_core::coordinator::write_set::{Body, Edit, PendingChange};
use ring_core::document::identity::Identity;
use ring_core::document::json::Json;
use ring_core::document::operations::Operation;
use ring_core::document::operations::elements::ElementChange;
use ring_core::document::version::micros;
use ring_core::maintenance::migrate::{self, Verdict};
use ring_core::maintenance::{Pace, purge};
use ring_core::ports::host::Host;
use ring_core::ports::task_store::TaskStore;
use ring_core::protocol::jobs::MigrationProgress;

use super::increment;
use crate::extension::server::Backend;
use crate::faults::correct_clocks;
use crate::history::{DocumentId, Fate};
use crate::scenario::tidy_up;
use crate::scripts::three_nodes::{ThreeNodes, begin, on_three_nodes};
use crate::users::calls::{self, Calls, Trace, json};
use crate::users::maintenance_user::assignment;
use crate::world::WallClock;
use crate::world::plan::MAINTENANCE_INTERVAL;

/// What a migration multiplies by. No script makes this many increments.
const SCALE: u64 = 1_000_000;

impl ThreeNodes {
    async fn operate(&self, node: usize, level: Level, id: DocumentId, operation: Operation) {
        self.commit(node, level, async move |calls| calls.operate(id, "n", operation).await).await;
    }

    async fn count_up(&self, node: usize, id: DocumentId, times: u64) {
        for _ in 0..times {
            self.operate(node, Level::Quorum, id, increment("1")).await;
        }
    }

    async fn count(&self, node: usize, level: Level, id: DocumentId) -> u64 {
        count_in(&self.get(node, level, id).await.unwrap())
    }

    fn has_archived(&self, node: usize, id: DocumentId) -> bool {
        self.copy_on(node, id).unwrap().versions.unlisted_increments() > 0
    }
}

fn count_in(content: &Json) -> u64 {
    content.fields()["n"].parse().unwrap()
}

#[test]
fn a_late_put_takes_its_place_among_archived_increments() {
    for (before, after) in [(1, 200), (31, 40), (32, 72), (100, 100), (200, 9), (700, 700)] {
        on_three_nodes(before, async move |stage| {
            let id = stage.id(1);
            stage.put(0, Level::All, id, r#"{"n": 0}"#).await;
            stage.world.exiles.borrow_mut().insert(2);
            stage.count_up(0, id, before).await;
            stage.put(2, Level::One, id, r#"{"n": 5000}"#).await;
            stage.count_up(1, id, after).await;
            assert!(stage.has_archived(0, id));
            assert_eq!(stage.count(0, Level::Quorum, id).await, before + after);

            // This quorum has the put on one node and the increments on the other.
            stage.world.exiles.replace([1].into());
            let found = loop {
                if let Some((found, _)) = calls::get(&stage.world, 2, Level::Quorum, id).await {
                    break found.unwrap();
                }
                stage.world.executor.sleep(Duration::from_millis(10)).await;
            };
            assert_eq!(count_in(&found), 5000 + after);
            stage.world.exiles.take();
            tidy_up(&stage.world).await;
            assert_eq!(stage.count(1, Level::One, id).await, 5000 + after);
        });
    }
}

#[test]
fn a_read_leaves_a_replica_that_is_far_behind_to_its_hints() {
    const MISSED: u64 = 2000;
    on_three_nodes(0, async |stage| {
        let id = stage.id(1);
        stage.put(0, Level::All, id, r#"{"n": 0}"#).await;
        stage.world.exiles.borrow_mut().insert(2);
        stage.world.maintenance_workers_stand_still.set(true);
        stage.count_up(0, id, MISSED).await;
        stage.world.exiles.take();
        let await_peers = async |host: Backend| {
            while host.cluster().peers().any(|peer| host.suspects(peer.id)) {
                host.sleep(Duration::from_millis(10)).await;
            }
        };
        stage.world.session(2, await_peers).await;

        let own_count = || count_in(&stage.copy_on(2, id).unwrap().content);
        assert_eq!(stage.count(2, Level::Quorum, id).await, MISSED);
        assert_eq!(own_count(), 0, "the read moved increments");
        assert_eq!(stage.count(2, Level::All, id).await, MISSED);
        assert_eq!(own_count(), MISSED);
        stage.world.maintenance_workers_stand_still.set(false);
    });
}

async fn start_migration(host: &Backend) -> (Migration, MigrationProgress) {
    let assignment = assignment(host, host.cluster().collections[0].origin);
    (
        migrations::start(host, &assignment, false).await.unwrap(),
        MigrationProgress::new(&assignment),
    )
}

/// Multiplies every counter.
async fn finish_migration(
    host: &Backend,
    (migration, mut progress): (Migration, MigrationProgress),
) {
    let collection = &host.cluster().collections[0].clone();
    let scaled = |content: &Json| -> Verdict {
        Ok(Some(json(&format!(r#"{{"n": {}}}"#, count_in(content) * SCALE))))
    };
    while progress.unread.is_some() {
        let evaluate = |page: &[(_, &Json)]| Ok(page.iter().map(|row| scaled(row.1)).collect());
        (progress, _) =
            migrate::step(host, collection, &migration, progress, 10, evaluate).await.unwrap();
    }
    assert_eq!(progress.first_error, None);
    migrations::end(host, collection.origin, migration.ticket, Status::Done).await.unwrap();
}

#[test]
fn a_counter_is_migrated_once_and_loses_none_of_the_increments_that_go_on() {
    for seed in 0..12 {
        on_three_nodes(seed, async move |stage| {
            let (id, world) = (stage.id(1), &stage.world);
            stage.put(0, Level::All, id, r#"{"n": 0}"#).await;
            let (acknowledged, is_over) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(false)));
            let (user, counted, must_stop) = (stage.clone(), acknowledged.clone(), is_over.clone());
            let count = async move {
                let (world, mut in_doubt) = (&user.world, 0);
                while !must_stop.get() {
                    let step =
                        async move |calls: &mut Calls| calls.operate(id, "n", increment("1")).await;
                    match calls::transact(world, world.rng.below(3), Level::Quorum, step).await.fate
                    {
                        Fate::Acknowledged(_) => counted.update(|count| count + 1),
                        // Its own node's copy was locked, after another replica had it.
                        Fate::InDoubt => in_doubt += 1,
                        Fate::Refused => {}
                    }
                }
                in_doubt
            };
            let user = world.executor.spawn(None, count);
            // Some begin while the maintenance worker folds.
            world.executor.sleep(Duration::from_millis(2000 + 100 * seed)).await;
            let at_start = acknowledged.get();
            stage
                .on(1, async |host| finish_migration(&host, start_migration(&host).await).await)
                .await;
            let at_end = acknowledged.get();
            world.executor.sleep(MAINTENANCE_INTERVAL).await;
            is_over.set(true);
            let in_doubt = user.join().await.unwrap();

            tidy_up(world).await;
            let count = stage.count(0, Level::All, id).await;
            let (migrated, later) = (count / SCALE, count % SCALE);
            assert_eq!(migrated + later, acknowledged.get() + in_doubt, "seed {seed}");
            assert!(
                (at_start..=at_end + in_doubt).contains(&migrated),
                "seed {seed}: {count}, with {at_start} before it began"
            );
            assert!(at_start > 40 && at_end > at_start && later > 0, "seed {seed} shows little");
        });
    }
}

#[test]
fn the_sweeper_pulls_from_a_set_that_has_pending_operations() {
    let cases = [
        (true, None),
        (false, Some(ElementChange::Add as fn(_) -> _)),
        (true, Some(ElementChange::Add)),
        (true, Some(ElementChange::Append)),
    ];
    for (seed, (is_assigned, again)) in (0..).zip(cases.repeat(2)) {
        on_three_nodes(seed, async move |stage| {
            let (parent, child, world) = (stage.id(1), stage.id(2), &stage.world);
            let declare = async move |host: Backend| {
                let json_path = JsonPath::parse("n[]").unwrap();
                let link = ParentLink { json_path, prefix: None, parent: Identity::default() };
                let (action, copy) = (Action::Pull, Default::default());
                let reference = Reference {
                    id: 0,
                    parent: parent.0,
                    link,
                    action,
                    grace: 0,
                    missing_grace: None,
                    copy,
                };
                references::add(&host, child.0, &reference).await.unwrap();
            };
            stage.on(0, declare).await;
            stage.put(0, Level::All, parent, "{}").await;
            let mention = format!("\"{}\"", parent.1.id);
            stage
                .put(
                    0,
                    Level::All,
                    child,
                    &format!(r#"{{"n": [{}]}}"#, if is_assigned { &mention } else { "" }),
                )
                .await;
            let change = |change| Operation::Elements(vec![change]);
            if let Some(again) = again {
                stage.operate(1, Level::All, child, change(again(mention.clone()))).await;
            }
            stage.delete(parent).await;

            // The set always has unfolded operations. If one of them added the reference, it must
            // be folded before the sweep, which takes longer.
            let turns = if again.is_some() { 8 } else { 4 };
            let (mut added, deadline) =
                (Vec::new(), world.executor.now() + turns * MAINTENANCE_INTERVAL);
            // An addition that failed may still take effect, so it is repeated until it succeeds.
            let mut is_settled = true;
            while world.executor.now() < deadline || !is_settled {
                let addition = change(ElementChange::Add(added.len().to_string()));
                let add = async move |calls: &mut Calls| calls.operate(child, "n", addition).await;
                is_settled = calls::transact(world, 1, Level::Quorum, add).await.is_acknowledged();
                if is_settled {
                    added.push(added.len().to_string());
                }
                world.executor.sleep(Duration::from_millis(50)).await;
            }
            let set = stage.get(2, Level::All, child).await.unwrap();
            assert_eq!(set.fields()["n"], format!("[{}]", added.join(", ")), "seed {seed}");
        });
    }
}

/// The commit carries the document to replicas that have just purged it, archives and all.
#[test]
fn a_patch_that_revives_an_expired_counter_keeps_all_its_increments() {
    const LIFETIME: Duration = Duration::from_secs(2);
    for seed in 0..4 {
        on_three_nodes(seed, async move |stage| {
            let id = stage.id(1);
            let put = async move |calls: &mut Calls| {
                let expires_at = Some(calls.host.wall_clock() + micros(LIFETIME));
                calls.write(
                    id,
                    &PendingChange::Put(Body { content: json("{}"), expires_at }),
                    None,
                );
                Ok(())
            };
            stage.commit(0, Level::All, put).await;
            // Nothing is folded while a node is away.
            stage.world.exiles.borrow_mut().insert(2);
            stage.count_up(0, id, 50).await;
            assert!(stage.has_archived(0, id));

            let user = stage.clone();
            let revive = async move |host: Backend| {
                let (world, trace) = (&user.world, Trace::default());
                let mut calls = Calls::begin(host, Level::Quorum);
                let edit = Edit { expires_at: Some(None), ..Edit::default() };
                calls.patch(id, edit).await.unwrap();
                let patched_at = world.wall_time(0);
                world.executor.sleep(LIFETIME).await;
                world.exiles.take();

                // The commit reads the document again just before the purge would remove it.
                let purger = user.clone();
                let purge = async move |host: Backend| {
                    while purge::run(&host, &[id.0], host.server.policy(), Pace::BRISK)
                        .await
                        .is_err()
                    {
                        host.sleep(Duration::from_millis(100)).await;
                    }
                };
                world.executor.spawn(None, async move { purger.on(1, purge).await });
                let last_round = user.round_on(0) + 2;
                user.until("two rounds pass", || user.round_on(0) >= last_round).await;
                // Set the clocks back, since the commit would be refused once the document has
                // expired.
                world.nodes.iter().for_each(|it| it.wall_clock.set(WallClock::Frozen(patched_at)));
                let mut commit = pin!(calls.commit(&trace));
                begin(commit.as_mut()).await;
                world.await_purge(Duration::from_millis(800)).await;
                commit.await.unwrap();
                correct_clocks(world);
            };
            stage.on(0, revive).await;
            assert_eq!(stage.count(1, Level::All, id).await, 50, "seed {seed}");
        });
    }
}
