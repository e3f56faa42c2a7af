//! Findings about nodes and their background work, for [`HealthSurvey::checks`].
//! They come from the survey alone, and send no request.

use super::{Finding, HealthSurvey, NO_SLOT_FOR_MAINTENANCE_WORKER};
use crate::cluster::migration::Status;
use crate::document::clock::MAX_SKEW_MICROS;
use crate::document::version::{Micros, NodeId};
use crate::protocol::message::Failure;
use crate::protocol::report::{
    BlockedJob, MOST_COUNTED, NodeReport, OutboxBacklog, TaskKind, Trouble,
};

/// A delivery or a wait for a lock that has lasted this long is a finding. Both take only seconds
/// when all is well.
const OVERDUE: Micros = 60_000_000;

const START_IT: &str = "Start it, or restore the connection to it: ring.nodes shows the error.";
const TRIES_AGAIN: &str = "It is tried again every ring.maintenance_interval.";
const WATERMARK_GOES_ON: &str =
    "It goes on once the commit has ended, or the backlog in that node's ring.nodes is delivered.";
const MORE_WORKERS: &str = "Raise max_worker_processes there, and restart it.";

impl HealthSurvey {
    pub(super) fn nodes(&self) -> Vec<Finding> {
        let silent = |(node, cause): &(NodeId, Failure)| {
            (format!("{} does not answer: {cause}", self.node(*node)), remedy(cause))
        };
        self.silent.iter().map(silent).collect()
    }

    pub(super) fn absent(&self, consequence: &str) -> Vec<Finding> {
        let absent = |(node, cause): &(NodeId, Failure)| {
            let state = match cause {
                Failure::Restored => "was restored from a backup or cloned",
                _ => "does not answer",
            };
            (format!("{} {state}, and {consequence}", self.node(*node)), remedy(cause))
        };
        self.silent.iter().map(absent).collect()
    }

    /// The nodes whose clock is far from most others. Without a majority that agrees, as with two
    /// nodes, any clock may be the wrong one, so all are named.
    pub(super) fn clocks(&self) -> Vec<Finding> {
        let hint = "Correct it. Expiry goes by each node's clock, and purges by the slowest.";
        let wrong = |(node, own): &(NodeId, NodeReport)| {
            let mut gaps =
                Vec::from_iter(self.reports.iter().map(|it| it.1.clock.abs_diff(own.clock)));
            gaps.sort();
            let (node, off) = (self.node(*node), gaps[gaps.len() / 2]);
            let detail = format!("the clock of {node} is {} s from most others", seconds(off));
            (off > MAX_SKEW_MICROS).then_some((detail, hint))
        };
        self.reports.iter().filter_map(wrong).collect()
    }

    pub(super) fn transactions(&self) -> Vec<Finding> {
        let finding = |(node, task_kind, Trouble { cause, .. }): (NodeId, TaskKind, &Trouble)| {
            let node = self.node(node);
            match task_kind {
                TaskKind::Recovery => Some((
                    format!("{node} has {cause}"),
                    "Strong reads of their rows wait until a majority of each row's replicas is up. \
                     Start those that are down, or remove them with ring.remove_node.",
                )),
                TaskKind::RecordPurge => Some((
                    format!("records of finished transactions pile up on {node}: {cause}"),
                    "They are purged once the GC watermark moves: see the row horizon.",
                )),
                _ => None,
            }
        };
        self.troubles().filter_map(finding).collect()
    }

    pub(super) fn outbox(&self) -> Vec<Finding> {
        let hint = "Bring back the nodes that have a backlog in its ring.nodes, or raise ring.outbox_limit.";
        let full = |(node, report): &(NodeId, NodeReport)| {
            (report.outbox_bytes >= report.outbox_limit / 4 * 3 || !report.dropped_hints.is_empty())
                .then(|| {
                    let (used, limit) = (report.outbox_bytes >> 10, report.outbox_limit >> 10);
                    let overflow = if report.dropped_hints.is_empty() {
                        ""
                    } else {
                        ", and has overflowed or left a migration to repair"
                    };
                    (format!("{} uses {used} of {limit} kB{overflow}", self.node(*node)), hint)
                })
        };
        self.reports.iter().filter_map(full).collect()
    }

