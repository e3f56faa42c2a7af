//! Reads the owner and privileges of a collection's table on this node, and applies those
//! in the cluster state to it. The maintenance worker, declarations and the guard in `table` call it.
//!
//! The statements that it runs are flagged by [`is_own_work`], or the guard would declare them to
//! the cluster again.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use pgrx::PgSqlErrorCode::ERRCODE_LOCK_NOT_AVAILABLE;
use pgrx::pg_sys::Oid;
use ring_core::cluster::state::{Collection, CollectionName, Grant};

use crate::pg::lock::WorkClaim;
use crate::pg::{self, role, spi};
use crate::runtime::error;

thread_local! {
    static IS_OWN_WORK: Cell<bool> = const { Cell::new(false) };
}

/// Whether the running statement is pg_ring's own, and only applies locally what is declared to the
/// cluster in another way.
pub fn is_own_work() -> bool {
    IS_OWN_WORK.get() || pg::worker::is_ours()
}

fn as_own_work(work: impl FnOnce()) {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_OWN_WORK.set(self.0);
        }
    }
    let _restore = Restore(IS_OWN_WORK.replace(true));
    work();
}

fn claim(name: &CollectionName) -> WorkClaim {
    WorkClaim::Table(BuildHasherDefault::<DefaultHasher>::default().hash_one(name) as u32)
}

/// Locks a collection's name, for a transaction that makes its table or changes its privileges.
/// Postgres alone would let that collide with the maintenance worker, and fail one of the two.
pub fn lock(name: &CollectionName) {
    pg::lock::claim(claim(name));
}

pub(super) fn unlock(name: &CollectionName) {
    pg::lock::release_claim(claim(name));
}

/// As [`lock`], but a worker gets an error instead of waiting for a user's transaction, and tries
/// again later.
pub(super) fn lock_or_give_up(name: &CollectionName) {
    if !pg::worker::is_ours() {
        lock(name);
    } else if !pg::lock::try_claim(claim(name)) {
        let message = format!("a transaction is changing the table of collection \"{name}\"");
        error::new(ERRCODE_LOCK_NOT_AVAILABLE, message).raise();
    }
}

/// Applies the collection's owner and grants to its table. Each change is applied once, as soon as
/// its role exists on this server.
pub fn apply(table: Oid, collection: &Collection) {
    apply_these(table, collection, collection.rights().collect());
}

/// As [`apply`], but a new owner only gets the former owner's privileges. Unlike a change of owner,
/// that does not wait for the table's readers.
pub fn apply_short_of_owner(table: Oid, collection: &Collection) {
    let mut rights: Vec<Grant> = collection.rights().collect();
    for right in rights.iter_mut().filter(|right| right.privilege == Grant::OWNER) {
        right.privilege = Grant::OWNERS_PRIVILEGES.into();
    }
    apply_these(table, collection, rights);
}

fn apply_these(table: Oid, collection: &Collection, rights: Vec<Grant>) {
    lock_or_give_up(&collection.name);
    let texts = |of: fn(&Grant) -> &str| rights.iter().map(of).collect::<Vec<_>>();
    let arguments = (
        table,
        collection.owner.as_str(),
        texts(|right| &right.role),
        texts(|right| &right.privilege),
        Vec::from_iter(rights.iter().map(|right| right.is_granted)),
        Vec::from_iter(rights.iter().map(|right| right.epoch as i64)),
    );
    as_own_work(|| {
        let sql = "SELECT * FROM ring_store.apply_grants($1, $2, $3, $4, $5, $6)";
        let left = role::acting_as(role::BOOTSTRAP_SUPERUSER, || {
            spi::rows(sql, arguments, |row| (row.get::<Oid>(1), row.get::<String>(2)))
        });
        for (grantor, statement) in left {
            role::acting_as(grantor, || spi::query_once(&statement, (), &[], |_| ()));
        }
    });
}

/// Revokes all privileges on the table except its owner's.
pub(super) fn reset(table: Oid) {
    let reset = || spi::execute("SELECT ring_store.reset_privileges($1)", (table,));
    as_own_work(|| role::acting_as(role::BOOTSTRAP_SUPERUSER, reset));
}

