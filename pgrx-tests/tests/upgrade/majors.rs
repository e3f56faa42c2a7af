//! One cluster of two major versions of PostgreSQL: a and c have the older, b and d the newer.

use pgrx_tests::tending::{
    assert_on_each_node, await_good_health, await_sync, copies_table, everywhere, start, untended,
};
use pgrx_tests::{Cluster, Session, Sql, newer_programs};

const DOCUMENTS: &str = "SELECT u(n) AS id, jsonb_build_object(
        'n', n, 'price', n * 0.10, 'name', 'é ' || md5(n::text), 'group', n % 7,
        'tags', jsonb_build_array(n % 2, 't' || n % 5), 'at', jsonb_build_object('x', n % 11),
        'exact', 12345678901234567890.123456789000) AS doc
    FROM generate_series(1, 600) n";

/// With `docs`, and on each node the same rows in the ordinary table `plain`.
fn mixed(replicas: usize) -> Cluster {
    let newer = newer_programs();
    let plan = untended(4).programs("b", &newer).programs("d", &newer);
    let cluster = start(plan, &[&format!("docs, {replicas}")]);
    let major = "SELECT current_setting('server_version_num')::int / 10000";
    let [a, b]: [i32; 2] = ["a", "b"].map(|name| cluster.session(name).value(major));
    assert!(a < b, "the versions are {a} and {b}");
    for (part, mut node) in everywhere(&cluster).enumerate() {
        node.run(&format!("CREATE TABLE plain AS {DOCUMENTS}"));
        node.run(&format!(
            "INSERT INTO docs (id, doc) SELECT * FROM plain WHERE number(id) % 4 = {part}"
        ));
    }
    await_sync(&mut cluster.session("a"));
    cluster
}

#[track_caller]
fn assert_answers_as_a_table(node: &mut Session, query: &str) {
    let expected = node.show(&query.replace("docs", "plain"));
    assert!(!expected.is_empty(), "{query} finds nothing");
    for level in ["one", "quorum", "all"] {
        assert_eq!(node.at(level).show(query), expected, "at {level}: {query}");
    }
}

mod long {
    use super::*;

    #[test]
    fn each_version_reads_filters_and_aggregates_what_the_other_wrote() {
        let cluster = mixed(2);
        for mut node in everywhere(&cluster) {
            for query in [
                "SELECT id, doc FROM docs ORDER BY id",
                "SELECT doc FROM docs WHERE id = u(7)",
                r#"SELECT id FROM docs WHERE doc @> '{"at": {"x": 3}}' ORDER BY id"#,
                "SELECT id FROM docs WHERE doc->'tags' ? 't2' AND (doc->>'n')::int < 90 ORDER BY id",
                "SELECT id FROM docs WHERE doc->>'name' ILIKE 'é A%' OR doc->>'name' > 'é f8' ORDER BY id",
                "SELECT id FROM docs WHERE doc @? '$.price ? (@ > 58.5)' ORDER BY id",
                "SELECT doc->'name' FROM docs ORDER BY doc->>'name' DESC LIMIT 5",
                "SELECT doc->>'group', count(*), sum((doc->>'price')::numeric), avg((doc->>'n')::int),
                        min(doc->>'name') FROM docs GROUP BY 1 ORDER BY 1",
            ] {
                assert_answers_as_a_table(&mut node, query);
            }
        }

        // Methods that came with 17, so that an older replica cannot even parse the filter.
        let mut b = cluster.session("b");
        if b.value("SELECT current_setting('server_version_num')::int >= 170000") {
            for output in ["id", "count(*)"] {
                let query = format!(
                    "SELECT {output} FROM docs WHERE doc @? '$.n ? (@.integer() > 590)' ORDER BY 1"
                );
                assert_answers_as_a_table(&mut b, &query);
            }
        }
    }

