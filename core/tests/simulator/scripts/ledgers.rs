//! Requests about transactions that reach a replica at the worst time, or make no sense.

use ring_core::cluster::quorum::Level;
use ring_core::cluster::replica_set::{Opening, ReplicaSet, Term};
use ring_core::cluster::transaction::{Decision, Seal, TxnId};
use ring_core::document::json::Json;
use ring_core::document::merge::Document;
use ring_core::document::version::{MAX_COUNT, Stamp};
use ring_core::maintenance::watermark;
use ring_core::ports::leases::LeaseMemory;
use ring_core::ports::ledger::Ledger;
use ring_core::ports::store::Store;
use ring_core::ports::trust::Trust;
use ring_core::protocol::copies::Write;
use ring_core::protocol::message::{Envelope, Outcome, Reply, Request};
use ring_core::protocol::staging::{Decided, Learn, LedgerReply, LedgerRequest, Part, Stage};
use ring_core::replica;

use super::three_nodes::{ThreeNodes, on_three_nodes};
use crate::extension::link;
use crate::extension::server::Server;
use crate::extension::transaction::Transaction;
use crate::faults::halt;

impl ThreeNodes {
    /// No time passes, so no maintenance comes between two such calls.
    fn in_transaction<T>(&self, node: usize, work: impl FnOnce(&Transaction) -> T) -> T {
        let server = self.world.nodes[node].server.borrow().clone().unwrap();
        let transaction = Transaction::begin(&server);
        let result = work(&transaction);
        transaction.commit_at_once();
        result
    }

    fn serve<const N: usize>(&self, node: usize, batch: [Request; N]) -> Vec<Outcome> {
        let cluster = self.world.nodes[node].cluster();
        let batch = batch.map(|request| Envelope::new(&cluster, cluster.me, request));
        self.in_transaction(node, |store| replica::serve(store, batch.into()))
    }

    #[track_caller]
    fn assert_done<const N: usize>(&self, node: usize, batch: [Request; N]) {
        let outcomes = self.serve(node, batch);
        assert!(outcomes.iter().all(|it| it.as_ref().is_ok_and(Reply::is_done)), "{outcomes:?}");
    }

    fn replica_set(&self) -> ReplicaSet {
        ReplicaSet::new(self.world.nodes[0].cluster().member_ids())
    }

    fn promised_by(&self, node: usize) -> Term {
        self.in_transaction(node, |store| store.promised(&self.replica_set()))
    }

    /// All of a transaction that puts the document with this number, and has ended on its node.
    fn staging(&self, number: u64) -> Stage {
        let (node, round, set) =
            (self.world.nodes[0].cluster().me, self.round_on(0), self.replica_set());
        let stamp = Stamp { time: self.world.true_time(), node, serial: 0 };
        let ((collection, key), document) =
            (self.id(number), Document::put(stamp.into(), Json::default()));
        let writes = vec![Write { collection, key, document, needs_base: None, round }];
        Stage {
            txn: TxnId { node, process: 0, nonce: number },
            round,
            parts: vec![Part { number: 0, set: set.clone(), writes }],
            seals: vec![(set.clone(), Seal { term: self.promised_by(0), parts: 1, locks: vec![] })],
            manifest: vec![set],
            deadline: None,
            is_copied: false,
        }
    }
}

fn stage(stage: &Stage) -> Request {
    Request::Stage(Box::new(stage.clone()))
}

fn learn_commit(stage: &Stage) -> Request {
    let decided = Decided { txn: stage.txn, decision: Decision::Commit, round: Some(stage.round) };
    Request::Learn(Box::new(Learn::of(decided)))
}

fn ledger(request: LedgerRequest) -> Request {
    Request::Ledger(Box::new(request))
}

/// The simulated ledger asserts the order.
#[test]
fn a_batch_locks_the_terms_and_then_its_records_in_order() {
    on_three_nodes(0, async |nodes| {
        let [first, second, third] = [1, 2, 3].map(|number| nodes.staging(number));
        for node in 0..3 {
            nodes.assert_done(node, [stage(&third), stage(&second)]);
            nodes.assert_done(node, [learn_commit(&third), stage(&first), learn_commit(&second)]);
        }
    });
}

#[test]
fn a_node_that_says_that_a_round_is_over_has_its_merges_on_disk() {
    on_three_nodes(0, async |nodes| {
        let (staged, node) = (nodes.staging(1), &nodes.world.nodes[0]);
        (0..3).for_each(|node| nodes.assert_done(node, [stage(&staged)]));
        nodes.assert_done(0, [learn_commit(&staged)]);
        let is_on_disk = || node.flushed_disk().copies.contains_key(&nodes.id(1));
        assert!(!is_on_disk());
        nodes.serve(0, [Request::WatermarkStatus]).remove(0).unwrap();
        assert!(is_on_disk());
    });
}

