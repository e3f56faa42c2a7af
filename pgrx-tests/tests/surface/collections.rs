use std::sync::Barrier;
use std::thread;

use pgrx_tests::{Cluster, sqlstate};

use crate::sql::{Sql, single_node};

const TABLES_OF_COPIES: &str =
    "SELECT count(*) FROM pg_tables WHERE schemaname = 'ring_store' AND tablename LIKE 'copies%'";

#[test]
fn a_collection_is_usable_at_once_on_every_node() {
    let cluster = Cluster::start(3);
    let mut a = cluster.client("a");
    a.run("CREATE SCHEMA app");
    a.run("BEGIN; SELECT ring.create_collection('app.Docs'); COMMIT");
    for (written, name) in cluster.names().into_iter().enumerate() {
        let mut node = cluster.client(name);
        assert_eq!(node.show("SELECT count(*) FROM app.docs"), written.to_string());
        node.run("SELECT ring.put('app.docs', '{}')");
        assert_eq!(
            node.show("SELECT * FROM ring.collections"),
            "app|docs|3|postgres|null|null|error|null|null"
        );
    }
}

#[test]
fn a_node_that_was_down_learns_of_creations_and_drops() {
    let cluster = Cluster::start(3);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('gone'), ring.create_collection('remade')");
    a.run(r#"SET ring.write_consistency = 'all'; SELECT ring.put('remade', '{"old": true}')"#);
    a.run("RESET ring.write_consistency");

    cluster.kill("c");
    a.run(r#"SELECT ring.put('remade', '{"old": true}')"#);
    a.run("SELECT ring.drop_collection('gone')");
    a.run("SELECT ring.drop_collection('remade')");
    a.run("SELECT ring.create_collection('remade'), ring.create_collection('added')");
    a.run(r#"SELECT ring.put('remade', '{"new": true}')"#);
    cluster.start_node("c");

    assert_eq!(a.show("SELECT ring.await_sync()"), "t");
    let mut c = cluster.client("c");
    let tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1";
    c.comes_to_show(tables, "added, remade");
    // Each has one for its documents, and one for its votes.
    c.comes_to_show(TABLES_OF_COPIES, "4");
    assert_eq!(c.show("SELECT doc FROM ring.local('remade')"), r#"{"new": true}"#);
}

#[test]
fn a_minority_changes_nothing() {
    let cluster = Cluster::start(3);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs')");
    cluster.kill("b");
    cluster.kill("c");
    a.refuses("SELECT ring.create_collection('more')", "53000", "needs 2 of 3");
    a.refuses("SELECT ring.drop_collection('docs')", "53000", "needs 2 of 3");

    cluster.start_node("b");
    a.run("SELECT ring.create_collection('later')");
    assert_eq!(a.show("SELECT name FROM ring.collections ORDER BY name"), "docs, later");
}

#[test]
fn one_name_created_on_all_nodes_at_once_gets_one_definition_and_loses_no_write() {
    let cluster = Cluster::start(3);
    for round in 0..5 {
        let start = Barrier::new(3);
        let create_and_write = |node: &str, replicas: usize| {
            let mut client = cluster.client(node);
            start.wait();
            let created = client
                .batch_execute(&format!("SELECT ring.create_collection('c{round}', {replicas})"));
            if created.is_err() {
                assert_eq!(sqlstate(&created), Some("22023"), "{created:?}");
                return 0;
            }
            client.run(&format!("SELECT ring.put('c{round}', '{{}}')"));
            1
        };
        let [a, b, c] = thread::scope(|scope| {
            [("a", 3), ("b", 3), ("c", 2)]
                .map(|(node, replicas)| scope.spawn(move || create_and_write(node, replicas)))
                .map(|thread| thread.join().unwrap())
        });
        assert!([a, b, c] == [1, 1, 0] || [a, b, c] == [0, 0, 1]);
        let facts = format!(
            "SELECT replicas, (SELECT count(*) FROM c{round}) FROM ring.collections WHERE name = 'c{round}'"
        );
        assert_eq!(cluster.client("a").show("SELECT ring.await_sync()"), "t");
        for name in cluster.names() {
            // Where a creation has failed, its transaction held the name for a while.
            cluster
                .client(name)
                .comes_to_show(&format!("SELECT to_regclass('c{round}') IS NULL"), "f");
            assert_eq!(cluster.client(name).show(&facts), if c == 1 { "2|1" } else { "3|2" });
        }
    }
}

#[test]
fn declaring_what_another_node_is_still_creating_returns_with_the_table_in_place() {
    let cluster = Cluster::start(3);
    let mut b = cluster.client("b");
    // So b's maintenance worker has installed the collection for a while before it has made the table.
    b.run(
        "CREATE FUNCTION dawdle() RETURNS event_trigger LANGUAGE plpgsql
             AS $$ BEGIN PERFORM pg_sleep(0.3); END $$;
         CREATE EVENT TRIGGER dawdle ON ddl_command_start WHEN TAG IN ('CREATE TABLE')
             EXECUTE FUNCTION dawdle()",
    );
    let create = "SELECT ring.create_collection('docs')";
    let first = cluster.session("a").start(create);
    b.comes_to_show("SELECT name FROM ring.collections", "docs");
    b.run(create);
    assert_eq!(b.show("SELECT count(*) FROM docs"), "0");
    first.finish().1.unwrap();
}

#[test]
fn declaring_again_does_nothing_and_conflicts_are_refused() {
    let (_cluster, mut a) = single_node();
    a.run("SELECT ring.put('docs', '{}'); CREATE TABLE plain (); CREATE TYPE mood AS ENUM ()");
    a.run("SELECT ring.create_collection('public.docs')");
    a.run("SELECT ring.drop_collection('nothing', if_exists => true)");
    for (call, sqlstate, cause) in [
        ("create_collection('docs', 2)", "22023", "with another definition"),
        ("create_collection('plain')", "42P07", "is not a collection"),
        ("create_collection('mood')", "42P07", "is not a collection"),
        ("create_collection('new', 0)", "22023", "from 1 to 32"),
        ("create_collection('new', 33)", "22023", "from 1 to 32"),
        ("create_collection(NULL)", "22023", "must not be null"),
        ("create_collection('')", "42602", "invalid name"),
        ("create_collection('nowhere.new')", "3F000", "nowhere"),
        ("create_collection('pg_temp.new')", "22023", "cannot be in schema"),
        ("create_collection('ring_store.new')", "22023", "cannot be in schema"),
    ] {
        a.refuses(&format!("SELECT ring.{call}"), sqlstate, cause);
    }
    a.run("BEGIN; SELECT ring.drop_collection('docs')");
    assert_eq!(
        a.show("ROLLBACK; SELECT name, (SELECT count(*) FROM docs) FROM ring.collections"),
        "docs|1"
    );
}

#[test]
fn plain_ddl_cannot_drop_rename_or_reshape_a_collection() {
    let (_cluster, mut a) = single_node();
    a.run("SELECT ring.put('docs', '{}'); CREATE SCHEMA other");
    for ddl in [
        "DROP TABLE docs",
        "DROP SCHEMA public CASCADE",
        "ALTER SCHEMA public RENAME TO moved",
        "ALTER TABLE docs RENAME TO renamed",
        "ALTER TABLE docs SET SCHEMA other",
        "ALTER TABLE docs RENAME doc TO body",
        "ALTER TABLE docs ADD more int",
        "ALTER TABLE docs DROP expires_at",
        "ALTER TABLE docs ALTER doc TYPE text",
        "ALTER TYPE docs RENAME ATTRIBUTE doc TO body",
        "ALTER TABLE docs SET (parallel_workers = 2)",
        "ALTER TABLE docs SET ACCESS METHOD heap",
        "ALTER TABLE docs SET UNLOGGED",
        "ALTER TABLE docs DROP CONSTRAINT docs_pkey",
        "ALTER TABLE docs ADD UNIQUE (doc)",
        "ALTER TABLE docs ADD FOREIGN KEY (id) REFERENCES docs",
        "CREATE TABLE child (id uuid REFERENCES docs)",
        "CREATE TABLE child (id uuid); ALTER TABLE child ADD FOREIGN KEY (id) REFERENCES docs",
        "ALTER TABLE docs ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY none ON docs USING (false)",
        "CREATE RULE quiet AS ON DELETE TO docs DO INSTEAD NOTHING",
        "CREATE TABLE whole (LIKE docs) PARTITION BY LIST (id); ALTER TABLE whole ATTACH PARTITION docs DEFAULT",
        "ALTER TABLE docs ADD CHECK (doc ? 'a')",
        "ALTER TABLE docs ALTER doc SET NOT NULL",
        "ALTER TABLE docs ALTER doc SET DEFAULT '{}'",
        "CREATE TABLE heir () INHERITS (docs)",
        "CREATE TABLE elder (id uuid); ALTER TABLE docs INHERIT elder",
        "CREATE TRIGGER quiet BEFORE UPDATE ON docs FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
    ] {
        a.refuses(ddl, "0A000", "ring.drop_collection");
    }
    a.run("CREATE ROLE heir; ALTER TABLE docs OWNER TO heir; COMMENT ON TABLE docs IS 'kept'");
    a.run("CREATE TABLE plain (); ALTER TABLE plain RENAME TO renamed; DROP TABLE renamed");
    assert_eq!(a.show("SELECT doc FROM docs"), "{}");
}

#[test]
fn ddl_that_stays_on_one_node_warns_and_create_index_names_the_way() {
    let (cluster, mut a) = single_node();
    a.refuses("CREATE INDEX ON docs ((doc->>'n'))", "0A000", "ring.create_index");
    a.refuses("CREATE INDEX ON missing (n)", "42P01", "missing");
    a.run("CREATE FOREIGN DATA WRAPPER other; CREATE SERVER other FOREIGN DATA WRAPPER other");
    a.run("CREATE FOREIGN TABLE far (n int) SERVER other");
    a.refuses("CREATE INDEX ON far (n)", "42809", "far");

    let (sender, notices) = std::sync::mpsc::channel();
    let mut config = cluster.server("a").config();
    config.notice_callback(move |notice| sender.send(notice.to_string()).unwrap());
    let mut a = config.connect(postgres::NoTls).unwrap();
    a.run("CREATE ROLE heir; CREATE TABLE plain (n int); CREATE INDEX ON plain (n)");
    for table in ["plain", "docs"] {
        a.run(&format!("ALTER TABLE {table} OWNER TO heir"));
        a.run(&format!("COMMENT ON COLUMN {table}.tableoid IS 'kept'"));
    }
    let warning = r#"WARNING: COMMENT changes collection "public.docs" on this node only"#;
    let heard: Vec<String> = notices.try_iter().collect();
    assert!(matches!(&heard[..], [only] if only.starts_with(warning)), "{heard:?}");
    assert_eq!(a.show("SELECT relowner::regrole FROM pg_class WHERE relname = 'docs'"), "heir");
}

#[test]
fn a_drop_does_not_wait_for_readers_and_fails_their_writes() {
    let (cluster, mut a) = single_node();
    let mut reader = cluster.client("a");
    reader.run("BEGIN; SELECT count(*) FROM docs; SELECT ring.put('docs', '{}')");
    a.run("SELECT ring.drop_collection('docs')");
    a.refuses("SELECT * FROM docs", "42P01", "dropped");

    reader.refuses("COMMIT", "42P01", "dropped");
    a.comes_to_show(TABLES_OF_COPIES, "0");
    assert_eq!(a.show("SELECT to_regclass('docs')"), "null");
}

#[test]
fn a_node_where_the_name_is_taken_keeps_its_table_and_still_holds_copies() {
    let cluster = Cluster::start(2);
    let (mut a, mut b) = (cluster.client("a"), cluster.client("b"));
    b.run("CREATE TABLE docs AS SELECT 'mine' AS doc");
    a.run("SELECT ring.create_collection('docs')");
    a.run("SELECT ring.put('docs', '{}')");
    assert_eq!(b.show("SELECT doc FROM docs"), "mine");
    pgrx_tests::eventually("b's maintenance worker has tried to make the table", || {
        cluster.server("b").log().contains("could not create the table of collection")
    });

    b.run("ALTER TABLE docs RENAME TO mine");
    b.comes_to_show("SELECT to_regclass('docs')", "docs");
    assert_eq!(b.show("SELECT doc FROM ring.local('docs')"), "{}");
}

#[test]
fn a_migration_may_create_a_schema_and_a_collection_in_one_transaction() {
    let (_cluster, mut a) = single_node();
    a.run("BEGIN; CREATE SCHEMA app; SELECT ring.create_collection('app.docs'); COMMIT");
    a.comes_to_show("SELECT to_regclass('app.docs')", "app.docs");
}

#[test]
fn a_drop_never_takes_other_objects_with_it() {
    let cluster = Cluster::start(2);
    let (mut a, mut b) = (cluster.client("a"), cluster.client("b"));
    a.run("SELECT ring.create_collection('docs')");
    a.run("CREATE VIEW listed AS SELECT id FROM docs");
    b.comes_to_show("SELECT to_regclass('docs')", "docs");
    b.run("CREATE TABLE holder AS SELECT ROW(NULL, '{}', NULL)::docs AS kept");
    a.refuses("SELECT ring.drop_collection('docs')", "2BP01", "view public.listed");
    b.refuses("SELECT ring.drop_collection('docs')", "2BP01", "holder");

    a.run("DROP VIEW listed");
    a.run("SELECT ring.drop_collection('docs')");
    a.run("SELECT ring.create_collection('docs')");
    assert_eq!(b.show("SELECT (kept).doc, (SELECT count(*) FROM docs) FROM holder"), "{}|0");
}

#[test]
fn a_change_that_is_cancelled_after_it_was_proposed_is_in_doubt() {
    let (cluster, mut a) = single_node();
    a.run("SELECT ring.put('docs', '{}')");
    let id = a.show("SELECT id FROM ring_store.collections WHERE name = 'docs'");
    // Lets the vote through, and holds the install that follows it.
    let mut blocker = cluster.client("a");
    blocker.run("BEGIN; LOCK ring_store.collections IN SHARE MODE");
    let caller = a.show("SET ring.timeout = '1min'; SELECT pg_backend_pid()");
    thread::scope(|scope| {
        scope.spawn(|| a.refuses("TRUNCATE docs", "40003", "cancelled"));
        blocker.comes_to_show("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
        blocker.run(&format!("SELECT pg_cancel_backend({caller})"));
    });
    blocker.run("ROLLBACK");
    // A scan that the install overtakes would fail.
    a.comes_to_show(&format!("SELECT count(*) FROM ring_store.collections WHERE id = {id}"), "0");
    assert_eq!(a.show("SELECT count(*) FROM docs"), "0");
}
