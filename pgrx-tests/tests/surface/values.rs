//! A query's values go to the replicas as text, before any row is read. Neither may show.

use postgres::Client;

use crate::sql::{Sql, entries_read, without_local_plans};

/// Fills `docs`, and a table `plain` alike.
fn fill(a: &mut Client, documents: &str) {
    a.run(&format!(
        "CREATE TABLE plain AS SELECT ring.new_id() AS id, doc::jsonb FROM {documents}"
    ));
    a.run("INSERT INTO docs (id, doc) TABLE plain");
}

/// Returns the rows, or else the SQLSTATE.
#[track_caller]
fn as_on_a_table(a: &mut Client, statements: &str) -> String {
    let [found, expected] = ["docs", "plain"].map(|table| {
        let rows = a.try_show(&format!("BEGIN; {}", statements.replace("{c}", table)));
        a.run("ROLLBACK; DEALLOCATE ALL");
        rows.unwrap_or_else(|error| error.code().unwrap().code().into())
    });
    assert_eq!(found, expected, "{statements}");
    found
}

fn with_parameter(type_name: &str, query: &str, value: &str) -> String {
    format!(
        "SET LOCAL plan_cache_mode = force_generic_plan; PREPARE it ({type_name}) AS {query}; EXECUTE it({value})"
    )
}

#[test]
fn a_jsonpath_that_does_not_print_back_finds_the_same_rows() {
    let (_cluster, mut a) = without_local_plans();
    fill(
        &mut a,
        r#"(VALUES ('{"n": 1, "o": {"a": 1, "b": 5}}'), ('{"n": 2, "o": {"a": 4, "b": -5}}'),
                   ('{"n": 3, "o": {"a": 2, "b": 1}}'), ('{"n": 4, "o": {"b": 1.5}}')) AS given (doc)"#,
    );
    for (path, matches) in [
        ("'$.o ? ((@.a - @.b).abs() > 2)'", "1, 2"),
        ("'$.o ? ((-@.b).floor() == -2)'", "4"),
        ("'$.o ? ((@.a * 2 + @.b).double() > 6)'", "1"),
        (r#"'$.o ? ((exists(@.a)).type() == "boolean" && @.b < 2)'"#, "2, 3, 4"),
    ] {
        let rows = "SELECT doc->'n' FROM {c} WHERE doc @? $1 ORDER BY 1";
        assert_eq!(as_on_a_table(&mut a, &rows.replace("$1", path)), matches);
        for query in [
            rows,
            "SELECT doc->'n' FROM {c} WHERE NOT doc @? $1 ORDER BY 1 LIMIT 1",
            "SELECT doc->'n' FROM {c} WHERE doc @? ANY (ARRAY[$1]::jsonpath[]) ORDER BY 1",
            "SELECT doc->'n' FROM {c} ORDER BY doc @? $1 DESC, 1 LIMIT 1",
            "SELECT count(*) FROM {c} WHERE doc @? $1",
            "SELECT doc @? $1, count(*) FROM {c} GROUP BY 1 ORDER BY 1",
            "WITH gone AS (DELETE FROM {c} WHERE doc @? $1 RETURNING doc) SELECT doc->'n' FROM gone ORDER BY 1",
        ] {
            as_on_a_table(&mut a, &query.replace("$1", path));
            as_on_a_table(&mut a, &with_parameter("jsonpath", query, path));
        }
    }
    let plan = a.show("EXPLAIN SELECT FROM docs WHERE doc @? '$.o ? (@.a - @.b.abs() > 2)'");
    assert!(plan.contains("Replica Filter"), "{plan}");
}

#[test]
fn floats_and_arrays_mean_the_same_on_replicas() {
    let (_cluster, mut a) = without_local_plans();
    fill(
        &mut a,
        "(SELECT jsonb_build_object('v', v) FROM unnest(ARRAY['5e-324', '-0', 'NaN', '-Infinity', '0.1',
             '0.10000000000000002', '1.7976931348623157e308']) AS v
          UNION ALL SELECT jsonb_build_object('s', s) FROM unnest(ARRAY['{{a}}', '{a}', 'NULL', '']) AS s) AS given (doc)",
    );
    a.run("SET extra_float_digits = -15");
    for float in ["5e-324", "0", "NaN", "-Infinity", "0.10000000000000002"] {
        let query = format!("SELECT count(*) FROM {{c}} WHERE (doc->>'v')::float8 = '{float}'");
        assert_eq!(as_on_a_table(&mut a, &query), "1");
    }
    for (query, array) in [
        ("SELECT doc FROM {c} WHERE doc->>'s' = $1::text OR doc ? 'none'", "'{{a}}'"),
        ("SELECT doc FROM {c} WHERE doc->>'s' = ANY ($1)", r#"'[3:3][1:2]={{"NULL", NULL}}'"#),
    ] {
        assert!(!as_on_a_table(&mut a, &with_parameter("text[]", query, array)).is_empty());
    }
}

