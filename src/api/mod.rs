//! The SQL functions. Their declarations are in `sql/`, and must match these signatures.

mod address;
mod cluster;
mod collections;
mod documents;
mod inspect;
mod peer;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_sys::Oid;
use ring_core::placement::Key;
use ring_core::state::CollectionId;

use crate::error::{self, bad_argument};
use crate::pg;
use crate::pg::role::Privilege;
use crate::session::host::{self, PgHost};
use crate::session::transaction::CREATED_EXTENSION;
use crate::store::catalog;

/// The collection behind a `regclass` argument, once the caller is known to have the privileges.
fn collection_for(table: Oid, privileges: &[Privilege]) -> CollectionId {
    let collection = catalog::collection_behind(table);
    privileges.iter().for_each(|&privilege| pg::role::require(table, privilege));
    collection
}

/// A strict function would answer a null by silently writing nothing.
fn required<T>(value: Option<T>, name: &str) -> T {
    value.unwrap_or_else(|| bad_argument(format!("{name} must not be null")).raise())
}

fn key_of(id: pgrx::Uuid) -> Key {
    Key::of(uuid::Uuid::from_bytes(*id.as_bytes()))
}

fn sql_id(id: uuid::Uuid) -> pgrx::Uuid {
    pgrx::Uuid::from_bytes(id.into_bytes())
}

/// For calls that change the cluster's state, which the keeper does outside this transaction.
fn change_cluster<T>(call: &std::ffi::CStr, change: impl AsyncFnOnce(&PgHost) -> T) -> T {
    pg::xact::refuse_if_read_only(call);
    if CREATED_EXTENSION.get() {
        error::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "CREATE EXTENSION pg_ring is not committed yet",
        )
        .hint("Commit it, and make this call in a later transaction.")
        .raise();
    }
    pg::lock::one_change_at_a_time(|| host::run(change))
}
