//! A transaction whose locks are lost fails with `40001` and has written nothing, and a lock whose
//! holder is gone is freed.

use pgrx_tests::{Fault, Sql, assert_sqlstate, sqlstate};

use crate::support::*;

/// In each round a rival gets a row that the holder has not given up, so only one may commit.
#[test]
fn a_transaction_fails_if_a_rival_got_its_row_while_the_manager_was_away() {
    let cluster = three_nodes();
    for (round, fault) in (1..).zip([Fault::Killed, Fault::Frozen, Fault::Isolated]) {
        let [manager, first, second] = manager_and_others(&cluster);
        let mut holder = begin(&cluster, first, &format!("{}; {}", add(1, 100), add(2, 100)));
        let rival = start_waiting(&cluster, second, &add(1, 1));
        cluster.with_fault(fault, manager, || rival.finish().1.unwrap());
        assert_sqlstate(holder.batch_execute("COMMIT"), "40001");
        await_everywhere(&cluster, &format!("{}, 20, 30", 10 + round));
    }
}

#[test]
fn a_manager_that_restarts_does_not_grant_a_lock_twice() {
    let cluster = three_nodes();
    let [manager, first, _] = manager_and_others(&cluster);
    let mut holder = begin(&cluster, first, &add(1, 100));
    cluster.kill(manager);
    cluster.start_node(manager);
    let rival = cluster.session(manager).start(&add(1, 1));

    let committed = holder.batch_execute("COMMIT");
    assert!(committed.is_ok() || sqlstate(&committed) == Some("40001"), "{committed:?}");
    rival.finish().1.unwrap();
    await_everywhere(&cluster, if committed.is_ok() { "111, 20, 30" } else { "11, 20, 30" });
}

/// What each holder writes may rest on the row that it only locked.
#[test]
fn a_lost_lock_fails_a_transaction_that_writes_only_elsewhere() {
    let cluster = with_rows(untended(3), &["docs", "singles, replicas => 1"]);
    let [manager, first, second] = manager_and_others(&cluster);
    cluster.session(first).run("CREATE TABLE ordinary ()");
    let own_single = format!(
        "SELECT ring.put('singles', u(i), '{{}}') FROM generate_series(1, 100) i
         WHERE ring.replicas('singles', u(i)) = '{{{first}}}' LIMIT 1"
    );
    let writes = [&add(2, 100), &own_single, "INSERT INTO ordinary DEFAULT VALUES"];
    let holders = writes.map(|write| (begin(&cluster, first, &lock(1, "SHARE")), write));

    cluster.with_fault(Fault::Killed, manager, || cluster.session(second).run(&add(1, 1)));
    for (mut holder, write) in holders {
        assert_sqlstate(holder.batch_execute(&format!("{write}; COMMIT")), "40001");
    }
    await_everywhere(&cluster, "11, 20, 30");
    let written = "SELECT (SELECT count(*) FROM singles), (SELECT count(*) FROM ordinary)";
    assert_eq!(cluster.session(first).show(written), "0|0");
}

#[test]
fn the_locks_of_a_session_or_a_node_that_is_gone_are_freed() {
    let cluster = three_nodes();
    let [_, first, second] = manager_and_others(&cluster);
    let contend = || {
        let holder = begin(&cluster, first, &format!("{}; {}", add(1, 100), add(2, 100)));
        (holder, start_waiting(&cluster, second, &add(1, 1)))
    };

    let (holder, rival) = contend();
    drop(holder);
    rival.finish().1.unwrap();

    let (mut holder, rival) = contend();
    let pid = holder.show("SELECT pg_backend_pid()");
    cluster.client(first).run(&format!("SELECT pg_terminate_backend({pid})"));
    rival.finish().1.unwrap();

    let (mut holder, rival) = contend();
    cluster.with_fault(Fault::Frozen, first, || rival.finish().1.unwrap());
    assert_sqlstate(holder.batch_execute("COMMIT"), "40001");
    await_everywhere(&cluster, "13, 20, 30");

    let (_holder, rival) = contend();
    cluster.with_fault(Fault::Killed, first, || rival.finish().1.unwrap());
    await_everywhere(&cluster, "14, 20, 30");
}

#[test]
fn a_failover_that_is_left_half_done_is_begun_again() {
    let cluster = three_nodes();
    let [manager, first, second] = manager_and_others(&cluster);
    let mut holder = begin(&cluster, second, &add(1, 100));
    let claimed = cluster.fail_at(first, "term-claimed");
    cluster.with_fault(Fault::Killed, manager, || {
        cluster.session(first).refuses(&add(1, 1), "XX000", "term-claimed");
        claimed.release();
        cluster.session(second).run(&add(1, 1));
    });
    assert_sqlstate(holder.batch_execute("COMMIT"), "40001");
    await_everywhere(&cluster, "11, 20, 30");
}

#[test]
fn a_lock_keeps_rivals_out_or_is_lost_when_its_row_moves() {
    let cluster = three_nodes();
    let mut expected = 10;
    for copies in [1, 3] {
        let mut holder = begin(&cluster, "b", &add(1, 100));
        let mut rival = cluster.session("c");
        rival.run("SET lock_timeout = '100ms'");
        let race = || [rival.batch_execute(&add(1, 1)), holder.batch_execute("COMMIT")];
        let outcomes = change_copies(&cluster, copies, race);
        expected += match outcomes.each_ref().map(sqlstate) {
            [Some("55P03"), None] => 100,
            [None, Some("40001")] => 1,
            [Some("55P03"), Some("40001")] => 0,
            _ => panic!("with {copies} copies: {outcomes:?}"),
        };
    }
    await_everywhere(&cluster, &format!("{expected}, 20, 30"));
}
