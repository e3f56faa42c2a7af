//! Reads under leases, beside the writes and faults that could make them stale.
//!
//! Most scripts are played again with a safeguard taken out, which must then break a promise.

use std::collections::BTreeSet;
use std::time::Duration;

use ring_core::cluster::layout::Copies;
use ring_core::cluster::lease::GRANT_TIME;
use ring_core::cluster::quorum::Level::{self, All, One, Quorum};
use ring_core::control::{changes, collections};
use ring_core::coordinator::documents::DocumentTarget;
use ring_core::ports::host::Host;
use ring_core::ports::leases::LeaseMemory;

use super::scripted::{self, A_WHILE, AT_ONCE, ScriptedCluster};
use crate::extension::leases::{CLOCK_RATES, set_clock_rate};
use crate::extension::server::{Backend, Server};
use crate::extension::transaction::Transaction;
use crate::faults::halt;
use crate::faults::processes::{freeze, thaw};
use crate::history::DocumentId;
use crate::history::Promise::{self, Completeness, FreshReads};
use crate::scenario::{await_condition, await_no_change};
use crate::users::statements::Session;
use crate::world::gate::Gate;
use crate::world::plan::Sabotage::{self, *};

const THREE: Copies = Copies::Anywhere(3);
const NODES: [usize; 3] = [0, 1, 2];
const A_MOMENT: Duration = Duration::from_millis(50);

fn play(script: impl AsyncFnOnce(&ScriptedCluster) + 'static) {
    scripted::play(3, 1, THREE, script);
}

#[track_caller]
fn assert_needed(
    sabotage: Sabotage,
    promise: Promise,
    script: impl AsyncFnOnce(&ScriptedCluster) + Copy + 'static,
) {
    scripted::assert_caught(sabotage, &[promise], 3, THREE, script);
}

impl ScriptedCluster {
    /// The other nodes that the node's lease rests on. None without a lease.
    pub fn grantors_of(&self, node: usize) -> Option<usize> {
        let (node, collection) = (&self.world.nodes[node], self.collection);
        let statuses =
            node.server.borrow().as_ref()?.leases(|it, now| it.statuses(&node.cluster(), now));
        let status = statuses.into_iter().find(|it| it.collection == collection && it.is_held);
        status.map(|it| it.grantors.len())
    }

    /// Has the nodes read often, and waits until both of the others back each one's lease.
    pub async fn lease(&self, nodes: &[usize]) {
        nodes.iter().for_each(|&node| self.world.nodes[node].is_read_often.set(true));
        let are_held = || nodes.iter().all(|&node| self.grantors_of(node) >= Some(2));
        await_condition(&self.world, AT_ONCE, 3 * A_WHILE, are_held).await;
        assert!(are_held(), "{nodes:?} get no leases");
    }

    async fn document(&self) -> DocumentId {
        let id = self.held_by(&NODES);
        assert!(self.put(0, All, id).await);
        id
    }

    /// How many other nodes a read asks.
    async fn others_asked(&self, node: usize, level: Level, id: DocumentId) -> usize {
        let get = async move |host: Backend| {
            Session::begin(&host, level).get(id).await.unwrap();
            host.asked.take().difference(&BTreeSet::from([host.cluster().me])).count()
        };
        self.world.session(node, get).await.unwrap()
    }

    /// Whether a local plan was admitted.
    async fn plan_locally(&self, node: usize) -> bool {
        let collection = self.collection;
        let read = async move |host| Session::begin(&host, Quorum).plan_locally(collection).await;
        self.world.session(node, read).await.flatten().is_some()
    }

    fn isolate(&self, node: usize) {
        self.world.exiles.replace([node].into());
    }

    fn heal(&self) {
        self.world.exiles.take();
        self.world.cuts.take();
        self.world.delays.take();
    }

    fn restart(&self, node: usize) {
        halt(&self.world, node);
        Server::start(&self.world, node);
    }

    async fn sleep(&self, duration: Duration) {
        self.world.executor.sleep(duration).await;
    }
}

