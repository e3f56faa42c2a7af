//! The SQL functions that create, alter, drop and list collections.
//!
//! Changes go through `txn::declarations`, so that a rollback undoes them as it does other DDL.

use std::collections::BTreeMap;
use std::time::Duration;

use pgrx::PgSqlErrorCode::*;
use pgrx::datum::Interval;
use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::{name, pg_extern};
use ring_core::cluster::error::Error;
use ring_core::cluster::layout::Copies;
use ring_core::cluster::state::{
    Collection, CollectionId, CollectionName, Definition, MAX_REPLICAS, OnDuplicate,
};
use ring_core::control::changes;
use ring_core::control::declarations::{Alteration, Declaration};
use ring_core::document::identity::{Identity, Path, spelling};
use ring_core::document::json::Json;

use super::{interval, micros, owned_collection, time_to_live};
use crate::pg::catalog::WrittenName;
use crate::pg::jsonb::{Jsonb, JsonbArgument};
use crate::pg::{self, os, role};
use crate::runtime::error::{self, OrRaise, UserError, bad_argument, required};
use crate::runtime::settings;
use crate::storage::{self, catalog, drafts, tables};
use crate::txn::declarations::{self, Then};
use crate::txn::{cluster, document, rights};

const TABLE_POLL: Duration = Duration::from_millis(10);

#[pg_extern]
fn create_collection(
    name: Option<&str>,
    replicas: Option<i32>,
    key: Option<Vec<Option<String>>>,
    partition_by: Option<Vec<Option<String>>>,
    ttl: Option<Interval>,
    dc_replicas: Option<JsonbArgument>,
    on_duplicate: Option<&str>,
) {
    let replicas = replicas.map(|count| count.to_string());
    let replicas = replicas.as_deref();
    create_collection_by_word(name, replicas, key, partition_by, ttl, dc_replicas, on_duplicate);
}

#[pg_extern]
fn create_collection_by_word(
    name: Option<&str>,
    replicas: Option<&str>,
    key: Option<Vec<Option<String>>>,
    partition_by: Option<Vec<Option<String>>>,
    ttl: Option<Interval>,
    dc_replicas: Option<JsonbArgument>,
    on_duplicate: Option<&str>,
) {
    let (schema, name) = WrittenName::parse(required(name, "name")).place();
    let definition = Definition {
        copies: dc_replicas.map_or_else(|| anywhere(required(replicas, "replicas")), per_dc),
        identity: identity(key, partition_by),
        on_duplicate: duplicate_rule(required(on_duplicate, "on_duplicate")),
        ttl: ttl.map(time_to_live),
    };
    if name.is_reserved() {
        bad_argument(format!("a collection cannot be in schema \"{}\"", name.schema)).raise();
    }
    role::require_create_in(schema);
    catalog::current().refuse_unless_serving();
    declarations::prepare(c"ring.create_collection");
    let is_new = || {
        pg::catalog::relation(&name.schema, &name.table).is_none()
            && declarations::with_state(|state| state.collection_named(&name).is_none())
    };
    // If two transactions create the same collection, the second waits for this lock and then finds
    // that the collection exists.
    let makes_table = is_new() && drafts::lock_if(&name, is_new);
    if is_taken_by_another_object(&name) {
        error::new(
            ERRCODE_DUPLICATE_TABLE,
            format!("\"{name}\" already exists, and is not a collection"),
        )
        .raise();
    }

    let (seed, owner) = (os::random(), role::current_name());
    let new = Collection::new(CollectionId(seed), name.clone(), &owner, definition.clone());
    declarations::add(Declaration::Create { seed, name, owner, definition, must_own: makes_table });
    if makes_table {
        rights::declare_defaults(drafts::create(new));
    } else {
        await_table(&new.name);
    }
}

