//! The tables `unfinished_records` and `finished_records`. A transaction has at most one row, in one of
//! the two, so both are read under one snapshot. Only the holder of its lock replaces that row.

use std::ops::ControlFlow::{Break, Continue};

use ring_core::cluster::transaction::{Record, TxnId};
use ring_core::document::version::NodeId;
use ring_core::stored::Stored;

use super::{id_columns, listing, of_txn};
use crate::pg::indexed::{Place, Scan, Snapshot, with_snapshot};
use crate::pg::shmem::directory::Filter;
use crate::pg::{spi, xact};
use crate::runtime::error::OrRaise;

pub(super) const UNFINISHED: &str = "unfinished_records";
pub(super) const FINISHED: &str = "finished_records";

/// A row of either table.
pub(super) struct RecordRow {
    pub txn: TxnId,
    pub record: Record,
    pub first_part: i64,
    version: i64,
    table: &'static str,
    place: Place,
}

impl RecordRow {
    fn of(table: &'static str, row: &spi::Row, place: Place) -> RecordRow {
        let [nonce, node, process] = [1, 2, 3].map(|column| row.get::<i64>(column) as u64);
        let (version, first_part) =
            if table == UNFINISHED { (row.get(4), row.get(5)) } else { (0, 0) };
        RecordRow {
            txn: TxnId { node: NodeId(node), process: process as u32, nonce },
            record: Record::from_stored(&row.get::<Vec<u8>>(6)).or_raise(),
            first_part,
            version,
            table,
            place,
        }
    }
}

/// A record that this transaction has locked, and the changes to its parts since it was last saved.
pub struct Locked {
    pub(super) txn: TxnId,
    /// The transaction has no part with a lower number.
    pub(super) first_part: i64,
    pub(super) added: Filter,
    row: Option<RecordRow>,
}

impl Locked {
    pub(super) fn read(txn: TxnId) -> Locked {
        let row = with_snapshot(|snapshot| find_in_both(snapshot, txn, true));
        let first_part = row.as_ref().map_or(0, |row| row.first_part);
        Locked { txn, first_part, added: Filter::default(), row }
    }

    pub(super) fn record(&self) -> Option<Record> {
        self.row.as_ref().map(|row| row.record.clone())
    }

    pub(super) fn save(&mut self, record: &Record) {
        let (txn, first_part, old) = (self.txn, self.first_part, self.row.as_ref());
        listing::before_save(
            txn,
            old.map(|it| &it.record),
            record,
            std::mem::take(&mut self.added),
        );
        let ([nonce, node, process], stored) = (id_columns(txn), &record.to_stored()[..]);
        self.row = Some(with_snapshot(|snapshot| {
            old.inspect(|old| snapshot.delete(old.table, &[old.place]));
            let version = old.map_or(0, |old| old.version + 1);
            let (table, fourth, fifth) = match record.round.filter(|_| record.is_finished()) {
                Some(round) => (FINISHED, round_column(round), xact::number() as i64),
                None => (UNFINISHED, version, first_part),
            };
            let place = snapshot.insert(table, (nonce, node, process, fourth, fifth, stored));
            RecordRow { txn, record: record.clone(), first_part, version, table, place }
        }));
    }
}

pub(super) fn round_column(round: u64) -> i64 {
    round.try_into().unwrap_or(i64::MAX)
}

pub(super) fn read(txn: TxnId) -> Option<Record> {
    with_snapshot(|snapshot| find_in_both(snapshot, txn, false)).map(|row| row.record)
}

/// The unfinished records of these transactions, or with None of all.
pub(super) fn unfinished_among(snapshot: &Snapshot, txns: Option<&[TxnId]>) -> Vec<RecordRow> {
    if let Some(txns) = txns {
        return txns.iter().filter_map(|&txn| find(snapshot, UNFINISHED, txn, false)).collect();
    }
    let mut rows = Vec::new();
    snapshot.scan::<()>(Scan::of(UNFINISHED, &[]), |row, place| {
        rows.push(RecordRow::of(UNFINISHED, row, place));
        Continue(())
    });
    rows
}

fn find_in_both(snapshot: &Snapshot, txn: TxnId, is_for_delete: bool) -> Option<RecordRow> {
    [UNFINISHED, FINISHED].into_iter().find_map(|table| find(snapshot, table, txn, is_for_delete))
}

fn find(
    snapshot: &Snapshot,
    table: &'static str,
    txn: TxnId,
    is_for_delete: bool,
) -> Option<RecordRow> {
    let conditions = &of_txn(txn, &[]);
    let scan = Scan { is_backward: true, is_for_delete, ..Scan::of(table, conditions) };
    snapshot.scan(scan, |row, place| Break(RecordRow::of(table, row, place)))
}
