//! The checks of `ring.health`: what is wrong with the cluster, and what to do about it. The
//! monitoring functions in `src/api/watch` call it.
//!
//! It must answer when the cluster is broken, so every wait is bounded, and a member that is silent
//! becomes a finding rather than an error.
//!
//! A check is a row of `OF_CLUSTER`. Its findings come from `work` if they are about nodes and
//! their background work, and from `access` if they are about tables, roles and privileges.

mod access;
pub mod readiness;
mod unusable;
mod work;

use std::rc::Rc;
use std::time::Duration;

use self::readiness::Obstacle;
pub use self::unusable::UnusableIndex;
use crate::cluster::quorum::Level;
use crate::cluster::state::{Cluster, CollectionId};
use crate::control::feature_level;
use crate::coordinator::gather::ask_each;
use crate::document::version::{Micros, NodeId};
use crate::ports::host::{Destination, Host, TimerKind};
use crate::protocol::message::{Envelope, Failure, Reply, Request};
use crate::protocol::report::{NodeReport, TaskKind};

/// The cause that the link gives when it has no slot to start a maintenance worker. The `workers`
/// check recognizes that failure by this exact text.
pub const NO_SLOT_FOR_MAINTENANCE_WORKER: &str =
    "it has no worker slot free for pg_ring: raise max_worker_processes";

const PATIENCE: Duration = Duration::from_secs(2);
const MOST_FINDINGS_SHOWN: usize = 10;

pub struct Check {
    pub name: &'static str,
    /// `None` if this node cannot tell.
    pub ok: Option<bool>,
    pub detail: String,
    pub hint: Option<String>,
}

