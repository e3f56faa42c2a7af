//! The ledger's tables: a node's terms, its records of transactions, and their staged parts.

use std::collections::BTreeMap;
use std::rc::Rc;

use ring_core::cluster::replica_set::{Opening, ReplicaSet, Term};
use ring_core::cluster::transaction::{Decision, Record, TxnId};
use ring_core::document::merge::Document;
use ring_core::protocol::staging::Part;

use crate::history::DocumentId;

const GROUPS: usize = 32;

/// Rows are shared, since the disk is copied for each commit that is not flushed.
#[derive(Clone, Default)]
pub struct LedgerTables {
    pub terms: BTreeMap<ReplicaSet, Rc<(Term, Opening)>>,
    pub unfinished: BTreeMap<TxnId, Rc<Record>>,
    /// There are thousands, so whole groups of them are shared.
    finished: [Rc<BTreeMap<TxnId, Rc<Record>>>; GROUPS],
    pub parts: BTreeMap<(TxnId, u32), Rc<Part>>,
}

/// A row that is None is removed.
pub enum LedgerChange {
    Term(ReplicaSet, Rc<(Term, Opening)>),
    Record(TxnId, Option<Rc<Record>>),
    Part((TxnId, u32), Option<Rc<Part>>),
}

impl LedgerTables {
    pub fn record(&self, txn: TxnId) -> Option<&Rc<Record>> {
        self.unfinished.get(&txn).or_else(|| self.finished[txn.nonce as usize % GROUPS].get(&txn))
    }

    pub fn finished(&self) -> impl Iterator<Item = (&TxnId, &Rc<Record>)> {
        self.finished.iter().flat_map(|group| group.iter())
    }

    pub fn apply(&mut self, change: LedgerChange) {
        match change {
            LedgerChange::Term(set, row) => drop(self.terms.insert(set, row)),
            LedgerChange::Record(txn, record) => {
                self.unfinished.remove(&txn);
                let group = &mut self.finished[txn.nonce as usize % GROUPS];
                if group.contains_key(&txn) {
                    Rc::make_mut(group).remove(&txn);
                }
                match record {
                    Some(record) if record.is_finished() => Rc::make_mut(group).insert(txn, record),
                    Some(record) => self.unfinished.insert(txn, record),
                    None => None,
                };
            }
            LedgerChange::Part(place, Some(part)) => drop(self.parts.insert(place, part)),
            LedgerChange::Part(place, None) => drop(self.parts.remove(&place)),
        }
    }

    /// The staged writes to a document for which this node has voted yes, or that it knows to have
    /// committed. It cannot lose those, and no strong read passes them.
    pub fn vouched_writes(&self, id: DocumentId) -> impl Iterator<Item = &Document> + Clone {
        let is_vouched_for = |((txn, _), part): &(&(TxnId, u32), &Rc<Part>)| {
            self.record(*txn).is_some_and(|record| {
                let vote = record.shares.get(&part.set).and_then(|share| share.vote);
                record.decision == Some(Decision::Commit) || vote.is_some_and(|it| it.is_yes)
            })
        };
        let writes = self.parts.iter().filter(is_vouched_for).flat_map(|(_, part)| &part.writes);
        writes.filter(move |it| (it.collection, it.key) == id).map(|it| &it.document)
    }
}