/// Grants or revokes on the local table at once, so that a transaction sees its own `ring.grant`
/// and `ring.revoke`.
pub fn set_here(table: Oid, role: &str, privileges: &[&str], is_granted: bool) {
    let sql = "SELECT format(CASE WHEN $4 THEN 'GRANT %s ON %s TO %I' ELSE 'REVOKE %s ON %s FROM %I CASCADE' END,
                             privilege_type, $1::regclass, $2)
               FROM aclexplode(acldefault('r', 10)) WHERE privilege_type = ANY ($3)";
    let statements =
        spi::rows(sql, (table, role, privileges.to_vec(), is_granted), |row| row.get(1));
    let run = |statement: &String| spi::query_once(statement, (), &[], |_| ());
    as_own_work(|| statements.iter().for_each(run));
}

pub fn has_applied_owner(table: Oid, epoch: u64) -> bool {
    let sql = "SELECT EXISTS (SELECT FROM ring_store.applied_grants
                              WHERE relation = $1 AND privilege = 'OWNER' AND epoch >= $2)";
    super::open(|_| spi::query(sql, (table, epoch as i64), |rows| rows[0].get(1)))
}

pub(super) fn has_applied(table: Oid, Grant { role, privilege, epoch, .. }: &Grant) -> bool {
    let sql = "SELECT EXISTS (SELECT FROM ring_store.applied_grants
                              WHERE relation = $1 AND role = $2 AND privilege = $3 AND epoch >= $4)";
    let arguments = (table, role.as_str(), privilege.as_str(), *epoch as i64);
    super::open(|_| spi::query(sql, arguments, |rows| rows[0].get(1)))
}

/// The epoch of the last change that this node has applied, for each table, role and privilege.
pub(super) fn applied() -> BTreeMap<(u32, String, String), u64> {
    let sql = "SELECT relation, role::text, privilege, epoch FROM ring_store.applied_grants";
    let entry = |row: &spi::Row| {
        ((row.get::<Oid>(1).to_u32(), row.get(2), row.get(3)), row.get::<i64>(4) as u64)
    };
    spi::rows(sql, (), entry).into_iter().collect()
}

/// Why a dump's statements would not give a collection the rights that it has in the cluster.
pub enum Discrepancy {
    FormerOwner,
    /// This role still has a privilege that was revoked.
    Revoked(String),
    MissingRole(String),
}

/// Compares the table with `collection` in the caller's snapshot, from which `pg_dump` takes owners
/// and privileges. What the maintenance worker has applied since then is not in the dump.
pub fn discrepancy(table: Oid, collection: &Collection) -> Option<Discrepancy> {
    // The bootstrap superuser, whose id is 10, stands in for an owner that this server lacks.
    let sql = "WITH declared (role, privilege, is_granted, epoch) AS (
                   SELECT * FROM ROWS FROM (unnest($3), unnest($4), unnest($5), unnest($6))
               ), unapplied AS (
                   SELECT * FROM declared WHERE NOT EXISTS (
                       SELECT FROM ring_store.applied_grants applied
                       WHERE relation = $1 AND applied.privilege = declared.privilege
                         AND (applied.role = declared.role OR declared.privilege = 'OWNER')
                         AND applied.epoch >= declared.epoch)
               ), held (role, privilege) AS (
                   SELECT coalesce(rolname::text, 'public'), privilege_type
                   FROM (SELECT coalesce(relacl, acldefault('r', relowner)) FROM pg_class WHERE oid = $1
                         UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = $1) AS acls (acl)
                   CROSS JOIN aclexplode(acl) LEFT JOIN pg_roles ON pg_roles.oid = grantee
               )
               SELECT EXISTS (SELECT FROM unapplied WHERE privilege = 'OWNER'),
                      (SELECT min(role) FROM unapplied JOIN held USING (role, privilege) WHERE NOT is_granted),
                      (SELECT min(role) FROM (SELECT unnest($7) UNION ALL SELECT $2 WHERE relowner = 10) AS named (role)
                       WHERE role <> 'public' AND NOT EXISTS (SELECT FROM pg_roles WHERE rolname = role))
               FROM pg_class WHERE oid = $1";
    let rights = Vec::from_iter(collection.rights());
    let texts = |of: fn(&Grant) -> &str| rights.iter().map(of).collect::<Vec<_>>();
    let arguments = (
        table,
        collection.owner.as_str(),
        texts(|right| &right.role),
        texts(|right| &right.privilege),
        Vec::from_iter(rights.iter().map(|right| right.is_granted)),
        Vec::from_iter(rights.iter().map(|right| right.epoch as i64)),
        Vec::from_iter(collection.granted().map(|right| right.role)),
    );
    let read = |rows: &[spi::Row]| {
        let row = rows.first()?;
        let owner = row.get::<bool>(1).then_some(Discrepancy::FormerOwner);
        let revoked = row.optional(2).map(Discrepancy::Revoked);
        owner.or(revoked).or(row.optional(3).map(Discrepancy::MissingRole))
    };
    super::open(|_| spi::query_in_callers_snapshot(sql, arguments, read))
}