#[test]
fn a_holder_answers_a_quorum_read_alone_and_sees_each_write_at_once() {
    play(async |it| {
        let id = it.document().await;
        // Until then, nodes that have just started name each other.
        it.sleep(2 * GRANT_TIME).await;
        assert_eq!(it.others_asked(0, Quorum, id).await, 1);
        it.lease(&NODES).await;
        for writer in NODES.repeat(3) {
            assert!(it.put(writer, Quorum, id).await);
            for reader in NODES {
                assert_eq!(it.get(reader, Quorum, id).await, Some(true));
            }
            it.sleep(A_MOMENT).await;
            assert_eq!(it.others_asked((writer + 1) % 3, Quorum, id).await, 0);
        }
        assert_eq!(it.others_asked(0, All, id).await, 2);
    });
}

#[test]
fn a_node_without_a_copy_asks_one_holder() {
    scripted::play(4, 1, THREE, async |it| {
        let id = it.document().await;
        it.lease(&NODES).await;
        assert_eq!(
            [it.others_asked(3, Quorum, id).await, it.others_asked(3, Quorum, id).await],
            [2, 1]
        );
    });
}

#[test]
fn a_write_waits_until_a_holder_that_is_cut_off_has_stopped_reading() {
    assert_needed(ClocksDriftTooFar, FreshReads, async |it| {
        let (world, id) = (&it.world, it.document().await);
        it.lease(&[2]).await;
        let [slowest, _, fastest] = CLOCK_RATES;
        let slowest = if world.is_sabotaged(ClocksDriftTooFar) { 0.1 } else { slowest };
        for (node, rate) in world.nodes.iter().zip([fastest, fastest, slowest]) {
            set_clock_rate(world, node, rate);
        }
        it.isolate(2);
        assert!(it.put(0, Quorum, id).await);
        for _ in 0..5 {
            it.get(2, Quorum, id).await;
        }
        it.heal();
    });
}

#[test]
fn a_grantor_that_restarts_waits_out_the_grants_that_it_forgot() {
    assert_needed(GrantsAreForgotten, Completeness, async |it| {
        let mut ids = it.all_held_by(&NODES);
        it.lease(&[2]).await;
        it.world.cuts.replace([(0, 2), (2, 0)].into());
        it.sleep(A_WHILE).await;
        assert_eq!(it.grantors_of(2), Some(1));
        it.isolate(2);
        it.restart(1);
        let id = loop {
            let id = ids.next().unwrap();
            if it.insert(1, Quorum, id).await {
                break id;
            }
        };
        it.get(2, Quorum, id).await;
        it.heal();
    });
}

#[test]
fn a_holder_shows_no_write_that_another_replica_could_then_miss() {
    let script = async |it: &ScriptedCluster, restarts| {
        let id = it.document().await;
        it.lease(&NODES).await;
        it.isolate(0);
        assert!(it.put(0, One, id).await);
        if restarts {
            it.restart(0);
        }
        it.get(0, Quorum, id).await;
        assert_eq!(it.get(1, Quorum, id).await, Some(true));
        it.heal();
    };
    assert_needed(MergesAreNotMarked, FreshReads, async move |it| script(it, false).await);
    play(async move |it| script(it, true).await);
}

#[test]
fn a_local_plan_waits_for_what_is_staged() {
    assert_needed(ReadsPassMarks, FreshReads, async |it| {
        let id = it.document().await;
        assert!(!it.plan_locally(1).await);
        it.lease(&NODES).await;
        for _ in 0..10 {
            assert!(it.put(0, Quorum, id).await);
            assert!(it.plan_locally(1).await);
        }
    });
}

#[test]
fn a_local_plan_shows_a_weak_write_only_once_it_is_settled() {
    assert_needed(MergesAreNotMarked, FreshReads, async |it| {
        let id = it.document().await;
        it.lease(&NODES).await;
        assert!(it.put(0, One, id).await);
        assert!(it.plan_locally(0).await);
        it.sleep(GRANT_TIME).await;
        it.isolate(0);
        assert!(it.put(0, One, id).await);
        it.plan_locally(0).await;
        it.get(1, Quorum, id).await;
        it.heal();
    });
}

