//! Changes to the cluster's state, which the keeper makes outside the caller's transaction.

use std::ffi::CStr;

use pgrx::PgSqlErrorCode::{ERRCODE_ACTIVE_SQL_TRANSACTION, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE};

use super::host::{self, PgHost};
use super::transaction::CREATED_EXTENSION;
use crate::{error, pg};

pub fn change<T>(call: &CStr, change: impl AsyncFnOnce(&PgHost) -> T) -> T {
    pg::xact::refuse_if_read_only(call);
    if CREATED_EXTENSION.get() {
        error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "CREATE EXTENSION pg_ring is not committed yet")
            .hint("Commit it, and make this call in a later transaction.")
            .raise();
    }
    pg::lock::one_change_at_a_time(|| host::run(change))
}

/// For changes that destroy documents.
pub fn refuse_in_block(what: &str) {
    if pg::xact::is_in_block() {
        error::new(ERRCODE_ACTIVE_SQL_TRANSACTION, format!("{what} cannot run inside a transaction block"))
            .detail("It takes effect at once, and ROLLBACK would not bring the documents back.")
            .raise();
    }
}
