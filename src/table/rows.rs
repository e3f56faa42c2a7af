//! The access method's callbacks for one row. They answer as a heap does, so that the executor skips a
//! row, fails, or checks it again in the same cases.

use std::ffi::c_int;

use pgrx::PgSqlErrorCode::{ERRCODE_CARDINALITY_VIOLATION, ERRCODE_LOCK_NOT_AVAILABLE};
use pgrx::pg_guard;
use pgrx::pg_sys::{
    self, BulkInsertStateData, CommandId, ItemPointer, LockTupleMode, LockWaitPolicy, Relation,
    Snapshot, TM_FailureData, TM_Result, TupleTableSlot,
};

use ring_core::cluster::lock::LockMode;

use super::changed::Author;
use super::images::{self, Image, Images};
use super::modify::Modify;
use super::recheck::{self, Outcome};
use super::{key_index, running};
use crate::pg::compat::tables::IndexesToUpdate;
use crate::runtime::error;
use crate::txn::locks::Waiting;
use crate::txn::transaction;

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
        (*failure).ctid = *tid;
        if let Some(obstacle) = lock_to_change(
            modify,
            &images,
            &image,
            LockMode::NoKeyExclusive,
            command,
            &mut *failure,
        ) {
            return obstacle;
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
        (*failure).ctid = *tid;
        if let Some(obstacle) =
            lock_to_change(modify, &images, &image, LockMode::Exclusive, command, &mut *failure)
        {
            return obstacle;
        }
        modify.delete(&image);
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
    mode: LockTupleMode::Type,
    policy: LockWaitPolicy::Type,
    flags: u8,
    failure: *mut TM_FailureData,
) -> TM_Result::Type {
    // SAFETY: the executor passes the open table, a TID, a slot of that table, and a place to be written.
    unsafe {
        let ((images, mut image), mode) = (images::at(*tid), recheck::mode_of(mode));
        ((*failure).ctid, (*failure).traversed) = (*tid, false);
        // Only `ON CONFLICT` passes no flag. Its search has locked the row already.
        if flags == 0 {
            refuse_second_change(running::modify(table), &images, &image);
        } else if transaction::written_since(images.collection.id, image.key, images.began)
            .is_some()
        {
            return TM_Result::TM_SelfModified;
        } else {
            let waiting =
                if policy == LockWaitPolicy::LockWaitBlock { Waiting::Wait } else { Waiting::Skip };
            match recheck::lock(&images, &image, mode, waiting) {
                Outcome::Unchanged => {}
                Outcome::Gone => return TM_Result::TM_Deleted,
                Outcome::Busy if policy == LockWaitPolicy::LockWaitSkip => {
                    return TM_Result::TM_WouldBlock;
                }
                Outcome::Busy => {
                    let name = &images.collection.name.table;
                    let message = format!("could not obtain lock on row in relation \"{name}\"");
                    error::new(ERRCODE_LOCK_NOT_AVAILABLE, message).raise()
                }
                Outcome::Changed(row) => {
                    *tid = images.offer(*row, Some(mode));
                    images.keep_offered();
                    ((*failure).ctid, (*failure).traversed) = (*tid, true);
                    image = images::at(*tid).1;
                }
            }
        }
        images.show(&image, table, *tid, slot);
    }
    TM_Result::TM_Ok
}

/// The executor would look at the row's xmin before it raised this.
fn refuse_second_change(modify: &Modify, images: &Images, image: &Image) {
    if modify.changed.author(images.collection.id, image.key, images.began).is_some() {
        error::new(ERRCODE_CARDINALITY_VIOLATION, "ON CONFLICT DO UPDATE command cannot affect row a second time")
            .hint("Ensure that no rows proposed for insertion within the same command have duplicate constrained values.")
            .raise();
    }
}

/// Why the row cannot be changed as the statement has found it, if it cannot.
fn lock_to_change(
    modify: &Modify,
    images: &Images,
    image: &Image,
    mode: LockMode,
    command: CommandId,
    failure: &mut TM_FailureData,
) -> Option<TM_Result::Type> {
    // The executor skips a row that its own command has changed, and fails if a later one has.
    if let Some(author) = modify.changed.author(images.collection.id, image.key, images.began) {
        failure.cmax = if author == Author::Statement { command } else { command + 1 };
        // SAFETY: the transaction may write, so it may have an id. `MERGE` fails only if this is its own.
        failure.xmax = unsafe { pg_sys::GetCurrentTransactionId() };
        return Some(TM_Result::TM_SelfModified);
    }
    match recheck::lock(images, image, mode, Waiting::Wait) {
        Outcome::Unchanged => None,
        Outcome::Changed(_) => Some(TM_Result::TM_Updated),
        Outcome::Gone => Some(TM_Result::TM_Deleted),
        Outcome::Busy => unreachable!("a wait ends with the lock"),
    }
}
