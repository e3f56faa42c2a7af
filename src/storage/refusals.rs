//! Refuses work on a server that has a node's disk but must not act as that node: a standby, a
//! server whose library and schema are of different releases, or one with `ring.standalone` on.
//! Loading the catalog, writing and serving a peer each check here first.

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use crate::pg::{self, spi};
use crate::runtime::{RELEASE, error, settings};

/// A standby may lack writes that its node has acknowledged, and has no workers to ask other nodes.
pub fn refuse_in_recovery() {
    if pg::xact::is_in_recovery() {
        error::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "pg_ring cannot be used during recovery",
        )
        .hint("Connect to a node that is not a standby.")
        .raise();
    }
}

/// The library's SQL and function signatures fit one release's schema, and would misread another's.
pub(super) fn refuse_if_of_another_release() {
    let sql = "SELECT extversion FROM pg_extension WHERE extname = 'pg_ring'";
    let installed: String = spi::query(sql, (), |rows| rows[0].get(1));
    if installed != RELEASE {
        let message = format!(
            "extension pg_ring is at version {installed} in this database, and the server has loaded {RELEASE}"
        );
        error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .hint(
                "If the server's is later, run ALTER EXTENSION pg_ring UPDATE. Otherwise install \
                 the database's version, and restart the server.",
            )
            .raise();
    }
}

/// Refuses writes and peers' requests under `ring.standalone`, so that a backup that is being
/// inspected stays unchanged.
pub fn refuse_if_standalone() {
    if settings::is_standalone() {
        error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "ring.standalone is on")
            .detail("The node only reads its own copies, for its own clients.")
            .hint("Turn it off, and restart the server.")
            .raise();
    }
}
