//! `ring.locks`, which shows who holds each row lock in the cluster, and who waits for whom.
//!
//! An id can give away a document's key, so only a role that may read the collection sees it.

use std::collections::BTreeMap;

use pgrx::PgSqlErrorCode::ERRCODE_WARNING;
use pgrx::datum::TimestampWithTimeZone;
use pgrx::iter::TableIterator;
use pgrx::{Uuid, name, pg_extern};
use ring_core::admin::locks::{self, Listed, Queued};
use ring_core::cluster::lock::LockScope;
use ring_core::cluster::transaction::TxnId;

use super::check_catalog;
use crate::api::jobs::watches_cluster;
use crate::pg::role::Privilege;
use crate::pg::{sql_id, time};
use crate::runtime::error;
use crate::storage::access;
use crate::storage::catalog;
use crate::txn::host;

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn lock_list() -> TableIterator<
    'static,
    (
        name!(collection, String),
        name!(id, Option<Uuid>),
        name!(slot, Option<i32>),
        name!(mode, String),
        name!(granted, bool),
        name!(node, String),
        name!(pid, i32),
        name!(waiting_since, Option<TimestampWithTimeZone>),
        name!(blocked_by, Vec<String>),
        name!(manager, String),
    ),
> {
    if check_catalog().is_err() {
        return TableIterator::empty();
    }
    let (catalog, sees_all) = (catalog::current(), watches_cluster());
    let (listed, silent) = host::run(async |host| locks::list(host, &catalog.cluster).await);
    for node in silent {
        let node = catalog.cluster.name_of(node);
        error::new(ERRCODE_WARNING, format!("node \"{node}\" did not say which locks it keeps"))
            .hint("They are missing from the list. ring.nodes shows whether it is up.")
            .warn();
    }
    let mut readable = BTreeMap::new();
    TableIterator::new(listed.into_iter().filter_map(
        move |((lock, txn), Listed { manager, queued })| {
            let cluster = &catalog.cluster;
            let may_read = *readable.entry(lock.collection).or_insert_with(|| {
                let table = catalog.table_of(lock.collection);
                table.is_some_and(|table| access::has(table, Privilege::Select))
            });
            let collection =
                cluster.collection(lock.collection).ok().filter(|_| may_read || sees_all)?;
            let id = match lock.scope {
                LockScope::Row(key) if may_read => Some(sql_id(key.id)),
                LockScope::Row(_) | LockScope::Slot(_) => None,
            };
            let session = |txn: &TxnId| format!("{}@{}", txn.process, cluster.name_of(txn.node));
            Some((
                collection.name.to_string(),
                id,
                may_read.then(|| lock.slot() as i32),
                lock.mode.to_string(),
                queued.is_none(),
                cluster.name_of(txn.node).into(),
                txn.process as i32,
                queued.as_ref().map(|queued| time::to_sql(queued.since)),
                queued.iter().flat_map(|Queued { blockers, .. }| blockers).map(session).collect(),
                cluster.name_of(manager).into(),
            ))
        },
    ))
}
