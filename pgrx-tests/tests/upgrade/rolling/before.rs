//! The cluster as the earlier release leaves it: the history, views on top of it, and a dump.

use pgrx_tests::tending::{await_on_each_node, await_sync, everywhere};
use pgrx_tests::{Cluster, Session, Sql, outcome};
use postgres::NoTls;

use super::load;
use crate::history::{self, with_ids};

/// An update may drop neither a collection's table, nor a function or a view that users know.
const VIEWS: &str = "
    CREATE VIEW tagged AS SELECT id, doc->'tags' AS tags FROM docs WHERE doc ? 'tags';
    CREATE VIEW titles AS
        SELECT posts.doc->>'title' AS title, ring.get('docs', docs.id)->'n' AS n
        FROM posts JOIN docs ON docs.id = (posts.doc->>'about')::uuid;
    DO $$
    DECLARE
        name text;
    BEGIN
        FOR name IN SELECT viewname FROM pg_views WHERE schemaname = 'ring' LOOP
            EXECUTE format('CREATE VIEW %I AS TABLE ring.%I', 'our_' || name, name);
        END LOOP;
    END
    $$";

/// What a restore must bring back as it was. Versions and the members are not among that.
const RESTORED: &[&str] = &[
    "SELECT * FROM docs ORDER BY id",
    "SELECT * FROM posts ORDER BY id",
    "SELECT * FROM sessions ORDER BY id",
    "SELECT *, id = ring.id_for('users', doc) FROM users ORDER BY id",
    "SELECT name, replicas, key, partition_by, on_duplicate, ttl FROM ring.collections
     WHERE schema = 'public' ORDER BY name",
    "SELECT * FROM ring.references ORDER BY path",
    "SELECT id, path, action, targets, reason, doc FROM ring.sweep_log ORDER BY id",
    "SELECT kind, collection, state FROM ring.jobs WHERE collection LIKE 'public.%' ORDER BY 1, 2",
    "SELECT has_table_privilege('reader', 'docs', 'select'), has_table_privilege('reader', 'posts', 'select')",
];

pub struct Before {
    /// Of [`history::answers`].
    pub answers: String,
    /// A script for psql.
    pub dump: String,
}

impl Before {
    /// On servers that have the extension. It leaves c down, and returns the session of
    /// [`history::owe_writes`] too.
    pub fn make(cluster: &Cluster) -> (Self, Session) {
        history::live_through(cluster);
        let mut a = cluster.session("a");
        load::prepare(&mut a);
        await_sync(&mut a);
        await_on_each_node(cluster, "SELECT has_table_privilege('reader', 'docs', 'select')", "t");
        everywhere(cluster).for_each(|mut node| node.run(VIEWS));
        await_known_health(&mut a);
        let answers = history::answers(&mut a);

        cluster.stop("c");
        let holder = history::owe_writes(cluster);
        a.comes_to_show(&with_ids("SELECT count(doc->'from') FROM docs WHERE id >= #9"), "2");
        let dump = outcome(&mut cluster.server("b").tool("pg_dump")).unwrap();
        // Only the latest minor versions of psql know \restrict and \unrestrict.
        let is_portable =
            |line: &&str| !line.starts_with("\\restrict") && !line.starts_with("\\unrestrict");
        let dump = dump.split_inclusive('\n').filter(is_portable).collect();
        (Self { answers, dump }, holder)
    }

    /// Restores the dump under this release, and compares it with the upgraded cluster.
    pub fn check_dump(&self, cluster: &Cluster) {
        let (server, mut upgraded) = (cluster.server("a"), cluster.session("a"));
        upgraded.run("CREATE DATABASE restored TEMPLATE template0");
        server.write_file("dump.sql", &self.dump);
        let mut psql = server.tool("psql");
        psql.args(["--no-psqlrc", "--dbname=restored", "--file=data/dump.sql"]);
        outcome(&mut psql).unwrap();

        let client = server.config().dbname("restored").connect(NoTls).unwrap();
        let mut restored = Session::new(client).unwrap();
        for query in RESTORED {
            restored.comes_to_show(query, &upgraded.show(query));
        }
        check_views(&mut restored);
        drop(restored);
        upgraded.run("DROP DATABASE restored WITH (FORCE)");
    }
}

/// The history leaves one finding: a document on which an index throws.
pub fn await_known_health(node: &mut Session) {
    node.comes_to_show("SELECT name FROM ring.health WHERE ok IS NOT TRUE", "indexes");
}

pub fn check_views(node: &mut Session) {
    assert_eq!(node.show("SELECT tags, title, n FROM tagged, titles"), r#"["y"]|é"\|1"#);
    let on_ring =
        "SELECT (SELECT count(*) FROM our_sweep_log), (SELECT count(*) FROM our_references),
        EXISTS (TABLE our_collections), EXISTS (TABLE our_jobs), EXISTS (TABLE our_nodes),
        EXISTS (TABLE our_health), EXISTS (TABLE our_stats)";
    assert_eq!(node.show(on_ring), "2|2|t|t|t|t|t");
}
