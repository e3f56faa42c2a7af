//! The job: a worker that the maintenance worker starts when this node's indexes differ from those declared.
//!
//! It builds and drops them concurrently, which blocks no write but waits for old transactions,
//! and so cannot be the maintenance worker's work. It does one and exits, and the maintenance worker starts the next.
//!
//! A build's last step waits for every older snapshot in the database, that of a session in
//! `await_job` too. Copies are read only with snapshots taken after their index was seen to be
//! valid, so that wait protects nobody. The maintenance worker interrupts it, and the job finishes by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use pgrx::pg_sys::Oid;
use ring_core::cluster::state::{Cluster, CollectionId, Index};
use ring_core::document::key::Span;
use ring_core::ports::host::Instant;
use ring_core::ports::store::Store;

use crate::pg::worker::Child;
use crate::pg::xact::{self, Aborted};
use crate::pg::{self, ddl, os, spi};
use crate::runtime::settings;
use crate::storage::report::INDEX_LACKS_SLOT;
use crate::storage::{self, Tables, heaps, indexes, own_indexes, tables};

const NAME: &str = "pg_ring index";
/// Of the workers that run jobs.
const NAMES: [&str; 2] = [NAME, super::migration::NAME];
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// While nothing changes, the maintenance worker rests this many times as long as a survey took.
const SURVEY_REST: u32 = 500;

#[derive(Clone, PartialEq)]
pub enum Work {
    /// An index that is not declared, by its name here.
    Drop(String),
    Build(CollectionId, Index),
}

/// As [`outstanding`], for the maintenance worker. No job would clear the failures of work that is called off.
pub fn survey(tables: &Tables) -> Vec<Work> {
    let outstanding = outstanding(tables);
    indexes::keep_failures_of(tables, &Vec::from_iter(outstanding.iter().map(Work::index_name)));
    outstanding
}

/// What there is to do, in the order in which to do it.
fn outstanding(tables: &Tables) -> Vec<Work> {
    let (cluster, mut existing) = (tables.cluster(), indexes::existing(tables));
    let declared = cluster
        .collections
        .iter()
        .flat_map(|c| c.indexes.iter().map(|index| (c.id, index.clone())));
    let missing = declared.chain(own_indexes::of(&cluster)).filter(|(collection, index)| {
        existing.remove(&indexes::name(*collection, index.job)) != Some(true)
    });
    let builds: Vec<Work> =
        missing.map(|(collection, index)| Work::Build(collection, index)).collect();
    existing.into_keys().map(Work::Drop).chain(builds).collect()
}

impl Work {
    fn index_name(&self) -> String {
        match self {
            Work::Drop(name) => name.clone(),
            Work::Build(collection, index) => indexes::name(*collection, index.job),
        }
    }
}

/// The maintenance worker's side.
#[derive(Default)]
pub struct JobLauncher {
    running: Option<(Child, Work)>,
    /// By index: when it may be tried again, and the pause after that. One that keeps failing must
    /// not hold up the others.
    retries: BTreeMap<String, (Instant, Duration)>,
    /// The state under which there was nothing to do, and when to look again all the same.
    resting: Option<(Rc<Cluster>, Instant)>,
}

