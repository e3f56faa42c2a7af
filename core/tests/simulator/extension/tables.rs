//! A node's tables and indexes, for the core's reconcilers, and the timer that calls those.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::state::{Cluster, CollectionId, Index, IndexDefinition};
use ring_core::maintenance::indexes::{self, IndexReconciler};
use ring_core::ports::host::Instant;
use ring_core::ports::tables::{CollectionTables, IndexJobs, IndexWork, Obstacle, TableChange};

use super::disk::Disk;
use super::server::{Backend, Server};
use crate::checks;
use crate::faults::short_transaction_commits;
use crate::history::CoveragePoint;

const TICK: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(200);
const LONGEST_JOB_MILLIS: u64 = 1500;

/// What a node has for one collection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tables {
    pub has_heap: bool,
    pub has_table: bool,
    /// Its copies are from before the node rejoined.
    pub awaits_setting_aside: bool,
}

pub async fn reconcile(host: Backend) {
    let (server, mut indexes) = (&*host.server, IndexReconciler::default());
    let (executor, jobs) = (&server.world.executor, Jobs(host.server.clone()));
    loop {
        server.reconciler.borrow_mut().tick(server);
        server.reconciler.borrow_mut().catch_up(server);
        indexes.tend(&jobs, &server.installed());
        while server.reconciler.borrow().has_work() {
            server.reconciler.borrow_mut().work_between_requests(server);
        }
        executor.sleep(TICK).await;
    }
}

/// Before the maintenance worker serves its next request.
pub async fn finish_setting_aside(server: &Server) {
    while !server.reconciler.borrow_mut().finish_setting_aside(server) {
        server.world.executor.sleep(RETRY_AFTER).await;
    }
}

impl CollectionTables for Server {
    fn now(&self) -> Instant {
        self.world.executor.now()
    }

    fn installed(&self) -> Rc<Cluster> {
        self.node().cluster()
    }

    fn registered(&self) -> Vec<CollectionId> {
        self.node().disk.borrow().tables.keys().copied().collect()
    }

    fn has_table(&self, collection: CollectionId) -> bool {
        self.node().disk.borrow().tables.get(&collection).is_some_and(|it| it.has_table)
    }

    fn change(&self, collection: CollectionId, change: TableChange) -> Result<(), Obstacle> {
        let Some(mut tables) = self.node().disk.borrow().tables.get(&collection).copied() else {
            assert!(matches!(change, TableChange::Drop), "{change:?} of an unknown collection");
            return Ok(());
        };
        if matches!(change, TableChange::CreateHeap) && tables.has_heap {
            return Ok(());
        }
        if !short_transaction_commits(self) {
            self.world.history().count(CoveragePoint::TableChangeInterrupted);
            return Err(Obstacle { message: "it was rolled back".into(), is_lock_wait: false });
        }
        let mut disk = self.node().disk_to_flush();
        match change {
            TableChange::CreateHeap => tables.has_heap = true,
            TableChange::CreateTable(_) => tables.has_table = true,
            // There are no roles here.
            TableChange::ApplyGrants(_) | TableChange::ApplyGrantsShortOfOwner(_) => {}
            TableChange::SetAside => {
                checks::tables::set_aside(self, &disk, collection);
                tables.awaits_setting_aside = false;
                disk.forget_copies(collection);
            }
            TableChange::Drop => {
                checks::tables::dropped(self, &disk, collection);
                disk.forget_copies(collection);
                disk.tables.remove(&collection);
                return Ok(());
            }
        }
        disk.tables.insert(collection, tables);
        Ok(())
    }

    fn warn(&self, purpose: &str, cause: &str) {
        self.world.note(self.index, None, format!("could not {purpose}: {cause}"));
    }

    fn roles_or_schemas_changed(&self) -> bool {
        false
    }

    fn show_backlog(&self, _: bool) {}
}

/// The indexes that references need. Simulated users declare no others.
pub fn declared_indexes(cluster: &Cluster) -> Vec<(String, (CollectionId, Index))> {
    let mut all = Vec::new();
    for collection in &cluster.collections {
        for job in collection.references.iter().map(|reference| reference.id) {
            let definition = IndexDefinition { columns: String::new(), predicate: None };
            let index = Index { job, name: String::new(), definition };
            all.push((format!("{:x}_{job}", collection.id.0), (collection.id, index)));
        }
    }
    all
}

struct Jobs(Rc<Server>);

#[derive(Default)]
struct Job {
    is_told_to_stop: Cell<bool>,
    has_stopped: Cell<bool>,
}

impl IndexJobs for Jobs {
    type Job = Rc<Job>;

    fn now(&self) -> Instant {
        self.0.now()
    }

    fn survey(&self) -> Option<Vec<IndexWork>> {
        let Disk { cluster, indexes, .. } = &*self.0.node().disk.borrow();
        Some(indexes::outstanding(declared_indexes(cluster).into_iter(), indexes.clone()))
    }

    /// As in PostgreSQL, a build that is cut short leaves an invalid index.
    fn start(&self, work: &IndexWork) -> Option<Rc<Job>> {
        let (job, IndexWork { name, build }) = (Rc::new(Job::default()), work.clone());
        let running = job.clone();
        self.0.spawn(async move |Backend { server, .. }| {
            let (world, node) = (&server.world, server.node());
            node.disk_to_flush().indexes.insert(name.clone(), false);
            world.executor.sleep(world.rng.millis(0..LONGEST_JOB_MILLIS)).await;
            if !running.is_told_to_stop.get() && short_transaction_commits(&server) {
                let indexes = &mut node.disk_to_flush().indexes;
                let feat = if build.is_some() {
                    CoveragePoint::IndexBuilt
                } else {
                    CoveragePoint::IndexDropped
                };
                if build.is_some() {
                    indexes.insert(name, true)
                } else {
                    indexes.remove(&name)
                };
                world.history().count(feat);
            }
            running.has_stopped.set(true);
        });
        Some(job)
    }

    fn has_stopped(&self, job: &Rc<Job>) -> bool {
        job.has_stopped.get()
    }

    fn stop(&self, job: &Rc<Job>) {
        job.is_told_to_stop.set(true);
    }

    fn note_lack_of_process(&self, _: bool) {}
}
