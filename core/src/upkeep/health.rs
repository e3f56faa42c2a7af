//! What holds upkeep back, and what to do about it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clock::MAX_SKEW_MICROS;
use crate::coordinator::gather::ask_each;
use crate::host::Host;
use crate::message::{Failure, Reply, Request};
use crate::state::Cluster;
use crate::version::{Micros, NodeId};

const PATIENCE: Duration = Duration::from_secs(2);

/// One of a keeper's tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Duty {
    UrgentRepair,
    RoutineRepair,
    Purge,
    PromptSweep,
    RoutineSweep,
    Move,
    Fold,
}

/// How many slots a change of placement has copied, counted once for each collection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MoveProgress {
    pub job: u64,
    pub done: u64,
    pub total: u64,
}

/// Why a duty's last try failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trouble {
    pub cause: String,
    pub is_horizon: bool,
}

/// One node's part.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub clock: Micros,
    pub outbox_bytes: u64,
    pub outbox_limit: u64,
    /// The nodes for which writes were left out of the outbox.
    pub debts: Vec<NodeId>,
    pub troubles: Vec<(Duty, Trouble)>,
    /// When it last finished comparing its share of the ring, since it started.
    pub last_repair: Option<Micros>,
    /// Why an index could not be built, or a migration go on.
    pub job_failures: Vec<String>,
    pub moved: Option<MoveProgress>,
}

pub struct Check {
    pub name: &'static str,
    pub ok: bool,
    pub detail: String,
    pub hint: Option<String>,
}

/// What is wrong, and the next step.
type Finding = (String, &'static str);

const START_IT: &str = "Start it, or mend the way to it: ring.nodes shows the error.";
const TRIES_AGAIN: &str = "It is tried again every ring.maintenance_interval.";

pub async fn checks(host: &impl Host) -> Vec<Check> {
    let cluster = host.cluster();
    let members = cluster.member_ids();
    let outcomes = ask_each(host, &cluster, &members, &Request::Report, PATIENCE).await;
    let (mut reports, mut silent) = (Vec::new(), Vec::new());
    for (&node, outcome) in members.iter().zip(outcomes) {
        match outcome {
            Ok(Reply::Report(report)) => reports.push((node, report)),
            Ok(_) => silent.push((node, Failure::unexpected_reply())),
            Err(failure) => silent.push((node, failure)),
        }
    }
    Survey { cluster: &cluster, reports, silent, now: host.wall_clock() }.checks()
}

struct Survey<'a> {
    cluster: &'a Cluster,
    reports: Vec<(NodeId, Report)>,
    silent: Vec<(NodeId, Failure)>,
    now: Micros,
}

