//! `ring.jobs`, `ring.await_job` and `ring.cancel_job`, for index builds, migrations and changes of
//! placement.
//!
//! The list must not reveal a collection's contents, so a migration's expression and errors are
//! shown only to those who may read the collection.

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::datum::Interval;
use pgrx::iter::TableIterator;
use pgrx::{name, pg_extern};
use ring_core::cluster::change::{ChangeKind, PlacementChange};
use ring_core::cluster::error::Error;
use ring_core::cluster::migration::Status;
use ring_core::cluster::state::{Collection, CollectionId, IndexDefinition};
use ring_core::control::declarations::Alteration;
use ring_core::control::indexes::{self, Uncommitted};
use ring_core::control::{changes, migrations};
use ring_core::protocol::jobs::MigrationProgress;

use super::duration;
use crate::pg::lock::{self, WorkClaim};
use crate::pg::role::{self, Privilege};
use crate::pg::statement;
use crate::runtime::error::{self, OrRaise, required};
use crate::storage::access;
use crate::storage::catalog;
use crate::txn::declarations::{self, Then};
use crate::txn::{cluster, host};

#[pg_extern]
fn await_job(id: Option<i64>, timeout: Option<Interval>) -> bool {
    let (id, timeout) = (required(id, "id") as u64, duration(timeout));
    if declarations::has_call_of("cancel_job") {
        declarations::commit_first(
            "ring.await_job cannot follow ring.cancel_job in the same transaction".into(),
        );
    }
    let is_built = |collection: &Collection| collection.indexes.iter().any(|index| index.job == id);
    // The index is on an uncommitted collection, so there is no build to wait for.
    if declarations::has_index(id) && !catalog::current().cluster.collections.iter().any(is_built) {
        return true;
    }
    let wait = async |host: &host::PgHost| match migrations::await_job(host, id, timeout).await {
        Some(is_done) => Ok(is_done),
        None => indexes::await_job(host, id, timeout).await,
    };
    if catalog::current().cluster.change_of(id).is_some() {
        return host::run(async |host| changes::await_job(host, id, timeout).await);
    }
    host::run(wait).or_raise()
}

/// Returns false if the job had already ended, in which case its effects stay.
#[pg_extern]
fn cancel_job(id: Option<i64>) -> bool {
    let (id, catalog) = (required(id, "id") as u64, catalog::current());
    if let Some(change) = catalog.cluster.change_of(id) {
        match &change.kind {
            ChangeKind::Copies(origin, _) => {
                let collection = catalog.cluster.with_origin(*origin).ok();
                if let Some(collection) = collection {
                    super::administered_collection(Some(catalog.require_table(collection)));
                }
            }
            _ => super::require_admin("cancel a change of members"),
        }
        return cancel(id, change.target.is_some(), move || {
            cluster::change(c"ring.cancel_job", async |host| changes::cancel(host, id).await)
                .or_raise()
        });
    }
    if let Some((collection, migration)) = catalog.cluster.migration(id) {
        let origin = super::administered_collection(Some(catalog.require_table(collection))).origin;
        let ticket = migration.ticket;
        return cancel(id, migration.status == Status::Running, move || {
            let end =
                async |host: &_| migrations::end(host, origin, ticket, Status::Cancelled).await;
            cluster::change(c"ring.cancel_job", end).or_raise() == Some(Status::Cancelled)
        });
    }
    let job =
        index_jobs().into_iter().find(|job| job.index.job == id).ok_or(Error::NoJob(id)).or_raise();
    let is_running = !job.is_done();
    if is_running {
        declarations::prepare(c"ring.cancel_job");
        let collection = super::owned_collection(catalog.table_of(job.collection.id));
        declarations::alter(&collection, Alteration::DropIndex(id));
    }
    is_running
}

/// Cancels a running job through `end`, which returns whether the job was still running. If `end`
/// has to wait for the commit, the caller has been told true by then, so the commit fails if the
/// job has ended meanwhile.
fn cancel(id: u64, is_running: bool, end: impl FnOnce() -> bool + 'static) -> bool {
    if is_running && statement::is_only_a_call_of("cancel_job") {
        return end();
    }
    if is_running {
        declarations::now_or_at_commit("cancel_job", Then::Anything, move |_| {
            if !end() {
                let message = format!("job {id} has ended before the commit could cancel it");
                error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .hint("ring.jobs shows how it ended.")
                    .raise();
            }
        });
    }
    is_running
}

