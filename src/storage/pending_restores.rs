//! Tracks the collections that a restore is loading, and that are not in the cluster state yet, in
//! the table `arrivals`. `api::restore` fills their heaps, and then makes them this node's copies
//! with [`end`], in the transaction that installs their definitions.

use std::cell::Cell;

use pgrx::pg_sys::Oid;
use ring_core::admin::dump::Listing;
use ring_core::cluster::state::{Collection, CollectionId};
use ring_core::document::identity::Identity;
use ring_core::stored::Stored;

use super::tables::copies_name;
use super::{Tables, catalog};
use crate::pg::{self, spi};
use crate::runtime::error::OrRaise;

/// Runs `work` on one collection's heap, and releases its locks if this transaction created the
/// heap. A restore is one transaction, and the locks of thousands of new heaps would not fit in the
/// lock table. A standby takes them regardless, and would stop if they overflowed its own, so they
/// are kept while a standby is connected.
pub fn sparing_locks<T>(collection: CollectionId, work: impl FnOnce() -> T) -> T {
    let heap = || pg::catalog::relation("ring_store", &copies_name(collection));
    pg::lock::released_if_new(|| heap().filter(|_| !HAS_STANDBY.get()), work)
}

thread_local! {
    static HAS_STANDBY: Cell<bool> = const { Cell::new(false) };
}

pub fn begin(tables: &Tables, collection: CollectionId, identity: &Identity) {
    let arguments = (collection.0 as i64, copies_name(collection), &identity.to_stored()[..]);
    let standbys = "SELECT EXISTS (SELECT FROM pg_stat_replication)";
    HAS_STANDBY.set(spi::query(standbys, (), |rows| rows[0].get(1)));
    let begin = || spi::execute("SELECT ring_store.begin_arrival($1, $2, $3)", arguments);
    // A heap left by an earlier restore is dropped here, so its lock must be kept.
    if self::identity(tables, collection).is_some() {
        begin()
    } else {
        sparing_locks(collection, begin)
    }
}

pub fn exist(_: &Tables) -> bool {
    spi::query("SELECT EXISTS (SELECT FROM ring_store.arrivals)", (), |rows| rows[0].get(1))
}

/// How the collection derives its ids. None unless its restore has begun.
pub fn identity(_: &Tables, collection: CollectionId) -> Option<Identity> {
    let sql = "SELECT identity FROM ring_store.arrivals WHERE collection = $1";
    let decode = |row: &spi::Row| Identity::from_stored(&row.get::<Vec<u8>>(1)).or_raise();
    spi::rows(sql, (collection.0 as i64,), decode).pop()
}

/// How many documents have been loaded. None unless the collection's restore has begun.
pub fn count(tables: &Tables, collection: CollectionId) -> Option<u64> {
    identity(tables, collection)?;
    let sql = format!("SELECT count(*) FROM ring_store.{}", copies_name(collection));
    let count = || spi::query_once(&sql, (), &[], |rows| rows[0].get::<i64>(1) as u64);
    Some(sparing_locks(collection, count))
}

/// Makes the listed collections' heaps this node's copies, and drops the heaps of any other
/// restore. The same transaction must install a state that has these collections, or the
/// maintenance worker would drop them.
pub fn end(_: &Tables, listings: &[Listing]) {
    for Listing { collection: Collection { id, origin, name, .. }, has_table, .. } in listings {
        let arguments =
            (id.0 as i64, origin.0 as i64, name.schema.as_str(), name.table.as_str(), *has_table);
        spi::execute("SELECT ring_store.end_arrival($1, $2, $3, $4, $5)", arguments);
    }
    spi::execute("SELECT ring_store.abandon_arrivals()", ());
    catalog::announce_change();
}

/// The table that the collection took over in [`end`], if any.
pub fn table(_: &Tables, collection: CollectionId) -> Option<Oid> {
    let sql = "SELECT relation::oid FROM ring_store.collections WHERE id = $1";
    spi::rows(sql, (collection.0 as i64,), |row| row.optional(1)).pop()?
}
