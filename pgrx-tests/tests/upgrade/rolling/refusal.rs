//! What a node does between its restart and its update: it refuses clearly, and quietly.

use std::time::Instant;

use pgrx_tests::{Cluster, Sql, assert_sqlstate};

use super::NAMES;
use crate::history::with_ids;
use crate::releases::THIS_RELEASE;

const REFUSED: &[&str] = &[
    "TABLE docs",
    "TABLE titles",
    "SELECT count(*) FROM docs",
    "SELECT ring.get('docs', #1)",
    "SELECT * FROM ring.local('docs')",
    "INSERT INTO docs (doc) VALUES ('{}')",
    "UPDATE docs SET doc = '{}'",
    "DELETE FROM docs",
    "TRUNCATE docs",
    "SELECT ring.put('docs', #1, '{}')",
    "SELECT ring.increment('docs', #5, 'hits')",
    "SELECT ring.put_if('docs', #11, '{}', NULL)",
    "SELECT ring.create_collection('refused')",
    "SELECT ring.drop_collection('users')",
    "SELECT ring.create_index('docs', 'refused', '((doc->>''n''))')",
    "SELECT ring.revoke('docs', '{select}', 'reader')",
    "REVOKE SELECT ON docs FROM reader",
    "SELECT ring.repair()",
    "SELECT ring.purge()",
    "SELECT ring.sweep()",
    "SELECT ring.leave()",
    "SELECT ring.await_sync()",
    "TABLE ring.nodes",
    "TABLE ring.jobs",
    "TABLE ring.collections",
    "TABLE ring.references",
    "TABLE ring.sweep_log",
];

pub fn check(cluster: &Cluster, name: &str) {
    let mut node = cluster.session(name);
    node.run(UNLOGGED);
    for statement in REFUSED {
        let result = node.batch_execute(&with_ids(statement)).map(|()| statement);
        let error = assert_sqlstate(result, "55000");
        assert!(error.message().contains(THIS_RELEASE), "{statement}: {error}");
        let hint = error.hint().unwrap_or_default();
        assert!(hint.contains("ALTER EXTENSION pg_ring UPDATE"), "{statement}: {error}");
    }

    // What watches a node must say what is wrong, and raise no error.
    assert_eq!(node.show("SELECT ring.ready()"), "f");
    let finding = "SELECT ok, hint LIKE '%ALTER EXTENSION pg_ring UPDATE%' FROM ring.health
                   WHERE name = 'this_node'";
    assert_eq!(node.show(finding), "f|t");
    node.run("SELECT ring.metrics(); SELECT ring.picture(); TABLE ring.stats");

    node.run("CREATE TABLE ordinary AS SELECT 1; GRANT SELECT ON ordinary TO reader");
    assert_eq!(node.show("TABLE ordinary; DROP TABLE ordinary"), "1");
}

/// For the tests' own sessions, whose errors would otherwise count as the node's.
pub const UNLOGGED: &str = "SET log_min_messages = panic";

/// Measures what the nodes log from a moment on.
pub struct LogWatch<'a> {
    cluster: &'a Cluster,
    began: Instant,
    lengths: [usize; 3],
}

impl<'a> LogWatch<'a> {
    pub fn begin(cluster: &'a Cluster) -> Self {
        let lengths = NAMES.map(|name| cluster.server(name).log().lines().count());
        Self { cluster, began: Instant::now(), lengths }
    }

    /// A node may log that it refuses, and so may its peers as they try again. It must not log for each
    /// request of the load, which makes some hundreds in this time.
    pub fn assert_no_flood(&self) {
        const AT_FIRST: usize = 20;
        const EACH_SECOND: usize = 5;
        let elapsed = self.began.elapsed();
        let allowed = AT_FIRST + EACH_SECOND * elapsed.as_secs() as usize;
        for (name, length) in NAMES.into_iter().zip(self.lengths) {
            let log = self.cluster.server(name).log();
            let is_entry = |line: &&str| {
                ["LOG:  ", "WARNING:  ", "ERROR:  ", "FATAL:  "].iter().any(|it| line.contains(it))
            };
            let entries = Vec::from_iter(log.lines().skip(length).filter(is_entry));
            assert!(entries.len() <= allowed, "{name} logged in {elapsed:?}: {entries:#?}");
        }
    }
}
