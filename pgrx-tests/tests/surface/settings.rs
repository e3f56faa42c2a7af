//! PostgreSQL's own settings change no answer, and break no worker.

use pgrx_tests::Cluster;
use postgres::Client;

use crate::sql::{ID, Sql, single_node};

/// Each as far from its default as leaves a plain table usable.
const ODD_SETTINGS: &[(&str, &str)] = &[
    ("array_nulls", "off"),
    ("backslash_quote", "off"),
    ("bytea_output", "escape"),
    ("check_function_bodies", "off"),
    ("constraint_exclusion", "on"),
    ("DateStyle", "German, DMY"),
    ("debug_parallel_query", "on"),
    ("default_transaction_deferrable", "on"),
    ("enable_bitmapscan", "off"),
    ("enable_hashagg", "off"),
    ("enable_indexonlyscan", "off"),
    ("enable_indexscan", "off"),
    ("enable_material", "off"),
    ("enable_nestloop", "off"),
    ("exit_on_error", "on"),
    ("extra_float_digits", "-15"),
    ("force_parallel_mode", "on"),
    ("gin_fuzzy_search_limit", "1"),
    ("IntervalStyle", "sql_standard"),
    ("jit_above_cost", "-1"),
    ("min_parallel_index_scan_size", "0"),
    ("min_parallel_table_scan_size", "0"),
    ("parallel_setup_cost", "0"),
    ("plan_cache_mode", "force_generic_plan"),
    ("quote_all_identifiers", "on"),
    ("row_security", "off"),
    ("session_replication_role", "replica"),
    ("standard_conforming_strings", "off"),
    ("TimeZone", "Pacific/Chatham"),
    ("track_activities", "off"),
    ("transaction_timeout", "1h"),
    ("transform_null_equals", "on"),
    ("work_mem", "64kB"),
];

/// These would end or fail a client's own statements too, so the test's sessions undo them.
const HARSH_SETTINGS: &[(&str, &str, &str)] = &[
    ("client_encoding", "LATIN1", "UTF8"),
    ("default_transaction_isolation", "serializable", "read\\ committed"),
    ("default_transaction_read_only", "on", "off"),
    ("idle_in_transaction_session_timeout", "1", "0"),
    ("idle_session_timeout", "1", "0"),
    ("lock_timeout", "1", "0"),
    ("statement_timeout", "1", "0"),
    ("temp_file_limit", "0", "-1"),
];

fn is_known(client: &mut Client, name: &str) -> bool {
    client.show(&format!("SELECT current_setting('{name}', true)")) != "null"
}

fn declare_and_fill(a: &mut Client) {
    a.run("SELECT ring.create_collection('docs', replicas => 1); SELECT ring.create_collection('events', partition_by => '{p}')");
    a.run(
        "CREATE TABLE plain AS SELECT jsonb_build_object('n', CASE WHEN n = 1 THEN '\"é\"' ELSE to_jsonb(n) END,
             's', 'v' || n % 3, 'f', n / 8.0, 'p', n % 2, 'tags', '[\"x\"]'::jsonb, 'pad', repeat('x', 300)) AS doc
         FROM generate_series(1, 600) n",
    );
    a.run("INSERT INTO docs (doc) TABLE plain; INSERT INTO events (doc) TABLE plain");
    for (collection, name, definition) in INDEXES {
        let job = format!("ring.create_index('{collection}', '{name}', $${definition}$$)");
        assert_eq!(a.show(&format!("SELECT ring.await_job({job}, '1 minute')")), "t", "{name}");
    }
}

const INDEXES: [(&str, &str, &str); 4] = [
    ("docs", "by_n", "(((doc->>'n')::int))"),
    ("docs", "by_tag", "USING gin ((doc->'tags'))"),
    ("docs", "by_s", "((doc->>'s')) WHERE doc->>'s' = ANY (ARRAY['v1', NULL])"),
    ("events", "by_f", "((doc->>'p'), (doc->'f'))"),
];

