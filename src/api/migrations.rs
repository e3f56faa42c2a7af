//! `ring.migrate`, which starts a migration. The functions in `jobs` follow and cancel it.
//!
//! A rollback cannot bring back rewritten documents, so any call but a dry run must be its whole
//! transaction.

use pgrx::PgSqlErrorCode::ERRCODE_ACTIVE_SQL_TRANSACTION;
use pgrx::pg_extern;
use pgrx::pg_sys::Oid;
use ring_core::control::migrations;
use ring_core::protocol::jobs::Assignment;

use super::owned_collection;
use crate::pg::{os, role, statement};
use crate::runtime::error::{self, OrRaise, bad_argument, required};
use crate::txn::{cluster, declarations, expression};

const LONGEST_EXPRESSION: usize = 1 << 20;

#[pg_extern]
fn migrate(
    table: Option<Oid>,
    expression: Option<String>,
    filter: Option<String>,
    dry_run: Option<bool>,
    again: Option<bool>,
) -> i64 {
    declarations::prepare(c"ring.migrate");
    let (collection, again) = (owned_collection(table), required(again, "again"));
    let assignment = Assignment {
        ticket: os::random(),
        origin: collection.origin,
        expression: required(expression, "expression"),
        filter,
        dry_run: required(dry_run, "dry_run"),
        role: role::current().to_u32(),
        settings: expression::current_settings(),
    };
    if !assignment.dry_run && !statement::is_only_a_call_of("migrate") {
        error::new(
            ERRCODE_ACTIVE_SQL_TRANSACTION,
            "ring.migrate cannot run inside a transaction block, a function or a larger statement",
        )
        .detail("It begins to rewrite documents at once, and a failure would not bring them back.")
        .hint("Send SELECT ring.migrate(...) by itself, in autocommit. ring.await_job may be around it.")
        .raise();
    }
    if assignment.expression.len() + assignment.filter.as_ref().map_or(0, String::len)
        > LONGEST_EXPRESSION
    {
        bad_argument("a migration's expression and filter must have at most 1 MB").raise();
    }
    expression::check(&assignment);
    let started = cluster::change(c"ring.migrate", async |host| {
        migrations::start(host, &assignment, again).await
    });
    let started = started.or_raise();
    if started.ticket != assignment.ticket {
        pgrx::notice!(
            "this migration is job {} already, skipping: again => true runs it anew",
            started.job
        );
    }
    started.job as i64
}
