//! Which fields an `UPDATE` writes: those that it assigns, even to the value that they have.

use pgrx_tests::Sql;

use crate::support::*;

const BEFORE: &str = r#"{"a": {"x": 1}, "b": 1}"#;
/// The earlier write of a node that is cut off.
const RIVAL: &str = r#"{"a": 9, "b": 9, "c": 9}"#;
const WON_NONE: &str = RIVAL;
const WON_A: &str = r#"{"a": {"x": 1}, "b": 9, "c": 9}"#;
const WON_B: &str = r#"{"a": 9, "b": 1, "c": 9}"#;
const WON_BOTH: &str = r#"{"a": {"x": 1}, "b": 1, "c": 9}"#;
const UNSET_C: &str = r#"{"a": 9, "b": 9}"#;

/// None changes the document. `given` is a table of one row.
const CASES: &[(&str, &str)] = &[
    ("doc['b'] = '1'", WON_B),
    ("doc['b'] = doc['b']", WON_B),
    ("doc[name] = '1' FROM given", WON_B),
    ("doc['a']['x'] = '1'", WON_A),
    ("doc['a']['x'] = '1', doc['b'] = '1'", WON_BOTH),
    (r#"doc = doc || '{"b": 1}'"#, WON_B),
    ("doc = doc || fields FROM given", WON_B),
    ("doc = doc || (SELECT fields FROM given WHERE docs.doc ? name)", WON_B),
    ("doc = doc || counted_fields()", WON_B),
    ("doc = doc || jsonb_build_object('b', counted_fields()->'b')", WON_B),
    (r#"doc = jsonb_strip_nulls(coalesce(doc, '{}') || '{"b": 1}')"#, WON_B),
    ("doc = jsonb_set(doc, '{a,x}', '1')", WON_A),
    ("doc = jsonb_set_lax(doc, ARRAY[name], '1') FROM given", WON_B),
    (r#"doc = jsonb_set(doc || '{"b": 1}', '{a,x}', '1')"#, WON_BOTH),
    ("doc = doc - 'c'", UNSET_C),
    ("doc = doc - ARRAY['c', 'd']", UNSET_C),
    ("doc = doc #- '{c}'", UNSET_C),
    // It unsets `a.y`, which the number that the rival has put in `a` does not have.
    ("doc = doc #- '{a,y}'", WON_NONE),
    (r#"doc = CASE WHEN doc ? 'b' THEN doc || '{"b": 1}' ELSE doc - 'c' END"#, WON_B),
    (r#"doc = CASE doc->>'b' WHEN '2' THEN doc || '{"b": 1}' ELSE doc - 'c' END"#, UNSET_C),
    (r#"doc = '{"a": {"x": 1}, "b": 1}'"#, WON_BOTH),
    ("doc = coalesce(whole, doc) FROM given", WON_BOTH),
    ("doc = jsonb_build_object('a', doc->'a', 'b', 1)", WON_BOTH),
    ("(doc, expires_at) = (SELECT whole, NULL::timestamptz FROM given)", WON_BOTH),
    // These only carry the fields over.
    ("doc = doc", WON_NONE),
    ("doc = coalesce(nothing, doc) FROM given", WON_NONE),
    (r#"doc = '{"b": 5}' || doc"#, WON_NONE),
    ("doc = jsonb_set(doc, '{c,x}', '1')", WON_NONE),
    ("doc = doc #- '{c,x}'", WON_NONE),
    ("(doc, expires_at) = (SELECT doc, NULL::timestamptz)", WON_NONE),
    ("expires_at = NULL", WON_NONE),
];

#[test]
fn an_update_beats_an_earlier_write_to_just_the_fields_that_it_assigns() {
    let cluster = start(untended(2), &["docs"]);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    a.run(&format!(
        r#"INSERT INTO docs SELECT u(n), '{BEFORE}' FROM generate_series(1, {}) AS n;
           CREATE TABLE given AS SELECT 'b' AS name, '{{"b": 1}}'::jsonb AS fields,
               '{BEFORE}'::jsonb AS whole, NULL::jsonb AS nothing;
           CREATE SEQUENCE calls;
           CREATE FUNCTION counted_fields() RETURNS jsonb LANGUAGE plpgsql
               AS $$ BEGIN PERFORM nextval('calls'); RETURN '{{"b": 1}}'; END $$"#,
        CASES.len()
    ));
    await_sync(&mut a);

    cluster.isolate("b");
    b.at("one").run(&format!("UPDATE docs SET doc = '{RIVAL}', expires_at = '2999-01-01'"));
    for (id, (assignment, _)) in (1..).zip(CASES) {
        let update = format!("UPDATE docs SET {assignment} WHERE id = u({id}) RETURNING doc");
        assert_eq!(a.at("one").show(&update), BEFORE, "{assignment}");
    }
    assert_eq!(a.show("SELECT currval('calls')"), "2", "a function was called twice");
    cluster.heal();
    await_sync(&mut a);

    for (id, (assignment, expected)) in (1..).zip(CASES) {
        let expiry = if assignment.contains("expires_at") { "t" } else { "f" };
        let row = format!("SELECT doc, expires_at IS NULL FROM docs WHERE id = u({id})");
        assert_eq!(b.show(&row), format!("{expected}|{expiry}"), "{assignment}");
    }
}

#[test]
fn concurrent_updates_of_different_fields_both_stay_under_any_plan() {
    let (cluster, mut a) = holding(1, "{}");
    let mut other = cluster.session("a");
    // At this level it does not wait for a's lock.
    other.at("any");
    a.run("CREATE VIEW front AS SELECT doc AS body, id FROM docs");
    for (n, update) in [
        "UPDATE docs SET doc[$1] = '2'",
        "UPDATE docs SET doc = doc || jsonb_build_object($1, 2)",
        "UPDATE front SET body = jsonb_set(body, ARRAY[$1], '2')",
        "WITH done AS (UPDATE docs SET doc = doc || jsonb_object(ARRAY[$1, random()::text]) RETURNING id)
         SELECT FROM done",
        "UPDATE docs SET doc = replace(doc::text, $1 || '\": 1', $1 || '\": 2')::jsonb",
    ]
    .into_iter()
    .enumerate()
    {
        a.run(&format!("PREPARE update_{n} (text) AS {update}"));
        for mode in ["force_custom_plan", "force_generic_plan"] {
            a.run(&put(1, r#"{"a": 1, "b": 1}"#));
            a.run(&format!("BEGIN; SET LOCAL plan_cache_mode = {mode}; EXECUTE update_{n} ('a')"));
            other.run("UPDATE docs SET doc['b'] = '3'");
            a.run("COMMIT");
            assert_eq!(a.show("SELECT doc->'a' <> '1', doc->'b' FROM docs"), "t|3", "{update}");
        }
    }
}

#[test]
fn an_expiry_that_an_update_only_carries_over_does_not_undo_a_later_one() {
    let (cluster, mut a) = holding(1, "{}");
    let mut other = cluster.session("a");
    // At this level it does not wait for a's lock.
    other.at("any");
    let forms = ["COALESCE($1, expires_at)", "CASE WHEN $1 IS NULL THEN expires_at ELSE $1 END"];
    for (n, form) in forms.into_iter().enumerate() {
        a.run(&format!("PREPARE update_{n} (timestamptz) AS UPDATE docs SET doc['a'] = '1', expires_at = {form}"));
        for mode in ["force_custom_plan", "force_generic_plan"] {
            for (given, expected) in [("NULL", "2999"), ("'2900-06-01'", "2900")] {
                other.run("UPDATE docs SET expires_at = '2900-06-01'");
                a.run(&format!(
                    "BEGIN; SET LOCAL plan_cache_mode = {mode}; EXECUTE update_{n} ({given})"
                ));
                other.run("UPDATE docs SET expires_at = '2999-06-01'");
                a.run("COMMIT");
                let year = a.show("SELECT extract(year FROM expires_at) FROM docs");
                assert_eq!(year, expected, "{form}, {mode}, {given}");
            }
        }
    }
}
