//! Backups and clones in situations that random runs seldom reach.

use std::pin::pin;

use ring_core::cluster::error::Error;
use ring_core::cluster::layout::Copies;
use ring_core::cluster::quorum::Level;
use ring_core::control::agree::change_state;
use ring_core::ports::host::Host;
use ring_core::ports::trust::Trust;
use ring_core::protocol::paxos::{Ballot, Proposal};

use super::scripted::{A_WHILE, AT_ONCE, ScriptedCluster, play, run_until};
use crate::extension::disk::Disk;
use crate::extension::server::Backend;
use crate::faults::disk_clones::{DiskClone, declare, impersonate, knows_better, start_from_copy};
use crate::faults::losses::{POLL, await_fence};
use crate::faults::swap_disk;
use crate::history::fields::key_numbered;
use crate::scenario::{await_condition, await_no_change};
use crate::users::operator;
use crate::world::plan::TIMEOUT;

async fn assert_is_fenced(scripted: &ScriptedCluster, index: usize) {
    let node = &scripted.world.nodes[index];
    assert!(await_fence(&scripted.world, node, || false).await);
    swap_disk(&scripted.world, node, Disk::blank());
}

#[test]
fn one_peer_that_knows_better_fences_a_backup_if_all_are_up() {
    play(3, 1, Copies::Anywhere(3), async |scripted| {
        let (world, id) = (&scripted.world, scripted.held_by(&[0, 1, 2]));
        let [_, witness, victim] = [0, 1, 2].map(|node| &world.nodes[node]);
        world.exiles.replace([0].into());
        let backup = victim.disk.borrow().clone();
        assert!(scripted.put(1, Level::Quorum, id).await);
        await_condition(world, POLL, A_WHILE, || knows_better(witness, &backup)).await;
        assert!(knows_better(witness, &backup) && !knows_better(&world.nodes[0], &backup));

        impersonate(world, victim, DiskClone::Backup, backup);
        // Until it has checked itself, it makes no quorum with the node that missed the write.
        world.maintenance_workers_stand_still.set(true);
        world.exiles.replace([1].into());
        for node in [0, 2, 0, 2] {
            assert_eq!(scripted.get(node, Level::Quorum, id).await, None);
        }
        world.exiles.take();
        world.maintenance_workers_stand_still.set(false);
        assert_is_fenced(scripted, 2).await;
        scripted.remove(2).await;
        await_no_change(world).await;
    });
}

#[test]
fn a_backup_from_when_a_node_was_alone_is_fenced_before_it_answers_a_peer() {
    play(1, 1, Copies::Anywhere(2), async |scripted| {
        let (world, id) = (&scripted.world, scripted.held_by(&[0]));
        let backup = world.nodes[0].disk.borrow().clone();
        scripted.join().await;
        await_no_change(world).await;
        assert!(scripted.put(1, Level::Quorum, id).await);

        let real = world.nodes[0].disk.borrow().clone();
        impersonate(world, &world.nodes[0], DiskClone::Backup, backup);
        while world.nodes[0].takes_itself_for_member() {
            assert_eq!(scripted.get(1, Level::Quorum, id).await, None);
        }
        swap_disk(world, &world.nodes[0], real);
    });
}

/// Starts the spare machine of three nodes as a clone of the first, which it cannot reach.
async fn start_clone_apart(scripted: &ScriptedCluster) {
    let world = &scripted.world;
    // Its original has then given its last incarnation counter, and nothing changes the state.
    world.executor.sleep(A_WHILE).await;
    let disk = world.nodes[0].disk.borrow().clone();
    world.cuts.replace([(3, 0)].into());
    impersonate(world, &world.nodes[3], DiskClone::Clone, disk);
    let is_vouched_for = async |host: Backend| {
        let is_vouched = || host.trust() == Trust::Vouched;
        await_condition(&host.server.world, AT_ONCE, A_WHILE, is_vouched).await;
        is_vouched()
    };
    assert_eq!(world.session(3, is_vouched_for).await, Some(true));
}

#[test]
fn a_clones_proposal_does_not_go_on_once_it_has_begun_to_join_under_a_new_id() {
    play(3, 1, Copies::Anywhere(3), async |scripted| {
        start_clone_apart(scripted).await;
        let propose_and_join = async |host: Backend| {
            let (world, node, old) = (&host.server.world, host.server.node(), host.cluster());
            let mut proposal = pin!(change_state(&host, |state| Ok(Some(state.next(|_| {})))));
            // By then it has its promises, and waits for the right to write.
            let stalls_at = host.now() + TIMEOUT / 2;
            run_until(world, proposal.as_mut(), || host.now() >= stalls_at).await;

            world.cuts.take();
            assert!(await_fence(world, node, || false).await);
            node.disk_clone.take();
            run_until(world, pin!(operator::join(&host, None)), || host.cluster().is_alone()).await;

            let proposed = proposal.await;
            assert_eq!(world.latest().unwrap().epoch, old.epoch);
            assert!(matches!(proposed, Err(Error::Removed)), "{proposed:?}");
        };
        scripted.world.session(3, propose_and_join).await.unwrap();
    });
}

