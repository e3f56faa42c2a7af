//! Gathers this node's part of `ring.health`, for `Store::report`. The maintenance worker makes the
//! report, and much else waits for that worker, so each query must be short and wait for no lock.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use pgrx::pg_sys::Oid;
use ring_core::cluster::state::{Cluster, Collection, CollectionId, Grant};
use ring_core::document::version::{Micros, NodeId};
use ring_core::protocol::report::{
    BlockedJob, MOST_COUNTED, MoveProgress, NodeReport, OutboxBacklog, Table, TaskKind, Trouble,
};

use super::catalog::{self, Catalog};
use super::tables::copies_name;
use super::{Tables, heaps, migrations, outbox, rights};
use crate::pg::lock::Mode;
use crate::pg::{self, os, spi};
use crate::runtime::settings;

thread_local! {
    /// Only the maintenance worker sets these, which is why that process makes the report.
    pub static TROUBLES: RefCell<BTreeMap<TaskKind, Trouble>> = RefCell::default();
    pub static LAST_REPAIR: Cell<Option<Micros>> = const { Cell::new(None) };
    pub static MOVED: Cell<Option<MoveProgress>> = const { Cell::new(None) };
    pub static INDEX_LACKS_SLOT: Cell<bool> = const { Cell::new(false) };
    pub static MIGRATION_LACKS_SLOT: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn of_this_node(tables: &Tables) -> NodeReport {
    let (catalog, clock) = (catalog::current(), os::wall_clock());
    let cluster = &catalog.cluster;
    let of_indexes =
        "SELECT 'an index could not be built or dropped: ' || message FROM ring_store.job_failures";
    let mut job_failures = spi::rows(of_indexes, (), |row| row.get(1));
    job_failures.extend(migrations::troubles(tables));
    let missing_roles = missing_roles(cluster);
    NodeReport {
        clock,
        outbox_bytes: outbox::bytes(),
        outbox_limit: settings::outbox_limit(),
        dropped_hints: outbox::receivers(tables),
        troubles: TROUBLES.with_borrow(|troubles| troubles.clone().into_iter().collect()),
        last_repair: LAST_REPAIR.get(),
        job_failures,
        moved: MOVED.get(),
        owed: cluster.peers().filter_map(|peer| owed(tables, peer.id, clock)).collect(),
        unindexed_rows: cluster.users_collections().filter_map(unindexed_rows).collect(),
        lacks_worker_slot: INDEX_LACKS_SLOT.get() || MIGRATION_LACKS_SLOT.get(),
        blocked_jobs: blocked_jobs(),
        tables: tables_by_origin(&catalog, &missing_roles),
        missing_roles,
        superusers: superusers(),
    }
}

/// What is owed to a node in hints. The age comes from the oldest hint's versions, so a restart
/// does not reset it.
fn owed(tables: &Tables, node: NodeId, now: Micros) -> Option<OutboxBacklog> {
    let oldest = outbox::hints(tables, node, 1).pop()?;
    let stamped = oldest.writes.iter().map(|write| write.document.versions.latest_time()).min()?;
    let sql = "SELECT coalesce(sum(documents), 0)
               FROM (SELECT documents FROM ring_store.hints WHERE node = $1 LIMIT $2) AS hints";
    let writes: i64 = spi::query(sql, (node.0 as i64, MOST_COUNTED as i64), |rows| rows[0].get(1));
    Some(OutboxBacklog { node, writes: writes as u64, age: now.saturating_sub(stamped) })
}

/// Counts the rows that are in no index. A table under an exclusive lock is skipped, not waited
/// for.
fn unindexed_rows(collection: &Collection) -> Option<(CollectionId, u64)> {
    if collection.indexes.is_empty() || heaps::has_none(heaps::UNINDEXED_ROWS, collection.id) {
        return None;
    }
    let name = copies_name(collection.id);
    pg::catalog::relation("ring_store", &name)
        .filter(|&table| pg::lock::try_table(table, Mode::AccessShare))?;
    let sql = format!(
        "SELECT count(*) FROM (SELECT FROM ring_store.{name} WHERE NOT indexed LIMIT $1) AS copies"
    );
    let rows: i64 = spi::query(&sql, (MOST_COUNTED as i64,), |rows| rows[0].get(1));
    (rows > 0).then_some((collection.id, rows as u64))
}

fn blocked_jobs() -> Vec<BlockedJob> {
    let sql = format!(
        "WITH locks AS MATERIALIZED (TABLE pg_locks)
         SELECT (extract(epoch FROM clock_timestamp() - waitstart) * 1000000)::bigint, pg_blocking_pids(pid)
         FROM locks WHERE waitstart IS NOT NULL AND pid IN (SELECT pid FROM locks WHERE {})",
        pg::lock::marks_job()
    );
    spi::rows(&sql, (), |row| BlockedJob {
        waited: row.get::<i64>(1).max(0) as Micros,
        blockers: row.get(2),
    })
}

fn missing_roles(cluster: &Cluster) -> BTreeSet<String> {
    let mut named = BTreeSet::new();
    for collection in cluster.users_collections() {
        named.insert(collection.owner.clone());
        named.extend(collection.granted().map(|grant| grant.role));
    }
    let sql = "SELECT role FROM unnest($1) AS role
               WHERE role <> 'public' AND NOT EXISTS (SELECT FROM pg_roles WHERE rolname = role)";
    spi::rows(sql, (Vec::from_iter(named),), |row| row.get(1)).into_iter().collect()
}

fn superusers() -> BTreeSet<String> {
    let sql = "SELECT rolname::text FROM pg_roles WHERE rolsuper";
    spi::rows(sql, (), |row| row.get(1)).into_iter().collect()
}

fn tables_by_origin(
    catalog: &Catalog,
    missing_roles: &BTreeSet<String>,
) -> BTreeMap<CollectionId, Table> {
    // Superusers have every privilege, under names that may differ between servers. MAINTAIN is
    // part of ALL only from PostgreSQL 17.
    let sql = "SELECT class.oid, coalesce(rolname::text, 'public'), privilege
               FROM pg_class AS class CROSS JOIN LATERAL (
                   SELECT relowner, $2
                   UNION ALL
                   SELECT grantee, concat_ws(' ', privilege_type, '(' || attname || ')',
                                             CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
                   FROM (SELECT NULL, relacl UNION ALL
                         SELECT attname::text, attacl FROM pg_attribute WHERE attrelid = class.oid) AS acls (attname, acl),
                        aclexplode(acl)
                   WHERE grantee <> relowner AND privilege_type <> 'MAINTAIN'
               ) AS held (role, privilege)
               LEFT JOIN pg_roles ON pg_roles.oid = role
               WHERE class.oid = ANY ($1) AND rolsuper IS NOT TRUE";
    let relations: Vec<Oid> = catalog.tables.iter().filter_map(|(_, table)| *table).collect();
    let mut held = BTreeMap::<u32, BTreeSet<(String, String)>>::new();
    spi::rows(sql, (relations, Table::OWNERSHIP), |row| {
        held.entry(row.get::<Oid>(1).to_u32()).or_default().insert((row.get(2), row.get(3)));
    });
    let applied = rights::applied();
    let is_due = |table: Oid, Grant { role, privilege, epoch, .. }| {
        Grant::PRIVILEGES.contains(&privilege.as_str())
            && !missing_roles.contains(&role)
            && applied.get(&(table.to_u32(), role, privilege)) < Some(&epoch)
    };
    let table = |collection: &Collection| {
        let relation = catalog.table_of(collection.id);
        let is_behind =
            relation.is_some_and(|table| collection.granted().any(|it| is_due(table, it)));
        let grant_epoch = if is_behind { 0 } else { collection.grant_epoch() };
        let privileges = relation.map(|it| held.remove(&it.to_u32()).unwrap_or_default());
        (collection.origin, Table { grant_epoch, privileges })
    };
    catalog.cluster.users_collections().map(table).collect()
}
