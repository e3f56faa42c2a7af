//! The access method's callbacks, and those of them that deal with its file, which stays empty.
//! `pg_upgrade` and `DROP TABLE` expect that a table has one.

use std::ffi::c_char;

use pgrx::PgSqlErrorCode::{ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, ERRCODE_WARNING};
use pgrx::pg_sys::{self, BlockNumber, NodeTag, Relation, TableAmRoutine, TransactionId};
use pgrx::{Internal, name_data_to_str, pg_extern, pg_guard};

use super::{key_index, rows, sequential};
use crate::pg::compat::tables::{self, FileName};
use crate::pg::lock::{self, Mode};
use crate::pg::nodes::Callbacks;
use crate::pg::{self, spi};
use crate::runtime::error::{self, unsupported};
use crate::storage::catalog;

/// Before `ANALYZE`, assume enough rows that the planner avoids scanning them all.
const ASSUMED_ROWS: f64 = 100_000.0;

/// A callback that only a plan or a command which a collection refuses could reach.
macro_rules! refused {
    ($what:literal, ($($argument:ty),*) $(-> $result:ty)?) => {{
        #[pg_guard]
        extern "C-unwind" fn raise() {
            refuse($what)
        }
        extern "C-unwind" fn callback($(_: $argument),*) $(-> $result)? {
            raise();
            std::process::abort()
        }
        Some(callback)
    }};
}

static ROUTINE: Callbacks<TableAmRoutine> = Callbacks(tables::complete(
    TableAmRoutine {
        type_: NodeTag::T_TableAmRoutine,
        slot_callbacks: Some(sequential::kind_of_slot),
        scan_begin: Some(sequential::begin),
        scan_end: Some(sequential::end),
        scan_rescan: Some(sequential::restart),
        scan_getnextslot: Some(sequential::next_row),
        scan_analyze_next_tuple: Some(sequential::next_sample),
        index_fetch_begin: Some(key_index::begin_fetch),
        index_fetch_reset: Some(key_index::reset_fetch),
        index_fetch_end: Some(key_index::finish_fetch),
        index_fetch_tuple: Some(key_index::fetch),
        index_build_range_scan: Some(key_index::build),
        index_validate_scan: Some(key_index::validate),
        tuple_fetch_row_version: Some(rows::fetch),
        tuple_insert: Some(rows::insert),
        tuple_insert_speculative: Some(rows::insert_unless_conflicting),
        tuple_complete_speculative: Some(rows::complete_insert),
        multi_insert: Some(rows::insert_many),
        tuple_delete: Some(rows::delete),
        tuple_update: Some(rows::update),
        tuple_lock: Some(rows::lock),
        relation_copy_data: Some(move_file),
        relation_copy_for_cluster: Some(rewrite),
        relation_vacuum: Some(vacuum),
        relation_size: Some(size),
        relation_needs_toast_table: Some(needs_toast_table),
        relation_estimate_size: Some(estimate_size),
        relation_nontransactional_truncate: refused!("this kind of TRUNCATE", (Relation)),
        parallelscan_estimate: refused!("a parallel scan", (Relation) -> usize),
        parallelscan_initialize: refused!("a parallel scan", (Relation, pg_sys::ParallelTableScanDesc) -> usize),
        parallelscan_reinitialize: refused!(
            "a parallel scan",
            (Relation, pg_sys::ParallelTableScanDesc)
        ),
        tuple_tid_valid: refused!("a look-up by ctid", (pg_sys::TableScanDesc, pg_sys::ItemPointer) -> bool),
        tuple_get_latest_tid: refused!(
            "a look-up by ctid",
            (pg_sys::TableScanDesc, pg_sys::ItemPointer)
        ),
        tuple_satisfies_snapshot: refused!("a snapshot", (Relation, *mut pg_sys::TupleTableSlot, pg_sys::Snapshot) -> bool),
        index_delete_tuples: refused!("an index on one node", (Relation, *mut pg_sys::TM_IndexDeleteOp) -> TransactionId),
        scan_sample_next_block: refused!("TABLESAMPLE", (pg_sys::TableScanDesc, *mut pg_sys::SampleScanState) -> bool),
        scan_sample_next_tuple: refused!("TABLESAMPLE", (pg_sys::TableScanDesc, *mut pg_sys::SampleScanState, *mut pg_sys::TupleTableSlot) -> bool),
        // SAFETY: all zeros means that no callback is set.
        ..unsafe { std::mem::zeroed() }
    },
    new_file,
));

#[pg_extern]
fn table_handler() -> Internal {
    Internal::from(Some(pg_sys::Datum::from(&raw const ROUTINE.0)))
}