impl Survey<'_> {
    fn checks(&self) -> Vec<Check> {
        let horizon = self.horizon();
        let and_horizon = |own: Vec<Finding>| [horizon.clone(), own].concat();
        let references: usize = self.cluster.collections.iter().map(|c| c.references.len()).sum();
        let sweep = [self.paused(), self.failed(&[Duty::PromptSweep, Duty::RoutineSweep])].concat();
        let repair = [
            self.absent("is not repaired"),
            self.debts(),
            self.failed(&[Duty::UrgentRepair, Duty::RoutineRepair]),
        ];
        let fullest = self.reports.iter().map(|(_, report)| report.outbox_bytes).max().unwrap_or(0);
        vec![
            check("nodes", self.nodes(), format!("all {} answer", self.reports.len())),
            check("clocks", self.clocks(), "all are within a minute of each other".into()),
            check("outbox", self.outbox(), format!("the fullest has {} kB", fullest >> 10)),
            check("repair", repair.concat(), self.last_repair()),
            check("horizon", horizon.clone(), "nothing holds it back".into()),
            check(
                "purge",
                and_horizon([self.paused(), self.failed(&[Duty::Purge, Duty::Fold])].concat()),
                "nothing holds it back".into(),
            ),
            match references {
                0 => check("sweep", Vec::new(), "there are no references".into()),
                _ => check("sweep", and_horizon(sweep), "nothing holds it back".into()),
            },
            check(
                "placement",
                self.placement(),
                self.cluster
                    .change
                    .as_ref()
                    .map_or("no change is under way".into(), |change| change.description.clone()),
            ),
            check("jobs", self.jobs(), "none is failing".into()),
        ]
    }

    fn node(&self, node: NodeId) -> String {
        self.cluster.list(&[node])
    }

    fn nodes(&self) -> Vec<Finding> {
        let silent = |(node, cause): &(NodeId, Failure)| {
            (format!("{} does not answer: {cause}", self.node(*node)), remedy(cause))
        };
        self.silent.iter().map(silent).collect()
    }

    fn absent(&self, consequence: &str) -> Vec<Finding> {
        let absent = |(node, cause): &(NodeId, Failure)| {
            let state = match cause {
                Failure::Restored => "was restored from a backup or cloned",
                _ => "does not answer",
            };
            (format!("{} {state}, and {consequence}", self.node(*node)), remedy(cause))
        };
        self.silent.iter().map(absent).collect()
    }

    fn clocks(&self) -> Vec<Finding> {
        let mut clocks: Vec<Micros> = self.reports.iter().map(|(_, report)| report.clock).collect();
        clocks.sort();
        let wrong = |(node, report): &(NodeId, Report)| {
            let off = report.clock.abs_diff(clocks[clocks.len() / 2]);
            let hint = "Correct it. Expiry goes by each node's clock, and purges by the slowest.";
            (off > MAX_SKEW_MICROS).then(|| {
                (
                    format!(
                        "the clock of {} is {} s from most others",
                        self.node(*node),
                        off / 1_000_000
                    ),
                    hint,
                )
            })
        };
        self.reports.iter().filter_map(wrong).collect()
    }

    fn outbox(&self) -> Vec<Finding> {
        let hint = "Bring back the nodes that have a backlog in its ring.nodes, or raise ring.outbox_limit.";
        let full = |(node, report): &(NodeId, Report)| {
            (report.outbox_bytes >= report.outbox_limit / 4 * 3 || !report.debts.is_empty()).then(
                || {
                    let (used, limit) = (report.outbox_bytes >> 10, report.outbox_limit >> 10);
                    let overflow = if report.debts.is_empty() {
                        ""
                    } else {
                        ", and has overflowed or left a migration to repair"
                    };
                    (format!("{} uses {used} of {limit} kB{overflow}", self.node(*node)), hint)
                },
            )
        };
        self.reports.iter().filter_map(full).collect()
    }

    fn debts(&self) -> Vec<Finding> {
        let hint = "A repair makes up for that by itself, once all nodes are up.";
        let owing = self.reports.iter().filter(|(_, report)| !report.debts.is_empty());
        let debt = |(node, report): &(NodeId, Report)| {
            let (debtor, creditors) = (self.node(*node), self.cluster.list(&report.debts));
            (format!("{debtor} owes {creditors} writes that are in no outbox"), hint)
        };
        owing.map(debt).collect()
    }

    fn horizon(&self) -> Vec<Finding> {
        let hint = "It goes on once the commit has ended, or the backlog in that node's ring.nodes is delivered.";
        let held = self.troubles().filter(|(.., trouble)| trouble.is_horizon);
        let held = held.map(|(_, _, trouble)| (trouble.cause.clone(), hint)).take(1);
        [self.absent("holds the horizon back"), self.debts(), held.collect(), self.horizon_ahead()]
            .concat()
    }

    fn horizon_ahead(&self) -> Vec<Finding> {
        let latest = self.reports.iter().map(|(_, report)| report.clock).max().unwrap_or(self.now);
        let ahead = self.cluster.horizon.time.saturating_sub(latest);
        let hint = "The clocks were set back. Until they are there again, nothing new is purged, and sweeps are slow.";
        Vec::from_iter((ahead > MAX_SKEW_MICROS).then(|| {
            (format!("the horizon is {} s ahead of every clock", ahead / 1_000_000), hint)
        }))
    }

    fn troubles(&self) -> impl Iterator<Item = (NodeId, Duty, &Trouble)> {
        self.reports.iter().flat_map(|(node, report)| {
            report.troubles.iter().map(|(duty, trouble)| (*node, *duty, trouble))
        })
    }

    /// While a node is silent, that is the cause, and is named already.
    fn failed(&self, duties: &[Duty]) -> Vec<Finding> {
        let is_news = |(_, duty, trouble): &(NodeId, Duty, &Trouble)| {
            duties.contains(duty) && !trouble.is_horizon && self.silent.is_empty()
        };
        let failure = |(node, _, trouble): (NodeId, Duty, &Trouble)| {
            (format!("it last failed on {}: {}", self.node(node), trouble.cause), TRIES_AGAIN)
        };
        self.troubles().filter(is_news).map(failure).collect()
    }

    fn paused(&self) -> Vec<Finding> {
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

    fn placement(&self) -> Vec<Finding> {
        let Some(change) = &self.cluster.change else { return Vec::new() };
        let hint = "Start that node, or remove it with ring.remove_node. ring.cancel_job ends a join or a leave.";
        let waits = |&(node, _): &(NodeId, Failure)| {
            (format!("job {} waits for {}", change.job, self.node(node)), hint)
        };
        self.silent.iter().map(waits).chain(self.failed(&[Duty::Move])).collect()
    }

    fn jobs(&self) -> Vec<Finding> {
        let hint = "It is tried again. ring.jobs has more, and ring.cancel_job ends one.";
        let failures = self.reports.iter().flat_map(|(node, report)| {
            report
                .job_failures
                .iter()
                .map(|cause| (format!("on {}: {cause}", self.node(*node)), hint))
        });
        let running = self.cluster.collections.iter().flat_map(|c| &c.migrations);
        let stranded = running
            .filter(|each| each.status == super::migrate::Status::Running)
            .filter_map(|each| {
                if self.cluster.member(each.runner).is_none() {
                    let detail =
                        format!("the node that ran migration {} is no longer a member", each.job);
                    return Some((detail, "Repeat the call to ring.migrate."));
                }
                let hint = "Start that node, or repeat the call to ring.migrate on another.";
                let detail = format!("migration {} waits for {}", each.job, self.node(each.runner));
                self.silent.iter().any(|(node, _)| *node == each.runner).then_some((detail, hint))
            });
        failures.chain(stranded).collect()
    }

    fn last_repair(&self) -> String {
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
        _ => START_IT,
    }
}

fn check(name: &'static str, findings: Vec<Finding>, if_well: String) -> Check {
    let (mut details, mut hints): (Vec<String>, Vec<&str>) = findings.into_iter().unzip();
    details.dedup();
    hints.dedup();
    let ok = details.is_empty();
    let detail = if ok { if_well } else { details.join("; ") };
    Check { name, ok, detail, hint: (!ok).then(|| hints.join(" ")) }
}
