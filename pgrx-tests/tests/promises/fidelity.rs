//! A document comes back as plain `jsonb` would return it, whichever way it travelled.
//!
//! Documents are compared as the server's text, and never parsed here.

use std::fs;

use pgrx_tests::{Cluster, Session, sql_id, test_data};

use crate::support::{await_sync, reconnect, sessions, three_nodes};

const SCAN: &str = "docs";
const LOCAL: &str = "ring.local('docs')";
const GET: &str = "(SELECT id, ring.get('docs', id) AS doc FROM given) AS got";
const COPIES: &str =
    "(SELECT DISTINCT id, copy.doc::text FROM given, ring.copies('docs', id) AS copy) AS copies";

fn texts(session: &mut Session, source: &str) -> Vec<Option<String>> {
    let rows = session.query(&format!("SELECT doc::text FROM {source} ORDER BY id"), &[]);
    rows.unwrap().iter().map(|row| row.get(0)).collect()
}

/// `plain` is an expression over the `doc` that was given.
#[track_caller]
fn assert_reads(session: &mut Session, source: &str, plain: &str) {
    let expected = texts(session, &format!("(SELECT id, {plain} AS doc FROM given) AS plain"));
    let actual = texts(session, source);
    assert_eq!(actual.len(), expected.len(), "from {source}");
    for (actual, expected) in actual.iter().zip(&expected) {
        assert_eq!(actual, expected, "from {source}");
    }
}

fn assert_unchanged_on_every_path(cluster: &Cluster, documents: &[String]) {
    let [mut a, mut b, mut c] = sessions(cluster, ["a", "b", "c"]);
    let load = format!(
        "CREATE TABLE given AS SELECT {} AS id, doc::jsonb
         FROM unnest($1::text[]) WITH ORDINALITY AS input (doc, n)",
        sql_id("n")
    );
    for session in [&mut a, &mut b, &mut c] {
        session.execute(&load, &[&documents]).unwrap();
    }

    // Pending in a transaction, and then sent straight to each replica.
    a.at("all").run("BEGIN; SELECT ring.put('docs', id, doc) FROM given");
    assert_reads(&mut a, GET, "doc");
    assert_reads(&mut a, SCAN, "doc");
    a.run("COMMIT");
    for source in [GET, SCAN, LOCAL, COPIES] {
        assert_reads(&mut b, source, "doc");
    }

    // As the fields of a patch, which reaches c as a hint.
    a.run("SELECT ring.put('docs', id, '{}') FROM given");
    cluster.cut("a", "c");
    a.at("quorum").run("SELECT ring.patch('docs', id, doc) FROM given");
    assert_reads(&mut b, LOCAL, "doc");
    reconnect(cluster);
    await_sync(cluster);
    assert_reads(&mut c, LOCAL, "doc");

    // Beside a patch, merged and repaired by a get. Without b, the repair has to wait for c.
    cluster.cut("a", "c");
    cluster.cut("c", "b");
    a.run("SELECT ring.patch('docs', id, jsonb_build_object('again', doc)) FROM given");
    for source in [GET, LOCAL] {
        assert_reads(&mut c, source, "doc || jsonb_build_object('again', doc)");
    }

    // Repaired by a scan.
    a.run("SELECT ring.put('docs', id, doc) FROM given");
    for source in [SCAN, LOCAL] {
        assert_reads(&mut c, source, "doc");
    }
}

fn as_field(value: &str) -> String {
    format!("{{\"value\": {value}}}")
}

#[test]
fn every_digit_survives_at_every_depth() {
    let sixty_digits = "123456789012345678901234567890.123456789012345678901234567890";
    let numbers = ["1e400", "-1e-400", sixty_digits, "1.10", "-0.0", "18446744073709551616"];
    let deep_objects = format!("{}{sixty_digits}{}", "{\"a\": ".repeat(200), "}".repeat(200));
    let deep_arrays = format!("{}1e400{}", "[".repeat(200), "]".repeat(200));

    let mut documents: Vec<String> = numbers.into_iter().map(as_field).collect();
    documents.extend([
        as_field(&deep_arrays),
        deep_objects,
        r#"{"": null, "\"": "}", "\\": "\\", ", ": ": ", "\n\u0001": [{}], "é𝄞": "\u2028"}"#.into(),
        r#"{"bb": 1, "a": 2, "c": 3, "a": 4}"#.into(),
    ]);
    assert_unchanged_on_every_path(&three_nodes(), &documents);
}

#[test]
fn whatever_jsonb_accepts_of_the_json_test_suite_survives() {
    let folder = test_data("json-test-suite");
    let cluster = three_nodes();
    let mut a = cluster.session("a");

    let mut documents = Vec::new();
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension().is_some_and(|suffix| suffix == "json")) {
        let Ok(text) = String::from_utf8(fs::read(path).unwrap()) else { continue };
        let Ok(row) = a.query_one("SELECT jsonb_typeof($1::text::jsonb)", &[&text]) else {
            continue;
        };
        documents.push(as_field(&text));
        // At the top level, an object's keys are fields that merging has to tell apart.
        if row.get::<_, &str>(0) == "object" {
            documents.push(text);
        }
    }
    assert!(!documents.is_empty());
    assert_unchanged_on_every_path(&cluster, &documents);
}
