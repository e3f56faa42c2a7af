//! `ring.repair`, `ring.purge` and `ring.sweep`, which run the maintenance worker's code in the
//! caller's session without its pauses, and `ring.await_sync`.

use std::ffi::CStr;

use pgrx::datum::Interval;
use pgrx::pg_extern;
use pgrx::pg_sys::Oid;
use ring_core::cluster::state::{CollectionId, HiddenKind};
use ring_core::control::sync;
use ring_core::maintenance::{self, Pace};

use super::{administered_collection, duration, require_admin};
use crate::runtime::error::{OrRaise, notice};
use crate::runtime::settings;
use crate::storage::catalog;
use crate::txn::transaction::CREATED_EXTENSION;
use crate::txn::{cluster, declarations, host};

#[pg_extern]
fn repair(table: Option<Oid>) -> i64 {
    let collections = with_hidden(&chosen(c"ring.repair", table));
    host::run(async |host| maintenance::repair::now(host, &collections, settings::policy()).await)
        .or_raise() as i64
}

#[pg_extern]
fn purge(table: Option<Oid>) -> i64 {
    let (origins, policy) = (chosen(c"ring.purge", table), settings::policy());
    let cluster = &catalog::current().cluster;
    let chosen = cluster.users_collections().filter(|each| origins.contains(&each.origin));
    let ids: Vec<CollectionId> = chosen.map(|collection| collection.id).collect();
    // Compare-and-set votes are purged first, since they would keep tombstones in place. The
    // sweeper's own records are left to the maintenance worker.
    let votes: Vec<_> =
        origins.iter().filter_map(|&it| cluster.hidden(HiddenKind::Votes, it)).collect();
    let purged = host::run(async |host| {
        maintenance::fold::run(host, &ids, Pace::AT_ONCE).await?;
        maintenance::purge::run(host, &votes, policy, Pace::AT_ONCE).await?;
        maintenance::purge::run(host, &ids, policy, Pace::AT_ONCE).await
    });
    purged.or_raise() as i64
}

#[pg_extern]
fn sweep(table: Option<Oid>) -> i64 {
    declarations::refuse_if_rules_changed("ring.sweep");
    let (origins, policy) = (chosen(c"ring.sweep", table), settings::policy());
    for collection in &catalog::current().cluster.collections {
        if collection.is_sweep_paused && origins.contains(&collection.origin) {
            notice(format!("sweeping collection \"{}\" is paused, skipping", collection.name));
        }
    }
    host::run(async |host| maintenance::sweep::now(host, &origins, policy).await).or_raise() as i64
}

/// The origins of the collections to work on: that of `table`, which its owner or an administrator
/// may ask for, or with no table all of them, which only an administrator may.
fn chosen(call: &CStr, table: Option<Oid>) -> Vec<CollectionId> {
    cluster::check_can_change(call);
    if table.is_some() {
        return vec![administered_collection(table).origin];
    }
    require_admin("do this for all collections");
    catalog::current().cluster.users_collections().map(|collection| collection.origin).collect()
}

/// The ids of these collections and of the hidden collections that belong to them.
fn with_hidden(origins: &[CollectionId]) -> Vec<CollectionId> {
    let cluster = &catalog::current().cluster;
    cluster.collections.iter().filter(|c| origins.contains(&c.subject())).map(|c| c.id).collect()
}

#[pg_extern]
fn await_sync(timeout: Option<Interval>) -> bool {
    let timeout = duration(timeout);
    CREATED_EXTENSION.get() || host::run(async |host| sync::await_sync(host, timeout).await)
}
