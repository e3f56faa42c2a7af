//! The SQL functions that read and write documents by id, and `ring.scan`.
//!
//! They bypass the executor, so each must check the privileges on the collection's table itself.
//! Writes lock their row and go into the write set, and reads see them there.

use std::collections::BTreeSet;
use std::ffi::CStr;

use pgrx::datum::{Interval, TimestampWithTimeZone};
use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::{Uuid, name, pg_extern};
use ring_core::cluster::lock::LockMode;
use ring_core::coordinator::scan::Scan;
use ring_core::coordinator::write_set::{Edit, PendingChange};
use ring_core::document::identity::IdentityError;
use ring_core::document::json::Json;
use ring_core::document::key::Span;

use super::{collection_for, intervals, readable};
use crate::pg::jsonb::{AnyJsonb, Jsonb, JsonbArgument};
use crate::pg::role::Privilege::{self, Delete, Insert, Update};
use crate::pg::{sql_id, time, xact};
use crate::runtime::error::{OrRaise, bad_argument, required};
use crate::runtime::settings;
use crate::storage::access;
use crate::storage::catalog::Found;
use crate::txn::document::{self, NewDocument, target};
use crate::txn::host::{self, PgHost};
use crate::txn::{locks, transaction};

#[pg_extern]
fn new_id() -> Uuid {
    sql_id(uuid::Uuid::now_v7())
}

#[pg_extern]
fn id_for(table: Oid, key: JsonbArgument) -> Uuid {
    let collection = collection_for(table, &[]);
    if collection.identity().key.is_empty() {
        Err(IdentityError::NoKey).or_raise()
    }
    sql_id(NewDocument::new(&collection, None, document::parse(Some(key), "key"), None).key.id)
}

/// Returns `doc::text`, or raises an error if `doc` is past the limits of a document. A few stored
/// bytes can print as gigabytes.
#[pg_extern]
fn limited_text(doc: JsonbArgument) -> String {
    doc.to_text(0).unwrap_or_else(|flaw| document::refuse(&flaw, "doc"))
}

#[pg_extern]
fn put_new(table: Option<Oid>, doc: Option<JsonbArgument>) -> Uuid {
    store(table, None, doc, None)
}

#[pg_extern]
fn put(
    table: Option<Oid>,
    id: Option<Uuid>,
    doc: Option<JsonbArgument>,
    ttl: Option<Interval>,
) -> Uuid {
    store(table, Some(required(id, "id")), doc, ttl)
}

fn store(
    table: Option<Oid>,
    id: Option<Uuid>,
    doc: Option<JsonbArgument>,
    ttl: Option<Interval>,
) -> Uuid {
    let (collection, new) = new_document(c"ring.put", table, id, doc, ttl);
    let level = settings::write_level();
    if !new.is_fresh {
        locks::lock_row(&collection, new.key, LockMode::Exclusive, level);
    }
    new.record(&collection, level)
}

pub(super) fn new_document(
    call: &CStr,
    table: Option<Oid>,
    id: Option<Uuid>,
    doc: Option<JsonbArgument>,
    ttl: Option<Interval>,
) -> (Found, NewDocument) {
    let collection = writable(call, table, Insert);
    let expires_at = ttl.map(intervals::expiry);
    let new = NewDocument::new(&collection, id, document::parse(doc, "doc"), expires_at);
    // A put that may replace a document is an upsert, so it needs `UPDATE` as well as `INSERT`.
    if let (Some(table), false) = (table, new.is_fresh) {
        access::require(table, Update);
    }
    (collection, new)
}

#[pg_extern]
fn delete(table: Option<Oid>, id: Option<Uuid>) {
    let collection = writable(c"ring.delete", table, Delete);
    let (key, level) = (collection.key_of(required(id, "id")), settings::write_level());
    locks::lock_row(&collection, key, LockMode::Exclusive, level);
    transaction::record(collection.id, key, &PendingChange::Delete, level, None);
}

#[pg_extern]
fn patch(
    table: Option<Oid>,
    id: Option<Uuid>,
    fields: Option<JsonbArgument>,
    unset: Option<Vec<Option<String>>>,
) {
    let collection = writable(c"ring.patch", table, Update);
    let (key, fields) = (collection.key_of(required(id, "id")), document::parse(fields, "fields"));
    let names = written_names(&fields, required(unset, "unset"));
    let edit = Edit { names, values: fields, ..Edit::default() };
    let level = settings::write_level();
    locks::lock_row(&collection, key, LockMode::NoKeyExclusive, level);
    document::edit(&collection, key, level, async |editor| editor.call(edit).await).or_raise();
}

fn written_names(fields: &Json, unset: Vec<Option<String>>) -> BTreeSet<String> {
    let mut names: BTreeSet<String> =
        unset.into_iter().map(|name| required(name, "a name in unset")).collect();
    if let Some(name) = fields.field_names().find_map(|name| names.replace(name)) {
        bad_argument(format!("field \"{name}\" is both set and unset")).raise();
    }
    names
}

#[pg_extern]
fn get(table: Oid, id: Uuid) -> Option<AnyJsonb> {
    let collection = readable(table);
    let (key, level) = (collection.key_of(id), settings::read_level());
    let read = async |host: &PgHost| {
        let target = target(host, &collection, key, level);
        if let Some(copy) = document::own_copy(&target) {
            return copy.map(|(content, _)| AnyJsonb::Stored(content));
        }
        target.get().await.or_raise().map(Jsonb).map(AnyJsonb::Printed)
    };
    host::read(read)
}

#[pg_extern]
fn writetime(
    table: Option<Oid>,
    id: Option<Uuid>,
    field: Option<String>,
) -> Option<TimestampWithTimeZone> {
    let collection = readable(table?);
    let (key, level) = (collection.key_of(id?), settings::read_level());
    let read = async |host: &PgHost| {
        target(host, &collection, key, level).write_time(field.as_deref()).await
    };
    host::read(read).or_raise().map(time::to_sql)
}

/// Scans one of `parts` disjoint shares of a collection. Part number `parts` is the same as part 0,
/// so that callers may count from either 0 or 1.
#[pg_extern]
fn scan(
    table: Option<Oid>,
    part: Option<i32>,
    parts: Option<i32>,
) -> TableIterator<'static, (name!(id, Uuid), name!(doc, Jsonb))> {
    let collection = readable(required(table, "the collection"));
    let (part, parts) = (required(part, "part"), required(parts, "parts"));
    if parts < 1 || !(0..=parts).contains(&part) {
        bad_argument(format!("there is no part {part} of {parts}")).raise();
    }
    document::refuse_if_wanted_whole();
    let span = Span::share((part % parts).unsigned_abs(), parts.unsigned_abs());
    let began = transaction::mark_before(xact::reading_command());
    let mut scan = Scan::new(collection.id, settings::read_level(), vec![span], began);
    let rows = std::iter::from_fn(move || document::next_row(&mut scan));
    TableIterator::new(rows.map(|row| (sql_id(row.key.id), Jsonb(row.content))))
}

/// The collection behind `table`, once the caller and its transaction are known to be allowed to
/// write.
pub(super) fn writable(call: &CStr, table: Option<Oid>, privilege: Privilege) -> Found {
    xact::refuse_if_read_only(call);
    let collection = collection_for(required(table, "the collection"), &[privilege]);
    document::refuse_if_isolated();
    collection
}
