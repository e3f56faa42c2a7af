//! Which parent a value names, and when that parent counts as gone.

use pgrx_tests::{Session, Sql};

use super::{DANGLING, DOCS, SWEEP, UNDO, delete_user, node, put_docs, refer};
use crate::support::{skip_to_hour, stored, tally, visible};

#[test]
fn a_value_names_its_parent_by_id_by_key_or_after_a_prefix() {
    let (_cluster, mut a) = node(&[
        "plain",
        "named, key => '{login.name}'",
        "seats, key => '{hall, seat}', partition_by => '{hall}'",
    ]);
    a.run(
        r#"SELECT ring.put('plain', u(1), '{}'), ring.put('plain', u(2), '{}');
           INSERT INTO named (doc) VALUES ('{"login": {"name": "ada"}}'), ('{"login": {"name": "bo"}}');
           INSERT INTO seats (doc) VALUES ('{"hall": "x", "seat": 1}'), ('{"hall": "x", "seat": 2}')"#,
    );
    refer(&mut a, "'docs', 'id', 'plain', 'delete'");
    refer(&mut a, "'docs', 'urn', 'plain', 'delete', prefix => 'urn:uuid:'");
    refer(&mut a, "'docs', 'name', 'named', 'delete'");
    refer(&mut a, "'docs', 'subject.reference', 'named', 'delete', prefix => 'Patient/'");
    refer(&mut a, "'docs', 'user', 'users', 'delete', prefix => 'users/'");
    refer(&mut a, "'docs', 'seat', 'seats', 'delete'");
    // The odd ones name the parents that go.
    a.run(
        "INSERT INTO docs (id, doc)
         SELECT u(2 * kind + n), doc FROM (VALUES (1, 'ada'), (2, 'bo')) AS parents (n, name),
         LATERAL (VALUES (0, jsonb_build_object('id', u(n))),
             (1, jsonb_build_object('urn', 'urn:uuid:' || u(n))),
             (2, jsonb_build_object('name', name)),
             (3, jsonb_build_object('subject', jsonb_build_object('reference', 'Patient/' || name))),
             (4, jsonb_build_object('user', 'users/' || n)),
             (5, jsonb_build_object('seat', jsonb_build_object('seat', n, 'hall', 'x')))
         ) AS docs (kind, doc)",
    );
    assert_eq!(a.show(DANGLING), "");
    a.run(
        r#"DELETE FROM plain WHERE id = u(1); DELETE FROM named WHERE doc#>>'{login,name}' = 'ada';
           DELETE FROM seats WHERE doc->'seat' = '1'"#,
    );
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 6);
    assert_eq!(a.show(&visible("docs")), "2, 4, 6, 8, 10, 12");
}

#[test]
fn values_that_match_no_parent_are_only_reported_unless_missing_grace_is_set() {
    let (cluster, mut a) = node(&["plain"]);
    put_docs(
        &mut a,
        &[
            r#"{"owner": 99}"#,
            r#"{"owner": "2"}"#,
            r#"{"strict": "00000000-0000-0000-0000-000000000009"}"#,
            r#"{"strict": "no uuid"}"#,
            r#"{"strict": 7}"#,
            r#"{"path": "groups/1"}"#,
            r#"{"tags": 99}"#,
            r#"{"owner": 1}"#,
        ],
    );
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    refer(&mut a, "'docs', 'strict', 'plain', 'delete', missing_grace => '1 hour'");
    refer(&mut a, "'docs', 'path', 'users', 'delete', missing_grace => '0', prefix => 'users/'");
    refer(&mut a, "'docs', 'tags[]', 'users', 'pull', missing_grace => '0'");
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 1);
    let reasons = "SELECT number(id), reason FROM ring.dangling('docs') ORDER BY 1";
    let invalid = "4|invalid, 5|invalid, 6|invalid, 7|invalid";
    assert_eq!(a.show(reasons), format!("1|missing, 2|missing, 3|missing, {invalid}"));

    skip_to_hour(&cluster, 2);
    let mut a = cluster.session("a");
    tally(&mut a, SWEEP, 1);
    assert_eq!(a.show(reasons), format!("1|missing, 2|missing, {invalid}"));
    let log = "SELECT number(id), reason FROM ring.sweep_log ORDER BY 1";
    assert_eq!(a.show(log), "3|missing, 8|deleted");
}

