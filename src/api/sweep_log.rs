//! `ring.sweep_log`, which lists what the sweeper changed, and the ways to undo or erase an entry.
//!
//! Entries hold documents, so access to them needs privileges on the collection that they came
//! from.

use pgrx::datum::TimestampWithTimeZone;
use pgrx::datum::TryFromDatumError;
use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::prelude::{AllocatedByPostgres, PgHeapTuple, PgTrigger, pg_trigger};
use pgrx::{Uuid, name, pg_extern};
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::{Collection, HiddenKind};
use ring_core::coordinator::read::Sources;
use ring_core::coordinator::scan::Cursor;
use ring_core::coordinator::write_set::PendingChange;
use ring_core::document::key::Span;
use ring_core::maintenance::sweep::log::{LogEntry, LogTarget, erase};
use ring_core::maintenance::sweep::undo::Undo;

use super::collection_for;
use crate::pg::jsonb::Jsonb;
use crate::pg::role::Privilege;
use crate::pg::{sql_id, time, xact};
use crate::runtime::error::{OrRaise, required};
use crate::runtime::settings;
use crate::storage;
use crate::storage::access;
use crate::storage::catalog::{self, Found};
use crate::txn::locks::{self, Waiting};
use crate::txn::transaction::{self, WRITES};
use crate::txn::{declarations, document, host};

/// Lists the log entries of the collections that the caller may read.
#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn sweep_log_list() -> TableIterator<
    'static,
    (
        name!(collection, String),
        name!(id, Uuid),
        name!(path, String),
        name!(action, &'static str),
        name!(targets, Vec<String>),
        name!(reason, Option<&'static str>),
        name!(doc, Option<Jsonb>),
        name!(swept_at, TimestampWithTimeZone),
        name!(undone_at, Option<TimestampWithTimeZone>),
        name!(entry, Uuid),
    ),
> {
    document::refuse_isolated_read();
    let catalog = catalog::current();
    let readable_log = |collection: &Collection| {
        catalog.table_of(collection.id).filter(|&table| access::has(table, Privilege::Select))?;
        Some((
            collection.name.to_string(),
            catalog.cluster.hidden(HiddenKind::Log, collection.origin)?,
        ))
    };
    let logs: Vec<_> = catalog.cluster.users_collections().filter_map(readable_log).collect();
    TableIterator::new(logs.into_iter().flat_map(|(name, log)| {
        let mut cursor =
            Cursor::new(log, settings::read_level(), Sources::Nearest, vec![Span::ALL]);
        let stored =
            std::iter::from_fn(move || host::run(async |host| cursor.next(host).await).or_raise());
        let entries = stored
            .filter(move |&(key, _)| !WRITES.with_borrow(|own| erase::is_erased(own, log, key)))
            .filter_map(|(key, stored)| {
                Some((key, LogEntry::read(key, &stored.content).or_raise()?))
            });
        entries.map(move |(key, entry)| {
            (
                name.clone(),
                sql_id(entry.id),
                entry.path.clone(),
                entry.action.name(),
                entry.targets.iter().map(LogTarget::text).collect(),
                entry.targets.first().map(|target| target.reason.name()),
                entry.doc().map(Jsonb),
                time::to_sql(entry.swept_at),
                entry.undone_at.map(time::to_sql),
                sql_id(key.id),
            )
        })
    }))
}

/// Runs instead of the `DELETE` of each row of `ring.sweep_log`.
#[pg_trigger]
fn erase_from_sweep_log<'a>(
    trigger: &'a PgTrigger<'a>,
) -> Result<Option<PgHeapTuple<'a, AllocatedByPostgres>>, TryFromDatumError> {
    let row = required(trigger.old(), "the row to delete");
    let name: String = required(row.get_by_name("collection")?, "collection");
    let entry: Uuid = required(row.get_by_name("entry")?, "entry");
    let (catalog, entry) = (catalog::current(), uuid::Uuid::from_bytes(*entry.as_bytes()));
    let mut is_erased = false;
    // Several collections may match, since names with dots in them can print alike.
    for listed in catalog.cluster.users_collections().filter(|it| it.name.to_string() == name) {
        let privileges = [Privilege::Select, Privilege::Delete];
        let collection = collection_for(catalog.require_table(listed), &privileges);
        document::refuse_if_isolated();
        let traces = WRITES
            .with(|own| host::run(async |host| erase::traces(host, &collection, entry, own).await));
        for (collection, key) in traces.or_raise() {
            transaction::record(collection, key, &PendingChange::Delete, erase::LEVEL, None);
            is_erased = true;
        }
    }
    Ok(is_erased.then_some(row))
}

/// Undoes the sweeper's changes since a time. With no `table`, it covers every collection that has
/// a log.
#[pg_extern]
fn undo_sweep(table: Option<Oid>, since: Option<TimestampWithTimeZone>, id: Option<Uuid>) -> i64 {
    xact::refuse_if_read_only(c"ring.undo_sweep");
    document::refuse_if_isolated();
    let (catalog, since) = (catalog::current(), time::from_sql(required(since, "since")));
    let has_log = |c: &&Collection| catalog.cluster.hidden(HiddenKind::Log, c.origin).is_some();
    let all =
        || catalog.cluster.users_collections().filter(has_log).map(|c| catalog.require_table(c));
    let tables: Vec<Oid> = table.map_or_else(|| all().collect(), |table| vec![table]);
    let privileges = [Privilege::Select, Privilege::Insert, Privilege::Update];
    let collections: Vec<_> =
        tables.into_iter().map(|table| collection_for(table, &privileges)).collect();

    if collections.iter().any(|collection| storage::drafts::is_empty(collection.id)) {
        declarations::commit_first(
            "ring.undo_sweep cannot follow a TRUNCATE or a creation of its collection".into(),
        );
    }

    let (level, id) =
        (settings::write_level(), id.map(|id| uuid::Uuid::from_bytes(*id.as_bytes())));
    let record = &|collection, key, change: &_, floor| {
        transaction::record(collection, key, change, level, floor)
    };
    let undo = |collection: &Found| {
        locks::with_locker(collection.id, Waiting::Wait, |locker| {
            WRITES.with(|own| {
                host::run(async |host| {
                    Undo { host, collection, level: level.max(Level::One), locker, own, record }
                        .since(since, id)
                        .await
                })
            })
        })
    };
    collections.iter().map(|collection| undo(collection).or_raise() as i64).sum()
}
