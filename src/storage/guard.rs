//! Keeps statements from writing pg_ring's own tables, unless they run as their owner or a
//! superuser. `_PG_init` installs it.
//!
//! No grant opens those tables, but members of `pg_write_all_data` need none. Peers believe what a
//! node stores, so one such write could spoil every replica, or the cluster state.

use pgrx::PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE;
use pgrx::pg_sys::Oid;

use super::catalog;
use crate::pg::{self, role};
use crate::runtime::error;

pub fn on_write(table: Oid, writer: Oid) {
    if pg::catalog::is_in_schema(table, c"ring_store")
        && !role::is_owned_by(table, writer)
        && catalog::node_table().is_some()
    {
        error::new(
            ERRCODE_INSUFFICIENT_PRIVILEGE,
            "permission denied to write in schema ring_store",
        )
        .detail("Its tables hold this node's copies and state, which only pg_ring may change.")
        .hint("Write to the collection instead.")
        .raise();
    }
}
