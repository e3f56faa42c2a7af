//! Refuses two commands that `sql/31-guard.sql` cannot: `CREATE INDEX` on a collection, and a plain
//! `DROP EXTENSION` on a member.
//!
//! The first may commit part of its work before an event trigger hears of it, and the second drops the
//! triggers.

pub mod commands;
pub mod privileges;

use std::ffi::CStr;
use std::sync::OnceLock;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, NodeTag};

use crate::pg::{self, nodes};
use crate::runtime::error::{self, unsupported};
use crate::storage::catalog;

static EARLIER_HOOK: OnceLock<pg_sys::post_parse_analyze_hook_type> = OnceLock::new();

pub fn install() {
    // SAFETY: the process has one thread, and the hook lives as long as it does.
    EARLIER_HOOK.get_or_init(|| unsafe {
        (&raw mut pg_sys::post_parse_analyze_hook).replace(Some(after_analysis))
    });
}

#[pg_guard]
unsafe extern "C-unwind" fn after_analysis(
    parser: *mut pg_sys::ParseState,
    query: *mut pg_sys::Query,
    jumble: *mut pg_sys::JumbleState,
) {
    // SAFETY: the earlier hook gets what Postgres gave us, and may raise an error. The statement is
    // cast only to the type that its tag names.
    unsafe {
        if let Some(&Some(earlier)) = EARLIER_HOOK.get() {
            pg_sys::ffi::pg_guard_ffi_boundary(|| earlier(parser, query, jumble));
        }
        let statement = (*query).utilityStmt;
        if pgrx::is_a(statement, NodeTag::T_IndexStmt)
            && is_collection((*statement.cast::<pg_sys::IndexStmt>()).relation)
        {
            refuse_index();
        }
        if pgrx::is_a(statement, NodeTag::T_DropStmt) && drops_us_plainly(&*statement.cast()) {
            refuse_on_member();
        }
    }
}

pub fn refuse_index() -> ! {
    unsupported("CREATE INDEX cannot index a collection")
        .hint("Use ring.create_index, which builds the index on every node.")
        .raise()
}

fn drops_us_plainly(statement: &pg_sys::DropStmt) -> bool {
    // SAFETY: the objects of a DROP EXTENSION are a list of strings, which live as long as it does.
    let names_us = || unsafe {
        let names = nodes::items::<pg_sys::String>(statement.objects);
        names.into_iter().any(|name| CStr::from_ptr((*name).sval) == c"pg_ring")
    };
    statement.removeType == pg_sys::ObjectType::OBJECT_EXTENSION
        && statement.behavior == pg_sys::DropBehavior::DROP_RESTRICT
        && names_us()
}

/// Without collections nothing depends on the extension, so `pg_restore --clean` would take a member
/// out of its cluster unnoticed.
fn refuse_on_member() {
    let cluster = catalog::node_table().map(|_| catalog::current().cluster.clone());
    if cluster.is_some_and(|it| !it.is_alone() && it.check_member().is_ok()) {
        error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "this node is a member of a cluster")
            .hint("Call ring.leave() first. With CASCADE, the other nodes see a lost disk.")
            .raise();
    }
}

/// Asks only Postgres's own catalogs, since this runs in databases without the extension too.
unsafe fn is_collection(name: *const pg_sys::RangeVar) -> bool {
    // SAFETY: callers pass a live name, in a transaction.
    pg::catalog::is_ring_table(unsafe { privileges::table_named(name) })
}
