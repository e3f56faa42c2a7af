//! Keeps a node's indexes in step with those declared, by choosing the next one to build or drop.
//!
//! One job runs at a time, and an index that keeps failing holds up no other. The maintenance
//! worker calls this after each change of the state, when a job ends, and once a second.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use crate::cluster::state::{Cluster, CollectionId, Index};
use crate::ports::host::Instant;
use crate::ports::tables::{IndexJobs, IndexWork};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// While nothing changes, the pause between surveys is this many times as long as a survey took.
const SURVEY_REST: u32 = 500;

/// The indexes to drop, followed by the indexes to build. `declared` has each index with its name
/// on this node, and `existing` says for each name whether that index is valid.
pub fn outstanding(
    declared: impl Iterator<Item = (String, (CollectionId, Index))>,
    mut existing: BTreeMap<String, bool>,
) -> Vec<IndexWork> {
    let missing = declared.filter(|(name, _)| existing.remove(name) != Some(true));
    let builds: Vec<_> = missing.map(|(name, it)| IndexWork { name, build: Some(it) }).collect();
    existing.into_keys().map(|name| IndexWork { name, build: None }).chain(builds).collect()
}

pub struct IndexReconciler<J: IndexJobs> {
    running: Option<(J::Job, IndexWork)>,
    /// By index name: when the index may be tried again, and the pause after that try.
    retries: BTreeMap<String, (Instant, Duration)>,
    /// The cluster state under which there was nothing to do, and when to survey again anyway.
    resting: Option<(Rc<Cluster>, Instant)>,
}

impl<J: IndexJobs> Default for IndexReconciler<J> {
    fn default() -> Self {
        IndexReconciler { running: None, retries: BTreeMap::new(), resting: None }
    }
}

impl<J: IndexJobs> IndexReconciler<J> {
    pub fn is_busy(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_building(&self) -> bool {
        self.running.as_ref().is_some_and(|(_, work)| work.build.is_some())
    }

    pub fn has_finished(&self, jobs: &J) -> bool {
        self.running.as_ref().is_some_and(|(job, _)| jobs.has_stopped(job))
    }

    /// Surveys the indexes if that is due, then starts the next job or stops an unwanted build.
    pub fn tend(&mut self, jobs: &J, cluster: &Rc<Cluster>) {
        let began = jobs.now();
        let has_stopped = self.running.take_if(|(job, _)| jobs.has_stopped(job)).is_some();
        self.resting
            .take_if(|(of, until)| has_stopped || !Rc::ptr_eq(of, cluster) || began >= *until);
        if self.resting.is_none()
            && let Some(outstanding) = jobs.survey()
        {
            let until = began + (jobs.now() - began) * SURVEY_REST;
            self.resting = outstanding.is_empty().then(|| (cluster.clone(), until));
            self.assign(jobs, &outstanding);
        }
    }

    fn assign(&mut self, jobs: &J, outstanding: &[IndexWork]) {
        if let Some((job, running)) = &self.running {
            let drops_it = |work: &IndexWork| work.name == running.name && work.build.is_none();
            if running.build.is_some() && outstanding.iter().any(drops_it) {
                jobs.stop(job);
            }
            return;
        }
        let names: BTreeSet<&String> = outstanding.iter().map(|work| &work.name).collect();
        self.retries.retain(|name, _| names.contains(name));
        if outstanding.is_empty() {
            jobs.note_lack_of_process(false);
        }
        let now = jobs.now();
        let is_due = |work: &&IndexWork| self.retries.get(&work.name).is_none_or(|it| it.0 <= now);
        let Some(work) = outstanding.iter().find(is_due) else { return };
        let (at, pause) = self.retries.entry(work.name.clone()).or_insert((now, FIRST_RETRY));
        (*at, *pause) = (now + *pause, LONGEST_RETRY.min(2 * *pause));
        self.running = jobs.start(work).map(|job| (job, work.clone()));
        jobs.note_lack_of_process(self.running.is_none());
    }
}
