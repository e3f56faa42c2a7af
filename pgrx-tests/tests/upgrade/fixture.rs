//! The rows that each release has stored must still make a working cluster.

use std::fs;
use std::path::Path;

use pgrx_tests::tending::{assert_on_each_node, await_on_each_node, await_sync};
use pgrx_tests::{Cluster, Documents, Session, Sql};
use serde_json::json;

use crate::pair;
use crate::recording::with_ids;
use crate::releases::{THIS_RELEASE, fixture_folder, released, stage};

#[test]
fn the_stored_rows_of_every_release_open_and_take_more_writes() {
    for (version, script) in released() {
        check(&format!("rows_of_{version}"), &version, &script, &fixture_folder(&version));
    }
}

/// Of the record in `folder`, whose schema is `script`. See [`stage`] for the alias.
pub fn check(alias: &str, version: &str, script: &str, folder: &Path) {
    stage(alias, script, "", version);
    let cluster = open(alias, folder);
    check_documents(&cluster);
    let answers = fs::read_to_string(folder.join("answers.txt")).unwrap();
    let lines: Vec<&str> = answers.lines().collect();
    assert!(!lines.is_empty());
    for pair in lines.chunks(2) {
        await_on_each_node(&cluster, &with_ids(pair[0]), pair[1]);
    }
    go_on_from_there(&mut cluster.session("b"));
}

/// As in a real upgrade, this library finds the rows under the old schema, which is then updated.
fn open(alias: &str, folder: &Path) -> Cluster {
    let cluster = pair::start();
    for name in pair::NAMES {
        let rows = fs::read_to_string(folder.join(format!("{name}.sql"))).unwrap();
        // That release's own library made its tables. This one would refuse to give them an owner.
        let [as_current, as_it_is] = [THIS_RELEASE, alias].map(|version| {
            format!("UPDATE pg_extension SET extversion = '{version}' WHERE extname = 'pg_ring'")
        });
        cluster.client(name).run(&format!(
            "CREATE EXTENSION pg_ring VERSION '{alias}'; {as_current}; {rows}; {as_it_is}"
        ));
    }
    let has_each_kind =
        "SELECT EXISTS (TABLE ring_store.hints), EXISTS (TABLE ring_store.increments),
        EXISTS (TABLE ring_store.outbox_0 UNION ALL TABLE ring_store.outbox_1),
        EXISTS (TABLE ring_store.migrations), EXISTS (TABLE ring_store.marks)";
    assert_eq!(cluster.client("a").show(has_each_kind), "t|t|t|t|t");
    for name in pair::NAMES {
        cluster.client(name).run("ALTER EXTENSION pg_ring UPDATE");
    }
    cluster.await_contact(&pair::NAMES);
    await_sync(&mut cluster.session("a"));
    cluster
}

/// In each node's own copies, since a read at a quorum would repair them.
fn check_documents(cluster: &Cluster) {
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
    for name in pair::NAMES {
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

fn go_on_from_there(node: &mut Session) {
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
    node.refuses(r#"INSERT INTO users (doc) VALUES ('{"org": 1.0, "login": "ada"}')"#, "23505", "");
}
