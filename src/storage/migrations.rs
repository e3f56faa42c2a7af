//! Stores the migrations that were started on this node: what each is to do, and how far it has
//! got. The migration worker reads and saves them. Their text stays out of the cluster state, where
//! it would let any peer run code as any role.

use ring_core::cluster::migration::Status;
use ring_core::ports::store::Store;
use ring_core::protocol::jobs::{Assignment, MigrationProgress};
use ring_core::stored::Stored;

use super::Tables;
use crate::pg::{self, spi};
use crate::runtime::error::OrRaise;

/// Stores a new migration. It also deletes those over a day old that the cluster has forgotten, or
/// that were never declared.
pub(super) fn assign(tables: &Tables, assignment: &Assignment) {
    let cluster = tables.cluster();
    let declared = cluster.collections.iter().flat_map(|collection| &collection.migrations);
    spi::execute(
        "DELETE FROM ring_store.migrations WHERE ticket <> ALL ($1) AND assigned_at < now() - interval '1 day'",
        (declared.map(|migration| migration.ticket as i64).collect::<Vec<_>>(),),
    );
    let (stored, progress) =
        (assignment.to_stored(), MigrationProgress::new(assignment).to_stored());
    spi::execute(
        "INSERT INTO ring_store.migrations VALUES ($1, $2, $3, now()) ON CONFLICT DO NOTHING",
        (assignment.ticket as i64, &stored[..], &progress[..]),
    );
}

pub fn load(_: &Tables, ticket: u64) -> Option<(Assignment, MigrationProgress)> {
    let sql = "SELECT assignment, progress FROM ring_store.migrations WHERE ticket = $1";
    let read = |row: &spi::Row| {
        let assignment = Assignment::from_stored(&row.get::<Vec<u8>>(1)).or_raise();
        (assignment, MigrationProgress::from_stored(&row.get::<Vec<u8>>(2)).or_raise())
    };
    spi::rows(sql, (ticket as i64,), read).pop()
}

pub fn save(_: &Tables, ticket: u64, progress: &MigrationProgress) {
    pg::xact::commit_durably();
    spi::execute(
        "UPDATE ring_store.migrations SET progress = $2 WHERE ticket = $1",
        (ticket as i64, &progress.to_stored()[..]),
    );
}

pub(super) fn progress(_: &Tables) -> Vec<(u64, MigrationProgress)> {
    spi::rows("SELECT ticket, progress FROM ring_store.migrations", (), |row| {
        (
            row.get::<i64>(1) as u64,
            MigrationProgress::from_stored(&row.get::<Vec<u8>>(2)).or_raise(),
        )
    })
}

/// Why each running migration that is stuck cannot go on.
pub(super) fn troubles(tables: &Tables) -> Vec<String> {
    let cluster = tables.cluster();
    let declared = cluster.collections.iter().flat_map(|collection| &collection.migrations);
    let running = declared.filter(|migration| migration.status == Status::Running);
    running
        .filter_map(|migration| {
            let cause = load(tables, migration.ticket)?.1.trouble?;
            Some(format!("migration {} cannot go on: {cause}", migration.job))
        })
        .collect()
}
