//! Reads beside other transactions' commits.

use crate::sql::{ID, Sql, single_node};

#[test]
fn no_way_of_reading_documents_pretends_to_a_snapshot() {
    let (_cluster, mut a) = single_node();
    a.run(&format!("SELECT ring.put('docs', '{ID}', '{{}}')"));
    a.run("CREATE VIEW all_docs AS TABLE docs; PREPARE counted AS SELECT count(*) FROM docs; EXECUTE counted");
    for level in [
        "REPEATABLE READ; SET LOCAL ring.enable_local_plans = off",
        "SERIALIZABLE READ ONLY DEFERRABLE",
    ] {
        for read in [
            "TABLE docs",
            "TABLE all_docs",
            "EXECUTE counted",
            "SELECT FROM docs WHERE id = '{id}'",
            "DECLARE rows CURSOR FOR TABLE docs; FETCH rows",
            "SELECT ring.get('docs', '{id}')",
            "SELECT ring.get_versioned('docs', '{id}')",
            "SELECT ring.version('docs', '{id}')",
            "SELECT ring.writetime('docs', '{id}')",
            "SELECT ring.copies('docs', '{id}')",
            "SELECT ring.scan('docs', 0, 1)",
            "SELECT ring.local('docs')",
            "SELECT ring.dangling('docs')",
            "SELECT ring.largest_partitions('docs')",
            "TABLE ring.sweep_log",
        ] {
            let history = format!("BEGIN ISOLATION LEVEL {level}; {}", read.replace("{id}", ID));
            a.refuses(&history, "0A000", "Use READ COMMITTED");
            a.run("ROLLBACK");
        }
    }

    // These are like PostgreSQL's own catalogs and statistics, which keep to no snapshot either.
    a.run(&format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ;
         TABLE ring.collections; TABLE ring.nodes; TABLE ring.health; TABLE ring.jobs; EXPLAIN TABLE docs; ANALYZE docs;
         SELECT ring.ready(), ring.metrics(), ring.replicas('docs', '{ID}'); COMMIT"
    ));
}

/// PostgreSQL runs the subquery again for the row's new version. 15.14 does so in another way than 15.20.
#[test]
fn a_row_that_was_updated_meanwhile_gets_its_subquerys_result() {
    let (cluster, mut a) = single_node();
    a.run("INSERT INTO docs (doc) SELECT jsonb_build_object('k', k) FROM generate_series(1, 3) k, generate_series(1, k)");
    a.run("CREATE TABLE totals (k text, n bigint); INSERT INTO totals VALUES ('1', 0)");
    let of_k = "FROM docs WHERE doc->>'k' = totals.k";
    for (assignment, expected) in [
        (format!("n = (SELECT count(*) {of_k})"), "3"),
        (format!("n = (SELECT sum((doc->>'k')::int) {of_k} GROUP BY doc->'k' HAVING count(*) > 2)"), "9"),
        (format!("n = cardinality(ARRAY(SELECT id {of_k}))"), "3"),
        ("n = cardinality(ARRAY(SELECT count(*) FROM docs WHERE doc->>'k' <= totals.k GROUP BY doc->'k'))".into(), "3"),
        ("n = (SELECT count(*) FROM docs)".into(), "6"),
        (format!("n = -1 WHERE (SELECT count(*) {of_k}) IN (1, 3)"), "-1"),
        ("n = counts.n FROM (SELECT count(*) AS n FROM docs) AS counts".into(), "6"),
    ] {
        a.run("UPDATE totals SET k = '1', n = 0");
        a.run("BEGIN; UPDATE totals SET k = '3'");
        let update = cluster.session("a").start(&format!("UPDATE totals SET {assignment}"));
        a.comes_to_show(
            "SELECT count(*) FROM pg_locks WHERE NOT granted AND transactionid = pg_current_xact_id()::xid",
            "1",
        );
        a.run("COMMIT");
        update.finish().1.unwrap();
        assert_eq!(a.show("SELECT n FROM totals"), expected, "{assignment}");
    }
}
