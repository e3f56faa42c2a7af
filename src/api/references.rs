//! The SQL functions that add, drop and list references, pause the sweeper, and list dangling
//! documents.
//!
//! The sweeper later acts without checking any user's privileges, so those on the parent are
//! checked here, when a reference is added.

use std::collections::BTreeMap;

use pgrx::datum::Interval;
use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::{Uuid, name, pg_extern};
use ring_core::cluster::reference::json_path::JsonPath;
use ring_core::cluster::reference::{
    Action, MAX_COPIED_FIELDS, ParentLink, Reference, ReferenceError,
};
use ring_core::cluster::state::Collection;
use ring_core::control::declarations::Alteration;
use ring_core::document::identity::{Path, spelling};
use ring_core::document::json::Json;
use ring_core::maintenance::sweep::Rule;
use ring_core::maintenance::sweep::parents::{Dangling, Inspection};

use super::{
    administered_collection, collection_for, interval, micros, owned_collection, readable,
};
use crate::pg::jsonb::{Jsonb, JsonbArgument};
use crate::pg::role::Privilege;
use crate::pg::{os, sql_id};
use crate::runtime::error::{OrRaise, bad_argument, required};
use crate::runtime::settings;
use crate::storage::access;
use crate::storage::catalog;
use crate::txn::{declarations, document, host, rights};

/// These limits keep a reference small, since all of it is in the cluster state, which every node
/// holds in memory.
const LONGEST_PREFIX: usize = 1000;
const LONGEST_COPY: usize = 8192;

#[pg_extern]
#[allow(clippy::too_many_arguments, reason = "they are the SQL function's")]
fn add_reference(
    table: Option<Oid>,
    path: Option<&str>,
    parent: Option<Oid>,
    on_dangling: Option<&str>,
    grace: Option<Interval>,
    missing_grace: Option<Interval>,
    prefix: Option<String>,
    copy: Option<JsonbArgument>,
) {
    declarations::prepare(c"ring.add_reference");
    let (child, copy) = (owned_collection(table), copy.map(copied_fields).unwrap_or_default());
    // A reference keeps its parent from being dropped, so it needs `REFERENCES`. Copying fields
    // continues even if privileges are revoked later, so only the parent's owner may ask for it.
    let parent = match copy.is_empty() {
        true => {
            collection_for(required(parent, "parent"), &[Privilege::Select, Privilege::References])
        }
        false => owned_collection(parent),
    };
    if prefix.as_ref().is_some_and(|prefix| prefix.len() > LONGEST_PREFIX) {
        bad_argument(format!("prefix must have at most {LONGEST_PREFIX} bytes")).raise();
    }
    let mut reference = Reference {
        id: 0,
        parent: parent.origin,
        link: ParentLink {
            json_path: json_path(path.map(spelling::unescaped).transpose().or_raise().as_deref()),
            prefix: prefix.filter(|prefix| !prefix.is_empty()),
            parent: parent.identity().clone(),
        },
        action: Action::parse(required(on_dangling, "on_dangling")).or_raise(),
        grace: micros(required(grace, "grace"), "grace"),
        missing_grace: missing_grace.map(|grace| micros(grace, "missing_grace")),
        copy,
    };
    let adding = |reference: &Reference| Alteration::AddReference {
        seed: os::random(),
        reference: reference.clone(),
    };
    if declarations::would_change(&child, adding(&reference)) {
        reference.id = declarations::reserve_id(c"ring.add_reference");
        declarations::alter(&child, adding(&reference));
    }
}

