//! Privileges that hold on every node.

use pgrx::pg_extern;
use pgrx::pg_sys::Oid;
use ring_core::coordinator::collections;
use ring_core::state::Grant;

use super::{owned_collection, short_name};
use crate::error::{OrRaise, bad_argument, required};
use crate::session::cluster;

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
    let (collection, role) = (owned_collection(table), short_name(role, "role"));
    let mut privileges = Vec::new();
    for name in required(names, "privileges") {
        let name = required(name, "a privilege").to_uppercase();
        let before = privileges.len();
        privileges
            .extend(Grant::PRIVILEGES.into_iter().filter(|known| name == *known || name == "ALL"));
        if privileges.len() == before {
            bad_argument(format!("\"{name}\" is not a privilege on a collection"))
                .hint(format!("They are {} and ALL.", Grant::PRIVILEGES.join(", ")))
                .raise();
        }
    }
    cluster::change(call, async |host| {
        collections::set_privileges(host, collection.origin, role, &privileges, is_granted).await
    })
    .or_raise();
}