/// Waits for the table of a collection that another node has just created, so that the caller's
/// next statement finds it. If it takes too long, the commit warns of that.
fn await_table(name: &CollectionName) {
    let is_missing = || {
        pg::catalog::take_in_changes();
        pg::catalog::relation(&name.schema, &name.table).is_none()
            && catalog::current().cluster.collection_named(name).is_some()
    };
    if is_missing() {
        // The maintenance worker cannot make the table while another transaction holds its name.
        drafts::lock_if(name, || false);
    }
    let deadline = os::now() + settings::timeout();
    while is_missing() && os::now() < deadline {
        pg::wait::for_latch(os::now() + TABLE_POLL);
    }
}

/// Whether a relation or type that is not a collection's table has this name. The maintenance
/// worker may make a collection's table at any moment, and Postgres's catalog shows that table
/// before ours does. The collection itself is installed before its table, so ours is read last.
fn is_taken_by_another_object(name: &CollectionName) -> bool {
    let has_type = pg::catalog::has_type(name);
    let relation = pg::catalog::relation(&name.schema, &name.table);
    let catalog = catalog::current();
    let is_declared = catalog.cluster.collection_named(name).is_some();
    let is_ours = |table| {
        catalog.collection_of(table).is_some()
            || drafts::behind(table).is_some()
            || (is_declared && pg::catalog::is_ring_table(table))
    };
    relation.map_or(has_type && !is_declared, |table| !is_ours(table))
}

#[pg_extern]
fn alter_collection(
    table: Option<Oid>,
    replicas: Option<i32>,
    dc_replicas: Option<JsonbArgument>,
    ttl: Option<Interval>,
) {
    let replicas = replicas.map(|count| count.to_string());
    alter_collection_by_word(table, replicas.as_deref(), dc_replicas, ttl);
}

/// A null argument leaves its property unchanged. A `ttl` of zero removes the time to live.
#[pg_extern]
fn alter_collection_by_word(
    table: Option<Oid>,
    replicas: Option<&str>,
    dc_replicas: Option<JsonbArgument>,
    ttl: Option<Interval>,
) {
    declarations::prepare(c"ring.alter_collection");
    let collection = owned_collection(table);
    if replicas.is_some() && dc_replicas.is_some() {
        bad_argument("give replicas or dc_replicas, not both").raise();
    }
    let copies = dc_replicas.map(per_dc).or(replicas.map(anywhere));
    let ttl = ttl.map(|ttl| Some(micros(ttl, "ttl")).filter(|&ttl| ttl > 0));
    // Change the copies first: that can still be refused, and the ttl must then not change.
    if let Some(copies) = copies {
        catalog::current().cluster.check_copies(&copies).or_raise();
        let origin = collection.origin;
        declarations::now_or_at_commit("alter_collection", Then::Anything, move |origins| {
            let begin =
                async |host: &_| changes::set_copies(host, origins.of(origin), &copies).await;
            let job = cluster::change_in_turn(c"ring.alter_collection", begin);
            job.into_iter().for_each(cluster::await_switch);
        });
    }
    if let Some(ttl) = ttl {
        declarations::alter(&collection, Alteration::Ttl(ttl));
        drafts::set_ttl(required(table, "the collection"), &collection, ttl);
    }
}

