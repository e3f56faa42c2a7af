//! Changes to the cluster's state, which the keeper makes outside the caller's transaction.

use std::ffi::CStr;
use std::panic::AssertUnwindSafe;

use pgrx::PgSqlErrorCode::{
    ERRCODE_ACTIVE_SQL_TRANSACTION, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
    ERRCODE_QUERY_CANCELED, ERRCODE_T_R_STATEMENT_COMPLETION_UNKNOWN,
};
use pgrx::PgTryBuilder;

use super::host::{self, PROPOSED, PgHost};
use super::transaction::CREATED_EXTENSION;
use crate::{error, pg};

pub fn check_can_change(call: &CStr) {
    pg::xact::refuse_if_read_only(call);
    if CREATED_EXTENSION.get() {
        error::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "CREATE EXTENSION pg_ring is not committed yet",
        )
        .hint("Commit it, and make this call in a later transaction.")
        .raise();
    }
}

pub fn change<T>(call: &CStr, change: impl AsyncFnOnce(&PgHost) -> T) -> T {
    check_can_change(call);
    PROPOSED.set(false);
    PgTryBuilder::new(AssertUnwindSafe(|| pg::lock::one_change_at_a_time(|| host::run(change))))
        .catch_when(ERRCODE_QUERY_CANCELED, |cancel| {
            if !PROPOSED.get() {
                cancel.rethrow();
            }
            error::new(
                ERRCODE_T_R_STATEMENT_COMPLETION_UNKNOWN,
                "the outcome is unknown: the call was cancelled after it had proposed its change",
            )
            .hint("It may or may not have taken effect, and is safe to repeat.")
            .raise()
        })
        .execute()
}

/// For changes that destroy or rewrite documents.
pub fn refuse_in_block(what: &str) {
    if pg::xact::is_in_block() {
        error::new(
            ERRCODE_ACTIVE_SQL_TRANSACTION,
            format!("{what} cannot run inside a transaction block"),
        )
        .detail("It takes effect at once, and ROLLBACK would not bring the documents back.")
        .raise();
    }
}
