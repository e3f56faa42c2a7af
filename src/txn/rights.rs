//! Turns changes to the owner and privileges of a collection's table into declarations, so that
//! they hold on every node after the commit. `table::guard` and `api` call it.
//!
//! A table must have no right that the cluster state lacks, or nodes would differ in whom they let
//! in, so what the state cannot hold is refused. Only before `ring.init` is the table itself the
//! authority: that call brings the state into step with it.

use std::collections::BTreeSet;

use pgrx::PgSqlErrorCode::{ERRCODE_OBJECT_IN_USE, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE};
use pgrx::pg_sys::Oid;
use ring_core::admin::dump::take::catch_up;
use ring_core::cluster::error::Error;
use ring_core::cluster::state::{Collection, Grant, State};
use ring_core::control::declarations::{Alteration, Declaration, Origins, commit};

use super::{cluster, declarations, host};
use crate::pg::{self, role};
use crate::runtime::error::{self, OrRaise, UserError, unsupported};
use crate::runtime::settings;
use crate::storage::catalog;
use crate::storage::drafts::{self, Cause};
use crate::storage::incarnation::displacement;
use crate::storage::rights::{self, TableRights};

/// A statement that may change rights. What it names is declared even if nothing changes on this
/// node, since other nodes' tables may differ.
pub enum Statement {
    /// `GRANT` or `REVOKE` on a table.
    Privileges {
        is_grant: bool,
        /// The (role, privilege) pairs that it names for the whole table.
        named: Vec<(String, String)>,
        /// It names a column or a grant option.
        is_partial: bool,
    },
    /// A change of the table's owner.
    Owner,
    /// `REASSIGN OWNED`, `DROP OWNED`, or the renaming of a role.
    Roles,
    /// `REVOKE` on the table's schema.
    SchemaRevoke,
}

/// Whether the current role owns the collection. Owning the table is not enough: if this node was
/// away or a reader locks the table, the maintenance worker may have yet to change its owner.
pub fn owns(collection: &Collection, table: Oid) -> bool {
    role::owns(table) && !was_only_former_owner(collection, table)
}

/// Whether the collection has passed to another role, and this node's table has yet to follow.
pub fn was_only_former_owner(collection: &Collection, table: Oid) -> bool {
    collection.owner_epoch().is_some_and(|epoch| {
        !role::has_privileges_of(&collection.owner) && !rights::has_applied_owner(table, epoch)
    })
}

/// Declares a new owner and changes of privileges. The caller must hold [`rights::lock`], and have
/// made the same changes to this node's table.
pub fn declare(table: Oid, owner: Option<String>, changes: Vec<Grant>) {
    let collection = catalog::collection_behind(table);
    if let Some(owner) = owner {
        declarations::alter(&collection, Alteration::Owner(owner));
    }
    if !changes.is_empty() {
        declarations::alter(&collection, Alteration::Rights(changes));
    }
    declarations::apply_rights_at_commit(table, collection.origin);
}

/// Declares the privileges that the creator's default privileges have given a new table.
pub fn declare_defaults(table: Oid) {
    let access = rights::of(table).expect("the table was just made");
    let collection = declarations::as_declared(&catalog::collection_behind(table));
    if !access.others.is_empty() && can_have_peers(&catalog::current().cluster) {
        partial_refusal(&collection)
            .hint("Take the grant option out of the creator's defaults, with ALTER DEFAULT PRIVILEGES.")
            .raise();
    }
    declare(table, None, changes_to_match(&collection, &access));
}

/// The grants and revocations that give `collection` the privileges in `access`.
pub fn changes_to_match(collection: &Collection, access: &TableRights) -> Vec<Grant> {
    let changes = collection.changes_to_match(&access.privileges);
    collection.leaving_schema_closed(changes, &access.schema_users)
}

/// Whether `ring.init` or a join has given the cluster an address.
fn can_have_peers(state: &State) -> bool {
    state.first_member().address.is_some()
}

/// Brings the cluster state into step with the tables' owners and privileges, for `ring.init`. The
/// tables may have changed without the state: under 0.1.0, or in a restore that took a member's
/// place.
pub fn adopt_tables() {
    let catalog = catalog::current();
    if can_have_peers(&catalog.cluster) {
        return;
    }
    let mut batch = Vec::new();
    for collection in catalog.cluster.users_collections() {
        // A collection that this transaction created is attached to its table only later in the
        // commit, so that table is found by name.
        let name = &collection.name;
        let is_ours = |table: &Oid| catalog.collection_of(*table).is_some();
        let created = || pg::catalog::relation(&name.schema, &name.table).filter(is_ours);
        let table = catalog.table_of(collection.id).or_else(created);
        let Some(access) = table.and_then(rights::of) else { continue };
        if let Some((role, _)) = access.others.first() {
            partial_refusal(collection)
                .hint(format!(
                    "Revoke the whole privilege from role \"{role}\", and call ring.init again."
                ))
                .raise();
        }
        let origin = collection.origin;
        let mut alter =
            |alteration| batch.push(Declaration::Alter { origin, owner: None, alteration });
        let mut collection = collection.clone();
        if collection.owner != access.owner {
            collection.set_owner(&access.owner, catalog.cluster.epoch);
            alter(Alteration::Owner(access.owner.clone()));
        }
        let changes = changes_to_match(&collection, &access);
        if !changes.is_empty() {
            alter(Alteration::Rights(changes));
        }
    }
    if !batch.is_empty() {
        let agree = async |host: &_| commit(host, &batch, &mut Origins::default()).await;
        cluster::change(c"ring.init", agree).or_raise();
    }
}

