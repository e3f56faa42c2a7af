//! What is done to a table on every commit, without the executor, whose start-up costs more.

use std::ptr::null_mut;

use pgrx::PgTupleDesc;
use pgrx::pg_sys::{self, LOCKMODE, Oid};

use super::in_scratch;
use super::spi::Arguments;

/// For a heap table with no index, constraint or trigger that needs to see the row.
pub fn append<A: Arguments>(table: Oid, row: A) {
    // SAFETY: the table is locked and open, and the values are checked to be of its columns' types.
    // Storing a large value out of line wants a snapshot.
    in_scratch(|| unsafe {
        let relation = pg_sys::table_open(table, pg_sys::RowExclusiveLock as LOCKMODE);
        let mut values = checked(relation, row);
        let mut nulls = vec![false; values.len()];
        let tuple =
            pg_sys::heap_form_tuple((*relation).rd_att, values.as_mut_ptr(), nulls.as_mut_ptr());
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        pg_sys::simple_heap_insert(relation, tuple);
        pg_sys::PopActiveSnapshot();
        pg_sys::table_close(relation, pg_sys::NoLock as LOCKMODE);
    });
}

/// A table whose primary key is its first two columns, a `bigint` and a `uuid`. It is locked for
/// writing until the transaction ends, and an abort closes it.
pub struct KeyedTable {
    relation: pg_sys::Relation,
    primary_key: Oid,
    /// Those that are being built or dropped included.
    pub index_count: usize,
}

impl KeyedTable {
    pub fn with<T>(table: Oid, work: impl FnOnce(&KeyedTable) -> T) -> T {
        // SAFETY: the table is open for as long as it is lent, and the list is our own copy.
        unsafe {
            let relation = pg_sys::table_open(table, pg_sys::RowExclusiveLock as LOCKMODE);
            let list = pg_sys::RelationGetIndexList(relation);
            let index_count = list.as_ref().map_or(0, |list| list.length as usize);
            pg_sys::list_free(list);
            let result =
                work(&KeyedTable { relation, primary_key: (*relation).rd_pkindex, index_count });
            pg_sys::table_close(relation, pg_sys::NoLock as LOCKMODE);
            result
        }
    }

    /// Inserts a row that belongs in no index but the primary key. False, with nothing done, if its
    /// key is in use or may be. These are the steps of `ON CONFLICT DO NOTHING`, without its wait.
    pub fn insert_if_new<A: Arguments>(&self, (token, id): (i64, pgrx::Uuid), row: A) -> bool {
        let relation = self.relation;
        // SAFETY: the table is open, and the values are checked to be of its columns' types, of which
        // the first two are the index's. Storing a large value out of line wants a snapshot.
        in_scratch(|| unsafe {
            if self.has_had(token, id) {
                return false;
            }
            let mut values = checked(relation, row);
            let mut nulls = vec![false; values.len()];
            let tuple = pg_sys::heap_form_tuple(
                (*relation).rd_att,
                values.as_mut_ptr(),
                nulls.as_mut_ptr(),
            );
            let index = pg_sys::index_open(self.primary_key, pg_sys::RowExclusiveLock as LOCKMODE);
            let transaction = pg_sys::GetCurrentTransactionId();
            let claim = pg_sys::SpeculativeInsertionLockAcquire(transaction);
            pgrx::itemptr::item_pointer_set_all(
                &mut (*(*tuple).t_data).t_ctid,
                claim,
                pg_sys::SpecTokenOffsetNumber as u16,
            );
            pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
            let speculative = pg_sys::HEAP_INSERT_SPECULATIVE as i32;
            pg_sys::heap_insert(
                relation,
                tuple,
                pg_sys::GetCurrentCommandId(true),
                speculative,
                null_mut(),
            );
            let (place, check) =
                (&raw mut (*tuple).t_self, pg_sys::IndexUniqueCheck::UNIQUE_CHECK_PARTIAL);
            let is_new = pg_sys::index_insert(
                index,
                values.as_mut_ptr(),
                nulls.as_mut_ptr(),
                place,
                relation,
                check,
                false,
                null_mut(),
            );
            if is_new {
                pg_sys::heap_finish_speculative(relation, place);
            } else {
                pg_sys::heap_abort_speculative(relation, place);
            }
            pg_sys::SpeculativeInsertionLockRelease(transaction);
            pg_sys::PopActiveSnapshot();
            pg_sys::index_close(index, pg_sys::NoLock as LOCKMODE);
            is_new
        })
    }

    /// Whether any row, live or not, has this key. Asking first spares an overwrite a dead row.
    fn has_had(&self, token: i64, id: pgrx::Uuid) -> bool {
        let mut keys = [pg_sys::ScanKeyData::default(); 2];
        let equal = pg_sys::BTEqualStrategyNumber as u16;
        // SAFETY: the table is open, and the keys are of the types of its primary key's columns.
        unsafe {
            pg_sys::ScanKeyInit(&raw mut keys[0], 1, equal, pg_sys::F_INT8EQ.into(), token.into());
            pg_sys::ScanKeyInit(
                &raw mut keys[1],
                2,
                equal,
                pg_sys::F_UUID_EQ.into(),
                id.as_bytes().as_ptr().into(),
            );
            let (index, any) = (self.primary_key, &raw mut pg_sys::SnapshotAnyData);
            let scan =
                pg_sys::systable_beginscan(self.relation, index, true, any, 2, keys.as_mut_ptr());
            let found = !pg_sys::systable_getnext(scan).is_null();
            pg_sys::systable_endscan(scan);
            found
        }
    }
}

/// # Safety
/// `relation` is open.
unsafe fn checked<A: Arguments>(relation: pg_sys::Relation, row: A) -> Vec<pg_sys::Datum> {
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
    row.datums()
}
