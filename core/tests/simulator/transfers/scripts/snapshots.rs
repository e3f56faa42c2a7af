//! Local plans beside a transaction of which only a part has reached the copies.

use std::time::Duration;

use ring_core::protocol::copies::Write;
use ring_core::protocol::message::{Envelope, Request};
use ring_core::replica;

use super::{THREE, transfer};
use crate::extension::transaction::Transaction;
use crate::history::Promise::WholeStatements;
use crate::transfers::teller::Statement::Audit;
use crate::world::plan::Sabotage::TearsAreNotCounted;

#[test]
fn a_snapshot_does_not_count_while_a_repair_has_copied_half_of_a_transfer() {
    THREE.play(&[(TearsAreNotCounted, WholeStatements)], async |stage| {
        let (rows, [a, b, c]) = stage.two_rows().await;
        stage.scripted.lease(&[c]).await;
        let snapshot = stage.hold_at(c, "snapshot");
        let audit = stage.start(c, &[Audit(rows[0])]);
        stage.until("the audit has found nothing staged", || snapshot.is_reached()).await;

        let staged = stage.hold_at(a, "commit-staged");
        let running = stage.start(a, &transfer(rows));
        stage.until("the transfer is staged", || staged.is_reached()).await;
        stage.cut([(a, c)]);
        staged.open();
        stage.expect_commit(running).await;
        stage.until("it is merged on one replica", || !stage.has_staged(b)).await;

        let ((collection, key), nodes) = (rows[0], &stage.world().nodes);
        let (cluster, server) = (nodes[c].cluster(), nodes[c].server.borrow().clone().unwrap());
        let (document, round) =
            (nodes[b].disk.borrow().copies[&rows[0]].clone(), cluster.watermark.round);
        let copy =
            Request::Merge(vec![Write { collection, key, document, needs_base: None, round }]);
        let repair = Transaction::begin(&server);
        let outcomes = replica::serve(&repair, vec![Envelope::new(&cluster, cluster.me, copy)]);
        repair.commit_at_once();
        stage.expect("one row is copied", outcomes[0].is_ok());
        stage.expect("the other is still staged", stage.has_staged(c));
        snapshot.open();
        stage.sleep(Duration::from_millis(100)).await;
        stage.heal();
        stage.expect_commit(audit).await;
    });
}
