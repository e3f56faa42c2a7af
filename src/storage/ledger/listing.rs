//! Keeps the directory in shared memory in step with this database's unfinished records, so that
//! finding those costs nothing for the dead rows of earlier ones, which an old snapshot may keep.
//!
//! A record is listed before its transaction commits, and is struck out only after the commit that
//! finished it, while it is still locked. After a restart, or once a record has found no room, the
//! listing is incomplete: readers then scan the table, until [`unfinished`] has listed all again.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use ring_core::cluster::state::CollectionId;
use ring_core::cluster::transaction::{Record, TxnId};
use ring_core::document::key::Span;

use super::records::{RecordRow, unfinished_among};
use crate::pg::indexed::with_snapshot;
use crate::pg::lock::{LedgerLock, Mode};
use crate::pg::shmem::directory::Filter;
use crate::pg::shmem::shared;
use crate::pg::xact::{self, TransactionEvent};

/// What becomes of a record's entry once the transaction that saved it has committed.
enum Fate {
    Unmarked,
    Removed,
}

thread_local! {
    static FATES: RefCell<BTreeMap<TxnId, Fate>> = const { RefCell::new(BTreeMap::new()) };
}

fn is_complete() -> &'static AtomicBool {
    &shared().this_database().ledger_is_listed
}

/// `added` stands for the parts that `new` has and `old` lacks.
pub(super) fn before_save(txn: TxnId, old: Option<&Record>, new: &Record, added: Filter) {
    FATES.with_borrow_mut(|fates| match (new.is_finished(), new.marks_keys()) {
        (true, _) => fates.insert(txn, Fate::Removed),
        (false, false) => fates.insert(txn, Fate::Unmarked),
        (false, true) => fates.remove(&txn),
    });
    let earlier =
        if old.is_some_and(|old| old.parts > 0) { Filter::ALL } else { Filter::default() };
    if !new.is_finished() && !shared().directory.enter(txn, earlier, added, new.marks_keys()) {
        // A new listing must wait until it can see this record.
        LedgerLock::Unlisted.hold(Mode::RowShare);
        is_complete().store(false, SeqCst);
    }
}

/// An entry that is left behind after a rollback is struck out by [`unfinished`].
pub fn on_event(event: TransactionEvent) {
    use TransactionEvent::*;
    match event {
        Committed => FATES.take().into_iter().for_each(|(txn, fate)| match fate {
            Fate::Unmarked => shared().directory.unmark(txn),
            Fate::Removed => shared().directory.remove(txn),
        }),
        Aborted | Prepared | SavepointRolledBack(_) => drop(FATES.take()),
        PreCommit | PrePrepare | SavepointMade(_) | SavepointReleased(_) => {}
    }
}

/// The transactions that may mark these spans, or None if any may.
pub(super) fn marking(collection: CollectionId, spans: &[Span]) -> Option<Vec<TxnId>> {
    is_complete().load(SeqCst).then(|| {
        let mut txns = shared().directory.marking(collection, spans);
        txns.sort_unstable();
        txns.dedup();
        txns
    })
}

pub(super) fn unfinished() -> Vec<(TxnId, Record)> {
    // A transaction that has written sees records as finished that are not yet so for others.
    let may_mend = xact::number_if_any() == 0;
    let rows = if is_complete().load(SeqCst) {
        let mut listed = BTreeSet::from_iter(shared().directory.all());
        let rows = read(Some(&Vec::from_iter(listed.iter().copied())));
        rows.iter().for_each(|row| _ = listed.remove(&row.txn));
        listed.into_iter().filter(|_| may_mend).for_each(strike_out_if_stale);
        rows
    } else {
        let relisted = may_mend.then(|| LedgerLock::Unlisted.try_with(Mode::Exclusive, list_all));
        relisted.flatten().unwrap_or_else(|| read(None))
    };
    rows.into_iter().map(|row| (row.txn, row.record)).collect()
}

fn read(txns: Option<&[TxnId]>) -> Vec<RecordRow> {
    with_snapshot(|snapshot| unfinished_among(snapshot, txns))
}

fn strike_out_if_stale(txn: TxnId) {
    LedgerLock::Record(txn).try_with(Mode::Exclusive, || {
        if read(Some(&[txn])).is_empty() {
            shared().directory.remove(txn);
        }
    });
}

fn list_all() -> Vec<RecordRow> {
    let directory = &shared().directory;
    directory.remove_orphans();
    let rows = read(None);
    let enter = |row: &RecordRow| {
        directory.enter(row.txn, Filter::ALL, Filter::ALL, row.record.marks_keys())
    };
    let has_room = rows.iter().all(enter);
    is_complete().store(has_room, SeqCst);
    if !has_room {
        let unfinished = BTreeSet::from_iter(rows.iter().map(|row| row.txn));
        directory.all().filter(|txn| !unfinished.contains(txn)).for_each(strike_out_if_stale);
    }
    rows
}