fn per_dc(dc_replicas: JsonbArgument) -> Copies {
    let counts =
        document::parse(Some(dc_replicas), "dc_replicas").to_record::<BTreeMap<String, usize>>();
    let copies = counts
        .map(|counts| Copies::PerDc(counts.into_iter().filter(|(_, count)| *count > 0).collect()));
    copies.filter(|copies| (1..=MAX_REPLICAS).contains(&copies.total())).unwrap_or_else(|| {
        bad_argument(format!(
            "dc_replicas must give data centres their numbers of copies, 1 to {MAX_REPLICAS} in all"
        ))
        .hint(r#"For example, dc_replicas => '{"east": 3, "west": 2}'."#)
        .raise()
    })
}

fn anywhere(replicas: &str) -> Copies {
    match replicas.trim().parse() {
        Ok(count @ 1..=MAX_REPLICAS) => Copies::Anywhere(count),
        _ if replicas.eq_ignore_ascii_case("all") => Copies::EVERYWHERE,
        _ => {
            let message = format!("replicas must be from 1 to {MAX_REPLICAS}, and is {replicas}");
            bad_argument(message).hint("For a copy on every node, give 'all'.").raise()
        }
    }
}

fn identity(
    key: Option<Vec<Option<String>>>,
    partition_by: Option<Vec<Option<String>>>,
) -> Identity {
    let [key, partition_by] = [key, partition_by].map(|paths| {
        Some(
            paths?
                .into_iter()
                .map(|path| spelling::unescaped(&required(path, "a path")).or_raise())
                .collect::<Vec<_>>(),
        )
    });
    Identity::new(key.as_deref(), partition_by.as_deref()).map_err(bad_argument).or_raise()
}

fn duplicate_rule(name: &str) -> OnDuplicate {
    let rule =
        [OnDuplicate::Error, OnDuplicate::Replace].into_iter().find(|rule| rule.name() == name);
    rule.unwrap_or_else(|| {
        bad_argument(format!("on_duplicate must be 'error' or 'replace', and is '{name}'")).raise()
    })
}

#[pg_extern]
fn drop_collection(name: Option<&str>, if_exists: Option<bool>) {
    let (written, if_exists) =
        (WrittenName::parse(required(name, "name")), required(if_exists, "if_exists"));
    declarations::prepare(c"ring.drop_collection");
    declarations::learn_latest(c"ring.drop_collection");
    let name = resolve(&written);
    let Some(collection) = declarations::with_state(|state| state.collection_named(&name).cloned())
    else {
        let missing = Error::NoCollection(name);
        if !if_exists {
            UserError::from(missing).raise();
        }
        return error::notice(format!("{missing}, skipping"));
    };
    let table = declarations::table_of(collection.origin);
    let owns = |table| rights::owns(&catalog::collection_behind(table), table);
    if !table.map_or_else(|| role::has_privileges_of(&collection.owner), owns) {
        UserError::from(Error::NotOwner(name)).raise();
    }
    let dependent = table.and_then(|table| storage::open(|open| tables::dependent_of(open, table)));
    if let Some(dependent) = dependent {
        UserError::from(Error::DependedOn { name, dependent }).raise();
    }
    declarations::alter(&collection, Alteration::Drop);
    table.into_iter().for_each(drafts::drop);
}

/// Resolves a collection's name. Unlike a cast to `regclass`, this works for a collection that has
/// no table on this node, so that it can still be dropped.
fn resolve(written: &WrittenName) -> CollectionName {
    match (written.schema(), written.find().and_then(pg::catalog::relation_name)) {
        (_, Some(found)) => found,
        (Some(schema), None) => CollectionName { schema, table: written.table() },
        (None, None) => written.place().1,
    }
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn collection_list() -> TableIterator<
    'static,
    (
        name!(schema, String),
        name!(name, String),
        name!(replicas, Option<i32>),
        name!(created_by, String),
        name!(key, Option<Vec<String>>),
        name!(partition_by, Option<Vec<String>>),
        name!(on_duplicate, String),
        name!(ttl, Option<Interval>),
        name!(dc_replicas, Option<Jsonb>),
    ),
> {
    let texts =
        |paths: &[Path]| (!paths.is_empty()).then(|| paths.iter().map(Path::to_string).collect());
    let row = move |Collection { name, owner, definition, .. }| {
        let Definition { copies, identity, on_duplicate, ttl } = definition;
        let (key, partition_by) = (texts(&identity.key), texts(&identity.partition_by));
        (
            name.schema,
            name.table,
            (copies != Copies::EVERYWHERE).then(|| copies.total() as i32),
            owner,
            key,
            partition_by,
            on_duplicate.name().into(),
            ttl.map(interval),
            if let Copies::PerDc(counts) = &copies {
                Some(Jsonb(Json::of_record(counts)))
            } else {
                None
            },
        )
    };
    TableIterator::new(Vec::from_iter(declarations::state().users_collections().cloned().map(row)))
}
