//! Declaring and dropping rules, and who may.

use pgrx_tests::Sql;

use super::{SWEEP, UNDO, delete_user, node, put_docs, refer};
use crate::support::{tally, visible};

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
fn rules_maintenance_and_the_log_follow_the_privileges_on_their_collections() {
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
    let maintenance = ["sweep", "repair", "purge", "pause_sweep", "resume_sweep"];
    let on =
        |collection: &str| maintenance.map(|call| format!("SELECT ring.{call}('{collection}')"));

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
    a.comes_to_show("SET ROLE watcher; SELECT bool_and(ok) FROM ring.health", "t");
    a.refuses("SELECT ring.sweep()", "42501", "ring_admin");
}
