//! The index of a collection's primary key. It exists so that `ON CONFLICT (id)` is inferred and
//! clients can reflect the key, and it must stay empty.
//!
//! The executor would add to it after each insert, and searches it for a conflict. Both go through
//! the callbacks in this process's description of the index, so those are replaced here. Any search
//! that does not come through them is refused, since it would find nothing.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use pgrx::pg_guard;
use pgrx::pg_sys::{
    self, BlockNumber, Datum, IndexFetchTableData, IndexInfo, IndexScanDesc, ItemPointer, Relation,
    ScanKey, TupleTableSlot,
};

use super::{guard, images, method, row, running};
use crate::pg::nodes::new_node;

thread_local! {
    /// Whether [`begin_search`] has just run.
    static IS_EXPECTED: Cell<bool> = const { Cell::new(false) };
}

/// Call it while the executor has the table's indexes open, which keeps the change in place.
///
/// # Safety
/// The table is open, and locked for writing.
pub unsafe fn divert(table: Relation) {
    // SAFETY: the caller's promise. The list holds ids, and an index has its own copy of the callbacks.
    unsafe {
        let ids = pg_sys::RelationGetIndexList(table);
        for at in 0..ids.as_ref().map_or(0, |list| list.length as usize) {
            let index = pg_sys::RelationIdGetRelation((*(*ids).elements.add(at)).oid_value);
            let Some(callbacks) = index.as_ref().map(|index| &mut *index.rd_indam) else {
                continue;
            };
            callbacks.aminsert = Some(add_nothing);
            callbacks.ambeginscan = Some(begin_search);
            callbacks.amrescan = Some(restart_search);
            callbacks.amgettuple = Some(search);
            callbacks.amendscan = Some(end_search);
            pg_sys::RelationClose(index);
        }
        pg_sys::list_free(ids);
    }
}

/// True means that the entry is unique, which the insert has seen to.
#[allow(clippy::too_many_arguments, reason = "they are the callback's")]
extern "C-unwind" fn add_nothing(
    _index: Relation,
    _values: *mut Datum,
    _nulls: *mut bool,
    _tid: ItemPointer,
    _table: Relation,
    _check: pg_sys::IndexUniqueCheck::Type,
    _is_unchanged: bool,
    _info: *mut IndexInfo,
) -> bool {
    true
}

#[pg_guard]
unsafe extern "C-unwind" fn begin_search(
    index: Relation,
    keys: c_int,
    orders: c_int,
) -> IndexScanDesc {
    // SAFETY: Postgres passes the open index, and a listed statement is live.
    unsafe {
        let modify =
            running::innermost().and_then(|it| (*it).modify.as_ref().map(|its| ((*it).table, its)));
        if !modify.is_some_and(|(table, its)| {
            (*table).rd_id == (*(*index).rd_index).indrelid && its.has_proposal()
        }) {
            refuse_search();
        }
        let scan = pg_sys::RelationGetIndexScan(index, keys, orders);
        IS_EXPECTED.set(true);
        scan
    }
}

/// The search's own state is only whether it has been asked.
unsafe extern "C-unwind" fn restart_search(
    scan: IndexScanDesc,
    _: ScanKey,
    _: c_int,
    _: ScanKey,
    _: c_int,
) {
    // SAFETY: Postgres passes what `begin_search` returned.
    unsafe { (*scan).opaque = std::ptr::null_mut() };
}

#[pg_guard]
unsafe extern "C-unwind" fn search(
    scan: IndexScanDesc,
    _direction: pg_sys::ScanDirection::Type,
) -> bool {
    // SAFETY: Postgres passes what `begin_search` returned, with the open table in it.
    unsafe {
        let is_first = std::mem::replace(&mut (*scan).opaque, scan.cast()).is_null();
        let conflict = is_first.then(|| running::modify((*scan).heapRelation).conflict()).flatten();
        (*scan).xs_recheck = false;
        conflict.map(|tid| (*scan).xs_heaptid = tid).is_some()
    }
}

extern "C-unwind" fn end_search(_: IndexScanDesc) {}

fn refuse_search() -> ! {
    method::refuse("a search of its primary key's index")
}

#[pg_guard]
pub extern "C-unwind" fn begin_fetch(table: Relation) -> *mut IndexFetchTableData {
    if !IS_EXPECTED.take() {
        refuse_search();
    }
    new_node(IndexFetchTableData { rel: table })
}

#[pg_guard]
pub unsafe extern "C-unwind" fn finish_fetch(fetch: *mut IndexFetchTableData) {
    // SAFETY: Postgres passes what `begin_fetch` returned, for the last time.
    unsafe { pg_sys::pfree(fetch.cast()) }
}

pub extern "C-unwind" fn reset_fetch(_: *mut IndexFetchTableData) {}

/// The executor looks only at the conflicting row's id.
#[pg_guard]
pub unsafe extern "C-unwind" fn fetch(
    _fetch: *mut IndexFetchTableData,
    tid: ItemPointer,
    snapshot: pg_sys::Snapshot,
    slot: *mut TupleTableSlot,
    has_more: *mut bool,
    _is_dead: *mut bool,
) -> bool {
    // SAFETY: Postgres passes the TID that `search` gave, a slot of the table, and its own dirty
    // snapshot, in which a table says which transaction to wait for.
    unsafe {
        ((*snapshot).xmin, (*snapshot).xmax) =
            (pg_sys::TransactionId::INVALID, pg_sys::TransactionId::INVALID);
        (*snapshot).speculativeToken = 0;
        row::store_copy(slot, images::at(*tid).1.key.id, || None, None);
        (*slot).tts_tid = *tid;
        has_more.write(false);
    }
    true
}

/// Gives the index no rows. Returns the table's number of rows, which Postgres stores again.
#[pg_guard]
#[allow(clippy::too_many_arguments, reason = "they are the callback's")]
pub unsafe extern "C-unwind" fn build(
    table: Relation,
    index: Relation,
    info: *mut IndexInfo,
    _synchronizes: bool,
    _takes_any_version: bool,
    _reports_progress: bool,
    _first_block: BlockNumber,
    _blocks: BlockNumber,
    _add: pg_sys::IndexBuildCallback,
    _its_state: *mut c_void,
    _scan: pg_sys::TableScanDesc,
) -> f64 {
    // SAFETY: Postgres passes the open table, and the new index with its description.
    unsafe {
        let info = &*info;
        let is_on_id = info.ii_NumIndexAttrs == 1 && info.ii_IndexAttrNumbers[0] == row::ID;
        if !(is_on_id && (*(*index).rd_index).indisunique && info.ii_Predicate.is_null()) {
            guard::refuse_index();
        }
        f64::from((*(*table).rd_rel).reltuples).max(0.0)
    }
}

pub extern "C-unwind" fn validate(
    _table: Relation,
    _index: Relation,
    _info: *mut IndexInfo,
    _snapshot: pg_sys::Snapshot,
    _state: *mut pg_sys::ValidateIndexState,
) {
}
