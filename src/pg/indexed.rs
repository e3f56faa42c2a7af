//! Scans, inserts and deletes rows of `ring_store`'s tables without the executor, whose start-up
//! costs more than the work. `storage::ledger` uses it.
//!
//! A table must be a heap whose indexes are plain B-trees on `bigint` columns. No trigger or
//! constraint but those indexes sees a row.

use std::ops::ControlFlow;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, LOCKMODE, ScanDirection, TM_Result};

use super::heap::{as_of_now, form_tuple, with_relation};
use super::lock::Mode;
use super::spi::{Arguments, Row};
use super::{catalog, in_scratch};

const SCHEMA: &str = "ring_store";

#[derive(Clone, Copy)]
pub enum Comparison {
    AtMost,
    Equal,
    AtLeast,
}

/// A column's number in its table, and what it is compared with.
pub type Condition = (i16, Comparison, i64);

pub struct Scan<'a> {
    pub table: &'a str,
    /// None for the primary key.
    pub index: Option<&'a str>,
    /// In the order of the index's columns.
    pub conditions: &'a [Condition],
    pub is_backward: bool,
    /// Whether rows will be deleted. If not, the table is unlocked after the scan, and a [`Place`]
    /// may then come to mean another row.
    pub is_for_delete: bool,
}

impl<'a> Scan<'a> {
    /// Reads forwards by the primary key.
    pub fn of(table: &'a str, conditions: &'a [Condition]) -> Scan<'a> {
        Scan { table, index: None, conditions, is_backward: false, is_for_delete: false }
    }
}

#[derive(Clone, Copy)]
pub struct Place(pg_sys::ItemPointerData);

/// One snapshot of all that has committed, and of this transaction's earlier writes.
pub struct Snapshot(());

pub fn with_snapshot<T>(work: impl FnOnce(&Snapshot) -> T) -> T {
    as_of_now(|| work(&Snapshot(())))
}

impl Snapshot {
    /// Lends each row that meets the conditions, in the index's order, until `visit` breaks.
    pub fn scan<T>(
        &self,
        scan: Scan,
        mut visit: impl FnMut(&Row, Place) -> ControlFlow<T>,
    ) -> Option<T> {
        let mode = if scan.is_for_delete { Mode::RowExclusive } else { Mode::AccessShare };
        let direction = match scan.is_backward {
            true => ScanDirection::BackwardScanDirection,
            false => ScanDirection::ForwardScanDirection,
        };
        // SAFETY: the table is open and a snapshot is active. Postgres checks that the index has each
        // key's column, and `scan_key` that this is a `bigint`. A tuple stays pinned until the next
        // is fetched, and is only lent.
        with_table(scan.table, mode, scan.is_for_delete, |table| unsafe {
            let index = match scan.index {
                Some(name) => catalog::relation(SCHEMA, name).expect("the index exists"),
                None => {
                    pg_sys::RelationGetIndexList(table);
                    (*table).rd_pkindex
                }
            };
            let index = pg_sys::index_open(index, Mode::AccessShare as LOCKMODE);
            assert_eq!((*(*index).rd_index).indrelid, (*table).rd_id, "the table was altered");
            let mut keys = Vec::from_iter(scan.conditions.iter().map(|&it| scan_key(table, it)));
            let (snapshot, count) = (pg_sys::GetActiveSnapshot(), keys.len() as i32);
            let rows = pg_sys::systable_beginscan_ordered(
                table,
                index,
                snapshot,
                count,
                keys.as_mut_ptr(),
            );
            let mut result = None;
            while result.is_none()
                && let Some(tuple) = pg_sys::systable_getnext_ordered(rows, direction).as_mut()
            {
                let (place, row) = (Place(tuple.t_self), Row::new(tuple, (*table).rd_att));
                result = in_scratch(|| visit(&row, place)).break_value();
                pgrx::check_for_interrupts!();
            }
            pg_sys::systable_endscan_ordered(rows);
            pg_sys::index_close(index, Mode::AccessShare as LOCKMODE);
            result
        })
    }

    pub fn insert(&self, table: &str, row: impl Arguments) -> Place {
        // SAFETY: the table is open, the tuple is made for it, and a snapshot is active, as TOAST
        // requires. Despite its name, the function serves any heap with plain indexes.
        with_table(table, Mode::RowExclusive, true, |table| unsafe {
            let (tuple, _) = form_tuple(table, row);
            pg_sys::CatalogTupleInsert(table, tuple);
            Place((*tuple).t_self)
        })
    }

    /// Deletes rows that a scan of this table found for that purpose, in this transaction. A row that
    /// another transaction has deleted meanwhile is passed over.
    pub fn delete(&self, table: &str, places: &[Place]) {
        with_table(table, Mode::RowExclusive, true, |table| {
            for &Place(mut place) in places {
                // SAFETY: the table is open, and has been locked since the row was found, so the
                // place is within it.
                let result = unsafe {
                    let (command, failure) =
                        (pg_sys::GetCurrentCommandId(true), &mut Default::default());
                    pg_sys::heap_delete(
                        table,
                        &raw mut place,
                        command,
                        null_mut(),
                        true,
                        failure,
                        false,
                    )
                };
                let is_gone = matches!(result, TM_Result::TM_Ok | TM_Result::TM_Deleted);
                assert!(is_gone, "could not delete a row, with result {result}");
                pgrx::check_for_interrupts!();
            }
        });
    }

    /// Whether no snapshot can see the rows that `transaction` deleted, so that a scan which meets
    /// them spares later scans the trouble.
    pub fn is_past(&self, transaction: u64) -> bool {
        let transaction = pg_sys::FullTransactionId { value: transaction };
        // SAFETY: a snapshot has been taken, as the call requires. With no table, it answers for all.
        unsafe { pg_sys::GlobalVisCheckRemovableFullXid(null_mut(), transaction) }
    }
}

fn with_table<T>(
    name: &str,
    mode: Mode,
    keeps_lock: bool,
    work: impl FnOnce(pg_sys::Relation) -> T,
) -> T {
    with_relation(SCHEMA, name, mode, keeps_lock, work).expect("the table exists")
}

/// # Safety
/// The table is open.
unsafe fn scan_key(table: pg_sys::Relation, condition: Condition) -> pg_sys::ScanKeyData {
    let (column, comparison, value) = condition;
    let (strategy, function) = match comparison {
        Comparison::AtMost => (pg_sys::BTLessEqualStrategyNumber, pg_sys::F_INT8LE),
        Comparison::Equal => (pg_sys::BTEqualStrategyNumber, pg_sys::F_INT8EQ),
        Comparison::AtLeast => (pg_sys::BTGreaterEqualStrategyNumber, pg_sys::F_INT8GE),
    };
    let mut key = pg_sys::ScanKeyData::default();
    // SAFETY: the caller's promise. SPI checks the column's number.
    unsafe {
        let type_id = pg_sys::SPI_gettypeid((*table).rd_att, column.into());
        assert_eq!(type_id, pg_sys::INT8OID, "the table was altered");
        pg_sys::ScanKeyInit(&raw mut key, column, strategy as u16, function.into(), value.into());
    }
    key
}