#[test]
fn a_weak_write_is_settled_without_a_read() {
    play(async |it| {
        let id = it.document().await;
        it.lease(&NODES).await;
        assert!(it.put(0, One, id).await);
        assert!(it.others_asked(0, Quorum, id).await > 0);
        it.sleep(GRANT_TIME).await;
        for node in NODES {
            assert_eq!(it.others_asked(node, Quorum, id).await, 0);
        }
    });
}

#[test]
fn a_holder_first_gets_the_writes_that_it_missed() {
    assert_needed(CatchUpsCopyNothing, FreshReads, async |it| {
        let id = it.document().await;
        it.isolate(2);
        assert!(it.put(0, Quorum, id).await);
        it.sleep(A_WHILE).await;
        // The node that owes the write stays away.
        it.isolate(0);
        it.world.nodes[2].is_read_often.set(true);
        await_condition(&it.world, AT_ONCE, A_WHILE, || it.grantors_of(2).is_some()).await;
        assert_eq!(it.grantors_of(2), Some(1));
        assert_eq!(it.get(2, Quorum, id).await, Some(true));
        it.heal();
    });
}

#[test]
fn a_holder_first_waits_for_a_commit_that_began_before_its_grant() {
    assert_needed(CatchUpsAwaitNoWriters, Completeness, async |it| {
        // With this node's own merge held back, the other replicas' copies show nothing of the write.
        let (world, id, gate) = (&it.world, it.held_by(&NODES), std::rc::Rc::new(Gate::default()));
        it.sleep(A_WHILE).await;
        world.gates.borrow_mut().insert((0, "own-commit".into()), gate.clone());
        it.isolate(2);
        let writer = ScriptedCluster { world: world.clone(), collection: it.collection };
        let insert = world.executor.spawn(None, async move { writer.insert(0, Quorum, id).await });
        await_condition(world, AT_ONCE, A_WHILE, || gate.is_reached()).await;
        assert!(gate.is_reached());
        it.sleep(A_WHILE).await;
        it.isolate(1);
        world.nodes[2].is_read_often.set(true);
        it.sleep(A_WHILE).await;
        gate.open();
        assert_eq!(insert.join().await, Some(true));
        it.get(2, Quorum, id).await;
        it.heal();
    });
}

#[test]
fn a_holder_that_stands_still_during_a_read_does_not_trust_it() {
    play(async |it| {
        let (collection, key) = it.document().await;
        it.lease(&[0]).await;
        let read = async move |host: Backend| {
            host.relies_on_leases.set(true);
            let target =
                DocumentTarget { host: &host, collection, key, level: Quorum, pending: None };
            let stand_still = |time| host.server.node().booted_for.update(|booted| booted + time);
            [Duration::ZERO, GRANT_TIME].map(|time| {
                target.read_own_copy(&Transaction::begin(&host.server), || stand_still(time))
            })
        };
        assert_eq!(it.world.session(0, read).await, Some([Some(()), None]));
    });
}

#[test]
fn a_holder_that_is_frozen_and_thawed_gives_no_stale_answer() {
    play(async |it| {
        let id = it.document().await;
        for frozen in NODES {
            it.lease(&NODES).await;
            freeze(&it.world, frozen);
            assert!(it.put((frozen + 1) % 3, Quorum, id).await);
            thaw(&it.world, frozen);
            it.get(frozen, Quorum, id).await;
        }
    });
}

#[test]
fn levels_that_overlap_still_do_under_leases() {
    play(async |it| {
        it.lease(&NODES).await;
        let mut ids = it.all_held_by(&NODES);
        for (written, read) in [(All, One), (One, All), (Quorum, Level::Two)] {
            for (writer, reader) in [(0, 0), (0, 1), (1, 0), (2, 1)] {
                let id = ids.next().unwrap();
                assert!(it.put(writer, written, id).await);
                assert_eq!(it.get(reader, read, id).await, Some(true));
            }
        }
    });
}

