//! Three pg_ring nodes, with the clients spread over all of them.

use std::time::Duration;

use pgrx_tests::{Cluster, ClusterBuilder};
use postgres::Client;
use uuid::Uuid;

use crate::system::{COPIES, Insert, System, query_ids};

/// Only so that a cluster that is stuck ends the run.
pub const PATIENCE: Duration = Duration::from_secs(3600);

pub struct Ring(Cluster);

impl Ring {
    /// With the collection `docs`.
    pub fn start(settings: &[(&str, String)]) -> Self {
        let ring = Self::start_empty(Cluster::builder(COPIES).without_proxies(), settings);
        ring.0.create_collection("docs", COPIES);
        ring
    }

    pub fn start_empty(builder: ClusterBuilder, settings: &[(&str, String)]) -> Self {
        let builder = builder.setting("ring.write_consistency", "quorum");
        let set =
            |builder: ClusterBuilder, (name, value): &(&str, String)| builder.setting(name, value);
        Self(settings.iter().fold(builder, set).start())
    }

    pub fn cluster(&self) -> &Cluster {
        &self.0
    }

    pub fn client(&self, number: usize) -> Client {
        self.0.client(self.0.names()[number % COPIES])
    }

    /// On each node in turn.
    pub fn run_everywhere(&self, sql: &str) {
        (0..COPIES).for_each(|node| self.client(node).batch_execute(sql).expect(sql));
    }
}

pub fn await_sync(client: &mut Client) {
    let wait = "SELECT ring.await_sync(make_interval(secs => $1))";
    let synced = client.query_one(wait, &[&PATIENCE.as_secs_f64()]);
    assert!(synced.expect("ring.await_sync").get::<_, bool>(0), "the copies did not catch up");
}

impl System for Ring {
    fn connect(&self, client: usize) -> Insert {
        let mut client = self.client(client);
        let put = client.prepare("SELECT ring.put('docs', $1::jsonb)").expect("prepare the put");
        // `query_one` reads on to the end of the commit, and so reports its errors.
        Box::new(move |document| Ok(client.query_one(&put, &[document])?.get(0)))
    }

    fn await_copies(&self) {
        await_sync(&mut self.client(0));
    }

    fn stored_ids(&self, copy: usize) -> Vec<Uuid> {
        query_ids(self.client(copy), "SELECT id FROM ring.local('docs') WHERE NOT deleted")
    }
}