type JobRow = (
    i64,
    &'static str,
    Option<String>,
    &'static str,
    Option<i64>,
    Option<i64>,
    Option<i64>,
    String,
);

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn job_list() -> TableIterator<
    'static,
    (
        name!(id, i64),
        name!(kind, &'static str),
        name!(collection, Option<String>),
        name!(state, &'static str),
        name!(done, Option<i64>),
        name!(total, Option<i64>),
        name!(errors, Option<i64>),
        name!(detail, String),
    ),
> {
    let migrations = host::run(async |host| migrations::jobs(host).await);
    let migrations = migrations.into_iter().filter(|job| is_shown(job.collection));
    let mut rows: Vec<JobRow> =
        index_jobs().iter().map(index_row).chain(migrations.filter_map(migration_row)).collect();
    rows.extend(change_rows());
    rows.sort_by_key(|row| row.0);
    TableIterator::new(rows)
}

fn index_jobs() -> Vec<indexes::IndexJob> {
    let mut jobs = host::run(async |host| indexes::jobs(host).await);
    let me = catalog::current().cluster.me;
    // Only its own node knows whether the transaction of an uncommitted index is still open.
    jobs.retain_mut(|job| {
        if let Some(Uncommitted { name, node, ticket }) = Uncommitted::of(&job.index) {
            let is_open = node == me && lock::is_claimed(WorkClaim::Index(ticket));
            if !is_open && !declarations::has_index(job.index.job) {
                return false;
            }
            job.index.name = name.into();
        }
        is_shown(job.collection.id)
    });
    jobs
}

/// Whether the caller may see this collection's jobs: its owner may, as may `ring_admin` and
/// `ring_monitor`.
fn is_shown(collection: CollectionId) -> bool {
    watches_cluster() || catalog::current().table_of(collection).is_some_and(role::owns)
}

fn index_row(job: &indexes::IndexJob) -> JobRow {
    let reported = job.nodes.iter().filter_map(|(_, progress)| progress.as_ref());
    let errors: u64 = reported.map(|progress| progress.unindexed_rows).sum();
    let IndexDefinition { columns, predicate } = &job.index.definition;
    let predicate =
        predicate.as_ref().map(|predicate| format!(" WHERE {predicate}")).unwrap_or_default();
    let troubles = job.nodes.iter().filter_map(|(node, progress)| match progress {
        Some(progress) => Some(format!("; node \"{node}\": {}", progress.failure.as_ref()?)),
        None => Some(format!("; node \"{node}\" did not report")),
    });
    (
        job.index.job as i64,
        "index",
        Some(job.collection.name.to_string()),
        if job.is_done() { "done" } else { "running" },
        Some(job.nodes_ready() as i64),
        Some(job.nodes.len() as i64),
        Some(errors as i64),
        format!("{}: {columns}{predicate}{}", job.index.name, troubles.collect::<String>()),
    )
}

fn migration_row(
    migrations::MigrationJob { collection, migration, progress }: migrations::MigrationJob,
) -> Option<JobRow> {
    let catalog = catalog::current();
    let may_read =
        catalog.table_of(collection).is_some_and(|table| access::has(table, Privilege::Select));
    let describe = |progress: &MigrationProgress| {
        let verb = if migration.dry_run { "would change" } else { "changed" };
        let mut parts = vec![format!("{verb} {} documents", progress.changed)];
        // An error may quote a document's values, and an expression may hold some.
        if may_read {
            parts.insert(0, progress.expression.clone());
            parts.extend(
                progress
                    .first_error
                    .iter()
                    .map(|(id, cause)| format!("first error, in {id}: {cause}")),
            );
        }
        parts.extend(progress.trouble.clone());
        parts.join("; ")
    };
    let silent = || match catalog.cluster.member(migration.runner) {
        Some(runner) => format!("node \"{}\" did not report", runner.name),
        None => "its node is no longer a member".into(),
    };
    let progress = progress.as_ref();
    Some((
        migration.job as i64,
        if migration.dry_run { "dry run" } else { "migration" },
        Some(catalog.cluster.collection(collection).ok()?.name.to_string()),
        match migration.status {
            Status::Running => "running",
            Status::Done => "done",
            Status::Cancelled => "cancelled",
            Status::Failed => "failed",
        },
        progress.map(|progress| progress.done as i64),
        progress.and_then(MigrationProgress::total).map(|total| total as i64),
        progress.map(|progress| progress.errors as i64),
        progress.map_or_else(silent, describe),
    ))
}

pub(super) fn watches_cluster() -> bool {
    ["ring_admin", "ring_monitor"].into_iter().any(role::has_privileges_of)
}

fn change_rows() -> Vec<JobRow> {
    let cluster = &catalog::current().cluster;
    let moved = host::run(async |host| changes::progress(host).await);
    let row = |change: &PlacementChange| {
        let (kind, collection) = match &change.kind {
            ChangeKind::Join(_) => ("join", None),
            ChangeKind::Leave(_) => ("leave", None),
            ChangeKind::Removal => ("removal", None),
            ChangeKind::Copies(origin, _) => ("copies", cluster.with_origin(*origin).ok()),
        };
        let is_running = cluster.change.as_ref() == Some(change);
        let state = match (is_running, change.is_cancelled) {
            (true, _) => "running",
            (false, true) => "cancelled",
            (false, false) => "done",
        };
        let step = match (is_running, &change.target, change.is_cancelled) {
            (false, ..) => "",
            (true, Some(_), _) => ": copying",
            (true, None, false) => ": dropping old copies",
            (true, None, true) => ": cancelled, dropping new copies",
        };
        let moved = moved.filter(|moved| moved.job == change.job);
        let (done, total) = moved.map(|moved| (moved.done as i64, moved.total as i64)).unzip();
        let name = collection.map(|collection| collection.name.to_string());
        (watches_cluster() || collection.is_some_and(|collection| is_shown(collection.id))).then(
            || {
                (
                    change.job as i64,
                    kind,
                    name,
                    state,
                    done,
                    total,
                    None,
                    format!("{}{step}", change.description),
                )
            },
        )
    };
    cluster.past_changes.iter().chain(&cluster.change).filter_map(row).collect()
}
