//! A node that stores a whole collection plans a query on it as on an ordinary table.

use pgrx_tests::tending::{
    await_finding, await_lease_on, await_sync, copies_table, start, untended,
};
use pgrx_tests::{assert_sqlstate, eventually, outcome};
use postgres::Client;

use crate::sql::{Sql, single_node};

const CUSTOM_SCAN: &str = "Custom Scan (Ring)";
const FILL: &str = "INSERT INTO docs (doc)
    SELECT jsonb_build_object('n', n, 'kind', n % 7, 'email', 'User' || n || '@example.org',
                              'text', 'tracks about number' || n % 500)
    FROM generate_series(1, 2000) n";

#[track_caller]
fn plan_of(client: &mut Client, query: &str) -> String {
    client.show(&format!("EXPLAIN (ANALYZE, COSTS OFF) {query}"))
}

/// Asserts the rows, and that they came from a local plan with this node in it.
#[track_caller]
fn assert_local(client: &mut Client, query: &str, node: &str, expected: &str) {
    let plan = plan_of(client, query);
    assert!(plan.contains(node) && !plan.contains(CUSTOM_SCAN), "{query}: {plan}");
    assert_eq!(client.show(query), expected, "{query}");
}

fn create_index(client: &mut Client, name: &str, definition: &str) {
    let job = format!("ring.create_index('docs', '{name}', $d${definition}$d$)");
    assert_eq!(client.show(&format!("SELECT ring.await_job({job}, '1 minute')")), "t");
}

#[test]
fn any_built_in_index_serves_its_queries() {
    let (_cluster, mut a) = single_node();
    a.run(FILL);
    let (kind, n) = ("(doc->>'kind')::int", "(doc->>'n')::int");
    create_index(&mut a, "by_email", "(lower(doc->>'email'))");
    create_index(&mut a, "by_words", "USING gin (to_tsvector('english', doc->>'text'))");
    create_index(&mut a, "by_kind", &format!("(({kind}), ({n}) DESC)"));
    a.run("VACUUM ANALYZE");
    for (query, node, expected) in [
        (
            "SELECT doc->'n' FROM docs WHERE lower(doc->>'email') = 'user7@example.org'".into(),
            "Index Scan using index_",
            "7",
        ),
        (
            format!(
                "SELECT sum({n}) FROM docs WHERE to_tsvector('english', doc->>'text') @@ 'track & number3'"
            ),
            "Bitmap Index Scan on index_",
            "3012",
        ),
        (
            format!("SELECT doc->'n' FROM docs ORDER BY {kind}, {n} DESC LIMIT 2"),
            "Index Scan using index_",
            "1995, 1988",
        ),
        (
            "SELECT count(*) FROM (SELECT id FROM docs ORDER BY id LIMIT 5) few".into(),
            "Index Only Scan",
            "5",
        ),
    ] {
        assert_local(&mut a, &query, node, expected);
    }
}

