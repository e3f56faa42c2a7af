//! A collection's row, `(id, doc, expires_at)`, in the executor's slots.

use pgrx::pg_sys::{self, Datum, ItemPointerData, Relation, TupleTableSlot};
use pgrx::{FromDatum, IntoDatum, PgTupleDesc};
use ring_core::coordinator::write_set::LogPosition;
use ring_core::document::json::Json;
use ring_core::document::version::Micros;

use crate::pg::jsonb::{Jsonb, JsonbArgument};
use crate::pg::tuplestore::clear_slot;
use crate::pg::{self, sql_id, time};
use crate::runtime::error::bad_argument;
use crate::storage::catalog::{self, Found};
use crate::txn::{document, transaction};

pub const ID: i16 = 1;
pub const DOC: i16 = 2;
pub const EXPIRES_AT: i16 = 3;
const TYPES: [pg_sys::Oid; 3] = [pg_sys::UUIDOID, pg_sys::JSONBOID, pg_sys::TIMESTAMPTZOID];

/// The table's collection. All else here relies on this having checked its columns.
///
/// # Safety
/// `table` is open.
pub unsafe fn collection_of(table: Relation) -> Found {
    // SAFETY: the caller's promise.
    let (id, columns) =
        unsafe { ((*table).rd_id, PgTupleDesc::from_pg_unchecked((*table).rd_att)) };
    let collection = catalog::collection_behind(id);
    if !columns.iter().map(|column| column.atttypid).eq(TYPES) {
        bad_argument("the columns of this collection's table were altered").raise();
    }
    collection
}

/// For a new row. Postgres only asserts that it is valid.
pub const NO_IMAGE: ItemPointerData = tid(0, u16::MAX - 3);

pub const fn tid(block: u32, item: u16) -> ItemPointerData {
    let ip_blkid = pg_sys::BlockIdData { bi_hi: (block >> 16) as u16, bi_lo: block as u16 };
    ItemPointerData { ip_blkid, ip_posid: item }
}

/// The position in the write set up to which a reader with this snapshot sees it.
///
/// # Safety
/// `snapshot` is null or live.
pub unsafe fn writes_seen_by(snapshot: pg_sys::Snapshot) -> LogPosition {
    // SAFETY: the caller's promise. `ANALYZE` and a plain `EXPLAIN` may have none.
    transaction::mark_before(unsafe { snapshot.as_ref() }.map_or(u32::MAX, |it| it.curcid))
}

pub fn values(
    id: uuid::Uuid,
    doc: Option<Datum>,
    expires_at: Option<Micros>,
) -> ([Datum; 3], [bool; 3]) {
    let columns = [sql_id(id).into_datum(), doc, expires_at.map(time::to_sql).into_datum()];
    (columns.map(|value| value.unwrap_or(0.into())), columns.map(|value| value.is_none()))
}

/// # Safety
/// `slot` is live and has a collection's columns. `doc` outlives its use, and is not the slot's own.
pub unsafe fn store(
    slot: *mut TupleTableSlot,
    id: uuid::Uuid,
    doc: Option<Datum>,
    expires_at: Option<Micros>,
) {
    let (values, nulls) = values(id, doc, expires_at);
    // SAFETY: the caller's promise.
    unsafe {
        clear_slot(slot);
        (*slot).tts_values.copy_from(values.as_ptr(), values.len());
        (*slot).tts_isnull.copy_from(nulls.as_ptr(), nulls.len());
        pg_sys::ExecStoreVirtualTuple(slot);
    }
}

/// As [`store`], but the slot gets its own copy, and what `doc` allocates is freed.
///
/// # Safety
/// `slot` is live and has a collection's columns. What `doc` returns is not the slot's own.
pub unsafe fn store_copy(
    slot: *mut TupleTableSlot,
    id: uuid::Uuid,
    doc: impl FnOnce() -> Option<Datum>,
    expires_at: Option<Micros>,
) {
    // SAFETY: the caller's promise. This is what ExecMaterializeSlot does.
    pg::in_scratch(|| unsafe {
        store(slot, id, doc(), expires_at);
        let materialize = (*(*slot).tts_ops).materialize.expect("every slot can be materialized");
        pg_sys::ffi::pg_guard_ffi_boundary(|| materialize(slot));
    });
}

/// # Safety
/// `slot` is live and has a collection's columns.
pub unsafe fn store_document(
    slot: *mut TupleTableSlot,
    id: uuid::Uuid,
    content: Json,
    expires_at: Option<Micros>,
) {
    // SAFETY: the caller's promise.
    unsafe { store_copy(slot, id, || Jsonb(content).into_datum(), expires_at) }
}

/// # Safety
/// `slot` is a virtual one, and holds a row with this column. The value is of its type, and outlives
/// its use.
pub unsafe fn set(slot: *mut TupleTableSlot, number: i16, value: Option<Datum>) {
    let at = number as usize - 1;
    // SAFETY: the caller's promise.
    unsafe {
        (*slot).tts_values.add(at).write(value.unwrap_or(0.into()));
        (*slot).tts_isnull.add(at).write(value.is_none());
    }
}

/// # Safety
/// `slot` is a virtual one, and holds a row with a collection's columns first.
pub unsafe fn set_expiry(slot: *mut TupleTableSlot, at: Option<Micros>) {
    // SAFETY: the caller's promise, and a time is passed by value.
    unsafe { set(slot, EXPIRES_AT, at.map(time::to_sql).into_datum()) }
}

/// # Safety
/// `slot` holds a row with a collection's columns first.
pub unsafe fn document_in(slot: *mut TupleTableSlot) -> Json {
    // SAFETY: the caller's promise.
    unsafe { document::parse(column(slot, DOC).map(|doc| JsonbArgument::from_datum(doc)), "doc") }
}

/// # Safety
/// `slot` holds a row with this column, counted from 1.
pub unsafe fn column(slot: *mut TupleTableSlot, number: i16) -> Option<Datum> {
    // SAFETY: the caller's promise. This is what slot_getattr does.
    unsafe {
        if (*slot).tts_nvalid < number {
            pg_sys::slot_getsomeattrs_int(slot, number.into());
        }
        let at = number as usize - 1;
        (!*(*slot).tts_isnull.add(at)).then(|| *(*slot).tts_values.add(at))
    }
}

/// # Safety
/// As for [`column`], which must be a `uuid`.
pub unsafe fn id_in(slot: *mut TupleTableSlot, number: i16) -> Option<pgrx::Uuid> {
    // SAFETY: the caller's promise.
    unsafe { pgrx::Uuid::from_datum(column(slot, number)?, false) }
}

/// # Safety
/// As for [`column`], which must be a `timestamptz`.
pub unsafe fn time_in(slot: *mut TupleTableSlot, number: i16) -> Option<Micros> {
    // SAFETY: the caller's promise.
    unsafe { FromDatum::from_datum(column(slot, number)?, false) }.map(time::from_sql)
}
