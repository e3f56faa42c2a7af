//! What a transaction declares takes effect if it commits, and has none if it fails.

use pgrx_tests::tending::{start, untended};
use pgrx_tests::{Cluster, Sql, assert_sqlstate, outcome};
use postgres::Client;

/// All that the calls below could change.
const EVERYTHING: &str = "
    SELECT name, replicas, ttl FROM ring.collections ORDER BY name;
    SELECT collection, path, paused FROM ring.references ORDER BY path;
    SELECT kind, split_part(detail, ':', 1) FROM ring.jobs WHERE kind <> 'join' ORDER BY id;
    SELECT relname, relowner::regrole, relacl FROM pg_class WHERE relam = (SELECT oid FROM pg_am WHERE amname = 'ring') ORDER BY relname;
    SELECT name, address FROM ring.nodes ORDER BY name;
    SELECT doc FROM docs UNION ALL SELECT doc FROM spare ORDER BY 1";

const CALLS: [&str; 15] = [
    "create_collection('new')",
    "alter_collection('docs', ttl => '1 s')",
    "alter_collection('docs', replicas => 1)",
    "drop_collection('spare')",
    "create_index('docs', 'new', '((doc->''a''))')",
    "drop_index('docs', 'old')",
    "grant('docs', '{delete}', 'app')",
    "revoke('docs', '{select}', 'app')",
    "add_reference('spare', 'new', 'docs', 'delete', '0', '0')",
    "drop_reference('docs', 'old')",
    "pause_sweep('docs')",
    "resume_sweep('spare')",
    "set_address('host=127.0.0.1 port=1')",
    "force_new_cluster('{a}')",
    "leave()",
];

fn cluster_with_one_of_each(nodes: usize) -> Cluster {
    let cluster = start(untended(nodes), &["docs", "spare"]);
    cluster.names().into_iter().for_each(|name| cluster.client(name).run("CREATE ROLE app"));
    let mut a = cluster.session("a");
    for statement in [
        r#"SELECT ring.put('docs', '{"in": "docs"}'), ring.put('spare', '{"in": "spare"}')"#,
        "SELECT ring.add_reference('docs', 'old', 'docs', 'report'), ring.pause_sweep('spare')",
        "SELECT ring.grant('docs', '{select}', 'app'), ring.create_index('docs', 'old', '((doc->''a''))')",
    ] {
        a.run(statement);
    }
    for name in cluster.names() {
        let mut node = cluster.client(name);
        node.comes_to_show("SELECT count(*) FROM ring.jobs WHERE kind = 'index'", "1");
        node.comes_to_show("SELECT to_regclass('spare')", "spare");
        await_grant(&mut node, "docs");
    }
    cluster
}

/// A commit waits only two seconds for another node to make its tables and apply its grants.
fn await_grant(node: &mut Client, table: &str) {
    let granted =
        format!("SELECT has_table_privilege('app', to_regclass('{table}')::oid, 'SELECT')");
    node.comes_to_show(&granted, "t");
}

/// Each way in which a transaction can run a statement and then undo it, and whether that fails.
fn undone(statement: &str) -> [(String, bool); 6] {
    let inner = statement.replacen("SELECT", "PERFORM", 1);
    [
        (format!("BEGIN; {statement}; ROLLBACK"), false),
        (format!("BEGIN; SAVEPOINT s; {statement}; ROLLBACK TO s; COMMIT"), false),
        (format!("{statement}; SELECT 1/0"), true),
        (format!("DO $$ BEGIN {inner}; PERFORM 1/0; END $$"), true),
        (
            format!(
                "DO $$ BEGIN {inner}; PERFORM 1/0; EXCEPTION WHEN division_by_zero THEN END $$"
            ),
            false,
        ),
        (format!("BEGIN; {statement}; INSERT INTO once VALUES (1), (1); COMMIT"), true),
    ]
}

