//! Checks privileges on a collection's table, for SQL functions and for statements.
//!
//! Postgres goes by this node's table. A revocation reaches that only once the maintenance worker has
//! applied it, which an open transaction can put off for any time. So the cluster state is asked too.

use pgrx::pg_sys::Oid;
use ring_core::cluster::state::{Collection, Grant};

use super::{catalog, rights};
use crate::pg::role::{self, Privilege};
use crate::pg::{self, xact};

pub fn has(table: Oid, privilege: Privilege) -> bool {
    role::has(table, privilege) && !is_revoked(role::current(), table, privilege)
}

/// Raises Postgres's usual error unless the current role has the privilege.
pub fn require(table: Oid, privilege: Privilege) {
    require_of(role::current(), table, privilege);
}

pub fn require_of(role: Oid, table: Oid, privilege: Privilege) {
    if !role::is_held_by(role, table, privilege) || is_revoked(role, table, privilege) {
        role::deny(table);
    }
}

/// For any table that Postgres has let a statement use.
pub fn on_use(table: Oid, role: Oid, privilege: Privilege) {
    if pg::catalog::uses_ring(table) && is_revoked(role, table, privilege) {
        role::deny(table);
    }
}

/// Whether the role has the privilege only because this node's table lags behind the cluster state.
fn is_revoked(role: Oid, table: Oid, privilege: Privilege) -> bool {
    // A parallel worker can load no state, and its leader has made the check.
    if !xact::can_query() {
        return false;
    }
    let catalog = catalog::current();
    let collection =
        catalog.collection_of(table).and_then(|id| catalog.cluster.collection(id).ok());
    // A change of owner is stored as a revocation too.
    let has_revocations = |it: &&Collection| it.grants.iter().any(|grant| !grant.is_granted);
    let Some(collection) = collection.filter(has_revocations) else { return false };

    let acts_as = |name: &str| name == Grant::PUBLIC || role::acts_as(role, name);
    let applies = |right: &Grant| right.privilege == privilege.name() && acts_as(&right.role);
    let (granted, revoked): (Vec<_>, Vec<_>) =
        collection.rights().filter(applies).partition(|it| it.is_granted);
    if !granted.is_empty()
        || acts_as(&collection.owner)
        || privilege.held_everywhere_by().is_some_and(acts_as)
    {
        return false;
    }
    let is_unapplied_owner =
        |epoch| role::is_owned_by(table, role) && !rights::has_applied_owner(table, epoch);
    collection.owner_epoch().is_some_and(is_unapplied_owner)
        || revoked.iter().any(|it| !rights::has_applied(table, it))
}
