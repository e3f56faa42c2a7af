//! Filtered scans over replicas that have each missed something.

use ring_core::cluster::layout::Copies;
use ring_core::cluster::quorum::Level;
use ring_core::ports::host::Host;

use super::scripted::{ScriptedCluster, play, violations_in};
use crate::extension::commit::commit;
use crate::extension::releases;
use crate::extension::server::Backend;
use crate::history::fields::{Fields, key_numbered};
use crate::history::predicate::Predicate;
use crate::history::{DocumentId, Fate, Promise, Violation};
use crate::users::statements::Session;
use crate::world::World;
use crate::world::plan::{Plan, Sabotage, TIMEOUT};
use crate::world::rng::Rng;

const THREE: Copies = Copies::Anywhere(3);

fn fields(values: &[(&str, u64)]) -> Fields {
    values.iter().map(|&(name, value)| (name.into(), value)).collect()
}

/// Plays at feature level 1. With locks, the second of two patches would wait, and then repair.
fn violations_without_locks(
    sabotage: Option<Sabotage>,
    script: impl AsyncFnOnce(&ScriptedCluster) + 'static,
) -> Vec<Violation> {
    let rng = Rng::new(0);
    let world = World::with_plan(Plan { sabotage, ..Plan::calm(&rng, 3) }, rng);
    world.nodes.iter().for_each(|node| releases::install_old(&world, node));
    violations_in(world, THREE, script)
}

/// Puts a document on all three nodes, whose maintenance workers then stand still.
async fn new_document(scripted: &ScriptedCluster) -> DocumentId {
    let id = (scripted.collection, key_numbered(scripted.world.ids.borrow()[0]));
    assert!(scripted.put(0, Level::All, id).await);
    scripted.world.maintenance_workers_stand_still.set(true);
    id
}

/// Each patch is given as the node that coordinates it, the node that misses it, and what it sets.
/// All read the document before any commits, so none repairs another.
async fn patch_at_once(
    scripted: &ScriptedCluster,
    id: DocumentId,
    patches: &[(usize, usize, (&str, u64))],
) {
    let world = &scripted.world;
    world.cuts.replace(patches.iter().map(|&(node, missed, _)| (node, missed)).collect());
    let begin = |&(node, _, value): &(usize, usize, (&str, u64))| {
        let (server, set) = (world.nodes[node].server.borrow().clone().unwrap(), fields(&[value]));
        server.spawn(async move |host| {
            let mut session = Session::begin(&host, Level::Quorum);
            session.patch(id, set, Vec::new()).await.unwrap();
            host.sleep(2 * TIMEOUT).await;
            commit(session).await;
        })
    };
    for patch in Vec::from_iter(patches.iter().map(begin)) {
        patch.join().await;
    }
    world.cuts.take();
}

/// Counts the matches through the first node and the last, and then lets the maintenance workers go
/// on.
async fn count_without_the_middle_node(
    scripted: &ScriptedCluster,
    values: &[(&str, u64)],
) -> usize {
    let (world, collection) = (&scripted.world, scripted.collection);
    world.exiles.replace([1].into());
    let predicate = Predicate::Contains(fields(values));
    let scan = async move |host| {
        Session::begin(&host, Level::Quorum).scan(collection, 1, Some(&predicate)).await
    };
    let rows = world.session(0, scan).await.unwrap().unwrap();
    world.exiles.take();
    world.maintenance_workers_stand_still.set(false);
    rows.len()
}

async fn count_split_match(scripted: &ScriptedCluster) -> usize {
    let id = new_document(scripted).await;
    patch_at_once(scripted, id, &[(0, 2, ("a", 1)), (2, 0, ("b", 1))]).await;
    let patched =
        |node: usize| scripted.world.nodes[node].disk.borrow().copies[&id].versions.fields.len();
    assert_eq!([0, 1, 2].map(patched), [1, 2, 1]);
    count_without_the_middle_node(scripted, &[("a", 1), ("b", 1)]).await
}

#[test]
fn a_match_that_no_asked_replica_holds_is_found() {
    let script =
        async |scripted: &ScriptedCluster| assert_eq!(count_split_match(scripted).await, 1);
    let violations = violations_without_locks(None, script);
    assert!(violations.is_empty(), "{violations:?}");
}

#[test]
fn a_filter_that_spans_fields_is_caught() {
    let script =
        async |scripted: &ScriptedCluster| assert_eq!(count_split_match(scripted).await, 0);
    let violations = violations_without_locks(Some(Sabotage::FiltersSpanFields), script);
    assert!(violations.iter().any(|it| it.promise == Promise::Completeness), "{violations:?}");
}

#[test]
fn a_match_that_only_a_stale_replica_holds_is_not_found() {
    play(3, 1, THREE, async |scripted| {
        let id = new_document(scripted).await;
        patch_at_once(scripted, id, &[(0, 1, ("a", 1))]).await;
        patch_at_once(scripted, id, &[(2, 0, ("a", 2))]).await;
        assert_eq!(count_without_the_middle_node(scripted, &[("a", 1)]).await, 0);
    });
}

/// The write is staged on the first node alone, and would end the match. The first scan waits for
/// its decision, so the second, which asks the two other nodes, cannot go back in time.
#[test]
fn a_filtered_scan_does_not_go_back_in_time_around_a_write_in_doubt() {
    play(3, 1, THREE, async |scripted| {
        let (world, id) = (&scripted.world, new_document(scripted).await);
        patch_at_once(scripted, id, &[(2, 1, ("a", 1))]).await;
        world.cuts.replace([(2, 1)].into());
        let in_doubt = async move |host: Backend| {
            let mut session = Session::begin(&host, Level::Quorum);
            session.patch(id, fields(&[("a", 2)]), Vec::new()).await.unwrap();
            host.server.world.cuts.borrow_mut().insert((0, 2));
            commit(session).await;
        };
        world.session(2, in_doubt).await;
        assert_eq!(world.history().of(id).writes.last().unwrap().fate, Fate::InDoubt);
        assert_eq!(world.nodes[0].disk.borrow().ledger.vouched_writes(id).count(), 1);
        world.cuts.take();
        let count_without = async |away: usize| {
            world.exiles.replace([away].into());
            let predicate = Predicate::Contains(fields(&[("a", 1)]));
            let scan = async move |host| {
                Session::begin(&host, Level::Quorum).scan(id.0, 1, Some(&predicate)).await
            };
            world.session(1, scan).await.unwrap().ok().map(|rows| rows.len())
        };
        assert_eq!(count_without(2).await, None, "nobody has decided it yet");
        world.maintenance_workers_stand_still.set(false);
        world.executor.sleep(3 * TIMEOUT).await;
        assert_eq!([count_without(2).await, count_without(0).await], [Some(0), Some(0)]);
        world.exiles.take();
    });
}
