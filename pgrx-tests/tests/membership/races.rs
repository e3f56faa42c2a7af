//! Writes and declarations that cross a change of the cluster's state.

use pgrx_tests::{Sql, assert_sqlstate, eventually, sqlstate};

use crate::hold::{Hold, Step, add_ballast, lock_copies};
use crate::support::{
    ABC, LEAVE, MEMBERS, NODES, assert_placed, servers, settle, start, write, writing,
};

#[test]
fn writes_through_a_node_that_has_not_heard_of_a_join_end_on_the_new_owners() {
    let (cluster, mut expected) = start(servers(4, 3));
    let [mut a, mut c, mut spanning, mut locking, mut blocker] =
        ["a", "c", "c", "c", "c"].map(|name| cluster.session(name));
    let (sql, written) = writing(301..=350, "begun before the join, committed after it");
    spanning.at("one").run(&format!("BEGIN; {sql}"));
    expected.extend(written);
    let (sql, written) = writing(351..=400, "locked before the join, committed during it");
    locking.run(&format!("BEGIN; {sql}"));
    expected.extend(written);
    let rounds_are_over = cluster.hold_at("a", "move-copying");

    // c can vote and commit, but cannot install a new placement.
    blocker.run("BEGIN; LOCK ring_store.node IN ROW SHARE MODE");
    let join = cluster.session("d").start(&cluster.join_call("d", "a", None));
    a.comes_to_show(NODES, "a|normal, b|normal, c|normal, d|joining");
    assert_eq!(c.show(MEMBERS), "a, b, c");

    let (sql, written) = writing(1..=50, "unaware");
    let pid: i32 = c.value("SELECT pg_backend_pid()");
    let unaware = c.start(&sql);
    let waits = format!(
        "SELECT wait_event_type IN ('Extension', 'Lock') FROM pg_stat_activity WHERE pid = {pid}"
    );
    let mut watcher = cluster.session("c");
    eventually("the write is under way", || unaware.has_ended() || watcher.show(&waits) == "t");
    drop(blocker);
    unaware.finish().1.unwrap();
    expected.extend(written);

    rounds_are_over.await_arrival();
    locking.run("COMMIT");
    drop(rounds_are_over);
    join.finish().1.unwrap();
    spanning.run("COMMIT");
    settle(&mut a);
    assert_placed(&cluster, &["a", "b", "c", "d"], 3, &expected);
}

#[test]
fn a_write_that_pauses_on_a_leaving_coordinator_survives_or_is_not_acknowledged() {
    let (cluster, mut expected) = start(servers(4, 4));
    let lock = lock_copies(&cluster, "d", "docs", "SHARE");
    // At this level no other node has the write before the local commit.
    let (sql, written) = writing(1..=50, "paused");
    let paused = cluster.session("d").start(&format!("SET ring.write_consistency = 'any'; {sql}"));
    let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND mode = 'RowExclusiveLock'";
    cluster.client("d").comes_to_show(waiting, "1");

    let leave = cluster.session("d").start(LEAVE);
    let mut a = cluster.session("a");
    eventually("the leave has begun, or waits for the write", || {
        a.show(NODES).contains("d|leaving")
            || cluster.client("d").show("SELECT count(*) > 1 FROM pg_locks WHERE NOT granted")
                == "t"
    });
    drop(lock);

    match paused.finish().1 {
        Ok(()) => expected.extend(written),
        refused => assert!(matches!(sqlstate(&refused), Some("53000" | "55000")), "{refused:?}"),
    }
    leave.finish().1.unwrap();
    cluster.kill("d");
    assert_placed(&cluster, &ABC, 3, &expected);
}

#[test]
fn creating_a_collection_that_has_just_arrived_waits_for_its_table() {
    let cluster = servers(3, 3).start();
    let create = "SELECT ring.create_collection('late')";
    let mut blocker = cluster.session("a");
    blocker.run(&format!("BEGIN; {create}"));
    cluster.session("b").run(create);
    let is_declared = "SELECT count(*) FROM ring.collections WHERE name = 'late'";
    cluster.client("a").comes_to_show(is_declared, "1");

    let second = cluster.session("a").start(&format!("{create}; SELECT ring.put('late', '{{}}')"));
    eventually("the second creation waits, or has ended", || {
        second.has_ended()
            || blocker.show("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted") == "t"
    });
    blocker.run("ROLLBACK");
    second.finish().1.unwrap();
    assert_eq!(blocker.show("SELECT count(*) FROM late"), "1");
}

#[test]
fn one_name_created_on_two_nodes_at_once_has_one_definition_and_loses_no_write() {
    let cluster = servers(3, 3).start();
    let mut c = cluster.session("c");
    for round in 0..6 {
        let (name, copies_on_b) = (format!("docs_{round}"), 2 + round % 2);
        let creations = [("a", 3), ("b", copies_on_b)].map(|(node, copies)| {
            let sql = format!(
                r#"SELECT ring.create_collection('{name}', {copies});
                   SELECT ring.put('{name}', '{{"by": "{node}"}}')"#
            );
            (node, copies, cluster.session(node).start(&sql))
        });
        let mut winners = Vec::new();
        for (node, copies, creation) in creations {
            let (_, result) = creation.finish();
            if result.is_err() {
                assert!(assert_sqlstate(result, "22023").message().contains("another definition"));
                continue;
            }
            winners.push(node);
            let defined = format!("SELECT replicas FROM ring.collections WHERE name = '{name}'");
            ABC.iter()
                .for_each(|any| cluster.client(any).comes_to_show(&defined, &copies.to_string()));
        }
        assert_eq!(winners.len(), if copies_on_b == 3 { 2 } else { 1 });
        settle(&mut c);
        assert_eq!(
            c.show(&format!("SELECT doc->>'by' FROM {name} ORDER BY 1")),
            winners.join(", ")
        );
    }
}

#[test]
fn collections_can_be_created_truncated_and_dropped_during_a_join() {
    let (cluster, _) = start(servers(4, 3));
    add_ballast(&cluster);
    let mut hold = Hold::at(&cluster, Step::Copying);
    let join = cluster.session("d").start(&cluster.join_call("d", "a", None));
    hold.await_arrival();

    let mut b = cluster.session("b");
    b.run("TRUNCATE docs");
    let expected = write(&mut b, 151..=250, "after the truncation");
    b.run("SELECT ring.create_collection('late', replicas => 1)");
    b.run("SELECT ring.put('late', '{}') FROM generate_series(1, 50)");
    // The join is in the middle of this one. c can drop its table only once the lock is gone.
    let dropping = b.start("SELECT ring.drop_collection('ballast')");
    cluster.client("a").comes_to_show("SELECT name FROM ring.collections ORDER BY 1", "docs, late");
    drop(hold);
    let (mut b, dropped) = dropping.finish();
    dropped.unwrap();

    join.finish().1.unwrap();
    assert_placed(&cluster, &cluster.names(), 3, &expected);
    assert_eq!(b.show("SELECT count(*) FROM late"), "50");
}
