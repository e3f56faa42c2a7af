//! Stock PostgreSQL: a primary that waits for either of its standbys, if it has any.

use std::fs::File;
use std::time::Duration;

use pgrx_tests::{Proxy, Server, ServerOptions, Sql, eventually};
use postgres::Client;
use postgres::types::PgLsn;

pub struct Standbys {
    /// The primary is first.
    pub servers: Vec<Server>,
    _proxy: Option<Proxy>,
}

impl Standbys {
    /// `delay` is what traffic to and from the standbys takes in each direction.
    pub fn start(copies: usize, settings: &[(&str, String)], delay: Option<Duration>) -> Self {
        let options = (settings.iter())
            .fold(ServerOptions::default(), |options, (name, value)| options.setting(name, value))
            .setting("synchronous_standby_names", if copies > 1 { "ANY 1 (*)" } else { "" });
        let primary = Server::create("primary", options.clone());
        primary.start();

        let proxy = delay.map(|delay| Proxy::distant(&primary, delay));
        let port = proxy.as_ref().map_or(primary.port(), |proxy| proxy.port.number);
        // pg_ring's nodes talk without encryption too.
        let conninfo =
            format!("{} port={port} sslmode=disable gssencmode=disable", primary.conninfo());
        let options = options.setting("primary_conninfo", &conninfo);
        let mut client = primary.client();
        let mut servers = vec![primary];
        for number in 1..copies {
            // All servers begin as copies of one data directory, so no base backup is needed.
            let standby = Server::create(&format!("standby{number}"), options.clone());
            File::create(standby.data_directory().join("standby.signal")).expect("mark a standby");
            standby.start();
            servers.push(standby);
        }

        eventually("the standbys are streaming", || {
            let query = "SELECT FROM pg_stat_replication WHERE sync_state = 'quorum' AND state = 'streaming'";
            client.query(query, &[]).expect("read pg_stat_replication").len() == copies - 1
        });
        Self { servers, _proxy: proxy }
    }

    pub fn primary(&self) -> Client {
        self.servers[0].client()
    }

    pub fn await_copies(&self) {
        let mut primary = self.primary();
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

    pub fn run(&self, sql: &str) {
        self.primary().run(sql);
        self.await_copies();
    }
}
