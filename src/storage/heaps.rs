//! The heap tables that hold this node's copies, one for each collection.
//!
//! Each takes some milliseconds and a dozen locks to make, and a new state can bring thousands. So
//! installing a state makes none. The maintenance worker makes them afterwards, one per
//! transaction, and a write that comes sooner makes its own. Readers must therefore treat a missing
//! heap as empty, unless its collection was dropped.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use pgrx::pg_sys::Oid;
use ring_core::cluster::state::CollectionId;
use ring_core::ports::host::Instant;
use serde::{Deserialize, Serialize};

use super::tables::copies_name;
use super::{Tables, drafts, indexes};
use crate::pg::keyed::KeyedTable;
use crate::pg::lock::Mode;
use crate::pg::shmem::shared;
use crate::pg::{self, os, spi};
use crate::runtime::error::OrRaise;

/// The suffixes of the names that Postgres gives the indexes that every heap has.
pub(super) const ALL_ROWS: &str = "pkey";
pub(super) const UNINDEXED_ROWS: &str = "token_id_idx";
pub(super) const DYING_ROWS: &str = "dead_at_token_id_idx";
pub(super) const OPERATED_ROWS: &str = "operated_at_token_id_idx";

pub fn exists(collection: CollectionId) -> bool {
    pg::catalog::take_in_changes();
    pg::catalog::relation("ring_store", &copies_name(collection)).is_some()
}

/// Whether the heap has not been made yet. Raises an error if it is missing because the collection
/// was dropped.
pub(super) fn is_unmade(collection: CollectionId) -> bool {
    let is_missing = !exists(collection);
    if is_missing {
        refuse_if_dropped(collection);
    }
    is_missing
}

pub(super) fn refuse_if_dropped(collection: CollectionId) {
    drafts::cluster().collection(collection).map(drop).or_raise();
}

/// Whether the index with the suffix `rows` is known to be empty. This plans nothing, waits for
/// nothing and keeps no lock, so one transaction can ask it of every collection.
pub(super) fn has_none(rows: &str, collection: CollectionId) -> bool {
    let table = copies_name(collection);
    is_unmade(collection)
        || KeyedTable::is_index_empty("ring_store", &table, &format!("{table}_{rows}"))
}

/// Makes the collection's heap, unless it exists.
pub fn make(_: &Tables, collection: CollectionId) {
    if exists(collection) {
        return;
    }
    pg::lock::heap_of(collection.0);
    if is_unmade(collection) {
        spi::execute("SELECT ring_store.create_heap($1)", (copies_name(collection),));
    }
}

/// The planner has no statistics on a new index's expressions until this has run.
pub fn analyze(_: &Tables, collection: CollectionId) {
    spi::query_once(&format!("ANALYZE ring_store.{}", copies_name(collection)), (), &[], |_| ());
}

/// What an ordinary plan has to know of a heap.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Heap {
    pub table: u32,
    /// If the heap has users' indexes, its index on the rows that those leave out.
    pub unindexed_rows: Option<u32>,
}

/// None while the heap lacks its index on ids. Otherwise it stays locked.
pub fn for_plan(_: &Tables, collection: CollectionId) -> Option<Heap> {
    let name = copies_name(collection);
    let find = |name: &str| pg::catalog::relation("ring_store", name).map(Oid::to_u32);
    KeyedTable::with("ring_store", &name, Mode::AccessShare, |heap| {
        heap.id_index()?;
        let unindexed_rows = match indexes::exist_on(heap) {
            true => Some(find(&format!("{name}_{UNINDEXED_ROWS}"))?),
            false => None,
        };
        Some(Heap { table: find(&name)?, unindexed_rows })
    })?
}

/// No later transaction has written the collection's copies. Collections share these numbers.
pub fn last_writer(collection: CollectionId) -> u64 {
    writer_of(collection).load(SeqCst)
}

fn writer_of(collection: CollectionId) -> &'static AtomicU64 {
    let writers = &shared().last_writers;
    &writers[collection.0 as usize % writers.len()]
}

pub(super) fn note_write(collection: CollectionId) {
    writer_of(collection).fetch_max(pg::xact::number(), SeqCst);
    let (slot, by) = (time_of_write(collection), os::now().as_secs() as u32 + 1);
    // Reading first keeps the cache line shared among the cores.
    if slot.load(Relaxed) < by {
        slot.store(by, Relaxed);
    }
}

/// Roughly when the collection's copies were last written. Collections share counters, so a write
/// to another may count too.
pub fn written_at(collection: CollectionId) -> Option<Instant> {
    let seconds = time_of_write(collection).load(Relaxed);
    (seconds > 0).then(|| Instant::from_secs(seconds.into()))
}

fn time_of_write(collection: CollectionId) -> &'static AtomicU32 {
    let times = &shared().written_at;
    &times[collection.0 as usize % times.len()]
}
