//! Creating, dropping and listing collections.

use pgrx::PgSqlErrorCode::*;
use pgrx::iter::TableIterator;
use pgrx::{name, pg_extern};
use ring_core::coordinator::collections;
use ring_core::error::Error;
use ring_core::state::{Collection, CollectionName, MAX_REPLICAS};

use super::{change_cluster, required};
use crate::error::{self, OrRaise, bad_argument};
use crate::pg::catalog::WrittenName;
use crate::pg::{self, role};
use crate::store::catalog;

#[pg_extern]
fn create_collection(name: Option<&str>, replicas: Option<i32>) {
    let (schema, name) = WrittenName::parse(required(name, "name")).place();
    let replicas = required(replicas, "replicas");
    let Some(replicas) =
        usize::try_from(replicas).ok().filter(|count| (1..=MAX_REPLICAS).contains(count))
    else {
        bad_argument(format!("replicas must be from 1 to {MAX_REPLICAS}, and is {replicas}"))
            .raise()
    };
    if name.is_reserved() {
        bad_argument(format!("a collection cannot be in schema \"{}\"", name.schema)).raise();
    }
    role::require_create_in(schema);
    if pg::catalog::relation(&name.schema, &name.table).map_or_else(
        || pg::catalog::has_type(&name),
        |table| catalog::current().collection_of(table).is_none(),
    ) {
        error::new(
            ERRCODE_DUPLICATE_TABLE,
            format!("\"{name}\" already exists, and is not a collection"),
        )
        .raise();
    }

    let owner = role::current_name();
    change_cluster(c"ring.create_collection", async |host| {
        collections::create(host, &name, &owner, replicas).await
    })
    .or_raise();
    let catalog = catalog::current();
    if catalog
        .cluster
        .collection_named(&name)
        .is_some_and(|created| catalog.foreign_table(created.id).is_none())
    {
        error::new(
            ERRCODE_WARNING,
            format!("collection \"{name}\" exists, but has no table on this node yet"),
        )
        .detail("It appears as soon as no transaction holds its name or its schema.")
        .warn();
    }
}

#[pg_extern]
fn drop_collection(name: Option<&str>, if_exists: Option<bool>) {
    let (written, if_exists) =
        (WrittenName::parse(required(name, "name")), required(if_exists, "if_exists"));
    if pg::xact::is_in_block() {
        error::new(
            ERRCODE_ACTIVE_SQL_TRANSACTION,
            "ring.drop_collection cannot run inside a transaction block",
        )
        .detail("It takes effect at once, and ROLLBACK would not bring the documents back.")
        .raise();
    }
    let name = resolve(&written);
    let may_drop = |collection: &Collection| {
        let table = catalog::current().foreign_table(collection.id);
        let is_owner = table.map_or_else(|| role::has_privileges_of(&collection.owner), role::owns);
        if is_owner { Ok(()) } else { Err(Error::NotOwner(collection.name.clone())) }
    };
    match change_cluster(c"ring.drop_collection", async |host| {
        collections::drop(host, &name, may_drop).await
    }) {
        Err(missing @ Error::NoCollection(_)) if if_exists => pgrx::notice!("{missing}, skipping"),
        result => result.or_raise(),
    }
}

/// A collection that has no table on this node is not on the search path, but can still be dropped.
fn resolve(written: &WrittenName) -> CollectionName {
    match (written.schema(), written.find().and_then(pg::catalog::relation_name)) {
        (_, Some(found)) => found,
        (Some(schema), None) => CollectionName { schema, table: written.table() },
        (None, None) => written.place().1,
    }
}

#[pg_extern]
fn collection_list() -> TableIterator<
    'static,
    (name!(schema, String), name!(name, String), name!(replicas, i32), name!(owner, String)),
> {
    let collections = catalog::current().cluster.collections.clone();
    TableIterator::new(
        collections.into_iter().map(|c| (c.name.schema, c.name.table, c.replicas as i32, c.owner)),
    )
}
