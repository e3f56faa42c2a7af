//! Makes, drops and sets aside a collection's two tables on this node: the one that users see, and its
//! heap of copies. The maintenance worker and restores call it, and the DDL itself is in `sql/`.
//! Making or dropping a table must be announced through [`catalog`], or processes keep a
//! stale mapping.

use pgrx::pg_sys::Oid;
use ring_core::cluster::state::{Collection, CollectionId};

use super::{Tables, catalog, heaps};
use crate::pg::{self, spi};

/// How many collections [`set_aside`] handles itself. Each takes some twenty locks.
const SET_ASIDE_AT_ONCE: usize = 16;

pub(super) fn copies_name(collection: CollectionId) -> String {
    format!("copies_{:016x}", collection.0)
}

/// Records new collections. Their tables are made later: see [`heaps`].
pub(super) fn register(_: &Tables, new: &[&Collection]) {
    if new.is_empty() {
        return;
    }
    let arguments: (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = new
        .iter()
        .map(|it| (it.id.0 as i64, it.origin.0 as i64, &*it.name.schema, &*it.name.table))
        .collect();
    spi::execute("SELECT ring_store.register($1, $2, $3, $4)", arguments);
}

/// The maintenance worker or a restore calls this, as a superuser.
pub fn open_default_tablespace() {
    spi::execute("SELECT ring_store.open_default_tablespace()", ());
}

/// The tablespace of new heaps, in which the job worker also puts indexes.
pub fn tablespace(_: &Tables) -> String {
    spi::query("SELECT ring_store.tablespace()", (), |rows| rows[0].get(1))
}

/// Puts a collection's copies out of use without destroying them, and leaves it an empty heap.
pub fn set_aside_one(_: &Tables, collection: CollectionId) {
    if heaps::exists(collection) {
        let arguments = (collection.0 as i64, copies_name(collection));
        spi::execute("SELECT ring_store.set_aside($1, $2)", arguments);
    }
    // The state that this node is about to get may never have had some of the table's grants.
    catalog::current().table_of(collection).inspect(|&table| super::rights::reset(table));
}

/// Sets aside the first few collections, and empties the outbox and the archive. The maintenance
/// worker does the other collections before it serves another request. The record of applied grants
/// is cleared too, since the next state's epochs may be those of another cluster.
pub(super) fn set_aside(tables: &Tables) {
    for &(collection, _) in catalog::current().tables.iter().take(SET_ASIDE_AT_ONCE) {
        set_aside_one(tables, collection);
    }
    spi::execute(
        "TRUNCATE ring_store.outbox_0, ring_store.outbox_1, ring_store.hints, ring_store.debts,
                  ring_store.increments, ring_store.applied_grants",
        (),
    );
}

/// The maintenance worker calls this as a superuser, because `ring_owner` may not create tables in
/// users' schemas.
pub fn create_table(collection: &Collection) {
    super::rights::lock_or_give_up(&collection.name);
    let arguments = (collection.id.0 as i64, collection.owner.as_str());
    spi::execute("SELECT ring_store.create_table($1, $2)", arguments);
    catalog::announce_change();
    // Grant in the same transaction, so that the table is never visible without its privileges.
    if let Some(table) = catalog::current().table_of(collection.id)
        && !collection.grants.is_empty()
    {
        super::rights::apply(table, collection);
    }
}

/// Drops the table and the heap. The maintenance worker calls this, as a superuser.
pub fn drop_both(collection: CollectionId) {
    pg::lock::heap_of(collection.0);
    pg::catalog::take_in_changes();
    spi::execute(
        "SELECT ring_store.drop_tables($1, $2)",
        (collection.0 as i64, copies_name(collection)),
    );
    spi::execute("DELETE FROM ring_store.increments WHERE collection = $1", (collection.0 as i64,));
    catalog::announce_change();
}

pub fn dependent_of(_: &Tables, table: Oid) -> Option<String> {
    spi::query("SELECT ring_store.dependent_of($1)", (table,), |rows| rows[0].optional(1))
}
