//! `ring.metrics`: health checks and request counters in Prometheus's text format, version 0.0.4.

use std::sync::atomic::Ordering::SeqCst;

use pgrx::pg_extern;
use ring_core::admin::health::HealthSurvey;
use ring_core::document::version::{Micros, micros};
use ring_core::ports::stats::StatsSnapshot;
use ring_core::protocol::report::NodeReport;

use super::stats::tallies;
use super::{backlog, examine};
use crate::pg::os;
use crate::pg::shmem::shared;
use crate::storage::{self, ledger};

#[pg_extern]
fn metrics() -> String {
    let (checks, survey) = examine();
    let mut page = MetricsText::default();
    page.gauge("info", "The release of pg_ring.").add(&[("version", crate::runtime::RELEASE)], 1.0);
    let is_ready = survey.as_ref().is_some_and(|survey| survey.obstacle.is_none());
    page.gauge("ready", "Whether this node serves at quorum.").add(&[], is_ready.into());
    page.gauge("health_ok", "A row of ring.health, unless this node cannot tell.");
    for check in checks {
        check.ok.inspect(|&ok| page.add(&[("check", check.name)], ok.into()));
    }
    if let Some(survey) = &survey {
        describe_cluster(&mut page, survey);
        if let Some(report) = survey.report_of(survey.cluster.me) {
            describe_node(&mut page, survey, report);
            describe_ledger(&mut page);
        }
    }
    describe_requests(&mut page);
    page.text
}

fn describe_cluster(page: &mut MetricsText, survey: &HealthSurvey) {
    let cluster = &survey.cluster;
    page.gauge("node_up", "Whether a member answers this node.");
    let answered = survey.reports.iter().map(|(node, _)| (*node, 1.0));
    for (node, is_up) in answered.chain(survey.silent.iter().map(|(node, _)| (*node, 0.0))) {
        page.add(&[("node", cluster.name_of(node))], is_up);
    }
    page.gauge("backlog_writes", "The document writes that this node owes a member.");
    for peer in cluster.peers() {
        page.add(&[("node", &peer.name)], backlog(peer.id) as f64);
    }
    page.gauge("horizon_age_seconds", "How far the GC watermark is behind, once it has moved.");
    survey.watermark_age().inspect(|&age| page.add(&[], seconds(age)));
}

fn describe_node(page: &mut MetricsText, survey: &HealthSurvey, report: &NodeReport) {
    page.gauge("backlog_age_seconds", "The age of the oldest hint for a member.");
    for peer in survey.cluster.peers() {
        let owed = report.owed.iter().find(|owed| owed.node == peer.id);
        page.add(&[("node", &peer.name)], seconds(owed.map_or(0, |owed| owed.age)));
    }
    page.gauge("outbox_bytes", "The size of the outbox.").add(&[], report.outbox_bytes as f64);
    page.gauge("outbox_limit_bytes", "ring.outbox_limit.").add(&[], report.outbox_limit as f64);
    page.gauge("last_repair_age_seconds", "The time since this node finished a pass of repair.");
    report.last_repair.inspect(|&at| page.add(&[], seconds(report.clock.saturating_sub(at))));
    page.gauge("clock_offset_seconds", "How far this node's clock is ahead of the median.");
    let ahead = |usual: Micros| report.clock.wrapping_sub(usual).cast_signed() as f64 / 1e6;
    survey.usual_clock().inspect(|&usual| page.add(&[], ahead(usual)));
}

fn describe_ledger(page: &mut MetricsText) {
    let slot = shared().this_database();
    page.gauge("undecided_transactions", "Staged transactions that hold up strong reads here.");
    page.add(&[], slot.undecided.load(SeqCst) as f64);
    page.gauge("undecided_age_seconds", "How long the oldest of them has done so.");
    let since = slot.undecided_since.load(SeqCst);
    page.add(&[], if since == 0 { 0.0 } else { seconds(micros(os::now()).saturating_sub(since)) });
    page.gauge("ledger_bytes", "The size of the staged writes and the records of transactions.");
    storage::open(ledger::bytes).inspect(|&bytes| page.add(&[], bytes as f64));
}

fn describe_requests(page: &mut MetricsText) {
    let tallies = tallies();
    page.begin("request_duration_seconds", "histogram", "How long requests took.");
    for (kind, tally) in &tallies {
        for (bound, count) in tally.cumulative() {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            page.add_part("_bucket", &[("kind", kind), ("le", &bound)], count as f64);
        }
        page.add_part("_sum", &[("kind", kind)], tally.time.as_micros() as f64 / 1e6);
        page.add_part("_count", &[("kind", kind)], tally.requests() as f64);
    }
    let mut counter = |name, help, count: fn(&StatsSnapshot) -> u64| {
        page.begin(name, "counter", help);
        tallies.iter().for_each(|(kind, tally)| page.add(&[("kind", kind)], count(tally) as f64));
    };
    counter("request_errors_total", "Requests that failed or were cancelled.", |it| it.errors);
    counter("conflicts_total", "Requests that lost to other writes.", |it| it.conflicts);
    counter("read_repairs_total", "Documents that requests repaired.", |it| it.read_repairs);
}

fn seconds(time: Micros) -> f64 {
    time as f64 / 1e6
}

#[derive(Default)]
struct MetricsText {
    text: String,
    /// The metric that samples are added to.
    name: &'static str,
}

impl MetricsText {
    fn begin(&mut self, name: &'static str, kind: &str, help: &'static str) {
        self.name = name;
        self.text += &format!("# HELP pg_ring_{name} {help}\n# TYPE pg_ring_{name} {kind}\n");
    }

    fn gauge(&mut self, name: &'static str, help: &'static str) -> &mut Self {
        self.begin(name, "gauge", help);
        self
    }

    fn add(&mut self, labels: &[(&str, &str)], value: f64) {
        self.add_part("", labels, value);
    }

    fn add_part(&mut self, suffix: &str, labels: &[(&str, &str)], value: f64) {
        let label = |(name, value): &(&str, &str)| {
            let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{name}=\"{value}\"")
        };
        let labels = labels.iter().map(label).collect::<Vec<_>>().join(",");
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        self.text += &format!("pg_ring_{}{suffix}{labels} {value}\n", self.name);
    }
}
