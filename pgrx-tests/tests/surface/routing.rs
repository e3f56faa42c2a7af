use pgrx_tests::Cluster;
use postgres::Client;

use crate::sql::{Sql, without_local_plans};

#[track_caller]
fn assert_routed(client: &mut Client, query: &str, route: &str, expected: &str) {
    let plan = client.show(&format!("EXPLAIN {query}"));
    assert!(plan.contains(&format!("Route: {route}")), "{query}: {plan}");
    assert_eq!(client.show(query), expected, "{query}");
}

#[test]
fn every_spelling_of_a_key_is_routed_and_finds_what_a_plain_table_would() {
    let (_cluster, mut a) = without_local_plans();
    a.run("SELECT ring.create_collection('keyed', key => '{k.v}')");
    a.run(
        r#"CREATE TABLE plain AS SELECT jsonb_build_object('k', jsonb_build_object('v', v)) AS doc
             FROM jsonb_array_elements('[7, "7", " +07 ", -7, 70, "8", 9]') v"#,
    );
    a.run("INSERT INTO keyed (doc) SELECT doc FROM plain");
    a.run("SET ring.allow_full_scan = off");
    for filter in [
        "doc->'k'->>'v' = '7'",
        "'7' = doc#>>'{k,v}'",
        "doc#>'{k,v}' = '7.0'",
        r#"doc['k']['v'] = '"7"'"#,
        "jsonb_extract_path_text(doc, 'k', 'v') = ' +07 '",
        "(doc->'k'->>'v')::int = 7",
        "(doc->'k'->>'v')::bigint IN (7, 8, NULL)",
        "(doc->'k'->>'v')::varchar = ANY ('{7,9}')",
        r#"doc @> '{"k": {"v": 7}}'"#,
        r#"'{"v": -7}' <@ (doc->'k')"#,
        "doc->'k'->'v' = '[7]'",
        "doc->'k'->>'v' = '7' OR (doc->'k'->>'v' = '9' AND doc ? 'k')",
        "(doc->'k'->>'v', doc ? 'k') IN (('7', true), ('70', false), ('9', true))",
        "doc->'k'->>'v' = (SELECT '70')",
    ] {
        let query = |table| format!("SELECT doc FROM {table} WHERE {filter} ORDER BY doc::text");
        let expected = a.show(&query("plain"));
        assert_routed(&mut a, &query("keyed"), "by key", &expected);
    }
    for filter in
        ["doc->'k'->>'v' <> '7'", "(doc->'k'->>'v')::numeric = 7", r#"doc @> '{"k": {}}'"#]
    {
        a.refuses(&format!("SELECT * FROM keyed WHERE {filter}"), "54000", "k.v");
    }
}

#[test]
fn parameters_and_joins_in_either_direction_do_look_ups() {
    let (_cluster, mut a) = without_local_plans();
    a.run("SELECT ring.create_collection('users', key => '{n}'), ring.create_collection('posts', partition_by => '{author}')");
    a.run(
        "INSERT INTO users (doc) SELECT jsonb_build_object('n', n) FROM generate_series(1, 3000) n",
    );
    a.run("INSERT INTO posts (doc) SELECT jsonb_build_object('author', id) FROM users, generate_series(1, 2)");
    a.run("CREATE TABLE picked AS SELECT id, (doc->>'n')::int AS n FROM users LIMIT 3; ANALYZE picked, users, posts");
    assert_eq!(
        a.show("SELECT reltuples FROM pg_class WHERE relname IN ('users', 'posts') ORDER BY 1"),
        "3000, 6000"
    );

    for (from, route, rows) in [
        ("picked JOIN users USING (id)", "by id", "3"),
        ("picked LEFT JOIN users ON (doc->>'n')::int = n", "by key", "3"),
        ("users WHERE id IN (SELECT id FROM picked)", "by id", "3"),
        ("users WHERE id = ANY (ARRAY(SELECT id FROM picked))", "by id", "3"),
        (
            "users JOIN posts ON posts.doc->>'author' = users.id::text WHERE users.doc->>'n' = '5'",
            "by partition",
            "2",
        ),
        (
            "picked JOIN posts ON (doc->>'author')::uuid = picked.id JOIN users ON users.id::text = posts.doc->>'author'",
            "by id",
            "6",
        ),
    ] {
        let query = format!("SELECT count(*) FROM {from}");
        assert!(!a.show(&format!("EXPLAIN {query}")).contains("whole collection"), "{query}");
        assert_routed(&mut a, &query, route, rows);
    }

    a.run("SET ring.allow_full_scan = off; SET plan_cache_mode = force_generic_plan");
    a.run("PREPARE find (jsonb) AS SELECT doc->'n' FROM users WHERE doc @> $1");
    for n in 1..=20 {
        assert_eq!(a.show(&format!(r#"EXECUTE find('{{"n": {n}}}')"#)), n.to_string());
    }
    a.refuses("EXECUTE find('{}')", "54000", "public.users");
}

#[test]
fn a_routed_query_needs_only_its_own_replicas_and_explain_names_them() {
    let cluster = Cluster::start(3);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs', replicas => 1, key => '{p,n}', partition_by => '{p}')");
    a.run("INSERT INTO docs (doc) SELECT jsonb_build_object('p', p, 'n', n) FROM generate_series(1, 30) p, generate_series(1, 3) n");
    let on_b = a.show("SELECT id, doc->'p' FROM docs WHERE ring.replicas('docs', id) = '{b}' AND doc->>'n' = '1' LIMIT 1");
    let (id, p) = on_b.split_once('|').unwrap();
    assert!(a.show("EXPLAIN SELECT * FROM docs").contains("Replicas: a, b, c"));

    cluster.kill("c");
    a.refuses("SELECT count(*) FROM docs", "53000", r#"Node "c""#);
    for (filter, route, rows) in [
        (format!("id = '{id}'"), "by id", "1"),
        (format!("doc->>'p' = '{p}' AND doc->>'n' IN ('1', '2')"), "by key", "2"),
        (format!("doc->>'p' = '{p}'"), "by partition", "3"),
    ] {
        let query = format!("SELECT count(*) FROM docs WHERE {filter}");
        assert_routed(&mut a, &query, route, rows);
        let plan = a.show(&format!("EXPLAIN {query}"));
        assert!(plan.contains("Consistency: quorum") && plan.ends_with("Replicas: b"), "{plan}");
    }
    assert_eq!(a.execute(&format!("DELETE FROM docs WHERE doc->>'p' = '{p}'"), &[]).unwrap(), 3);
}
