//! The core's [`Ledger`] over a transaction: it reads the disk under the transaction's own changes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;

use ring_core::cluster::replica_set::{Opening, ReplicaSet, Term};
use ring_core::cluster::state::CollectionId;
use ring_core::cluster::transaction::{Record, TxnId};
use ring_core::document::key::Span;
use ring_core::document::version::Micros;
use ring_core::ports::ledger::{Hold, Ledger};
use ring_core::protocol::locking::SessionStatus;
use ring_core::protocol::staging::Part;

use super::{Change, Lock, Transaction};
use crate::extension::ledger::LedgerChange;
use crate::world::plan::Sabotage;

/// A finished record counts as this many, so that a run's few are worth a round of the GC watermark.
const WEIGHT_OF_A_RECORD: u32 = 50;

impl Transaction<'_> {
    fn change_ledger(&self, change: LedgerChange) {
        self.change(Change::Ledger(change));
    }

    /// What `pick` makes of each of this transaction's changes to the ledger, in their order.
    fn own<T>(&self, pick: impl Fn(&LedgerChange) -> Option<T>) -> Vec<T> {
        let pick = |change: &Change| if let Change::Ledger(it) = change { pick(it) } else { None };
        self.changes.borrow().iter().filter_map(pick).collect()
    }

    fn term_row(&self, set: &ReplicaSet) -> Rc<(Term, Opening)> {
        let mut own = self.own(|change| match change {
            LedgerChange::Term(of, row) if of == set => Some(row.clone()),
            _ => None,
        });
        own.pop().or_else(|| self.disk().ledger.terms.get(set).cloned()).unwrap_or_default()
    }

    fn own_records(&self) -> Vec<(TxnId, Option<Rc<Record>>)> {
        self.own(|change| match change {
            LedgerChange::Record(txn, record) => Some((*txn, record.clone())),
            _ => None,
        })
    }

    fn all_parts(&self) -> BTreeMap<(TxnId, u32), Rc<Part>> {
        let own = self.own(|change| match change {
            LedgerChange::Part(place, part) => Some((*place, part.clone())),
            _ => None,
        });
        overlaid(&self.disk().ledger.parts, own)
    }

    fn is_sabotaged(&self, sabotage: Sabotage) -> bool {
        self.server.world.is_sabotaged(sabotage)
    }
}

fn overlaid<K: Ord + Clone, V: Clone>(
    stored: &BTreeMap<K, V>,
    changes: Vec<(K, Option<V>)>,
) -> BTreeMap<K, V> {
    let mut rows = stored.clone();
    for (key, row) in changes {
        match row {
            Some(row) => rows.insert(key, row),
            None => rows.remove(&key),
        };
    }
    rows
}

