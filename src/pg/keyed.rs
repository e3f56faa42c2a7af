//! Reads, locks and writes single rows by primary key without the executor, whose start-up costs
//! more than the work. `storage::copies` uses it for point reads and writes.
//!
//! Writes maintain only the primary key and the index on ids. The caller must use SQL for a row that
//! belongs in any other index, or that index would miss the row.

use std::cell::OnceCell;
use std::ops::ControlFlow;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, HeapTuple, IndexUniqueCheck, LOCKMODE, Oid, TM_Result};

use super::heap::{as_of_now, finds_none, form_tuple, with_relation};
use super::lock::Mode;
use super::spi::{Arguments, Row};
use super::{catalog, compat, ddl, lock};

pub type RowKey = (i64, pgrx::Uuid);

/// Follows a table's name in that of its B-tree on the second column, which includes the third.
pub const ID_INDEX_SUFFIX: &str = "_id";

/// An open heap table whose primary key is its first two columns. It stays locked until the
/// transaction ends, and an abort closes it.
///
/// Each call sees the latest committed state, and this transaction's earlier calls.
pub struct KeyedTable<'n> {
    relation: pg_sys::Relation,
    name: [&'n str; 2],
    primary_key: Oid,
    id_index: OnceCell<Option<Oid>>,
    /// How many indexes the table has, including those being built or dropped.
    pub index_count: usize,
}

