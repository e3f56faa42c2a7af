//! Transactions while slots move, nodes are upgraded, and a node is started from a copy of its disk.

use std::time::Duration;

use ring_core::cluster::layout::Copies;
use ring_core::cluster::quorum::Level;
use ring_core::control::changes;

use super::{Cast, SETTLING, Stage, THREE, transfer};
use crate::extension::releases;
use crate::faults::disk_clones::start_from_copy;
use crate::history::Promise::*;
use crate::history::fields::key_numbered;
use crate::scenario::await_no_change;
use crate::scripts::restores::await_catching_up;
use crate::scripts::upgrades::upgrade;
use crate::transfers::teller::Statement::*;
use crate::users::calls::{self, Calls};
use crate::world::World;
use crate::world::plan::Plan;
use crate::world::plan::Sabotage::*;
use crate::world::rng::Rng;

const ONE_COPY: Cast = Cast { copies: 1, ..THREE };

async fn set_copies(stage: &Stage, copies: usize) {
    let collection = stage.scripted.collection;
    let set =
        async move |host| changes::set_copies(&host, collection, &Copies::Anywhere(copies)).await;
    stage.world().session(0, set).await.unwrap().unwrap();
}

#[test]
fn a_lock_from_before_a_change_of_copies_keeps_rivals_out_and_commits_during_it() {
    ONE_COPY.play(&[], async |stage| {
        let row = stage.row_on(&[1]).await;
        let (holder, gate) = stage.begin(0, &[Update(row, 10)]).await;
        // A commit that is under way keeps the move from going on.
        let (other, stamped) = (stage.row_on(&[2]).await, stage.hold_at(1, "commit-stamped"));
        let slow = stage.start(1, &[Update(other, 1)]);
        stage.until("the commit has its stamp", || stamped.is_reached()).await;
        set_copies(stage, 3).await;
        let rival = stage.start(2, &[Update(row, 1)]);
        stage.sleep(SETTLING).await;
        gate.open();
        stage.expect_commit(holder).await;
        stage.expect_commit(rival).await;
        stamped.open();
        stage.expect_commit(slow).await;
        await_no_change(stage.world()).await;
        stage.expect_balances(0, &[row, other], &[11, 1]).await;
    });
}

#[test]
fn a_lock_that_is_left_behind_by_a_move_is_lost() {
    ONE_COPY.play(&[], async |stage| {
        let row = stage.row_on(&[1]).await;
        let (holder, gate) = stage.begin(0, &[Update(row, 10)]).await;
        stage.scripted.leave(1).await.unwrap();
        await_no_change(stage.world()).await;
        stage.commit(2, &[Update(row, 1)]).await;
        gate.open();
        stage.expect_lost_locks(holder).await;
    });
}

#[test]
fn a_wait_at_a_manager_that_leaves_the_cluster_ends() {
    ONE_COPY.play(&[], async |stage| {
        let (row, other) = (stage.row_on(&[1]).await, stage.row_on(&[1]).await);
        let (holder, gate) = stage.begin(0, &[Update(row, 10)]).await;
        // With a lock in that set, it does not look for a later term.
        let waiter =
            stage.start(2, &[LockTimeout(15 * SETTLING), Update(other, 1), Update(row, 1)]);
        stage.sleep(SETTLING).await;
        stage.scripted.leave(1).await.unwrap();
        await_no_change(stage.world()).await;
        stage.expect_lost_locks(waiter).await;
        gate.open();
        stage.expect_lost_locks(holder).await;
    });
}