#[test]
fn chains_cycles_and_self_references_are_followed_to_their_end_and_no_further() {
    let (_cluster, mut a) = node(&["hens", "eggs"]);
    refer(&mut a, "'docs', 'up', 'docs', 'delete'");
    refer(&mut a, "'hens', 'up', 'eggs', 'delete'");
    refer(&mut a, "'eggs', 'up', 'hens', 'delete'");
    let link = |collection: &str, pairs: &str| {
        format!(
            "INSERT INTO {collection} (id, doc)
             SELECT u(n), jsonb_build_object('up', u(up)) FROM (VALUES {pairs}) AS links (n, up)"
        )
    };
    // A chain from 1, a cycle through 5, and a loop and a cycle that stay whole.
    a.run(&link("docs", "(1, 1), (2, 1), (3, 2), (4, 3), (5, 6), (6, 5), (7, 7), (8, 9), (9, 8)"));
    a.run(&link("hens", "(1, 2), (2, 1), (3, 3)"));
    a.run(&link("eggs", "(1, 1), (2, 2), (3, 3)"));

    a.run("DELETE FROM docs WHERE id IN (u(1), u(5)); DELETE FROM hens WHERE id = u(1)");
    tally(&mut a, SWEEP, 7);
    let left = |a: &mut Session| ["docs", "hens", "eggs"].map(|name| a.show(&visible(name)));
    assert_eq!(left(&mut a), ["7, 8, 9", "3", "3"]);

    assert_eq!(a.show(UNDO), "4");
    a.run("DELETE FROM docs WHERE id = u(8)");
    tally(&mut a, SWEEP, 1);
    assert_eq!(left(&mut a), ["2, 3, 4, 6, 7", "3", "3"]);
}

#[test]
fn the_grace_period_starts_anew_when_a_parent_comes_back_and_the_log_ends_with_its_retention() {
    let (cluster, mut a) = node(&[]);
    a.run("SELECT ring.add_reference('docs', 'owner', 'users', 'delete', grace => '3 hours')");
    a.run(r#"INSERT INTO users (doc, expires_at) VALUES ('{"k": 4}', now() + '1 hour'), ('{"k": 5}', NULL)"#);
    a.run(
        "INSERT INTO docs (id, doc)
         SELECT u(n), jsonb_build_object('owner', n) FROM generate_series(1, 5) AS n",
    );
    a.run("DELETE FROM users WHERE doc->'k' <> '4'");
    assert_eq!(a.show("SELECT ring.sweep(), ring.purge()"), "0|0");

    let at_hour = |hour| {
        skip_to_hour(&cluster, hour);
        let mut a = cluster.session("a");
        a.run("SET ring.sweep_log_retention = '3h'");
        a
    };
    let mut a = at_hour(2);
    a.run(r#"INSERT INTO users (doc) VALUES ('{"k": 2}'), ('{"k": 3}')"#);
    delete_user(&mut a, 3);
    a.run(r#"SELECT ring.patch('docs', u(5), '{"owner": 2}')"#);
    assert_eq!(a.show(DANGLING), "1|owner|1|deleted, 3|owner|3|deleted, 4|owner|4|expired");
    assert_eq!(a.show("SELECT ring.sweep()"), "0");

    let log = "SELECT number(id), reason FROM ring.sweep_log ORDER BY 1";
    let mut a = at_hour(4);
    tally(&mut a, SWEEP, 1);
    assert_eq!(a.show(log), "1|deleted");

    let mut a = at_hour(6);
    tally(&mut a, SWEEP, 2);
    assert_eq!(a.show(&visible("docs")), "2, 5");
    assert_eq!(a.show(log), "1|deleted, 3|deleted, 4|expired");

    let mut a = at_hour(8);
    assert_eq!(a.show(log), "3|deleted, 4|expired");
    assert_eq!(a.show(UNDO), "2");
    tally(&mut a, "ring.purge('docs')", 1);
    assert_eq!(a.show(&stored("docs")), "2, 3, 4, 5");
}

#[test]
fn following_the_hint_to_change_a_key_keeps_the_children() {
    let (_cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    put_docs(&mut a, &[r#"{"owner": 1}"#, r#"{"owner": 2}"#]);
    for change in ["doc['k'] = '9'", "id = ring.new_id()"] {
        let update = format!("UPDATE users SET {change} WHERE doc->'k' = '1'");
        a.refuses(&update, "0A000", "point every document that refers to the old one at the copy");
    }
    a.run(r#"INSERT INTO users (doc) SELECT doc || '{"k": 9}' FROM users WHERE doc->'k' = '1'"#);
    a.run("UPDATE docs SET doc['owner'] = '9' WHERE doc->'owner' = '1'");
    delete_user(&mut a, 1);
    delete_user(&mut a, 2);
    tally(&mut a, SWEEP, 1);
    assert_eq!(a.show(DOCS), r#"1|{"owner": 9}"#);
}