#[test]
fn a_value_throws_only_if_a_row_gets_to_it() {
    let (_cluster, mut a) = without_local_plans();
    fill(
        &mut a,
        "(SELECT jsonb_build_object('k', 'some', 'n', n) FROM generate_series(1, 5) n) AS given (doc)",
    );
    a.run("CREATE TABLE inputs AS SELECT 0 AS zero, 'text' AS word");
    for (kind, outcome) in [("none", ""), ("some", "22012")] {
        for query in [
            "SELECT doc FROM {c} WHERE doc->>'k' = {k} AND (doc->>'n')::int = {v}",
            "SELECT doc FROM {c} WHERE doc->>'k' = {k} AND (doc->>'n')::int > {v} ORDER BY doc->'n' LIMIT 2",
            "SELECT count(*) FROM {c} WHERE doc->>'k' = {k} AND (doc->>'n')::int = {v} HAVING count(*) > 0",
            "SELECT count(doc->({v})) FROM {c} WHERE doc->>'k' = {k} GROUP BY doc->'n'",
            "SELECT doc FROM {c} WHERE doc->>'k' = {k} ORDER BY doc->'n'->({v}) LIMIT 1",
        ] {
            let with = |value| query.replace("{k}", &format!("'{kind}'")).replace("{v}", value);
            for statements in [
                with_parameter("int", &with("1 / $1"), "0"),
                with("(SELECT 1 / zero FROM inputs)"),
                with("1 / (SELECT zero FROM inputs)"),
                format!("SELECT each FROM inputs, LATERAL ({} OFFSET 0) AS each", with("1 / zero")),
            ] {
                assert_eq!(as_on_a_table(&mut a, &statements), outcome, "{statements}");
            }
        }
    }
    for query in [
        "SELECT count(*) FROM {c} WHERE doc ? 'none' AND id = $1::uuid",
        "SELECT count(*) FROM {c} WHERE doc ? 'k' OR (doc->>'n')::int = $1::int",
        "SELECT count(*) FROM {c} WHERE doc ? 'k' OR (doc->>'n')::int = (SELECT $1::int)",
    ] {
        assert!(as_on_a_table(&mut a, &with_parameter("text", query, "'text'")).len() == 1);
    }
    a.run("SET ring.allow_full_scan = off");
    let by_id = with_parameter("text", "SELECT FROM docs WHERE id = $1::uuid", "'text'");
    a.refuses(&by_id, "22P02", "uuid");
}

#[test]
fn a_subquerys_value_still_narrows_a_scan() {
    let cluster = pgrx_tests::Cluster::start(2);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs', replicas => 1, key => '{n}')");
    a.run("INSERT INTO docs (doc) SELECT jsonb_build_object('n', n, 'm', n, 'i', n, 's', repeat('x', 200)) FROM generate_series(1, 12000) n");
    a.run("SELECT ring.await_job(ring.create_index('docs', 'by_i', $$((doc->>'i'))$$))");
    let find = |field| format!("SELECT doc->'n' FROM docs WHERE doc->>'{field}' = (SELECT '7')");
    for field in ["n", "i"] {
        let read = entries_read(&mut a, |a| assert_eq!(a.show(&find(field)), "7"));
        assert!(read < 20, "{read} entries were read for {field}");
    }
    let mut bytes_for = |query: &str| {
        let before = cluster.bytes_between_nodes();
        assert_eq!(a.show(query), "7");
        cluster.bytes_between_nodes() - before
    };
    let (narrowed, whole) =
        (bytes_for(&find("m")), bytes_for(&find("m").replace("doc->>'m'", "btrim(doc->>'m')")));
    assert!(narrowed < whole / 2, "{narrowed} of {whole} bytes");
}