fn assert_answers_as_a_table(client: &mut Client, setting: &str) {
    for (collection, query) in [
        ("docs", "SELECT count(*) FROM {c} WHERE doc->>'s' NOT IN ('x', NULL)"),
        ("docs", "SELECT count(*) FROM {c} WHERE (doc->>'f')::float8 IN (0.125, NULL)"),
        ("docs", "SELECT count(doc #> ARRAY['tags', NULL]) FROM {c}"),
        ("docs", r#"SELECT count(DISTINCT doc) FROM {c} WHERE doc->'tags' @> '["x"]'"#),
        (
            "docs",
            "SELECT doc->>'s', sum((doc->>'f')::float8)::numeric FROM {c} GROUP BY 1 ORDER BY 1",
        ),
        // Its last condition throws on a replica, for one document.
        (
            "docs",
            "SELECT count(DISTINCT doc) FROM {c} WHERE doc->'s' = '\"v2\"' AND (doc->>'n')::int > 9",
        ),
        ("events", "SELECT doc->'n' FROM {c} WHERE doc->>'p' = '1' ORDER BY doc->'f' LIMIT 2"),
    ] {
        for local_plans in ["on", "off"] {
            client.run(&format!("SET ring.enable_local_plans = {local_plans}"));
            let [found, expected] =
                [collection, "plain"].map(|table| client.show(&query.replace("{c}", table)));
            assert_eq!(found, expected, "{setting}, local plans {local_plans}: {query}");
        }
    }
    let plan = client.show("EXPLAIN SELECT FROM docs WHERE (doc->>'n')::int BETWEEN 5 AND 6");
    assert!(plan.contains("Route: by index"), "{setting}: {plan}");
}

#[test]
fn no_setting_of_a_session_changes_an_answer_or_a_declaration() {
    let cluster = Cluster::start(1);
    let mut a = cluster.client("a");
    declare_and_fill(&mut a);
    let indexes = a.show("SELECT id FROM ring.jobs WHERE kind = 'index' ORDER BY 1");
    for (name, value) in ODD_SETTINGS.iter().filter(|(name, _)| is_known(&mut a, name)) {
        // A new session has no plans yet.
        let mut client = cluster.client("a");
        client.run(&format!("SELECT set_config('{name}', '{value}', false)"));
        assert_answers_as_a_table(&mut client, name);
        let again = INDEXES.map(|(collection, index, definition)| {
            client.show(&format!(
                "SELECT ring.create_index('{collection}', '{index}', $${definition}$$)"
            ))
        });
        assert_eq!(again.join(", "), indexes, "{name}");
        client.run(&format!(r#"SELECT ring.put('docs', '{ID}', '{{"n": "many"}}')"#));
        client.run(&format!(
            "SELECT ring.delete('docs', '{ID}'); GRANT SELECT ON docs TO pg_monitor"
        ));
    }
}

#[test]
fn no_setting_of_a_server_breaks_a_worker_or_a_peers_session() {
    let cluster = Cluster::builder(2).unjoined().start();
    let mut options = String::new();
    let [mut a, mut b] = ["a", "b"].map(|node| {
        let mut client = cluster.client(node);
        for (name, value) in ODD_SETTINGS {
            if is_known(&mut client, name) {
                client.run(&format!("ALTER DATABASE postgres SET {name} = '{value}'"));
            }
        }
        for (name, value, undone) in HARSH_SETTINGS {
            if is_known(&mut client, name) {
                client.run(&format!("ALTER DATABASE postgres SET {name} = '{value}'"));
                options += &format!(" -c {name}={undone}");
            }
        }
        client
    });
    let workers = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_ring keeper' AND datname = 'postgres'";
    for client in [&mut a, &mut b] {
        client.run(&format!("SELECT pg_terminate_backend(pid, 30000) FROM ({workers}) AS workers"));
    }
    let [mut a, mut b] = ["a", "b"].map(|node| {
        cluster.server(node).config().options(&options).connect(postgres::NoTls).unwrap()
    });
    for client in [&mut a, &mut b] {
        client.run("SET ring.timeout = '30s'");
    }
    a.run(&format!("SELECT ring.init('{}')", cluster.address("a")));
    b.run(&format!("SELECT ring.join('{}', '{}')", cluster.address("a"), cluster.address("b")));
    let maintenance_workers = [a.show(workers), b.show(workers)];

    declare_and_fill(&mut a);
    assert_answers_as_a_table(&mut a, "all");
    // The expression throws on one document, which the filter leaves out.
    let job = a.show("SELECT ring.migrate('docs', $$doc || jsonb_build_object('m', (doc->>'n')::int)$$, $$doc->'n' > '590' AND doc->'n' < '999'$$)");
    assert_eq!(a.show(&format!("SELECT ring.await_job({job}, '1 minute')")), "t");
    assert_eq!(b.show("SELECT count(*) FROM docs WHERE doc ? 'm'"), "10");
    a.run("DELETE FROM events; SELECT ring.repair()");

    // A peer's session is under the server's transaction_timeout until its first request, so one
    // that is short enough to strike could also end it in a stall. So ask for the value in force.
    let in_force = "coalesce(current_setting('transaction_timeout', true), '0') || ' '
                    || current_setting('default_transaction_deferrable')";
    let job = a.show(&format!("SELECT ring.migrate('docs', $$doc || jsonb_build_object('in_force', {in_force})$$, $$doc ? 'm'$$)"));
    assert_eq!(a.show(&format!("SELECT ring.await_job({job}, '1 minute')")), "t");
    assert_eq!(b.show("SELECT DISTINCT doc->>'in_force' FROM docs WHERE doc ? 'm'"), "0 off");
    assert_ne!(b.show(&format!("SELECT {in_force}")), "0 off");
    // Even a malformed request makes this a peer's session.
    b.batch_execute("SELECT ring.serve('')").unwrap_err();
    assert_eq!(b.show(&format!("SELECT {in_force}")), "0 off");

    assert_eq!([a.show(workers), b.show(workers)], maintenance_workers);
    for node in cluster.names() {
        let log = cluster.server(node).log();
        let is_trouble = |line: &&str| {
            line.contains("FATAL")
                && !line.contains("administrator command")
                && !line.contains("starting up")
        };
        assert_eq!(log.lines().find(is_trouble), None);
    }
}

#[test]
fn a_migration_means_what_it_did_to_the_session_that_started_it() {
    let (_cluster, mut a) = single_node();
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"n": 1}'), ('{"n": "many"}')"#);
    a.run("ALTER DATABASE postgres SET plan_cache_mode = force_custom_plan");
    a.run("SET array_nulls = off; SET bytea_output = escape; SET transform_null_equals = on; SET default_text_search_config = simple");
    let expression = "jsonb_build_object('n', (doc->>'n')::int, 'array', '{NULL}'::text[], 'bytes', 'a'::bytea::text,
                                         'null', doc->'none' = NULL, 'words', to_tsvector('the cats')::text)";
    let filter = "doc->'n' = '1' AND random() < 2";
    let expected = a.show(&format!("SELECT {expression} FROM docs WHERE {filter}"));
    let job = a.show(&format!("SELECT ring.migrate('docs', $${expression}$$, $${filter}$$)"));
    assert_eq!(a.show(&format!("SELECT ring.await_job({job}, '1 minute')")), "t");
    assert_eq!(a.show(&format!("SELECT doc FROM docs WHERE {filter}")), expected);
    assert_eq!(a.show(&format!("SELECT errors FROM ring.jobs WHERE id = {job}")), "0");
}

#[test]
fn a_session_that_acts_as_a_replica_cannot_drop_or_rename_a_collection_on_one_node() {
    let (_cluster, mut a) = crate::sql::single_node();
    a.run("SET session_replication_role = replica");
    for statement in ["DROP TABLE docs", "ALTER TABLE docs RENAME TO others"] {
        a.refuses(statement, "0A000", "on this node only");
    }
}