/// Its source's copy, which comes with it, may have a weak write that no other replica has.
#[test]
fn a_holder_marks_a_part_that_a_recovery_has_copied() {
    on_three_nodes(0, async |nodes| {
        let (cluster, (collection, _)) = (nodes.world.nodes[0].cluster(), nodes.id(1));
        nodes.in_transaction(0, |store| {
            store.change_leases(|table, now| {
                table.begin_counting(cluster.me, collection, now);
                table.begin_catch_up(&cluster, collection, now).unwrap();
            });
        });
        for (number, is_copied) in [(1, false), (2, true)] {
            let staged = Stage { is_copied, ..nodes.staging(number) };
            (0..3).for_each(|node| nodes.assert_done(node, [stage(&staged)]));
            nodes.assert_done(0, [learn_commit(&staged)]);
        }
        let marked = nodes.in_transaction(0, |store| {
            store.leases(|it, _| {
                Vec::from_iter(it.marks_of(cluster.me, collection).map(|it| it.key))
            })
        });
        assert_eq!(marked, [nodes.id(2).1]);
    });
}

#[test]
fn a_write_is_not_staged_two_rounds_late_even_with_no_seal() {
    on_three_nodes(0, async |nodes| {
        let late = Stage { seals: vec![], manifest: vec![], ..nodes.staging(1) };
        nodes.on(0, async |host| watermark::advance(&host, 2).await.unwrap()).await;
        assert!(nodes.serve(0, [stage(&late)])[0].is_err());
    });
}

#[test]
fn a_recovery_copies_a_write_along_with_the_tombstone_that_covers_it() {
    on_three_nodes(0, async |nodes| {
        let staged = nodes.staging(1);
        let write = &staged.parts[0].writes[0];
        let mut later = write.document.versions.base_version().unwrap();
        later.user.time += 1;
        let delete = Write { document: Document::tombstone(later), ..write.clone() };
        (0..3).for_each(|node| nodes.assert_done(node, [Request::Merge(vec![delete.clone()])]));
        nodes.assert_done(0, [stage(&staged)]);
        let fetch = ledger(LedgerRequest::Fetch(nodes.replica_set(), staged.txn, 0));
        let Ok(Reply::Ledger(LedgerReply::Parts(parts, _))) = nodes.serve(0, [fetch]).remove(0)
        else {
            panic!("the parts were not shown");
        };
        assert_eq!(parts[0].writes[0].document, delete.document);
    });
}

#[test]
fn a_copy_makes_up_for_a_promise_and_a_vote_before_it_counts() {
    on_three_nodes(0, async |nodes| {
        let (world, set, victim) = (&nodes.world, nodes.replica_set(), &nodes.world.nodes[2]);
        let mut copy = victim.disk.borrow().clone();
        let term = Term { number: 9, manager: victim.cluster().me, nonce: 1 };
        let open =
            || ledger(LedgerRequest::Open(set.clone(), Opening { term, survivors: [].into() }));
        [0, 2].into_iter().for_each(|node| nodes.assert_done(node, [open()]));
        let committed = nodes.staging(1);
        [0, 2].into_iter().for_each(|node| nodes.assert_done(node, [stage(&committed)]));

        copy.is_copy = true;
        halt(world, 2);
        victim.disk.replace(copy);
        Server::start(world, 2);
        let counts = || nodes.in_transaction(2, |store| store.trust()) >= Trust::Vouched;
        nodes.until("the copy catches up", counts).await;
        assert!((0..3).all(|node| nodes.promised_by(node) > term));

        // Its connections to the copy are from before the restart.
        link::disconnect(world.nodes[1].server.borrow().as_ref().unwrap());
        world.exiles.replace([0].into());
        assert_eq!(nodes.get(1, Level::Quorum, nodes.id(1)).await, Some(Json::default()));
        world.exiles.take();
    });
}

#[test]
fn a_peer_can_neither_use_up_the_terms_nor_stage_what_nobody_would_decide() {
    on_three_nodes(0, async |nodes| {
        let (set, before) = (nodes.replica_set(), nodes.promised_by(0));
        let last = ledger(LedgerRequest::Claim(set, Term { number: MAX_COUNT, ..before }));
        assert!(matches!(nodes.serve(0, [last])[0], Ok(Reply::Ledger(LedgerReply::Refused))));
        assert_eq!(nodes.promised_by(0), before);

        let mut foreign = nodes.staging(1);
        foreign.parts[0].set = ReplicaSet::new([nodes.world.nodes[1].cluster().me]);
        assert!(nodes.serve(0, [stage(&foreign)])[0].is_err());
        nodes.put(0, Level::Quorum, nodes.id(1), "{}").await;
    });
}
