//! Refuses an index that no query could use. Only replicas search indexes, so one must be on what
//! they can be sent.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, IndexElem, IndexStmt, LOCKMODE, Node, Oid};
use ring_core::document::identity::Identity;
use ring_core::query::filter::Filter;

use super::nodes::{constant_value, items};
use super::pushdown::Translation;
use super::quals::Finder;
use crate::pg::spi;
use crate::runtime::error::unsupported;

/// Postgres has accepted `definition` for a table with the collection's `id` and `doc`.
pub fn check(table: Oid, identity: &Identity, definition: &str) {
    // SAFETY: the statement is parsed for this collection, and is used within its memory context.
    let flaw = spi::under_own_settings(|| unsafe { flaw_of(parse(table, definition), identity) });
    if let Some(flaw) = flaw {
        unsupported(format!("no query could use this index: {flaw}"))
            .detail(
                "Replicas evaluate jsonb's operators, comparisons and simple casts on one top-level \
                 field, and no function calls.",
            )
            .hint("Store the computed value in a field of its own, and index that, as in ((doc->>'name')).")
            .raise();
    }
}

unsafe fn flaw_of(index: &IndexStmt, identity: &Identity) -> Option<String> {
    // SAFETY: the statement's parts are live, and its variables are those of relation 1. The finder
    // asks for nothing else of the relation, and needs a planner only for the placeholders of joins.
    unsafe {
        let mut relation = pg_sys::RelOptInfo { relid: 1, ..Default::default() };
        let finder = Finder::new(null_mut(), &raw mut relation, identity);
        let filter = |expression: *mut Node| {
            let simplified = pg_sys::expression_planner(expression.cast());
            let Translation { template, values, .. } =
                Translation::of(&finder, simplified.cast()).filter(|it| !it.is_respelt)?;
            template.fill_in(&mut values.into_iter().map(|value| constant_value(value)))
        };
        let is_partial = !index.whereClause.is_null();
        if is_partial && Filter::candidates(Vec::from_iter(filter(index.whereClause))).len() != 1 {
            return Some("its condition cannot be sent to replicas".into());
        }
        let is_gin = CStr::from_ptr(index.accessMethod) == c"gin";
        let is_searched = |position: usize, column: &IndexElem| {
            if column.expr.is_null() || pgrx::is_a(column.expr, pg_sys::NodeTag::T_Var) {
                // Of a whole column, only `doc` in GIN is searched. Elsewhere one does no harm.
                is_gin || is_partial || position > 0
            } else {
                filter(column.expr).is_some_and(|filter| filter.is_of_one_field())
            }
        };
        let mut columns = items::<IndexElem>(index.indexParams).into_iter().enumerate();
        let (position, _) = columns.find(|&(position, column)| !is_searched(position, &*column))?;
        Some(format!("no condition on its column {} can be sent to replicas", position + 1))
    }
}

/// The result lives in the current memory context.
unsafe fn parse<'a>(table: Oid, definition: &str) -> &'a IndexStmt {
    unsafe extern "C-unwind" {
        fn transformIndexStmt(
            table: Oid,
            statement: *mut IndexStmt,
            text: *const c_char,
        ) -> *mut IndexStmt;
    }
    let sql = CString::new(format!("CREATE INDEX ON collection {definition}")).unwrap_or_default();
    let lock = pg_sys::AccessShareLock as LOCKMODE;
    // SAFETY: the text has no semicolon, so it is that one statement. The table is locked while it is open.
    unsafe {
        let parsed = items::<pg_sys::RawStmt>(pg_sys::pg_parse_query(sql.as_ptr()))[0];
        pg_sys::LockRelationOid(table, lock);
        let index = pg_sys::ffi::pg_guard_ffi_boundary(|| {
            transformIndexStmt(table, (*parsed).stmt.cast(), sql.as_ptr())
        });
        pg_sys::UnlockRelationOid(table, lock);
        &*index
    }
}
