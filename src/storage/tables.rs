//! Makes and drops a collection's two tables on this node. The DDL itself is in `sql/`.

use pgrx::pg_sys::Oid;
use ring_core::cluster::state::{Collection, CollectionId};

use super::{Tables, catalog, heaps};
use crate::pg::{self, spi};

/// Each takes some twenty locks.
const SET_ASIDE_AT_ONCE: usize = 16;

pub(super) fn copies_name(collection: CollectionId) -> String {
    format!("copies_{:016x}", collection.0)
}

/// Their tables follow: see [`heaps`].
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

/// For the maintenance worker or a restore, as a superuser.
pub fn open_default_tablespace() {
    spi::execute("SELECT ring_store.open_default_tablespace()", ());
}

/// For the job, whose indexes go where new heaps do.
pub fn tablespace(_: &Tables) -> String {
    spi::query("SELECT ring_store.tablespace()", (), |rows| rows[0].get(1))
}

/// The collection keeps an empty table.
pub fn set_aside_one(_: &Tables, collection: CollectionId) {
    if heaps::exists(collection) {
        let arguments = (collection.0 as i64, copies_name(collection));
        spi::execute("SELECT ring_store.set_aside($1, $2)", arguments);
    }
    // The state that it is about to get may never have had some of its grants.
    catalog::current().foreign_table(collection).inspect(|&table| super::rights::reset(table));
}

/// The maintenance worker goes on with the other collections before it serves another request. The grants are made
/// again from the next state, whose epochs may be of another cluster.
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

/// For the maintenance worker, as a superuser: users' schemas are not the storage role's to write in.
pub fn create_foreign_table(collection: &Collection) {
    super::rights::lock_or_give_up(&collection.name);
    let arguments = (collection.id.0 as i64, collection.owner.as_str());
    spi::execute("SELECT ring_store.create_foreign_table($1, $2)", arguments);
    catalog::announce_change();
    // So that the table never shows without its privileges.
    if let Some(table) = catalog::current().foreign_table(collection.id)
        && !collection.grants.is_empty()
    {
        super::rights::apply(table, collection);
    }
}

/// For the maintenance worker, as a superuser.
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

pub fn dependent_of(_: &Tables, foreign_table: Oid) -> Option<String> {
    spi::query("SELECT ring_store.dependent_of($1)", (foreign_table,), |rows| rows[0].optional(1))
}