#[test]
fn a_clone_that_cannot_reach_its_original_neither_writes_nor_votes() {
    play(3, 1, Copies::Anywhere(3), async |scripted| {
        let (world, id) = (&scripted.world, scripted.held_by(&[0, 1, 2]));
        assert!(scripted.put(0, Level::All, id).await);
        start_clone_apart(scripted).await;
        let epoch = world.nodes[0].cluster().epoch;

        assert!(!scripted.put(3, Level::One, id).await);
        world.session(3, declare).await;
        assert_eq!(world.latest().unwrap().epoch, epoch);

        // Nor does it make a quorum with a node that has missed a write.
        world.maintenance_workers_stand_still.set(true);
        let later = (id.0, key_numbered(10_000));
        world.cuts.replace([(3, 0), (3, 1), (0, 2)].into());
        assert!(scripted.put(0, Level::Quorum, later).await);
        assert_eq!(scripted.get(3, Level::Quorum, later).await, None);
        world.cuts.replace([(3, 0)].into());
        assert_eq!(scripted.get(3, Level::Quorum, later).await, Some(true));
        world.maintenance_workers_stand_still.set(false);
        world.cuts.take();
        assert_is_fenced(scripted, 3).await;
    });
}

pub async fn await_catching_up(scripted: &ScriptedCluster, index: usize) {
    let has_caught_up = || !scripted.world.nodes[index].disk.borrow().is_copy;
    await_condition(&scripted.world, AT_ONCE, A_WHILE, has_caught_up).await;
    assert!(has_caught_up());
}

#[test]
fn a_copy_that_no_peer_can_tell_from_its_node_counts_only_once_it_has_caught_up() {
    play(3, 1, Copies::Anywhere(3), async |scripted| {
        let (world, id) = (&scripted.world, scripted.held_by(&[0, 1, 2]));
        world.maintenance_workers_stand_still.set(true);
        world.executor.sleep(A_WHILE).await;
        let copy = world.nodes[2].disk.borrow().clone();
        world.exiles.replace([1].into());
        assert!(scripted.put(2, Level::Quorum, id).await);
        assert!(!world.nodes.iter().any(|peer| knows_better(peer, &copy)));

        start_from_copy(world, 2, copy);
        world.exiles.replace([0].into());
        world.maintenance_workers_stand_still.set(false);
        world.executor.sleep(A_WHILE).await;
        for node in [1, 2] {
            assert_eq!(scripted.get(node, Level::Quorum, id).await, None);
        }
        world.exiles.take();
        await_catching_up(scripted, 2).await;
        assert!(world.nodes[2].disk.borrow().copies.contains_key(&id));
        world.exiles.replace([0].into());
        assert_eq!(scripted.get(1, Level::Quorum, id).await, Some(true));
        world.exiles.take();
    });
}

#[test]
fn copies_that_start_together_count_only_once_they_have_each_others_writes() {
    for (lacking, holder) in [(1, 2), (2, 1)] {
        play(3, 1, Copies::Anywhere(3), async move |scripted| {
            let (world, id) = (&scripted.world, scripted.held_by(&[0, 1, 2]));
            world.maintenance_workers_stand_still.set(true);
            world.executor.sleep(A_WHILE).await;
            let early = world.nodes[lacking].disk.borrow().clone();
            world.exiles.replace([0].into());
            assert!(scripted.put(lacking, Level::Quorum, id).await);
            let late = world.nodes[holder].disk.borrow().clone();

            start_from_copy(world, lacking, early);
            start_from_copy(world, holder, late);
            world.exiles.take();
            world.maintenance_workers_stand_still.set(false);
            await_catching_up(scripted, lacking).await;
            assert!(world.nodes[lacking].disk.borrow().copies.contains_key(&id));
            await_catching_up(scripted, holder).await;
        });
    }
}

#[test]
fn a_copy_gets_back_a_vote_that_it_may_have_cast() {
    play(3, 1, Copies::Anywhere(3), async |scripted| {
        let world = &scripted.world;
        world.executor.sleep(A_WHILE).await;
        let copy = world.nodes[2].disk.borrow().clone();
        let (ballot, next) = (Ballot { round: 7, attempt: 1 }, copy.cluster.next(|_| {}));
        world.nodes[0].disk_to_flush().acceptor.vote(Proposal::Accept(ballot, next));

        start_from_copy(world, 2, copy);
        await_catching_up(scripted, 2).await;
        let accepted = world.nodes[2].disk.borrow().acceptor.accepted().map(|(at, _)| *at);
        assert_eq!(accepted, Some(ballot));
    });
}
