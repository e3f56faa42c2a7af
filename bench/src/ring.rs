//! Three pg_ring nodes, with the clients spread over all of them.

use pgrx_tests::Cluster;
use uuid::Uuid;

use crate::system::{COPIES, Insert, System, query_ids};

pub struct Ring(Cluster);

impl Ring {
    pub fn start(settings: &[(&str, String)]) -> Self {
        let builder =
            Cluster::builder(COPIES).without_proxies().setting("ring.write_consistency", "quorum");
        let cluster = (settings.iter())
            .fold(builder, |builder, (name, value)| builder.setting(name, value))
            .start();
        let create = format!("SELECT ring.create_collection('docs', replicas => {COPIES})");
        cluster.client("a").batch_execute(&create).expect("create the collection");
        Self(cluster)
    }

    pub fn cluster(&self) -> &Cluster {
        &self.0
    }

    pub fn client(&self, number: usize) -> postgres::Client {
        self.0.client(self.0.names()[number % COPIES])
    }
}

impl System for Ring {
    fn connect(&self, client: usize) -> Insert {
        let mut client = self.client(client);
        let put = client.prepare("SELECT ring.put('docs', $1::jsonb)").expect("prepare the put");
        // `query_one` reads on to the end of the commit, and so reports its errors.
        Box::new(move |document| Ok(client.query_one(&put, &[document])?.get(0)))
    }

    fn await_copies(&self) {
        let synced = self.client(0).query_one("SELECT ring.await_sync()", &[]);
        assert!(synced.expect("ring.await_sync").get::<_, bool>(0), "the copies did not catch up");
    }

    fn stored_ids(&self, copy: usize) -> Vec<Uuid> {
        query_ids(self.client(copy), "SELECT id FROM ring.local('docs') WHERE NOT deleted")
    }
}
