//! Locks that are lost, given up, waited for, or too many to keep one by one.

use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::coordinator::terms::ask_link;
use ring_core::coordinator::write_set::Edit;
use ring_core::document::token::SLOTS;
use ring_core::ports::host::Host;
use ring_core::protocol::locking::{LockReply, LockRequest};
use ring_core::protocol::message::Reply;

use super::{Cast, SETTLING, Stage, THREE, is_acknowledged, transfer};
use crate::extension::row_locks::waiting;
use crate::extension::server::Backend;
use crate::faults::processes::{freeze, restart_link, thaw};
use crate::history::Promise::*;
use crate::history::fields::key_numbered;
use crate::transfers::teller::Statement::*;
use crate::users::calls::{self, Calls, Trace, json};
use crate::world::World;
use crate::world::plan::Plan;
use crate::world::plan::Sabotage::*;
use crate::world::rng::Rng;

const A_MOMENT: Duration = Duration::from_millis(50);

#[test]
fn a_holder_fails_if_its_manager_restarts_or_freezes_and_a_rival_gets_between() {
    let faults: [fn(&Stage, usize); 3] = [
        Stage::restart,
        |stage, node| restart_link(stage.world(), node),
        |stage, node| freeze(stage.world(), node),
    ];
    for fault in faults {
        THREE.play(&[(VotesIgnoreTerms, NoLostUpdates)], async move |stage| {
            let ([row, _], [manager, a, b]) = stage.two_rows().await;
            let (holder, gate) = stage.begin(a, &[Update(row, 10)]).await;
            fault(stage, manager);
            stage.commit(b, &[Update(row, 1)]).await;
            thaw(stage.world(), manager);
            stage.reconnect([a, manager]).await;
            gate.open();
            stage.expect_lost_locks(holder).await;
            stage.expect_balances(a, &[row], &[1]).await;
        });
    }
}

#[test]
fn a_holder_commits_if_its_manager_was_frozen_and_no_rival_came() {
    THREE.play(&[], async |stage| {
        let (rows, [manager, a, _]) = stage.two_rows().await;
        let (holder, gate) = stage.begin(a, &transfer(rows)).await;
        freeze(stage.world(), manager);
        stage.sleep(SETTLING).await;
        thaw(stage.world(), manager);
        stage.sleep(SETTLING).await;
        gate.open();
        stage.expect_commit(holder).await;
    });
}

#[test]
fn a_lost_lock_on_a_row_that_was_only_read_fails_a_write_to_another() {
    let sabotages = [(CommitsForgetTheirLocks, LocksExclude)];
    Cast { copies: 1, ..THREE }.play(&sabotages, async |stage| {
        let (x, y) = (stage.row_on(&[1]).await, stage.row_on(&[2]).await);
        let (holder, gate) = stage.begin(0, &[Lock(x, LockMode::Exclusive), Update(y, 10)]).await;
        restart_link(stage.world(), 1);
        stage.commit(2, &[Lock(x, LockMode::Exclusive)]).await;
        gate.open();
        stage.expect_lost_locks(holder).await;
        stage.expect_balances(0, &[y], &[0]).await;
    });
}

#[test]
fn the_first_lock_in_a_set_costs_a_transaction_that_only_inserts_there_nothing() {
    Cast { copies: 1, ..THREE }.play(&[], async |stage| {
        let row = stage.row_on(&[1]).await;
        let mut unused = stage.scripted.all_held_by(&[2]);
        let sealing = stage.hold_at(0, "commit-sealing");
        let holder = stage.start(0, &[Update(row, 1), InsertGenerated(unused.next().unwrap())]);
        stage.until("the commit has its terms", || sealing.is_reached()).await;
        stage.commit(1, &[Insert(unused.next().unwrap())]).await;
        sealing.open();
        stage.expect_commit(holder).await;
    });
}

