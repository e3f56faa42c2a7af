use pgrx_tests::Cluster;
use postgres::Client;

use crate::sql::{ID, Sql, entries_read, without_local_plans};

const BUILT: &str = r"SELECT count(*) FROM pg_indexes WHERE indexname LIKE 'index\_%'";
/// As a long commit would.
const HOLD_BUILDS: &str =
    "BEGIN; DO $$ BEGIN EXECUTE (SELECT format('LOCK %s IN ROW EXCLUSIVE MODE',
                               string_agg('ring_store.' || tablename, ', '))
                           FROM pg_tables WHERE tablename LIKE 'copies%'); END $$";

fn create_index(client: &mut Client, name: &str, definition: &str) {
    let job =
        client.show(&format!("SELECT ring.create_index('docs', '{name}', $d${definition}$d$)"));
    assert_eq!(client.show(&format!("SELECT ring.await_job({job}, '1 minute')")), "t");
    assert_eq!(client.show(&format!("SELECT state FROM ring.jobs WHERE id = {job}")), "done");
}

#[test]
fn each_kind_of_index_narrows_its_queries_on_every_node() {
    let cluster = Cluster::start(3);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs')");
    a.run("INSERT INTO docs (doc) SELECT jsonb_strip_nulls(jsonb_build_object(
               'n', n, 'tags', jsonb_build_array('t' || n % 1000), 'rare', CASE WHEN n % 1000 = 0 THEN n END))
           FROM generate_series(1, 5000) n");
    create_index(&mut a, "by_n", "(((doc->>'n')::int))");
    create_index(&mut a, "by_tag", "USING gin ((doc->'tags') jsonb_path_ops)");
    create_index(&mut a, "by_rare", "((doc['rare'])) WHERE doc ? 'rare'");
    assert_eq!(
        a.show("SELECT DISTINCT kind, collection, done, total, errors FROM ring.jobs WHERE kind <> 'join'"),
        "index|public.docs|3|3|0"
    );

    let mut b = cluster.client("b");
    b.run("SET ring.allow_full_scan = off");
    for (filter, rows) in [
        ("(doc->>'n')::int BETWEEN 10 AND 12", "3"),
        ("doc->>'other' IS NULL AND (doc->>'n')::int IN (1, 2)", "2"),
        ("(doc->>'n')::int > 1000", "4000"),
        (r#"doc->'tags' @> '["t7"]'"#, "5"),
        ("doc ? 'rare' AND doc['rare'] = '2000'", "1"),
    ] {
        let query = format!("SELECT count(*) FROM docs WHERE {filter}");
        assert!(b.show(&format!("EXPLAIN {query}")).contains("Route: by index"), "{filter}");
        assert_eq!(b.show(&query), rows);
    }
    b.refuses("SELECT * FROM docs WHERE doc->>'n' = '1'", "54000", "ring.create_index");

    // Not only planned: each was read. A session reports its counts when it ends.
    drop(b);
    let used = r"SELECT count(*) FROM pg_stat_all_indexes WHERE indexrelname LIKE 'index\_%' AND idx_scan > 0";
    cluster.client("b").comes_to_show(used, "3");
}

#[test]
fn a_repeated_look_up_follows_its_value_and_the_indexes_that_there_are() {
    let (_cluster, mut a) = without_local_plans();
    let field = r"'it''s \ $6'";
    a.run(&format!(
        "INSERT INTO docs (doc) SELECT jsonb_build_object({field}, n % 1000, 'n', n) FROM generate_series(1, 2000) n"
    ));
    a.run("SET ring.allow_full_scan = off");
    let find = |value: u32| {
        format!("SELECT sum((doc->'n')::int) FROM docs WHERE doc->>{field} = '{value}'")
    };
    let assert_narrow = |a: &mut Client, value: u32| {
        let read =
            entries_read(a, |a| assert_eq!(a.show(&find(value)), (2 * value + 1000).to_string()));
        assert!(read <= 20, "{read} entries were read");
    };

    for name in ["first", "second"] {
        create_index(&mut a, name, &format!("((doc->>{field}))"));
        (1..=8).for_each(|value| assert_narrow(&mut a, value));
        a.run(&format!("SELECT ring.drop_index('docs', '{name}')"));
        a.refuses(&find(1), "54000", "ring.create_index");
    }
    create_index(
        &mut a,
        "partial",
        &format!("((doc->>{field})) WHERE doc->>{field} IN ('1', '2')"),
    );
    (1..=2).for_each(|value| assert_narrow(&mut a, value));
    a.refuses(&find(3), "54000", "ring.create_index");
}