    pub(super) fn backlog(&self) -> Vec<Finding> {
        let hint = "It is delivered once that node answers. ring.nodes on the one that owes it has the count, and any error.";
        let late = self.owed().filter(|(_, owed)| owed.age > OVERDUE);
        let finding = |(sender, OutboxBacklog { node, writes, age })| {
            let (sender, receiver) = (self.node(sender), self.node(node));
            let (writes, age) = (counted(writes), seconds(age));
            (format!("{sender} owes {receiver} {writes} writes, the oldest for {age} s"), hint)
        };
        late.map(finding).collect()
    }

    pub(super) fn oldest_owed(&self) -> String {
        match self.owed().map(|(_, owed)| owed.age).max() {
            Some(age) => format!("the oldest write has been owed for {} s", seconds(age)),
            None => "no write is waiting in a hint".into(),
        }
    }

    fn owed(&self) -> impl Iterator<Item = (NodeId, OutboxBacklog)> {
        let all = self.reports.iter();
        let all = all.flat_map(|(node, report)| report.owed.iter().map(|owed| (*node, *owed)));
        all.filter(|(_, owed)| self.cluster.member(owed.node).is_some())
    }

    pub(super) fn dropped_hints(&self) -> Vec<Finding> {
        let hint = "A repair makes up for that by itself, once all nodes are up.";
        let owing = self.reports.iter().filter(|(_, report)| !report.dropped_hints.is_empty());
        let dropped = |(node, report): &(NodeId, NodeReport)| {
            let (sender, receivers) = (self.node(*node), self.cluster.list(&report.dropped_hints));
            (format!("{sender} owes {receivers} writes that are in no outbox"), hint)
        };
        owing.map(dropped).collect()
    }

    pub(super) fn watermark(&self) -> Vec<Finding> {
        let held = self.troubles().filter(|(.., trouble)| trouble.is_watermark);
        let held = held.map(|(_, _, trouble)| (trouble.cause.clone(), WATERMARK_GOES_ON)).take(1);
        [
            self.absent("holds the GC watermark back"),
            self.dropped_hints(),
            held.collect(),
            self.watermark_ahead(),
        ]
        .concat()
    }

    pub(super) fn watermark_lag(&self) -> String {
        match self.watermark_age() {
            Some(age) => format!("it is {} s behind", seconds(age)),
            None => "it has never moved".into(),
        }
    }

    fn watermark_ahead(&self) -> Vec<Finding> {
        let latest = self.reports.iter().map(|(_, report)| report.clock).max().unwrap_or(self.now);
        let ahead = self.cluster.watermark.time.saturating_sub(latest);
        let hint = "The clocks were set back. Until they are there again, writetime is ahead too, and children of expired parents are swept slowly.";
        Vec::from_iter((ahead > MAX_SKEW_MICROS).then(|| {
            (format!("the GC watermark is {} s ahead of every clock", ahead / 1_000_000), hint)
        }))
    }

    fn troubles(&self) -> impl Iterator<Item = (NodeId, TaskKind, &Trouble)> {
        self.reports.iter().flat_map(|(node, report)| {
            report.troubles.iter().map(|(task_kind, trouble)| (*node, *task_kind, trouble))
        })
    }

    /// The latest failures of these tasks. None is shown while a node is silent, since that node is
    /// the likely cause, and is reported already.
    pub(super) fn failed(&self, task_kinds: &[TaskKind]) -> Vec<Finding> {
        let is_news = |(_, task_kind, trouble): &(NodeId, TaskKind, &Trouble)| {
            task_kinds.contains(task_kind) && !trouble.is_watermark && self.silent.is_empty()
        };
        let failure = |(node, _, trouble): (NodeId, TaskKind, &Trouble)| {
            (format!("it last failed on {}: {}", self.node(node), trouble.cause), TRIES_AGAIN)
        };
        self.troubles().filter(is_news).map(failure).collect()
    }

    pub(super) fn paused(&self) -> Vec<Finding> {
        let paused = self
            .cluster
            .collections
            .iter()
            .filter(|c| c.is_sweep_paused && !c.references.is_empty());
        let hint = "ring.resume_sweep ends the pause.";
        let finding =
            |name| format!("sweeping \"{name}\" is paused, so its parents keep their tombstones");
        paused.map(|collection| (finding(&collection.name), hint)).collect()
    }

