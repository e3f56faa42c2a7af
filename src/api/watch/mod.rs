//! The functions behind the monitoring views, with `ring.ready` and `ring.health` in this file.
//!
//! They are needed most when a node is in trouble, so most of them report a condition for which
//! other calls raise an error.

mod leases;
mod locks;
mod metrics;
mod nodes;
mod partitions;
mod picture;
mod stats;

use pgrx::PgSqlErrorCode::{
    ERRCODE_FEATURE_NOT_SUPPORTED, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
};
use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::{name, pg_extern};
use ring_core::admin::health::readiness::{self, Obstacle};
use ring_core::admin::health::{self, Check, HealthSurvey};
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::Collection;
use ring_core::document::version::NodeId;

use crate::pg::lock::{self, Sole};
use crate::pg::xact::{self, Aborted};
use crate::runtime::error::{bad_argument, required};
use crate::scan::indexable;
use crate::storage::{self, catalog, outbox};
use crate::txn::host;

#[pg_extern]
fn ready(table: Option<Oid>, level: Option<&str>) -> bool {
    let level = level_named(required(level, "level"));
    if check_catalog().is_err() {
        return false;
    }
    let collection = table.map(|table| catalog::collection_behind(table).id);
    let catalog = catalog::current();
    let lacks_table = |it: &Collection| {
        collection.is_none_or(|id| id == it.id) && catalog.table_of(it.id).is_none()
    };
    // Tables are still being made, as after a join. A table that cannot be made at all is left for
    // ring.health to report.
    if catalog.cluster.users_collections().any(lacks_table) && lock::is_running(Sole::MakingTables)
    {
        return false;
    }
    host::run(async |host| readiness::check(host, has_maintenance_worker, collection, level).await)
        .is_ok()
}

fn level_named(name: &str) -> Level {
    let found = Level::EACH.into_iter().find(|level| level.to_string().eq_ignore_ascii_case(name));
    found.unwrap_or_else(|| {
        bad_argument(format!("\"{name}\" is not a consistency level"))
            .hint(format!("They are {}.", Level::EACH.map(|level| level.to_string()).join(", ")))
            .raise()
    })
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn health_list() -> TableIterator<
    'static,
    (
        name!(name, &'static str),
        name!(ok, Option<bool>),
        name!(detail, String),
        name!(hint, Option<String>),
    ),
> {
    let (checks, _) = examine();
    TableIterator::new(
        checks.into_iter().map(|Check { name, ok, detail, hint }| (name, ok, detail, hint)),
    )
}

/// Runs the health checks. Also returns the survey that they are based on, unless this node has no
/// usable cluster state.
fn examine() -> (Vec<Check>, Option<HealthSurvey>) {
    if let Err(obstacle) = check_catalog() {
        return (health::checks_without_peers(&obstacle), None);
    }
    let mut survey = host::run(async |host| HealthSurvey::take(host, has_maintenance_worker).await);
    survey.unusable_indexes = indexable::unusable();
    (survey.checks(), Some(survey))
}

/// Loads the catalog, and returns what keeps this node from serving. Loading is refused in
/// recovery, in a copy of a member's database, and if the catalog is another release's.
fn check_catalog() -> Result<(), Obstacle> {
    let is_refusal = |aborted: &Aborted| {
        matches!(
            aborted.code,
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE | ERRCODE_FEATURE_NOT_SUPPORTED
        )
    };
    let load = || {
        storage::refusals::refuse_if_standalone();
        catalog::current()
    };
    let catalog = xact::catching(is_refusal, load)
        .map_err(|Aborted { message, hint, .. }| Obstacle::Unusable { reason: message, hint })?;
    if catalog.is_rejoining() {
        return Err(Obstacle::Joining);
    }
    if storage::incarnation::displacement::is_displaced(&catalog.cluster) {
        return Err(Obstacle::Displaced);
    }
    Ok(())
}

fn has_maintenance_worker() -> bool {
    lock::is_running(Sole::MaintenanceWorker)
}

/// How many document writes this node owes to `node`.
fn backlog(node: NodeId) -> i64 {
    lock::briefly(|| storage::open(|tables| outbox::owed_documents(tables, node)))
}
