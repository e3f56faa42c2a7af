//! The SQL functions. Their declarations are in `sql/`, and must match these signatures.

mod address;
mod cluster;
mod collections;
mod conflicts;
mod documents;
mod dump;
mod grants;
mod indexes;
mod inspect;
mod intervals;
mod jobs;
mod maintenance;
mod migrations;
mod peer;
mod references;
mod restore;
mod sweep_log;
mod watch;

use pgrx::PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE;
use pgrx::pg_sys::Oid;
use ring_core::cluster::error::Error;

use crate::pg;
use crate::pg::role::Privilege;
use crate::runtime::error::{self, UserError, bad_argument, required};
use crate::storage::catalog::{self, Found};
use crate::txn::{document, rights};
use intervals::{duration, interval, micros, time_to_live};

/// The collection behind a `regclass` argument, once the caller is known to have the privileges.
fn collection_for(table: Oid, privileges: &[Privilege]) -> Found {
    let collection = catalog::collection_behind(table);
    privileges.iter().for_each(|&privilege| pg::role::require(table, privilege));
    collection
}

/// For a call that reads the collection's documents.
fn readable(table: Oid) -> Found {
    let collection = collection_for(table, &[Privilege::Select]);
    document::refuse_isolated_read();
    collection
}

fn owned_collection(table: Option<Oid>) -> Found {
    let table = required(table, "the collection");
    let collection = catalog::collection_behind(table);
    if !rights::owns(&collection, table) {
        UserError::from(Error::NotOwner(collection.name.clone())).raise();
    }
    collection
}

/// For its owner, or for those who run the cluster.
fn administered_collection(table: Option<Oid>) -> Found {
    match table {
        Some(table) if pg::role::has_privileges_of("ring_admin") => {
            catalog::collection_behind(table)
        }
        _ => owned_collection(table),
    }
}

/// `purpose` completes "must be a member of ring_admin to".
fn require_admin(purpose: &str) {
    if !pg::role::has_privileges_of("ring_admin") {
        let message = format!("must be a member of ring_admin to {purpose}");
        error::new(ERRCODE_INSUFFICIENT_PRIVILEGE, message).raise();
    }
}

/// As long as a name in Postgres can be.
fn short_name<'n>(name: Option<&'n str>, what: &str) -> &'n str {
    const LONGEST: usize = 63;
    let name = required(name, what);
    if !(1..=LONGEST).contains(&name.len()) {
        bad_argument(format!("{what} must have 1 to {LONGEST} bytes")).raise();
    }
    name
}
