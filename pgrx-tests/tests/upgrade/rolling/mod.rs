//! A rolling upgrade of three nodes under load, and all that is checked during it and after it.
//!
//! After every step, each node either serves rightly or refuses clearly, and while two serve, no request
//! through them fails. `two_builds.rs` and `one_build.rs` choose how the nodes begin, and take the steps.

mod before;
mod client;
mod declarations;
mod load;
mod maintenance;
mod refusal;
mod register;

use std::collections::BTreeMap;

use pgrx_tests::tending::{
    await_good_health, await_on_each_node, await_sync, begin_tending, everywhere,
};
use pgrx_tests::{Cluster, Sql};
use serde_json::json;

pub use self::before::Before;
use self::declarations::Declarations;
use self::load::Load;
use self::refusal::LogWatch;
use crate::outcome::{check_answers, check_documents, go_on_from_there};
use crate::releases::THIS_RELEASE;

pub const NAMES: [&str; 3] = ["a", "b", "c"];
/// 0.1.0 has no such row, and is of level 1.
pub const FEATURE_LEVEL: &str =
    r"SELECT substring(detail FROM '\d+')::int FROM ring.health WHERE name = 'feature_level'";

/// How far a node has got.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// It runs the earlier release.
    Earlier,
    Down,
    /// It has loaded this release's library, and has the earlier one's schema.
    AwaitingUpdate,
    Updated,
}

pub struct Upgrade<'a> {
    cluster: &'a Cluster,
    before: &'a Before,
    load: &'a Load,
    phases: BTreeMap<&'static str, Phase>,
    declarations: Declarations,
}

/// Runs `steps` under load, which must update every node, and then checks the cluster.
pub fn run(
    cluster: &Cluster,
    before: &Before,
    phases: [Phase; 3],
    steps: impl FnOnce(&mut Upgrade),
) {
    let load = Load::default();
    let phases = NAMES.into_iter().zip(phases).collect();
    let mut upgrade =
        Upgrade { cluster, before, load: &load, phases, declarations: Declarations::default() };
    load.run_during(cluster, || {
        upgrade.settle();
        steps(&mut upgrade);
    });
    assert!(upgrade.phases.values().all(|&phase| phase == Phase::Updated));

    // Hints alone must do it. No repair has run since the last node came back.
    everywhere(cluster).for_each(|mut node| await_sync(&mut node));
    load.check_every_replica(cluster);
    check_documents(cluster);
    await_on_each_node(cluster, "SELECT DISTINCT version FROM ring.nodes", THIS_RELEASE);
    upgrade.declarations.check_with_privileges(cluster);
    before.check_dump(cluster);

    maintenance::check(cluster);
    go_on_from_there(&mut cluster.session("b"));
    begin_tending(cluster);
    let mut a = cluster.session("a");
    before::await_known_health(&mut a);
    a.patch(4, json!({"n": 4})).unwrap();
    everywhere(cluster).for_each(|mut node| await_good_health(&mut node));
    load.check_every_replica(cluster);
}

impl Upgrade<'_> {
    /// Restarts a node whose installation has this release, and checks that it refuses clearly.
    pub fn restart(&mut self, name: &'static str) {
        self.phases.insert(name, Phase::Down);
        self.load.require_service_of(&self.with_quorum());
        self.cluster.stop(name);
        self.cluster.start_node(name);
        self.phases.insert(name, Phase::AwaitingUpdate);

        let log = LogWatch::begin(self.cluster);
        refusal::check(self.cluster, name);
        self.load.await_refusals(name);
        self.settle();
        log.assert_no_flood();
    }

    pub fn update(&mut self, name: &'static str) {
        self.cluster.client(name).run("ALTER EXTENSION pg_ring UPDATE");
        self.phases.insert(name, Phase::Updated);
        self.settle();
    }

    /// Starts a node that is down, and whose installation has the earlier release.
    pub fn start_earlier(&mut self, name: &'static str) {
        self.cluster.start_node(name);
        self.phases.insert(name, Phase::Earlier);
        self.settle();
    }

    /// Each gives the answers that the earlier release gave, and takes every kind of request of the load.
    pub fn check_serving_nodes(&self) {
        let nodes = self.with_quorum();
        for name in &nodes {
            let mut node = self.cluster.session(name);
            check_answers(&mut node, &self.before.answers, nodes == NAMES);
            before::check_views(&mut node);
        }
        self.load.await_each_request(&nodes);
    }

    /// Waits until the nodes that serve have found each other, and checks all that they can do.
    fn settle(&mut self) {
        let nodes = self.with_quorum();
        self.cluster.await_contact(&nodes);
        for name in &nodes {
            self.cluster.client(name).comes_to_show("SELECT ring.ready()", "t");
        }
        self.load.require_service_of(&nodes);
        self.check_serving_nodes();
        for name in &nodes {
            self.declarations.make_once(self.cluster, name, self.phases[name]);
        }

        let is_mixed = self.phases.values().any(|&phase| phase == Phase::Earlier);
        if nodes == NAMES && is_mixed {
            everywhere(self.cluster).for_each(|mut node| await_sync(&mut node));
            check_documents(self.cluster);
            self.declarations.check(self.cluster);
            maintenance::check(self.cluster);
        }
        self.check_feature_level(&nodes);
    }

    /// It stays that of 0.1.0 while any member is not updated, and then rises with no call.
    fn check_feature_level(&self, nodes: &[&str]) {
        let is_updated = |name: &&str| self.phases[name] == Phase::Updated;
        let behind = Vec::from_iter(NAMES.into_iter().filter(|name| !is_updated(name)));
        for name in nodes.iter().copied().filter(is_updated) {
            let mut node = self.cluster.session(name);
            for other in &behind {
                let held = format!(
                    r#"SELECT ({FEATURE_LEVEL}), ok, detail LIKE '%node "{other}"%'
                       FROM ring.health WHERE name = 'feature_level'"#
                );
                node.comes_to_show(&held, "1|t|t");
            }
            if behind.is_empty() {
                node.comes_to_show(&format!("SELECT ({FEATURE_LEVEL}) > 1"), "t");
            }
        }
        // Version tokens from before the rise must still hold.
        if behind.is_empty() {
            self.check_serving_nodes();
        }
    }

    /// The nodes that serve, if they are a majority, and else none.
    fn with_quorum(&self) -> Vec<&'static str> {
        let serves = |name: &&str| matches!(self.phases[name], Phase::Earlier | Phase::Updated);
        let serving: Vec<_> = NAMES.into_iter().filter(serves).collect();
        if 2 * serving.len() > NAMES.len() { serving } else { Vec::new() }
    }
}