/// The scripts of release 0.1.0 name it. Postgres calls it for a table that is yet to be converted.
#[pg_extern]
fn fdw_handler() -> Internal {
    catalog::current();
    error::new(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "a collection is no longer a foreign table",
    )
    .hint("Run ALTER EXTENSION pg_ring UPDATE.")
    .raise()
}

/// Makes a foreign table of release 0.1.0 use `ring`. It keeps only the lock on that table, since one
/// transaction converts them all.
#[pg_extern]
fn convert_table(table: pg_sys::Oid) {
    lock::table(table, Mode::AccessExclusive);
    let convert = || spi::execute("SELECT ring_store.trade_places($1)", (table,));
    lock::released_if_new(|| pg::catalog::primary_key(table), convert);
}

pub fn refuse(what: &str) -> ! {
    unsupported(format!("a collection does not support {what}"))
        .hint("Use SELECT, INSERT, UPDATE, DELETE, MERGE, COPY and TRUNCATE on a table that ring.create_collection has made.")
        .raise()
}

/// A table that has a file gets another only from a `TRUNCATE` that `utility` has not seen, such as
/// a subscription's.
#[pg_guard]
unsafe extern "C-unwind" fn new_file(
    table: Relation,
    file: *const FileName,
    persistence: c_char,
    frozen: *mut TransactionId,
    oldest_multixact: *mut pg_sys::MultiXactId,
) {
    // SAFETY: Postgres passes the open table, a name that is free, and two places to be written.
    unsafe {
        if tables::file_of(table) != tables::number_of(&*file) {
            refuse("this kind of TRUNCATE");
        }
        frozen.write(TransactionId::INVALID);
        oldest_multixact.write(pg_sys::MultiXactId::INVALID);
        pg_sys::smgrclose(pg_sys::RelationCreateStorage(*file, persistence, true));
    }
}

/// For `ALTER TABLE ALL IN TABLESPACE`.
#[pg_guard]
unsafe extern "C-unwind" fn move_file(table: Relation, file: *const FileName) {
    // SAFETY: Postgres passes the open table, and a name that is free.
    unsafe {
        let persistence = (*(*table).rd_rel).relpersistence;
        pg_sys::smgrclose(pg_sys::RelationCreateStorage(*file, persistence, true));
        pg_sys::RelationDropStorage(table);
    }
}

/// `VACUUM FULL` must not fail, since it may be on its way through a whole database.
#[pg_guard]
#[allow(clippy::too_many_arguments, reason = "they are the callback's")]
unsafe extern "C-unwind" fn rewrite(
    table: Relation,
    _new_table: Relation,
    order: Relation,
    _sorts: bool,
    _oldest: TransactionId,
    frozen: *mut TransactionId,
    oldest_multixact: *mut pg_sys::MultiXactId,
    rows: *mut f64,
    _removed: *mut f64,
    _dead: *mut f64,
) {
    let hint = "This node's copies are in the tables of the schema ring_store.";
    if !order.is_null() {
        unsupported("CLUSTER cannot order a collection").hint(hint).raise();
    }
    // SAFETY: Postgres passes the open table, and places to be written.
    unsafe {
        let class = &*(*table).rd_rel;
        let name = name_data_to_str(&class.relname);
        error::new(ERRCODE_WARNING, format!("VACUUM FULL frees no space in collection \"{name}\""))
            .hint(hint)
            .warn();
        frozen.write(TransactionId::INVALID);
        oldest_multixact.write(pg_sys::MultiXactId::INVALID);
        rows.write(class.reltuples.into());
    }
}

extern "C-unwind" fn vacuum(
    _: Relation,
    _: *mut pg_sys::VacuumParams,
    _: pg_sys::BufferAccessStrategy,
) {
}

/// One block, or `ANALYZE` would not ask for rows.
extern "C-unwind" fn size(_: Relation, fork: pg_sys::ForkNumber::Type) -> u64 {
    if fork <= pg_sys::ForkNumber::MAIN_FORKNUM { pg_sys::BLCKSZ.into() } else { 0 }
}

extern "C-unwind" fn needs_toast_table(_: Relation) -> bool {
    false
}

unsafe extern "C-unwind" fn estimate_size(
    table: Relation,
    _widths: *mut i32,
    pages: *mut BlockNumber,
    rows: *mut f64,
    all_visible: *mut f64,
) {
    // SAFETY: the planner passes the open table, and places to be written.
    unsafe {
        let counted = f64::from((*(*table).rd_rel).reltuples);
        rows.write(if counted < 0.0 { ASSUMED_ROWS } else { counted });
        pages.write(1);
        all_visible.write(0.0);
    }
}
