//! Commits that are cut short at each of their steps.

use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::coordinator::write_set::{Body, Edit, PendingChange};
use ring_core::document::merge::Document;
use ring_core::document::version::micros;
use ring_core::maintenance::watermark;
use ring_core::ports::host::Host;
use ring_core::ports::store::Store;

use super::{Cast, Running, SETTLING, Stage, THREE, transfer};
use crate::extension::transaction::Transaction;
use crate::history::Promise::*;
use crate::history::fields::key_numbered;
use crate::history::{DocumentId, Fate};
use crate::scripts::scripted::A_WHILE;
use crate::transfers::teller::Statement::*;
use crate::users::calls::{self, Calls, json};
use crate::world::WallClock;
use crate::world::plan::Sabotage::*;

/// Stages a transfer from `a` on `c` alone, and cuts `c` off before it can answer.
async fn stage_on_one(stage: &Stage, rows: [DocumentId; 2], [a, b, c]: [usize; 3]) -> Running {
    let running = stage.commit_without(a, &[b], &transfer(rows)).await;
    stage.until_staged_on(c).await;
    stage.world().exiles.replace([c].into());
    // What is on its way to `b` must not outlast the cut.
    stage.sleep(Duration::from_millis(10)).await;
    running
}

async fn expect_neither_half(stage: &Stage, rows: [DocumentId; 2], [a, b, c]: [usize; 3]) {
    stage.isolate(c);
    stage.commit(b, &[Update(rows[0], 1)]).await;
    // Its own yes is then the only vote that it hears besides the other node's.
    stage.isolate(a);
    stage.sleep(SETTLING).await;
    stage.expect_balances(c, &rows, &[1, 0]).await;
}

#[test]
fn a_transfer_staged_on_one_node_is_undone_by_the_next_term() {
    THREE.play(&[(OpeningsSpareAll, Atomicity)], async |stage| {
        let (rows, nodes) = stage.two_rows().await;
        stage_on_one(stage, rows, nodes).await;
        stage.restart(nodes[0]);
        expect_neither_half(stage, rows, nodes).await;
    });
}

#[test]
fn a_transfer_staged_on_one_node_is_undone_before_its_manager_frees_its_locks() {
    THREE.play(&[(VerdictsAreNotSaved, Atomicity)], async |stage| {
        let (rows, [manager, a, c]) = stage.two_rows().await;
        stage_on_one(stage, rows, [a, manager, c]).await;
        stage.restart(a);
        expect_neither_half(stage, rows, [a, manager, c]).await;
    });
}

#[test]
fn a_commit_in_doubt_keeps_its_locks_until_it_is_decided() {
    THREE.play(&[(DoubtFreesLocks, Atomicity)], async |stage| {
        let (rows, nodes) = stage.two_rows().await;
        let outcome = stage_on_one(stage, rows, nodes).await.join().await.flatten();
        stage.expect("it is in doubt", outcome.is_some_and(|it| it.fate == Fate::InDoubt));
        expect_neither_half(stage, rows, nodes).await;
    });
}

#[test]
fn a_transfer_that_one_node_has_shown_is_whole_on_the_others() {
    THREE.play(&[(RecoveryCopiesNoParts, FreshReads)], async |stage| {
        let (rows, [b, a, c]) = stage.two_rows().await;
        stage_on_one(stage, rows, [a, b, c]).await;
        stage.restart(c);
        stage.restart(a);
        stage.isolate(a);
        stage.expect_balances(c, &rows[..1], &[-10]).await;
        stage.isolate(c);
        stage.expect_balances(b, &rows[1..], &[10]).await;
    });
}

#[test]
fn a_transfer_staged_in_one_of_its_two_sets_is_undone() {
    Cast { copies: 1, ..THREE }.play(&[(ManifestsAreCut, Atomicity)], async |stage| {
        let rows = [stage.row_on(&[1]).await, stage.row_on(&[2]).await];
        stage.commit_without(0, &[2], &transfer(rows)).await;
        stage.until_staged_on(1).await;
        stage.restart(0);
        stage.sleep(SETTLING).await;
        stage.heal();
        stage.expect_balances(0, &rows, &[0, 0]).await;
    });
}

