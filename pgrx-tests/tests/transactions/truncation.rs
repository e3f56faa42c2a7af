//! A truncation is declared apart from its transaction's writes, and waits for no row lock. No rival
//! may lose anything unseen through that.

use pgrx_tests::{Fault, Sql, assert_sqlstate};

use crate::support::*;

const RELOAD: &str = r#"TRUNCATE docs; INSERT INTO docs (id, doc) VALUES (u(1), '{"n": 1}')"#;
const RIVAL: &str = r#"INSERT INTO docs (id, doc) VALUES (u(1), '{"n": 2}')"#;

#[test]
fn an_insert_waits_for_the_reload_that_has_its_id() {
    let cluster = three_nodes();
    let stamped = cluster.hold_at("a", "commit-stamped");
    let commit = begin(&cluster, "a", RELOAD).start("COMMIT");
    stamped.await_arrival();
    cluster.session("b").comes_to_show(VALUES, "");
    let rival = start_waiting(&cluster, "b", RIVAL);
    stamped.release();

    commit.finish().1.unwrap();
    assert_sqlstate(rival.finish().1, "23505");
    await_everywhere(&cluster, "1");
}

#[test]
fn a_reload_does_not_overwrite_an_insert_that_came_after_its_truncation() {
    let cluster = three_nodes();
    let declared = cluster.hold_at("a", "commit-declared");
    let commit = begin(&cluster, "a", RELOAD).start("COMMIT");
    declared.await_arrival();
    let mut b = cluster.session("b");
    b.comes_to_show(VALUES, "");
    b.run(RIVAL);
    declared.release();

    assert_sqlstate(commit.finish().1, "40003");
    await_everywhere(&cluster, "2");
}

#[test]
fn a_commit_that_loses_its_locks_after_its_truncation_does_not_say_that_nothing_happened() {
    let cluster = with_rows(untended(3), &["docs", "others"]);
    let [manager, first, second] = manager_and_others(&cluster);
    let reload = "TRUNCATE others; INSERT INTO others (doc) VALUES ('{}')";
    // At a weak level, so that the reload takes no lock, and the loss shows only in the votes.
    let weak = "SET LOCAL ring.write_consistency = 'one'";
    let mut holder = begin(&cluster, first, &format!("{}; {weak}; {reload}", lock(1, "SHARE")));
    cluster.with_fault(Fault::Killed, manager, || cluster.session(second).run(&add(1, 1)));
    assert_sqlstate(holder.batch_execute("COMMIT"), "40003");
}

#[test]
fn only_another_transactions_truncation_costs_a_holder_its_locks() {
    let cluster = with_rows(untended(3), &["docs", "others"]);
    let write_elsewhere = "INSERT INTO others (doc) VALUES ('{}')";
    let mut holder = begin(&cluster, "a", &lock(1, "UPDATE"));
    cluster.session("b").run(&format!("BEGIN; {RELOAD}; COMMIT"));
    assert_sqlstate(holder.batch_execute(&format!("{write_elsewhere}; COMMIT")), "40001");
    assert_eq!(cluster.session("b").show("SELECT count(*) FROM others"), "0");

    let own = format!("{}; {write_elsewhere}; {RELOAD}", lock(1, "UPDATE"));
    begin(&cluster, "b", &own).run("COMMIT");
    await_everywhere(&cluster, "1");
}
