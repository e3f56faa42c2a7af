//! The index job: a worker that builds or drops one index and exits. The maintenance worker starts
//! one whenever this node's indexes differ from those declared. A concurrent build or drop blocks
//! no write, but waits for old transactions, which the maintenance worker must never do.
//!
//! A build's last step waits for every older snapshot in the database, including that of a session
//! in `await_job`. Copies are read only as they were after their index was seen to be
//! valid, so that wait protects nobody. The maintenance worker cancels the wait, and the job marks
//! the index valid itself.

use pgrx::pg_sys::Oid;
use ring_core::cluster::state::{CollectionId, Index};
use ring_core::document::key::Span;
use ring_core::ports::host::Instant;
use ring_core::ports::store::Store;
use ring_core::ports::tables::{IndexJobs, IndexWork};

use super::maintenance_worker::try_in_store;
use crate::pg::worker::Child;
use crate::pg::xact::{self, Aborted};
use crate::pg::{self, ddl, os, spi};
use crate::runtime::settings;
use crate::storage::report::INDEX_LACKS_SLOT;
use crate::storage::{self, Tables, heaps, indexes, own_indexes, tables};

const NAME: &str = "pg_ring index";
/// The backend types of all workers that run jobs.
const NAMES: [&str; 2] = [NAME, super::migration::NAME];

/// The indexes to drop and to build on this node, in the order in which to do that.
fn outstanding(tables: &Tables) -> Vec<IndexWork> {
    let cluster = tables.cluster();
    let declared = cluster
        .collections
        .iter()
        .flat_map(|c| c.indexes.iter().map(|index| (c.id, index.clone())));
    let named = declared
        .chain(own_indexes::of(&cluster))
        .map(|(collection, index)| (indexes::name(collection, index.job), (collection, index)));
    let mut all = ring_core::maintenance::indexes::outstanding(named, indexes::existing(tables));
    all.extend(indexes::missing_on_ids(&cluster));
    all
}

/// Starts and watches index jobs from the maintenance worker, for
/// [`ring_core::maintenance::indexes`].
pub struct PgIndexJobs;

impl IndexJobs for PgIndexJobs {
    type Job = Child;

    fn now(&self) -> Instant {
        os::now()
    }

    /// Also clears the recorded failures of work that is no longer wanted, since no job would.
    fn survey(&self) -> Option<Vec<IndexWork>> {
        try_in_store("list indexes", |tables| {
            let outstanding = outstanding(tables);
            let names = Vec::from_iter(outstanding.iter().map(|work| work.name.clone()));
            indexes::keep_failures_of(tables, &names);
            outstanding
        })
    }

    fn start(&self, work: &IndexWork) -> Option<Child> {
        let child = Child::start(NAME, "pg_ring_job", pg::catalog::database(), &work.name);
        if child.is_none() {
            pgrx::warning!(
                "pg_ring has no worker slot free to build or drop an index: raise max_worker_processes"
            );
        }
        child
    }

    fn has_stopped(&self, job: &Child) -> bool {
        job.has_stopped()
    }

    fn stop(&self, job: &Child) {
        job.stop();
    }

    fn note_lack_of_process(&self, is_lacking: bool) {
        INDEX_LACKS_SLOT.set(is_lacking);
    }
}

/// Cancels a build's final wait for old snapshots. The maintenance worker calls this as a
/// superuser.
pub fn end_wait_for_snapshots() {
    let sql = "SELECT pg_cancel_backend(pid) FROM pg_stat_progress_create_index JOIN pg_stat_activity USING (pid, datname)
               WHERE backend_type = $1 AND datname = current_database() AND phase = 'waiting for old snapshots'";
    spi::execute(sql, (NAME,));
}

/// Terminates a job that blocks a command which needs an exclusive lock, as `DROP EXTENSION` does.
/// Like autovacuum, the job gives way, because all other users of the table queue behind that
/// command. The maintenance worker calls this as a superuser.
pub fn end_those_in_the_way() {
    let sql = "WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE locktype = 'relation')
               SELECT pg_terminate_backend(pid) FROM pg_stat_activity
               WHERE backend_type = ANY ($1) AND datname = current_database() AND pid IN (
                   SELECT held.pid FROM locks AS held JOIN locks AS wanted USING (database, relation)
                   WHERE held.granted AND NOT wanted.granted AND wanted.mode = 'AccessExclusiveLock'
                     AND wanted.pid <> held.pid)";
    spi::execute(sql, (NAMES.to_vec(),));
}

