use pgrx_tests::Cluster;

use crate::sql::{ID, Sql, single_node};

const LIMIT: usize = 16 << 20;

/// An expression for a document whose text has exactly this many bytes.
fn document_of(bytes: usize) -> String {
    format!("jsonb_build_object('a', repeat('x', {}))", bytes - r#"{"a": ""}"#.len())
}

fn nested(levels: usize) -> String {
    format!(r#"(repeat('{{"a":', {levels}) || '1' || repeat('}}', {levels}))::jsonb"#)
}

#[test]
fn what_is_not_a_document_is_refused_and_changes_nothing() {
    let (_cluster, mut a) = single_node();
    a.run(&format!(r#"SELECT ring.put('docs', '{ID}', '{{"kept": true}}')"#));
    let many_digits = "(SELECT jsonb_object_agg(n, 1e131071) FROM generate_series(1, 20000) n)";
    for (value, sqlstate, cause) in [
        ("'[]'", "22023", "of type array"),
        ("'1'", "22023", "of type number"),
        ("'null'", "22023", "of type null"),
        ("NULL", "22023", "must not be null"),
        (&document_of(LIMIT + 1), "54000", "16 MB"),
        ("jsonb_build_object('a', repeat(chr(1), 3000000))", "54000", "16 MB"),
        (many_digits, "54000", "16 MB"),
        (&nested(501), "54000", "500 levels"),
    ] {
        a.refuses(&format!("SELECT ring.put('docs', {value})"), sqlstate, cause);
        a.refuses(&format!("SELECT ring.put('docs', '{ID}', {value})"), sqlstate, cause);
        a.refuses(&format!("SELECT ring.patch('docs', '{ID}', {value})"), sqlstate, cause);
    }
    for (call, cause) in [
        ("put(NULL, '{}')", "collection must not be null"),
        ("put('docs', NULL, '{}')", "id must not be null"),
        ("delete('docs', NULL)", "id must not be null"),
        ("patch('docs', NULL)", "id must not be null"),
        (&format!("patch('docs', '{ID}', unset => '{{NULL}}')"), "must not be null"),
        (&format!(r#"patch('docs', '{ID}', '{{"kept": 1}}', '{{kept}}')"#), "both set and unset"),
        ("await_sync('-1 second')", "negative"),
    ] {
        a.refuses(&format!("SELECT ring.{call}"), "22023", cause);
    }
    assert_eq!(a.show("SELECT doc FROM ring.local('docs')"), r#"{"kept": true}"#);
}

#[test]
fn a_document_at_the_limits_is_stored_but_cannot_be_patched_past_them() {
    let (_cluster, mut a) = single_node();
    for value in [nested(500), document_of(LIMIT)] {
        a.run(&format!("SELECT ring.put('docs', '{ID}', {value})"));
        assert_eq!(a.show(&format!("SELECT ring.get('docs', '{ID}') = {value}")), "t");
    }
    a.refuses(
        &format!(r#"SELECT ring.patch('docs', '{ID}', '{{"b": 1}}')"#),
        "54000",
        "16777224 bytes",
    );
    a.run(&format!(r#"SELECT ring.patch('docs', '{ID}', '{{"b": 1}}', unset => '{{a}}')"#));
    assert_eq!(a.show("SELECT doc FROM docs"), r#"{"b": 1}"#);
}

#[test]
fn an_unknown_collection_is_named() {
    let (_cluster, mut a) = single_node();
    a.run("CREATE TABLE plain (id uuid, doc jsonb)");
    a.run("CREATE TABLE imitation (id uuid, doc jsonb, expires_at timestamptz) USING ring");
    a.refuses("SELECT ring.put('nothing', '{}')", "42P01", "nothing");
    a.refuses("SELECT ring.put('plain', '{}')", "22023", r#""public.plain" is not a collection"#);
    a.refuses("SELECT ring.local(1)", "22023", "is not a collection");
    a.refuses("SELECT * FROM imitation", "22023", "is not a collection");
    a.refuses(
        "SELECT ring.drop_collection('nothing')",
        "22023",
        r#""public.nothing" does not exist"#,
    );
    a.refuses("SELECT ring.drop_collection('plain')", "22023", "does not exist");
    assert_eq!(a.show("SELECT count(*) FROM plain"), "0");
}

#[test]
fn unknown_levels_and_misspelt_settings_are_errors() {
    let (_cluster, mut a) = single_node();
    a.refuses(
        "SET ring.write_consistency = 'most'",
        "22023",
        "any, one, two, three, quorum, local_one, local_quorum, each_quorum, all",
    );
    a.refuses("SET ring.read_consistency = 'any'", "22023", "ring.read_consistency");
    a.refuses("SET ring.read_consistancy = 'one'", "42602", "ring.read_consistancy");
    assert_eq!(
        a.show("SHOW ring.read_consistency; SHOW ring.write_consistency; SHOW ring.timeout"),
        "quorum, quorum, 5s"
    );

    a.run("SET ring.write_consistency = 'two'");
    a.refuses("SELECT ring.put('docs', '{}')", "53000", "needs 2 nodes, and only 1 hold a copy");
    assert_eq!(a.show("SELECT count(*) FROM ring.local('docs')"), "0");
}

#[test]
fn what_last_write_wins_cannot_honour_is_refused() {
    let cluster = Cluster::builder(1).setting("max_prepared_transactions", "1").start();
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs')");
    let put = "SELECT ring.put('docs', '{}')";
    for (history, sqlstate, cause) in [
        (format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {put}"), "0A000", "REPEATABLE READ"),
        (format!("BEGIN ISOLATION LEVEL SERIALIZABLE; {put}"), "0A000", "SERIALIZABLE"),
        (format!("BEGIN; {put}; PREPARE TRANSACTION 't'"), "0A000", "PREPARE"),
        (format!("BEGIN READ ONLY; {put}"), "25006", "ring.put"),
    ] {
        a.refuses(&history, sqlstate, cause);
        a.run("ROLLBACK");
    }
    assert_eq!(a.show("SELECT count(*) FROM ring.local('docs')"), "0");
}

#[test]
fn without_preloading_the_extension_says_so() {
    let cluster = Cluster::builder(1).without_preload().start();
    let mut a = cluster.client("a");
    for _ in 0..2 {
        a.refuses("CREATE EXTENSION pg_ring", "55000", "shared_preload_libraries");
    }
    assert_eq!(a.show("SELECT to_regnamespace('ring'), to_regrole('ring_peer')"), "null|null");
}

#[test]
fn unsetting_fields_cannot_grow_a_document_without_limit() {
    let (_cluster, mut a) = single_node();
    let unset = |prefix| {
        format!(
            "SELECT ring.patch('docs', '{ID}', unset => ARRAY(SELECT '{prefix}' || generate_series(1, 40000)))"
        )
    };
    let put = format!("SELECT ring.put('docs', '{ID}', '{{}}')");
    a.run(&put);
    a.run(&unset("a"));
    a.refuses(&unset("b"), "54000", "ring.put");
    a.run(&unset("a"));
    a.run(&put);
    a.run(&unset("b"));
}
