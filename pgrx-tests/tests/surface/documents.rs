use pgrx_tests::Cluster;
use postgres::types::Type;

use crate::sql::{ID, Sql, single_node};

#[test]
fn a_cluster_of_one_needs_no_setup_and_no_login() {
    let (_cluster, mut a) = single_node();
    let id = a.show(r#"SELECT ring.put('docs', '{"name": "Ada", "born": 1815}')"#);
    assert_eq!(
        a.show(&format!("SELECT ring.get('docs', '{id}')")),
        r#"{"born": 1815, "name": "Ada"}"#
    );
    assert_eq!(
        a.show("SELECT * FROM docs"),
        format!(r#"{id}|{{"born": 1815, "name": "Ada"}}|null"#)
    );
    assert_eq!(
        a.show("SELECT name, address, alive, share, is_self FROM ring.nodes"),
        "local|null|t|1|t"
    );
    assert_eq!(a.show("SELECT ring.await_sync()"), "t");
    assert_eq!(a.show("SELECT rolcanlogin FROM pg_roles WHERE rolname = 'ring_peer'"), "f");
}

#[test]
fn put_replaces_patch_merges_and_delete_leaves_a_tombstone() {
    let (_cluster, mut a) = single_node();
    let get = format!("SELECT ring.get('docs', '{ID}')");
    assert_eq!(a.show(&get), "null");
    assert_eq!(
        a.show(&format!(r#"SELECT ring.put('docs', '{ID}', '{{"a": 1, "b": {{"x": 1}}}}')"#)),
        ID
    );
    a.run(&format!(
        r#"SELECT ring.patch('docs', '{ID}', '{{"b": {{"y": 2}}, "c": null}}', unset => '{{a,z}}')"#
    ));
    assert_eq!(a.show(&get), r#"{"b": {"y": 2}, "c": null}"#);
    a.run(&format!(r#"SELECT ring.put('docs', '{ID}', '{{"d": 4}}')"#));
    assert_eq!(a.show(&get), r#"{"d": 4}"#);

    a.run(&format!("SELECT ring.delete('docs', '{ID}')"));
    assert_eq!(a.show(&get), "null");
    assert_eq!(a.show("SELECT count(*) FROM docs"), "0");
    assert_eq!(a.show("SELECT * FROM ring.local('docs')"), format!("{ID}|null|t"));
    a.refuses(&format!(r#"SELECT ring.patch('docs', '{ID}', '{{"a": 1}}')"#), "P0002", ID);
    a.refuses("SELECT ring.patch('docs', ring.new_id())", "P0002", "public.docs");

    a.run(&format!("SELECT ring.put('docs', '{ID}', '{{}}')"));
    assert_eq!(a.show(&get), "{}");
}

#[test]
fn writetime_follows_the_document_and_each_field() {
    let (_cluster, mut a) = single_node();
    let time = |field: &str| format!("ring.writetime('docs', '{ID}', {field})");
    assert_eq!(a.show(&format!("SELECT {}", time("NULL"))), "null");

    let before = a.show("SELECT clock_timestamp()");
    a.run(&format!(r#"SELECT ring.put('docs', '{ID}', '{{"a": 1, "b": 1}}')"#));
    let put = a.show(&format!("SELECT {}", time("NULL")));
    assert_eq!(
        a.show(&format!("SELECT '{put}' BETWEEN '{before}'::timestamptz AND clock_timestamp()")),
        "t"
    );

    a.run(&format!(r#"SELECT ring.patch('docs', '{ID}', '{{"b": 2}}')"#));
    let [whole, of_a, of_b, of_none] = ["NULL", "'a'", "'b'", "'none'"].map(time);
    let facts = format!("SELECT {of_a} = '{put}', {of_b} > '{put}', {whole} = {of_b}, {of_none}");
    assert_eq!(a.show(&facts), "t|t|t|null");

    a.run(&format!("SELECT ring.delete('docs', '{ID}')"));
    assert_eq!(a.show(&format!("SELECT {whole}")), "null");
}

#[test]
fn new_ids_are_version_7_and_ascend() {
    let (_cluster, mut a) = single_node();
    let ids = "SELECT ring.new_id() AS id, n FROM generate_series(1, 5000) n";
    let facts = format!(
        "SELECT bool_and(substr(id::text, 15, 1) = '7'), bool_and(id > previous)
         FROM (SELECT id, lag(id) OVER (ORDER BY n) AS previous FROM ({ids}) ids) pairs"
    );
    assert_eq!(a.show(&facts), "t|t");
}

#[test]
fn ids_and_collections_may_arrive_as_text_or_varchar() {
    let (_cluster, mut a) = single_node();
    for kind in [Type::TEXT, Type::VARCHAR] {
        for call in [
            "ring.put($1, $2, '{}')",
            r#"ring.patch($1, $2, '{"a": 1}')"#,
            "ring.patch($1, $2, unset => '{b}')",
            "ring.get($1, $2)",
            "ring.writetime($1, $2)",
            "ring.token($1, $2)",
            "ring.replicas($1, $2)",
            "ring.copies($1, $2)",
            "ring.delete($1, $2)",
        ] {
            let statement = a
                .prepare_typed(&format!("SELECT {call}::text"), &[kind.clone(), kind.clone()])
                .unwrap();
            let result: Option<String> = a.query_one(&statement, &[&"docs", &ID]).unwrap().get(0);
            assert!(result.is_some(), "{call} with {kind}");
        }
    }
}

#[test]
fn a_collection_joins_with_tables_in_rescans_generic_plans_and_parallel_queries() {
    let (_cluster, mut a) = single_node();
    a.run("SELECT ring.put('docs', jsonb_build_object('n', n)) FROM generate_series(1, 2500) n");
    a.run("CREATE TABLE plain AS SELECT n FROM generate_series(1, 5000) n; ANALYZE plain");

    let rescanned = "SELECT sum((SELECT count(*) FROM docs WHERE (doc->>'n')::int <= n)) FROM generate_series(1, 3) n";
    assert_eq!(a.show(rescanned), "6");

    a.run("PREPARE above (int) AS SELECT count(*) FROM docs WHERE (doc->>'n')::int > $1");
    for n in 0..8 {
        assert_eq!(a.show(&format!("EXECUTE above({n})")), (2500 - n).to_string());
    }

    a.run("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0");
    let joined = "SELECT count(*) FROM docs JOIN plain ON n = (doc->>'n')::int";
    assert!(a.show(&format!("EXPLAIN {joined}")).contains("Gather"));
    assert_eq!(a.show(joined), "2500");
}

#[test]
fn placement_is_the_same_on_every_node_and_matches_where_copies_are() {
    let cluster = Cluster::start(4);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs', replicas => 2)");
    a.run("SELECT ring.put('docs', md5(n::text)::uuid, '{}') FROM generate_series(1, 400) n");
    assert_eq!(a.show("SELECT ring.await_sync()"), "t");

    let placement =
        "SELECT id, ring.token('docs', id), ring.replicas('docs', id) FROM docs ORDER BY id";
    let mut copies = 0;
    for name in cluster.names() {
        let mut node = cluster.client(name);
        assert_eq!(node.show(placement), a.show(placement));
        let held = node.show("SELECT id FROM ring.local('docs') ORDER BY id");
        let assigned = format!(
            "SELECT id FROM docs WHERE '{name}' = ANY (ring.replicas('docs', id)) ORDER BY id"
        );
        assert_eq!(held, a.show(&assigned));
        copies += held.split(", ").count();
    }
    assert_eq!(copies, 800);
    assert_eq!(a.show("SELECT DISTINCT share FROM ring.nodes"), "0.25");
}

#[test]
fn copies_tells_an_empty_replica_from_a_silent_one() {
    let cluster = Cluster::start(3);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs')");
    let copies = format!(
        "SELECT node, doc, deleted, version IS NOT NULL, error IS NOT NULL FROM ring.copies('docs', '{ID}') ORDER BY node"
    );
    assert_eq!(a.show(&copies), "a|null|null|f|f, b|null|null|f|f, c|null|null|f|f");

    cluster.kill("c");
    a.run(&format!("SELECT ring.put('docs', '{ID}', '{{}}')"));
    // b has staged the write by now, and merges it a moment later.
    a.comes_to_show(&copies, "a|{}|f|t|f, b|{}|f|t|f, c|null|null|f|t");
}
