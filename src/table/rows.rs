//! The access method's callbacks for one row. They answer as a heap does, so that the executor skips a
//! row, fails, or checks it again in the same cases.

use std::ffi::c_int;

use pgrx::PgSqlErrorCode::ERRCODE_CARDINALITY_VIOLATION;
use pgrx::pg_guard;
use pgrx::pg_sys::{
    self, BulkInsertStateData, CommandId, ItemPointer, LockTupleMode, Relation, Snapshot,
    TM_FailureData, TM_Result, TupleTableSlot,
};

use super::changed::Author;
use super::images::{self, Image, Images};
use super::modify::Modify;
use super::{key_index, running};
use crate::pg::compat::tables::IndexesToUpdate;
use crate::runtime::error;

#[pg_guard]
pub unsafe extern "C-unwind" fn fetch(
    table: Relation,
    tid: ItemPointer,
    _snapshot: Snapshot,
    slot: *mut TupleTableSlot,
) -> bool {
    // SAFETY: the executor passes the open table, a TID, and a slot of that table.
    unsafe {
        let (images, image) = images::at(*tid);
        images.show(&image, table, *tid, slot);
    }
    true
}

#[pg_guard]
pub unsafe extern "C-unwind" fn insert(
    table: Relation,
    slot: *mut TupleTableSlot,
    _command: CommandId,
    _options: c_int,
    _bulk: *mut BulkInsertStateData,
) {
    // SAFETY: the executor passes the open table, whose indexes it has opened, and a row of it.
    unsafe { insert_all(table, &[slot]) }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn insert_many(
    table: Relation,
    slots: *mut *mut TupleTableSlot,
    count: c_int,
    _command: CommandId,
    _options: c_int,
    _bulk: *mut BulkInsertStateData,
) {
    // SAFETY: as in `insert`, with `count` rows.
    unsafe { insert_all(table, std::slice::from_raw_parts(slots, count as usize)) }
}

unsafe fn insert_all(table: Relation, slots: &[*mut TupleTableSlot]) {
    // SAFETY: callers pass the open table, whose indexes are open, and rows of it.
    unsafe {
        let modify = running::modify(table);
        if !std::mem::replace(&mut modify.is_index_diverted, true) {
            key_index::divert(table);
        }
        slots.iter().for_each(|&slot| modify.insert(slot));
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn insert_unless_conflicting(
    table: Relation,
    slot: *mut TupleTableSlot,
    _command: CommandId,
    _options: c_int,
    _bulk: *mut BulkInsertStateData,
    _token: u32,
) {
    // SAFETY: the executor passes the open table, and the row for which it has found no conflict.
    unsafe { running::modify(table).insert_proposal(slot) }
}

/// The index reports no conflict, so the insert always stands.
pub extern "C-unwind" fn complete_insert(_: Relation, _: *mut TupleTableSlot, _: u32, _: bool) {}

#[pg_guard]
#[allow(clippy::too_many_arguments, reason = "they are the callback's")]
pub unsafe extern "C-unwind" fn update(
    table: Relation,
    tid: ItemPointer,
    slot: *mut TupleTableSlot,
    command: CommandId,
    _snapshot: Snapshot,
    _crosscheck: Snapshot,
    _waits: bool,
    failure: *mut TM_FailureData,
    mode: *mut LockTupleMode::Type,
    indexes: *mut IndexesToUpdate,
) -> TM_Result::Type {
    // SAFETY: the executor passes the open table, a TID, the new row, and places to be written.
    unsafe {
        mode.write(LockTupleMode::LockTupleNoKeyExclusive);
        indexes.write(IndexesToUpdate::default());
        let (modify, (images, image)) = (running::modify(table), images::at(*tid));
        if is_changed_already(modify, &images, &image, command, &mut *failure) {
            return TM_Result::TM_SelfModified;
        }
        if modify.update(&image, slot) { TM_Result::TM_Ok } else { TM_Result::TM_Deleted }
    }
}

#[pg_guard]
#[allow(clippy::too_many_arguments, reason = "they are the callback's")]
pub unsafe extern "C-unwind" fn delete(
    table: Relation,
    tid: ItemPointer,
    command: CommandId,
    _snapshot: Snapshot,
    _crosscheck: Snapshot,
    _waits: bool,
    failure: *mut TM_FailureData,
    _changes_partition: bool,
) -> TM_Result::Type {
    // SAFETY: the executor passes the open table, a TID, and a place to be written.
    unsafe {
        let (modify, (images, image)) = (running::modify(table), images::at(*tid));
        if is_changed_already(modify, &images, &image, command, &mut *failure) {
            return TM_Result::TM_SelfModified;
        }
        modify.delete(image.key);
    }
    TM_Result::TM_Ok
}

#[pg_guard]
#[allow(clippy::too_many_arguments, reason = "they are the callback's")]
pub unsafe extern "C-unwind" fn lock(
    table: Relation,
    tid: ItemPointer,
    _snapshot: Snapshot,
    slot: *mut TupleTableSlot,
    _command: CommandId,
    _mode: LockTupleMode::Type,
    _waiting: pg_sys::LockWaitPolicy::Type,
    _flags: u8,
    failure: *mut TM_FailureData,
) -> TM_Result::Type {
    // SAFETY: the executor passes the open table, a TID, a slot of that table, and a place to be written.
    unsafe {
        (*failure).traversed = false;
        let (images, image) = images::at(*tid);
        // The executor would look at the row's xmin before it raised this.
        if running::modify(table)
            .changed
            .author(images.collection.id, image.key, images.began)
            .is_some()
        {
            error::new(ERRCODE_CARDINALITY_VIOLATION, "ON CONFLICT DO UPDATE command cannot affect row a second time")
                .hint("Ensure that no rows proposed for insertion within the same command have duplicate constrained values.")
                .raise();
        }
        images.show(&image, table, *tid, slot);
    }
    TM_Result::TM_Ok
}

/// The executor skips a row that its own command has changed, and fails if a later one has.
fn is_changed_already(
    modify: &Modify,
    images: &Images,
    image: &Image,
    command: CommandId,
    failure: &mut TM_FailureData,
) -> bool {
    let Some(author) = modify.changed.author(images.collection.id, image.key, images.began) else {
        return false;
    };
    failure.cmax = if author == Author::Statement { command } else { command + 1 };
    // SAFETY: the transaction may write, so it may have an id. `MERGE` fails only if this is its own.
    failure.xmax = unsafe { pg_sys::GetCurrentTransactionId() };
    true
}
