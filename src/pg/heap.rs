//! What is done to a table on every commit, without the executor, whose start-up costs more.

use pgrx::PgTupleDesc;
use pgrx::pg_sys::{self, LOCKMODE, Oid};

use super::in_scratch;
use super::lock::Mode;
use super::spi::Arguments;

/// For a heap table with no index, constraint or trigger that needs to see the row.
pub fn append<A: Arguments>(table: Oid, row: A) {
    // SAFETY: the table is locked and open, and the values are checked to be of its columns' types.
    // Storing a large value out of line wants a snapshot.
    in_scratch(|| unsafe {
        let relation = pg_sys::table_open(table, pg_sys::RowExclusiveLock as LOCKMODE);
        let columns = PgTupleDesc::from_pg_unchecked((*relation).rd_att);
        assert!(
            columns.iter().map(|column| column.atttypid).eq(A::types()),
            "the table was altered"
        );
        let mut values = row.datums();
        let mut nulls = vec![false; values.len()];
        let tuple =
            pg_sys::heap_form_tuple((*relation).rd_att, values.as_mut_ptr(), nulls.as_mut_ptr());
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        pg_sys::simple_heap_insert(relation, tuple);
        pg_sys::PopActiveSnapshot();
        pg_sys::table_close(relation, pg_sys::NoLock as LOCKMODE);
    });
}

/// Those that are being built or dropped included. The lock lasts until the transaction ends.
pub fn index_count(table: Oid, lock: Mode) -> usize {
    // SAFETY: the table is locked and open, and the list is our own copy.
    unsafe {
        let relation = pg_sys::table_open(table, lock as LOCKMODE);
        let list = pg_sys::RelationGetIndexList(relation);
        let count = list.as_ref().map_or(0, |list| list.length as usize);
        pg_sys::list_free(list);
        pg_sys::table_close(relation, pg_sys::NoLock as LOCKMODE);
        count
    }
}