impl Ledger for Transaction<'_> {
    fn hold_terms(&self, hold: Hold) {
        let holds_a_record = self.holds_any(|lock| matches!(lock, Lock::Record(_)));
        assert!(self.holds(Lock::Terms(hold)) || !holds_a_record, "this could deadlock");
        let rival = match hold {
            Hold::Shared => Lock::Terms(Hold::Exclusive),
            Hold::Exclusive => {
                self.lock(Lock::Terms(hold));
                Lock::Terms(Hold::Shared)
            }
        };
        if !self.is_sabotaged(Sabotage::TermsAreNotLocked) {
            self.wait_for(rival);
        }
        self.share(Lock::Terms(hold));
    }

    fn promised(&self, set: &ReplicaSet) -> Term {
        let is_vote = self.holds_any(|lock| matches!(lock, Lock::Round(_)));
        let is_ignored = is_vote && self.is_sabotaged(Sabotage::VotesIgnoreTerms);
        if is_ignored { Term::FIRST } else { self.term_row(set).0 }
    }

    fn opening(&self, set: &ReplicaSet) -> Opening {
        let mut opening = self.term_row(set).1.clone();
        for node in &self.server.world.nodes {
            if self.is_sabotaged(Sabotage::OpeningsSpareAll) {
                opening.survivors.extend(node.disk.borrow().ledger.unfinished.keys());
            }
        }
        opening
    }

    fn save_term(&self, set: &ReplicaSet, promised: Term, opening: &Opening) {
        assert!(self.holds(Lock::Terms(Hold::Exclusive)));
        self.change_ledger(LedgerChange::Term(set.clone(), Rc::new((promised, opening.clone()))));
    }

    fn record(&self, txn: TxnId) -> Option<Record> {
        let own = self.own_records().into_iter().rfind(|(of, _)| *of == txn);
        let record = own.map_or_else(|| self.disk().ledger.record(txn).cloned(), |it| it.1);
        record.map(Rc::unwrap_or_clone)
    }

    fn lock_record(&self, txn: TxnId) {
        let is_later =
            |&(lock, holder): &(Lock, u64)| holder == self.number && lock > Lock::Record(txn);
        let is_in_order = !self.server.locks.0.borrow().iter().any(is_later);
        assert!(is_in_order || self.holds(Lock::Record(txn)), "this could deadlock");
        self.lock(Lock::Record(txn));
    }

    fn save_record(&self, txn: TxnId, record: &Record) {
        assert!(self.holds(Lock::Record(txn)));
        let mut record = record.clone();
        if self.is_sabotaged(Sabotage::FencesAreNotSaved) {
            record.shares.values_mut().for_each(|share| share.fence = None);
        } else if self.is_sabotaged(Sabotage::VerdictsAreNotSaved) {
            record.shares.values_mut().for_each(|it| it.vote = it.vote.filter(|vote| vote.is_yes));
        } else if self.is_sabotaged(Sabotage::CommitsPassForConfirmed) {
            record.unconfirmed.clear();
        }
        self.change_ledger(LedgerChange::Record(txn, Some(Rc::new(record))));
    }

    fn unfinished(&self) -> Vec<(TxnId, Record)> {
        if self.hides_records.get() {
            return Vec::new();
        }
        let records = overlaid(&self.disk().ledger.unfinished, self.own_records()).into_iter();
        let unfinished = records.filter(|(_, record)| !record.is_finished());
        unfinished.map(|(txn, record)| (txn, Rc::unwrap_or_clone(record))).collect()
    }

    fn purge_records(&self, before_round: u64, limit: u32) -> u32 {
        let is_due = |(txn, record): &(&TxnId, &Rc<Record>)| {
            (record.round < Some(before_round) || self.is_sabotaged(Sabotage::RecordsGoAtOnce))
                && !self.server.locks.is_held(Lock::Record(**txn))
        };
        let disk = self.disk();
        let due = Vec::from_iter(disk.ledger.finished().filter(is_due).take(limit as usize));
        for &(&txn, _) in &due {
            self.lock(Lock::Record(txn));
            self.change_ledger(LedgerChange::Record(txn, None));
        }
        due.len() as u32
    }

    fn count_finished(&self, limit: u32) -> u32 {
        let purged = self.own_records().iter().filter(|(_, record)| record.is_none()).count();
        limit.min((self.disk().ledger.finished().count() - purged) as u32 * WEIGHT_OF_A_RECORD)
    }

    fn add_part(&self, txn: TxnId, part: &Part) -> bool {
        assert!(self.holds(Lock::Record(txn)));
        let is_new = !self.all_parts().contains_key(&(txn, part.number));
        if is_new {
            self.change_ledger(LedgerChange::Part((txn, part.number), Some(part.clone().into())));
        }
        is_new
    }

    /// With small batches, as few parts are returned as of a transaction that fills real ones.
    fn parts(&self, txn: TxnId, first: u32, _bytes: usize) -> Vec<Part> {
        let (all, most) = (self.all_parts(), self.server.world.plan.writes_per_batch);
        let parts = all.range((txn, first)..=(txn, u32::MAX)).take(most);
        parts.map(|(_, part)| Part::clone(part)).collect()
    }

    fn remove_parts(&self, txn: TxnId, numbers: RangeInclusive<u32>) {
        assert!(self.holds(Lock::Record(txn)));
        for (&place, _) in self.all_parts().range((txn, *numbers.start())..=(txn, *numbers.end())) {
            self.change_ledger(LedgerChange::Part(place, None));
        }
    }

    fn marks(&self, collection: CollectionId, spans: &[Span]) -> Vec<(TxnId, u32)> {
        assert!(spans.is_sorted_by(|one, next| one.last < next.first), "{spans:?} overlap");
        let is_met = |part: &Part| {
            let mut writes = part.writes.iter().filter(|write| write.collection == collection);
            writes.any(|it| spans.iter().any(|span| (span.first..=span.last).contains(&it.key)))
        };
        let met = self.all_parts().into_iter().filter(|(_, part)| is_met(part));
        let mut marks: Vec<(TxnId, u32)> = met.map(|(place, _)| place).collect();
        marks.dedup_by_key(|(txn, _)| *txn);
        marks.retain(|&(txn, _)| {
            self.record(txn).expect("a part has a record").marks_keys()
                && !self.is_sabotaged(Sabotage::ReadsPassMarks)
        });
        marks
    }

    fn flush(&self) {
        self.flushes_earlier.set(true);
    }

    fn wall_clock(&self) -> Micros {
        self.server.world.wall_time(self.server.index)
    }

    fn is_open(&self, txn: TxnId) -> bool {
        self.server.announced.borrow().get(&txn.process) == Some(&txn)
    }

    /// No session here waits for an ordinary lock.
    fn sessions(&self) -> Vec<SessionStatus> {
        let status =
            |(&process, &txn)| SessionStatus { process, txn: Some(txn), blocked_by: vec![] };
        self.server.announced.borrow().iter().map(status).collect()
    }
}
