//! What each kind of rule does, and how it is undone. One node is enough for that.

use pgrx_tests::{Cluster, Session, Sql};

use crate::support::{skip_to_hour, start, stored, tally, untended, visible};

const SWEEP: &str = "ring.sweep()";
const UNDO: &str = "SELECT ring.undo_sweep('docs', '-infinity')";
const DOCS: &str = "SELECT number(id), doc FROM docs ORDER BY 1";
const DANGLING: &str =
    "SELECT number(id), path, target, reason FROM ring.dangling('docs') ORDER BY 1, 2, 3";

/// With `docs`, and `users` whose key `k` is 1, 2 and 3.
fn node(more: &[&str]) -> (Cluster, Session) {
    let collections = [&["docs", "users, key => '{k}'"], more].concat();
    let cluster = start(untended(1).fake_clocks(), &collections);
    let mut a = cluster.session("a");
    a.run(
        "INSERT INTO users (doc) SELECT jsonb_build_object('k', k) FROM generate_series(1, 3) AS k",
    );
    (cluster, a)
}

/// Numbers them from 1.
#[track_caller]
fn put_docs(session: &mut Session, docs: &[&str]) {
    for (n, doc) in (1..).zip(docs) {
        session.run(&format!("SELECT ring.put('docs', u({n}), '{doc}')"));
    }
}

#[track_caller]
fn refer(session: &mut Session, arguments: &str) {
    session.run(&format!("SELECT ring.add_reference({arguments}, grace => '0')"));
}

#[track_caller]
fn delete_user(session: &mut Session, key: u32) {
    session.run(&format!("DELETE FROM users WHERE doc->'k' = '{key}'"));
}

