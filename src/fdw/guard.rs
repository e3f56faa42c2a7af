//! Tells whoever tries `CREATE INDEX` on a collection what to use instead.
//!
//! `sql/31-guard.sql` guards all other DDL, but Postgres refuses this one before an event trigger in
//! SQL can learn its table. One in C would fail every `CREATE INDEX` while we are not preloaded.

use std::ptr::null_mut;
use std::sync::OnceLock;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, NodeTag, Oid};

use crate::error::unsupported;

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
            unsupported("CREATE INDEX cannot index a collection")
                .hint("Use ring.create_index, which builds the index on every node.")
                .raise();
        }
    }
}

/// Asks only Postgres's own catalogs, since this runs in databases without the extension too.
unsafe fn is_collection(name: *const pg_sys::RangeVar) -> bool {
    // SAFETY: callers pass a live name, in a transaction. The rest are catalog look-ups.
    unsafe {
        let (lock, flags) = (pg_sys::NoLock as _, pg_sys::RVROption::RVR_MISSING_OK);
        let table = pg_sys::RangeVarGetRelidExtended(name, lock, flags, None, null_mut());
        table != Oid::INVALID
            && pg_sys::get_rel_relkind(table) as u8 == pg_sys::RELKIND_FOREIGN_TABLE
            && (*pg_sys::GetForeignTable(table)).serverid
                == pg_sys::get_foreign_server_oid(c"pg_ring".as_ptr(), true)
    }
}
