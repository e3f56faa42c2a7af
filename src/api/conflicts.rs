//! The SQL functions whose writes lose no concurrent update: counters, sets, lists, and
//! compare-and-set with `ring.put_if`.
//!
//! They lock their row and add to the write set. Operations commute, so they share their lock with
//! each other.

use std::ffi::CStr;

use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use pgrx::datum::Interval;
use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::{AnyNumeric, Uuid, name, pg_extern};
use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::coordinator::documents::put_if::{KeptExpiry, PutIf};
use ring_core::coordinator::write_set::{Condition, Edit, PendingChange};
use ring_core::document::json::Json;
use ring_core::document::key::Key;
use ring_core::document::operations::Operation;
use ring_core::document::operations::elements::ElementChange;
use ring_core::document::operations::number::{MAX_STEP_LENGTH, Number};

use super::documents::{new_document, writable};
use super::readable;
use crate::pg::jsonb::{Jsonb, JsonbArgument};
use crate::pg::role::Privilege::{Select, Update};
use crate::pg::{jsonb_size, os, sql_id};
use crate::runtime::error::{self, OrRaise, UserError, bad_argument, required, unsupported};
use crate::runtime::settings;
use crate::storage::access;
use crate::storage::catalog::{self, Found};
use crate::txn::document::{self, target};
use crate::txn::host;
use crate::txn::locks::{self, Waiting};
use crate::txn::transaction::{self, WRITES};

#[pg_extern]
fn increment(table: Option<Oid>, id: Option<Uuid>, field: Option<&str>, by: Option<AnyNumeric>) {
    let text = required(by, "by").to_string();
    if text.len() > MAX_STEP_LENGTH {
        let message = format!("by must have at most {MAX_STEP_LENGTH} digits");
        error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, message).raise();
    }
    let step = Number::try_from(text).unwrap_or_else(|_| bad_argument("by must be finite").raise());
    operate(c"ring.increment", table, id, field, Operation::Increment(step));
}

#[pg_extern]
fn set_add(
    table: Option<Oid>,
    id: Option<Uuid>,
    field: Option<&str>,
    value: Option<JsonbArgument>,
) {
    operate(c"ring.set_add", table, id, field, on_element(ElementChange::Add, value));
}

#[pg_extern]
fn set_remove(
    table: Option<Oid>,
    id: Option<Uuid>,
    field: Option<&str>,
    value: Option<JsonbArgument>,
) {
    operate(c"ring.set_remove", table, id, field, on_element(ElementChange::Remove, value));
}

#[pg_extern]
fn list_append(
    table: Option<Oid>,
    id: Option<Uuid>,
    field: Option<&str>,
    value: Option<JsonbArgument>,
) {
    operate(c"ring.list_append", table, id, field, on_element(ElementChange::Append, value));
}

fn on_element(change: fn(String) -> ElementChange, value: Option<JsonbArgument>) -> Operation {
    // The value will be two levels deep: in an array, in the document.
    let value = required(value, "value").to_text(2);
    Operation::Elements(vec![change(
        value.unwrap_or_else(|flaw| document::refuse(&flaw, "the document with this value")),
    )])
}

fn operate(
    call: &CStr,
    table: Option<Oid>,
    id: Option<Uuid>,
    field: Option<&str>,
    operation: Operation,
) {
    let collection = writable(call, table, Update);
    let (key, field) = (collection.key_of(required(id, "id")), required(field, "field"));
    jsonb_size::check_string(field).unwrap_or_else(|flaw| document::refuse(&flaw, "field"));
    let level = settings::write_level();
    let edit = Edit { operations: [(field.into(), operation)].into(), ..Edit::default() };
    locks::lock_row(&collection, key, LockMode::Operate, level);
    document::edit(&collection, key, level, async |editor| editor.call(edit).await).or_raise();
}

/// Returns one row with the document and the version to give `put_if`. Both are null if there is no
/// document.
#[pg_extern]
fn get_versioned(
    table: Oid,
    id: Uuid,
) -> TableIterator<'static, (name!(doc, Option<Jsonb>), name!(version, Option<String>))> {
    let (content, version) = versioned(table, id);
    TableIterator::once((content.map(Jsonb), version))
}

#[pg_extern]
fn version(table: Oid, id: Uuid) -> Option<String> {
    versioned(table, id).1
}

fn versioned(table: Oid, id: Uuid) -> (Option<Json>, Option<String>) {
    let collection = readable(table);
    let (key, level) = (collection.key_of(id), settings::read_level());
    host::read(async |host| target(host, &collection, key, level).get_versioned().await).or_raise()
}

/// Writes the document if its version is still `expected`. With no `ttl`, a document that the
/// transaction sees keeps its expiry.
#[pg_extern]
fn put_if(
    table: Option<Oid>,
    id: Option<Uuid>,
    doc: Option<JsonbArgument>,
    expected: Option<String>,
    ttl: Option<Interval>,
) -> Uuid {
    let (collection, new) = new_document(c"ring.put_if", table, Some(required(id, "id")), doc, ttl);
    // Success or failure reveals what is stored, so the caller needs `SELECT` too.
    table.inspect(|&table| access::require(table, Select));
    let (key, level, keeps_expiry) = (new.key, settings::write_level(), ttl.is_none());
    let put = PutIf { body: new.body, expected, keeps_expiry };
    if !catalog::current().cluster.has_locks() {
        put_at_commit_if(&collection, key, level, put);
        return sql_id(key.id);
    }
    locks::with_locker(collection.id, Waiting::Wait, |mut locker| {
        document::edit(&collection, key, level, async |editor| {
            editor.put_if(&mut locker, put).await
        })
    })
    .or_raise();
    sql_id(key.id)
}

/// `put_if` at feature level 1. With no locks, a transaction holds one condition at most, which its
/// commit decides by Paxos among that document's replicas.
fn put_at_commit_if(collection: &Found, key: Key, level: Level, put: PutIf) {
    let PutIf { mut body, expected, keeps_expiry } = put;
    let condition = Condition { collection: collection.id, key, expected };
    match WRITES.with_borrow(|writes| writes.condition().cloned()) {
        Some(earlier) if (earlier.collection, earlier.key) != (collection.id, key) => {
            unsupported("a transaction can use put_if on only one document")
                .detail("That limit ends once every node is upgraded.")
                .hint("Commit the first before the second.")
                .raise()
        }
        Some(earlier) if earlier != condition => UserError::from(Error::ConditionFailed {
            collection: collection.name.clone(),
            id: key.id,
            complaint: "cannot have both versions that this transaction expects",
        })
        .raise(),
        _ => {}
    }
    let mut kept = None;
    if keeps_expiry {
        let pending = transaction::pending(collection.id, key);
        match (KeptExpiry::after(pending, os::wall_clock()), &condition.expected) {
            (KeptExpiry::Own(at), _) => body.expires_at = at,
            (KeptExpiry::Committed, Some(expected)) => {
                let read = async |host: &_| {
                    target(host, collection, key, level).expiry_of_version(expected).await
                };
                body.expires_at = host::run(read).or_raise();
                kept = Some(body.expires_at);
            }
            (KeptExpiry::Committed | KeptExpiry::None, _) => {}
        }
    }
    transaction::record(collection.id, key, &PendingChange::Put(body), level, None);
    WRITES.with_borrow_mut(|writes| {
        writes.require(condition);
        kept.inspect(|&at| writes.keep_expiry(at));
    });
}
