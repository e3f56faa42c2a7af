//! Changes to the cluster's state, which the maintenance worker makes outside the caller's transaction.

use std::ffi::CStr;
use std::panic::AssertUnwindSafe;

use pgrx::PgSqlErrorCode::{
    ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, ERRCODE_QUERY_CANCELED,
    ERRCODE_T_R_STATEMENT_COMPLETION_UNKNOWN,
};
use pgrx::PgTryBuilder;
use ring_core::cluster::error::{Error, MembershipError};
use ring_core::cluster::state::Cluster;
use ring_core::control::changes;
use ring_core::protocol::report::MoveProgress;

use super::host::{self, PROPOSED, PgHost};
use super::transaction::CREATED_EXTENSION;
use crate::pg;
use crate::runtime::error::{self, OrRaise, UserError};
use crate::storage::{catalog, refusals};

pub fn check_can_change(call: &CStr) {
    pg::xact::refuse_if_read_only(call);
    refusals::refuse_if_standalone();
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

/// [`change`], once no other change of placement is running. This node's other sessions may change
/// the state between its tries.
pub fn change_in_turn<T>(call: &CStr, begin: impl AsyncFn(&PgHost) -> Result<T, Error>) -> T {
    let tell = |busy: &Error| pgrx::notice!("waiting, because {busy}");
    host::run(async |host| changes::in_turn(host, async || change(call, &begin), tell).await)
        .or_raise()
}

/// Waits for a change of placement to get as far as `is_over` says. It goes on if this is cancelled.
pub fn follow(is_over: impl Fn(&Cluster) -> bool) {
    let tell = |MoveProgress { job, done, total }| {
        pgrx::notice!("job {job} has copied {done} of {total} slots")
    };
    host::run(async |host| changes::follow(host, is_over, tell).await).or_raise();
}

/// As [`follow`], until the job's target has taken effect.
pub fn await_switch(job: u64) {
    follow(|cluster| cluster.change_of(job).is_none_or(|change| change.target.is_none()));
    if catalog::current().cluster.change_of(job).is_some_and(|change| change.is_cancelled) {
        UserError::from(Error::from(MembershipError::Cancelled(job))).raise();
    }
}
