//! The core's [`Ledger`], in the tables of `sql/21-ledger.sql`. Every strong commit and every strong
//! read passes here, so only what is rare goes through SPI.
//!
//! A schema of 0.1.0 lacks these tables. No request that needs them is made below feature level 2.

pub mod listing;
mod parts;
mod purge;
mod records;
mod terms;

use std::ops::RangeInclusive;

use ring_core::cluster::replica_set::{Opening, ReplicaSet, Term};
use ring_core::cluster::state::CollectionId;
use ring_core::cluster::transaction::{Record, TxnId};
use ring_core::document::key::Span;
use ring_core::document::version::Micros;
use ring_core::ports::ledger::{Hold, Ledger};
use ring_core::ports::store::Store;
use ring_core::protocol::locking::SessionStatus;
use ring_core::protocol::staging::Part;

pub(super) use self::records::Locked;
use super::{Tables, heaps, incarnation};
use crate::pg::indexed::{Comparison, Condition, with_snapshot};
use crate::pg::lock::{self, LedgerLock, Mode};
use crate::pg::{self, spi, xact};

const TABLES: [&str; 4] = ["terms", records::UNFINISHED, parts::TABLE, records::FINISHED];

impl Ledger for Tables {
    fn hold_terms(&self, hold: Hold) {
        LedgerLock::Terms.hold(match hold {
            Hold::Shared => Mode::RowShare,
            Hold::Exclusive => Mode::Exclusive,
        });
    }

    fn promised(&self, set: &ReplicaSet) -> Term {
        terms::promised(set)
    }

    fn opening(&self, set: &ReplicaSet) -> Opening {
        terms::opening(set)
    }

    fn save_term(&self, set: &ReplicaSet, promised: Term, opening: &Opening) {
        terms::save(set, promised, opening);
    }

    fn record(&self, txn: TxnId) -> Option<Record> {
        match self.has_locked(txn) {
            true => self.with_locked(txn, |locked| locked.record()),
            false => records::read(txn),
        }
    }

    fn lock_record(&self, txn: TxnId) {
        if !self.has_locked(txn) {
            LedgerLock::Record(txn).hold(Mode::Exclusive);
            self.locked_records.borrow_mut().insert(txn, None);
        }
    }

    fn save_record(&self, txn: TxnId, record: &Record) {
        incarnation::note_write();
        xact::commit_lazily();
        self.with_locked(txn, |locked| locked.save(record));
    }

    fn unfinished(&self) -> Vec<(TxnId, Record)> {
        listing::unfinished()
    }

    fn purge_records(&self, before_round: u64, limit: u32) -> u32 {
        purge::purge(before_round, limit)
    }

    fn count_finished(&self, limit: u32) -> u32 {
        purge::count(limit)
    }

    fn add_part(&self, txn: TxnId, part: &Part) -> bool {
        // Other processes hear of a new table only after its maker's commit is visible. If the merge
        // made it, a read could find neither the staged write nor the copy.
        let collection = parts::collection_of(part);
        if !heaps::exists(collection) && self.cluster().collection(collection).is_ok() {
            heaps::make(self, collection);
        }
        self.with_locked(txn, |locked| parts::add(locked, part))
    }

    fn parts(&self, txn: TxnId, first: u32, bytes: usize) -> Vec<Part> {
        let lowest =
            if self.has_locked(txn) { self.with_locked(txn, |it| it.first_part) } else { 0 };
        parts::read(txn, lowest.max(first.into()), bytes)
    }

    fn remove_parts(&self, txn: TxnId, numbers: RangeInclusive<u32>) {
        self.with_locked(txn, |locked| parts::remove(locked, numbers));
    }

    fn marks(&self, collection: CollectionId, spans: &[Span]) -> Vec<(TxnId, u32)> {
        let listed = listing::marking(collection, spans);
        if listed.as_ref().is_some_and(Vec::is_empty) {
            return Vec::new();
        }
        // A read of keys may name them in any order.
        let mut spans = spans.to_vec();
        spans.sort_unstable();
        with_snapshot(|snapshot| {
            let rows = records::unfinished_among(snapshot, listed.as_deref());
            let marking = rows.into_iter().filter(|row| row.record.marks_keys());
            marking
                .filter_map(|row| {
                    Some((row.txn, parts::first_in(snapshot, &row, collection, &spans)?))
                })
                .collect()
        })
    }

    fn flush(&self) {
        xact::flush_earlier_commits();
    }

    fn wall_clock(&self) -> Micros {
        pg::os::wall_clock()
    }

    fn is_open(&self, txn: TxnId) -> bool {
        lock::is_announced(txn)
    }

    fn sessions(&self) -> Vec<SessionStatus> {
        let (lock::Sessions { announced, waiting }, node) = (lock::sessions(), self.cluster().me);
        let status = |process: u32, nonce: Option<u64>| SessionStatus {
            process,
            txn: nonce.map(|nonce| TxnId { node, process, nonce }),
            blocked_by: if waiting.contains(&process) { blockers_of(process) } else { Vec::new() },
        };
        let others =
            waiting.iter().filter(|&&it| announced.iter().all(|&(process, _)| process != it));
        let announcing = announced.iter().map(|&(process, nonce)| status(process, Some(nonce)));
        announcing.chain(others.map(|&process| status(process, None))).collect()
    }
}

impl Tables {
    fn has_locked(&self, txn: TxnId) -> bool {
        self.locked_records.borrow().contains_key(&txn)
    }

    fn with_locked<T>(&self, txn: TxnId, work: impl FnOnce(&mut Locked) -> T) -> T {
        let mut all = self.locked_records.borrow_mut();
        work(
            all.get_mut(&txn)
                .expect("the record is locked")
                .get_or_insert_with(|| Locked::read(txn)),
        )
    }
}

fn blockers_of(process: u32) -> Vec<u32> {
    let sql = "SELECT DISTINCT pid FROM unnest(pg_blocking_pids($1)) AS pid";
    spi::rows(sql, (process as i32,), |row| row.get::<i32>(1) as u32)
}

/// What the ledger takes on disk, without waiting for a lock. None if the schema has no ledger.
pub fn bytes(_: &Tables) -> Option<u64> {
    let size = |name| {
        let table = pg::catalog::relation("ring_store", name);
        let table = table.filter(|&table| lock::try_table(table, Mode::AccessShare))?;
        let sql = "SELECT pg_total_relation_size($1)";
        spi::query(sql, (table,), |rows| rows[0].optional::<i64>(1)).map(|bytes| bytes as u64)
    };
    lock::briefly(|| TABLES.into_iter().map(size).sum())
}

/// Forgets all that this node has promised and staged, if its schema has a ledger.
pub(super) fn empty(tables: &Tables) {
    if pg::catalog::relation("ring_store", "terms").is_some() {
        tables.hold_terms(Hold::Exclusive);
        tables.locked_records.take();
        terms::note_change();
        spi::execute(&format!("TRUNCATE ring_store.{}", TABLES.join(", ring_store.")), ());
    }
}

/// The first three columns of each table but `terms`.
fn id_columns(txn: TxnId) -> [i64; 3] {
    [txn.nonce as i64, txn.node.0 as i64, txn.process.into()]
}

/// The conditions for a transaction's rows, followed by `more`.
fn of_txn(txn: TxnId, more: &[Condition]) -> Vec<Condition> {
    let own = (1..).zip(id_columns(txn)).map(|(column, value)| (column, Comparison::Equal, value));
    own.chain(more.iter().copied()).collect()
}