#[test]
fn a_wait_for_a_transfer_that_cannot_be_decided_ends() {
    Cast { copies: 1, ..THREE }.play(&[], async |stage| {
        let rows = [stage.row_on(&[1]).await, stage.row_on(&[2]).await];
        let running = stage.commit_without(0, &[2], &transfer(rows)).await;
        stage.isolate(2);
        running.join().await;
        let rival = [LockTimeout(A_WHILE), Update(rows[0], 1)];
        let error = stage.transact(0, Level::Quorum, &rival).await.and_then(|it| it.error);
        let is_stuck = matches!(error.as_deref(), Some(Error::LockStuck(_)));
        stage.expect(&format!("{error:?} says that the lock is stuck"), is_stuck);
    });
}

/// Commits a transfer through `a` and `b`, and cuts `b` off before it hears of the decision.
pub async fn commit_unheard(stage: &Stage, rows: [DocumentId; 2], [a, b, c]: [usize; 3]) {
    let staged = stage.hold_at(a, "commit-staged");
    let running = stage.commit_without(a, &[c], &transfer(rows)).await;
    stage.until("the transfer is staged", || staged.is_reached()).await;
    stage.world().exiles.replace([b].into());
    staged.open();
    stage.expect_commit(running).await;
    stage.sleep(Duration::from_millis(10)).await;
    stage.expect("the decision has not come", stage.has_staged(b));
}

#[test]
fn an_acknowledged_commit_is_read_from_a_replica_that_restarts_without_its_decision() {
    THREE.play(&[(StagesAreNotFlushed, FreshReads), (ReadsPassMarks, FreshReads)], async |stage| {
        let (rows, [c, a, b]) = stage.two_rows().await;
        commit_unheard(stage, rows, [a, b, c]).await;
        let held = [b, c].map(|node| stage.hold_at(node, "recovery-fenced"));
        stage.restart(b);
        stage.isolate(a);
        let reader = stage.clone();
        let read = async move { reader.expect_balances(b, &rows, &[-10, 10]).await };
        let read = stage.world().executor.spawn(None, read);
        stage.sleep(SETTLING).await;
        held.iter().for_each(|gate| gate.open());
        read.join().await;
    });
}

#[test]
fn a_commit_that_only_its_coordinator_knows_survives_the_next_term() {
    let sabotages = [(CommitsPassForConfirmed, OneDecision), (OpeningsSpareNobody, FreshReads)];
    THREE.play(&sabotages, async |stage| {
        let (rows, [b, a, c]) = stage.two_rows().await;
        stage.world().maintenance_workers_stand_still.set(true);
        commit_unheard(stage, rows, [a, b, c]).await;
        stage.isolate(b);
        stage.commit(c, &[Lock(rows[0], LockMode::Share)]).await;
        stage.isolate(a);
        stage.world().maintenance_workers_stand_still.set(false);
        stage.expect_balances(b, &rows, &[-10, 10]).await;
    });
}

#[test]
fn a_replica_that_is_away_while_records_are_due_for_purging_comes_to_the_same_outcome() {
    THREE.play(&[(RecordsGoAtOnce, OneDecision)], async |stage| {
        let (rows, [c, a, b]) = stage.two_rows().await;
        commit_unheard(stage, rows, [a, c, b]).await;
        stage.isolate(c);
        stage.sleep(SETTLING).await;
        stage.commit(b, &[Update(rows[0], 1)]).await;
        let advance = async |host| watermark::advance(&host, 1).await.is_ok();
        stage.expect("no round ends", stage.world().session(a, advance).await == Some(false));
        stage.sleep(A_WHILE).await;
        stage.heal();
        stage.expect_balances(c, &rows, &[-9, 10]).await;

        stage.sleep(SETTLING).await;
        let advance = async |host| watermark::advance(&host, 6).await.is_ok();
        stage.expect("rounds end", stage.world().session(a, advance).await == Some(true));
        stage.sleep(SETTLING).await;
        let is_purged =
            stage.world().members().all(|it| it.disk.borrow().ledger.finished().count() == 0);
        stage.expect("the records are purged", is_purged);
    });
}

const ONE_AT_A_TIME: Cast = Cast { writes_per_batch: 1, ..THREE };

