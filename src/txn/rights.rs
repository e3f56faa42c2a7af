//! Turns what a statement does to the owner and the privileges of a collection's table into
//! declarations, so that it holds on every node once it commits.

use std::collections::BTreeSet;

use pgrx::PgSqlErrorCode::ERRCODE_WARNING;
use pgrx::pg_sys::Oid;
use ring_core::cluster::error::Error;
use ring_core::cluster::state::{Collection, Grant};
use ring_core::control::declarations::Alteration;

use super::declarations;
use crate::pg::role;
use crate::runtime::error::{self, UserError, unsupported};
use crate::runtime::settings;
use crate::storage::catalog;
use crate::storage::drafts::{self, Cause};
use crate::storage::incarnation::displacement;
use crate::storage::rights::{self, Access};

/// A statement counts for what it names even if that changes nothing here, since it may on other nodes.
pub enum Statement {
    Privileges {
        is_grant: bool,
        /// Each role and privilege on the whole table.
        named: Vec<(String, String)>,
        /// It names a column or a grant option.
        is_partial: bool,
    },
    Owner,
    /// `REASSIGN OWNED`, `DROP OWNED`, or a new name.
    Roles,
    SchemaRevoke,
}

/// The maintenance worker may have yet to hand the table over, if this node was away or a reader holds it.
pub fn owns(collection: &Collection, table: Oid) -> bool {
    role::owns(table) && !was_only_former_owner(collection, table)
}

pub fn was_only_former_owner(collection: &Collection, table: Oid) -> bool {
    collection.owner_epoch().is_some_and(|epoch| {
        !role::has_privileges_of(&collection.owner) && !rights::has_applied_owner(table, epoch)
    })
}

/// The caller has [`rights::lock`], and has made the same change to this node's table.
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

/// Those that the creator's default privileges have given to a new table.
pub fn declare_defaults(table: Oid) {
    let Access { owner, privileges, .. } = rights::of(table).expect("the table was just made");
    let given = privileges.iter().filter(|(role, _)| *role != owner);
    let grants = given.map(|(role, privilege)| Grant::new(role, privilege, true)).collect();
    declare(table, None, leaving_schema_closed(table, grants));
}

/// Runs the statement, which may touch these foreign tables of our server.
pub fn follow(statement: &Statement, mut tables: Vec<Oid>, run: impl FnOnce()) {
    tables.sort_by_key(|table| table.to_u32());
    tables.dedup();
    let catalog = catalog::current();
    tables.retain(|&table| match drafts::behind(table) {
        Some(draft) => draft.cause != Cause::Dropped,
        None => catalog.collection_of(table).is_some(),
    });
    if tables.is_empty() {
        return run();
    }
    if settings::is_standalone()
        || catalog.cluster.check_member().is_err()
        || catalog.is_rejoining()
        || displacement::is_claimed_by_another(&catalog.cluster)
    {
        run();
        return error::new(ERRCODE_WARNING, "privileges on collections change on this node only")
            .detail("It is not acting as a member of its cluster.")
            .warn();
    }
    // The privileges of a schema are one server's, and must not need the others.
    if !matches!(statement, Statement::SchemaRevoke) {
        declarations::prepare_for_rights();
    }
    let watched: Vec<_> = tables.into_iter().filter_map(|it| Watched::new(statement, it)).collect();
    run();
    let is_alone = catalog::current().cluster.is_alone();
    watched.into_iter().for_each(|watched| watched.declare(statement, is_alone));
}

struct Watched {
    table: Oid,
    /// Anybody else's statement changes nothing that the cluster keeps.
    has_authority: bool,
    before: Access,
}

impl Watched {
    fn new(statement: &Statement, table: Oid) -> Option<Watched> {
        // A reader can keep a dropped collection's table for any time.
        if drafts::behind(table).is_none() {
            let catalog = catalog::current();
            catalog.cluster.collection(catalog.collection_of(table)?).ok()?;
        }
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

    fn declare(self, statement: &Statement, is_alone: bool) {
        let Watched { table, has_authority, before } = self;
        let Some(after) = rights::of(table) else { return };
        let (mut named, mut owner) = (BTreeSet::new(), None);
        match statement {
            Statement::SchemaRevoke => return close_schema(table, &before, &after),
            Statement::Privileges { is_grant, named: all, is_partial } => {
                let is_local = (has_authority && *is_partial)
                    || after.others != before.others && !has_authority;
                if is_local && !is_alone && (*is_grant || has_authority) {
                    refuse_partial(table);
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
        declare(table, owner, leaving_schema_closed(table, named.iter().map(word).collect()));
    }
}

/// The commit then runs that `REVOKE` again, which takes columns' privileges and grant options too.
fn revokes_at_commit(table: Oid) -> bool {
    let epoch = catalog::current().cluster.epoch;
    let declared = declarations::as_declared(&catalog::collection_behind(table));
    declared.rights().any(|it| !it.is_granted && it.privilege != Grant::USAGE && it.epoch > epoch)
}

fn refuse_partial(table: Oid) -> ! {
    let name = &catalog::collection_behind(table).name;
    unsupported(format!(
        "privileges on collection \"{name}\" cannot be for a column or with grant option"
    ))
    .detail("Other nodes would not have the change.")
    .hint("Have its owner grant or revoke the whole privilege, or grant on a view.")
    .raise()
}

/// Unlike `ring.grant`, a plain `GRANT` gives no `USAGE` on the schema. It takes back none either.
fn leaving_schema_closed(table: Oid, mut changes: Vec<Grant>) -> Vec<Grant> {
    let mut newcomers: BTreeSet<String> =
        changes.iter().filter(|it| it.is_granted).map(|it| it.role.clone()).collect();
    if !newcomers.is_empty() {
        for right in declarations::as_declared(&catalog::collection_behind(table)).rights() {
            if right.is_granted && right.privilege != Grant::USAGE {
                newcomers.remove(&right.role);
            }
        }
    }
    changes.extend(newcomers.iter().map(|role| Grant::new(role, Grant::USAGE, false)));
    changes
}

/// Or a node that joins, or a restore, would open it again for those whom `ring.grant` let in.
fn close_schema(table: Oid, before: &Access, after: &Access) {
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