fn copied_fields(copy: JsonbArgument) -> BTreeMap<String, Path> {
    let copy = document::parse(Some(copy), "copy");
    let paths = copy.to_record::<BTreeMap<String, String>>();
    let Some(paths) =
        paths.filter(|all| all.len() <= MAX_COPIED_FIELDS && copy.bytes() <= LONGEST_COPY)
    else {
        bad_argument(format!(
            "copy must map up to {MAX_COPIED_FIELDS} top-level fields to dotted paths in the parent"
        ))
        .hint(r#"For example, copy => '{"author_name": "name"}'."#)
        .raise()
    };
    let field = |(name, path): (String, String)| {
        if name.contains('.') {
            bad_argument(format!(
                "copy writes only top-level fields, and \"{name}\" looks like a path"
            ))
            .raise();
        }
        (name, Path::parse(&spelling::unescaped(&path).or_raise()).map_err(bad_argument).or_raise())
    };
    paths.into_iter().map(field).collect()
}

fn json_path(path: Option<&str>) -> JsonPath {
    JsonPath::parse(required(path, "path")).or_raise()
}

#[pg_extern]
fn drop_reference(table: Option<Oid>, path: Option<&str>) {
    declarations::prepare(c"ring.drop_reference");
    let (child, json_path) =
        (collection_for(required(table, "the collection"), &[]), json_path(path));
    let rules = declarations::as_declared(&child).references;
    let rule = rules.iter().find(|reference| reference.link.json_path == json_path);
    let parent_table = rule.and_then(|rule| declarations::table_of(rule.parent));
    if !parent_table.is_some_and(|it| rights::owns(&catalog::collection_behind(it), it)) {
        administered_collection(table);
    }
    let rule = rule.ok_or(ReferenceError::NoReference(json_path)).or_raise();
    declarations::alter(&child, Alteration::DropReference(rule.id));
}

#[pg_extern]
fn pause_sweep(table: Option<Oid>) {
    set_paused(c"ring.pause_sweep", table, true);
}

#[pg_extern]
fn resume_sweep(table: Option<Oid>) {
    set_paused(c"ring.resume_sweep", table, false);
}

fn set_paused(call: &std::ffi::CStr, table: Option<Oid>, is_paused: bool) {
    declarations::prepare(call);
    declarations::alter(&administered_collection(table), Alteration::PauseSweep(is_paused));
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn reference_list() -> TableIterator<
    'static,
    (
        name!(collection, String),
        name!(path, String),
        name!(parent, Option<String>),
        name!(on_dangling, &'static str),
        name!(grace, Interval),
        name!(missing_grace, Option<Interval>),
        name!(prefix, Option<String>),
        name!(copy, Option<Jsonb>),
        name!(paused, bool),
    ),
> {
    let cluster = &declarations::state();
    let row = |child: &Collection, reference: &Reference| {
        let copy: BTreeMap<_, _> =
            reference.copy.iter().map(|(name, path)| (name, path.to_string())).collect();
        (
            child.name.to_string(),
            reference.link.json_path.to_string(),
            cluster.with_origin(reference.parent).ok().map(|parent| parent.name.to_string()),
            reference.action.name(),
            interval(reference.grace),
            reference.missing_grace.map(interval),
            reference.link.prefix.clone(),
            (!copy.is_empty()).then(|| Jsonb(Json::of_record(&copy))),
            child.is_sweep_paused,
        )
    };
    let rows =
        cluster.collections.iter().flat_map(|c| c.references.iter().map(|each| row(c, each)));
    TableIterator::new(rows.collect::<Vec<_>>())
}

#[pg_extern]
fn dangling(
    table: Option<Oid>,
) -> TableIterator<
    'static,
    (name!(id, Uuid), name!(path, String), name!(target, String), name!(reason, &'static str)),
> {
    let child = readable(required(table, "the collection"));
    declarations::refuse_if_rules_changed("ring.dangling");
    let catalog = catalog::current();
    let mut rules = Rule::all(&catalog.cluster);
    rules.retain(|rule| rule.origin == child.origin);
    for rule in &rules {
        let parent = catalog.cluster.with_origin(rule.reference.parent).or_raise();
        access::require(catalog.require_table(parent), Privilege::Select);
    }
    let mut inspection = Inspection::new(rules, settings::read_level());
    let pages =
        std::iter::from_fn(move || host::run(async |host| inspection.next(host).await).or_raise());
    let row = |Dangling { id, path, target, reason }| (sql_id(id), path, target, reason.name());
    TableIterator::new(pages.flatten().map(row))
}
