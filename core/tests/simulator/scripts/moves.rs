//! Changes of placement that random runs seldom reach, played step by step with no other faults.

use std::pin::pin;

use ring_core::cluster::error::Error;
use ring_core::cluster::layout::Copies;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::Cluster;
use ring_core::control::agree::change_state;
use ring_core::control::{changes, forcing, membership};
use ring_core::coordinator::own_node::install_here;
use ring_core::ports::host::Host;

use super::scripted::{A_WHILE, AT_ONCE, ScriptedCluster, assert_caught, play, run_until};
use crate::extension::server::Backend;
use crate::faults::losses::{POLL, await_fence, can_lose, is_one_of_two_voters};
use crate::history::Promise;
use crate::history::fields::key_numbered;
use crate::scenario::{await_condition, await_no_change};
use crate::users::operator;
use crate::world::plan::Sabotage;

#[test]
fn a_full_slot_is_streamed_to_each_new_replica() {
    play(3, 1, Copies::Anywhere(1), async |scripted| {
        let (collection, first) = scripted.held_by(&[1]);
        let keys = (0..).map(key_numbered).filter(|key| key.slot() == first.slot());
        for key in keys.take(20) {
            assert!(scripted.put(0, Level::One, (collection, key)).await);
        }
        let more =
            async move |host| changes::set_copies(&host, collection, &Copies::Anywhere(3)).await;
        scripted.world.session(2, more).await.unwrap().unwrap();
        await_no_change(&scripted.world).await;
        assert!(scripted.world.members().all(|node| node.disk.borrow().copies.len() == 20));
    });
}

#[test]
fn a_founder_waits_for_a_join_before_it_leaves_and_comes_back_under_a_new_identity() {
    play(1, 1, Copies::Anywhere(1), async |scripted| {
        let id = scripted.held_by(&[0]);
        assert!(scripted.put(0, Level::Quorum, id).await);
        scripted.join().await;
        assert!(matches!(scripted.leave(0).await, Err(Error::ChangeUnderWay(..))));
        await_no_change(&scripted.world).await;
        scripted.leave(0).await.unwrap();
        await_no_change(&scripted.world).await;
        assert_eq!(scripted.get(1, Level::Quorum, id).await, Some(true));

        let founder = scripted.world.nodes[0].cluster().me;
        let rejoin = async |host| operator::join(&host, None).await;
        assert_eq!(scripted.world.session(0, rejoin).await, Some(true));
        assert_ne!(scripted.world.nodes[0].cluster().me, founder);
    });
}

#[test]
fn one_node_of_two_can_be_switched_off_as_soon_as_it_has_left() {
    play(2, 1, Copies::Anywhere(2), async |scripted| {
        assert!(scripted.put(0, Level::Quorum, scripted.held_by(&[0, 1])).await);
        scripted.leave(0).await.unwrap();
        let [leaver, other] = [0, 1].map(|node| &scripted.world.nodes[node]);
        let is_going =
            || other.disk.borrow().acceptor.accepted().is_some_and(|(_, it)| it.is_alone());
        await_condition(&scripted.world, AT_ONCE, A_WHILE, is_going).await;
        scripted.world.cuts.borrow_mut().insert((0, 1));
        await_condition(&scripted.world, AT_ONCE, A_WHILE, || !leaver.is_member()).await;
        scripted.wipe(0);
        await_no_change(&scripted.world).await;
    });
}

#[test]
fn a_write_whose_every_replica_was_removed_is_refused_until_it_has_a_new_one() {
    play(3, 1, Copies::Anywhere(1), async |scripted| {
        scripted.join().await;
        let id = scripted.held_by(&[2]);
        scripted.remove(2).await;
        for level in [Level::Any, Level::Quorum] {
            assert!(!scripted.put(0, level, id).await);
        }
        await_no_change(&scripted.world).await;
        assert!(scripted.put(0, Level::Quorum, id).await);
    });
}

#[test]
fn a_removal_waits_for_the_only_replica_that_is_up_to_date() {
    play(5, 1, Copies::Anywhere(3), async |scripted| {
        let id = scripted.held_by(&[0, 1, 2]);
        scripted.world.exiles.replace([1, 2].into());
        assert!(scripted.put(1, Level::Quorum, id).await);
        scripted.remove(1).await;
        scripted.world.executor.sleep(A_WHILE).await;
        assert!(scripted.world.latest().unwrap().is_rereplicating());
        assert_eq!(scripted.get(0, Level::Quorum, id).await, None);
        scripted.world.exiles.take();
        await_no_change(&scripted.world).await;
        assert_eq!(scripted.get(0, Level::Quorum, id).await, Some(true));
    });
}

