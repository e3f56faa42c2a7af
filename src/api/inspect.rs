//! The SQL functions that show where a document lives and what each replica holds: `ring.token`,
//! `ring.replicas`, `ring.copies` and `ring.local`.
//!
//! They show copies as they are stored. Merging or repairing them would hide the differences that
//! the user is looking for.

use std::collections::BTreeSet;
use std::time::Duration;

use pgrx::PgSqlErrorCode::ERRCODE_WARNING;
use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::{Uuid, name, pg_extern};
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::CollectionId;
use ring_core::cluster::transaction::TxnId;
use ring_core::coordinator::documents::{DocumentTarget, Holding};
use ring_core::coordinator::scan::PAGE_ROWS;
use ring_core::document::key::Span;
use ring_core::document::merge::Document;
use ring_core::ports::host::TimerKind;
use ring_core::ports::ledger::Ledger;
use ring_core::ports::store::Store;
use ring_core::protocol::copies::{Copy, Depth, Read, Select};
use ring_core::query::Content;
use ring_core::replica;

use super::{collection_for, readable};
use crate::pg::jsonb::Jsonb;
use crate::pg::role::Privilege;
use crate::pg::{self, os, sql_id};
use crate::runtime::error::{self, OrRaise};
use crate::runtime::settings;
use crate::storage::{self, drafts};
use crate::txn::host;

const MERGE_TIME: Duration = Duration::from_millis(500);

#[pg_extern]
fn token(table: Oid, id: Uuid) -> i64 {
    collection_for(table, &[Privilege::Select]).key_of(id).token
}

#[pg_extern]
fn replicas(table: Oid, id: Uuid) -> Vec<String> {
    let collection = collection_for(table, &[Privilege::Select]);
    let cluster = &drafts::cluster();
    let placement = cluster.placement(collection.id).or_raise();
    placement
        .replicas(&collection.key_of(id))
        .iter()
        .map(|&node| cluster.name_of(node).into())
        .collect()
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn copies(
    table: Oid,
    id: Uuid,
) -> TableIterator<
    'static,
    (
        name!(node, String),
        name!(doc, Option<Jsonb>),
        name!(deleted, Option<bool>),
        name!(version, Option<String>),
        name!(error, Option<String>),
    ),
> {
    let found = readable(table);
    let (collection, key) = (found.id, found.key_of(id));
    let holdings = host::run(async |host| {
        DocumentTarget { host, collection, key, level: Level::One, pending: None }.holdings().await
    });
    TableIterator::new(holdings.or_raise().into_iter().map(|Holding { node, copy }| match copy {
        Ok(Some(copy)) => {
            (node, visible(&copy), Some(is_deleted(&copy)), Some(copy.versions.to_string()), None)
        }
        Ok(None) => (node, None, None, None, None),
        Err(cause) => {
            let message = format!("node \"{node}\" did not say what it holds: {cause}");
            error::new(ERRCODE_WARNING, message).warn();
            (node, None, None, None, Some(cause))
        }
    }))
}

#[pg_extern]
fn local(
    table: Oid,
) -> TableIterator<'static, (name!(id, Uuid), name!(doc, Option<Jsonb>), name!(deleted, bool))> {
    let collection = readable(table).id;
    await_staged_writes(collection);
    let mut unread = Some(Span::ALL);
    let pages = std::iter::from_fn(move || {
        let select =
            Select::Spans { spans: vec![unread.take()?], limit: PAGE_ROWS, scan_filter: None };
        let read = Read { collection, select, content: Content::All, depth: Depth::NONE };
        let page = storage::open(|tables| replica::read(tables, &read, &mut 0));
        unread = page.cut_at.and_then(|key| Span::ALL.after(key));
        Some(page.copies)
    });
    TableIterator::new(pages.flatten().filter_map(|copy: Copy| {
        let id = sql_id(copy.key.id);
        copy.into_document().map(|document| (id, visible(&document), is_deleted(&document)))
    }))
}

/// A commit is acknowledged a moment before its replicas merge it. One that stays undecided must not
/// keep an operator from looking, so the wait is short.
fn await_staged_writes(collection: CollectionId) {
    let staged = || -> BTreeSet<TxnId> {
        let marks = storage::open(|tables| match tables.cluster().has_locks() {
            true => tables.marks(collection, &[Span::ALL]),
            false => Vec::new(),
        });
        marks.into_iter().map(|(txn, _)| txn).collect()
    };
    let deadline = os::now() + settings::scaled(TimerKind::Patience, MERGE_TIME);
    let awaited = staged();
    while !awaited.is_disjoint(&staged()) && os::now() < deadline {
        pg::wait::for_latch(os::now() + Duration::from_millis(1));
    }
}

fn visible(document: &Document) -> Option<Jsonb> {
    document.visible(os::wall_clock()).cloned().map(Jsonb)
}

/// Whether the document was deleted, has expired or was swept.
fn is_deleted(document: &Document) -> bool {
    document.versions.base.is_some() && !document.versions.is_visible(os::wall_clock())
}
