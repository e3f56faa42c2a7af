//! Notices the statements that change who owns a table or may use it. An event trigger would hear
//! of neither `REASSIGN OWNED` nor a role's new name, and is not told what a `GRANT` names.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, GrantTargetType, Node, NodeTag, ObjectType, Oid, RoleSpecType};
use ring_core::cluster::state::Grant;

use crate::pg;
use crate::pg::nodes::items;
use crate::storage::{self, catalog};
use crate::txn::rights::{self, Statement};

pub fn may_change(node: NodeTag) -> bool {
    use NodeTag::{
        T_AlterTableStmt, T_DropOwnedStmt, T_GrantStmt, T_ReassignOwnedStmt, T_RenameStmt,
    };
    matches!(
        node,
        T_GrantStmt | T_AlterTableStmt | T_ReassignOwnedStmt | T_DropOwnedStmt | T_RenameStmt
    )
}

pub struct Run<'a>(pub &'a dyn Fn());

/// Returns whether it ran the statement. It leaves those about no collection, whose errors then pass
/// through no guard.
#[pg_guard]
pub unsafe extern "C-unwind" fn follow(node: *mut Node, run: &Run) -> bool {
    // SAFETY: the node is a live statement, and the boundary turns the next hook's error into a panic.
    unsafe {
        let run = || pg::errors::keeping_fields(|| pg_sys::ffi::pg_guard_ffi_boundary(run.0));
        let is_installing = pg_sys::creating_extension || pg_sys::IsBinaryUpgrade;
        let can_write = pg::xact::can_query() && !pg_sys::XactReadOnly;
        if can_write && let Some(role) = renamed_role(node) {
            rights::check_rename(&text(role));
        }
        let is_users = !is_installing
            && can_write
            && !storage::rights::is_own_work()
            && catalog::node_table().is_some();
        let Some((statement, mut tables)) = is_users.then(|| read(node)).flatten() else {
            return false;
        };
        tables.retain(|&table| pg::catalog::is_ring_table(table));
        if tables.is_empty() {
            return false;
        }
        rights::follow(&statement, tables, run);
        true
    }
}

/// With the tables that it may touch. What does not exist is left for Postgres to complain of.
unsafe fn read(node: *mut Node) -> Option<(Statement, Vec<Oid>)> {
    // SAFETY: callers pass a live statement, which is cast only to the type that its tag names, and
    // whose lists hold what the grammar puts there.
    unsafe {
        let of_roles = |roles: Vec<Oid>| {
            rights::check_rights_have_arrived(&roles);
            (Statement::Roles, storage::rights::tables_of(roles))
        };
        let ids =
            |roles| items(roles).into_iter().map(|it| pg_sys::get_rolespec_oid(it, true)).collect();
        match (*node).type_ {
            NodeTag::T_GrantStmt => read_grant(&*node.cast()),
            NodeTag::T_AlterTableStmt => {
                let statement = &*node.cast::<pg_sys::AlterTableStmt>();
                let mut commands = items::<pg_sys::AlterTableCmd>(statement.cmds).into_iter();
                commands
                    .any(|it| (*it).subtype == pg_sys::AlterTableType::AT_ChangeOwner)
                    .then(|| (Statement::Owner, vec![table_named(statement.relation)]))
            }
            NodeTag::T_ReassignOwnedStmt => {
                Some(of_roles(ids((*node.cast::<pg_sys::ReassignOwnedStmt>()).roles)))
            }
            NodeTag::T_DropOwnedStmt => {
                Some(of_roles(ids((*node.cast::<pg_sys::DropOwnedStmt>()).roles)))
            }
            _ => renamed_role(node).map(|role| of_roles(vec![pg_sys::get_role_oid(role, true)])),
        }
    }
}

/// Its old name, if the statement renames a role.
unsafe fn renamed_role(node: *mut Node) -> Option<*const c_char> {
    // SAFETY: callers pass a live statement, which is cast only to the type that its tag names.
    let rename = unsafe {
        pgrx::is_a(node, NodeTag::T_RenameStmt).then(|| &*node.cast::<pg_sys::RenameStmt>())
    }?;
    (rename.renameType == ObjectType::OBJECT_ROLE).then_some(rename.subname)
}

unsafe fn read_grant(statement: &pg_sys::GrantStmt) -> Option<(Statement, Vec<Oid>)> {
    // SAFETY: as in `read`. The objects are tables' names, or else those of schemas as strings.
    unsafe {
        let in_schemas = || {
            let names = items::<pg_sys::String>(statement.objects).into_iter();
            storage::rights::tables_in(names.map(|name| text((*name).sval)).collect())
        };
        let tables = match statement.objtype {
            ObjectType::OBJECT_SCHEMA if !statement.is_grant => {
                return Some((Statement::SchemaRevoke, in_schemas()));
            }
            ObjectType::OBJECT_TABLE
                if statement.targtype == GrantTargetType::ACL_TARGET_OBJECT =>
            {
                items(statement.objects).into_iter().map(|name| table_named(name)).collect()
            }
            ObjectType::OBJECT_TABLE => in_schemas(),
            _ => return None,
        };
        let listed = items::<pg_sys::AccessPriv>(statement.privileges);
        let is_listed = |privilege: &&str| {
            let names_it = |&it: &*mut pg_sys::AccessPriv| {
                (*it).cols.is_null() && text((*it).priv_name).eq_ignore_ascii_case(privilege)
            };
            listed.is_empty() || listed.iter().any(names_it)
        };
        let names_roles = statement.is_grant || !statement.grant_option;
        let mut named = Vec::new();
        for role in items::<pg_sys::RoleSpec>(statement.grantees) {
            let role = match (*role).roletype {
                RoleSpecType::ROLESPEC_PUBLIC => Grant::PUBLIC.into(),
                RoleSpecType::ROLESPEC_CSTRING => text((*role).rolename),
                _ => text(pg_sys::get_rolespec_name(role)),
            };
            let privileges = Grant::table_privileges().filter(|it| names_roles && is_listed(it));
            named.extend(privileges.map(|privilege| (role.clone(), privilege.into())));
        }
        let is_partial = statement.grant_option || listed.iter().any(|&it| !(*it).cols.is_null());
        Some((Statement::Privileges { is_grant: statement.is_grant, named, is_partial }, tables))
    }
}

/// The invalid id if there is none.
pub unsafe fn table_named(name: *const pg_sys::RangeVar) -> Oid {
    let (lock, flags) = (pg_sys::NoLock as _, pg_sys::RVROption::RVR_MISSING_OK);
    // SAFETY: callers pass a live name, in a transaction.
    unsafe { pg_sys::RangeVarGetRelidExtended(name, lock, flags, None, null_mut()) }
}

unsafe fn text(text: *const c_char) -> String {
    // SAFETY: callers pass a valid string.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