#[test]
fn a_transaction_that_fails_has_declared_nothing() {
    let cluster = cluster_with_one_of_each(2);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    a.run("CREATE TABLE once (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    let before = [a.show(EVERYTHING), b.show(EVERYTHING)];

    let plain = ["TRUNCATE spare", "GRANT ALL ON docs TO app", "ALTER TABLE docs OWNER TO app"];
    let calls = CALLS.map(|call| format!("SELECT ring.{call}"));
    for statement in plain.into_iter().chain(calls.iter().map(String::as_str)) {
        for (script, fails) in undone(statement) {
            let result = a.batch_execute(&script);
            let code = result.as_ref().err().map(|error| error.code().unwrap().code());
            assert!(matches!(code, Some("22012" | "23505")) == fails, "{script}: {result:?}");
            assert!(fails || result.is_ok(), "{script}: {result:?}");
        }
        assert_eq!([a.show(EVERYTHING), b.show(EVERYTHING)], before, "{statement}");
    }
    for call in CALLS {
        let failing = format!("SELECT ring.{call}, 1/x FROM generate_series(0, 0) x");
        a.refuses(&failing, "22012", "division");
    }
    assert_eq!([a.show(EVERYTHING), b.show(EVERYTHING)], before);
}

#[test]
fn a_pipeline_that_fails_has_declared_nothing() {
    let cluster = cluster_with_one_of_each(1);
    let (server, mut a) = (cluster.server("a"), cluster.session("a"));
    let before = a.show(EVERYTHING);
    for (statements, complaint) in [
        ("TRUNCATE spare;\nSELECT ring.drop_collection('docs');\nSELECT 1/0;", "division by zero"),
        ("SELECT 1;\nSELECT ring.migrate('docs', 'doc');", "ring.migrate cannot run"),
    ] {
        server
            .write_file("pipeline.sql", &format!("\\startpipeline\n{statements}\n\\endpipeline\n"));
        let mut pgbench = server.tool("pgbench");
        pgbench.args(["--no-vacuum", "--transactions=1", "--protocol=extended", "--file"]);
        let said = outcome(pgbench.arg(server.data_directory().join("pipeline.sql"))).unwrap_err();
        assert!(said.contains(complaint), "{said}");
        assert_eq!(a.show(EVERYTHING), before);
    }
}

#[test]
fn a_commit_that_is_refused_has_declared_nothing() {
    let cluster = cluster_with_one_of_each(1);
    let mut a = cluster.session("a");
    let before = a.show(EVERYTHING);
    let declare =
        "BEGIN; TRUNCATE spare; SELECT ring.create_collection('new'), ring.pause_sweep('docs')";
    for (rest, sqlstate, cause) in [
        ("SELECT ring.put_if('docs', id, '{}', NULL) FROM docs; COMMIT", "40001", ""),
        (
            "SET LOCAL ring.write_consistency = two; SELECT ring.put('docs', '{}'); COMMIT",
            "53000",
            "",
        ),
        (
            "SELECT ring.delete('docs', id) FROM docs;
             SELECT ring.alter_collection('docs', replicas => 2); COMMIT",
            "25001",
            "locks on documents",
        ),
        ("PREPARE TRANSACTION 'later'", "0A000", "PREPARE"),
    ] {
        a.refuses(&format!("{declare}; {rest}"), sqlstate, cause);
        a.run("ROLLBACK");
        assert_eq!(a.show(EVERYTHING), before, "{rest}");
    }
}

#[test]
fn one_transaction_can_create_fill_index_and_share_a_collection() {
    let cluster = cluster_with_one_of_each(2);
    let [mut a, mut other, mut b] = ["a", "a", "b"].map(|name| cluster.session(name));
    a.run(
        r#"BEGIN; CREATE SCHEMA shop;
           SELECT ring.create_collection('shop.orders', key => '{n}'), ring.create_collection('gone');
           SELECT ring.alter_collection('shop.orders', ttl => '1 day');
           INSERT INTO shop.orders (doc) SELECT jsonb_build_object('n', n) FROM generate_series(1, 5) n;
           UPDATE shop.orders SET doc = doc || '{"paid": true}' WHERE doc->>'n' = '1';
           DELETE FROM shop.orders WHERE doc->>'n' = '5';
           SELECT ring.put('gone', '{}'), ring.drop_collection('gone');
           SELECT ring.add_reference('shop.orders', 'x', 'docs', 'report'),
                  ring.add_reference('shop.orders', 'y', 'docs', 'report'),
                  ring.grant('shop.orders', '{select}', 'app');
           CREATE VIEW paid AS SELECT doc FROM shop.orders WHERE doc ? 'paid'"#,
    );
    let index = "ring.create_index('shop.orders', 'by_n', $$((doc->>'n'))$$)";
    assert_eq!(a.show(&format!("SELECT ring.await_job({index})")), "t");
    let contents = r#"SELECT count(*), count(expires_at) FROM shop.orders;
        SELECT doc FROM shop.orders ORDER BY doc->>'n' LIMIT 1;
        SELECT ring.get('shop.orders', ring.id_for('shop.orders', '{"n": 2}'));
        SELECT path FROM ring.references WHERE collection = 'shop.orders' ORDER BY 1"#;
    let expected = r#"4|4, {"n": 1, "paid": true}, {"n": 2}, x, y"#;
    assert_eq!(a.show(contents), expected);
    a.run("SAVEPOINT s");
    a.refuses("ALTER TABLE shop.orders ADD more int", "0A000", "on this node only");
    a.run("ROLLBACK TO s");
    let listed = "SELECT name FROM ring.collections ORDER BY 1";
    assert_eq!([other.show(listed), b.show(listed)], ["docs, spare"; 2]);

    a.run("COMMIT");
    await_grant(&mut b, "shop.orders");
    for node in [&mut other, &mut b] {
        assert_eq!(node.show(listed), "docs, orders, spare");
        assert_eq!(node.show(contents), expected);
        assert_eq!(node.show("SET ROLE app; SELECT count(*) FROM shop.orders; RESET ROLE"), "4");
    }
    assert_eq!(other.show("SELECT count(*) FROM paid"), "1");
    assert_eq!(b.show("SELECT ring.await_job(id) FROM ring.jobs WHERE detail LIKE 'by_n:%'"), "t");
    a.comes_to_show("SELECT to_regclass('gone')", "null");
}

#[test]
fn a_transaction_sees_its_own_truncation_and_keeps_what_it_writes_afterwards() {
    let cluster = cluster_with_one_of_each(2);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    let put = |what: &str| format!(r#"INSERT INTO spare (doc) VALUES ('{{"in": "{what}"}}')"#);
    let all = "SELECT doc->>'in' FROM spare ORDER BY 1";
    a.run(&format!("BEGIN; {}; SAVEPOINT s; TRUNCATE spare; {}", put("before"), put("undone")));
    assert_eq!([a.show(all), b.show(all)], ["undone", "spare"]);
    assert_eq!(a.show(&format!("ROLLBACK TO s; {all}")), "before, spare");
    a.run(&format!("TRUNCATE spare; {}; TRUNCATE spare; {}; COMMIT", put("between"), put("after")));
    assert_eq!([a.show(all), b.show(all)], ["after"; 2]);

    a.run("DO $$ BEGIN PERFORM ring.drop_collection('spare'), ring.create_collection('spare', 1); END $$");
    // Between the two tables, b has none.
    pgrx_tests::eventually_eq("b has the new collection", Some("0".to_owned()), || {
        b.try_show("SELECT count(*) FROM spare").ok()
    });
    a.refuses("SELECT ring.drop_collection('spare'); TABLE spare", "42P01", "has dropped");
    assert_eq!(a.show("SELECT replicas FROM ring.collections WHERE name = 'spare'"), "1");
}

#[test]
fn transactions_that_create_the_same_collection_all_keep_their_documents() {
    let cluster = Cluster::start(2);
    let [mut a, mut b, mut failing] = ["a", "b", "a"].map(|name| cluster.session(name));
    let create = "BEGIN; SELECT ring.create_collection('docs'); SELECT ring.put('docs', '{}');
                  SELECT ring.create_index('docs', 'by_a', '((doc->''a''))')";
    failing.run(create);
    b.run(create);
    let waiting = cluster.session("a").start(&format!("{create}; COMMIT"));
    a.comes_to_show("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted", "t");
    failing.run("ROLLBACK");
    waiting.finish().1.unwrap();
    b.run("COMMIT");
    for node in [&mut a, &mut b] {
        assert_eq!(node.show("SELECT count(*) FROM docs"), "2");
        assert_eq!(node.show("SELECT count(*) FROM ring.jobs WHERE kind = 'index'"), "1");
    }
}

fn indexes_on_copies(node: &mut Client) -> String {
    node.show("SELECT count(*) FROM pg_indexes WHERE schemaname = 'ring_store' AND indexdef LIKE '%marked%'")
}

#[test]
fn an_index_that_was_awaited_goes_with_its_transaction_unless_another_has_committed_it() {
    let cluster = start(untended(2), &["docs"]);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    let build = |name: &str| {
        format!(
            "SELECT ring.await_job(ring.create_index('docs', '{name}', $$((doc->'marked {name}'))$$))"
        )
    };
    assert_eq!(a.show(&format!("BEGIN; {}; {}", build("lost"), build("kept"))), "t, t");
    assert_eq!(indexes_on_copies(&mut b), "2");
    assert_eq!(b.show(&build("kept")), "t");

    cluster.kill("a");
    cluster.start_node("a");
    for mut node in [cluster.session("a"), b] {
        pgrx_tests::eventually_eq("one index is left", "1", || indexes_on_copies(&mut node));
        let listed = "SELECT split_part(detail, ':', 1) FROM ring.jobs WHERE kind = 'index'";
        assert_eq!(node.show(listed), "kept");
    }
}

#[test]
fn a_migration_starts_only_where_nothing_can_fail_after_it() {
    let cluster = cluster_with_one_of_each(1);
    let mut a = cluster.session("a");
    let call = "ring.migrate('docs', $e$'{}'::jsonb$e$)";
    a.run(&format!("CREATE FUNCTION wrapped() RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN RETURN {call}; END $$"));
    for statement in [
        format!("SELECT {call}, 1/x FROM generate_series(0, 0) x"),
        format!("SELECT 1/({call} * 0)"),
        format!("DO $$ BEGIN PERFORM {call}; PERFORM 1/0; END $$"),
        format!("DO $$ DECLARE r record; BEGIN FOR r IN SELECT {call} LOOP END LOOP; END $$"),
        "SELECT ring.await_job(wrapped())".into(),
    ] {
        assert_sqlstate(a.batch_execute(&statement), "25001");
    }
    assert_eq!(a.show("SELECT doc FROM docs"), r#"{"in": "docs"}"#);

    let endless = "SELECT * FROM ring.migrate('spare', 'doc', 'pg_sleep(3600) IS NULL')";
    let job: i64 = a.value(endless);
    let state = format!("SELECT state FROM ring.jobs WHERE id = {job}");
    assert_eq!(
        a.show(&format!("BEGIN; SELECT ring.cancel_job({job}); ROLLBACK; {state}")),
        "t, running"
    );
    assert_eq!(
        a.show(&format!("BEGIN; SELECT ring.cancel_job({job}); COMMIT; {state}")),
        "t, cancelled"
    );

    let awaited = a.query_one("SELECT ring.await_job(ring.migrate('docs', $1))", &[&"doc - 'in'"]);
    assert!(awaited.unwrap().get::<_, bool>(0));
    assert_eq!(a.show("SELECT doc FROM docs"), "{}");
}

#[test]
fn a_node_joins_as_its_transaction_commits() {
    let cluster = Cluster::builder(2).joined(1).start();
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    let (join, members) = (cluster.join_call("b", "a", None), "SELECT count(*) FROM ring.nodes");
    b.refuses(&format!("{join}; SELECT ring.await_sync()"), "25001", "ring.join");
    assert_eq!(a.show(members), "1");
    b.run(&format!("BEGIN; {join}; COMMIT"));
    assert_eq!([a.show(members), b.show(members)], ["2"; 2]);

    a.run(
        "SELECT ring.create_collection('docs', 1); SELECT ring.put('docs', '{}');
           SELECT ring.alter_collection('docs', replicas => 2)",
    );
    b.comes_to_show("SELECT replicas, to_regclass('docs') FROM ring.collections", "2|docs");
    assert_eq!(b.show("SELECT replicas, (SELECT count(*) FROM docs) FROM ring.collections"), "2|1");
}