/// What Postgres's catalogs say of a table. Each entry is a role and a privilege.
#[derive(Clone)]
pub struct TableRights {
    pub owner: String,
    /// The privileges on the whole table that its owner granted.
    pub privileges: BTreeSet<(String, String)>,
    /// What the cluster state cannot express: grant options, column privileges and other grantors.
    pub others: BTreeSet<(String, String)>,
    /// Which of the roles with a privilege may use the table's schema.
    pub schema_users: BTreeSet<String>,
}

/// The table's owner and privileges. None if there is no such table.
pub fn of(table: Oid) -> Option<TableRights> {
    let owner = "SELECT pg_get_userbyid(relowner)::text FROM pg_class WHERE oid = $1";
    let owner = spi::rows(owner, (table,), |row| row.get(1)).pop()?;
    let sql = "SELECT role, privilege_type, attname IS NULL AND grantor = relowner,
                      CASE WHEN attname IS NOT NULL OR grantor <> relowner OR is_grantable
                           THEN concat_ws(' ', privilege_type, attname, grantor, is_grantable) END,
                      has_schema_privilege(role, relnamespace, 'USAGE')
               FROM pg_class class,
                    LATERAL (SELECT NULL, coalesce(relacl, acldefault('r', relowner)) UNION ALL
                             SELECT attname, attacl FROM pg_attribute WHERE attrelid = class.oid
                    ) AS acls (attname, acl),
                    aclexplode(acl),
                    LATERAL (SELECT CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee)::text END
                    ) AS named (role)
               WHERE class.oid = $1";
    let (privileges, others, schema_users) = Default::default();
    let mut access = TableRights { owner, privileges, others, schema_users };
    spi::rows(sql, (table,), |row| {
        let role: String = row.get(1);
        access.privileges.extend(row.get::<bool>(3).then(|| (role.clone(), row.get(2))));
        access.others.extend(row.optional(4).map(|other| (role.clone(), other)));
        access.schema_users.extend(row.get::<bool>(5).then_some(role));
    });
    Some(access)
}

/// Of `pg_class`. It holds for each table that may be a collection's, in this release or the first.
const MAY_BE_OURS: &str =
    "(relkind = 'f' OR relam = (SELECT oid FROM pg_am WHERE amname = 'ring'))";

/// The tables in these schemas that may be collections'.
pub fn tables_in(schemas: Vec<String>) -> Vec<Oid> {
    let sql = format!(
        "SELECT class.oid FROM pg_class class JOIN pg_namespace namespace ON namespace.oid = relnamespace
         WHERE nspname = ANY ($1) AND {MAY_BE_OURS}"
    );
    spi::rows(&sql, (schemas,), |row| row.get(1))
}

/// Those that these roles own or have privileges on. Postgres records no dependency on the
/// bootstrap superuser, so owners are looked up apart.
pub fn tables_of(roles: Vec<Oid>) -> Vec<Oid> {
    let sql = format!(
        "SELECT oid FROM pg_class WHERE {MAY_BE_OURS} AND (relowner = ANY ($2) OR oid IN (
             SELECT objid FROM pg_shdepend
             WHERE dbid = $1 AND classid = 'pg_class'::regclass AND refobjid = ANY ($2)))"
    );
    spi::rows(&sql, (pg::catalog::database(), roles), |row| row.get(1))
}

/// The name of another database with the extension, in which the role owns a table or has
/// privileges on one. Only a session of that database could tell whether the table is a
/// collection's.
pub fn other_database_of(role: &str) -> Option<String> {
    let sql = "WITH holders AS (SELECT dbid, classid, rolname FROM pg_shdepend
                                JOIN pg_roles ON pg_roles.oid = refobjid AND refclassid = 'pg_authid'::regclass)
               SELECT datname::text FROM pg_database WHERE oid <> $1
                 AND oid IN (SELECT dbid FROM holders WHERE rolname = $2 AND classid = 'pg_class'::regclass)
                 AND oid IN (SELECT dbid FROM holders WHERE rolname = 'ring_owner')";
    spi::rows(sql, (pg::catalog::database(), role), |row| row.get(1)).pop()
}
