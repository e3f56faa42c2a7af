//! Writes this release's fixture: all that two nodes have stored after one of everything.

use std::path::Path;
use std::{env, fs};

use pgrx_tests::{Cluster, Session, Sql, sql_id};
use postgres::SimpleQueryMessage;

use crate::releases::{THIS_RELEASE, current_script, fixture_folder};
use crate::{fixture, pair};

/// `#7` stands for the id with that number.
const HISTORY: &[&str] = &[
    "SELECT ring.create_collection('docs', 2), ring.create_collection('posts', 2),
            ring.create_collection('sessions', 2, ttl => '36000 days', on_duplicate => 'replace'),
            ring.create_collection('users', 2, key => '{org,login}', partition_by => '{org}')",
    "SELECT ring.await_job(ring.create_index('docs', 'by n', '(((doc->>''n'')::int))'))",
    "SELECT ring.grant('docs', '{select}', 'reader'),
            ring.add_reference('posts', 'about', 'docs', 'delete', '0', copy => '{\"title\": \"name\"}'),
            ring.add_reference('posts', 'see[]', 'docs', 'pull', '0')",
    r#"INSERT INTO docs (id, doc) VALUES
           (#1, '{"n": 1, "name": "é\"\\", "exact": [12345678901234567890.123456789000, -0.10], "deep": {"a": [null]}}'),
           (#2, '{"n": 2, "kept": true, "changed": 1, "removed": 1}'),
           (#3, '{"n": 3}'), (#4, '{"n": "no number"}'), (#5, '{"n": 5, "hits": 100}'),
           (#6, '{"n": 6}'), (#8, '{"n": 8, "old": "form"}'), (#9, '{"n": 9}')"#,
    r#"SELECT ring.patch('docs', #2, '{"changed": 2, "added": null}', '{removed}')"#,
    r#"SELECT ring.put_if('docs', #7, '{"n": 7}', NULL)"#,
    r#"INSERT INTO users (doc) VALUES ('{"org": 1, "login": "ada"}'), ('{"org": "1", "login": true}')"#,
    r#"INSERT INTO sessions (id, doc, expires_at) VALUES (#1, '{"is": "usual"}', NULL),
           (#2, '{"is": "lasting"}', 'infinity'), (#3, '{"is": "prolonged"}', '2200-01-01Z')"#,
    "UPDATE sessions SET expires_at = '2300-01-01Z' WHERE id = #3",
    r#"SELECT ring.put('sessions', #4, '{"is": "expired"}', '1 microsecond')"#,
    "INSERT INTO posts (id, doc) VALUES (#1, jsonb_build_object('about', #3)),
         (#2, jsonb_build_object('about', #1, 'see', jsonb_build_array(#2, #3)))",
    "SELECT ring.delete('docs', #3)",
    "SELECT ring.await_job(ring.migrate('docs', $$doc - 'old' || jsonb_build_object('new', doc->'old')$$,
                                        $$doc ? 'old'$$))",
];

const OPERATIONS: &[&str] = &[
    r#"SELECT ring.set_add('docs', #6, 'tags', '"x"'), ring.set_add('docs', #6, 'tags', '"y"')"#,
    r#"SELECT ring.set_remove('docs', #6, 'tags', '"x"')"#,
    "SELECT ring.list_append('docs', #6, 'log', '[1]'), ring.list_append('docs', #6, 'log', '[1]')",
];

/// What no test could know beforehand, and no release may change.
const QUESTIONS: &[&str] = &[
    "SELECT id, ring.token('docs', id), ring.version('docs', id), extract(epoch FROM ring.writetime('docs', id)) FROM docs WHERE id < #9 ORDER BY id",
    "SELECT id, doc, ring.token('users', id), id = ring.id_for('users', doc) FROM users ORDER BY id",
    "SELECT id, extract(epoch FROM expires_at) FROM sessions ORDER BY id",
    "SELECT name, replicas, created_by, key, partition_by, on_duplicate, ttl FROM ring.collections ORDER BY name",
    "SELECT collection, path, parent, on_dangling, grace, copy FROM ring.references ORDER BY path",
    "SELECT id, path, action, targets, reason, doc, extract(epoch FROM swept_at) FROM ring.sweep_log ORDER BY id",
    "SELECT name, address, state, share, dc, zone, weight FROM ring.nodes ORDER BY name",
    "SELECT id, kind, collection, state, errors FROM ring.jobs ORDER BY id",
];

/// Replaces each `#7` by SQL for that id.
pub fn with_ids(sql: &str) -> String {
    let mut parts = sql.split('#');
    let start = parts.next().unwrap().to_owned();
    parts.fold(start, |done, part| {
        let (number, rest) =
            part.split_at(part.find(|it: char| !it.is_ascii_digit()).unwrap_or(part.len()));
        done + &sql_id(number) + rest
    })
}

/// Only `make record-release` keeps the record, in the checkout.
#[test]
fn a_record_of_this_release_opens_and_takes_more_writes() {
    let scratch = tempfile::tempdir().unwrap();
    let is_kept = env::var_os("PG_RING_RECORD_RELEASE").is_some();
    let folder = if is_kept { fixture_folder(THIS_RELEASE) } else { scratch.path().into() };
    record(&folder);
    fixture::check("new_rows", THIS_RELEASE, &current_script(), &folder);
}

fn record(folder: &Path) {
    let cluster = pair::start();
    let mut a = live_through_history(&cluster);
    let answer = |question: &&str| format!("{question}\n{}\n", a.show(&with_ids(question)));
    let answers: String = QUESTIONS.iter().map(answer).collect();

    // From here on b's rows stay as they are, and a owes it whatever is written.
    cluster.stop("b");
    cluster.server("b").add_setting("ring.standalone", "on");
    cluster.start_node("b");
    a.at("one").run(&with_ids(r#"SELECT ring.patch('docs', #9, '{"from": "a hint"}')"#));
    a.comes_to_show("SELECT count(*) > 0 FROM ring_store.hints", "t");
    let mut holder = cluster.session("a");
    holder.run("BEGIN; LOCK ring_store.hints IN EXCLUSIVE MODE");
    a.run(&with_ids(r#"SELECT ring.put('docs', #10, '{"n": 10, "from": "the outbox"}')"#));

    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("answers.txt"), answers).unwrap();
    for name in pair::NAMES {
        fs::write(folder.join(format!("{name}.sql")), stored_rows(&mut cluster.session(name)))
            .unwrap();
    }
}

fn live_through_history(cluster: &Cluster) -> Session {
    let [mut a, mut b] = pair::NAMES.map(|name| cluster.session(name));
    let [of_a, of_b] = pair::NAMES.map(pair::address);
    [&mut a, &mut b].into_iter().for_each(|node| node.run("CREATE EXTENSION pg_ring"));
    a.run(&format!("SELECT ring.init('{of_a}', 'a', 'east', 'one')"));
    b.run(&format!("SELECT ring.join('{of_a}', '{of_b}', 'b', 'east', 'two', weight => 2)"));

    // As long as can be, or the fixture's log would expire.
    a.run(&format!("SET ring.sweep_log_retention = {}", i32::MAX));
    HISTORY.iter().for_each(|statement| a.run(&with_ids(statement)));
    a.comes_to_show("SELECT ring.sweep() >= 0, (SELECT count(*) FROM ring.sweep_log)", "t|2");
    OPERATIONS.iter().for_each(|statement| b.run(&with_ids(statement)));
    // Enough for the older ones to be archived.
    (0..45).for_each(|_| b.run(&with_ids("SELECT ring.increment('docs', #5, 'hits', 0.5)")));
    assert_eq!(a.show("SELECT ring.await_sync()"), "t");
    for node in [&mut a, &mut b] {
        node.comes_to_show("SELECT count > 0 FROM ring_store.marks", "t");
    }
    a
}

/// Statements that give a new installation of this release's schema this node's tables and rows.
fn stored_rows(node: &mut Session) -> String {
    node.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL search_path = pg_catalog");
    let script = node.simple_query(include_str!("stored_rows.sql")).unwrap();
    let line = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => format!("{};\n", row.get(0).unwrap()),
        _ => String::new(),
    };
    let lines: String = script.iter().map(line).collect();
    format!(
        "-- Written by make record-release. Every later release must open it as it is.\n{lines}"
    )
}
