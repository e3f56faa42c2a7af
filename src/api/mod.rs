//! The SQL functions, and the checks on arguments and privileges that they share. Only Postgres
//! calls this top layer, which may use all the others.
//!
//! The functions are declared by hand in `sql/`. A declaration must match the signature here, or
//! the arguments would be read as the wrong types.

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
use crate::storage::access;
use crate::storage::catalog::{self, Found};
use crate::txn::{document, rights};
use intervals::{duration, interval, micros, time_to_live};

/// The collection behind a `regclass` argument, once the caller is known to have the privileges.
fn collection_for(table: Oid, privileges: &[Privilege]) -> Found {
    let collection = catalog::collection_behind(table);
    privileges.iter().for_each(|&privilege| access::require(table, privilege));
    collection
}

/// The collection behind `table`, once the caller is known to be allowed to read its documents.
fn readable(table: Oid) -> Found {
    let collection = collection_for(table, &[Privilege::Select]);
    document::refuse_isolated_read();
    collection
}

/// The collection behind `table`. Raises an error unless the caller owns it.
fn owned_collection(table: Option<Oid>) -> Found {
    let table = required(table, "the collection");
    let collection = catalog::collection_behind(table);
    if !rights::owns(&collection, table) {
        UserError::from(Error::NotOwner(collection.name.clone())).raise();
    }
    collection
}

/// As [`owned_collection`], but members of `ring_admin` are allowed too.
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

/// Checks that a name is given, and fits a Postgres identifier. `what` names the argument.
fn short_name<'n>(name: Option<&'n str>, what: &str) -> &'n str {
    const LONGEST: usize = 63;
    let name = required(name, what);
    if !(1..=LONGEST).contains(&name.len()) {
        bad_argument(format!("{what} must have 1 to {LONGEST} bytes")).raise();
    }
    name
}
