//! Keeps statements from writing pg_ring's own tables, unless they run as their owner or a
//! superuser, and has [`access`] check their use of collections. `_PG_init` installs it.
//!
//! No grant opens those tables, but members of `pg_write_all_data` need none. Peers believe what a
//! node stores, so one such write could spoil every replica, or the cluster state.

use pgrx::PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE;
use pgrx::pg_sys::Oid;

use super::{access, catalog};
use crate::pg;
use crate::pg::role::{self, Privilege};
use crate::runtime::error;

pub fn on_use(table: Oid, role: Oid, privilege: Privilege) {
    access::on_use(table, role, privilege);
    if !matches!(privilege, Privilege::Select)
        && pg::catalog::is_in_schema(table, c"ring_store")
        && !role::is_owned_by(table, role)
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