#[test]
fn a_move_waits_for_a_commit_that_its_replica_has_not_heard_of() {
    ONE_COPY.play(&[(RoundsIgnoreStagedWrites, NoLostUpdates)], async |stage| {
        let rows = [stage.row_on(&[1]).await, stage.row_on(&[1]).await];
        let (staged, fenced) =
            (stage.hold_at(0, "commit-staged"), stage.hold_at(1, "recovery-fenced"));
        let running = stage.start(0, &transfer(rows));
        stage.until("the transfer is staged", || staged.is_reached()).await;
        stage.cut([(0, 1)]);
        staged.open();
        stage.expect_commit(running).await;
        stage.sleep(Duration::from_millis(10)).await;
        stage.heal();
        stage.sleep(SETTLING).await;
        stage.scripted.leave(1).await.unwrap();
        stage.sleep(3 * SETTLING).await;
        stage.expect("the move waits", stage.world().latest().unwrap().target().is_some());
        fenced.open();
        await_no_change(stage.world()).await;
        stage.expect_balances(2, &rows, &[-10, 10]).await;
    });
}

#[test]
fn locks_and_leases_begin_only_when_every_member_has_them() {
    let rng = Rng::new(0);
    let world = World::with_plan(Plan::calm(&rng, 3), rng);
    world.nodes.iter().for_each(|node| releases::install_old(&world, node));
    let world = Stage::play_in(world, 3, async |stage| {
        let (world, id) = (stage.world(), (stage.scripted.collection, key_numbered(1)));
        world.nodes[0].is_read_often.set(true);
        for node in 0..3 {
            upgrade(world, node).await;
            stage.sleep(3 * SETTLING).await;
            assert_eq!(stage.scripted.grantors_of(0).is_none(), node < 2);
            let put = async move |calls: &mut Calls| {
                calls.put(id, "{}").await?;
                assert_eq!(calls.locks.core.is_empty(), node < 2);
                Ok(())
            };
            let ending = calls::transact(world, 0, Level::Quorum, put).await;
            assert!(ending.is_acknowledged(), "{node}: {ending:?}");
        }
    });
    let violations = world.history.take().violations;
    assert!(violations.is_empty(), "{violations:#?}");
}

/// Only the node that is then restored, and the one that is then cut off, have the transfer.
#[test]
fn a_copy_that_lacks_its_vote_for_a_commit_casts_it_again_before_it_counts() {
    THREE.play(&[], async |stage| {
        let (rows, [c, a, b]) = stage.two_rows().await;
        stage.world().maintenance_workers_stand_still.set(true);
        stage.sleep(SETTLING).await;
        let copy = stage.world().nodes[a].disk.borrow().clone();
        super::commits::commit_unheard(stage, rows, [a, b, c]).await;
        start_from_copy(stage.world(), a, copy);
        // Or the others would decide it before the copy has caught up.
        let held = [b, c].map(|node| stage.hold_at(node, "recovery-fenced"));
        stage.heal();
        await_catching_up(&stage.scripted, a).await;
        stage.isolate(b);
        held.iter().for_each(|gate| gate.open());
        stage.reconnect([a, c]).await;
        stage.expect_balances(c, &rows, &[-10, 10]).await;
    });
}

#[test]
fn a_copy_that_lacks_its_promise_or_its_fence_gives_no_vote_to_a_holder_that_was_replaced() {
    for is_holder_the_manager in [true, false] {
        THREE.play(&[], async move |stage| {
            let ([row, _], mut nodes) = stage.two_rows().await;
            nodes.swap(0, usize::from(!is_holder_the_manager));
            let [a, b, c] = nodes;
            let (holder, gate) = stage.begin(a, &[Update(row, 10)]).await;
            stage.isolate(a);
            let ledger = stage.world().nodes[c].disk.borrow().ledger.clone();
            stage.commit(b, &[Update(row, 1)]).await;
            stage.sleep(SETTLING).await;
            let mut copy = stage.world().nodes[c].disk.borrow().clone();
            copy.ledger = ledger;
            start_from_copy(stage.world(), c, copy);
            stage.heal();
            await_catching_up(&stage.scripted, c).await;

            stage.isolate(b);
            stage.reconnect([a, c]).await;
            gate.open();
            stage.expect_lost_locks(holder).await;
        });
    }
}