#[test]
fn an_index_may_use_the_operator_classes_and_types_of_extensions() {
    let cluster = start(untended(3), &["docs"]);
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|node| cluster.session(node));
    a.run(FILL);
    a.run("UPDATE docs SET doc['at'] = to_jsonb(format('(%s, %s)', doc->'n', doc->'kind'))");
    a.run(r#"INSERT INTO docs (doc) VALUES ('{}')"#);
    let install = "CREATE EXTENSION pg_trgm; CREATE EXTENSION cube";
    a.run(install);
    b.run(&format!(
        "CREATE SCHEMA \"Else.where\"; GRANT USAGE ON SCHEMA \"Else.where\" TO PUBLIC;
         SET search_path = \"Else.where\", public; {install}"
    ));
    a.run("SELECT ring.create_index('docs', 'by_trigram', $$USING gin ((doc->>'email') gin_trgm_ops)$$)");
    a.comes_to_show(
        "SELECT done, detail ~ 'gin_trgm_ops. does not exist' FROM ring.jobs WHERE kind = 'index'",
        "2|t",
    );
    c.run(install);
    create_index(&mut a, "by_trigram", "USING gin ((doc->>'email') gin_trgm_ops)");
    create_index(&mut b, "by_place", "USING gist (((doc->>'at')::cube))");
    for node in [&mut a, &mut b, &mut c] {
        node.run("VACUUM ANALYZE");
        node.run("SET ring.require_whole_reads = on; SET enable_seqscan = off");
        let like = "SELECT doc->'n' FROM docs WHERE doc->>'email' ILIKE '%ser1234@%'";
        assert_local(node, like, "Bitmap Index Scan on index_", "1234");
        let nearest =
            "SELECT doc->'n' FROM docs ORDER BY (doc->>'at')::cube <-> '(700.1, 0)' LIMIT 1";
        assert_local(node, nearest, "Index Scan using index_", "700");
    }

    a.run(
        "CREATE DOMAIN own AS text; CREATE FUNCTION gin_trgm_ops(jsonb) RETURNS int IMMUTABLE RETURN 1",
    );
    for (definition, sqlstate, cause) in [
        ("(((doc->>'n')::own))", "42704", "own"),
        ("(('{a}'::_own))", "42704", "_own"),
        ("(gin_trgm_ops(doc))", "42883", "gin_trgm_ops"),
        ("(show_trgm(doc->>'email'))", "42883", "only built-in functions"),
        ("USING gin ((doc->>'a') public.gin_trgm_ops)", "22023", "bare names"),
    ] {
        a.refuses(
            &format!("SELECT ring.create_index('docs', 'new', $d${definition}$d$)"),
            sqlstate,
            cause,
        );
    }
}

#[test]
fn a_collection_on_all_nodes_stays_so_as_they_join() {
    let cluster = start(untended(5).joined(4), &[]);
    let mut a = cluster.session("a");
    a.run("SELECT ring.create_collection('docs', replicas => 'all'), ring.create_collection('other', '2')");
    a.run("INSERT INTO docs (doc) SELECT '{}' FROM generate_series(1, 100)");
    a.run("INSERT INTO other (doc) SELECT doc FROM docs");
    let listed = "SELECT name, replicas FROM ring.collections ORDER BY 1";
    assert_eq!(a.show(listed), "docs|null, other|2");
    a.run("SELECT ring.alter_collection('other', replicas => 'ALL')");
    cluster.join("e", "a").unwrap();
    for node in ["a", "e"] {
        let mut session = cluster.session(node);
        session.comes_to_show(listed, "docs|null, other|null");
        session.run("SET ring.require_whole_reads = on");
        assert_local(&mut session, "SELECT count(*) FROM docs, other", "copies_", "10000");
    }
    a.refuses("SELECT ring.alter_collection('docs', replicas => 'most')", "22023", "'all'");
    a.refuses("SELECT ring.alter_collection('docs', replicas => 1000)", "22023", "from 1 to 32");
}

#[test]
fn a_parallel_plan_finds_each_row_once() {
    let (_cluster, mut a) = single_node();
    a.run(FILL);
    a.run("DELETE FROM docs WHERE (doc->>'n')::int > 1000");
    a.run("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0");
    let query = "SELECT count(*), sum((doc->>'n')::int), count(expires_at) FROM docs";
    assert_local(&mut a, query, "Parallel Seq Scan", "1000|500500|0");
}

#[test]
fn a_row_that_is_in_no_index_is_still_found() {
    let (_cluster, mut a) = single_node();
    a.run(FILL);
    create_index(&mut a, "by_n", "(((doc->>'n')::int))");
    create_index(&mut a, "by_email", "(lower(doc->>'email'))");
    a.run("PREPARE find AS SELECT doc->'n' FROM docs WHERE lower(doc->>'email') = 'odd'");
    assert_local(&mut a, "EXECUTE find", "Index Scan", "");
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"n": "many", "email": "Odd"}')"#);
    assert_eq!(a.show("EXECUTE find"), r#""many""#);
    a.run("UPDATE docs SET doc['n'] = '0' WHERE doc->>'email' = 'Odd'");
    assert_local(&mut a, "EXECUTE find", "Index Scan", "0");
}