/// Refuses to rename a role that may have rights on collections in another database. A role belongs
/// to the whole server, but only a session in that database can declare the new name.
pub fn check_rename(name: &str) {
    if let Some(database) = rights::other_database_of(name) {
        unsupported(format!("role \"{name}\" may have rights on collections in database \"{database}\""))
            .detail("Other nodes know it by its name, and would not hear of the change.")
            .hint("Rename it while connected to that database. If it has rights in several with pg_ring, create a role of the new name and hand them over.")
            .raise();
    }
}

/// Refuses a [`Statement::Roles`] if the cluster gives one of the roles a right that this node's
/// table lacks, or if too few nodes answer to rule that out. Postgres goes by the table, so that
/// right would stay with the role's name.
pub fn check_rights_have_arrived(roles: &[Oid]) {
    let cluster = catalog::current().cluster.clone();
    if !can_have_peers(&cluster) || cluster.check_member().is_err() || settings::is_standalone() {
        return;
    }
    let names = Vec::from_iter(roles.iter().filter_map(|&it| role::name_of(it)));
    if !names.is_empty()
        && !cluster.is_alone()
        && let Err(error) = host::run(async |host| catch_up(host).await)
    {
        if !matches!(error, Error::Unavailable(_)) {
            UserError::from(error).raise();
        }
        UserError::from(error.for_purpose(|| "list the role's rights on collections".into()))
            .hint("This node may have missed a grant. Repeat the statement once a majority of the nodes is up. Until then, ALTER ROLE ... NOLOGIN keeps the role out of this node.")
            .raise();
    }
    let state = declarations::state();
    for name in names {
        if let Some(collection) = state.users_collections().find(|it| lacks_right(it, &name)) {
            let collection = &collection.name;
            let message = format!(
                "role \"{name}\" has rights on collection \"{collection}\" that this node has yet to give it"
            );
            error::new(ERRCODE_OBJECT_IN_USE, message)
                .detail("The statement would leave them with that name on the other nodes.")
                .hint("Try again, or run it first on a node where the role has them. REVOKE and OWNER TO work on any node.")
                .raise();
        }
    }
}

/// Whether the cluster gives the role a right on the collection that this node's table lacks.
fn lacks_right(collection: &Collection, role: &str) -> bool {
    let is_owner = collection.owner == role;
    // Servers before PostgreSQL 17 never apply `MAINTAIN`.
    let is_due = |it: &Grant| {
        it.role == role && (it.privilege != "MAINTAIN" || pgrx::pg_sys::PG_MAJORVERSION_NUM >= 17)
    };
    let due = Vec::from_iter(collection.granted().filter(is_due).map(|it| (it.role, it.privilege)));
    let has_them = |held: TableRights| {
        (!is_owner || held.owner == role) && due.iter().all(|it| held.privileges.contains(it))
    };
    (is_owner || !due.is_empty())
        && !declarations::table_of(collection.origin).and_then(rights::of).is_some_and(has_them)
}

/// Runs a statement through `run`, and declares what it did to the rights on `tables`, which are
/// the ring tables that it may touch.
pub fn follow(statement: &Statement, mut tables: Vec<Oid>, run: impl FnOnce()) {
    tables.sort_by_key(|table| table.to_u32());
    tables.dedup();
    tables.retain(has_collection);
    if tables.is_empty() {
        return run();
    }
    let catalog = catalog::current();
    let is_displaced = displacement::is_claimed_by_another(&catalog.cluster);
    if is_displaced && !can_have_peers(&catalog.cluster) && !catalog.is_rejoining() {
        // This is the case during a restore. The node serves nothing until `ring.init`, which
        // adopts the changes.
        return run();
    }
    if is_displaced
        || settings::is_standalone()
        || catalog.cluster.check_member().is_err()
        || catalog.is_rejoining()
    {
        if matches!(statement, Statement::SchemaRevoke) {
            return run();
        }
        let message = "privileges on collections cannot be changed through this node";
        error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail("It is not acting as a member of its cluster.")
            .hint("Use a member. On a node that has left for good, drop the extension first.")
            .raise();
    }
    // A schema's privileges are local to this server, so revoking them must work while other nodes
    // are down.
    if !matches!(statement, Statement::SchemaRevoke) {
        declarations::prepare_for_rights();
        // Catching up may have shown that a collection was dropped.
        tables.retain(has_collection);
    }
    let watched: Vec<_> = tables.into_iter().filter_map(|it| Watched::new(statement, it)).collect();
    run();
    watched.into_iter().for_each(|watched| watched.declare(statement));
}

