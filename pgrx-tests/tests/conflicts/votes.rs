//! `put_if` at feature level 1, as during an upgrade from 0.1.0. Nothing locks there, so the replicas
//! vote on a transaction's one condition at its commit.

use pgrx_tests::{Cluster, Session, Sql, assert_sqlstate};

use crate::support::*;

const ALL: &str = "SELECT number(id), doc FROM docs ORDER BY 1";

#[test]
fn the_condition_is_judged_at_commit_and_binds_what_the_transaction_leaves() {
    let (cluster, _level, mut a) = holding_at_level_1(1, "{}");
    let before = a.show(&format!("SELECT {}", current(1)));
    a.run(&format!("BEGIN; {}", put_if(1, r#"{"n": 1}"#, &current(1))));
    let both = "SELECT * FROM ring.get_versioned('docs', u(1))";
    assert_eq!(a.show(both), format!(r#"{{"n": 1}}|{before}"#));
    cluster.session("a").run(&put(1, r#"{"n": 10}"#));
    a.refuses("COMMIT", "40001", "expected version");

    a.run(&[put_if(1, r#"{"n": 20}"#, &current(1)), increment(1, "n", "2")].join("; "));
    assert_eq!(a.show(ALL), r#"1|{"n": 22}"#);

    let delete_if = |version: &str| put_if(1, "{}", version) + "; SELECT ring.delete('docs', u(1))";
    a.refuses(&delete_if(&format!("'{before}'")), "40001", "expected version");
    assert_eq!(a.show(ALL), r#"1|{"n": 22}"#);
    a.run(&delete_if(&current(1)));
    assert_eq!(a.show(ALL), "");
}

#[test]
fn a_rollback_takes_the_condition_with_it() {
    let (_cluster, _level, mut a) = holding_at_level_1(1, "{}");
    let doomed = put_if(1, r#"{"n": 1}"#, "NULL");
    a.run(&format!("BEGIN; {}; ROLLBACK", put_if(2, "{}", "NULL")));
    a.run(&format!("BEGIN; {}; SAVEPOINT s; {doomed}; ROLLBACK TO s", put(1, r#"{"n": 2}"#)));
    a.run(&format!("{}; COMMIT", put_if(3, "{}", "NULL")));
    assert_eq!(a.show(ALL), r#"1|{"n": 2}, 3|{}"#);

    a.run(&format!("BEGIN; {doomed}; SAVEPOINT s; {doomed}; ROLLBACK TO s"));
    a.refuses("COMMIT", "40001", "already exists");
    a.run(&put_if(2, "{}", "NULL"));
    assert_eq!(a.show(ALL), r#"1|{"n": 2}, 2|{}, 3|{}"#);
}

#[test]
fn a_transaction_has_one_condition() {
    let (_cluster, _level, mut a) = holding_at_level_1(1, "{}");
    let first = put_if(1, r#"{"n": 1}"#, &current(1));
    a.refuses(&format!("{first}; {}", put_if(2, "{}", "NULL")), "0A000", "only one document");
    a.refuses(&format!("{first}; {}", put_if(1, "{}", "NULL")), "40001", "both versions");
    assert_eq!(a.show(ALL), "1|{}");
    a.run(&format!("{first}; {}", put_if(1, r#"{"n": 2}"#, &current(1))));
    assert_eq!(a.show(ALL), r#"1|{"n": 2}"#);
}

#[test]
fn put_if_refuses_to_decide_over_a_vote_that_it_cannot_read() {
    let (_cluster, _level, mut a) = holding_at_level_1(1, "{}");
    let [votes] = vote_tables(&mut a).try_into().expect("one table of votes");
    for damage in [r#"doc || '{"winners": 7}'"#, r#"doc || '{"doc": []}'"#, "'{}'"] {
        a.run(&put_if(1, r#"{"n": 1}"#, &current(1)));
        a.run(&format!("UPDATE {votes} SET doc = {damage}"));
        a.refuses(&put_if(1, r#"{"n": 2}"#, &current(1)), "XX001", "put_if vote");
        assert_eq!(a.show(ALL), r#"1|{"n": 1}"#);
        a.comes_to_show(
            &format!("SELECT ring.purge('docs'); SELECT count(*) FROM {votes}"),
            "0, 0",
        );
    }
}

/// Has `call` decided on a, which then fails to write it and dies.
fn leave_in_doubt(cluster: &Cluster, mut a: Session, call: &str) {
    let decided = cluster.fail_at("a", "commit-stamped");
    a.run("CREATE TABLE ledger ()");
    a.refuses(&format!("INSERT INTO ledger DEFAULT VALUES; {call}"), "40003", "commit-stamped");
    decided.release();
    assert_eq!(a.show("SELECT count(*) FROM ledger"), "0");
    cluster.kill("a");
}

#[test]
fn a_winner_whose_commit_is_in_doubt_is_completed_by_the_next_call() {
    let (cluster, _level, a) = holding_at_level_1(3, "{}");
    leave_in_doubt(&cluster, a, &put_if(2, r#"{"by": "a"}"#, "NULL"));
    let mut b = cluster.session("b");
    b.refuses(&put_if(2, r#"{"by": "b"}"#, "NULL"), "40001", "already exists");
    assert_eq!(b.show(&get(2)), r#"{"by": "a"}"#);
}

#[test]
fn repeating_a_call_in_doubt_settles_it_though_the_version_has_changed_without_a_put() {
    let (cluster, _level, mut a) = holding_at_level_1(3, "{}");
    let version = a.show(&format!("SELECT {}", current(1)));
    let call = put_if(1, r#"{"token": 7}"#, &format!("'{version}'"));
    leave_in_doubt(&cluster, a, &call);
    let mut b = cluster.session("b");
    b.run(&increment(1, "n", "1"));
    b.refuses(&call, "40001", "expected version");
    assert_eq!(b.show(&format!("{}->'token'", get(1))), "7");
}

#[test]
fn a_condition_from_before_the_level_rose_commits_unless_one_that_locks_has_won() {
    let (cluster, level, mut a) = holding_at_level_1(1, "{}");
    let [mut overtaken, mut rival] = ["a"; 2].map(|name| cluster.session(name));
    a.run(&format!("BEGIN; {}", put_if(2, "{}", "NULL")));
    overtaken.run(&format!("BEGIN; {}", put_if(3, "{}", "NULL")));
    level.release();
    let detail = "SELECT detail LIKE 'level 2%' FROM ring.health WHERE name = 'feature_level'";
    rival.comes_to_show(detail, "t");
    a.run("COMMIT");

    rival.run(&format!("BEGIN; {}", put_if(3, r#"{"rival": true}"#, "NULL")));
    let commit = overtaken.start("COMMIT");
    a.comes_to_show("SELECT count(*) FROM ring.locks WHERE NOT granted", "1");
    rival.run("COMMIT");
    assert_sqlstate(commit.finish().1, "40001");
    assert_eq!(a.show(ALL), r#"1|{}, 2|{}, 3|{"rival": true}"#);
}