impl KeyedTable<'_> {
    /// Opens the table and lends it to `work`. Returns None if there is no such table.
    pub fn with<T>(
        schema: &str,
        name: &str,
        mode: Mode,
        work: impl FnOnce(&KeyedTable) -> T,
    ) -> Option<T> {
        with_relation(schema, name, mode, true, |relation| {
            // SAFETY: the table is open, and the list is our own copy.
            let (index_count, primary_key) = unsafe {
                let indexes = pg_sys::RelationGetIndexList(relation);
                (indexes.as_ref().map_or(0, |list| list.length as usize), (*relation).rd_pkindex)
            };
            let (name, id_index) = ([schema, name], OnceCell::new());
            work(&KeyedTable { relation, name, primary_key, id_index, index_count })
        })
    }

    /// None while the index on ids is missing, or is being built.
    pub fn id_index(&self) -> Option<Oid> {
        let [schema, name] = self.name;
        let find = || catalog::relation(schema, &format!("{name}{ID_INDEX_SUFFIX}"));
        *self.id_index.get_or_init(|| find().filter(|&index| ddl::is_valid_index(index)))
    }

    /// Whether a B-tree of the table points to no visible row. Returns false if the table or the
    /// index is missing, or the table cannot be locked at once. No lock is kept.
    pub fn is_index_empty(schema: &str, table: &str, index: &str) -> bool {
        let locked = |&table: &Oid| lock::try_table(table, Mode::AccessShare);
        let find = || catalog::relation(schema, table);
        let Some(table) = find().filter(locked) else { return false };
        // SAFETY: the table is locked, the index is one of its own, and a snapshot is active.
        let scan = |index| unsafe { finds_none(table, index, pg_sys::GetActiveSnapshot()) };
        // The table may have been dropped or renamed before it was locked.
        let index = catalog::relation(schema, index).filter(|_| find() == Some(table));
        let is_empty = index.is_some_and(|index| as_of_now(|| scan(index)));
        lock::release_table(table, Mode::AccessShare);
        is_empty
    }

    /// Lends the row of each key that exists. TOASTed values are fetched only if they are read.
    pub fn read(
        &self,
        keys: impl IntoIterator<Item = RowKey>,
        mut read: impl FnMut(&Row) -> ControlFlow<()>,
    ) {
        // SAFETY: the tuple is from this table, so it has this descriptor. `find` keeps it pinned,
        // under an active snapshot, for as long as the `Row` exists.
        let mut lend = |tuple| read(&unsafe { Row::new(tuple, (*self.relation).rd_att) });
        let mut visit = |key| self.find(key, &mut lend).unwrap_or(ControlFlow::Continue(()));
        let _ = as_of_now(|| keys.into_iter().try_for_each(&mut visit));
    }

    /// Locks the row as an `UPDATE` that keeps its key would. Returns false if there is no such
    /// row.
    pub fn lock(&self, key: RowKey) -> bool {
        // SAFETY: the tuple is from this table, and the snapshot that found it keeps it from being
        // pruned. `heap_lock_tuple` leaves the buffer pinned whatever its result, so it is
        // released.
        let try_lock = |found: HeapTuple| unsafe {
            let (mut tuple, mut buffer) = (*found, 0);
            let result = pg_sys::heap_lock_tuple(
                self.relation,
                &raw mut tuple,
                pg_sys::GetCurrentCommandId(true),
                pg_sys::LockTupleMode::LockTupleNoKeyExclusive,
                pg_sys::LockWaitPolicy::LockWaitBlock,
                false,
                &raw mut buffer,
                &mut pg_sys::TM_FailureData::default(),
            );
            pg_sys::ReleaseBuffer(buffer);
            result
        };
        loop {
            match as_of_now(|| self.find(key, try_lock)) {
                None => return false,
                Some(TM_Result::TM_Ok) => return true,
                Some(TM_Result::TM_Updated | TM_Result::TM_Deleted) => {
                    pgrx::check_for_interrupts!();
                }
                Some(result) => panic!("could not lock a row, with result {result}"),
            }
        }
    }

    /// Replaces a locked row. The new row must have the same key, and belong in no other index.
    pub fn update<A: Arguments>(&self, key: RowKey, row: A) {
        // SAFETY: the table is open, the old tuple was just found in it, and the new one is formed
        // for it. Callers hold the row's lock, so nobody else can change it.
        let replace = |old: HeapTuple| unsafe {
            let (tuple, mut values) = form_tuple(self.relation, row);
            let mut place = (*old).t_self;
            compat::update_tuple(self.relation, &raw mut place, tuple);
            if u32::from((*(*tuple).t_data).t_infomask2) & pg_sys::HEAP_ONLY_TUPLE == 0 {
                self.index(tuple, &mut values, IndexUniqueCheck::UNIQUE_CHECK_YES);
            }
        };
        as_of_now(|| self.find(key, replace)).expect("a locked row exists");
    }

    /// Inserts a row that belongs in no other index. Returns false, with nothing
    /// inserted, if the key is or may be in use. These are the steps of `ON CONFLICT DO NOTHING`,
    /// without its wait.
    pub fn insert_if_new<A: Arguments>(&self, row: A) -> bool {
        let relation = self.relation;
        // SAFETY: the table is open, and the tuple is made for it.
        as_of_now(|| unsafe {
            let (tuple, mut values) = form_tuple(relation, row);
            let transaction = pg_sys::GetCurrentTransactionId();
            let claim = pg_sys::SpeculativeInsertionLockAcquire(transaction);
            pgrx::itemptr::item_pointer_set_all(
                &mut (*(*tuple).t_data).t_ctid,
                claim,
                pg_sys::SpecTokenOffsetNumber as u16,
            );
            let (command, options) =
                (pg_sys::GetCurrentCommandId(true), pg_sys::HEAP_INSERT_SPECULATIVE as i32);
            pg_sys::heap_insert(relation, tuple, command, options, null_mut());
            let is_new = self.index(tuple, &mut values, IndexUniqueCheck::UNIQUE_CHECK_PARTIAL);
            if is_new {
                pg_sys::heap_finish_speculative(relation, &raw mut (*tuple).t_self);
            } else {
                pg_sys::heap_abort_speculative(relation, &raw mut (*tuple).t_self);
            }
            pg_sys::SpeculativeInsertionLockRelease(transaction);
            is_new
        })
    }

    /// Enters a stored tuple in the primary key, and returns whether its key is known to be unique. If
    /// so, it is entered in the index on ids too.
    ///
    /// # Safety
    /// The tuple is of this table, and has these values.
    unsafe fn index(
        &self,
        tuple: HeapTuple,
        values: &mut [Datum],
        check: IndexUniqueCheck::Type,
    ) -> bool {
        // SAFETY: the caller guarantees the tuple and its values, of which an index takes two. A
        // B-tree does not use the `IndexInfo` argument, so that may be null.
        let enter = |index: Oid, values: &mut [Datum], check| unsafe {
            // Given this hint, the B-tree deletes old row versions from a full page rather than
            // split it.
            let is_update = u32::from((*(*tuple).t_data).t_infomask) & pg_sys::HEAP_UPDATED != 0;
            let index = pg_sys::index_open(index, Mode::RowExclusive as LOCKMODE);
            let is_unique = pg_sys::index_insert(
                index,
                values.as_mut_ptr(),
                [false; 2].as_mut_ptr(),
                &raw mut (*tuple).t_self,
                self.relation,
                check,
                is_update,
                null_mut(),
            );
            pg_sys::index_close(index, pg_sys::NoLock as LOCKMODE);
            is_unique
        };
        // An update that gets here has locked its row, and the result means nothing for it.
        let is_new =
            enter(self.primary_key, values, check) || check == IndexUniqueCheck::UNIQUE_CHECK_YES;
        if let Some(index) = self.id_index().filter(|_| is_new) {
            enter(index, &mut values[1..], IndexUniqueCheck::UNIQUE_CHECK_NO);
        }
        is_new
    }

    /// Lends the tuple with this key, if there is one. Call this within [`as_of_now`].
    fn find<T>(&self, (token, id): RowKey, lend: impl FnOnce(HeapTuple) -> T) -> Option<T> {
        let mut keys = [pg_sys::ScanKeyData::default(); 2];
        let (equal, id) = (pg_sys::BTEqualStrategyNumber as u16, id.as_bytes().as_ptr().into());
        // SAFETY: the table is open, a snapshot is active, and the keys are of the types of the
        // primary key's columns. The tuple stays pinned until the scan ends.
        unsafe {
            pg_sys::ScanKeyInit(&raw mut keys[0], 1, equal, pg_sys::F_INT8EQ.into(), token.into());
            pg_sys::ScanKeyInit(&raw mut keys[1], 2, equal, pg_sys::F_UUID_EQ.into(), id);
            let (index, snapshot) = (self.primary_key, pg_sys::GetActiveSnapshot());
            let scan = pg_sys::systable_beginscan(
                self.relation,
                index,
                true,
                snapshot,
                2,
                keys.as_mut_ptr(),
            );
            let tuple = pg_sys::systable_getnext(scan);
            let result = (!tuple.is_null()).then(|| lend(tuple));
            pg_sys::systable_endscan(scan);
            result
        }
    }
}
