//! Refuses an index that no query could use. Unless a node stores the whole collection, and so has
//! local plans, only replicas search indexes, and one must be on what they can be sent.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, IndexElem, IndexStmt, LOCKMODE, Node, Oid};
use ring_core::admin::health::UnusableIndex;
use ring_core::cluster::state::{Collection, Index, IndexDefinition};
use ring_core::document::identity::Identity;
use ring_core::query::filter::Filter;

use super::pushdown::Translation;
use super::quals::Finder;
use crate::pg::lock::{self, Mode};
use crate::pg::nodes::{constant_value, items};
use crate::pg::{ddl, spi, xact};
use crate::runtime::error::unsupported;
use crate::storage::catalog;
use crate::txn::declarations;

/// Postgres has accepted `definition` for a table with the collection's `id` and `doc`.
pub fn check(table: Oid, collection: &Collection, definition: &str) {
    let copies = declarations::as_declared(collection).definition.copies;
    if declarations::with_state(|state| state.layout.has_whole_copy(&copies)) {
        return;
    }
    if let Some(flaw) = flaw(table, &collection.definition.identity, definition) {
        unsupported(format!("no query could use this index: {flaw}"))
            .detail(
                "No node stores the whole collection. Replicas evaluate jsonb's operators, comparisons, \
                 simple casts, lower, upper and to_tsvector, on one top-level field.",
            )
            .hint(
                "Store the computed value in a field of its own, and index that, as in \
                 ((doc->>'name')). Or give the collection as many replicas as there are nodes.",
            )
            .raise();
    }
}

/// Those that 0.1.0 has accepted, or that were declared while a node stored the whole collection. A
/// table that a command has to itself is passed over, and so is an index that this server cannot
/// parse, since its job reports that.
pub fn unusable() -> Vec<UnusableIndex> {
    let (catalog, mut found) = (catalog::current(), Vec::new());
    let is_spread = |it: &Collection| !catalog.cluster.layout.has_whole_copy(&it.definition.copies);
    let indexed = catalog.cluster.users_collections().filter(|it| !it.indexes.is_empty());
    for collection in indexed.filter(|it| is_spread(it)) {
        let Some(table) = catalog.table_of(collection.id) else { continue };
        for Index { name, definition: IndexDefinition { columns, predicate }, .. } in
            &collection.indexes
        {
            let text =
                predicate.as_ref().map_or(columns.clone(), |it| format!("{columns} WHERE {it}"));
            let examine = || {
                let may_parse = !ddl::ends_statement_or_names_schema(&text)
                    && lock::try_table(table, Mode::AccessShare);
                may_parse.then(|| flaw(table, &collection.definition.identity, &text))?
            };
            if let Ok(Some(flaw)) = xact::catching_data_errors(|| lock::briefly(examine)) {
                found.push(UnusableIndex { collection: collection.id, name: name.clone(), flaw });
            }
        }
    }
    found
}

fn flaw(table: Oid, identity: &Identity, definition: &str) -> Option<String> {
    // SAFETY: the statement is parsed for this collection, and is used within its memory context.
    spi::under_own_settings(|| unsafe { flaw_of(parse(table, definition), identity) })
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
                // A stored definition has `token` in the place of a partition's fields.
                let is_token = !column.name.is_null() && CStr::from_ptr(column.name) == c"token";
                is_gin || is_partial || position > 0 || is_token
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
        ddl::extensions::resolve((*parsed).stmt.cast());
        pg_sys::LockRelationOid(table, lock);
        let index = pg_sys::ffi::pg_guard_ffi_boundary(|| {
            transformIndexStmt(table, (*parsed).stmt.cast(), sql.as_ptr())
        });
        pg_sys::UnlockRelationOid(table, lock);
        &*index
    }
}
