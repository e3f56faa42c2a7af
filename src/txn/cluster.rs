//! Proposes changes to the cluster state from a session, and waits for changes of placement. `api`
//! and the declarations call it.
//!
//! The maintenance worker installs a change outside the caller's transaction, so a rollback does
//! not undo it. A cancel that comes after the proposal must therefore be reported as `40003`.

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

/// Raises an error if this transaction cannot change the cluster. `call` names the caller in it.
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

/// Runs `change`, which may propose a new cluster state, while this node's other changes wait.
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

/// Runs [`change`] once no other change of placement is running. This node's other sessions may
/// change the state between the attempts.
pub fn change_in_turn<T>(call: &CStr, begin: impl AsyncFn(&PgHost) -> Result<T, Error>) -> T {
    let tell = |busy: &Error| pgrx::notice!("waiting, because {busy}");
    host::run(async |host| changes::in_turn(host, async || change(call, &begin), tell).await)
        .or_raise()
}

/// Waits until `is_over` holds, and reports the progress of a change of placement in notices.
/// Cancelling the wait does not stop the change.
pub fn follow(is_over: impl Fn(&Cluster) -> bool) {
    let tell = |MoveProgress { job, done, total }| {
        pgrx::notice!("job {job} has copied {done} of {total} slots")
    };
    host::run(async |host| changes::follow(host, is_over, tell).await).or_raise();
}

/// As [`follow`], until the job's new placement has taken effect. Raises an error if the job was
/// cancelled.
pub fn await_switch(job: u64) {
    follow(|cluster| cluster.change_of(job).is_none_or(|change| change.target.is_none()));
    if catalog::current().cluster.change_of(job).is_some_and(|change| change.is_cancelled) {
        UserError::from(Error::from(MembershipError::Cancelled(job))).raise();
    }
}
