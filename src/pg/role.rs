//! Looks up roles, checks their privileges, and switches the current role, for the layers from
//! `storage` up. Postgres's own functions do the checks, so that a collection's privileges mean
//! what a table's do. A switch of role is always undone, by returning or by the abort.

pub mod login;

use std::ffi::CStr;

use pgrx::pg_sys::{self, AclResult, ObjectType, Oid};

pub use super::compat::checked_role;
use super::{c_string, compat, copy_c_string};

#[derive(Clone, Copy)]
pub enum Privilege {
    Select = pg_sys::ACL_SELECT as isize,
    Insert = pg_sys::ACL_INSERT as isize,
    Update = pg_sys::ACL_UPDATE as isize,
    References = pg_sys::ACL_REFERENCES as isize,
    Delete = pg_sys::ACL_DELETE as isize,
    Truncate = pg_sys::ACL_TRUNCATE as isize,
}

impl Privilege {
    pub fn name(self) -> &'static str {
        match self {
            Privilege::Select => "SELECT",
            Privilege::Insert => "INSERT",
            Privilege::Update => "UPDATE",
            Privilege::References => "REFERENCES",
            Privilege::Delete => "DELETE",
            Privilege::Truncate => "TRUNCATE",
        }
    }

    /// The predefined role that has it on every table.
    pub fn held_everywhere_by(self) -> Option<&'static str> {
        match self {
            Privilege::Select => Some("pg_read_all_data"),
            Privilege::Insert | Privilege::Update | Privilege::Delete => Some("pg_write_all_data"),
            Privilege::References | Privilege::Truncate => None,
        }
    }
}

pub const BOOTSTRAP_SUPERUSER: Oid = Oid::from_u32(pg_sys::BOOTSTRAP_SUPERUSERID);

pub fn exists(name: &str) -> bool {
    // SAFETY: a catalog look-up by a valid string.
    unsafe { pg_sys::get_role_oid(c_string(name).as_ptr(), true) != Oid::INVALID }
}

/// Raises an error if there is no such role.
pub fn id_of(name: &CStr) -> Oid {
    // SAFETY: a catalog look-up by a valid string.
    unsafe { pg_sys::get_role_oid(name.as_ptr(), false) }
}

pub fn current() -> Oid {
    // SAFETY: returns a variable of this process, and takes no pointers.
    unsafe { pg_sys::GetUserId() }
}

pub fn current_name() -> String {
    // SAFETY: the look-up returns a valid string or raises an error.
    unsafe { copy_c_string(pg_sys::GetUserNameFromId(pg_sys::GetUserId(), false)) }
        .unwrap_or_default()
}

pub fn name_of(role: Oid) -> Option<String> {
    // SAFETY: the look-up returns null or a valid string.
    unsafe { copy_c_string(pg_sys::GetUserNameFromId(role, true)) }
}

/// Whether the current role has the privileges of the named one. Superusers always do, even if this
/// server has no such role.
pub fn has_privileges_of(name: &str) -> bool {
    acts_as(current(), name)
}

/// As [`has_privileges_of`], for any role.
pub fn acts_as(role: Oid, name: &str) -> bool {
    // SAFETY: catalog look-ups by a valid string. No role has the privileges of the invalid id.
    unsafe { pg_sys::has_privs_of_role(role, pg_sys::get_role_oid(c_string(name).as_ptr(), true)) }
}

pub fn owns(table: Oid) -> bool {
    is_owned_by(table, current())
}

/// Members of the owner and superusers count as owners.
pub fn is_owned_by(table: Oid, role: Oid) -> bool {
    compat::owns_table(table, role)
}

pub fn has(table: Oid, privilege: Privilege) -> bool {
    is_held_by(current(), table, privilege)
}

pub fn is_held_by(role: Oid, table: Oid, privilege: Privilege) -> bool {
    // SAFETY: a catalog look-up, which raises an error for an unknown table.
    unsafe {
        pg_sys::pg_class_aclcheck(table, role, privilege as pg_sys::AclMode)
            == AclResult::ACLCHECK_OK
    }
}

/// Raises Postgres's usual error for a privilege that is lacking. The table must exist.
pub fn deny(table: Oid) {
    let name = super::catalog::relation_name(table).expect("its privileges were just checked");
    // SAFETY: the name is a valid string.
    unsafe {
        pg_sys::aclcheck_error(
            AclResult::ACLCHECK_NO_PRIV,
            ObjectType::OBJECT_TABLE,
            c_string(&name.table).as_ptr(),
        )
    };
}

pub fn require_create_in(schema: Oid) {
    // SAFETY: the check raises an error for an unknown schema, so the name is not null.
    unsafe {
        let result = compat::check_schema(
            schema,
            pg_sys::GetUserId(),
            pg_sys::ACL_CREATE as pg_sys::AclMode,
        );
        if result != AclResult::ACLCHECK_OK {
            pg_sys::aclcheck_error(
                result,
                ObjectType::OBJECT_SCHEMA,
                pg_sys::get_namespace_name(schema),
            );
        }
    }
}

/// Sets the session user, for a worker that is about to run this role's code, which may read
/// `session_user`.
pub fn become_session_user(role: Oid) {
    // SAFETY: sets variables of the session. Workers call this between transactions.
    unsafe { pg_sys::SetSessionAuthorization(role, false) };
}

/// Runs `work` as `role`, in a restricted operation. If it fails, the abort restores the role.
pub fn acting_as<T>(role: Oid, work: impl FnOnce() -> T) -> T {
    let (mut user, mut context) = (Oid::INVALID, 0);
    let restricted =
        (pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_RESTRICTED_OPERATION) as i32;
    // SAFETY: the out-parameters are live locals. The other calls only set variables of this
    // process, which an abort restores.
    unsafe {
        pg_sys::GetUserIdAndSecContext(&raw mut user, &raw mut context);
        pg_sys::SetUserIdAndSecContext(role, context | restricted);
        let result = work();
        pg_sys::SetUserIdAndSecContext(user, context);
        result
    }
}
