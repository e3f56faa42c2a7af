//! A scan answers as a plain table would, whatever its replicas have missed.
//!
//! A scan also repairs them, so each statement meets differences that none has read before.

use pgrx_tests::{Cluster, Id, Session, eventually_eq, sql_id};
use serde_json::json;

use crate::support::{assert_same, documents, fill, nodes, sessions, three_nodes};

/// Three nodes, and a collection for each of this many cases.
fn with_collections(cases: usize) -> (Cluster, Vec<String>) {
    let cluster = nodes(3).start();
    let names: Vec<String> = (0..cases).map(|case| format!("docs_{case}")).collect();
    names.iter().for_each(|name| cluster.create_collection(name, 3));
    (cluster, names)
}

#[track_caller]
fn numbers(session: &mut Session, query: &str) -> Vec<i32> {
    session.value(&format!("SELECT ARRAY({query})"))
}

#[test]
fn a_filter_does_not_match_what_only_a_stale_replica_holds() {
    stale_matches_are_not_returned(&[]);
}

#[test]
fn an_index_does_not_match_what_only_a_stale_replica_holds() {
    stale_matches_are_not_returned(&["((doc->>'state'))", "USING gin (doc)"]);
}

fn stale_matches_are_not_returned(indexes: &[&str]) {
    const STATEMENTS: [&str; 4] = [
        "SELECT FROM {c} WHERE doc->>'state' = 'open'",
        r#"SELECT FROM {c} WHERE doc @> '{"state": "open"}'"#,
        r#"UPDATE {c} SET doc = doc || '{"touched": true}' WHERE doc->>'state' = 'open'"#,
        "DELETE FROM {c} WHERE doc->>'state' = 'open'",
    ];
    let cases: Vec<_> = STATEMENTS.iter().flat_map(|sql| [("b", sql), ("c", sql)]).collect();
    let (cluster, collections) = with_collections(cases.len());
    for name in &collections {
        for (number, definition) in indexes.iter().enumerate() {
            cluster
                .session("a")
                .run(&format!("SELECT ring.create_index('{name}', 'i{number}', $${definition}$$)"));
        }
    }
    assert!(cluster.session("a").value::<bool>(
        "SELECT count(*) = 0 FROM ring.jobs WHERE NOT ring.await_job(id, '1 minute')"
    ));
    let (open, closed) = (json!({"state": "open"}), json!({"state": "closed"}));
    for name in &collections {
        let mut a = cluster.session("a").on(name);
        (1..=3).for_each(|id| a.at("all").put(id, open.clone()).unwrap());
    }

    cluster.refuse("a", "c");
    for name in &collections {
        let mut a = cluster.session("a").on(name);
        a.put(1, closed.clone()).unwrap();
        a.patch(2, closed.clone()).unwrap();
        a.delete(3).unwrap();
    }
    cluster.stop("a");

    for ((coordinator, sql), name) in cases.into_iter().zip(&collections) {
        let stale = cluster.session("c").on(name).local();
        assert_eq!(stale, documents([1, 2, 3].map(|id| (id, open.clone()))));
        let mut session = cluster.session(coordinator).on(name);
        let rows = session.execute(&sql.replace("{c}", name), &[]).unwrap();
        assert_eq!(rows, 0, "{sql} on {coordinator}");
        assert_eq!(session.scan().unwrap(), documents([1, 2].map(|id| (id, closed.clone()))));
    }
}

#[test]
fn a_filter_finds_a_match_that_no_single_replica_holds() {
    const QUERIES: [&str; 4] = [
        "SELECT (doc->'a')::int FROM {c} WHERE doc->>'a' = '1' AND doc->>'b' = '1'",
        r#"SELECT (doc->'b')::int FROM {c} WHERE doc @> '{"a": 1, "b": 1}'"#,
        "SELECT count(*)::int FROM {c} WHERE (doc->>'a')::int = 1 AND (doc->>'b')::int = 1",
        "SELECT count(*)::int FROM {c} WHERE doc @@ '$.a + $.b == 2'",
    ];
    let (cluster, collections) = with_collections(QUERIES.len());
    for name in &collections {
        cluster.session("a").on(name).at("all").put(1, json!({"a": 0, "b": 0})).unwrap();
    }

    cluster.refuse("a", "c");
    cluster.refuse("b", "a");
    for name in &collections {
        let [mut a, mut b, mut c] = sessions(&cluster, ["a", "b", "c"]).map(|s| s.on(name));
        a.patch(1, json!({"a": 1})).unwrap();
        // At quorum it would first read from c, and so bring c the other patch.
        b.at("one").patch(1, json!({"b": 1})).unwrap();
        let second_only = documents([(1, json!({"a": 0, "b": 1}))]);
        eventually_eq("c holds the second patch only", second_only, || c.local());
        assert_eq!(a.local(), documents([(1, json!({"a": 1, "b": 0}))]));
    }
    cluster.stop("b");

    let mut c = cluster.session("c");
    for (query, name) in QUERIES.iter().zip(&collections) {
        assert_eq!(numbers(&mut c, &query.replace("{c}", name)), [1], "{query}");
    }
}