    pub(super) fn placement(&self) -> Vec<Finding> {
        let Some(change) = &self.cluster.change else { return Vec::new() };
        let hint = "Start that node, or remove it with ring.remove_node. ring.cancel_job ends a join or a leave.";
        let waits = |&(node, _): &(NodeId, Failure)| {
            (format!("job {} waits for {}", change.job, self.node(node)), hint)
        };
        let held = self
            .troubles()
            .filter(|(_, task_kind, it)| *task_kind == TaskKind::Move && it.is_watermark);
        let held = held.map(|(.., trouble)| (trouble.cause.clone(), WATERMARK_GOES_ON));
        self.silent.iter().map(waits).chain(held).chain(self.failed(&[TaskKind::Move])).collect()
    }

    pub(super) fn jobs(&self) -> Vec<Finding> {
        let hint = "It is tried again. ring.jobs has more, and ring.cancel_job ends one.";
        let failures = self.reports.iter().flat_map(|(node, report)| {
            report
                .job_failures
                .iter()
                .map(|cause| (format!("on {}: {cause}", self.node(*node)), hint))
        });
        let running = self.cluster.collections.iter().flat_map(|c| &c.migrations);
        let stranded = running.filter(|each| each.status == Status::Running).filter_map(|each| {
            if self.cluster.member(each.runner).is_none() {
                let detail =
                    format!("the node that ran migration {} is no longer a member", each.job);
                return Some((detail, "Repeat the call to ring.migrate."));
            }
            let hint = "Start that node, or repeat the call to ring.migrate on another.";
            let detail = format!("migration {} waits for {}", each.job, self.node(each.runner));
            self.silent.iter().any(|(node, _)| *node == each.runner).then_some((detail, hint))
        });
        failures.chain(stranded).chain(self.blocked_jobs()).collect()
    }

    fn blocked_jobs(&self) -> impl Iterator<Item = Finding> {
        let hint = "End their transactions: pg_stat_activity on that node shows them.";
        self.reports.iter().flat_map(move |(node, report)| {
            let stuck = report.blocked_jobs.iter().filter(|job| job.waited > OVERDUE);
            stuck.map(move |BlockedJob { waited, blockers }| {
                let (node, waited) = (self.node(*node), seconds(*waited));
                (format!("a job on {node} has waited {waited} s for processes {blockers:?}"), hint)
            })
        })
    }

    pub(super) fn workers(&self) -> Vec<Finding> {
        let for_maintenance_worker = self.silent.iter().filter(|(_, cause)| lacks_slot(cause));
        let for_job = self.reports.iter().filter(|(_, report)| report.lacks_worker_slot);
        let lacking = (for_maintenance_worker.map(|(node, _)| (*node, "its pg_ring keeper")))
            .chain(for_job.map(|(node, _)| (*node, "a job")));
        let finding = |(node, worker)| {
            (format!("{} has no worker slot free for {worker}", self.node(node)), MORE_WORKERS)
        };
        lacking.map(finding).collect()
    }

    pub(super) fn indexes(&self) -> Vec<Finding> {
        let hint = "An index throws on them, so every indexed query reads them all. Correct those documents, or drop that index.";
        let mut findings = Vec::new();
        for (node, report) in &self.reports {
            for &(collection, rows) in &report.unindexed_rows {
                let (node, collection) = (self.node(*node), self.cluster.describe(collection));
                let rows = counted(rows);
                findings.push((format!("{node} has {rows} unindexed rows of {collection}"), hint));
            }
        }
        findings
    }

    pub(super) fn last_repair(&self) -> String {
        match self.reports.iter().map(|(_, report)| report.last_repair).min().flatten() {
            Some(time) => {
                let age = self.now.saturating_sub(time) / 1_000_000;
                format!("every node has finished a pass in the last {} s", age + 1)
            }
            None => "a node has yet to finish its first pass".into(),
        }
    }
}

fn remedy(cause: &Failure) -> &'static str {
    match cause {
        Failure::Restored => "Call ring.join on it, with replace => its name.",
        _ if lacks_slot(cause) => MORE_WORKERS,
        _ => START_IT,
    }
}

fn lacks_slot(cause: &Failure) -> bool {
    cause.to_string() == NO_SLOT_FOR_MAINTENANCE_WORKER
}

fn counted(count: u64) -> String {
    if count < MOST_COUNTED { count.to_string() } else { format!("at least {count}") }
}

fn seconds(time: Micros) -> u64 {
    time / 1_000_000
}