/// Terminates every job in this database. The maintenance worker calls this as a superuser.
pub fn end_all() {
    let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
               WHERE backend_type = ANY ($1) AND datname = current_database()";
    spi::execute(sql, (NAMES.to_vec(),));
}

pg::worker::entry_point!(pg_ring_job, main);

fn main(database: Oid) {
    pg::worker::begin(Some(database));
    pg::lock::become_sole(pg::lock::Sole::Job);
    // The replication role turns event triggers off, since they need a client's portal to run in.
    let own = [
        ("lock_timeout", "0"),
        ("session_replication_role", "replica"),
        ("track_activities", "on"),
        // A build's sort needs about as much space as the index, and no node may skip the build.
        ("temp_file_limit", "-1"),
        ("role", "ring_owner"),
    ];
    let name = pg::worker::assignment();
    let assigned = xact::run(|| {
        settings::SERVING.iter().chain(&own).for_each(|(name, value)| pg::guc::force(name, value));
        pg::guc::force("default_tablespace", &storage::open(tables::tablespace));
        storage::open(outstanding).into_iter().find(|work| work.name == name)
    });
    let result = assigned.and_then(|work| match work {
        Some(IndexWork { build: Some((collection, index)), .. }) => {
            build(collection, &index).and_then(|()| in_store(|it| heaps::analyze(it, collection)))
        }
        Some(IndexWork { build: None, name }) => {
            // A drop waits for readers. Give up early: it is cheap to try again after the builds
            // that it would otherwise hold up.
            pg::guc::force("lock_timeout", "1s");
            drop_index(&name).and_then(|()| readmit_rows(&name))
        }
        None => Ok(()),
    });
    let waited_for_lock = result.as_ref().is_err_and(super::maintenance_worker::waited_for_lock);
    let failure = result.err().map(|aborted| aborted.message);
    if let Some(failure) = failure.as_ref().filter(|_| !waited_for_lock) {
        pgrx::warning!("pg_ring could not build or drop {name}, and will try again: {failure:?}");
    }
    // If recording the outcome fails too, the next try records its own.
    let _ = in_store(|tables| indexes::set_failure(tables, &name, failure.as_deref()));
}

/// Builds an index. If it throws on some documents, flags those as unindexed and builds again.
fn build(collection: CollectionId, index: &Index) -> Result<(), Aborted> {
    in_store(|tables| heaps::make(tables, collection))?;
    let name = indexes::name(collection, index.job);
    let create = || {
        drop_index(&name)?;
        let built =
            xact::run(|| ddl::run_at_top_level(&indexes::create_statement(collection, index)));
        if built.is_err() && ddl::last_build_was_complete() {
            return xact::run(|| {
                pg::catalog::relation("ring_store", &name).into_iter().for_each(ddl::mark_valid)
            });
        }
        built
    };
    match create() {
        Err(aborted) if aborted.is_data_error() => {
            in_store(|tables| indexes::begin_trial(tables, index))?;
            let mut untried = Some(Span::ALL);
            while let Some(span) = untried {
                untried = in_store(|tables| indexes::try_rows(tables, collection, span))
                    .map_err(without_values)?;
            }
            in_store(indexes::end_trial)?;
            create().map_err(without_values)
        }
        result => result,
    }
}

/// Replaces the message of a data error. Such a message quotes the value, and a reader of the log
/// or of `ring.jobs` may have no right to read documents.
fn without_values(aborted: Aborted) -> Aborted {
    if aborted.is_data_error() {
        return Aborted {
            message: "it throws on a document that was written meanwhile".into(),
            hint: None,
            ..aborted
        };
    }
    aborted
}

/// Puts the rows on which only the dropped index threw back into the remaining indexes.
fn readmit_rows(dropped: &str) -> Result<(), Aborted> {
    let collection = in_store(|tables| indexes::collection_of(tables, dropped))?;
    let mut untried = Some(Span::ALL);
    while let Some((collection, span)) = collection.zip(untried) {
        untried = in_store(|tables| indexes::readmit(tables, collection, span))?;
    }
    Ok(())
}

fn drop_index(name: &str) -> Result<(), Aborted> {
    let sql =
        format!("DROP INDEX CONCURRENTLY IF EXISTS ring_store.\"{}\"", name.replace('"', "\"\""));
    xact::run(|| ddl::run_at_top_level(&sql))
}

pub fn in_store<T>(work: impl FnOnce(&Tables) -> T) -> Result<T, Aborted> {
    xact::run(|| storage::open(work))
}