#[test]
fn a_row_on_which_an_index_throws_is_stored_found_and_counted() {
    let cluster = Cluster::start(3);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs'); SET ring.write_consistency = 'all'");
    let long = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300) n)";
    let insert = format!(
        r#"INSERT INTO docs (doc) SELECT jsonb_build_object('n', n, 's', 's' || n) FROM generate_series(1, 1500) n
           UNION ALL VALUES ('{{"n": "many", "s": "odd"}}'::jsonb), (jsonb_build_object('s', {long}))"#
    );
    a.run(&insert);
    create_index(&mut a, "by_n", "(((doc->>'n')::int))");
    create_index(&mut a, "by_s", "((doc->>'s'))");
    a.run(&insert);
    a.run(&format!("SELECT ring.put('docs', '{ID}', '{{}}')"));
    a.run(&format!(r#"SELECT ring.patch('docs', '{ID}', '{{"n": [], "s": "odd"}}')"#));

    let errors = "SELECT DISTINCT errors FROM ring.jobs WHERE kind <> 'join'";
    assert_eq!(a.show(errors), (5 * 3).to_string());
    a.run("SET ring.allow_full_scan = off");
    assert_eq!(a.show("SELECT count(*) FROM docs WHERE doc->>'s' = 'odd'"), "3");
    assert_eq!(a.show(&format!("SELECT count(*) FROM docs WHERE doc->>'s' = {long}")), "2");

    a.run("UPDATE docs SET doc['n'] = '0' WHERE doc->>'s' = 'odd'");
    assert_eq!(a.show(errors), (2 * 3).to_string());
}

#[test]
fn a_build_blocks_no_write_and_reaches_a_node_that_was_down() {
    let cluster = Cluster::start(3);
    let (mut a, mut old) = (cluster.client("a"), cluster.client("a"));
    a.run("SELECT ring.create_collection('docs')");
    cluster.kill("c");
    old.run(HOLD_BUILDS);
    let job = a.show("SELECT ring.create_index('docs', 'all', 'USING gin (doc)')");
    a.comes_to_show(
        "SELECT phase FROM pg_stat_progress_create_index",
        "waiting for writers before build",
    );
    a.run("INSERT INTO docs (doc) VALUES ('{}')");
    assert_eq!(a.show(&format!("SELECT ring.await_job({job}, '0')")), "f");
    a.comes_to_show(
        r#"SELECT state, done, detail LIKE '%"c" did not report' FROM ring.jobs WHERE kind <> 'join'"#,
        "running|1|t",
    );

    old.run("COMMIT");
    cluster.start_node("c");
    a.comes_to_show("SELECT state FROM ring.jobs WHERE kind <> 'join'", "done");
    assert_eq!(a.show("SELECT ring.create_index('docs', 'all', 'using GIN(doc)')"), job);

    a.run("TRUNCATE docs");
    a.comes_to_show("SELECT state FROM ring.jobs WHERE kind <> 'join'", "done");
    a.run("SELECT ring.drop_index('docs', 'all')");
    for name in cluster.names() {
        cluster.client(name).comes_to_show(BUILT, "0");
    }
}

#[test]
fn a_cancelled_build_leaves_nothing() {
    let (cluster, mut a) = without_local_plans();
    let mut old = cluster.client("a");
    old.run(HOLD_BUILDS);
    let job = a.show("SELECT ring.create_index('docs', 'all', 'USING gin (doc)')");
    a.comes_to_show(BUILT, "1");
    assert_eq!(a.show(&format!("SELECT ring.cancel_job({job})")), "t");
    a.comes_to_show("SELECT count(*) FROM pg_stat_progress_create_index", "0");
    old.run("COMMIT");
    a.comes_to_show(BUILT, "0");
    a.refuses(&format!("SELECT ring.await_job({job})"), "22023", "no job");
}

#[test]
fn a_definition_may_use_only_what_is_built_in() {
    let (_cluster, mut a) = without_local_plans();
    a.run("CREATE FUNCTION own(jsonb) RETURNS int IMMUTABLE RETURN 1; CREATE DOMAIN pg_temp.small AS int");
    create_index(
        &mut a,
        "quoted",
        "((doc->>'a.b; WHERE ''')) WHERE (doc->>'n')::numeric > 1.5 -- why",
    );
    for (definition, sqlstate, cause) in [
        ("(public.own(doc))", "22023", "name no schema"),
        ("(own(doc))", "42883", "own"),
        ("(((doc->>'n')::small))", "22023", "built-in"),
        ("(id); DROP TABLE docs", "22023", "no semicolon"),
        ("(token)", "42703", "token"),
        ("((random()))", "42P17", "IMMUTABLE"),
        ("nonsense", "42601", "syntax"),
    ] {
        a.refuses(
            &format!("SELECT ring.create_index('docs', 'new', $d${definition}$d$)"),
            sqlstate,
            cause,
        );
    }
    a.refuses("SELECT ring.create_index('docs', 'quoted', '(id)')", "22023", "another definition");
    a.refuses("SELECT ring.drop_index('docs', 'new')", "22023", "no index");
    assert_eq!(a.show("SELECT count(*) FROM ring.jobs"), "1");
}

#[test]
fn an_index_that_no_query_could_use_is_refused() {
    let cluster = Cluster::start(2);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs', replicas => 1)");
    for (definition, cause) in [
        ("(md5(doc->>'email'))", "column 1"),
        ("USING gin (to_tsvector('english', doc))", "column 1"),
        ("((doc->>'a'), ((doc->>'n')::int + 1))", "column 2"),
        ("((doc->'a' = doc->'b'))", "column 1"),
        ("(((doc->>'n')::float4))", "column 1"),
        ("((doc @? '$.o ? ((@.a - @.b).abs() > 2)'))", "column 1"),
        ("(jsonb_extract_path_text(doc, 'b', 'c'))", "column 1"),
        ("(id)", "column 1"),
        ("USING hash (doc)", "column 1"),
        ("((doc->>'a')) WHERE length(doc->>'a') > 1", "condition"),
        ("((doc->>'a')) WHERE doc ? 'a' AND doc ? 'b'", "condition"),
        ("((doc->'o')) WHERE doc @? '$.o ? ((@.a - @.b).abs() > 2)'", "condition"),
    ] {
        let declare = format!("SELECT ring.create_index('docs', 'new', $d${definition}$d$)");
        a.refuses(&declare, "0A000", cause);
    }
    assert_eq!(a.show("SELECT count(*) FROM ring.jobs WHERE kind = 'index'"), "0");

    a.run("SET ring.allow_full_scan = off");
    for (name, definition, filter) in [
        ("a", "((doc->>'a') text_pattern_ops, id)", "doc->>'a' LIKE 'x%'"),
        ("b", "((doc #>> '{b,c}'))", "jsonb_extract_path_text(doc, 'b', 'c') = 'x'"),
        ("c", "(id) WHERE doc ? 'c' OR doc ? 'd'", "doc ? 'c'"),
        ("d", "USING gin (doc)", "doc ? 'e'"),
        ("f", "(lower(doc->>'f'))", "lower(doc->>'f') = 'x'"),
        (
            "g",
            "USING gin (to_tsvector('english', doc->>'g'))",
            "to_tsvector('english', doc->>'g') @@ 'x'",
        ),
    ] {
        create_index(&mut a, name, definition);
        a.run(&format!("SELECT FROM docs WHERE {filter}"));
    }
}

#[test]
fn awaiting_several_builds_in_one_old_snapshot_ends() {
    let (_cluster, mut a) = without_local_plans();
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"tags": ["x"], "n": 1}'), ('{"n": 2}')"#);
    a.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM pg_class");
    a.run("SELECT ring.create_index('docs', 'by_n', $$((doc->'n'))$$), ring.create_index('docs', 'by_tag', $$USING gin ((doc->'tags'))$$)");
    assert_eq!(a.show("SELECT ring.await_job(id, '1 minute') FROM ring.jobs"), "t, t");

    // However small the table, and whatever another index would cost.
    a.run("COMMIT; ANALYZE; SET ring.allow_full_scan = off");
    assert_eq!(a.show(r#"SELECT doc->'n' FROM docs WHERE doc->'tags' @> '["x"]'"#), "1");
    assert_eq!(a.show("SELECT doc->'n' FROM docs ORDER BY 1 DESC LIMIT 5"), "2, 1");
}

#[test]
fn an_index_with_many_matches_loses_none() {
    let (_cluster, mut a) = without_local_plans();
    a.run(
        "INSERT INTO docs (doc) SELECT jsonb_build_object('n', n) FROM generate_series(1, 30000) n",
    );
    create_index(&mut a, "by_n", "(((doc->>'n')::int))");
    for most in [999, 1000, 1001, 19999, 20000, 30000] {
        assert_eq!(
            a.show(&format!(
                "SELECT count(DISTINCT id) FROM docs WHERE (doc->>'n')::int <= {most}"
            )),
            most.to_string()
        );
    }
}

#[test]
fn indexes_limits_and_aggregates_work_beside_a_parallel_scan() {
    let (_cluster, mut a) = without_local_plans();
    a.run(
        "INSERT INTO docs (doc) SELECT jsonb_build_object('n', n) FROM generate_series(1, 100) n",
    );
    a.run("CREATE TABLE plain AS SELECT n FROM generate_series(1, 5000) n; ANALYZE plain");
    a.run("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0");
    let query = "SELECT (SELECT count(*) FROM plain), (SELECT sum((doc->>'n')::int) FROM docs),
                        (SELECT count(*) FROM docs WHERE (doc->>'n')::int < 5),
                        (SELECT doc->'n' FROM docs ORDER BY (doc->>'n')::int DESC LIMIT 1)";
    assert!(a.show(&format!("EXPLAIN {query}")).contains("Gather"));
    assert_eq!(a.show(query), "5000|5050|4|100");
    create_index(&mut a, "by_n", "(((doc->>'n')::int))");
    assert_eq!(a.show(query), "5000|5050|4|100");
}

#[test]
fn no_kind_of_error_in_an_index_refuses_a_write_and_a_drop_undoes_its_harm() {
    let (_cluster, mut a) = without_local_plans();
    let insert =
        r#"INSERT INTO docs (doc) SELECT '{"v": "two words"}' FROM generate_series(1, 100)"#;
    a.run(insert);
    create_index(&mut a, "by_v", "((doc->>'v'))");
    create_index(&mut a, "syntax_error", "((doc->'v' @? (doc->>'v')::jsonpath))");
    a.run(insert);
    assert_eq!(a.show("SELECT DISTINCT errors, detail LIKE '%two%' FROM ring.jobs"), "200|f");

    a.run("SELECT ring.drop_index('docs', 'syntax_error')");
    a.comes_to_show("SELECT errors FROM ring.jobs", "0");
    assert_eq!(a.show("SELECT count(*) FROM docs WHERE doc->>'v' = 'two words'"), "200");
}

#[test]
fn joins_use_keys_and_indexes_and_the_rarest_indexed_field_is_sent() {
    let (_cluster, mut a) = without_local_plans();
    a.run("SELECT ring.create_collection('users', key => '{n}')");
    a.run("INSERT INTO users (doc) SELECT jsonb_build_object('n', n, 'kind', 'k') FROM generate_series(1, 3000) n");
    a.run("INSERT INTO docs (doc) SELECT jsonb_build_object('active', true, 'by', n / 2) FROM generate_series(2, 6001) n");
    a.run("SELECT ring.await_job(ring.create_index('users', 'unrelated', $$((doc->>'e'))$$))");
    create_index(&mut a, "by_author", "((doc->>'by'))");
    create_index(&mut a, "any", "USING gin (doc jsonb_path_ops)");
    a.run(
        "CREATE TABLE picked AS SELECT n FROM generate_series(1, 5) n; ANALYZE picked, users, docs",
    );

    for setting in ["on", "off"] {
        a.run(&format!("SET ring.allow_full_scan = {setting}"));
        let query = "SELECT count(*) FROM picked JOIN users ON (users.doc->>'n')::int = n
                     JOIN docs ON docs.doc->>'by' = users.doc->>'n' WHERE users.doc->>'kind' = 'k'";
        let plan = a.show(&format!("EXPLAIN {query}"));
        assert!(plan.contains("by key") && plan.contains("by index"), "{plan}");
        assert_eq!(a.show(query), "10");
    }
    let plan = a.show(r#"EXPLAIN SELECT * FROM docs WHERE doc @> '{"active": true, "by": 7}'"#);
    assert!(plan.contains(r#"Replica Filter: (doc @> '{"by": 7}')"#), "{plan}");
}

#[test]
fn only_the_partitions_own_fields_become_its_token() {
    let (_cluster, mut a) = without_local_plans();
    a.run("SELECT ring.create_collection('events', partition_by => '{user.id}')");
    for (name, first, is_token) in [
        ("a", "doc->'user'->>'id'", "t"),
        ("b", "doc#>>'{user,id}'", "t"),
        ("c", "doc->'user'->>'id2'", "f"),
        ("d", "doc->>'id'", "f"),
    ] {
        let job = a.show(&format!(
            "SELECT ring.create_index('events', '{name}', $$(({first}), (doc->>'at'))$$)"
        ));
        assert_eq!(
            a.show(&format!("SELECT detail LIKE '%(token,%' FROM ring.jobs WHERE id = {job}")),
            is_token,
            "{first}"
        );
    }
}
