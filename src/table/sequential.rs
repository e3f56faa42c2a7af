//! Reads a whole collection for the commands that make no plan: `COPY TO` and `ANALYZE`.

use std::cell::Cell;
use std::ffi::c_int;

use pgrx::pg_sys::{self, Relation, ScanOptions, TableScanDesc, TupleTableSlot};
use pgrx::{IntoDatum, PgMemoryContexts, pg_guard};
use ring_core::coordinator::scan::{Scan, ScanRow};
use ring_core::document::json::Json;
use ring_core::document::key::Span;

use super::{method, row};
use crate::pg::jsonb::Jsonb;
use crate::pg::{self, tuplestore::clear_slot};
use crate::runtime::settings;
use crate::storage::catalog::{self, Found};
use crate::storage::drafts;
use crate::txn::{document, pg_dump};

/// Postgres keeps no value over 1 kB in its statistics, so larger ones need not fill the sample.
const LARGEST_SAMPLED_BYTES: usize = 2048;

#[repr(C)]
struct Sequential {
    description: pg_sys::TableScanDescData,
    /// None if the table is to show no rows.
    reading: Option<(Found, Scan)>,
}

thread_local! {
    /// Whether `ANALYZE` has begun its scan, and has yet to make its slot.
    static IS_SAMPLING: Cell<bool> = const { Cell::new(false) };
}

/// `ANALYZE` sorts its sample by TID, which the copy of a virtual row would lack.
pub extern "C-unwind" fn kind_of_slot(_: Relation) -> *const pg_sys::TupleTableSlotOps {
    if IS_SAMPLING.take() {
        &raw const pg_sys::TTSOpsHeapTuple
    } else {
        &raw const pg_sys::TTSOpsVirtual
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin(
    table: Relation,
    snapshot: pg_sys::Snapshot,
    keys: c_int,
    _key: *mut pg_sys::ScanKeyData,
    parallel: pg_sys::ParallelTableScanDesc,
    flags: u32,
) -> TableScanDesc {
    let is_sampling = flags & ScanOptions::SO_TYPE_ANALYZE != 0;
    if !(is_sampling || flags & ScanOptions::SO_TYPE_SEQSCAN != 0)
        || keys > 0
        || !parallel.is_null()
    {
        method::refuse("this kind of scan");
    }
    // SAFETY: Postgres passes the open table, and null or a live snapshot.
    let reading = unsafe {
        // `ANALYZE` may be on its way through a whole database, and so passes a leftover table.
        let is_leftover = || {
            let id = (*table).rd_id;
            drafts::behind(id).is_none() && catalog::current().collection_of(id).is_none()
        };
        let is_skipped = if is_sampling { is_leftover() } else { pg_dump::skips_rows() };
        (!is_skipped).then(|| {
            if !is_sampling {
                document::refuse_isolated_scan();
                document::refuse_if_wanted_whole();
            }
            let collection = row::collection_of(table);
            let scan = whole(&collection, snapshot);
            (collection, scan)
        })
    };
    IS_SAMPLING.set(is_sampling);
    let description = pg_sys::TableScanDescData {
        rs_rd: table,
        rs_snapshot: snapshot,
        rs_flags: flags,
        ..Default::default()
    };
    let scan = Sequential { description, reading };
    PgMemoryContexts::CurrentMemoryContext.leak_and_drop_on_delete(scan).cast()
}

unsafe fn whole(collection: &Found, snapshot: pg_sys::Snapshot) -> Scan {
    // SAFETY: callers pass null or a live snapshot.
    let began = unsafe { row::writes_seen_by(snapshot) };
    Scan::new(collection.id, settings::read_level(), vec![Span::ALL], began)
}

#[pg_guard]
pub unsafe extern "C-unwind" fn restart(
    scan: TableScanDesc,
    _key: *mut pg_sys::ScanKeyData,
    _sets_options: bool,
    _uses_strategy: bool,
    _synchronizes: bool,
    _by_page: bool,
) {
    // SAFETY: Postgres passes what `begin` returned.
    unsafe {
        if let Some((collection, rows)) = &mut (*scan.cast::<Sequential>()).reading {
            *rows = whole(collection, (*scan).rs_snapshot);
        }
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn end(scan: TableScanDesc) {
    // SAFETY: Postgres passes what `begin` returned. The flag says that the scan owns its snapshot.
    unsafe {
        (*scan.cast::<Sequential>()).reading = None;
        if (*scan).rs_flags & ScanOptions::SO_TEMP_SNAPSHOT != 0 {
            pg_sys::UnregisterSnapshot((*scan).rs_snapshot);
        }
    }
}

/// With the expiry that the table shows.
unsafe fn next(scan: TableScanDesc) -> Option<ScanRow> {
    // SAFETY: callers pass what `begin` returned.
    let (collection, rows) = unsafe { (*scan.cast::<Sequential>()).reading.as_mut() }?;
    let found = document::next_row(rows)?;
    Some(ScanRow { expires_at: collection.definition.shown_expiry(found.expires_at), ..found })
}

#[pg_guard]
pub unsafe extern "C-unwind" fn next_row(
    scan: TableScanDesc,
    direction: pg_sys::ScanDirection::Type,
    slot: *mut TupleTableSlot,
) -> bool {
    if direction != pg_sys::ScanDirection::ForwardScanDirection {
        method::refuse("a backward scan");
    }
    // SAFETY: Postgres passes what `begin` returned, and a slot of that table.
    unsafe {
        clear_slot(slot);
        let Some(found) = next(scan) else { return false };
        row::store_document(slot, found.key.id, found.content, found.expires_at);
    }
    true
}

/// Gives every row, so the count is exact, and Postgres samples them evenly.
#[pg_guard]
pub unsafe extern "C-unwind" fn next_sample(
    scan: TableScanDesc,
    _oldest: pg_sys::TransactionId,
    live: *mut f64,
    _dead: *mut f64,
    slot: *mut TupleTableSlot,
) -> bool {
    // SAFETY: Postgres passes what `begin` returned, its count, and the slot for heap tuples that it
    // made next. That slot frees the tuple, which is in its own context.
    unsafe {
        let Some(ScanRow { key, content, expires_at, .. }) = next(scan) else { return false };
        let content =
            if content.bytes() > LARGEST_SAMPLED_BYTES { Json::default() } else { content };
        let tuple = pg::in_scratch(|| {
            let (mut values, mut nulls) =
                row::values(key.id, Jsonb(content).into_datum(), expires_at);
            pg::in_context((*slot).tts_mcxt, || {
                pg_sys::heap_form_tuple(
                    (*slot).tts_tupleDescriptor,
                    values.as_mut_ptr(),
                    nulls.as_mut_ptr(),
                )
            })
        });
        (*tuple).t_self = row::tid(*live as u32, 1);
        pg_sys::ExecStoreHeapTuple(tuple, slot, true);
        *live += 1.0;
    }
    true
}
