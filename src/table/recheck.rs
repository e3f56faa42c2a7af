//! Locks a row that a scan has given, and tells whether it is still as the scan read it. If it is not,
//! the executor checks its new version against the statement's conditions, as it does on a heap.

use pgrx::pg_sys::{LockClauseStrength, LockTupleMode};
use ring_core::cluster::lock::LockMode;
use ring_core::coordinator::scan::ScanRow;
use ring_core::coordinator::write_set::Seen;

use super::images::{Image, Images};
use crate::txn::document;
use crate::txn::locked_rows::Reading;
use crate::txn::locks::Waiting;

pub enum Outcome {
    /// Also at a weak level, where nothing is locked or read.
    Unchanged,
    Changed(Box<ScanRow>),
    Gone,
    /// Another transaction has it, and `waiting` went without.
    Busy,
}

pub fn lock(images: &Images, image: &Image, mode: LockMode, waiting: Waiting) -> Outcome {
    if images.is_current(image, mode) {
        return Outcome::Unchanged;
    }
    let (collection, key) = (images.collection.id, image.key);
    let Some(Reading { is_locked, committed }) = images.locked.borrow_mut().get(key, mode, waiting)
    else {
        return Outcome::Busy;
    };
    if !is_locked || !document::shows_committed(collection, key) {
        return Outcome::Unchanged;
    }
    let Some(row) = document::row_over(collection, key, committed) else { return Outcome::Gone };
    let is_same = |(one, other): (&Seen, &Seen)| one.document.versions == other.document.versions;
    if row.committed.as_ref().zip(image.committed.as_ref()).is_some_and(is_same) {
        return Outcome::Unchanged;
    }
    Outcome::Changed(Box::new(row))
}

pub fn mode_of(mode: LockTupleMode::Type) -> LockMode {
    match mode {
        LockTupleMode::LockTupleKeyShare => LockMode::KeyShare,
        LockTupleMode::LockTupleShare => LockMode::Share,
        LockTupleMode::LockTupleNoKeyExclusive => LockMode::NoKeyExclusive,
        _ => LockMode::Exclusive,
    }
}

/// The mode of a `FOR UPDATE` or the like.
pub fn mode_of_clause(strength: LockClauseStrength::Type) -> Option<LockMode> {
    match strength {
        LockClauseStrength::LCS_NONE => None,
        LockClauseStrength::LCS_FORKEYSHARE => Some(LockMode::KeyShare),
        LockClauseStrength::LCS_FORSHARE => Some(LockMode::Share),
        LockClauseStrength::LCS_FORNOKEYUPDATE => Some(LockMode::NoKeyExclusive),
        _ => Some(LockMode::Exclusive),
    }
}
