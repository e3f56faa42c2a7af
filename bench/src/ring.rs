//! pg_ring nodes, with the clients spread over all of them.

use std::time::Duration;

use pgrx_tests::{Cluster, ClusterBuilder};
use postgres::Client;

use crate::system::COPIES;

/// Only so that a cluster that is stuck ends the run.
pub const PATIENCE: Duration = Duration::from_secs(3600);

pub struct Ring(Cluster);

impl Ring {
    /// A node for each copy, with the collection `docs`.
    pub fn start(settings: &[(&str, String)]) -> Self {
        Self::start_with(Cluster::builder(COPIES), settings)
    }

    pub fn start_with(nodes: ClusterBuilder, settings: &[(&str, String)]) -> Self {
        let ring = Self::start_empty(nodes.without_proxies(), settings);
        ring.0.create_collection("docs", COPIES);
        ring
    }

    pub fn start_empty(builder: ClusterBuilder, settings: &[(&str, String)]) -> Self {
        let set =
            |builder: ClusterBuilder, (name, value): &(&str, String)| builder.setting(name, value);
        Self(settings.iter().fold(builder, set).formed_anew().start())
    }

    pub fn cluster(&self) -> &Cluster {
        &self.0
    }

    pub fn client(&self, number: usize) -> Client {
        let names = self.0.names();
        self.0.client(names[number % names.len()])
    }

    pub fn await_copies(&self) {
        await_sync(&mut self.client(0));
    }

    /// How many documents one node holds itself.
    pub fn stored(&self, node: usize) -> usize {
        let count = "SELECT count(*) FROM ring.local('docs') WHERE NOT deleted";
        self.client(node).query_one(count, &[]).expect(count).get::<_, i64>(0) as usize
    }

    /// On each node in turn.
    pub fn run_everywhere(&self, sql: &str) {
        let run = |name| self.0.client(name).batch_execute(sql).expect(sql);
        self.0.names().into_iter().for_each(run);
    }
}

pub fn await_sync(client: &mut Client) {
    let wait = "SELECT ring.await_sync(make_interval(secs => $1))";
    let synced = client.query_one(wait, &[&PATIENCE.as_secs_f64()]);
    assert!(synced.expect("ring.await_sync").get::<_, bool>(0), "the copies did not catch up");
}
