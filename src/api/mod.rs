//! The SQL functions. Their declarations are in `sql/`, and must match these signatures.

mod address;
mod cluster;
mod collections;
mod documents;
mod inspect;
mod peer;

use pgrx::pg_sys::Oid;

use crate::pg;
use crate::pg::role::Privilege;
use crate::store::catalog::{self, Found};

/// The collection behind a `regclass` argument, once the caller is known to have the privileges.
fn collection_for(table: Oid, privileges: &[Privilege]) -> Found {
    let collection = catalog::collection_behind(table);
    privileges.iter().for_each(|&privilege| pg::role::require(table, privilege));
    collection
}