#[test]
fn a_coordinator_that_dies_between_two_batches_leaves_nothing() {
    ONE_AT_A_TIME.play(&[], async |stage| {
        let (rows, [b, a, c]) = stage.two_rows().await;
        let sealing = stage.hold_at(a, "commit-sealing");
        stage.start(a, &transfer(rows));
        stage.until("a batch is staged", || sealing.is_reached() && stage.has_staged(c)).await;
        stage.expect_balances(b, &rows, &[0, 0]).await;
        stage.isolate(a);
        stage.restart(a);
        stage.commit(c, &[Update(rows[0], 1), Update(rows[1], 1)]).await;
        stage.expect_balances(b, &rows, &[1, 1]).await;
        stage.until("the batch is dropped", || !stage.has_staged(b) && !stage.has_staged(c)).await;
    });
}

#[test]
fn a_replica_that_has_missed_a_batch_gets_it_before_it_votes() {
    ONE_AT_A_TIME.play(&[(VotesNeedNoParts, FreshReads)], async |stage| {
        let (rows, [a, b, c]) = stage.two_rows().await;
        stage.world().maintenance_workers_stand_still.set(true);
        let sealing = stage.hold_at(a, "commit-sealing");
        let running = stage.commit_without(a, &[c], &transfer(rows)).await;
        stage.until("a batch is staged", || sealing.is_reached()).await;
        stage.sleep(Duration::from_millis(10)).await;
        stage.cut([(a, b)]);
        stage.sleep(SETTLING).await;
        sealing.open();
        stage.expect_commit(running).await;
        stage.isolate(a);
        stage.expect_balances(c, &rows, &[-10, 10]).await;
    });
}

/// As when a trigger, a full disk or a conflict on an ordinary table fails the local commit.
#[test]
fn a_commit_that_fails_on_its_own_node_is_in_doubt_and_stays_whole() {
    THREE.play(&[(DoubtIsReportedAsRefusal, Atomicity)], async |stage| {
        let (rows, [_, a, b]) = stage.two_rows().await;
        let server = stage.world().nodes[a].server.borrow().clone().unwrap();
        let blocker = Transaction::begin(&server);
        blocker.hold_cluster();
        blocker.insert_or_lock(rows[0].0, &[(rows[0].1, Document::default())]);
        let outcome = stage.transact(a, Level::Quorum, &transfer(rows)).await.unwrap();
        stage.expect("it is in doubt", outcome.fate == Fate::InDoubt);
        drop(blocker);
        stage.expect_balances(b, &rows, &[-10, 10]).await;
    });
}

/// The coordinator's clock stands, as it seems to a commit that stalls after looking at it.
#[test]
fn an_extension_that_reaches_the_replicas_after_the_expiry_is_refused() {
    THREE.play(&[(DeadlinesAreDropped, DeletesStay)], async |stage| {
        let (world, id) = (stage.world(), (stage.scripted.collection, key_numbered(1)));
        let put = async move |calls: &mut Calls| {
            let expires_at = Some(calls.host.wall_clock() + micros(SETTLING));
            calls.write(id, &PendingChange::Put(Body { content: json("{}"), expires_at }), None);
            Ok(())
        };
        assert!(calls::transact(world, 0, Level::All, put).await.is_acknowledged());
        let (stamped, user) = (stage.hold_at(0, "commit-stamped"), world.clone());
        let extend = async move |calls: &mut Calls| {
            calls.patch(id, Edit { expires_at: Some(None), ..Edit::default() }).await
        };
        let extend = async move { calls::transact(&user, 0, Level::Quorum, extend).await };
        let extension = world.executor.spawn(None, extend);
        stage.until("the commit has its stamp", || stamped.is_reached()).await;
        let clock = world.nodes[0].wall_clock.replace(WallClock::Frozen(world.wall_time(0)));
        stage.sleep(SETTLING).await;
        let is_found = async || calls::get(world, 1, Level::Quorum, id).await.unwrap().0.is_some();
        assert!(!is_found().await);

        stamped.open();
        stage.sleep(Duration::from_micros(1)).await;
        world.nodes[0].wall_clock.set(clock);
        let ending = extension.join().await.unwrap();
        let is_refused = matches!(ending.error, Some(Error::Expired { .. }));
        stage.expect(&format!("{ending:?} is a refusal"), is_refused);
        stage.sleep(SETTLING).await;
        if is_found().await {
            world.broke(DeletesStay, Some(id), "it is back after it was seen to expire".into());
        }
    });
}