/// What is wrong, and a hint on what to do about it.
type Finding = (String, &'static str);

/// Computes a check's findings, and the detail to show if there are none.
type Examination = fn(&HealthSurvey) -> (Vec<Finding>, String);

/// The name of the first check. Users' alerts match on it and on the names in `OF_CLUSTER`, so none
/// of them may change.
const THIS_NODE: &str = "this_node";
const OF_CLUSTER: [(&str, Examination); 17] = [
    ("nodes", |all| {
        ([all.nodes(), all.connections()].concat(), format!("all {} answer", all.reports.len()))
    }),
    ("clocks", |all| (all.clocks(), "all are within a minute of each other".into())),
    ("transactions", |all| (all.transactions(), "none is stuck, and no records pile up".into())),
    ("backlog", |all| (all.backlog(), all.oldest_owed())),
    ("outbox", |all| {
        let fullest = all.reports.iter().map(|(_, report)| report.outbox_bytes).max().unwrap_or(0);
        (all.outbox(), format!("the fullest has {} kB", fullest >> 10))
    }),
    ("repair", |all| {
        let failed = all.failed(&[TaskKind::UrgentRepair, TaskKind::RoutineRepair]);
        ([all.absent("is not repaired"), all.dropped_hints(), failed].concat(), all.last_repair())
    }),
    ("horizon", |all| {
        let (mut findings, lag) = (all.watermark(), all.watermark_lag());
        if let Some((detail, _)) = findings.first_mut() {
            *detail = format!("{lag}: {detail}");
        }
        (findings, format!("{lag}, and nothing holds it back"))
    }),
    ("purge", |all| {
        let failed = all.failed(&[TaskKind::Purge, TaskKind::Fold]);
        ([all.watermark(), all.paused(), failed].concat(), "nothing holds it back".into())
    }),
    ("sweep", |all| {
        if all.cluster.collections.iter().all(|collection| collection.references.is_empty()) {
            return (Vec::new(), "there are no references".into());
        }
        let failed = all.failed(&[TaskKind::PromptSweep, TaskKind::RoutineSweep]);
        ([all.watermark(), all.paused(), failed].concat(), "nothing holds it back".into())
    }),
    ("placement", |all| {
        let change = all.cluster.change.as_ref().map(|change| change.description.as_str());
        (all.placement(), change.unwrap_or("no change is under way").into())
    }),
    ("jobs", |all| (all.jobs(), "none is failing or stuck".into())),
    ("workers", |all| (all.workers(), "none is waiting for a slot".into())),
    ("indexes", |all| {
        ([all.indexes(), all.unusable_indexes()].concat(), "no row is left out of them".into())
    }),
    ("tables", |all| {
        ([all.tables(), all.keys()].concat(), "no node lacks a collection's table".into())
    }),
    ("roles", |all| (all.roles(), "no node lacks one that a collection names".into())),
    ("grants", |all| (all.grants(), "the nodes have the same".into())),
    // A feature level that is held back is normal in a rolling upgrade, so it is never a finding.
    ("feature_level", |all| (Vec::new(), all.feature_level())),
];

/// The input of the checks: this node's readiness, and each member's report on itself.
pub struct HealthSurvey {
    pub cluster: Rc<Cluster>,
    /// What keeps this node from serving every collection at `quorum`, if anything.
    pub obstacle: Option<Obstacle>,
    /// The members' reports. This and `silent` are empty if this node is fenced or has no link.
    pub reports: Vec<(NodeId, NodeReport)>,
    pub silent: Vec<(NodeId, Failure)>,
    /// The members that some class of traffic cannot reach, each with the cause.
    missing_connections: Vec<(NodeId, String)>,
    /// The caller fills this in, since only PostgreSQL can parse an index's definition.
    pub unusable_indexes: Vec<UnusableIndex>,
    never_written: Vec<CollectionId>,
    /// The members that keep the feature level from rising. `None` if this node knows no higher
    /// level.
    holdouts: Option<Vec<(NodeId, Failure)>>,
    now: Micros,
}

impl HealthSurvey {
    /// Asks every member for its report. This takes a few seconds at most, whoever fails to answer.
    pub async fn take(host: &impl Host, has_maintenance_worker: impl Fn() -> bool) -> HealthSurvey {
        let obstacle =
            readiness::check(host, has_maintenance_worker, None, Level::Quorum).await.err();
        let cluster = host.cluster();
        let may_ask = !matches!(obstacle, Some(Obstacle::Fenced | Obstacle::NoLink));
        let members = if may_ask { cluster.member_ids() } else { Vec::new() };
        let outcomes = ask_each(
            host,
            &cluster,
            &members,
            &Request::Report,
            host.scaled(TimerKind::Patience, PATIENCE),
        )
        .await;
        let (mut reports, mut silent) = (Vec::new(), Vec::new());
        for (&node, outcome) in members.iter().zip(outcomes) {
            match outcome {
                Ok(Reply::Report(report)) => reports.push((node, *report)),
                Ok(_) => silent.push((node, Failure::unexpected_reply())),
                Err(failure) => silent.push((node, failure)),
            }
        }
        let now = host.wall_clock();
        let mut missing_connections = Vec::new();
        let question = Envelope::new(&cluster, cluster.me, Request::Peers);
        if may_ask
            && let Ok(Reply::Peers(peers)) = host
                .call(Destination::Local, question, host.scaled(TimerKind::Patience, PATIENCE))
                .await
        {
            missing_connections
                .extend(peers.into_iter().filter_map(|it| Some((it.node, it.missing_connection?))));
        }
        let never_written = match obstacle {
            None => unusable::never_written(host, &cluster).await,
            Some(_) => Vec::new(),
        };
        let mut holdouts = None;
        if let Some(next) = feature_level::next_level(host, &cluster) {
            let answering = Vec::from_iter(reports.iter().map(|(node, _)| *node));
            let older = feature_level::holdouts(host, &cluster, &answering, next).await;
            holdouts = Some([older, silent.clone()].concat());
        }
        let unusable_indexes = Vec::new();
        HealthSurvey {
            cluster,
            obstacle,
            reports,
            silent,
            missing_connections,
            unusable_indexes,
            never_written,
            holdouts,
            now,
        }
    }

    pub fn checks(&self) -> Vec<Check> {
        let own = match &self.obstacle {
            Some(obstacle) if self.reports.is_empty() && self.silent.is_empty() => {
                return checks_without_peers(obstacle);
            }
            Some(obstacle) => Check::of_obstacle(obstacle),
            None => Check::well(THIS_NODE, "it serves at quorum".into()),
        };
        let examine = |(name, examination): (_, Examination)| match examination(self) {
            (findings, _) if !findings.is_empty() => Check::failed(name, findings),
            _ if self.reports.is_empty() => Check::unknown(name),
            (_, detail) => Check::well(name, detail),
        };
        [own].into_iter().chain(OF_CLUSTER.map(examine)).collect()
    }

    pub fn report_of(&self, node: NodeId) -> Option<&NodeReport> {
        self.reports.iter().find(|(each, _)| *each == node).map(|(_, report)| report)
    }

    /// The median of the members' clocks, which were all read at about the same moment.
    pub fn usual_clock(&self) -> Option<Micros> {
        let mut clocks: Vec<Micros> = self.reports.iter().map(|(_, report)| report.clock).collect();
        clocks.sort();
        let upper = *clocks.get(clocks.len() / 2)?;
        Some(upper.midpoint(clocks[(clocks.len() - 1) / 2]))
    }

    /// How far the GC watermark is behind this node's clock. `None` until the watermark has first
    /// moved.
    pub fn watermark_age(&self) -> Option<Micros> {
        let time = self.cluster.watermark.time;
        (time > 0).then(|| self.now.saturating_sub(time))
    }

    fn feature_level(&self) -> String {
        let level = self.cluster.level;
        let name = |(node, cause): &(NodeId, Failure)| format!("{}: {cause}", self.node(*node));
        match self.holdouts.as_deref() {
            None => format!("level {level}, the highest that this node can run"),
            Some([]) => format!("level {level}, and it is about to rise"),
            Some(holdouts) => {
                format!(
                    "level {level}, held back by {}",
                    listed(holdouts.iter().map(name).collect())
                )
            }
        }
    }

    /// Members that answer but lack a connection. A wholly silent member is left to `nodes`.
    fn connections(&self) -> Vec<Finding> {
        let hint = "Its log says more. Its max_connections, and any CONNECTION LIMIT, must allow five for each other node.";
        let finding = |(node, cause): &(NodeId, String)| {
            self.report_of(*node)?;
            Some((format!("{} answers, but {cause}", self.node(*node)), hint))
        };
        self.missing_connections.iter().filter_map(finding).collect()
    }

    fn node(&self, node: NodeId) -> String {
        self.cluster.list(&[node])
    }
}

/// The checks of a node that cannot ask its peers: its own obstacle, and all others as unknown.
pub fn checks_without_peers(obstacle: &Obstacle) -> Vec<Check> {
    let others = OF_CLUSTER.map(|(name, _)| Check::unknown(name));
    [Check::of_obstacle(obstacle)].into_iter().chain(others).collect()
}

impl Check {
    fn well(name: &'static str, detail: String) -> Check {
        Check { name, ok: Some(true), detail, hint: None }
    }

    fn unknown(name: &'static str) -> Check {
        Check { name, ok: None, detail: "this node cannot tell".into(), hint: None }
    }

    fn of_obstacle(obstacle: &Obstacle) -> Check {
        let (detail, hint) = (obstacle.to_string(), Some(obstacle.hint().into()));
        Check { name: THIS_NODE, ok: Some(false), detail, hint }
    }

    fn failed(name: &'static str, mut findings: Vec<Finding>) -> Check {
        findings.dedup();
        let mut hints = Vec::new();
        for (_, hint) in findings.iter().take(MOST_FINDINGS_SHOWN) {
            if !hints.contains(hint) {
                hints.push(*hint);
            }
        }
        let detail = listed(findings.into_iter().map(|(detail, _)| detail).collect());
        Check { name, ok: Some(false), detail, hint: Some(hints.join(" ")) }
    }
}

fn listed(mut details: Vec<String>) -> String {
    let left_out = details.len().saturating_sub(MOST_FINDINGS_SHOWN);
    details.truncate(MOST_FINDINGS_SHOWN);
    details.extend((left_out > 0).then(|| format!("and {left_out} more")));
    details.join("; ")
}
