//! What a collection can do because it is a real table, and what it refuses all the same.

use std::io::Read;

use pgrx_tests::Cluster;
use pgrx_tests::tending::await_sync;

use crate::sql::{ID, Sql, on_both, single_node};

const U: &str =
    "CREATE FUNCTION u(n int) RETURNS uuid IMMUTABLE RETURN lpad(n::text, 32, '0')::uuid";
const ALL: &str = "SELECT right(id::text, 1), doc FROM t ORDER BY id";

#[test]
fn on_conflict_acts_as_on_a_plain_table() {
    let add = "ON CONFLICT (id) DO UPDATE SET doc['n'] = to_jsonb((t.doc->'n')::int + (excluded.doc->'n')::int)";
    let rows = |range: &str| {
        format!(r#"INSERT INTO t SELECT u(n), '{{"n": 1}}' FROM generate_series({range}) n"#)
    };
    let shown = on_both(&[
        U,
        &rows("1, 2"),
        &format!("{} {add} RETURNING doc", rows("2, 3")),
        &format!("{} {add} WHERE t.doc->'n' = '1' RETURNING doc", rows("1, 2")),
        &format!("{} ON CONFLICT ON CONSTRAINT t_pkey DO NOTHING RETURNING doc", rows("3, 4")),
        &format!("fails: {}, generate_series(1, 2) {add}", rows("1, 1")),
        &format!("fails: {}, generate_series(1, 2) {add}", rows("9, 9")),
        &format!(
            "fails: {}, generate_series(1, 2) ON CONFLICT (id) DO UPDATE SET id = excluded.id",
            rows("1, 1")
        ),
        "BEGIN",
        "DELETE FROM t WHERE id = u(1)",
        "UPDATE t SET doc['n'] = '10' WHERE id = u(2)",
        &rows("5, 5"),
        &format!("{} {add}", rows("1, 5")),
        "COMMIT",
        ALL,
        &format!("{} {add}", rows("1, 1500")),
        "SELECT count(*), sum((doc->'n')::int) FROM t",
    ]);
    assert_eq!(shown[3..6], ["21000"; 3]);
    assert_eq!(shown[7], "1500|1518");
}

#[test]
fn an_insert_that_is_stopped_after_some_rows_still_finds_its_duplicates() {
    let shown = on_both(&[
        U,
        r#"INSERT INTO t VALUES (u(1), '{"first": true}')"#,
        // It asks for two rows, to see whether there is more than one.
        "fails: DO $$ DECLARE one uuid; BEGIN
             INSERT INTO t SELECT u(n), '{}' FROM generate_series(1, 3) n RETURNING id INTO one;
         END $$",
        ALL,
    ]);
    assert_eq!(shown, ["23505", r#"1|{"first": true}"#]);
}

#[test]
fn a_volatile_function_is_evaluated_once_for_each_row_and_in_its_turn() {
    let shown = on_both(&[
        U,
        "CREATE SEQUENCE q; INSERT INTO t SELECT u(n), '{}' FROM generate_series(1, 3) n",
        "WITH changed AS (
             UPDATE t SET doc['n'] = to_jsonb(nextval('q')) RETURNING (doc->'n')::int = currval('q') AS fits
         ) SELECT bool_and(fits) FROM changed",
        "MERGE INTO t USING generate_series(1, 3) AS n ON id = u(n)
         WHEN MATCHED AND nextval('q') % 2 = 1 THEN DELETE",
        "SELECT count(*), currval('q') FROM t",
    ]);
    assert_eq!(shown, ["t", "2|6"]);
}

#[test]
fn merge_acts_as_on_a_plain_table() {
    let merge = |source: &str| {
        format!(
            r#"MERGE INTO t USING (SELECT n FROM {source}) AS s ON t.id = u(n)
               WHEN MATCHED AND n = 1 THEN DELETE
               WHEN MATCHED AND n = 2 THEN UPDATE SET doc = doc || jsonb_build_object('a', n)
               WHEN MATCHED AND n = 3 THEN DO NOTHING
               WHEN MATCHED THEN UPDATE SET doc = '{{"b": 1}}'
               WHEN NOT MATCHED AND n = 9 THEN INSERT (doc) VALUES ('{{"generated": 1}}')
               WHEN NOT MATCHED THEN INSERT VALUES (u(n), '{{}}')"#
        )
    };
    let shown = on_both(&[
        U,
        r#"INSERT INTO t SELECT u(n), '{"old": 1}' FROM generate_series(1, 4) n"#,
        &merge("generate_series(1, 5) n"),
        ALL,
        &format!("fails: {}", merge("unnest('{2, 2}'::int[]) n")),
        &format!("fails: {}", merge("unnest('{7, 7}'::int[]) n")),
        &merge("unnest('{9}'::int[]) n"),
        "SELECT count(id) FROM t WHERE doc ? 'generated'",
    ]);
    assert_eq!(shown[1..], ["21000", "23505", "1"]);
}

#[test]
fn a_row_that_a_statements_function_has_changed_is_not_changed_again() {
    let shown = on_both(&[
        U,
        "INSERT INTO t VALUES (u(1), '{}')",
        "CREATE FUNCTION meddle() RETURNS jsonb LANGUAGE sql AS $$ UPDATE t SET doc['m'] = '1' RETURNING doc $$",
        "fails: UPDATE t SET doc = meddle()",
        "fails: DELETE FROM t WHERE meddle() IS NOT NULL",
        "WITH same AS (UPDATE t SET doc = doc FROM generate_series(1, 3) RETURNING 1) SELECT count(*) FROM same",
        "CREATE FUNCTION size() RETURNS jsonb LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM t); END'",
        "INSERT INTO t SELECT u(n), jsonb_build_object('saw', size()) FROM generate_series(1, 3) n
         ON CONFLICT DO NOTHING RETURNING doc->'saw'",
    ]);
    assert_eq!(shown, ["27000", "27000", "1", "1, 2"]);
}

#[test]
fn rows_that_a_join_has_held_back_are_found_again_in_their_file() {
    let shown = on_both(&[
        U,
        "INSERT INTO t SELECT u(n), jsonb_build_object('n', n, 'pad', repeat('x', 200)) FROM generate_series(1, 2000) n",
        "SET work_mem = '64kB'; SET enable_hashjoin = off; SET enable_nestloop = off",
        "BEGIN",
        "SAVEPOINT s",
        "fails: UPDATE t SET doc['m'] = to_jsonb(1 / (k - 1999)) FROM generate_series(1, 2000) k WHERE (doc->'n')::int = k",
        "ROLLBACK TO s",
        "UPDATE t SET doc['m'] = to_jsonb(k) FROM generate_series(1, 2000) k WHERE (doc->'n')::int = k",
        "WITH gone AS (DELETE FROM t USING generate_series(1, 1000) k WHERE (doc->'n')::int = k RETURNING doc)
         SELECT sum((doc->'m')::int) FROM gone",
        "COMMIT",
        "SELECT count(*) FROM t WHERE doc->'m' = doc->'n'",
    ]);
    assert_eq!(shown, ["22012", "500500", "1000"]);
}

#[test]
fn an_upsert_derives_its_id_and_shows_it() {
    let (_cluster, mut a) = single_node();
    a.run("SELECT ring.create_collection('users', key => '{login}', ttl => '1 day')");
    let upsert = r#"INSERT INTO users (doc) VALUES ('{"login": "ada"}') ON CONFLICT (id)
        DO UPDATE SET doc['same'] = to_jsonb(excluded.id = users.id), expires_at = excluded.expires_at
        RETURNING id = ring.id_for('users', doc), doc->'same', expires_at > now()"#;
    assert_eq!([a.show(upsert), a.show(upsert)], ["t|null|t", "t|true|t"]);
    let generated = "INSERT INTO docs (doc) VALUES ('{}') ON CONFLICT DO NOTHING RETURNING id";
    assert_eq!(a.show(generated), a.show("SELECT id FROM docs"));
    assert_eq!(a.show("SELECT pg_relation_size('docs'), pg_relation_size('docs_pkey')"), "0|8192");
}

#[test]
fn upserts_and_merges_write_only_what_they_assign() {
    let cluster = Cluster::start(3);
    let (mut a, mut b) = (cluster.client("a"), cluster.client("b"));
    a.run("SELECT ring.create_collection('docs'); SET ring.write_consistency = one");
    b.run("SET ring.write_consistency = one");
    for statement in [
        "INSERT INTO docs VALUES ('{id}', '{\"x\": 0}') ON CONFLICT (id) DO UPDATE SET doc = docs.doc || excluded.doc",
        "MERGE INTO docs USING (SELECT 'x' AS name) s ON true
         WHEN MATCHED AND name = 'y' THEN UPDATE SET doc['y'] = '0' WHEN MATCHED THEN UPDATE SET doc[name] = '0'",
    ] {
        a.run(&format!(r#"SELECT ring.put('docs', '{ID}', '{{"x": 0, "y": 0}}')"#));
        await_sync(&mut cluster.session("a"));
        a.run(&format!("BEGIN; {}", statement.replace("{id}", ID)));
        b.run(r#"UPDATE docs SET doc = '{"x": 1, "y": 1}'"#);
        await_sync(&mut cluster.session("b"));
        a.run("COMMIT; SET ring.read_consistency = 'all'");
        assert_eq!(a.show("SELECT doc FROM docs"), r#"{"x": 0, "y": 1}"#, "{statement}");
    }
}

#[test]
fn commands_without_a_plan_see_the_documents_and_lose_none() {
    let (_cluster, mut a) = single_node();
    a.run("INSERT INTO docs (doc) SELECT jsonb_build_object('n', n % 4) FROM generate_series(1, 400) n");
    a.run("CREATE TABLE plain AS SELECT 1; SET default_statistics_target = 1");
    for command in [
        "ANALYZE",
        "VACUUM docs",
        "VACUUM FULL docs",
        "REINDEX TABLE docs",
        "REINDEX TABLE CONCURRENTLY docs",
    ] {
        a.run(command);
        let counts = "SELECT reltuples, (SELECT count(*) FROM docs) FROM pg_class WHERE oid = 'docs'::regclass";
        assert_eq!(a.show(counts), "400|400", "{command}");
    }
    assert_eq!(
        a.show("SELECT n_distinct FROM pg_stats WHERE (tablename, attname) = ('docs', 'doc')"),
        "4"
    );
    a.run("BEGIN; TRUNCATE plain, docs, docs; INSERT INTO docs (doc) VALUES ('{}')");
    let mut copied = String::new();
    a.copy_out("COPY docs (doc) TO STDOUT").unwrap().read_to_string(&mut copied).unwrap();
    assert_eq!((copied.as_str(), a.show("TABLE plain").as_str()), ("{}\n", ""));
    a.run("ROLLBACK");
    assert_eq!(
        a.show("SELECT count(*), min(docs.tableoid::regclass::text) FROM docs, plain"),
        "400|docs"
    );
}

#[test]
fn what_only_a_heap_could_honour_is_refused() {
    let (_cluster, mut a) = single_node();
    a.run(
        "INSERT INTO docs (doc) VALUES ('{}'); CREATE TABLE plain (LIKE docs); CREATE SCHEMA open",
    );
    let columns = "id uuid, doc jsonb, expires_at timestamptz";
    for (statement, cause) in [
        ("SELECT FROM docs TABLESAMPLE SYSTEM (50)", "ring.scan"),
        ("INSERT INTO docs (doc) VALUES ('{}') RETURNING ctid", "by its id"),
        ("SELECT FROM docs WHERE ctid = '(0,1)'", "by its id"),
        (
            "BEGIN; DECLARE c CURSOR FOR TABLE docs; FETCH c; DELETE FROM docs WHERE CURRENT OF c",
            "CURRENT OF",
        ),
        ("BEGIN; LOCK docs IN SHARE MODE", "this node's writers"),
        (
            "BEGIN; CREATE VIEW v AS TABLE docs; CREATE VIEW w AS SELECT EXISTS (TABLE v); LOCK w",
            "this node's writers",
        ),
        ("BEGIN ISOLATION LEVEL REPEATABLE READ; COPY docs TO '/dev/null'", "READ COMMITTED"),
        ("CLUSTER docs USING docs_pkey", "CLUSTER"),
        ("CREATE UNIQUE INDEX CONCURRENTLY ON docs (doc)", "ring.create_index"),
        ("CREATE PUBLICATION p FOR TABLE docs", "would publish collection"),
        ("CREATE PUBLICATION p FOR TABLES IN SCHEMA public", "would publish collection"),
        (
            "CREATE PUBLICATION p FOR TABLES IN SCHEMA open; SELECT ring.create_collection('open.docs')",
            "would publish",
        ),
        ("CREATE TABLE typed (n int) USING ring", "ring.create_collection"),
        (&format!("CREATE TEMP TABLE brief ({columns}) USING ring"), "ring.create_collection"),
        ("CREATE TABLE filled USING ring AS TABLE docs", "ring.create_collection"),
        (
            "CREATE MATERIALIZED VIEW kept USING ring AS TABLE docs WITH NO DATA",
            "ring.create_collection",
        ),
        ("ALTER TABLE plain SET ACCESS METHOD ring", "ring.create_collection"),
    ] {
        a.refuses(statement, "0A000", cause);
        a.run("ROLLBACK");
    }
}

#[test]
fn a_statement_keeps_only_the_locks_that_a_heap_would_and_none_at_a_weak_level() {
    let cluster = Cluster::start(3);
    let (mut a, mut b) = (cluster.client("a"), cluster.client("b"));
    a.run(&format!("SELECT ring.create_collection('t'); {U}"));
    a.run("INSERT INTO t SELECT u(n), jsonb_build_object('n', n) FROM generate_series(1, 4) n");
    let locks = "SELECT right(id::text, 1), mode FROM ring.locks ORDER BY 1";
    for (statement, expected) in [
        ("UPDATE t SET doc['m'] = '1' WHERE id = u(1)", "1|no key update"),
        ("UPDATE t SET doc['m'] = '1' WHERE id = u(9)", ""),
        ("DELETE FROM t WHERE (doc->'n')::int % 2 = 0", "2|update, 4|update"),
        ("SELECT FROM t ORDER BY doc->'n' LIMIT 1 FOR SHARE", "1|share"),
        ("INSERT INTO t VALUES (u(4), '{}'), (u(5), '{}') ON CONFLICT DO NOTHING", "5|update"),
        (
            "MERGE INTO t USING generate_series(1, 3) n ON id = u(n)
             WHEN MATCHED AND n = 1 THEN DELETE WHEN MATCHED AND doc->'n' = '3' THEN UPDATE SET doc = '{}'",
            "1|update, 3|no key update",
        ),
        ("SET LOCAL ring.write_consistency = one; DELETE FROM t", ""),
    ] {
        a.run(&format!("BEGIN; {statement}"));
        b.comes_to_show(locks, expected);
        a.run("ROLLBACK");
        b.comes_to_show(locks, "");
    }
    a.refuses("SET ring.write_consistency = one; TABLE t FOR UPDATE", "0A000", "to quorum");
}

#[test]
fn a_statement_reads_its_rows_again_in_batches_and_one_id_only_once() {
    let (_cluster, mut a) = single_node();
    a.run(&format!("{U}; CREATE FUNCTION same(doc jsonb) RETURNS jsonb LANGUAGE plpgsql AS 'BEGIN RETURN doc; END'"));
    let rows = "SELECT u(n), jsonb_build_object('n', n) FROM generate_series(1, 1000) n";
    let merge = format!("MERGE INTO docs USING ({rows}) AS new (id, doc) ON docs.id = new.id");
    a.run("SET enable_nestloop = off");
    for (statement, expected) in [
        (format!("INSERT INTO docs {rows}"), 2),
        (format!("INSERT INTO docs {rows} ON CONFLICT DO NOTHING"), 2),
        (format!("INSERT INTO docs {rows} ON CONFLICT (id) DO UPDATE SET doc['m'] = '1'"), 2),
        ("UPDATE docs SET doc['m'] = '2' WHERE id = u(1)".into(), 1),
        ("SELECT FROM docs WHERE id = u(1) FOR UPDATE".into(), 1),
        ("UPDATE docs SET doc['m'] = '3'".into(), 2),
        ("UPDATE docs SET doc['m'] = same('4') WHERE (doc->'n')::int % 2 = 0".into(), 1),
        (format!("{merge} WHEN MATCHED AND docs.doc <> new.doc THEN UPDATE SET doc = new.doc"), 2),
        ("DELETE FROM docs USING generate_series(1, 1000) n WHERE (doc->'n')::int = n".into(), 2),
    ] {
        let before = reads_by_key(&mut a);
        a.run(&statement);
        assert_eq!(reads_by_key(&mut a) - before, expected, "{statement}");
    }
}

fn reads_by_key(client: &mut postgres::Client) -> u64 {
    client.show("SELECT requests FROM ring.stats WHERE kind = 'read'").parse().unwrap()
}
