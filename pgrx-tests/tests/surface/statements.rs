use std::io::Write;

use pgrx_tests::tending::await_sync;
use pgrx_tests::{Cluster, assert_sqlstate};

use crate::sql::{ID, Sql, on_both, single_node};

const ALL: &str = "SELECT doc FROM docs ORDER BY doc::text";

#[test]
fn insert_update_and_delete_return_and_count_their_rows() {
    let (_cluster, mut a) = single_node();
    let id = a.show(r#"INSERT INTO docs (doc) VALUES ('{"n": 1}') RETURNING id"#);
    assert_eq!(a.show(&format!("SELECT ring.get('docs', '{id}')")), r#"{"n": 1}"#);
    assert_eq!(
        a.show(&format!(r#"INSERT INTO docs VALUES ('{ID}', '{{"n": 2}}') RETURNING *"#)),
        format!(r#"{ID}|{{"n": 2}}|null"#)
    );

    let update =
        r#"UPDATE docs SET doc = doc - 'n' || '{"m": 1}' WHERE doc->>'n' = '2' RETURNING id, doc"#;
    assert_eq!(a.show(update), format!(r#"{ID}|{{"m": 1}}"#));
    assert_eq!(a.execute("UPDATE docs SET doc['k'] = '0'", &[]).unwrap(), 2);
    assert_eq!(a.execute("UPDATE docs SET doc = doc", &[]).unwrap(), 2);
    assert_eq!(
        a.show("DELETE FROM docs WHERE doc ? 'm' RETURNING id, doc"),
        format!(r#"{ID}|{{"k": 0, "m": 1}}"#)
    );
    assert_eq!(a.show(ALL), r#"{"k": 0, "n": 1}"#);
    assert_eq!(a.execute("DELETE FROM docs", &[]).unwrap(), 1);
    assert_eq!(a.show(ALL), "");
}

#[test]
fn update_writes_only_the_fields_that_it_changed() {
    let cluster = Cluster::start(3);
    let (mut a, mut b) = (cluster.client("a"), cluster.client("b"));
    a.run("SELECT ring.create_collection('docs')");
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"x": 0, "y": 0, "z": 0}')"#);
    await_sync(&mut cluster.session("a"));
    // At this level it takes no lock, so the other writer gets in between.
    a.run("BEGIN; SET LOCAL ring.write_consistency = one; UPDATE docs SET doc['x'] = '1'");
    b.run(r#"UPDATE docs SET doc = doc - 'z' || '{"y": 2}'"#);
    a.run("COMMIT");
    await_sync(&mut cluster.session("a"));
    assert_eq!(cluster.client("c").show(ALL), r#"{"x": 1, "y": 2}"#);
}

#[test]
fn a_join_changes_each_row_once_and_a_statement_never_reads_its_own_output() {
    let (_cluster, mut a) = single_node();
    a.run(
        "INSERT INTO docs (doc) SELECT jsonb_build_object('n', n) FROM generate_series(1, 1500) n",
    );
    a.run("BEGIN");
    assert_eq!(a.execute("INSERT INTO docs (doc) SELECT doc FROM docs", &[]).unwrap(), 1500);
    let update =
        "UPDATE docs SET doc['n'] = to_jsonb((doc->'n')::int + 1) FROM generate_series(1, 3) copy";
    assert_eq!(a.execute(update, &[]).unwrap(), 3000);
    let delete = "DELETE FROM docs USING generate_series(1, 3) copy WHERE (doc->'n')::int > 3";
    assert_eq!(a.execute(delete, &[]).unwrap(), 2996);
    a.run("COMMIT");
    assert_eq!(a.show("SELECT doc->'n' FROM docs ORDER BY 1"), "2, 2, 3, 3");
}

#[test]
fn only_a_volatile_function_sees_the_writes_of_its_calling_statement() {
    let counter = |kind| {
        format!(
            "CREATE FUNCTION {kind}_count(int) RETURNS bigint {kind} LANGUAGE plpgsql
             AS 'BEGIN RETURN (SELECT count(*) FROM t); END'"
        )
    };
    let insert = |counts| {
        format!(
            "INSERT INTO t (doc) SELECT jsonb_build_object('saw', ARRAY[{counts}])
             FROM generate_series(1, 2) n RETURNING doc->'saw'"
        )
    };
    let (stable, both) = (insert("stable_count(n)"), insert("volatile_count(n), stable_count(n)"));
    let shown = on_both(&[
        &counter("stable"),
        &counter("volatile"),
        "BEGIN",
        &stable,
        "SAVEPOINT s",
        &both,
        &stable,
        "ROLLBACK TO s",
        &stable,
        "DELETE FROM t RETURNING stable_count(0)",
        "SELECT stable_count(0)",
        "COMMIT",
    ]);
    assert_eq!(shown, ["[0], [0]", "[2, 2], [3, 2]", "[4], [4]", "[2], [2]", "4, 4, 4, 4", "0"]);
}

#[test]
fn a_scan_by_function_sees_earlier_statements_and_not_its_own() {
    let (_cluster, mut a) = single_node();
    a.run("BEGIN; SELECT ring.put('docs', '{}')");
    let copy = "INSERT INTO docs (doc) SELECT doc FROM generate_series(1, 3) n, ring.scan('docs', n / n, 1)";
    assert_eq!(a.execute(copy, &[]).unwrap(), 3);
    assert_eq!(a.show("SELECT count(*) FROM ring.scan('docs', 1, 1)"), "4");
}

#[test]
fn of_two_parts_of_a_statement_only_the_first_changes_a_row() {
    let update = "UPDATE t SET doc['x'] = '1' WHERE doc->'n' = '1' RETURNING 1";
    let counts = |second| {
        format!(
            "WITH one AS ({update}), two AS ({second} RETURNING 1)
             SELECT (SELECT count(*) FROM one), (SELECT count(*) FROM two)"
        )
    };
    let all = "SELECT doc FROM t ORDER BY doc->'n'";
    let shown = on_both(&[
        r#"INSERT INTO t (doc) VALUES ('{"n": 1}'), ('{"n": 2}')"#,
        &counts("UPDATE t SET doc['y'] = '1'"),
        all,
        &counts("DELETE FROM t"),
        all,
    ]);
    let kept = r#"{"n": 1, "x": 1}"#;
    assert_eq!(shown, ["1|1", &format!(r#"{kept}, {{"n": 2, "y": 1}}"#), "1|1", kept]);
}

#[test]
fn an_id_that_exists_fails_is_skipped_or_is_replaced() {
    let (_cluster, mut a) = single_node();
    let rows = |range: &str, doc: &str| {
        format!("SELECT md5(n::text)::uuid, '{doc}' FROM generate_series({range}) n")
    };
    a.run(&format!("INSERT INTO docs {}", rows("700, 800", "{}")));
    a.refuses(&format!("INSERT INTO docs {}", rows("1, 700", "{}")), "23505", "already exists");
    a.refuses(&format!("INSERT INTO docs VALUES ('{ID}', '{{}}'), ('{ID}', '{{}}')"), "23505", ID);

    let new = r#"{"new": 1}"#;
    let skipping = format!(
        "INSERT INTO docs {}, generate_series(1, 2) ON CONFLICT DO NOTHING",
        rows("1, 1200", new)
    );
    assert_eq!(a.execute(&skipping, &[]).unwrap(), 1099);
    let returning = format!(
        "INSERT INTO docs {} ON CONFLICT DO NOTHING RETURNING doc",
        rows("1200, 1201", new)
    );
    assert_eq!(a.show(returning.as_str()), new);
    assert_eq!(a.show("SELECT count(*), count(doc->'new') FROM docs"), "1201|1100");

    a.run(&format!("BEGIN; DELETE FROM docs; INSERT INTO docs {}; COMMIT", rows("1, 1", "{}")));
    assert_eq!(a.show(ALL), "{}");

    a.run("SELECT ring.create_collection('latest', on_duplicate => 'replace')");
    a.run(&format!("INSERT INTO latest {}", rows("1, 1", "{}")));
    a.run(&format!("INSERT INTO latest {}", rows("1, 1", new)));
    a.run(&format!("INSERT INTO latest {} ON CONFLICT DO NOTHING", rows("1, 1", "{}")));
    assert_eq!(a.show("SELECT doc FROM latest"), new);
}

#[test]
fn copy_loads_all_rows_or_none() {
    let (_cluster, mut a) = single_node();
    let mut copy = |columns: &str, data: &str| {
        let mut writer = a.copy_in(&format!("COPY docs {columns} FROM STDIN")).unwrap();
        writer.write_all(data.as_bytes()).unwrap();
        writer.finish()
    };
    assert_eq!(copy("(doc)", &"{}\n".repeat(2000)).unwrap(), 2000);
    assert_eq!(copy("(id, doc)", &format!("{ID}\t{{}}\n")).unwrap(), 1);
    assert_sqlstate(copy("(id, doc)", &format!("\\N\t{{}}\n{ID}\t{{}}\n")), "23505");
    assert_sqlstate(copy("(doc)", "{}\n[]\n"), "22023");
    assert_eq!(a.show("SELECT count(*) FROM docs"), "2001");
}

#[test]
fn what_a_collection_cannot_honour_is_refused() {
    let (_cluster, mut a) = single_node();
    a.run("INSERT INTO docs (doc) VALUES ('{}')");
    for (statement, sqlstate, cause) in [
        ("UPDATE docs SET id = ring.new_id()", "0A000", "id cannot be changed"),
        ("DELETE FROM docs WHERE ctid IN (SELECT ctid FROM docs LIMIT 1)", "0A000", "no ctid"),
        ("SELECT xmin FROM docs", "0A000", "by its id"),
        ("UPDATE docs SET doc = NULL", "22023", "must not be null"),
        ("INSERT INTO docs (doc) VALUES ('1')", "22023", "JSON object"),
        ("BEGIN ISOLATION LEVEL REPEATABLE READ; DELETE FROM docs", "0A000", "REPEATABLE READ"),
        ("SELECT ring.create_collection('brief', dc_replicas => '{}')", "22023", "dc_replicas"),
    ] {
        a.refuses(statement, sqlstate, cause);
        a.run("ROLLBACK");
    }
    assert_eq!(a.show(ALL), "{}");
}

#[test]
fn truncate_empties_every_node_and_keeps_views_and_grants() {
    let cluster = Cluster::start(3);
    let (mut a, mut b) = (cluster.client("a"), cluster.client("b"));
    a.run("SELECT ring.create_collection('docs')");
    b.run("CREATE VIEW counted AS SELECT count(*) FROM docs; CREATE ROLE app; GRANT SELECT ON docs TO app");
    a.run("INSERT INTO docs (doc) SELECT '{}' FROM generate_series(1, 100)");
    cluster.kill("c");
    a.run("INSERT INTO docs (doc) VALUES ('{}')");
    a.run("TRUNCATE docs");
    b.run("TRUNCATE docs");
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"new": 1}')"#);
    assert_eq!(b.show("SELECT * FROM counted; SET ROLE app; SELECT count(*) FROM docs"), "1, 1");

    cluster.start_node("c");
    assert_eq!(a.show("SELECT ring.await_sync()"), "t");
    assert_eq!(cluster.client("c").show("SELECT doc FROM ring.local('docs')"), r#"{"new": 1}"#);
}

#[test]
fn the_parts_of_a_scan_are_disjoint_and_complete() {
    let (_cluster, mut a) = single_node();
    a.run("INSERT INTO docs (doc) SELECT '{}' FROM generate_series(1, 3000)");
    for (parts, count) in [("1, 1", 1), ("1, 7", 7), ("0, 6", 7)] {
        let scan = format!(
            "SELECT count(*), count(DISTINCT id), count(DISTINCT part) FROM generate_series({parts}) part, ring.scan('docs', part, {count})"
        );
        assert_eq!(a.show(&scan), format!("3000|3000|{count}"));
    }
    a.refuses("SELECT * FROM ring.scan('docs', 8, 7)", "22023", "no part 8 of 7");
}
