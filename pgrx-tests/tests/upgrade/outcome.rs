//! What `history.rs` must have left in a cluster, whichever release stored it.

use pgrx_tests::tending::{assert_on_each_node, await_on_each_node};
use pgrx_tests::{Cluster, Documents, Session, Sql};
use serde_json::json;

use crate::history::with_ids;

/// Against what [`crate::history::answers`] gave.
pub fn check_answers(node: &mut Session, answers: &str, is_every_node_up: bool) {
    let lines: Vec<&str> = answers.lines().collect();
    assert!(!lines.is_empty());
    // An index's job counts as done only if every node says so.
    for pair in lines.chunks(2).filter(|pair| is_every_node_up || !pair[0].contains("ring.jobs")) {
        node.comes_to_show(&with_ids(pair[0]), pair[1]);
    }
}

/// In each node's own copies, since a read at a quorum would repair them.
pub fn check_documents(cluster: &Cluster) {
    let id = |number| uuid::Uuid::from_u128(number).to_string();
    let docs = Documents::from([
        (2, json!({"n": 2, "kept": true, "changed": 2, "added": null})),
        (4, json!({"n": "no number"})),
        (5, json!({"n": 5, "hits": 122.5})),
        (6, json!({"n": 6, "tags": ["y"], "log": [[1], [1]]})),
        (7, json!({"n": 7})),
        (8, json!({"n": 8, "new": "form"})),
        (9, json!({"n": 9, "from": "a hint"})),
        (10, json!({"n": 10, "from": "the outbox"})),
    ]);
    let posts = Documents::from([(2, json!({"about": id(1), "see": [id(2)], "title": "é\"\\"}))]);
    let sessions: Documents =
        (1..).zip(["usual", "lasting", "prolonged"].map(|it| json!({"is": it}))).collect();
    for name in cluster.names() {
        let mut own = cluster.session(name).local();
        assert!(own.remove(&1).is_some());
        assert_eq!(own, docs, "on {name}");
        assert_eq!(cluster.session(name).on("posts").local(), posts, "on {name}");
        assert_eq!(cluster.session(name).on("sessions").local(), sessions, "on {name}");
    }
    let exact = r#"{"n": 1, "deep": {"a": [null]}, "name": "é\"\\", "exact": [12345678901234567890.123456789000, -0.10]}"#;
    assert_on_each_node(
        cluster,
        &with_ids("SELECT doc FROM ring.local('docs') WHERE id = #1"),
        exact,
    );
    let users = r#"{"org": "1", "login": true}, {"org": 1, "login": "ada"}"#;
    assert_on_each_node(cluster, "SELECT doc::text FROM ring.local('users') ORDER BY 1", users);
    for (collection, number) in [("docs", 3), ("posts", 1), ("sessions", 4)] {
        let dead = format!("SELECT id FROM ring.local('{collection}') WHERE deleted");
        assert_on_each_node(cluster, &dead, &id(number));
    }
    await_on_each_node(cluster, "SELECT has_table_privilege('reader', 'docs', 'select')", "t");
}

/// Uses what each kind of document has left behind, and so changes the documents.
pub fn go_on_from_there(node: &mut Session) {
    let mut gives =
        |sql: &str, expected: &str| assert_eq!(node.show(&with_ids(sql)), expected, "{sql}");
    gives("SELECT ring.repair()", "0");
    gives("SELECT count(*) FROM docs WHERE doc->>'n' <> 'no number' AND (doc->>'n')::int > 6", "4");
    gives("SELECT ring.undo_sweep('posts', '-infinity')", "2");
    gives("SELECT count(*), max(jsonb_array_length(doc->'see')) FROM posts", "2|2");
    gives(r#"SELECT ring.put_if('docs', #7, '{"n": 70}', ring.version('docs', #7)) = #7"#, "t");
    gives("SELECT ring.increment('docs', #5, 'hits'), ring.set_add('docs', #6, 'tags', '1')", "|");
    gives("SELECT ring.purge('sessions')", "1");
    // This folds the operations, the archived ones too.
    gives("SELECT ring.purge('docs') >= 0", "t");
    gives("SELECT count(*) FROM ring_store.increments", "0");
    gives(
        "SELECT ring.get('docs', #5)->'hits', ring.get('docs', #6)->'tags', ring.get('docs', #7)",
        r#"123.5|["y", 1]|{"n": 70}"#,
    );
    gives("SELECT count(*) FROM pg_foreign_table", "0");
    let upsert = "INSERT INTO docs VALUES (#7, '{}') ON CONFLICT (id) DO UPDATE SET doc = docs.doc";
    gives(&format!("{upsert} RETURNING doc"), r#"{"n": 70}"#);
    node.refuses(r#"INSERT INTO users (doc) VALUES ('{"org": 1.0, "login": "ada"}')"#, "23505", "");
}