#[test]
fn a_holder_that_was_cut_off_and_taken_for_dead_fails() {
    THREE.play(&[(FencesAreNotSaved, NoLostUpdates)], async |stage| {
        let ([row, _], [_, a, b]) = stage.two_rows().await;
        let (holder, gate) = stage.begin(a, &[Update(row, 10)]).await;
        stage.isolate(a);
        stage.commit(b, &[Update(row, 1)]).await;
        stage.heal();
        stage.sleep(SETTLING).await;
        gate.open();
        stage.expect_lost_locks(holder).await;
    });
}

#[test]
fn a_holder_that_only_a_slow_witness_can_reach_keeps_its_locks() {
    let rng = Rng::new(0);
    let plan = Plan { timeout: Duration::from_secs(5), ..Plan::calm(&rng, 3) };
    let world = Stage::play_in(World::with_plan(plan, rng), 3, async |stage| {
        let ([row, _], [manager, a, witness]) = stage.two_rows().await;
        let (holder, gate) = stage.begin(a, &[Update(row, 10)]).await;
        stage.cut([(manager, a)]);
        stage.world().delay([witness, a], Duration::from_millis(120));
        let rival = stage.start(manager, &[Update(row, 1)]);
        stage.sleep(3 * SETTLING).await;
        stage.world().delays.take();
        stage.heal();
        stage.sleep(SETTLING).await;
        gate.open();
        stage.expect_commit(holder).await;
        stage.expect_commit(rival).await;
    });
    let violations = world.history.take().violations;
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn a_replica_keeps_its_promise_to_a_new_manager_through_a_crash() {
    THREE.play(&[(TermsAreNotFlushed, NoLostUpdates)], async |stage| {
        let ([row, _], [a, b, c]) = stage.two_rows().await;
        let (holder, first) = stage.begin(a, &[Update(row, 10)]).await;
        stage.world().maintenance_workers_stand_still.set(true);
        stage.isolate(a);
        let (rival, second) = stage.begin(b, &[Update(row, 1)]).await;
        stage.restart(c);
        stage.isolate(b);
        stage.world().maintenance_workers_stand_still.set(false);
        stage.reconnect([a, c]).await;
        first.open();
        stage.expect_lost_locks(holder).await;
        stage.heal();
        stage.sleep(SETTLING).await;
        second.open();
        rival.join().await;
    });
}

#[test]
fn a_claim_waits_for_a_vote_that_is_being_committed() {
    THREE.play(&[(TermsAreNotLocked, NoLostUpdates)], async |stage| {
        let ([row, _], [b, a, c]) = stage.two_rows().await;
        let committing = stage.hold_at(a, "own-commit");
        let holder = stage.commit_without(a, &[c], &[Update(row, 10)]).await;
        stage.until("the last vote is cast", || committing.is_reached()).await;
        stage.sleep(A_MOMENT).await;
        stage.isolate(b);
        let rival = stage.clone();
        let statements = [Update(row, 1), Idle(2 * SETTLING)];
        let rival =
            stage.world().executor.spawn(None, async move { rival.commit(c, &statements).await });
        stage.sleep(SETTLING).await;
        committing.open();
        stage.expect_commit(holder).await;
        rival.join().await;
        stage.expect_balances(c, &[row], &[11]).await;
    });
}

#[test]
fn a_new_manager_keeps_the_locks_of_a_transaction_that_may_yet_commit() {
    THREE.play(&[(SurvivorsLoseTheirLocks, NoLostUpdates)], async |stage| {
        let ([row, other], [c, a, b]) = stage.two_rows().await;
        stage.world().maintenance_workers_stand_still.set(true);
        let staged = stage.hold_at(a, "commit-staged");
        let holder = stage.commit_without(a, &[c], &[Update(row, 10)]).await;
        stage.until("the write is staged", || staged.is_reached()).await;
        stage.sleep(A_MOMENT).await;
        stage.isolate(a);
        restart_link(stage.world(), c);
        stage.commit(c, &[Update(other, 1)]).await;

        stage.isolate(b);
        stage.sleep(SETTLING).await;
        let rival =
            stage.transact(c, Level::Quorum, &[LockTimeout(SETTLING), Update(row, 1)]).await;
        let error = rival.and_then(|outcome| outcome.error);
        stage.expect("the rival waits", matches!(error.as_deref(), Some(Error::LockTimeout(_))));
        stage.isolate(c);
        stage.sleep(SETTLING).await;
        staged.open();
        stage.expect_commit(holder).await;
    });
}

#[test]
fn an_increment_waits_for_an_open_update_or_put_if_and_counts_but_not_for_another_increment() {
    for is_put_if in [false, true] {
        THREE.play(&[], async move |stage| {
            let ([row, _], [a, b, c]) = stage.two_rows().await;
            let write = if is_put_if { PutIf(row) } else { Update(row, 1) };
            let (writer, gate) = stage.begin(b, &[write]).await;
            let increment = stage.start(c, &[Increment(row), Idle(SETTLING)]);
            stage.sleep(3 * SETTLING).await;
            gate.open();
            stage.expect_commit(writer).await;
            stage.expect_commit(stage.start(a, &[LockTimeout(A_MOMENT), Increment(row)])).await;
            stage.expect_commit(increment).await;
        });
    }
}

#[test]
fn an_update_that_assigns_the_value_it_read_wins_over_an_earlier_weak_write_and_no_later_one() {
    for is_update_later in [true, false] {
        THREE.play(&[], async move |stage| {
            let (world, id) = (stage.world(), (stage.scripted.collection, key_numbered(1)));
            let put = async move |calls: &mut Calls| calls.put(id, r#"{"a": 1}"#).await;
            assert!(calls::transact(world, 0, Level::All, put).await.is_acknowledged());
            stage.isolate(2);
            let mut writes = [(0, Level::Quorum, r#"{"a": 1}"#), (2, Level::One, r#"{"a": 2}"#)];
            writes.rotate_left(usize::from(is_update_later));
            for (node, level, values) in writes {
                let edit =
                    Edit { names: ["a".into()].into(), values: json(values), ..Edit::default() };
                let patch = async move |calls: &mut Calls| calls.patch(id, edit).await;
                stage.sleep(SETTLING).await;
                assert!(calls::transact(world, node, level, patch).await.is_acknowledged());
            }
            stage.heal();
            stage.sleep(SETTLING).await;
            let (found, _) = calls::get(world, 1, Level::All, id).await.unwrap();
            assert_eq!(found.unwrap().fields(), json(writes[1].2).fields());
        });
    }
}

#[test]
fn a_write_is_read_at_once_at_any_level_that_overlaps_its_own() {
    THREE.play(&[], async |stage| {
        let (world, id) = (stage.world(), (stage.scripted.collection, key_numbered(1)));
        let levels =
            [(Level::All, Level::One), (Level::One, Level::All), (Level::Quorum, Level::Two)];
        for (number, (written, read)) in levels.repeat(9).into_iter().enumerate() {
            let (writer, reader, content) =
                (number / 9, number / 3 % 3, format!(r#"{{"a": {number}}}"#));
            let expected = Some(json(&content));
            let put = async move |calls: &mut Calls| calls.put(id, &content).await;
            assert!(calls::transact(world, writer, written, put).await.is_acknowledged());
            assert_eq!(calls::get(world, reader, read, id).await.unwrap().0, expected);
            assert_eq!(calls::get(world, writer, Level::One, id).await.unwrap().0, expected);
        }
    });
}

#[test]
fn a_savepoint_frees_only_its_own_locks_and_a_killed_session_all() {
    THREE.play(&[], async |stage| {
        let ([x, y], [_, a, b]) = stage.two_rows().await;
        let undone = Savepoint(vec![Lock(x, LockMode::Exclusive), Update(y, 10)], true);
        let (holder, gate) = stage.begin(a, &[Update(x, 10), undone]).await;
        let is_free = async |statement| {
            is_acknowledged(
                &stage.transact(b, Level::Quorum, &[LockTimeout(A_MOMENT), statement]).await,
            )
        };
        assert!(is_free(Update(y, 1)).await && is_free(Lock(x, LockMode::KeyShare)).await);
        assert!(!is_free(Update(x, 1)).await);
        gate.open();
        stage.expect_commit(holder).await;

        stage.transact(a, Level::Quorum, &[Update(x, 100), Die]).await;
        stage.expect_commit(stage.start(b, &[LockTimeout(SETTLING / 4), Update(x, 1)])).await;
        stage.expect_balances(a, &[x, y], &[11, 1]).await;
    });
}

#[test]
fn of_three_in_a_deadlock_across_nodes_exactly_one_gives_up() {
    Cast { copies: 1, ..THREE }.play(&[], async |stage| {
        let rows = [stage.row_on(&[0]).await, stage.row_on(&[1]).await, stage.row_on(&[2]).await];
        let ring = [0, 1, 2].map(|node| {
            stage.start(
                node,
                &[Update(rows[node], 1), Idle(A_MOMENT), Update(rows[(node + 1) % 3], 1)],
            )
        });
        let mut errors = Vec::new();
        for running in ring {
            errors.extend(running.join().await.flatten().unwrap().error);
        }
        assert!(matches!(&errors[..], [one] if matches!(**one, Error::Deadlock(_))), "{errors:?}");
    });
}

#[test]
fn the_queue_of_a_manager_that_was_replaced_makes_no_deadlock() {
    THREE.play(&[], async |stage| {
        let ([row, _], [manager, a, b]) = stage.two_rows().await;
        let (holder, gate) = stage.begin(manager, &[Update(row, 100)]).await;
        let first = stage.start(a, &[Update(row, 10)]);
        stage.sleep(A_MOMENT).await;
        let second = stage.start(b, &[Update(row, 1), Idle(5 * SETTLING)]);
        stage.sleep(A_MOMENT).await;
        // They come to the new manager in the other order.
        for node in [b, a] {
            stage.cut([(node, manager)]);
            stage.sleep(SETTLING / 2).await;
            stage.heal();
            stage.sleep(SETTLING).await;
        }
        stage.expect_commit(second).await;
        stage.expect_commit(first).await;
        gate.open();
        stage.expect_lost_locks(holder).await;
    });
}

#[test]
fn locks_on_many_rows_become_locks_on_their_slots() {
    const ROWS: usize = 40_000;
    Cast { nodes: 1, copies: 1, ..THREE }.play(&[], async |stage| {
        let (row, user) = (stage.row_on(&[0]).await, stage.clone());
        let keys = (0..ROWS as u64).map(key_numbered).map(|mut key| {
            key.token >>= 3;
            key
        });
        let mut keys = Vec::from_iter(keys.chain([row.1]));
        keys.sort();
        let lock_all = async move |host: Backend| {
            let mut calls = Calls::begin(host, Level::Quorum);
            let (host, mode) = (&calls.host, LockMode::Exclusive);
            let locking =
                calls.locks.core.acquire(host, row.0, &keys, mode, Level::Quorum, waiting(None));
            assert_eq!(locking.await.unwrap(), []);
            let cluster = host.cluster();
            let held =
                ask_link(host, &cluster, cluster.me, LockRequest::Holds, host.timeout()).await;
            let Ok(Reply::Locking(LockReply::Holds(held))) = held else { panic!("{held:?}") };
            assert!(held.len() < host.locks_before_escalation() + SLOTS, "{} locks", held.len());

            let last = (row.0, keys[ROWS - 1]);
            let rival = [LockTimeout(A_MOMENT), Lock(last, LockMode::KeyShare)];
            assert!(!is_acknowledged(&user.transact(0, Level::Quorum, &rival).await));
            calls.commit(&Trace::default()).await.unwrap();
            assert!(is_acknowledged(&user.transact(0, Level::Quorum, &rival).await));
        };
        stage.world().session(0, lock_all).await;
    });
}
