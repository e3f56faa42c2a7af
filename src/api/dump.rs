//! Produces the rows that `pg_dump` takes as the data of `ring.dump`: see `sql/65-dump.sql`.
//!
//! A dump holds every collection or fails, so the caller must be allowed to read them all.

use pgrx::PgSqlErrorCode::*;
use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::{name, pg_extern};
use ring_core::admin::dump::take::{self, Dump};
use ring_core::admin::dump::{DumpError, FORMAT};
use ring_core::cluster::error::Error;
use ring_core::cluster::state::Collection;

use crate::pg::os;
use crate::pg::role::{self, Privilege};
use crate::runtime::error::{self, OrRaise, UserError};
use crate::storage::access;
use crate::storage::rights::{self, Discrepancy};
use crate::storage::{self, catalog, pending_restores};
use crate::txn::{host, pg_dump};

/// Streams the dump. `tables` are the tables whose definitions `pg_dump` includes.
#[pg_extern]
fn dump_rows(
    tables: Option<Vec<Option<Oid>>>,
) -> TableIterator<'static, (name!(format, i32), name!(entry, String), name!(doc, Option<String>))>
{
    host::run(async |host| take::catch_up(host).await).map_err(DumpError::from).or_raise();
    let (catalog, defined) = (catalog::current(), tables.unwrap_or_default());
    catalog.refuse_unless_serving();
    // Check again, since collections may have been created after pg_dump chose its tables.
    pg_dump::check();
    if storage::open(pending_restores::exist) {
        error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "a restore is unfinished here")
            .hint("Wait for it, or run it again if it has failed.")
            .raise();
    }
    for collection in catalog.cluster.users_collections() {
        if !role::has_privileges_of("pg_read_all_data") {
            access::require(catalog.require_table(collection), Privilege::Select);
        }
        catalog.table_of(collection.id).inspect(|&table| check_rights(table, collection));
    }
    let has_table = |id| catalog.table_of(id).is_some_and(|it| defined.contains(&Some(it)));
    let mut dump = Dump::new(&catalog.cluster, os::wall_clock(), has_table);
    let rows = std::iter::from_fn(move || host::run(async |host| dump.next(host).await).or_raise());
    TableIterator::new(
        rows.map(|(entry, doc)| (FORMAT, entry.print(), doc.map(|doc| doc.as_str().into()))),
    )
}

/// A restore takes the owner and the privileges from the dumped table, so those must be current.
fn check_rights(table: Oid, collection: &Collection) {
    let Some(discrepancy) = rights::discrepancy(table, collection) else { return };
    let name = &collection.name;
    let (code, message, hint) = match discrepancy {
        Discrepancy::FormerOwner => (
            ERRCODE_OBJECT_IN_USE,
            format!("collection \"{name}\" still has its former owner on this node"),
            "It changes hands once no transaction here uses it. Take the dump again then.",
        ),
        Discrepancy::Revoked(role) => (
            ERRCODE_OBJECT_IN_USE,
            format!(
                "this dump would give role \"{role}\" a revoked privilege on collection \"{name}\""
            ),
            "The revocation had not taken effect on this node when the dump began. Take the dump again.",
        ),
        Discrepancy::MissingRole(role) => (
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!(
                "this dump would lose the rights of role \"{role}\" on collection \"{name}\", since this node lacks that role"
            ),
            "Dump a node that has it, or create it here and wait until ring.health is ok. If it is no longer wanted, use ring.revoke or OWNER TO.",
        ),
    };
    error::new(code, message).hint(hint).raise();
}

impl From<DumpError> for UserError {
    fn from(error: DumpError) -> UserError {
        let (code, hint) = match error {
            DumpError::Cluster(cause @ Error::Unavailable(_)) => {
                return UserError::from(cause).hint(
                    "A dump needs a majority of the nodes, and of every document's replicas. \
                     ring.nodes shows which are down.",
                );
            }
            DumpError::Cluster(cause) => return cause.into(),
            DumpError::MigrationBegan(_) => (ERRCODE_OBJECT_IN_USE, "Take the dump again."),
            DumpError::ClockSkewed => (
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "It could take documents for expired. Correct it, or dump another node.",
            ),
            DumpError::UnknownFormat(_) => (
                ERRCODE_FEATURE_NOT_SUPPORTED,
                "Restore it with the release that made it, or a later one.",
            ),
            DumpError::Damaged(_) => {
                (ERRCODE_DATA_CORRUPTED, "No collection is restored. Look for an earlier error.")
            }
            DumpError::NotNew => (
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "Restore into a new database, and join other nodes to it afterwards.",
            ),
        };
        error::new(code, error).hint(hint)
    }
}
