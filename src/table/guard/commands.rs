//! Refuses the forms of `ALTER TABLE` and `LOCK` that would hold on this node alone. `sql/31-guard.sql`
//! sees a command only after it has run, and by then it may have read or rewritten the whole table.

use std::collections::HashSet;
use std::ffi::CStr;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, AlterTableCmd, AlterTableType, ConstrType, Oid};

use super::privileges::table_named;
use crate::pg::nodes::items;
use crate::pg::{self, catalog::uses_ring};
use crate::runtime::error::unsupported;
use crate::storage::catalog;

#[pg_guard]
pub unsafe extern "C-unwind" fn check_alteration(statement: *mut pg_sys::AlterTableStmt) {
    // SAFETY: callers pass a live statement, whose list holds commands. One that sets an access
    // method has null or a string for it.
    unsafe {
        if pg_sys::IsBinaryUpgrade || !pg::xact::can_query() {
            return;
        }
        let table = table_named((*statement).relation);
        for command in items::<AlterTableCmd>((*statement).cmds) {
            let AlterTableCmd { subtype, name, .. } = *command;
            if uses_ring(table) && !is_allowed(table, &*command) {
                let name =
                    pg::catalog::relation_name(table).map(|it| it.to_string()).unwrap_or_default();
                unsupported(format!("ALTER TABLE would change collection \"{name}\" on this node only"))
                    .hint(
                        "A collection keeps its name and columns, and takes no option, constraint, default, \
                         trigger, rule, policy or inheritance. ring.drop_collection drops it on every node.",
                    )
                    .raise();
            }
            if subtype == AlterTableType::AT_SetAccessMethod
                && !name.is_null()
                && CStr::from_ptr(name) == c"ring"
            {
                unsupported("an ordinary table cannot become a collection")
                    .hint("Call ring.create_collection, and insert the rows.")
                    .raise();
            }
        }
    }
}

/// What changes no result, what reaches every node, and what a restore does.
#[allow(non_upper_case_globals, reason = "the names are Postgres's")]
unsafe fn is_allowed(table: Oid, command: &AlterTableCmd) -> bool {
    use AlterTableType::*;
    match command.subtype {
        AT_ChangeOwner | AT_SetStatistics | AT_SetOptions | AT_ResetOptions | AT_SetStorage
        | AT_SetCompression | AT_EnableTrigAll | AT_DisableTrigAll | AT_EnableTrigUser
        | AT_DisableTrigUser | AT_SetTableSpace => true,
        // SAFETY: callers pass a live command, and this kind has a constraint.
        AT_AddConstraint => unsafe {
            (*command.def.cast::<pg_sys::Constraint>()).contype == ConstrType::CONSTR_PRIMARY
        },
        AT_DropConstraint => catalog::current().collection_of(table).is_none(),
        _ => false,
    }
}

/// The weaker modes only keep out DDL, which is what `pg_dump` takes one for.
#[pg_guard]
pub unsafe extern "C-unwind" fn check_lock(statement: *mut pg_sys::LockStmt) {
    // SAFETY: callers pass a live statement, whose list holds names.
    unsafe {
        if (*statement).mode > pg_sys::ShareUpdateExclusiveLock as i32
            && reaches_collection(
                items((*statement).relations).into_iter().map(|it| table_named(it)).collect(),
            )
        {
            unsupported("LOCK TABLE would keep out only this node's writers of a collection")
                .hint("Lock the rows, or one that stands for them all, with SELECT FOR UPDATE.")
                .raise();
        }
    }
}

/// Locking a view locks the tables under it.
fn reaches_collection(mut relations: Vec<Oid>) -> bool {
    let mut seen = HashSet::new();
    while let Some(relation) = relations.pop() {
        if uses_ring(relation) {
            return true;
        } else if seen.insert(relation) {
            relations.extend(pg::catalog::under_view(relation));
        }
    }
    false
}