/// Each node moves a third of the best documents to the back, and a different replica misses that.
/// So whichever a replica takes to be the best, the next query must pass over.
fn order_and_limit_pass_over_stale_leaders(count: i32, padding_bytes: usize) {
    const LIMIT: i32 = 4;
    let cluster = three_nodes();
    let demoted_per_round = count / 4;
    let put = |numbers: String, rank: &str| {
        format!(
            "SELECT count(ring.put('docs', {}, jsonb_build_object(
                 'n', n, 'rank', {rank}, 'padding', repeat('x', {padding_bytes}))))
             FROM {numbers} AS n",
            sql_id("n")
        )
    };
    let mut coordinators = sessions(&cluster, ["a", "b", "c"]);
    cluster.session("a").at("all").run(&put(format!("generate_series(1, {count})"), "n"));
    for (from, to) in [("a", "b"), ("b", "c"), ("c", "a")] {
        cluster.refuse(from, to);
    }

    let mut best = 1;
    for reader in 0..coordinators.len() {
        let last = best + demoted_per_round - 1;
        for (first, writer) in (best..).zip(&mut coordinators) {
            writer.run(&put(format!("generate_series({first}, {last}, 3)"), "n + 1000000"));
        }
        best = last + 1;
        let query =
            format!("SELECT (doc->'n')::int FROM docs ORDER BY (doc->>'rank')::int LIMIT {LIMIT}");
        assert_eq!(numbers(&mut coordinators[reader], &query), Vec::from_iter(best..best + LIMIT));
    }
}

#[test]
fn order_and_limit_pass_over_more_than_a_page_of_stale_leaders() {
    order_and_limit_pass_over_stale_leaders(6400, 0);
}

#[test]
fn order_and_limit_hold_when_a_page_has_room_for_few_documents() {
    order_and_limit_pass_over_stale_leaders(24, 400_000);
}

#[test]
fn a_kept_plan_is_right_each_time() {
    let cluster = three_nodes();
    let [mut a, mut c] = sessions(&cluster, ["a", "c"]);
    fill(a.at("all"), 1..=20);
    a.at("quorum");
    cluster.refuse("a", "c");
    c.run(
        "PREPARE by_id(uuid) AS SELECT (doc->'n')::int FROM docs WHERE id = $1;
         PREPARE by_field(int) AS SELECT (doc->'n')::int FROM docs WHERE (doc->>'n')::int = $1;
         CREATE FUNCTION find(n int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
             RETURN (SELECT doc->'n' FROM docs WHERE doc @> jsonb_build_object('n', n));
         END $$",
    );

    let mut n = 100;
    for mode in ["auto", "force_generic_plan"] {
        c.run(&format!("SET plan_cache_mode = {mode}"));
        for id in 1..=20 {
            let by_id = format!("EXECUTE by_id('{id:032x}')");
            for query in [&by_id, "EXECUTE by_field({n})", "SELECT find({n})"] {
                n += 1;
                a.patch(id, json!({"n": n})).unwrap();
                assert_eq!(c.value::<i32>(&query.replace("{n}", &n.to_string())), n, "{query}");
            }
        }
    }
}

#[test]
fn a_rescan_starts_afresh_with_its_new_parameters() {
    let cluster = three_nodes();
    let [mut a, mut c] = sessions(&cluster, ["a", "c"]);
    cluster.refuse("a", "c");
    fill(&mut a, 1..=1200);

    let by_id = format!("(doc->'n')::int FROM docs WHERE id = {}", sql_id("m"));
    for (subquery, expected) in [
        ("count(*)::int FROM docs WHERE (doc->>'n')::int <= m", [3, 1200, 3, 0, 1100]),
        // This one leaves each scan unfinished.
        ("m FROM docs WHERE (doc->>'n')::int >= m LIMIT 1", [3, -1, 3, 0, 1100]),
        (&by_id, [3, -1, 3, -1, 1100]),
    ] {
        let query = format!(
            "SELECT coalesce((SELECT {subquery}), -1) FROM unnest(ARRAY[3, 5000, 3, 0, 1100]) AS m"
        );
        assert_eq!(numbers(&mut c, &query), expected, "{subquery}");
    }
}

#[test]
fn a_statement_does_not_read_its_own_output() {
    const STORED: Id = 1200;
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    fill(&mut a, 1..=STORED);
    let copy = |shift: Id| {
        format!(
            "INSERT INTO docs (id, doc) SELECT {}, jsonb_build_object('n', n)
             FROM docs, LATERAL (SELECT (doc->>'n')::int + {shift} AS n) AS shifted",
            sql_id("n")
        )
    };

    // The second does read the output of the first.
    a.run("BEGIN");
    assert_eq!(a.execute(&copy(STORED), &[]).unwrap(), STORED as u64);
    assert_eq!(a.execute(&copy(2 * STORED), &[]).unwrap(), 2 * STORED as u64);
    a.run("COMMIT");
    let expected = (1..=4 * STORED).map(|id| (id, json!({"n": id}))).collect();
    assert_same(&a.scan().unwrap(), &expected);
}

#[test]
fn a_rescan_does_not_read_the_output_of_its_statement() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    fill(&mut a, 1..=5);
    a.run(
        "INSERT INTO docs (doc)
         SELECT jsonb_build_object('n', 0, 'seen', (SELECT count(*) FROM docs WHERE (doc->>'n')::int < m))
         FROM generate_series(6, 8) AS m",
    );
    assert_eq!(numbers(&mut a, "SELECT (doc->'seen')::int FROM docs WHERE doc ? 'seen'"), [5; 3]);
}