#[test]
fn a_holder_that_a_writer_cannot_reach_in_time_loses_its_lease_and_does_not_flap() {
    const WRITES: usize = 1200;
    let faults: [fn(&ScriptedCluster); 3] = [
        |it| drop(it.world.cuts.replace([(0, 2)].into())),
        |it| it.world.delay([0, 2], Duration::from_millis(200)),
        |it| {
            [0, 1].into_iter().for_each(|node| it.world.delay([node, 2], Duration::from_millis(60)))
        },
    ];
    for fault in faults {
        play(async move |it| {
            it.lease(&NODES).await;
            fault(it);
            let mut slow = 0;
            for id in it.all_held_by(&NODES).take(WRITES) {
                let began = it.world.executor.now();
                assert!(it.insert(0, Quorum, id).await);
                slow += usize::from(it.world.executor.now() - began > 2 * A_MOMENT);
                it.sleep(2 * A_MOMENT).await;
            }
            // Refusals double from a second, so two minutes have room for seven.
            assert!((1..=WRITES / 30).contains(&slow), "{slow} writes waited");
            assert!(it.grantors_of(1).is_some());
            it.heal();
        });
    }
}

#[test]
fn reads_stay_fresh_while_slots_move_and_the_leases_come_back() {
    play(async |it| {
        let ids = Vec::from_iter(it.all_held_by(&NODES).take(8));
        let write_and_read = async |holders: &[usize]| {
            for (turn, &id) in ids.iter().cycle().take(200).enumerate() {
                assert!(it.put(turn % 3, Quorum, id).await);
                assert_eq!(it.get(turn / 3 % 3, Quorum, id).await, Some(true));
            }
            await_no_change(&it.world).await;
            it.lease(holders).await;
        };
        it.lease(&NODES).await;
        it.join().await;
        write_and_read(&[0, 1, 2, 3]).await;
        for copies in [4, 3] {
            let (collection, copies) = (it.collection, Copies::Anywhere(copies));
            let set = async move |host| changes::set_copies(&host, collection, &copies).await;
            it.world.session(0, set).await.unwrap().unwrap();
            write_and_read(&[0, 1, 2, 3]).await;
        }
        it.leave(3).await.unwrap();
        write_and_read(&NODES).await;
    });
}

#[test]
fn a_holder_that_is_removed_while_it_is_cut_off_does_not_go_on_reading() {
    play(async |it| {
        let id = it.document().await;
        it.lease(&NODES).await;
        it.isolate(2);
        let name = it.world.nodes[2].name.clone();
        let remove = async move |host| changes::remove(&host, &name).await;
        it.world.session(0, remove).await.unwrap().unwrap();
        assert!(it.put(0, Quorum, id).await);
        assert_eq!(it.get(2, Quorum, id).await, None);
        it.heal();
        await_no_change(&it.world).await;
    });
}

#[test]
fn a_holder_with_more_unsettled_writes_than_it_can_mark_gives_up_its_lease() {
    play(async |it| {
        let (collection, key) = it.document().await;
        it.lease(&[0]).await;
        let (node, server) =
            (&it.world.nodes[0], it.world.nodes[0].server.borrow().clone().unwrap());
        let mark =
            || server.change_leases(|table, _| table.mark(node.cluster().me, collection, key, 0));
        let marked = (1..10_000).find(|_| {
            mark();
            it.grantors_of(0).is_none()
        });
        assert_eq!(marked, Some(4097));
        it.lease(&[0]).await;
    });
}

#[test]
fn a_holder_that_misses_a_drop_does_not_go_on_reading() {
    play(async |it| {
        let id = it.document().await;
        it.lease(&[2]).await;
        it.isolate(2);
        let drop_it = async move |host: Backend| {
            let name = host.cluster().collection(id.0)?.name.clone();
            collections::drop(&host, &name, |_| Ok(())).await
        };
        it.world.session(0, drop_it).await.unwrap().unwrap();
        assert_eq!(it.grantors_of(2), None);
        it.heal();
    });
}
