//! The sweeper on a public data set.

use std::fs;

use pgrx_tests::{Session, Sql, test_data};

use crate::support::{await_sync, start, tended};

const COLLECTIONS: [&str; 6] = ["users", "posts", "comments", "albums", "photos", "todos"];
/// Child, path and parent.
const REFERENCES: [(&str, &str, &str); 5] = [
    ("posts", "userId", "users"),
    ("albums", "userId", "users"),
    ("todos", "userId", "users"),
    ("comments", "postId", "posts"),
    ("photos", "albumId", "albums"),
];

/// A query for each document but the users, as `(collection, id, doc)`.
fn children() -> String {
    let each =
        REFERENCES.map(|(child, ..)| format!("SELECT '{child}' AS name, id, doc FROM {child}"));
    each.join(" UNION ALL ")
}

/// How many documents of each collection are missing or changed since `before` was filled.
fn missing(session: &mut Session) -> String {
    session.show(&format!(
        "SELECT name, count(*) FROM (TABLE before EXCEPT ({})) AS missing GROUP BY 1 ORDER BY 1",
        children()
    ))
}

#[test]
fn deleting_a_jsonplaceholder_user_removes_590_documents_and_undo_brings_them_back_for_good() {
    let folder = test_data("jsonplaceholder");
    let data = fs::read_to_string(folder.join("data.json")).unwrap();
    let keyed = COLLECTIONS.map(|name| format!("{name}, key => '{{id}}'"));
    let cluster = start(tended(3), &keyed.each_ref().map(String::as_str));
    let mut b = cluster.session("b");
    for name in COLLECTIONS {
        let load = format!(
            "INSERT INTO {name} (doc) SELECT jsonb_array_elements($1::text::jsonb->'{name}')"
        );
        b.execute(&load, &[&data]).unwrap();
    }
    for (child, path, parent) in REFERENCES {
        b.run(&format!(
            "SELECT ring.add_reference('{child}', '{path}', '{parent}', 'delete', grace => '0.2 s')"
        ));
    }
    b.run(&format!("CREATE TABLE before AS {}", children()));

    b.run("DELETE FROM users WHERE doc->'id' = '1'");
    // A parent's tombstone goes only after its children, so the sweep is over once none is left.
    b.comes_to_show("SELECT count(*) FROM ring.sweep_log", "590");
    for (name, left) in [("users", "9"), ("photos", "4500"), ("comments", "450")] {
        b.comes_to_show(&format!("SELECT count(*) FROM ring.local('{name}')"), left);
    }
    assert_eq!(missing(&mut b), "albums|10, comments|50, photos|500, posts|10, todos|20");

    let undo = REFERENCES.map(|(child, ..)| format!("ring.undo_sweep('{child}', '-infinity')"));
    let mut c = cluster.session("c");
    assert_eq!(c.show(&format!("SELECT {}", undo.join(" + "))), "590");
    assert_eq!(missing(&mut b), "");

    // A later delete is swept through both levels, and takes none of them along.
    b.run(
        r#"INSERT INTO users (doc) VALUES ('{"id": 0}');
           INSERT INTO posts (doc) VALUES ('{"id": 0, "userId": 0}');
           INSERT INTO comments (doc) VALUES ('{"id": 0, "postId": 0}')"#,
    );
    b.run("DELETE FROM users WHERE doc->'id' = '0'");
    b.comes_to_show("SELECT count(*) FROM comments WHERE doc->'id' = '0'", "0");
    await_sync(&mut b);
    assert_eq!(b.show("SELECT ring.sweep()"), "0");
    assert_eq!(missing(&mut b), "");
    assert_eq!(b.show("SELECT count(*), count(undone_at) FROM ring.sweep_log"), "592|590");
}
