//! Stock PostgreSQL: a primary that waits for either of two standbys.

use std::fs::File;

use pgrx_tests::{Server, ServerOptions, eventually};
use postgres::types::PgLsn;
use uuid::Uuid;

use crate::system::{COPIES, Insert, System, query_ids};

pub struct Standbys {
    /// The primary is first.
    servers: Vec<Server>,
}

impl Standbys {
    pub fn start(settings: &[(&str, String)]) -> Self {
        let options = (settings.iter())
            .fold(ServerOptions::default(), |options, (name, value)| options.setting(name, value))
            .setting("synchronous_standby_names", "ANY 1 (*)");
        let primary = Server::create("primary", options.clone());
        primary.start();

        // pg_ring's nodes talk without encryption too.
        let conninfo = format!("{} sslmode=disable gssencmode=disable", primary.conninfo());
        let options = options.setting("primary_conninfo", &conninfo);
        let mut client = primary.client();
        let mut servers = vec![primary];
        for number in 1..COPIES {
            // All servers begin as copies of one data directory, so no base backup is needed.
            let standby = Server::create(&format!("standby{number}"), options.clone());
            File::create(standby.data_directory().join("standby.signal")).expect("mark a standby");
            standby.start();
            servers.push(standby);
        }

        eventually("both standbys are streaming", || {
            let query = "SELECT FROM pg_stat_replication WHERE sync_state = 'quorum' AND state = 'streaming'";
            client.query(query, &[]).expect("read pg_stat_replication").len() == COPIES - 1
        });
        let create = "CREATE TABLE docs (id uuid PRIMARY KEY, doc jsonb)";
        client.batch_execute(create).expect("create the table");
        Self { servers }
    }
}

impl System for Standbys {
    fn connect(&self, _client: usize) -> Insert {
        let mut client = self.servers[0].client();
        let insert =
            client.prepare("INSERT INTO docs VALUES ($1, $2)").expect("prepare the insert");
        Box::new(move |document| {
            // Time-ordered like pg_ring's ids. The server can make these only from version 18.
            let id = Uuid::now_v7();
            client.execute(&insert, &[&id, document])?;
            Ok(id)
        })
    }

    fn await_copies(&self) {
        let mut primary = self.servers[0].client();
        let row = primary.query_one("SELECT pg_current_wal_flush_lsn()", &[]);
        let end: PgLsn = row.expect("read the WAL position").get(0);
        for standby in &self.servers[1..] {
            let mut client = standby.client();
            eventually("a standby has replayed everything", || {
                let row = client.query_one("SELECT pg_last_wal_replay_lsn() >= $1", &[&end]);
                row.expect("read the replay position").get(0)
            });
        }
    }

    fn stored_ids(&self, copy: usize) -> Vec<Uuid> {
        query_ids(self.servers[copy].client(), "SELECT id FROM docs")
    }
}
