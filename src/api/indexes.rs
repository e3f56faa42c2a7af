//! Indexes, and the jobs that build them.

use pgrx::datum::Interval;
use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::{name, pg_extern};
use ring_core::coordinator::indexes::{self, Job};
use ring_core::error::Error;
use ring_core::identity::Path;
use ring_core::state::IndexDefinition;

use super::{duration, owned_collection, short_name};
use crate::error::{OrRaise, bad_argument, required};
use crate::pg::{self, role, spi};
use crate::session::{cluster, host};
use crate::store::catalog;

const LONGEST_DEFINITION: usize = 8192;

#[pg_extern]
fn create_index(table: Option<Oid>, name: Option<&str>, definition: Option<&str>) -> i64 {
    let (collection, name) = (owned_collection(table), short_name(name, "name"));
    pg::xact::refuse_if_read_only(c"ring.create_index");
    let definition =
        checked(required(definition, "definition"), &collection.identity().partition_by);
    cluster::change(c"ring.create_index", async |host| {
        indexes::create(host, collection.origin, name, &definition).await
    })
    .or_raise() as i64
}

/// Has Postgres check the definition, with the caller's own rights, and spell it in its own way.
fn checked(definition: &str, partition_by: &[Path]) -> IndexDefinition {
    if definition.len() > LONGEST_DEFINITION {
        bad_argument(format!("an index's definition must have at most {LONGEST_DEFINITION} bytes"))
            .raise();
    }
    if pg::ddl::ends_statement_or_names_schema(definition) {
        bad_argument("an index's definition must have no semicolon, and name no schema")
            .hint("It may use only built-in functions, operators and types, which every node has.")
            .raise();
    }
    let fields: Vec<String> = partition_by.iter().map(Path::to_string).collect();
    spi::query("SELECT * FROM ring.check_index($1, $2)", (definition, fields), |rows| {
        IndexDefinition { columns: rows[0].get(1), predicate: rows[0].optional(2) }
    })
}

#[pg_extern]
fn drop_index(table: Option<Oid>, name: Option<&str>) {
    let (collection, name) = (owned_collection(table), required(name, "name"));
    cluster::change(c"ring.drop_index", async |host| {
        indexes::drop(host, collection.origin, name).await
    })
    .or_raise();
}

#[pg_extern]
fn await_job(id: Option<i64>, timeout: Option<Interval>) -> bool {
    let (id, timeout) = (required(id, "id") as u64, duration(timeout));
    host::run(async |host| indexes::await_job(host, id, timeout).await).or_raise()
}

/// False if the job had finished, in which case its index stays.
#[pg_extern]
fn cancel_job(id: Option<i64>) -> bool {
    let id = required(id, "id") as u64;
    let job = jobs().into_iter().find(|job| job.index.job == id).ok_or(Error::NoJob(id)).or_raise();
    let is_running = !job.is_done();
    let table = catalog::current().foreign_table(job.collection.id);
    if is_running {
        drop_index(table, Some(&job.index.name));
    }
    is_running
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn job_list() -> TableIterator<
    'static,
    (
        name!(id, i64),
        name!(kind, &'static str),
        name!(collection, String),
        name!(state, &'static str),
        name!(done, i64),
        name!(total, i64),
        name!(errors, i64),
        name!(detail, String),
    ),
> {
    let row = |job: Job| {
        let reported = job.nodes.iter().filter_map(|(_, progress)| progress.as_ref());
        let errors: u64 = reported.map(|progress| progress.unindexed_rows).sum();
        let state = if job.is_done() { "done" } else { "running" };
        let (done, total) = (job.nodes_ready() as i64, job.nodes.len() as i64);
        (
            job.index.job as i64,
            "index",
            job.collection.name.to_string(),
            state,
            done,
            total,
            errors as i64,
            detail(&job),
        )
    };
    TableIterator::new(jobs().into_iter().map(row))
}

/// Those of the caller's own collections, or all for those who watch the cluster.
fn jobs() -> Vec<Job> {
    let sees_all = ["ring_admin", "ring_monitor"].into_iter().any(role::has_privileges_of);
    let mut jobs = host::run(async |host| indexes::jobs(host).await);
    jobs.retain(|job| {
        sees_all || catalog::current().foreign_table(job.collection.id).is_some_and(role::owns)
    });
    jobs
}

fn detail(job: &Job) -> String {
    let IndexDefinition { columns, predicate } = &job.index.definition;
    let predicate =
        predicate.as_ref().map(|predicate| format!(" WHERE {predicate}")).unwrap_or_default();
    let troubles = job.nodes.iter().filter_map(|(node, progress)| match progress {
        Some(progress) => Some(format!("; node \"{node}\": {}", progress.failure.as_ref()?)),
        None => Some(format!("; node \"{node}\" did not report")),
    });
    format!("{}: {columns}{predicate}{}", job.index.name, troubles.collect::<String>())
}
