//! The SQL functions. Their declarations are in `sql/`, and must match these signatures.

mod address;
mod cluster;
mod collections;
mod documents;
mod grants;
mod indexes;
mod inspect;
mod peer;

use std::time::Duration;

use pgrx::datum::Interval;
use pgrx::pg_sys::Oid;
use ring_core::error::Error;

use crate::error::{Report, bad_argument, required};
use crate::pg;
use crate::pg::role::Privilege;
use crate::store::catalog::{self, Found};

/// The collection behind a `regclass` argument, once the caller is known to have the privileges.
fn collection_for(table: Oid, privileges: &[Privilege]) -> Found {
    let collection = catalog::collection_behind(table);
    privileges.iter().for_each(|&privilege| pg::role::require(table, privilege));
    collection
}

fn owned_collection(table: Option<Oid>) -> Found {
    let table = required(table, "the collection");
    let collection = catalog::collection_behind(table);
    if !pg::role::owns(table) {
        Report::from(Error::NotOwner(collection.name.clone())).raise();
    }
    collection
}

fn duration(timeout: Option<Interval>) -> Duration {
    let micros = required(timeout, "timeout").as_micros();
    if micros < 0 {
        bad_argument("timeout must not be negative").raise();
    }
    Duration::from_micros(micros.try_into().unwrap_or(u64::MAX))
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