#[test]
fn each_action_changes_only_what_dangles_is_logged_and_is_undone() {
    let (_cluster, mut a) = node(&[]);
    for (path, action) in [
        ("owner", "delete"),
        ("parts[].maker", "delete"),
        ("meta.editor", "unset"),
        ("lines[].seller", "unset"),
        ("tags[]", "pull"),
        ("items[].product", "pull"),
        ("seen_by", "report"),
    ] {
        refer(&mut a, &format!("'docs', '{path}', 'users', '{action}'"));
    }
    put_docs(
        &mut a,
        &[
            r#"{"owner": 1, "exact": 12345678901234567890.1234567890}"#,
            r#"{"parts": [{"maker": 2}, {"maker": 1}]}"#,
            r#"{"meta": {"at": 5, "editor": 1}}"#,
            r#"{"lines": [{"n": 1, "seller": 1}, {"seller": 2}]}"#,
            r#"{"tags": [1, 2, 1.0, 3]}"#,
            r#"{"items": [{"product": 2}, {"n": 4, "product": 1}, {}]}"#,
            r#"{"seen_by": 1}"#,
            r#"{"owner": 2, "tags": [], "meta": null, "seen_by": null}"#,
        ],
    );
    a.run("UPDATE docs SET expires_at = '2999-01-01' WHERE id IN (u(1), u(3))");
    let rows = "SELECT * FROM docs ORDER BY id";
    let before = a.show(rows);
    a.run("CREATE TABLE before AS TABLE docs");
    assert_eq!(a.show(DANGLING), "");

    delete_user(&mut a, 1);
    assert_eq!(
        a.show(DANGLING),
        "1|owner|1|deleted, 2|parts[].maker|1|deleted, 3|meta.editor|1|deleted, \
         4|lines[].seller|1|deleted, 5|tags[]|1|deleted, 5|tags[]|1.0|deleted, \
         6|items[].product|1|deleted, 7|seen_by|1|deleted"
    );
    assert_eq!(a.show(rows), before);

    tally(&mut a, "ring.sweep('docs')", 6);
    assert_eq!(
        a.show("SELECT number(id), doc FROM (TABLE docs EXCEPT TABLE before) AS new ORDER BY 1"),
        [
            r#"3|{"meta": {"at": 5}}"#,
            r#"4|{"lines": [{"n": 1}, {"seller": 2}]}"#,
            r#"5|{"tags": [2, 3]}"#,
            r#"6|{"items": [{"product": 2}, {}]}"#,
        ]
        .join(", ")
    );
    assert_eq!(a.show(&visible("docs")), "3, 4, 5, 6, 7, 8");
    assert_eq!(a.show(DANGLING), "7|seen_by|1|deleted");
    assert_eq!(
        a.show(
            "SELECT number(id), action, targets, reason, log.doc::text = before.doc::text
             FROM ring.sweep_log AS log LEFT JOIN before USING (id) ORDER BY 1"
        ),
        "1|delete|{1}|deleted|t, 2|delete|{1}|deleted|t, 3|unset|{1}|deleted|t, \
         4|unset|{1}|deleted|t, 5|pull|{1,1.0}|deleted|t, 6|pull|{1}|deleted|t"
    );

    // The log is enough, once the swept documents themselves are purged.
    tally(&mut a, "ring.purge('docs')", 2);
    assert_eq!(a.show("SELECT ring.undo_sweep('docs', now())"), "0");
    assert_eq!(a.show("SELECT ring.undo_sweep('docs', '-infinity', u(1))"), "1");
    assert_eq!(a.show(UNDO), "5");
    assert_eq!(a.show(rows), before);
    assert_eq!(a.show(UNDO), "0");

    // They are spared for that parent, and for no other.
    delete_user(&mut a, 3);
    tally(&mut a, SWEEP, 1);
    assert_eq!(a.show("TABLE docs EXCEPT TABLE before").matches('|').count(), 2);
    assert_eq!(a.show("SELECT doc FROM docs WHERE id = u(5)"), r#"{"tags": [1, 2, 1.0]}"#);
}

#[test]
fn undo_keeps_what_users_wrote_since_and_follows_its_transaction() {
    let (_cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    refer(&mut a, "'docs', 'editor', 'users', 'unset'");
    refer(&mut a, "'docs', 'tags[]', 'users', 'pull'");
    let (owned, edited) = (r#"{"owner": 1}"#, r#"{"editor": 1}"#);
    put_docs(&mut a, &[owned, owned, edited, edited, r#"{"tags": [1, 2]}"#, owned]);
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 6);

    a.run(
        r#"SELECT ring.put('docs', u(1), '{"anew": 1}'), ring.delete('docs', u(2)),
                  ring.patch('docs', u(3), '{"editor": 2}'), ring.patch('docs', u(4), '{"n": 1}'),
                  ring.patch('docs', u(5), '{"tags": [2, 3]}')"#,
    );
    let swept = a.show(DOCS);
    a.run(&format!("BEGIN; {UNDO}; ROLLBACK"));
    assert_eq!(a.show(DOCS), swept);
    assert_eq!(a.show("SELECT count(undone_at) FROM ring.sweep_log"), "0");

    assert_eq!(a.show(&format!("BEGIN; {UNDO}; {UNDO}; COMMIT")), "3, 0");
    assert_eq!(
        a.show(DOCS),
        r#"1|{"anew": 1}, 3|{"editor": 2}, 4|{"n": 1, "editor": 1}, 5|{"tags": [1, 2, 3]}, 6|{"owner": 1}"#
    );
}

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
fn a_referenced_collection_cannot_go_until_its_reference_has() {
    let (_cluster, mut a) = node(&[]);
    for _ in 0..2 {
        refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    }
    let listed = "SELECT collection, path, parent, on_dangling, paused FROM ring.references";
    assert_eq!(a.show(listed), "public.docs|owner|public.users|delete|f");
    assert_eq!(a.show("SELECT name FROM ring.collections ORDER BY 1"), "docs, users");
    for statement in ["SELECT ring.drop_collection('users')", "TRUNCATE users"] {
        a.refuses(statement, "2BP01", "ring.drop_reference");
    }
    assert_eq!(a.show("SELECT count(*) FROM users"), "3");

    // The rule outlives a truncation of the child, and what it had swept does not.
    put_docs(&mut a, &["{}", "{}", r#"{"owner": 3}"#]);
    delete_user(&mut a, 3);
    tally(&mut a, SWEEP, 1);
    a.run("TRUNCATE docs");
    assert_eq!(a.show(UNDO), "0");
    put_docs(&mut a, &[r#"{"owner": 1}"#, r#"{"owner": 2}"#]);
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 1);

    a.run("SELECT ring.drop_reference('docs', 'owner')");
    delete_user(&mut a, 2);
    assert_eq!(a.show("SELECT ring.sweep()"), "0");
    assert_eq!(a.show(UNDO), "1");
    assert_eq!(a.show(&visible("docs")), "1, 2");
    a.run("TRUNCATE users");

    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    refer(&mut a, "'docs', 'up', 'docs', 'delete'");
    a.run("SELECT ring.drop_collection('docs')");
    a.run("SELECT ring.drop_collection('users')");
    assert_eq!(a.show(&format!("{listed}; TABLE ring.sweep_log")), "");
    a.comes_to_show("SELECT tablename FROM pg_tables WHERE tablename LIKE 'copies%'", "");
}

#[test]
fn awkward_documents_pass_through_the_sweeper_and_its_log_unchanged() {
    let (_cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    refer(&mut a, r#"'docs', 'it''s "odd".tags[]', 'users', 'pull'"#);
    a.run(
        r#"CREATE TABLE awkward AS SELECT value::jsonb FROM unnest(ARRAY[
               repeat('[', 497) || repeat(']', 497), '1e400', '0.10', 'true', '{"k": 1}',
               '"\ud83d\ude00 \" \\ \n"', to_json(repeat('x', 3000000))::text]) AS value;
           INSERT INTO docs (doc)
           SELECT doc FROM awkward, LATERAL (VALUES
               (jsonb_build_object('owner', 1, 'nested', jsonb_build_array(jsonb_build_array(value)))),
               (jsonb_build_object('owner', value)),
               (jsonb_build_object('it''s "odd"', jsonb_build_object('tags', jsonb_build_array(value, 1))))
           ) AS docs (doc)"#,
    );
    let fingerprint = "SELECT count(*), md5(string_agg(doc::text, '' ORDER BY id)) FROM docs";
    let before = a.show(fingerprint);

    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 14);
    assert_eq!(a.show("SELECT count(*) FROM ring.dangling('docs')"), "14");
    assert_eq!(a.show("SELECT count(doc) FROM ring.sweep_log"), "14");
    tally(&mut a, "ring.purge('docs')", 7);
    assert_eq!(a.show(UNDO), "14");
    assert_eq!(a.show(fingerprint), before);
}

#[test]
fn a_rule_that_cannot_work_is_refused() {
    let (_cluster, mut a) = node(&["seats, key => '{hall, seat}'"]);
    a.run("CREATE TABLE ordinary ()");
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    for (arguments, cause) in [
        ("NULL, 'p', 'users', 'delete'", "null"),
        ("'docs', NULL, 'users', 'delete'", "path"),
        ("'docs', 'p', NULL, 'delete'", "parent"),
        ("'docs', 'p', 'users', NULL", "on_dangling"),
        ("'docs', 'p', 'users', 'cascade'", "cascade"),
        ("'docs', '', 'users', 'delete'", "not a path"),
        ("'docs', 'a..b', 'users', 'delete'", "not a path"),
        ("'docs', '[]', 'users', 'delete'", "not a path"),
        ("'docs', 'tags[0]', 'users', 'delete'", "not a path"),
        ("'docs', repeat('a.', 5000) || 'a', 'users', 'delete'", "not a path"),
        ("'docs', 'p', 'users', 'pull'", "[]"),
        ("'docs', 'p[]', 'users', 'unset'", "pull"),
        ("'seats', 'hall', 'users', 'unset'", "hall"),
        ("'docs', 'p', 'users', 'delete', grace => '-1 s'", "grace"),
        ("'docs', 'p', 'users', 'delete', grace => NULL", "grace"),
        ("'docs', 'p', 'users', 'delete', missing_grace => '-1 s'", "missing_grace"),
        ("'docs', 'p', 'seats', 'delete', prefix => 's/'", "prefix"),
        ("'docs', 'p', 'users', 'delete', prefix => repeat('x', 5000)", "prefix"),
        ("'docs', 'p', 'users', 'delete', copy => '[]'", "copy"),
        (r#"'docs', 'p', 'users', 'delete', copy => '{"a": 1}'"#, "copy"),
        (r#"'docs', 'p', 'users', 'delete', copy => '{"a.b": "c"}'"#, "a.b"),
        (r#"'docs', 'p', 'users', 'delete', copy => '{"owner": "c"}'"#, "owner"),
        (r#"'docs', 'p[]', 'users', 'delete', copy => '{"a": "c"}'"#, "several"),
        (r#"'seats', 'p', 'users', 'delete', copy => '{"seat": "c"}'"#, "seat"),
        ("'docs', 'owner', 'users', 'unset'", "another definition"),
        ("'docs', 'p', 'ordinary', 'delete'", "ordinary"),
    ] {
        a.refuses(&format!("SELECT ring.add_reference({arguments})"), "22023", cause);
    }
    for (call, cause) in [
        ("drop_reference('docs', 'other')", "other"),
        ("pause_sweep(NULL)", "null"),
        ("dangling('ordinary')", "ordinary"),
        ("undo_sweep('docs', NULL)", "since"),
        ("sweep('ordinary')", "ordinary"),
        ("repair('ordinary')", "ordinary"),
        ("purge('ordinary')", "ordinary"),
    ] {
        a.refuses(&format!("SELECT ring.{call}"), "22023", cause);
    }
    assert_eq!(a.show("SELECT path FROM ring.references"), "owner");
}

#[test]
fn rules_upkeep_and_the_log_follow_the_privileges_on_their_collections() {
    let (_cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    put_docs(&mut a, &[r#"{"owner": 1}"#]);
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 1);
    a.run(
        "CREATE ROLE app; CREATE ROLE admin IN ROLE ring_admin; CREATE ROLE watcher IN ROLE ring_monitor;
         GRANT CREATE ON SCHEMA public TO app; SET ROLE app",
    );
    a.run("SELECT ring.create_collection('mine')");
    let upkeep = ["sweep", "repair", "purge", "pause_sweep", "resume_sweep"];
    let on = |collection: &str| upkeep.map(|call| format!("SELECT ring.{call}('{collection}')"));

    on("docs").iter().for_each(|call| a.refuses(call, "42501", "docs"));
    on("mine").iter().for_each(|call| a.run(call));
    for (call, cause) in [
        ("add_reference('docs', 'p', 'mine', 'delete')", "docs"),
        ("add_reference('mine', 'p', 'users', 'delete')", "users"),
        ("drop_reference('docs', 'owner')", "docs"),
        ("dangling('docs')", "docs"),
        ("undo_sweep('docs', '-infinity')", "docs"),
        ("undo_sweep(NULL, '-infinity')", "docs"),
        ("sweep()", "ring_admin"),
        ("repair()", "ring_admin"),
        ("purge()", "ring_admin"),
    ] {
        a.refuses(&format!("SELECT ring.{call}"), "42501", cause);
    }
    a.refuses("TABLE ring.health", "42501", "health");
    a.refuses("SET ring.tombstone_min_age = 0", "42501", "tombstone_min_age");
    let logged = "SELECT count(*) FROM ring.sweep_log";
    assert_eq!(a.show(logged), "0");

    a.run("RESET ROLE; GRANT SELECT ON docs TO app; SET ROLE app");
    assert_eq!(a.show(logged), "1");
    a.refuses(UNDO, "42501", "docs");
    a.refuses("SELECT ring.dangling('docs')", "42501", "users");

    a.run("RESET ROLE; GRANT SELECT ON users TO app; GRANT INSERT, UPDATE ON docs TO app; SET ROLE app");
    a.refuses(
        r#"SELECT ring.add_reference('mine', 'p', 'users', 'report', copy => '{"a": "k"}')"#,
        "42501",
        "users",
    );
    a.refuses("SELECT ring.add_reference('mine', 'p', 'users', 'delete')", "42501", "users");
    a.run("RESET ROLE; GRANT REFERENCES ON users TO app; SET ROLE app");
    refer(&mut a, "'mine', 'p', 'users', 'delete'");
    assert_eq!(a.show(UNDO), "1");

    a.run("RESET ROLE; CREATE ROLE parents; ALTER TABLE users OWNER TO parents; SET ROLE parents");
    a.run("SELECT ring.drop_reference('mine', 'p')");

    a.run("SET ROLE admin; SELECT ring.sweep(), ring.repair(), ring.purge()");
    on("docs").iter().for_each(|call| a.run(call));
    assert_eq!(a.show(logged), "0");
    assert_eq!(a.show("SET ROLE watcher; SELECT bool_and(ok) FROM ring.health"), "t");
    a.refuses("SELECT ring.sweep()", "42501", "ring_admin");
}

#[test]
fn undo_does_not_bring_back_what_a_user_deleted_since_even_after_a_purge() {
    let (_cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    put_docs(&mut a, &[r#"{"owner": 1}"#; 3]);
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 3);
    a.run("SELECT ring.put('docs', u(1), '{}')");
    a.run("SELECT ring.delete('docs', u(1)), ring.delete('docs', u(2))");
    tally(&mut a, "ring.purge('docs')", 3);

    assert_eq!(a.show(UNDO), "1");
    assert_eq!(a.show(&visible("docs")), "3");
}

#[test]
fn an_undo_that_is_rolled_back_spares_nothing() {
    let (cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    put_docs(&mut a, &[r#"{"owner": 1}"#]);
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 1);
    assert_eq!(a.show(&format!("BEGIN; {UNDO}; ROLLBACK")), "1");

    skip_to_hour(&cluster, 1);
    let mut a = cluster.session("a");
    put_docs(&mut a, &[r#"{"owner": 1}"#]);
    tally(&mut a, SWEEP, 1);
}

#[test]
fn copying_never_strips_a_field_goes_round_in_circles_or_fills_memory() {
    let (_cluster, mut a) = node(&[]);
    put_docs(&mut a, &[r#"{"owner": 1, "title": "kept"}"#; 40]);
    refer(
        &mut a,
        r#"'docs', 'owner', 'users', 'report', copy => '{"title": "nmae", "bio": "bio"}'"#,
    );
    // Several parcels' worth.
    a.run("UPDATE users SET doc['bio'] = to_jsonb(repeat('x', 200000))");
    tally(&mut a, SWEEP, 40);
    assert_eq!(
        a.show("SELECT DISTINCT doc->>'title', length(doc->>'bio') FROM docs"),
        "kept|200000"
    );

    for cycle in [
        r#"'docs', 'peer', 'docs', 'report', copy => '{"x": "x"}'"#,
        r#"'users', 'best', 'docs', 'report', copy => '{"bio": "bio.text"}'"#,
    ] {
        a.refuses(&format!("SELECT ring.add_reference({cycle})"), "22023", "a copy of itself");
    }
}