    #[test]
    fn every_kind_of_write_merges_alike_and_the_digests_agree() {
        let cluster = mixed(4);
        for (turn, mut node) in (1..).zip(everywhere(&cluster)) {
            node.run(&format!(
                "SELECT ring.increment('docs', u(1), 'price', 0.25), ring.set_add('docs', u(1), 'tags', '{turn}.0'),
                        ring.patch('docs', u(2), '{{\"by {turn}\": 1e2}}', '{{name}}'), ring.delete('docs', u(10 + {turn}))"
            ));
            node.run(&format!(
                "SELECT ring.put_if('docs', u(3), '{{\"turn\": {turn}}}', ring.version('docs', u(3)))"
            ));
        }
        let mut a = cluster.session("a");
        await_sync(&mut a);
        let written = "SELECT ring.get('docs', u(1))->'price', ring.get('docs', u(1))->'tags',
                              ring.get('docs', u(2))->'by 4', ring.get('docs', u(3)), count(*) FROM docs";
        assert_on_each_node(
            &cluster,
            written,
            r#"1.10|[1, "t1", 2.0, 3.0, 4.0]|100|{"turn": 4}|596"#,
        );

        // A repair would find nothing to repair even if the digests differed, so they are compared here.
        let copies = copies_table(&mut a, "docs");
        let stored = format!(
            "SELECT count(*), bit_xor(ring_store.hash_bytes(versions, uuid_hash_extended(id, 0))),
                    md5(string_agg(copy::text, '' ORDER BY id)) FROM {copies} copy"
        );
        let expected = a.show(&stored);
        assert_on_each_node(&cluster, &stored, &expected);
        assert_on_each_node(&cluster, "SELECT ring.repair()", "0");

        for (damaged, repairer) in [("a", "b"), ("b", "a")] {
            cluster.session(damaged).run(&format!("DELETE FROM {copies} WHERE number(id) > 590"));
            assert_eq!(cluster.session(repairer).show("SELECT ring.repair('docs')"), "10");
            assert_on_each_node(&cluster, &stored, &expected);
        }
        assert_eq!(cluster.session("b").show("SELECT ring.purge('docs')"), "4");
        await_good_health(&mut a);
    }

    #[test]
    fn an_index_that_either_version_declares_is_built_and_used_by_both() {
        let cluster = mixed(4);
        let indexes = [
            ("(((doc->>'n')::int))", "(doc->>'n')::int = 77"),
            ("USING gin (doc jsonb_path_ops)", r#"doc @> '{"price": 7.7}'"#),
            (
                "((doc #>> '{at,x}') text_pattern_ops) WHERE doc ? 'at'",
                "doc #>> '{at,x}' = '3' AND doc ? 'at'",
            ),
            ("((doc['name']) DESC NULLS LAST)", "doc['name'] = to_jsonb('é ' || md5('5'))"),
        ];
        for (number, (definition, filter)) in indexes.into_iter().enumerate() {
            let [mut first, mut second] =
                [["a", "b"], ["b", "a"]][number % 2].map(|name| cluster.session(name));
            let declare =
                format!("SELECT ring.create_index('docs', 'i{number}', $d${definition}$d$)");
            let job = first.show(&declare);
            assert_eq!(
                first.show(&format!("SELECT ring.await_job({job}, '1 minute')")),
                "t",
                "{definition}"
            );
            // Each version prints the definition itself, and must take it for the same.
            assert_eq!(second.show(&declare), job, "{definition}");

            for mut node in everywhere(&cluster) {
                let query = format!("SELECT id FROM docs WHERE {filter} ORDER BY id");
                assert_answers_as_a_table(&mut node, &query);
                let scans = format!(
                    "SELECT idx_scan > 0 FROM pg_stat_all_indexes WHERE indexrelname LIKE 'index\\_%\\_{job}'"
                );
                node.run("SELECT pg_stat_force_next_flush()");
                node.comes_to_show(&scans, "t");
            }
        }
    }

    #[test]
    fn an_index_that_the_older_version_cannot_build_says_so_and_holds_up_no_write() {
        let cluster = mixed(4);
        let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
        let path = r#"'$.name.string() == "x"'"#;
        let parse = format!("SELECT {path}::jsonpath");
        assert!(a.try_show(&parse).is_err(), "this test needs versions from before and after 17.0");

        let job =
            b.show(&format!("SELECT ring.create_index('docs', 'new', $d$((doc @@ {path}))$d$)"));
        let progress = format!(
            "SELECT state, done, total, detail LIKE '%of jsonpath input%' FROM ring.jobs WHERE id = {job}"
        );
        b.comes_to_show(&progress, "running|2|4|t");
        a.at("all").run(r#"SELECT ring.put('docs', u(1000), '{"name": "x"}')"#);
        assert_eq!(
            b.at("all").show("SELECT number(id) FROM docs WHERE doc->>'name' = 'x'"),
            "1000"
        );
        assert_eq!(b.show(&format!("SELECT ring.cancel_job({job})")), "t");
        await_good_health(&mut a);
    }
}
