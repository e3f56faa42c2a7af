//! The table `terms`, and each process's cache of the promised terms, which every vote consults.
//!
//! A writer raises a counter in shared memory before it commits, and a reader caches a term only while
//! no writer holds the terms. So a cached term is the latest for as long as the counter stands still.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use ring_core::cluster::replica_set::{Opening, ReplicaSet, Term};
use ring_core::document::identity::derived_id;
use ring_core::stored::Stored;

use crate::pg::lock::{self, LedgerLock, Mode};
use crate::pg::shmem::shared;
use crate::pg::{spi, sql_id, xact};
use crate::runtime::error::OrRaise;
use crate::storage::incarnation;

thread_local! {
    /// A value of the counter, and terms that were read under it.
    static PROMISED: RefCell<(u64, BTreeMap<ReplicaSet, Term>)> = RefCell::default();
    /// The transaction in which this process last changed a term.
    static CHANGED_IN: Cell<Option<u64>> = const { Cell::new(None) };
}

pub(super) fn promised(set: &ReplicaSet) -> Term {
    let changes = shared().term_changes.load(SeqCst);
    let cached = PROMISED.with_borrow_mut(|(as_of, terms)| {
        if std::mem::replace(as_of, changes) != changes {
            terms.clear();
        }
        terms.get(set).copied()
    });
    let read_and_cache = || {
        let term = read("promised", set);
        if CHANGED_IN.get() != Some(xact::number_if_any()) {
            PROMISED.with_borrow_mut(|(_, terms)| terms.insert(set.clone(), term));
        }
        term
    };
    cached
        .or_else(|| LedgerLock::Terms.try_with(Mode::RowShare, read_and_cache))
        .unwrap_or_else(|| read("promised", set))
}

pub(super) fn opening(set: &ReplicaSet) -> Opening {
    read("opening", set)
}

fn read<T: Stored + Default>(column: &str, set: &ReplicaSet) -> T {
    let sql = format!("SELECT {column} FROM ring_store.terms WHERE replica_set = $1");
    let decode = |row: &spi::Row| T::from_stored(&row.get::<Vec<u8>>(1)).or_raise();
    lock::briefly(|| spi::rows(&sql, (key(set),), decode)).pop().unwrap_or_default()
}

pub(super) fn save(set: &ReplicaSet, promised: Term, opening: &Opening) {
    incarnation::commit_durably();
    note_change();
    spi::execute(
        "INSERT INTO ring_store.terms VALUES ($1, $2, $3)
         ON CONFLICT (replica_set) DO UPDATE SET promised = $2, opening = $3",
        (key(set), &promised.to_stored()[..], &opening.to_stored()[..]),
    );
}

/// The terms must be held exclusively.
pub(super) fn note_change() {
    CHANGED_IN.set(Some(xact::number()));
    shared().term_changes.fetch_add(1, SeqCst);
}

/// A set may be too long for an index entry.
fn key(set: &ReplicaSet) -> pgrx::Uuid {
    sql_id(derived_id("replica set", set))
}
