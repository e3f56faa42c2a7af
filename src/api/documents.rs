//! Reading and writing one document.

use std::ffi::CStr;

use pgrx::PgSqlErrorCode::{ERRCODE_FEATURE_NOT_SUPPORTED, ERRCODE_PROGRAM_LIMIT_EXCEEDED};
use pgrx::datum::TimestampWithTimeZone;
use pgrx::pg_sys::Oid;
use pgrx::{Uuid, pg_extern};
use ring_core::coordinator::documents::Target;
use ring_core::json::{Json, MAX_DOCUMENT_BYTES, MAX_DOCUMENT_DEPTH};
use ring_core::placement::Key;
use ring_core::quorum::Level;
use ring_core::state::CollectionId;
use ring_core::write_set::{Change, FRESH};

use super::{collection_for, key_of, required, sql_id};
use crate::error::{self, OrRaise, bad_argument};
use crate::pg::jsonb::{BadDocument, Jsonb, JsonbArgument};
use crate::pg::role::Privilege::{self, Delete, Insert, Select, Update};
use crate::pg::{os, xact};
use crate::session::host::{self, PgHost};
use crate::session::transaction;
use crate::settings;

/// Postgres counts time from 2000.
const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;

#[pg_extern]
fn new_id() -> Uuid {
    sql_id(uuid::Uuid::now_v7())
}

#[pg_extern]
fn put_new(table: Option<Oid>, doc: Option<JsonbArgument>) -> Uuid {
    let collection = writable(c"ring.put", table, &[Insert]);
    let (id, change) = (new_id(), Change::Put(document(doc, "doc")));
    transaction::record(collection, key_of(id), &change, settings::write_level(), FRESH);
    id
}

/// It inserts or replaces, so like an upsert it takes both privileges.
#[pg_extern]
fn put(table: Option<Oid>, id: Option<Uuid>, doc: Option<JsonbArgument>) -> Uuid {
    let collection = writable(c"ring.put", table, &[Insert, Update]);
    let (id, change) = (required(id, "id"), Change::Put(document(doc, "doc")));
    transaction::record(collection, key_of(id), &change, settings::write_level(), None);
    id
}

#[pg_extern]
fn delete(table: Option<Oid>, id: Option<Uuid>) {
    let collection = writable(c"ring.delete", table, &[Delete]);
    transaction::record(
        collection,
        key_of(required(id, "id")),
        &Change::Delete,
        settings::write_level(),
        None,
    );
}

#[pg_extern]
fn patch(
    table: Option<Oid>,
    id: Option<Uuid>,
    fields: Option<JsonbArgument>,
    unset: Option<Vec<Option<String>>>,
) {
    let collection = writable(c"ring.patch", table, &[Update]);
    let (key, fields) = (key_of(required(id, "id")), document(fields, "fields"));
    let mut unset: Vec<String> = required(unset, "unset")
        .into_iter()
        .map(|name| required(name, "a name in unset"))
        .collect();
    unset.sort();
    if unset.iter().map(String::len).sum::<usize>() > MAX_DOCUMENT_BYTES {
        too_large("unset");
    }
    if let Some(name) = fields.field_names().find(|name| unset.binary_search(name).is_ok()) {
        bad_argument(format!("field \"{name}\" is both set and unset")).raise();
    }
    let writes_nothing = unset.is_empty() && fields == Json::default();
    let level = settings::write_level();
    let (change, floor) =
        host::run(async |host| target(host, collection, key, level).patch(&fields, unset).await)
            .or_raise();
    if !writes_nothing {
        transaction::record(collection, key, &change, level, floor);
    }
}

#[pg_extern]
fn get(table: Oid, id: Uuid) -> Option<Jsonb> {
    let collection = collection_for(table, &[Select]);
    host::run(async |host| target(host, collection, key_of(id), settings::read_level()).get().await)
        .or_raise()
        .map(Jsonb)
}

#[pg_extern]
fn writetime(
    table: Option<Oid>,
    id: Option<Uuid>,
    field: Option<String>,
) -> Option<TimestampWithTimeZone> {
    let (collection, key) = (collection_for(table?, &[Select]), key_of(id?));
    let read = async |host: &PgHost| {
        target(host, collection, key, settings::read_level())
            .write_time(field.as_deref(), os::wall_clock())
            .await
    };
    let micros = i64::try_from(host::run(read).or_raise()?).unwrap_or(i64::MAX);
    Some(
        TimestampWithTimeZone::try_from(micros - POSTGRES_EPOCH_MICROS)
            .unwrap_or(TimestampWithTimeZone::positive_infinity()),
    )
}

fn target(host: &PgHost, collection: CollectionId, key: Key, level: Level) -> Target<'_, PgHost> {
    Target { host, collection, key, level, pending: transaction::pending(collection, key) }
}

fn writable(call: &CStr, table: Option<Oid>, privileges: &[Privilege]) -> CollectionId {
    xact::refuse_if_read_only(call);
    let collection = collection_for(required(table, "the collection"), privileges);
    if xact::promises_isolation() {
        error::new(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            "documents cannot be written under REPEATABLE READ or SERIALIZABLE",
        )
        .detail("The last write to a document wins, so no conflict would be detected.")
        .hint("Use READ COMMITTED.")
        .raise();
    }
    collection
}

fn document(argument: Option<JsonbArgument>, name: &str) -> Json {
    required(argument, name).to_document().unwrap_or_else(|flaw| match flaw {
        BadDocument::NotAnObject(kind) => {
            bad_argument(format!("{name} must be a JSON object, and is of type {kind}")).raise()
        }
        BadDocument::TooLarge => too_large(name),
        BadDocument::TooDeep => {
            let message = format!("{name} is nested more than {MAX_DOCUMENT_DEPTH} levels deep");
            error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, message).raise()
        }
    })
}

fn too_large(name: &str) -> ! {
    let message = format!("{name} is larger than {} MB as text", MAX_DOCUMENT_BYTES >> 20);
    error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, message)
        .hint("Split it into several documents.")
        .raise()
}