impl JobLauncher {
    pub fn is_busy(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_building(&self) -> bool {
        matches!(self.running, Some((_, Work::Build(..))))
    }

    pub fn has_finished(&self) -> bool {
        self.running.as_ref().is_some_and(|(child, _)| child.has_stopped())
    }

    /// `survey` is [`survey`], unless that fails.
    pub fn tend(&mut self, cluster: &Rc<Cluster>, survey: impl FnOnce() -> Option<Vec<Work>>) {
        let began = os::now();
        let has_stopped = self.running.take_if(|(child, _)| child.has_stopped()).is_some();
        self.resting
            .take_if(|(of, until)| has_stopped || !Rc::ptr_eq(of, cluster) || began >= *until);
        if self.resting.is_none()
            && let Some(outstanding) = survey()
        {
            let until = began + (os::now() - began) * SURVEY_REST;
            self.resting = outstanding.is_empty().then(|| (cluster.clone(), until));
            self.assign(&outstanding);
        }
    }

    fn assign(&mut self, outstanding: &[Work]) {
        if let Some((child, work)) = &self.running {
            if matches!(work, Work::Build(..))
                && outstanding.contains(&Work::Drop(work.index_name()))
            {
                child.stop();
            }
            return;
        }
        let names: BTreeSet<String> = outstanding.iter().map(Work::index_name).collect();
        self.retries.retain(|name, _| names.contains(name));
        if outstanding.is_empty() {
            INDEX_LACKS_SLOT.set(false);
        }
        let is_due = |work: &&Work| {
            self.retries.get(&work.index_name()).is_none_or(|(at, _)| *at <= os::now())
        };
        let Some(work) = outstanding.iter().find(is_due) else { return };
        let (at, pause) =
            self.retries.entry(work.index_name()).or_insert((Instant::ZERO, FIRST_RETRY));
        (*at, *pause) = (os::now() + *pause, LONGEST_RETRY.min(2 * *pause));
        let child = Child::start(NAME, "pg_ring_job", pg::catalog::database(), &work.index_name());
        INDEX_LACKS_SLOT.set(child.is_none());
        match child {
            Some(child) => self.running = Some((child, work.clone())),
            None => pgrx::warning!(
                "pg_ring has no worker slot free to build or drop an index: raise max_worker_processes"
            ),
        }
    }
}

/// For the maintenance worker, as a superuser.
pub fn end_wait_for_snapshots() {
    let sql = "SELECT pg_cancel_backend(pid) FROM pg_stat_progress_create_index JOIN pg_stat_activity USING (pid, datname)
               WHERE backend_type = $1 AND datname = current_database() AND phase = 'waiting for old snapshots'";
    spi::execute(sql, (NAME,));
}

/// For the maintenance worker, as a superuser. Like autovacuum, a job gives way to a command that needs one of
/// its tables to itself, as `DROP EXTENSION` does. All other users of the table queue behind that.
pub fn end_those_in_the_way() {
    let sql = "WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE locktype = 'relation')
               SELECT pg_terminate_backend(pid) FROM pg_stat_activity
               WHERE backend_type = ANY ($1) AND datname = current_database() AND pid IN (
                   SELECT held.pid FROM locks AS held JOIN locks AS wanted USING (database, relation)
                   WHERE held.granted AND NOT wanted.granted AND wanted.mode = 'AccessExclusiveLock'
                     AND wanted.pid <> held.pid)";
    spi::execute(sql, (NAMES.to_vec(),));
}

/// For the maintenance worker, as a superuser.
pub fn end_all() {
    let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
               WHERE backend_type = ANY ($1) AND datname = current_database()";
    spi::execute(sql, (NAMES.to_vec(),));
}

pg::worker::entry_point!(pg_ring_job, main);

fn main(database: Oid) {
    pg::worker::begin(Some(database));
    pg::lock::become_sole(pg::lock::Sole::Job);
    // Event triggers need a client's portal to run in.
    let own = [
        ("lock_timeout", "0"),
        ("session_replication_role", "replica"),
        ("track_activities", "on"),
        // A build sorts about as much as its index will take up, and cannot be left undone on one node.
        ("temp_file_limit", "-1"),
        ("role", "ring_owner"),
    ];
    let name = pg::worker::assignment();
    let assigned = xact::run(|| {
        settings::SERVING.iter().chain(&own).for_each(|(name, value)| pg::guc::force(name, value));
        pg::guc::force("default_tablespace", &storage::open(tables::tablespace));
        storage::open(outstanding).into_iter().find(|work| work.index_name() == name)
    });
    let result = assigned.and_then(|work| match work {
        Some(Work::Build(collection, index)) => build(collection, &index),
        Some(Work::Drop(name)) => {
            // It waits for readers, and is cheap to try again after the builds that it would hold up.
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
    // If even this fails, the next try reports.
    let _ = in_store(|tables| indexes::set_failure(tables, &name, failure.as_deref()));
}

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

/// An error about a value quotes it, and those who read logs or jobs may not read documents.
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

/// Puts the rows that only the dropped index threw on back into the others.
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
