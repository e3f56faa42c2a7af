//! Concurrent writes to different parts of one object all stay, and queries find what they add up to.

use pgrx_tests::{Cluster, Session, Sql, eventually};

use crate::support::*;

const BEFORE: &str = r#"{"addr": {"geo": {"x": 0}, "old": 0, "tags": [0, 0]}}"#;

/// The write through a, the later one through b, and the `addr` that they leave. `$` is the id.
const RACES: &[(&str, &str, &str)] = &[
    (
        "doc['addr']['city'] = '1'",
        "doc['addr']['zip'] = '2'",
        r#"{"geo": {"x": 0}, "old": 0, "zip": 2, "city": 1, "tags": [0, 0]}"#,
    ),
    (
        "doc = jsonb_set(doc, '{addr,geo,y}', '1')",
        "doc = doc #- '{addr,geo,x}' #- '{addr,old}'",
        r#"{"geo": {"y": 1}, "tags": [0, 0]}"#,
    ),
    (
        r#"ring.patch('docs', $, '{"addr.geo.y": 1}', unset => '{addr.tags}')"#,
        r#"ring.patch('docs', $, '{"addr.geo.z": 2}', unset => '{addr.old}')"#,
        r#"{"geo": {"x": 0, "y": 1, "z": 2}}"#,
    ),
    // Any function's changes are found by comparing.
    (
        r#"doc = replace(doc::text, '"x": 0', '"x": 1')::jsonb"#,
        "doc = jsonb_insert(doc, '{addr,tags,0}', '2')",
        r#"{"geo": {"x": 1}, "old": 0, "tags": [2, 0, 0]}"#,
    ),
    // Both make the parent.
    (
        "doc['addr']['new']['a'] = '1'",
        "ring.increment('docs', $, 'addr.new.n', 2)",
        r#"{"geo": {"x": 0}, "new": {"a": 1, "n": 2}, "old": 0, "tags": [0, 0]}"#,
    ),
    (
        "ring.increment('docs', $, 'addr.geo.x'), ring.set_add('docs', $, 'addr.tags', '1')",
        "ring.increment('docs', $, 'addr.geo.x'), ring.set_remove('docs', $, 'addr.tags', '0'),
         ring.list_append('docs', $, 'addr.tags', '1')",
        r#"{"geo": {"x": 2}, "old": 0, "tags": [1, 1]}"#,
    ),
    // An array is one value.
    (
        "doc['addr']['tags'][0] = '1'",
        "doc['addr']['tags'][1] = '2'",
        r#"{"geo": {"x": 0}, "old": 0, "tags": [0, 2]}"#,
    ),
    // A value that is assigned as it was still wins, but only there.
    (
        "doc['addr']['old'] = '1', doc['addr']['geo']['x'] = '1'",
        "doc['addr']['old'] = '0'",
        r#"{"geo": {"x": 1}, "old": 0, "tags": [0, 0]}"#,
    ),
    ("doc['addr']['city'] = '1'", r#"doc['addr'] = '{"zip": 2}'"#, r#"{"zip": 2}"#),
    (r#"doc['addr'] = '{"zip": 1}'"#, "doc['addr']['city'] = '2'", r#"{"zip": 1, "city": 2}"#),
    ("doc['addr'] = '[1]'", "doc['addr']['city'] = '2'", r#"{"city": 2}"#),
    ("doc = doc - 'addr'", "doc = doc #- '{addr,old}'", "null"),
];

fn statement(write: &str, id: u32) -> String {
    match write.starts_with("ring.") {
        true => format!("SELECT {}", write.replace('$', &format!("u({id})"))),
        false => format!("UPDATE docs SET {write} WHERE id = u({id})"),
    }
}

#[test]
fn writes_on_both_sides_of_a_partition_merge_by_path() {
    let cluster = start(untended(2), &["docs"]);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    (1..=RACES.len() as u32).for_each(|id| a.run(&put(id, BEFORE)));
    await_sync(&mut a);
    cluster.isolate("b");
    for (id, (earlier, later, _)) in (1..).zip(RACES) {
        a.at("one").run(&statement(earlier, id));
        b.at("one").run(&statement(later, id));
    }
    cluster.heal();
    await_sync(&mut a);
    for (id, (_, _, expected)) in (1..).zip(RACES) {
        let addr = format!("SELECT doc->'addr' FROM ring.local('docs') WHERE id = u({id})");
        assert_on_each_node(&cluster, &addr, expected);
    }
}

/// Has a and b each make a change, which no outbox then delivers.
fn split(cluster: &Cluster, id: u32, halves: [&str; 2]) {
    let routes = [("a", "b"), ("a", "c"), ("b", "a"), ("b", "c")];
    routes.into_iter().for_each(|(from, to)| cluster.refuse(from, to));
    for (name, half) in ["a", "b"].into_iter().zip(halves) {
        cluster.session(name).at("one").run(&statement(half, id));
    }
}

/// Each query gets a document that was never read, since a read would repair it.
fn assert_queries_merge(cluster: &Cluster, c: &mut Session) {
    let filters = [
        r#"doc->'a' = '{"n": 0, "x": $, "y": $}'"#,
        r#"doc @> '{"a": {"x": $, "y": $}}'"#,
        r#"doc->'a' @> '{"x": $, "y": $}'"#,
        "doc->'a'->>'x' = '$' AND doc->'a'->>'y' = '$'",
        "doc->'a'->>'x' = '$' AND doc->'a'->'x' = doc->'a'->'y'",
        "doc @? '$.a ? (@.x == # && @.y == #)'",
        "doc @@ '$.a.y == #'",
        "doc['a']['x'] = '$'",
    ];
    let mut ids = 1..;
    for (filter, id) in filters.into_iter().zip(&mut ids) {
        let [x, y] = ["x", "y"].map(|name| format!("doc['a']['{name}'] = '{id}'"));
        split(cluster, id, [&x, &y]);
        let filter = filter.replace(if filter.contains('#') { '#' } else { '$' }, &id.to_string());
        let found = c.show(&format!("SELECT number(id) FROM docs WHERE {filter}"));
        assert_eq!(found, id.to_string(), "{filter}");
    }
    let n = "(doc->'a'->>'n')::int";
    for (query, id) in [
        "SELECT number(id) FROM docs WHERE {n} = $",
        "SELECT number(id) FROM docs ORDER BY {n} DESC LIMIT 1",
        "SELECT max({n}) FROM docs",
    ]
    .into_iter()
    .zip(ids)
    {
        let rest = format!("ring.increment('docs', $, 'a.n', {})", id - 1);
        split(cluster, id, [&rest, "ring.increment('docs', $, 'a.n')"]);
        let query = query.replace("{n}", n).replace('$', &id.to_string());
        assert_eq!(c.show(&query), id.to_string(), "{query}");
    }
}

#[test]
fn filters_indexes_orders_and_aggregates_see_the_merged_object() {
    for indexes in [&[][..], &["((doc->'a'->>'x'), (doc->'a'->>'y'))", "USING gin (doc)"]] {
        let cluster = start(untended(3), &["docs"]);
        let mut c = cluster.session("c");
        c.at("all").run(
            r#"INSERT INTO docs SELECT u(n), '{"a": {"n": 0, "x": 0, "y": 0}}' FROM generate_series(1, 50) AS n"#,
        );
        indexes.iter().enumerate().for_each(|(at, it)| create_index(&mut c, at, it));
        assert_queries_merge(&cluster, &mut c);
    }
}

fn create_index(session: &mut Session, number: usize, definition: &str) {
    let job = format!("SELECT ring.create_index('docs', 'index_{number}', $${definition}$$)");
    let job = session.show(&job);
    assert_eq!(session.show(&format!("SELECT ring.await_job({job})")), "t");
}

#[test]
fn a_filter_still_narrows_documents_that_have_all_had_nested_writes() {
    let cluster = start(untended(1), &["docs"]);
    let mut a = cluster.session("a");
    a.run(r#"INSERT INTO docs SELECT u(n), '{"a": {}}' FROM generate_series(1, 300) AS n"#);
    a.run("UPDATE docs SET doc['a']['x'] = to_jsonb(number(id)), doc['a']['y'] = to_jsonb(number(id))");
    a.run("SET ring.enable_local_plans = off");
    let both = "doc->'a'->>'x' = '7' AND doc->'a'->>'y' = '7'";
    let assert_narrowed = |a: &mut Session| {
        for filter in ["doc->'a'->>'x' = '7'", both, r#"doc @> '{"a": {"x": 7, "y": 7}}'"#] {
            let plan = a.show(&format!("EXPLAIN ANALYZE SELECT id FROM docs WHERE {filter}"));
            assert!(plan.contains("rows=1") && !plan.contains("Rows Removed"), "{plan}");
        }
    };
    assert_narrowed(&mut a);
    create_index(&mut a, 1, "((doc->'a'->>'x'))");
    assert_narrowed(&mut a);
    // Sending both conditions would have the replica test every document.
    let plan = a.show(&format!("EXPLAIN SELECT id FROM docs WHERE {both}"));
    assert!(plan.contains("Route: by index,"), "{plan}");
    assert_eq!(plan.matches("'y'").count(), 1, "{plan}");
}

#[test]
fn a_nested_counter_is_archived_and_folded_beside_writes_to_its_object() {
    let (cluster, mut a) = holding(3, "{}");
    a.at("all").run(
        "DO $$ BEGIN FOR i IN 1..50 LOOP
             PERFORM ring.increment('docs', u(1), 'stats.views'); COMMIT;
             UPDATE docs SET doc['stats']['last'] = to_jsonb(i); COMMIT;
         END LOOP; END $$",
    );
    assert_on_each_node(&cluster, ARCHIVED, "1");
    fold(&cluster, &mut a);
    assert_on_each_node(&cluster, &own_copy(1), r#"{"stats": {"last": 50, "views": 50}}"#);
}

#[test]
fn the_versions_of_keys_that_came_and_went_are_folded_away() {
    let (cluster, mut a) = holding(2, r#"{"seen": {"kept": 1}}"#);
    a.at("all").run(
        "SELECT ring.patch('docs', u(1), unset => ARRAY(SELECT 'seen.' || generate_series(1, 300)))",
    );
    let format = format!("SELECT get_byte(versions, 0) FROM {}", copies_table(&mut a, "docs"));
    assert_on_each_node(&cluster, &format, "2");
    eventually("they are folded", || {
        a.run("SELECT ring.purge('docs')");
        a.show(&format) == "1"
    });
    assert_on_each_node(&cluster, &own_copy(1), r#"{"seen": {"kept": 1}}"#);
}

#[test]
fn a_migration_changes_and_removes_objects_that_were_written_in_parts() {
    let (cluster, mut a) = holding(3, r#"{"kept": {"x": 1}, "old": {"x": 1}}"#);
    a.run("UPDATE docs SET doc['kept']['y'] = '2', doc['old']['y'] = '2'");
    let expression =
        "jsonb_set(doc - 'old', '{kept,y}', '3') || jsonb_build_object('new', doc->'old')";
    let job = a.show(&format!("SELECT ring.migrate('docs', $${expression}$$)"));
    a.comes_to_show(&format!("SELECT state FROM ring.jobs WHERE id = {job}"), "done");
    let migrated = r#"{"new": {"x": 1, "y": 2}, "kept": {"x": 1, "y": 3}}"#;
    await_on_each_node(&cluster, &own_copy(1), migrated);
}

#[test]
fn the_sweeper_unsets_and_copies_over_fields_that_were_written_in_parts() {
    let cluster = start(untended(1), &["docs", "users, key => '{name}'"]);
    let mut a = cluster.session("a");
    a.run(r#"INSERT INTO users (doc) VALUES ('{"name": "gone"}'), ('{"name": "kept", "bio": 1}')"#);
    a.run("SELECT ring.add_reference('docs', 'by.editor', 'users', 'unset', grace => '0')");
    a.run(r#"SELECT ring.add_reference('docs', 'owner', 'users', 'report', copy => '{"bio": "bio"}')"#);
    a.run(&put(1, r#"{"by": {}, "bio": {}, "owner": "kept"}"#));
    a.run(r#"SELECT ring.patch('docs', u(1), '{"by.editor": "gone", "by.at": 1, "bio.text": 2}')"#);
    a.run("DELETE FROM users WHERE doc->>'name' = 'gone'");
    eventually("it is swept", || {
        a.run("SELECT ring.sweep('docs')");
        a.show(&get(1)) == r#"{"by": {"at": 1}, "bio": 1, "owner": "kept"}"#
    });
}

/// From its third write on, a large document is checked by a summary of it.
#[test]
fn a_large_document_that_is_edited_repeatedly_follows_the_same_rules() {
    let (_cluster, mut a) =
        holding(1, &format!(r#"{{"in": {{}}, "pad": "{}"}}"#, "x".repeat(9000)));
    let patch = |arguments| format!("SELECT ring.patch('docs', u(1), {arguments})");
    a.run("BEGIN");
    (0..4).for_each(|_| a.run(&increment(1, "in.n", "1")));
    a.run(&patch(r#"'{"in.list": [], "in.text": "", "in.made": {"n": 1}}'"#));
    a.run("SAVEPOINT before");
    a.run(&patch("unset => '{in}'"));
    a.run("ROLLBACK TO before");
    for (field, complaint) in [
        ("in.text", "is a string"),
        ("in.made", "is an object"),
        ("in.made.n.deeper", "is a number"),
        ("in.list.0", "leads into an array"),
    ] {
        a.refuses(&increment(1, field, "1"), "22023", complaint);
        a.run("ROLLBACK TO before");
    }
    a.run(&increment(1, "in.made.n", "1"));
    a.run(&increment(1, "emptied.n", "1"));
    a.run(&patch("unset => '{emptied.n,in.list}'"));
    let (shown, expected) = (
        "SELECT doc - 'pad' FROM docs",
        r#"{"in": {"n": 4, "made": {"n": 2}, "text": ""}, "emptied": {}}"#,
    );
    assert_eq!(a.show(shown), expected);
    a.run("COMMIT");
    assert_eq!(a.show(shown), expected);
}