#[test]
fn what_a_removed_node_owed_for_slots_that_do_not_move_is_repaired_with_its_removal() {
    play(4, 1, Copies::Anywhere(3), async |scripted| {
        let id = scripted.held_by(&[0, 1, 2]);
        scripted.world.cuts.borrow_mut().insert((3, 2));
        assert!(scripted.put(3, Level::Quorum, id).await);
        scripted.remove(3).await;
        await_no_change(&scripted.world).await;
        assert!(scripted.world.nodes[2].disk.borrow().copies.contains_key(&id));
    });
}

#[test]
fn a_local_read_goes_further_if_the_local_replica_was_removed() {
    let copies = Copies::PerDc([("dc0".into(), 1), ("dc1".into(), 1)].into());
    play(4, 2, copies, async |scripted| {
        let id = scripted.held_by(&[1, 2]);
        assert!(scripted.put(0, Level::EachQuorum, id).await);
        scripted.remove(2).await;
        assert_eq!(scripted.get(0, Level::LocalQuorum, id).await, Some(true));
    });
}

#[test]
fn a_minority_can_be_forced_into_a_new_cluster_that_others_then_join() {
    for (nodes, survivors) in [(2, &["A"][..]), (4, &["A", "B"])] {
        play(nodes, 1, Copies::Anywhere(3), async move |scripted| {
            let id = scripted.held_by(&Vec::from_iter(nodes.saturating_sub(3)..nodes));
            assert!(scripted.put(0, Level::All, id).await);
            (survivors.len()..nodes).for_each(|node| scripted.wipe(node));
            let names: Vec<String> = survivors.iter().map(|&name| name.into()).collect();
            let force = async move |host| forcing::force_new_cluster(&host, &names, false).await;
            scripted.world.session(0, force).await.unwrap().unwrap();
            await_no_change(&scripted.world).await;
            scripted.join().await;
            await_no_change(&scripted.world).await;
            assert_eq!(scripted.get(nodes, Level::All, id).await, Some(true));
        });
    }
}

#[test]
fn a_node_that_never_heard_of_its_cancelled_join_comes_back_under_a_new_identity() {
    play(1, 1, Copies::Anywhere(1), async |scripted| {
        let (world, joiner) = (&scripted.world, scripted.world.clone());
        let join =
            async move { joiner.session(1, async |host| operator::join(&host, None).await).await };
        let joining = world.executor.spawn(None, join);
        let has_voted = || world.nodes[0].disk.borrow().acceptor.accepted().is_some();
        await_condition(world, AT_ONCE, A_WHILE, has_voted).await;
        world.exiles.replace([1].into());
        assert_eq!(joining.join().await, Some(Some(false)));
        await_condition(world, A_WHILE, A_WHILE, || world.latest().unwrap().joiner().is_some())
            .await;
        let (first, job) =
            (world.nodes[1].cluster().me, world.latest().unwrap().change.as_ref().unwrap().job);
        assert!(
            world
                .session(0, async move |host| changes::cancel(&host, job).await)
                .await
                .unwrap()
                .unwrap()
        );
        await_no_change(world).await;
        world.exiles.take();
        world.executor.sleep(A_WHILE).await;
        while world.session(1, async |host| operator::join(&host, None).await).await != Some(true) {
            assert!(world.executor.now() < 10 * A_WHILE, "it cannot join again");
        }
        assert_ne!(world.nodes[1].cluster().me, first);
    });
}

#[test]
fn a_node_that_has_left_is_not_taken_for_a_member_on_the_word_of_a_seed_that_is_behind() {
    play(4, 1, Copies::Anywhere(3), async |scripted| {
        let world = &scripted.world;
        scripted.leave(3).await.unwrap();
        let is_going = || {
            world.nodes[0]
                .disk
                .borrow()
                .acceptor
                .accepted()
                .is_some_and(|(_, it)| it.members.len() == 3)
        };
        await_condition(world, AT_ONCE, A_WHILE, is_going).await;
        world.cuts.replace([(0, 2), (1, 2), (2, 0), (2, 1)].into());
        await_condition(world, AT_ONCE, A_WHILE, || !world.nodes[3].is_member()).await;
        let (former, seed) = (world.nodes[3].cluster().me, world.nodes[2].address.clone());
        assert!(world.nodes[2].cluster().member(former).is_some());
        let join = async move |host: Backend| {
            membership::join(&host, &[seed], &host.server.node().candidate(), None).await
        };
        world.session(3, join).await.unwrap().unwrap();
        assert_ne!(world.nodes[3].cluster().me, former);
        world.cuts.take();
        await_no_change(world).await;
    });
}