#[test]
fn a_cached_plan_chooses_again_each_time_that_it_runs() {
    let (_cluster, mut a) = single_node();
    a.run(FILL);
    a.run("SET plan_cache_mode = force_generic_plan");
    a.run("PREPARE above(int) AS SELECT count(*) FROM docs WHERE (doc->>'n')::int > $1");
    let query = "EXECUTE above(1990)";
    assert_local(&mut a, query, "Seq Scan", "10");
    for (change, expected) in [
        (r#"INSERT INTO docs (doc) VALUES ('{"n": 3000}')"#, "11"),
        ("DELETE FROM docs WHERE doc->>'n' = '2000'", "9"),
        ("TRUNCATE docs", "0"),
        ("SET LOCAL ring.enable_local_plans = off", "10"),
    ] {
        a.run(&format!("BEGIN; {change}"));
        assert!(plan_of(&mut a, query).contains("Custom Scan"), "{change}");
        assert_eq!(a.show(query), expected, "{change}");
        a.run("ROLLBACK");
        assert_eq!(a.show(query), "10");
    }
    a.refuses(&format!("SET ring.allow_full_scan = off; {query}"), "54000", "ring.create_index");
    a.refuses(&format!("BEGIN ISOLATION LEVEL SERIALIZABLE; {query}"), "0A000", "READ COMMITTED");
    a.run("ROLLBACK");
    a.run("SET ring.allow_full_scan = off; PREPARE later AS SELECT count(*) FROM docs; EXPLAIN EXECUTE later");
    a.run("RESET ring.allow_full_scan");
    assert_local(&mut a, "EXECUTE later", "copies_", "2000");
    a.run("TRUNCATE docs");
    assert_eq!(a.show(query), "0");
    eventually("the new heap is used", || !plan_of(&mut a, query).contains(CUSTOM_SCAN));
}

#[test]
fn no_condition_sees_a_document_that_has_expired_or_was_deleted() {
    let (_cluster, mut a) = single_node();
    a.run(
        r#"INSERT INTO docs (doc, expires_at) VALUES ('{"n": 1}', NULL), ('{"n": 2}', '3000-01-01Z'),
               ('{"n": "expired"}', '2000-01-01Z'), ('{"n": "deleted"}', NULL)"#,
    );
    a.run("DELETE FROM docs WHERE doc->>'n' = 'deleted'; SET TimeZone = 'UTC'");
    let query = "SELECT doc->'n', expires_at FROM docs WHERE (doc->>'n')::int > 0 ORDER BY 1";
    assert_local(&mut a, query, "Seq Scan", "1|null, 2|3000-01-01 00:00:00+00");
    a.run(&format!("PREPARE both_rows AS {query}; EXECUTE both_rows"));
    a.run("SELECT ring.alter_collection('docs', ttl => '1 day')");
    assert_eq!(a.show("EXECUTE both_rows"), "1|infinity, 2|3000-01-01 00:00:00+00");
}

#[test]
fn no_document_expires_in_the_middle_of_a_statement() {
    let (_cluster, mut a) = single_node();
    let counts = "SELECT (SELECT count(*) FROM docs), pg_sleep(0.3), (SELECT count(*) FROM docs)";
    eventually("the statement begins before the expiry", || {
        a.run("INSERT INTO docs (doc, expires_at) VALUES ('{}', clock_timestamp() + '0.25 s')");
        let found = a.show(counts);
        assert!(["1||1", "0||0"].contains(&found.as_str()), "{found}");
        found == "1||1"
    });
    assert_eq!(a.show("SELECT count(*) FROM docs"), "0");
}

#[test]
fn privileges_and_views_work_as_on_any_table() {
    let (cluster, mut a) = single_node();
    a.run(FILL);
    a.run(
        "CREATE ROLE reader; CREATE ROLE viewer; GRANT SELECT ON docs TO reader;
         CREATE VIEW few WITH (security_barrier) AS SELECT doc FROM docs WHERE (doc->>'n')::int < 3;
         GRANT SELECT ON few TO viewer;
         CREATE FUNCTION only_few(doc jsonb) RETURNS boolean COST 0.0001 LANGUAGE plpgsql
             AS $$ BEGIN ASSERT (doc->>'n')::int < 3; RETURN true; END $$",
    );
    let [mut reader, mut viewer] = ["reader", "viewer"].map(|role| {
        let mut client = cluster.client("a");
        client.run(&format!("SET ROLE {role}"));
        client
    });
    assert_local(&mut viewer, "SELECT count(*) FROM few WHERE only_few(doc)", "Seq Scan", "2");
    viewer.refuses("SELECT count(*) FROM docs", "42501", "docs");
    let error = viewer.try_show("SELECT (doc->>'email')::int FROM few").expect_err("no number");
    assert_eq!(error.as_db_error().and_then(|it| it.where_()), None);

    reader.run("PREPARE all_rows AS SELECT count(*) FROM docs");
    assert_local(&mut reader, "EXECUTE all_rows", "Scan", "2000");
    reader.refuses("SET ROLE viewer; EXECUTE all_rows", "42501", "docs");
    a.run("REVOKE SELECT ON docs FROM reader");
    reader.refuses("EXECUTE all_rows", "42501", "docs");
}

#[test]
fn an_error_names_the_document_that_caused_it() {
    let (_cluster, mut a) = single_node();
    a.run(FILL);
    let id = a.show(r#"INSERT INTO docs (doc) VALUES ('{"n": "many"}') RETURNING id"#);
    for query in [
        "SELECT FROM docs WHERE (doc->>'n')::int > 5000",
        "SELECT (doc->>'n')::int FROM docs",
        "SELECT sum((doc->>'n')::int) FROM docs",
    ] {
        assert!(!a.show(&format!("EXPLAIN {query}")).contains(CUSTOM_SCAN), "{query}");
        let error = a.try_show(query).expect_err(query);
        let context = error.as_db_error().and_then(|it| it.where_()).unwrap_or_default();
        assert!(context.contains(&id), "{query}: {context}");
    }
}

#[test]
fn a_cursor_scrolls_by_either_plan() {
    let (_cluster, mut a) = single_node();
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"n": 1}'), ('{"n": 1}')"#);
    for before in ["", "SELECT FROM docs FOR KEY SHARE;"] {
        a.run(&format!("BEGIN; {before} DECLARE rows SCROLL CURSOR FOR SELECT doc->'n' FROM docs"));
        assert_eq!(a.show("FETCH ALL rows; FETCH BACKWARD ALL rows"), "1, 1, 1, 1");
        a.run("COMMIT");
    }
}

#[test]
fn a_query_in_a_function_sees_what_was_acknowledged_before_it_began() {
    let (cluster, mut a) = single_node();
    a.run("CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN count(*) FROM docs; END'");
    assert_eq!(a.show("SELECT total(), pg_advisory_lock(1)"), "0|");
    let waiting = cluster.session("a").start(
        "CREATE TABLE seen AS SELECT CASE WHEN pg_advisory_lock(n) IS NOT NULL THEN total() END
         FROM generate_series(1, 1) n",
    );
    a.comes_to_show("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    a.run("INSERT INTO docs (doc) VALUES ('{}')");
    a.run("SELECT pg_advisory_unlock(1)");
    waiting.finish().1.unwrap();
    assert_eq!(a.show("TABLE seen"), "1");

    a.run("SELECT pg_advisory_lock(2)");
    let waiting = cluster.session("a").start(
        "SET ring.require_whole_reads = on;
         SELECT CASE WHEN pg_advisory_lock(n) IS NOT NULL THEN total() END FROM generate_series(2, 2) n",
    );
    a.comes_to_show("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    a.run("INSERT INTO docs (doc) VALUES ('{}')");
    a.run("SELECT pg_advisory_unlock(2)");
    assert_sqlstate(waiting.finish().1, "40001");
}

#[test]
fn a_heap_of_an_earlier_release_gets_its_index_on_ids() {
    let cluster = start(untended(1), &["docs"]);
    let mut a = cluster.session("a");
    a.run(FILL);
    let heap = copies_table(&mut a, "docs");
    let definition = format!("SELECT pg_get_indexdef('{heap}_id'::regclass)");
    let fresh = a.show(&definition);
    a.run(&format!("DROP INDEX {heap}_id"));
    assert_eq!(a.show("SELECT count(*) FROM docs"), "2000");
    cluster.stop("a");
    cluster.start_node("a");
    let mut a = cluster.session("a");
    let first = "SELECT count(*) FROM (SELECT id FROM docs ORDER BY id LIMIT 5) few";
    eventually("the index is used", || plan_of(&mut a, first).contains("_id on"));
    assert_eq!(a.show(first), "5");
    assert_eq!(a.show(&definition), fresh);
}

#[test]
fn a_replica_plans_locally_only_while_it_has_a_lease_and_the_whole_collection() {
    let cluster = start(untended(4).joined(3), &[]);
    let mut a = cluster.session("a");
    a.run("SELECT ring.create_collection('docs')");
    a.run(FILL);
    create_index(&mut a, "by_hash", "(md5(doc->>'email'))");
    await_sync(&mut a);
    a.run("PREPARE find AS SELECT doc->'n' FROM docs WHERE lower(doc->>'email') = 'user7@example.org'");
    let scans = |a: &mut Client| {
        assert_eq!(a.show("EXECUTE find"), "7");
        plan_of(a, "EXECUTE find").contains(CUSTOM_SCAN)
    };
    assert!(scans(&mut a));
    await_lease_on(&mut a, "docs");
    eventually("the plan is local", || !scans(&mut a));
    for setting in ["ring.read_leases = off", "ring.read_consistency = 'all'"] {
        a.run(&format!("BEGIN; SET LOCAL {setting}"));
        assert!(scans(&mut a), "{setting}");
        a.run("ROLLBACK");
    }

    cluster.join("d", "a").unwrap();
    await_finding(&mut a, "indexes", r#"no query can use index "by_hash""#, "as many replicas");
    assert!(scans(&mut a));
}

#[test]
fn a_read_that_could_see_a_part_of_a_transaction_is_refused_on_request() {
    let cluster = start(untended(3), &["docs, key => '{n}'", "spread, replicas => 1"]);
    let mut a = cluster.session("a");
    a.run(FILL);
    a.run("PREPARE by_key AS SELECT doc->'kind' FROM docs WHERE doc->>'n' = '9'; EXECUTE by_key");
    a.run("SET ring.require_whole_reads = on");
    assert_local(&mut a, "EXECUTE by_key", "Seq Scan", "2");
    for read in [
        "SELECT count(*) FROM spread",
        "SELECT count(*) FROM docs, spread",
        "SELECT count(*) FROM ring.scan('docs', 0, 1)",
        "SET ring.read_consistency = 'one'; TABLE docs",
        "SET ring.read_leases = off; TABLE docs",
        "DELETE FROM docs WHERE doc->>'n' = '9'; TABLE docs",
    ] {
        a.refuses(read, "55000", "ring.require_whole_reads");
    }
    let psql = outcome(
        cluster
            .server("a")
            .tool("psql")
            .args(["-c", "SET ring.require_whole_reads = on; COPY docs TO STDOUT"]),
    );
    assert!(psql.is_err_and(|error| error.contains("could see a part")));
    assert_eq!(a.show("SELECT count(*) FROM (SELECT FROM spread FOR SHARE) AS locked"), "0");
    assert!(a.show("EXPLAIN TABLE spread").contains(CUSTOM_SCAN));

    cluster.isolate("a");
    a.run("SET ring.timeout = '100ms'");
    a.comes_to_show("SELECT count(*) FROM ring.leases WHERE held", "0");
    a.refuses("TABLE docs", "55000", "ring.require_whole_reads");
}
