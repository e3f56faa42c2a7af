use pgrx_tests::Cluster;
use postgres::NoTls;

use crate::sql::{Sql, single_node};

#[test]
fn filters_in_every_spelling_go_to_the_replicas_and_lose_no_row() {
    let (_cluster, mut a) = single_node();
    a.run(r#"CREATE TABLE plain AS SELECT jsonb_build_object('n', n, 'f', n / 3.0, 'odd', n % 2 = 1, 's', 'it''s "' || n || '\',
                 'o', jsonb_build_object('p', n % 5, 'l', jsonb_build_array(n, 0)), 'k' || n % 3, 1) AS doc
             FROM generate_series(1, 60) n"#);
    a.run("INSERT INTO docs (doc) SELECT doc FROM plain");
    a.run("SET extra_float_digits = -5");
    for filter in [
        r#"doc @> '{"odd": true, "o": {"p": 1}}'"#,
        "doc ? 'k1'",
        "doc ?| '{k1,k2}'",
        "doc @? '$.o.l[*] ? (@ > 50)'",
        "doc @@ '$.n < 4'",
        "doc->'o'->'l'->0 = '7'",
        "doc#>>'{o,p}' <> '1'",
        "doc['o']['p'] IN ('1', '2')",
        "(doc->>'n')::int BETWEEN 3 AND 5",
        "(doc->'n')::numeric >= 59.5",
        "(doc->>'f')::float8 = (1 / 3.0)::float8",
        "NOT (doc->>'odd')::boolean",
        r#"doc->>'s' = ANY (ARRAY['it''s "1\', NULL, ''])"#,
        "doc->>'s' LIKE 'it''s _5%'",
        "doc->>'s' > 'it''s \"7'",
        "doc->'k0' IS NULL",
        "doc->>'n' = '1' OR doc ? 'k0'",
        "(doc->>'n')::varchar = '1'::varchar",
    ] {
        let query = |table| format!("SELECT doc->'n' FROM {table} WHERE {filter} ORDER BY 1");
        assert!(
            a.show(&format!("EXPLAIN {}", query("docs"))).contains("Replica Filter"),
            "{filter}"
        );
        let expected = a.show(&query("plain"));
        assert!(!expected.is_empty(), "{filter}");
        assert_eq!(a.show(&query("docs")), expected, "{filter}");
    }
}

#[test]
fn a_rare_match_is_found_however_many_pages_come_before_it() {
    let (_cluster, mut a) = single_node();
    a.run("INSERT INTO docs (doc) SELECT jsonb_build_object('n', n % 9000) FROM generate_series(1, 45000) n");
    assert_eq!(a.show("SELECT count(*) FROM docs WHERE doc->>'n' = '7'"), "5");
    assert_eq!(a.show("SELECT count(*) FROM docs WHERE doc->>'n' <> '7'"), "44995");
}

#[test]
fn a_filter_throws_only_where_the_query_would() {
    let (_cluster, mut a) = single_node();
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"kind": "int", "v": 1}'), ('{"kind": "text", "v": "one"}')"#);
    assert_eq!(
        a.show("SELECT count(*) FROM docs WHERE doc->>'kind' LIKE 'int' AND (doc->>'v')::int = 1"),
        "1"
    );
    a.refuses("SELECT count(*) FROM docs WHERE (doc->>'v')::int = 1", "22P02", "one");

    a.run("SET plan_cache_mode = force_generic_plan");
    a.run("PREPARE optional (text) AS SELECT count(*) FROM docs WHERE $1 = '' OR doc->'v' = to_jsonb($1::int)");
    assert_eq!(a.show("EXECUTE optional(''); EXECUTE optional('1')"), "2, 1");
}

#[test]
fn a_transactions_own_patch_can_make_a_match() {
    let (_cluster, mut a) = single_node();
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"state": "open", "n": 1}')"#);
    a.run(r#"BEGIN; UPDATE docs SET doc['state'] = '"closed"'"#);
    assert_eq!(a.show("SELECT doc->'n' FROM docs WHERE doc->>'state' = 'closed'"), "1");
    assert_eq!(a.show("SELECT doc->'n' FROM docs WHERE doc->>'state' = 'open'"), "");
}

#[test]
fn a_node_with_another_collation_loses_no_row() {
    let cluster = Cluster::builder(2).unjoined().start();
    let connect = |node: &str, locale: &str| {
        cluster
            .client(node)
            .run(&format!("CREATE DATABASE words TEMPLATE template0 LOCALE 'C' {locale}"));
        let mut client = cluster.server(node).config().dbname("words").connect(NoTls).unwrap();
        client.run("CREATE EXTENSION pg_ring");
        client
    };
    let (mut bytewise, mut english) =
        (connect("a", ""), connect("b", "LOCALE_PROVIDER icu ICU_LOCALE 'en'"));
    bytewise.run(&format!("SELECT ring.init('{}')", cluster.address("a")));
    english.run(&format!(
        "SELECT ring.join('{}', '{}')",
        cluster.address("a"),
        cluster.address("b")
    ));
    bytewise.run("SELECT ring.create_collection('docs', replicas => 1)");
    bytewise.run("INSERT INTO docs (doc) SELECT jsonb_build_object('w', w) FROM unnest('{a,B,c,D}'::text[]) w, generate_series(1, 20)");

    for filter in ["doc->>'w' < 'b'", r#"doc->'w' < '"b"'"#] {
        let query =
            format!("SELECT doc->>'w', count(*) FROM docs WHERE {filter} GROUP BY 1 ORDER BY 1");
        assert_eq!(bytewise.show(&query), "B|20, D|20, a|20");
        assert_eq!(english.show(&query), "a|20");
    }
}
