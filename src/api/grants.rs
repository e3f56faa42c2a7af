//! `ring.grant` and `ring.revoke`. Unlike a plain `GRANT`, `ring.grant` also gives `USAGE` on the
//! collection's schema.
//!
//! Each changes this node's table at once and declares the same change, so that all nodes agree
//! after the commit.

use pgrx::PgSqlErrorCode::ERRCODE_UNDEFINED_OBJECT;
use pgrx::pg_extern;
use pgrx::pg_sys::Oid;
use ring_core::cluster::state::Grant;

use super::{owned_collection, short_name};
use crate::pg::role;
use crate::runtime::error::{self, bad_argument, required};
use crate::storage;
use crate::txn::{declarations, rights};

#[pg_extern]
fn grant(table: Option<Oid>, privileges: Option<Vec<Option<String>>>, role: Option<&str>) {
    set(c"ring.grant", table, privileges, role, true);
}

#[pg_extern]
fn revoke(table: Option<Oid>, privileges: Option<Vec<Option<String>>>, role: Option<&str>) {
    set(c"ring.revoke", table, privileges, role, false);
}

fn set(
    call: &std::ffi::CStr,
    table: Option<Oid>,
    names: Option<Vec<Option<String>>>,
    role: Option<&str>,
    is_granted: bool,
) {
    declarations::prepare(call);
    let (collection, role) = (owned_collection(table), short_name(role, "role"));
    let privileges = privileges(required(names, "privileges"), is_granted);
    let is_public = role.eq_ignore_ascii_case(Grant::PUBLIC) && !role::exists(role);
    let role = if is_public { Grant::PUBLIC } else { role };
    let is_here = is_public || role::exists(role);
    let declared = declarations::as_declared(&collection);
    if !is_here && (is_granted || declared.rights().all(|right| right.role != role)) {
        error::new(ERRCODE_UNDEFINED_OBJECT, format!("role \"{role}\" does not exist"))
            .hint("Spell it as pg_roles does, without quotes. If only other nodes have it, use one of them.")
            .raise();
    }

    let table = required(table, "the collection");
    storage::rights::lock(&collection.name);
    if is_here {
        storage::rights::set_here(table, role, &privileges, is_granted);
    }
    let usage = is_granted.then_some(Grant::USAGE);
    let all = privileges.into_iter().chain(usage).map(|it| Grant::new(role, it, is_granted));
    rights::declare(table, None, all.collect());
}

/// Parses the names of privileges. In a revocation, `ALL` also covers the table privileges that
/// only a plain `GRANT` can give.
fn privileges(names: Vec<Option<String>>, is_granted: bool) -> Vec<&'static str> {
    let mut privileges = Vec::new();
    for name in names {
        let name = required(name, "a privilege").to_uppercase();
        match Grant::PRIVILEGES.into_iter().find(|known| name == *known) {
            Some(known) => privileges.push(known),
            None if name == "ALL" && is_granted => privileges.extend(Grant::PRIVILEGES),
            None if name == "ALL" => privileges.extend(Grant::table_privileges()),
            None => bad_argument(format!("\"{name}\" is not a privilege on a collection"))
                .hint(format!("They are {} and ALL.", Grant::PRIVILEGES.join(", ")))
                .raise(),
        }
    }
    privileges
}