#[test]
fn a_joiner_that_alone_has_heard_of_its_vote_can_be_lost() {
    play(2, 1, Copies::Anywhere(2), async |scripted| {
        let world = &scripted.world;
        assert!(scripted.put(0, Level::Quorum, scripted.held_by(&[0, 1])).await);
        scripted.join().await;
        let [first, _, joiner] = [0, 1, 2].map(|node| &world.nodes[node]);
        let switch = || {
            let disk = first.disk.borrow();
            disk.acceptor.accepted().map(|(_, it)| it.clone()).filter(|it| it.voters().len() == 3)
        };
        await_condition(world, AT_ONCE, A_WHILE, || switch().is_some()).await;
        let known = first.cluster();
        let needed =
            Vec::from_iter(world.members().map(|it| is_one_of_two_voters(&known, it.cluster().me)));
        assert_eq!(needed, [true, true, false]);

        // As if the announcement had reached only the joiner.
        let announced = Cluster::new(joiner.cluster().me, switch().unwrap());
        world.history().latest = Some(announced.clone());
        assert!(can_lose(world, announced.me) && !can_lose(world, known.me));
        scripted.remove(2).await;
        await_no_change(world).await;
    });
}

/// Of a few documents on the only node, some are the joiner's in the end.
async fn join_with_documents(scripted: &ScriptedCluster) {
    let ids = (0..8).map(|number| (scripted.collection, key_numbered(number)));
    for id in ids.clone() {
        assert!(scripted.put(0, Level::Quorum, id).await);
    }
    scripted.join().await;
    await_no_change(&scripted.world).await;
    for id in ids {
        assert!(scripted.get(0, Level::Quorum, id).await.is_some());
    }
}

#[test]
fn a_move_that_leaves_documents_behind_is_caught() {
    let promises = [Promise::Durability, Promise::Completeness];
    assert_caught(
        Sabotage::MovesCopyNothing,
        &promises,
        1,
        Copies::Anywhere(1),
        join_with_documents,
    );
}

#[test]
fn a_node_that_keeps_what_it_gave_up_is_caught() {
    let promises = [Promise::Convergence];
    assert_caught(
        Sabotage::OldCopiesAreKept,
        &promises,
        1,
        Copies::Anywhere(1),
        join_with_documents,
    );
}

#[test]
fn a_node_that_has_left_joins_again_though_it_installs_a_later_state_meanwhile() {
    play(3, 1, Copies::Anywhere(2), async |scripted| {
        let world = &scripted.world;
        scripted.leave(2).await.unwrap();
        await_no_change(world).await;
        let change = async |host| change_state(&host, |state| Ok(Some(state.next(|_| {})))).await;
        world.session(0, change).await.unwrap().unwrap();

        let join = async |host: Backend| {
            let (world, own) = (&host.server.world, host.cluster());
            let later = world.latest().unwrap();
            assert!(own.check_member().is_err() && own.epoch < later.epoch);
            let mut joining = pin!(operator::join(&host, None));
            // It asks the members only after it has looked at its own state.
            let has_looked = || host.asked.borrow().contains(&later.first_member().id);
            run_until(world, joining.as_mut(), has_looked).await;
            install_here(&host, &Cluster::new(own.me, later.state.clone())).await.unwrap();
            joining.await
        };
        assert_eq!(world.session(2, join).await, Some(true));
        await_no_change(world).await;
    });
}

#[test]
fn a_removed_node_is_fenced_though_all_the_members_that_it_knew_have_new_ids() {
    play(3, 1, Copies::Anywhere(2), async |scripted| {
        let world = &scripted.world;
        world.exiles.replace([2].into());
        let remove = async |host| changes::remove(&host, "C").await;
        world.session(0, remove).await.unwrap().unwrap();
        await_no_change_among(scripted, [0, 1]).await;
        for node in [0, 1] {
            scripted.leave(node).await.unwrap();
            await_no_change_among(scripted, [0, 1]).await;
            let join = async |host| operator::join(&host, None).await;
            assert_eq!(world.session(node, join).await, Some(true));
            await_no_change_among(scripted, [0, 1]).await;
        }
        world.exiles.take();
        assert!(await_fence(world, &world.nodes[2], || false).await);
    });
}

async fn await_no_change_among(scripted: &ScriptedCluster, nodes: [usize; 2]) {
    let is_over = || nodes.iter().all(|&it| scripted.world.nodes[it].cluster().change.is_none());
    await_condition(&scripted.world, POLL, A_WHILE, is_over).await;
    assert!(is_over(), "a change never ends");
}
