//! One of everything that a cluster can store, written with SQL that every release takes.
//!
//! The records in `released/` were made by this history, and `outcome.rs` checks what it leaves. So a
//! statement here may gain company, but must keep its effect.

use pgrx_tests::tending::{await_on_each_node, await_sync};
use pgrx_tests::{Cluster, Session, Sql, sql_id};

use crate::addresses::address;

/// `#7` stands for the id with that number. Each node has a copy of every document.
const HISTORY: &[&str] = &[
    "SELECT ring.create_collection('docs', NODES), ring.create_collection('posts', NODES),
            ring.create_collection('sessions', NODES, ttl => '36000 days', on_duplicate => 'replace'),
            ring.create_collection('users', NODES, key => '{org,login}', partition_by => '{org}')",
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

/// What no test could know beforehand, and no release may change. Collections that a test adds after
/// these are answered go in another schema than `public`.
const QUESTIONS: &[&str] = &[
    "SELECT id, ring.token('docs', id), ring.version('docs', id), extract(epoch FROM ring.writetime('docs', id)) FROM docs WHERE id < #9 ORDER BY id",
    "SELECT id, doc, ring.token('users', id), id = ring.id_for('users', doc) FROM users ORDER BY id",
    "SELECT id, extract(epoch FROM expires_at) FROM sessions ORDER BY id",
    "SELECT name, replicas, created_by, key, partition_by, on_duplicate, ttl FROM ring.collections WHERE schema = 'public' ORDER BY name",
    "SELECT collection, path, parent, on_dangling, grace, copy FROM ring.references ORDER BY path",
    "SELECT id, path, action, targets, reason, doc, extract(epoch FROM swept_at) FROM ring.sweep_log ORDER BY id",
    "SELECT name, address, state, share, dc, zone, weight FROM ring.nodes ORDER BY name",
    "SELECT id, kind, collection, state, errors FROM ring.jobs WHERE collection IS NULL OR collection LIKE 'public.%' ORDER BY id",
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

/// Makes a cluster of these servers, which have the extension, and stores documents of every kind.
pub fn live_through(cluster: &Cluster) {
    let names = cluster.names();
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    let seed = address("a");
    a.run(&format!("SELECT ring.init('{seed}', 'a', 'east', 'one')"));
    for (name, zone) in names[1..].iter().zip(["two", "three"]) {
        let own = address(name);
        cluster.session(name).run(&format!(
            "SELECT ring.join('{seed}', '{own}', '{name}', 'east', '{zone}', weight => 2)"
        ));
        a.comes_to_show("SELECT count(*) FROM ring.jobs WHERE state = 'running'", "0");
    }

    // As long as can be, or the record's log would expire.
    a.run(&format!("SET ring.sweep_log_retention = {}", i32::MAX));
    for statement in HISTORY {
        a.run(&with_ids(&statement.replace("NODES", &names.len().to_string())));
    }
    a.comes_to_show("SELECT ring.sweep() >= 0, (SELECT count(*) FROM ring.sweep_log)", "t|2");
    OPERATIONS.iter().for_each(|statement| b.run(&with_ids(statement)));
    // Enough for the older ones to be archived.
    (0..45).for_each(|_| b.run(&with_ids("SELECT ring.increment('docs', #5, 'hits', 0.5)")));
    await_sync(&mut a);
    await_on_each_node(cluster, "SELECT bool_and(count > 0) FROM ring_store.marks", "t");
}

/// Each of [`QUESTIONS`] on a line, with its answer on the next.
pub fn answers(node: &mut Session) -> String {
    let answer = |question: &&str| format!("{question}\n{}\n", node.show(&with_ids(question)));
    QUESTIONS.iter().map(answer).collect()
}

/// Makes a owe two writes to a node that is away. One is a hint. The other stays in a's outbox for as
/// long as the returned session lasts.
pub fn owe_writes(cluster: &Cluster) -> Session {
    let mut a = cluster.session("a");
    a.at("one").run(&with_ids(r#"SELECT ring.patch('docs', #9, '{"from": "a hint"}')"#));
    a.comes_to_show("SELECT count(*) > 0 FROM ring_store.hints", "t");
    let mut holder = cluster.session("a");
    holder.run("BEGIN; LOCK ring_store.hints IN EXCLUSIVE MODE");
    a.run(&with_ids(r#"SELECT ring.put('docs', #10, '{"n": 10, "from": "the outbox"}')"#));
    holder
}
