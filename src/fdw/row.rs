//! A collection's row, `(id, doc, expires_at)`, in the executor's slots.

use pgrx::pg_sys::{self, Datum, Relation, TupleTableSlot};
use pgrx::{FromDatum, IntoDatum, PgTupleDesc};
use ring_core::document::version::Micros;

use crate::pg::tuplestore::clear_slot;
use crate::pg::{sql_id, time};
use crate::runtime::error::bad_argument;
use crate::storage::catalog::{self, Found};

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
