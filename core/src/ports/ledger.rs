//! A replica's ledger: its terms, its records of transactions, and their staged writes. It is part
//! of the [`super::store::Store`], and is changed in the same transaction as the copies.
//!
//! Every read here sees all that had committed when it was called, and so must a read of copies
//! that follows it. Locks are taken in this order: the placement, the terms, records, copies.

use std::ops::RangeInclusive;

use crate::cluster::replica_set::{Opening, ReplicaSet, Term};
use crate::cluster::state::CollectionId;
use crate::cluster::transaction::{Record, TxnId};
use crate::document::key::Span;
use crate::document::version::Micros;
use crate::protocol::locking::SessionStatus;
use crate::protocol::staging::Part;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    Shared,
    Exclusive,
}

pub trait Ledger {
    /// Locks the terms of all sets until the transaction ends. A vote for a coordinator shares the
    /// lock, so that a claim or a fence either sees that vote or comes before it.
    fn hold_terms(&self, hold: Hold);
    fn promised(&self, set: &ReplicaSet) -> Term;
    fn opening(&self, set: &ReplicaSet) -> Opening;
    /// The terms must be held exclusively.
    fn save_term(&self, set: &ReplicaSet, promised: Term, opening: &Opening);

    fn record(&self, txn: TxnId) -> Option<Record>;
    /// Keeps others from changing the record or its parts until the transaction ends, whether or
    /// not there is one.
    fn lock_record(&self, txn: TxnId);
    /// The record must be locked.
    fn save_record(&self, txn: TxnId, record: &Record);
    /// Every record that is not [`Record::is_finished`].
    fn unfinished(&self) -> Vec<(TxnId, Record)>;
    /// Removes up to `limit` finished records of rounds before this one, and returns how many.
    fn purge_records(&self, before_round: u64, limit: u32) -> u32;
    /// How many finished records there are, counting to at most `limit`.
    fn count_finished(&self, limit: u32) -> u32;

    /// Returns false, with nothing changed, if the transaction has a part of that number. The record
    /// must be locked, and be saved afterwards. The same goes for [`Self::remove_parts`].
    fn add_part(&self, txn: TxnId, part: &Part) -> bool;
    /// The parts from number `first` on, in order, until they have about `bytes`.
    fn parts(&self, txn: TxnId, first: u32, bytes: usize) -> Vec<Part>;
    fn remove_parts(&self, txn: TxnId, numbers: RangeInclusive<u32>);
    /// Each transaction that [`Record::marks_keys`] and has a staged write in these spans, with the
    /// number of the first such part. The spans are disjoint and ascend.
    fn marks(&self, collection: CollectionId, spans: &[Span]) -> Vec<(TxnId, u32)>;

    /// Has the end of this transaction flush all that has committed by then.
    fn flush(&self);
    fn wall_clock(&self) -> Micros;
    /// Whether a session of this node has announced the transaction, and has not ended it.
    fn is_open(&self, txn: TxnId) -> bool;
    fn sessions(&self) -> Vec<SessionStatus>;
}

/// The client's session that a coordinator runs in.
pub trait Session {
    fn process(&self) -> u32;
    /// Makes [`Ledger::is_open`] true until the session's transaction ends, however that happens. A
    /// rollback to a savepoint does not undo it.
    fn announce(&self, txn: TxnId);
}
