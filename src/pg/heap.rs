//! Forms and appends heap tuples without the executor, whose start-up costs more than the insert.
//! `storage::outbox` appends through it, and `pg::keyed` and `pg::indexed` build on it. A row's types
//! are checked against the table's, since a mismatch would store a corrupt tuple.

use pgrx::PgTupleDesc;
use pgrx::pg_sys::{self, LOCKMODE, Oid};

use super::lock::Mode;
use super::spi::Arguments;
use super::{c_string, in_scratch};

/// Appends a row to a heap table. No index, constraint or trigger sees the row.
pub fn append<A: Arguments>(table: Oid, row: A) {
    // SAFETY: the table is locked and open, and the tuple is formed from its descriptor. A snapshot
    // is active during the insert, as TOAST requires.
    in_scratch(|| unsafe {
        let relation = pg_sys::table_open(table, pg_sys::RowExclusiveLock as LOCKMODE);
        let (tuple, _) = form_tuple(relation, row);
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        // Skip the free space map. With it, writers that contend for the table's end extend the
        // table by 20 pages for each waiter.
        let (command, options) = (pg_sys::GetCurrentCommandId(true), pg_sys::HEAP_INSERT_SKIP_FSM);
        pg_sys::heap_insert(relation, tuple, command, options as _, std::ptr::null_mut());
        pg_sys::PopActiveSnapshot();
        pg_sys::table_close(relation, pg_sys::NoLock as LOCKMODE);
    });
}

/// Forms a tuple in the current memory context, and returns it with its column values.
///
/// # Safety
/// `relation` is open.
pub(super) unsafe fn form_tuple<A: Arguments>(
    relation: pg_sys::Relation,
    row: A,
) -> (pg_sys::HeapTuple, Vec<pg_sys::Datum>) {
    // SAFETY: the caller's promise.
    let (columns, is_heap) = unsafe {
        (
            PgTupleDesc::from_pg_unchecked((*relation).rd_att),
            (*relation).rd_tableam == pg_sys::GetHeapamTableAmRoutine(),
        )
    };
    assert!(
        is_heap && columns.iter().map(|column| column.atttypid).eq(A::types()),
        "the table was altered"
    );
    let (mut values, mut nulls) = (row.datums(), vec![false; columns.len()]);
    // SAFETY: the assertion above shows that there is a value of the right type for each column.
    let tuple = unsafe {
        pg_sys::heap_form_tuple(columns.as_ptr(), values.as_mut_ptr(), nulls.as_mut_ptr())
    };
    (tuple, values)
}

/// Opens a table and lends it to `work`, whose allocations are freed on return. Returns None if there
/// is no such table.
pub(super) fn with_relation<T>(
    schema: &str,
    name: &str,
    mode: Mode,
    keeps_lock: bool,
    work: impl FnOnce(pg_sys::Relation) -> T,
) -> Option<T> {
    let [schema, name] = [schema, name].map(c_string);
    // SAFETY: the names outlive the look-up, which only reads them. The table is open for as long as
    // it is lent, and an abort closes it.
    in_scratch(|| unsafe {
        let written =
            pg_sys::makeRangeVar(schema.as_ptr().cast_mut(), name.as_ptr().cast_mut(), -1);
        let relation = pg_sys::table_openrv_extended(written, mode as LOCKMODE, true);
        (!relation.is_null()).then(|| {
            let result = work(relation);
            let released = if keeps_lock { pg_sys::NoLock as LOCKMODE } else { mode as LOCKMODE };
            pg_sys::table_close(relation, released);
            result
        })
    })
}

/// Runs `work` under a new snapshot, which fetching TOASTed values needs too, and frees what it
/// allocates.
pub(super) fn as_of_now<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: callers are in a transaction, so a snapshot can be taken. The push and the pop are
    // paired, and if `work` fails, the abort drops the snapshot.
    in_scratch(|| unsafe {
        pg_sys::CommandCounterIncrement();
        pg_sys::PushActiveSnapshot(pg_sys::GetLatestSnapshot());
        let result = work();
        pg_sys::PopActiveSnapshot();
        result
    })
}

/// Whether a B-tree points to no row that the snapshot sees.
///
/// # Safety
/// The table is locked, the index is one of its own, and the snapshot is live.
pub unsafe fn finds_none(table: Oid, index: Oid, snapshot: pg_sys::Snapshot) -> bool {
    // SAFETY: the caller's promise. A scan with no key reads the whole index, and the tuple is not
    // looked into.
    unsafe {
        let relation = pg_sys::relation_open(table, pg_sys::NoLock as LOCKMODE);
        let scan =
            pg_sys::systable_beginscan(relation, index, true, snapshot, 0, std::ptr::null_mut());
        let is_empty = pg_sys::systable_getnext(scan).is_null();
        pg_sys::systable_endscan(scan);
        pg_sys::relation_close(relation, pg_sys::NoLock as LOCKMODE);
        is_empty
    }
}
