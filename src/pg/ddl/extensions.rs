//! Lets an index definition use the operator classes and base types that extensions bring, as those of
//! `pg_trgm` and pgvector. Only a superuser can make either, so no user's code gets into an index.
//!
//! A definition names no schema, and is read with only `pg_catalog` on the search path, where no user can
//! put a function. So such names are looked up here, in whichever schema this node has them.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, IndexElem, IndexStmt, List, Node, NodeTag, Oid, PlannedStmt};
use pgrx::{is_a, pg_guard};

use crate::pg::nodes::{copy_of, items, new_node};
use crate::pg::{c_string, copy_c_string, spi};

/// Returns a `CREATE INDEX` with its names resolved, if it is on a table of pg_ring's.
///
/// # Safety
/// The command is a live `CREATE INDEX`.
#[pg_guard]
pub unsafe extern "C-unwind" fn resolved_if_ours(planned: *mut PlannedStmt) -> *mut PlannedStmt {
    // SAFETY: the caller's promise. Only a copy is changed.
    unsafe {
        let command = (*planned).utilityStmt.cast::<IndexStmt>();
        let Some(table) = (*command).relation.as_ref() else { return planned };
        if copy_c_string(table.schemaname).as_deref() != Some("ring_store")
            && CStr::from_ptr(table.relname) != c"pg_ring_trial"
        {
            return planned;
        }
        let command = copy_of(command);
        resolve(command);
        new_node(PlannedStmt { utilityStmt: command.cast(), ..*planned })
    }
}

/// # Safety
/// The statement is live, and has not been analyzed.
pub unsafe fn resolve(index: *mut IndexStmt) {
    // SAFETY: the caller's promise, and the walker gets the flag that it expects.
    unsafe {
        let (method, mut has_changed) = (copy_c_string((*index).accessMethod), false);
        resolve_types((*index).whereClause, (&raw mut has_changed).cast());
        for column in items::<IndexElem>((*index).indexParams) {
            resolve_types((*column).expr, (&raw mut has_changed).cast());
            // Postgres would otherwise name the column after a type whose name is gone.
            if has_changed && !(*column).expr.is_null() {
                (*column).indexcolname = pg_sys::pstrdup(c"expr".as_ptr());
            }
            let class = sole_name((*column).opclass).zip(method.as_deref());
            if let Some(schema) = class.and_then(|(name, method)| schema_of_class(&name, method)) {
                let schema = pg_sys::makeString(pg_sys::pstrdup(c_string(&schema).as_ptr()));
                (*column).opclass = pg_sys::lcons(schema.cast(), (*column).opclass);
            }
        }
    }
}

/// A type is given by its id, since a name could lead to a user's domain a moment later.
#[pg_guard]
unsafe extern "C-unwind" fn resolve_types(node: *mut Node, has_changed: *mut c_void) -> bool {
    // SAFETY: the node is null or live, and is cast only to the type that its tag names.
    unsafe {
        if is_a(node, NodeTag::T_TypeName) {
            let named = &mut *node.cast::<pg_sys::TypeName>();
            if let Some(name) = sole_name(named.names).filter(|_| named.arrayBounds.is_null())
                && pg_sys::TypenameGetTypid(c_string(&name).as_ptr()) == Oid::INVALID
                && let Some(id) = base_type(&name)
            {
                (named.names, named.typeOid) = (null_mut(), id);
                *has_changed.cast() = true;
            }
        }
        !node.is_null()
            && pg_sys::raw_expression_tree_walker(node, Some(resolve_types), has_changed)
    }
}

unsafe fn sole_name(names: *mut List) -> Option<String> {
    // SAFETY: callers pass null or a list of strings.
    unsafe {
        let [name] = items::<pg_sys::String>(names)[..] else { return None };
        copy_c_string((*name).sval)
    }
}

/// Built-in objects have the lowest ids.
fn schema_of_class(name: &str, method: &str) -> Option<String> {
    let sql =
        "SELECT nspname::text FROM pg_opclass class JOIN pg_am method ON method.oid = opcmethod
               JOIN pg_namespace namespace ON namespace.oid = opcnamespace
               WHERE opcname = $1 AND amname = $2 ORDER BY class.oid LIMIT 1";
    spi::rows(sql, (name, method), |row| row.get(1)).pop()
}

/// The array of a user's domain counts as a base type too.
fn base_type(name: &str) -> Option<Oid> {
    let sql = "SELECT oid FROM pg_type WHERE typname = $1 AND typtype = 'b' AND typcategory <> 'A'
               ORDER BY oid LIMIT 1";
    spi::rows(sql, (name,), |row| row.get(1)).pop()
}
