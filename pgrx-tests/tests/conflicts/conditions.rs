//! What `put_if` and versions mean within one session.

use pgrx_tests::Sql;

use crate::support::*;

const ALL: &str = "SELECT number(id), doc FROM docs ORDER BY 1";

#[test]
fn a_version_changes_with_every_write_and_is_the_same_on_every_node() {
    let (cluster, mut a) = holding(3, r#"{"n": 1}"#);
    let version = format!("SELECT {}", current(1));
    let mut seen = vec![a.show(&version)];
    for write in [
        put(1, r#"{"n": 1}"#),
        r#"SELECT ring.patch('docs', u(1), '{"n": 1}')"#.into(),
        increment(1, "n", "0"),
        put_if(1, r#"{"n": 1}"#, &current(1)),
    ] {
        a.run(&write);
        let now = a.show(&version);
        assert!(!seen.contains(&now), "{write}");
        let both = "SELECT * FROM ring.get_versioned('docs', u(1)::varchar)";
        assert_on_each_node(&cluster, both, &format!(r#"{{"n": 1}}|{now}"#));
        let stale = format!("'{}'", seen.last().unwrap());
        a.refuses(&put_if(1, "{}", &stale), "40001", "does not have the expected version");
        seen.push(now);
    }
    a.run("SELECT ring.delete('docs', u(1))");
    for id in [1, 2] {
        let absent = format!("SELECT *, {} FROM ring.get_versioned('docs', u({id}))", current(id));
        assert_eq!(a.show(&absent), "null|null|null");
        a.refuses(&put_if(id, "{}", &format!("'{}'", seen[0])), "40001", "does not exist");
        a.run(&put_if(id, "{}", "NULL"));
    }
    assert_eq!(a.show(ALL), "1|{}, 2|{}");
}

#[test]
fn a_failed_condition_leaves_nothing_of_its_transaction() {
    let (cluster, mut a) = holding(3, r#"{"n": 1}"#);
    a.run(&format!("CREATE TABLE ledger (); {}", put(2, r#"{"n": 2}"#)));
    for level in ["any", "quorum"] {
        a.at(level).run("BEGIN; INSERT INTO ledger DEFAULT VALUES");
        // More than one write batch holds, on both sides of the document in the order of keys.
        a.run("SELECT ring.put('docs', u(n), '{}') FROM generate_series(10, 2000) AS n");
        a.run(&increment(2, "n", "1"));
        a.refuses(&put_if(1, r#"{"n": 0}"#, "NULL"), "40001", "already exists");
        a.run("COMMIT");
    }
    assert_eq!(a.show("SELECT count(*) FROM ledger"), "0");
    await_sync(&mut a);
    let held = "SELECT number(id), doc FROM ring.local('docs') ORDER BY 1";
    assert_on_each_node(&cluster, held, r#"1|{"n": 1}, 2|{"n": 2}"#);
}

#[test]
fn the_condition_holds_until_the_commit_and_covers_what_the_transaction_leaves() {
    let (cluster, mut a) = holding(1, "{}");
    let before = a.show(&format!("SELECT {}", current(1)));
    a.run(&format!("BEGIN; {}", put_if(1, r#"{"n": 1}"#, &current(1))));
    let both = "SELECT * FROM ring.get_versioned('docs', u(1))";
    assert_eq!(a.show(both), format!(r#"{{"n": 1}}|{before}"#));
    let rival = start_waiting(cluster.session("a"), &increment(1, "n", "10"), &mut a);
    a.run("COMMIT");
    rival.finish().1.unwrap();
    assert_eq!(a.show(ALL), r#"1|{"n": 11}"#);

    a.run(&[put_if(1, r#"{"n": 20}"#, &current(1)), increment(1, "n", "2")].join("; "));
    assert_eq!(a.show(ALL), r#"1|{"n": 22}"#);

    let delete_if = |version: &str| put_if(1, "{}", version) + "; SELECT ring.delete('docs', u(1))";
    a.refuses(&delete_if(&format!("'{before}'")), "40001", "expected version");
    assert_eq!(a.show(ALL), r#"1|{"n": 22}"#);
    a.run(&delete_if(&current(1)));
    assert_eq!(a.show(ALL), "");
}

#[test]
fn a_transaction_goes_on_after_a_failed_condition_that_it_catches() {
    let (_cluster, mut a) = holding(1, "{}");
    a.run(&format!("BEGIN; {}; ROLLBACK", put_if(2, "{}", "NULL")));
    a.run(&format!("BEGIN; {}; SAVEPOINT s", put(1, r#"{"n": 2}"#)));
    a.refuses(&put_if(1, r#"{"n": 1}"#, "NULL"), "40001", "already exists");
    a.run(&format!("ROLLBACK TO s; {}; COMMIT", put_if(3, "{}", "NULL")));
    assert_eq!(a.show(ALL), r#"1|{"n": 2}, 3|{}"#);
}

#[test]
fn a_transaction_has_any_number_of_conditions_each_on_the_committed_version() {
    let (_cluster, mut a) = holding(3, "{}");
    let first = put_if(1, r#"{"n": 1}"#, &current(1));
    let many = "SELECT ring.put_if('docs', u(n), '{}', NULL) FROM generate_series(2, 20) AS n";
    let count = "SELECT count(*), sum((doc->'n')::int) FROM docs";
    a.refuses(&format!("{first}; {many}; {}", put_if(1, "{}", "NULL")), "40001", "already exists");
    assert_eq!(a.show(count), "1|null");
    a.run(&format!("{first}; {many}; {}", put_if(1, r#"{"n": 2}"#, &current(1))));
    assert_eq!(a.show(count), "20|2");
}

#[test]
fn a_document_put_with_a_ttl_can_be_claimed_again_once_it_has_expired() {
    let (_cluster, mut a) = holding(1, "{}");
    a.run("SELECT ring.put_if('docs', u(2)::varchar, '{}', NULL, ttl => '1 hour')");
    let expiry =
        "SELECT expires_at - now() BETWEEN '50 min' AND '1 hour' FROM docs WHERE id = u(2)";
    assert_eq!(a.show(expiry), "t");
    a.refuses(&put_if(2, "{}", "NULL"), "40001", "already exists");

    a.run(&put_if(2, "{}", &format!("{}, ttl => '1 ms'", current(2))));
    a.comes_to_show(&get(2), "null");
    let expired = a.show("SELECT quote_literal(version) FROM ring.copies('docs', u(2))");
    a.refuses(&put_if(2, "{}", &expired), "40001", "does not exist");
    a.run(&put_if(2, r#"{"n": 2}"#, "NULL"));
    assert_eq!(a.show("SELECT doc, expires_at FROM docs WHERE id = u(2)"), r#"{"n": 2}|null"#);
}

#[test]
fn put_if_checks_its_document_as_put_does() {
    let (_cluster, mut a) = holding(1, "{}");
    a.run("SELECT ring.create_collection('users', key => '{login}')");
    for (arguments, sqlstate, cause) in [
        ("NULL, u(2), '{}', NULL", "22023", "collection"),
        ("'docs', NULL, '{}', NULL", "22023", "id"),
        ("'docs', u(2), NULL, NULL", "22023", "doc"),
        ("'docs', u(2), '[]', NULL", "22023", "object"),
        ("'docs', u(2), '{}', NULL, ttl => '-1 s'", "22023", "ttl"),
        ("'docs', u(2), jsonb_build_object('a', repeat('x', 17000000)), NULL", "54000", "MB"),
        (r#"'users', u(2), '{"login": "ada"}', NULL"#, "22023", "id"),
        ("'docs', u(1), '{}', 'no version'", "40001", "expected version"),
    ] {
        a.refuses(&format!("SELECT ring.put_if({arguments})"), sqlstate, cause);
    }

    let deep = format!("{}1e400{}", r#"{"a": "#.repeat(500), "}".repeat(500));
    a.run(&put_if(2, &deep, "NULL"));
    assert_eq!(a.show(&format!("{}::text = '{deep}'::jsonb::text", get(2))), "t");
    a.run(&put_if(2, "{}", &current(2)));
}

#[test]
fn put_if_with_no_ttl_keeps_the_expiry() {
    let cluster = start(untended(1), &["docs, ttl => '2 hours'"]);
    let mut a = cluster.session("a");
    let expiry = "SELECT expires_at FROM docs";
    let hours = "SELECT round(extract(epoch FROM expires_at - now()) / 3600) FROM docs";
    let swap = put_if(1, r#"{"n": 1}"#, &current(1));
    a.run(&put_if(1, "{}", "NULL"));
    assert_eq!(a.show(hours), "2");

    for at in ["'2999-01-01'", "NULL"] {
        let set = format!("UPDATE docs SET expires_at = {at} RETURNING expires_at");
        let before = a.show(&set);
        assert_eq!(a.show(&format!("{swap} IS NULL; {expiry}")), format!("f, {before}"));
        assert_eq!(a.show(expiry), before);
        a.run(&put(1, "{}"));
        a.run(&format!("{set}; {swap}"));
        assert_eq!(a.show(expiry), before);
    }
    a.run(&put_if(1, "{}", &format!("{}, ttl => '5 hours'", current(1))));
    assert_eq!(a.show(hours), "5");
}