/// Whether the table's collection still exists: a reader's lock can keep a dropped collection's
/// table for any time. A rejoining node cannot yet tell which are dropped, so it counts them all.
fn has_collection(table: &Oid) -> bool {
    let catalog = catalog::current();
    let exists = |id| catalog.cluster.collection(id).is_ok() || catalog.is_rejoining();
    match drafts::behind(*table) {
        Some(draft) => draft.cause != Cause::Dropped,
        None => catalog.collection_of(*table).is_some_and(exists),
    }
}

/// A table's rights before a statement, to compare with those after it.
struct Watched {
    table: Oid,
    /// Whether the statement acts with the owner's authority. Any other changes nothing that the
    /// cluster state records.
    has_authority: bool,
    before: TableRights,
}

impl Watched {
    fn new(statement: &Statement, table: Oid) -> Option<Watched> {
        let collection = catalog::collection_behind(table);
        let has_authority = match statement {
            Statement::Roles => true,
            Statement::SchemaRevoke => false,
            _ => role::owns(table),
        };
        if has_authority {
            if role::owns(table) && was_only_former_owner(&collection, table) {
                UserError::from(Error::NotOwner(collection.name.clone())).raise();
            }
            rights::lock(&collection.name);
        }
        Some(Watched { table, has_authority, before: rights::of(table)? })
    }

    fn declare(self, statement: &Statement) {
        let Watched { table, has_authority, before } = self;
        let Some(after) = rights::of(table) else { return };
        let (mut named, mut owner) = (BTreeSet::new(), None);
        match statement {
            Statement::SchemaRevoke => return close_schema(table, &before, &after),
            Statement::Privileges { is_grant, named: all, is_partial } => {
                let is_local = (has_authority && *is_partial)
                    || after.others != before.others && !has_authority;
                let needs_state = can_have_peers(&catalog::current().cluster);
                if is_local && needs_state && (*is_grant || has_authority) {
                    partial_refusal(&catalog::collection_behind(table))
                        .hint("Have its owner grant or revoke the whole privilege, or grant on a view.")
                        .raise();
                }
                if *is_grant && *is_partial && revokes_at_commit(table) {
                    let message = "a grant on columns or with grant option cannot follow a REVOKE in one transaction";
                    declarations::commit_first(message.into());
                }
                let is_done = |it: &&(String, String)| !is_grant || after.privileges.contains(it);
                named.extend(all.iter().filter(is_done).cloned());
            }
            Statement::Owner => owner = Some(after.owner.clone()),
            Statement::Roles => owner = Some(after.owner.clone()).filter(|it| *it != before.owner),
        }
        if !has_authority {
            return;
        }
        let changed = before.privileges.symmetric_difference(&after.privileges);
        let is_handed_over =
            |role: &String| owner.is_some() && [&before.owner, &after.owner].contains(&role);
        named.extend(changed.filter(|(role, _)| !is_handed_over(role)).cloned());
        let word = |it: &(String, String)| Grant::new(&it.0, &it.1, after.privileges.contains(it));
        let declared = declarations::as_declared(&catalog::collection_behind(table));
        // Unlike `ring.grant`, a plain `GRANT` gives no `USAGE` on the schema.
        let changes = named.iter().map(word).collect();
        declare(table, owner, declared.leaving_schema_closed(changes, &after.schema_users));
    }
}

/// Whether this transaction has revoked a privilege on the table. The commit then runs that
/// `REVOKE` again, which would also remove column privileges and grant options given since.
fn revokes_at_commit(table: Oid) -> bool {
    let epoch = catalog::current().cluster.epoch;
    let declared = declarations::as_declared(&catalog::collection_behind(table));
    declared.rights().any(|it| !it.is_granted && it.privilege != Grant::USAGE && it.epoch > epoch)
}

fn partial_refusal(collection: &Collection) -> UserError {
    let name = &collection.name;
    unsupported(format!(
        "privileges on collection \"{name}\" cannot be for a column or with grant option"
    ))
    .detail("Other nodes would not have them.")
}

/// Declares that roles have lost `USAGE` on the table's schema. Otherwise a node that joins, or a
/// restore, would open the schema again to the roles that `ring.grant` had let in.
fn close_schema(table: Oid, before: &TableRights, after: &TableRights) {
    let collection = catalog::collection_behind(table);
    let declared = declarations::as_declared(&collection);
    let shut_out = before.schema_users.difference(&after.schema_users);
    let is_news = |closed: &Grant| {
        declared.rights().any(|it| it.role == closed.role && it.is_granted)
            && declared.right_like(closed).is_none_or(|it| it.is_granted)
    };
    let closed: Vec<_> =
        shut_out.map(|role| Grant::new(role, Grant::USAGE, false)).filter(is_news).collect();
    if !closed.is_empty() {
        declarations::prepare_for_rights();
        declarations::alter(&collection, Alteration::Rights(closed));
    }
}
