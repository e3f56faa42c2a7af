//! Where no node stores all, replicas with leases each answer a query for their share of the slots.

use pgrx_tests::tending::{await_lease_on, await_sync, everywhere, start, untended};
use pgrx_tests::{Cluster, eventually};
use postgres::Client;

use crate::sql::Sql;

const FILL: &str = "SELECT md5(n::text)::uuid, jsonb_build_object('n', n, 'kind', n % 7,
    'email', 'User' || n || '@example.org', 'text', 'tracks about number' || n % 500)
    FROM generate_series(1, 2000) n";
const KIND: &str = "(doc->>'kind')::int";
const N: &str = "(doc->>'n')::int";

/// `a` also has the table `twin`, with the same rows.
fn spread() -> Cluster {
    let cluster = start(untended(4), &["docs"]);
    let mut a = cluster.session("a");
    a.run(&format!("INSERT INTO docs (id, doc) {FILL}; CREATE TABLE twin (id, doc) AS {FILL}"));
    for (name, definition) in [
        ("by_email", "(lower(doc->>'email'))".to_owned()),
        ("by_words", "USING gin (to_tsvector('english', doc->>'text'))".to_owned()),
        ("by_kind", format!("(({KIND}), ({N}) DESC)")),
    ] {
        a.run(&format!(
            "SELECT ring.await_job(ring.create_index('docs', '{name}', $d${definition}$d$))"
        ));
    }
    await_sync(&mut a);
    everywhere(&cluster).for_each(|mut node| await_lease_on(&mut node, "docs"));
    cluster
}

fn is_by_excerpts(client: &mut Client, query: &str) -> bool {
    client.show(&format!("EXPLAIN ANALYZE {query}")).contains("Answered by Excerpts")
}

#[track_caller]
fn assert_like_twin(client: &mut Client, query: &str) {
    assert_eq!(client.show(query), client.show(&query.replace("docs", "twin")), "{query}");
}

#[test]
fn only_the_rows_that_a_query_wants_travel() {
    let cluster = spread();
    let mut a = cluster.session("a");
    let mut bytes_for = |query: &str| {
        let before = cluster.bytes_between_nodes();
        assert_like_twin(&mut a, query);
        cluster.bytes_between_nodes() - before
    };
    let whole = bytes_for("SELECT max(md5(doc::text)) FROM docs");
    for query in [
        "SELECT id, doc FROM docs ORDER BY id LIMIT 5".to_owned(),
        "SELECT id FROM docs WHERE id > md5('7')::uuid ORDER BY id DESC LIMIT 5 OFFSET 3".into(),
        format!("SELECT {N} FROM docs ORDER BY {KIND}, {N} DESC LIMIT 5"),
        format!("SELECT {N} FROM docs WHERE {KIND} > {N} OR {N} = {KIND} ORDER BY 1"),
        format!(
            "SELECT {KIND}, count(*), avg({N}), max(upper(doc->>'email')) FROM docs GROUP BY 1 ORDER BY 1"
        ),
        "SELECT count(*) FROM (SELECT doc FROM docs LIMIT 3) few".into(),
        "SELECT doc FROM docs WHERE lower(doc->>'email') = 'user7@example.org'".into(),
        format!(
            "SELECT sum({N}) FROM docs WHERE to_tsvector('english', doc->>'text') @@ 'track & number3'"
        ),
    ] {
        eventually(&query, || {
            is_by_excerpts(&mut cluster.session("a"), &query) && bytes_for(&query) < whole / 4
        });
    }
}

#[test]
fn the_scan_takes_over_where_an_excerpt_would_be_wrong() {
    let cluster = spread();
    let mut a = cluster.session("a");
    let first = format!("SELECT {N} FROM docs WHERE doc->>'kind' = '1' ORDER BY {N} LIMIT 3");
    let in_both = |a: &mut Client, change: &str| {
        a.run(&format!("{change}; {}", change.replace("docs", "twin")));
    };
    let await_excerpts =
        |a: &mut Client| eventually("excerpts answer", || is_by_excerpts(a, &first));
    await_excerpts(&mut a);
    for query in [
        format!("SELECT {KIND} FROM docs ORDER BY 1 FETCH FIRST 2 ROWS WITH TIES"),
        format!("SELECT {N} FROM docs WHERE {N} % 400 = 0 ORDER BY 1 LIMIT 3"),
        format!("SELECT {N} FROM docs ORDER BY {KIND}, -{N} LIMIT 3"),
    ] {
        assert_like_twin(&mut a, &query);
    }
    for before in [
        "SET LOCAL ring.read_leases = off",
        "SET LOCAL ring.read_consistency = 'all'",
        "SELECT FROM docs WHERE id = md5('1')::uuid FOR SHARE",
        r#"SELECT ring.put('docs', '{"kind": 2, "n": -1}')"#,
    ] {
        a.run(&format!("BEGIN; {before}"));
        assert!(!is_by_excerpts(&mut a, &first), "{before}");
        assert_like_twin(&mut a, &first);
        a.run("ROLLBACK");
    }

    // An index throws on this one, and so does the aggregate.
    let (id, odd) = ("md5('odd')::uuid", r#"'{"kind": "many", "n": 0, "email": "Odd"}'"#);
    in_both(&mut a, &format!("INSERT INTO docs (id, doc) VALUES ({id}, {odd})"));
    assert_eq!(a.show("SELECT doc->'n' FROM docs WHERE lower(doc->>'email') = 'odd'"), "0");
    a.refuses(&format!("SELECT sum({KIND}) FROM docs"), "22P02", "many");
    in_both(&mut a, &format!("DELETE FROM docs WHERE id IN ({id}, md5('1')::uuid)"));
    a.run("UPDATE docs SET expires_at = now() + '50 ms' WHERE doc->>'n' = '8'");
    a.run("DELETE FROM twin WHERE doc->>'n' = '8'; SELECT pg_sleep(0.05)");
    await_excerpts(&mut a);
    assert_like_twin(&mut a, &first);

    // This node's configuration decides, also for the other replicas' rows.
    let stopped = "SELECT count(*) FROM docs WHERE to_tsvector('english', doc->>'text') @@ 'about'";
    assert_eq!(a.show(stopped), "0");
    a.run("SELECT ring.drop_index('docs', 'by_words')");
    a.run("ALTER TEXT SEARCH CONFIGURATION english ALTER MAPPING FOR asciiword WITH simple");
    assert_eq!(a.show(stopped), "1998");

    for node in ["b", "c", "d"] {
        cluster.freeze(node);
        assert_like_twin(&mut a, &first);
        cluster.thaw(node);
        cluster.await_contact(&cluster.names());
    }
}
