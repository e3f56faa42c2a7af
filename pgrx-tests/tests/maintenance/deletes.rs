//! What was deleted stays deleted, and a purge loses nothing that is written later.

use pgrx_tests::{Clock, Cluster, Session, Sql, Timer, assert_sqlstate, eventually};
use serde_json::json;

use crate::support::{
    assert_on_each_node, await_finding, await_on_each_node, await_refusal, await_sync,
    copies_table, lose_hints, start, stored, tally, tended, untended, visible,
};

const PURGE: &str = "ring.purge('docs')";

/// Documents 1 and 2, on every node.
fn put_two(cluster: &Cluster) -> Session {
    let mut a = cluster.session("a");
    a.run(r#"INSERT INTO docs (id, doc) VALUES (u(1), '{"n": 1}'), (u(2), '{"n": 2}')"#);
    await_sync(&mut a);
    a
}

#[test]
fn a_delete_and_an_expiry_outlast_the_absence_of_a_replica_that_missed_them() {
    let cluster = start(tended(3), &["docs"]);
    let mut a = put_two(&cluster);
    a.at("all").put(3, json!({"permanent": true})).unwrap();
    cluster.stop("c");
    a.at("quorum").delete(1).unwrap();
    a.run("SELECT ring.put('docs', u(3), '{}', ttl => '1 second')");
    // Only the dead copies themselves are left to tell c.
    lose_hints(&mut a, "c", 2);

    // The expiry is later than every setting allows the tombstone to stay.
    a.comes_to_show(&visible("docs"), "2");
    a.refuses(&format!("SELECT {PURGE}"), "53000", r#""c""#);
    for name in ["a", "b"] {
        assert_eq!(cluster.session(name).show(&stored("docs")), "1, 2, 3", "on {name}");
    }

    cluster.start_node("c");
    assert_eq!(cluster.session("c").show(&visible("docs")), "2");
    await_on_each_node(&cluster, &stored("docs"), "2");
    assert_eq!(a.show("SELECT ring.repair()"), "0");
    assert_on_each_node(&cluster, &visible("docs"), "2");
}

#[test]
fn purge_takes_only_tombstones_that_are_old_enough_and_that_no_hint_could_undo() {
    let cluster = start(untended(3), &["docs"]);
    let (mut a, mut b) = (put_two(&cluster), cluster.session("b"));
    b.delete(1).unwrap();
    b.run("SET ring.tombstone_min_age = '1h'");
    assert_eq!(b.show("SELECT ring.purge()"), "0");
    assert_eq!(b.show(&stored("docs")), "1, 2");
    b.run("RESET ring.tombstone_min_age");
    tally(&mut b, "ring.purge()", 1);
    assert_on_each_node(&cluster, &stored("docs"), "2");

    cluster.refuse("a", "c");
    a.put(3, json!({})).unwrap();
    b.at("all").delete(3).unwrap();
    await_refusal(&cluster, "b", &format!("SELECT {PURGE}"), r#"undelivered on node "a""#);
    assert_on_each_node(&cluster, &stored("docs"), "2, 3");

    cluster.heal();
    tally(&mut b, PURGE, 1);
    await_sync(&mut b);
    assert_on_each_node(&cluster, &stored("docs"), "2");
}

/// Holds what `send` sends from a to c while `meanwhile` runs, and returns once c has dealt with it.
fn delay(cluster: &Cluster, send: impl FnOnce(), meanwhile: impl FnOnce()) {
    let (mut a, mut c) = (cluster.session("a"), cluster.session("c"));
    // A message can be held only on a connection that is open.
    cluster.await_contact(&cluster.names());
    a.at("all").run("SELECT ring.put('other', u(1), '{}')");
    await_sync(&mut a);
    // News of that commit would take the connection, and the message would then never leave a.
    a.comes_to_show("SELECT count(*) FROM ring_store.unfinished_records", "0");
    cluster.cut("a", "c");
    // After the cut, so that no connection can become usable without being listed.
    let backends = c.show("SELECT pid FROM pg_stat_activity WHERE application_name = 'a'");
    send();
    // The close follows the held messages, so the end of c's backends shows that those are served.
    a.run(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
         WHERE backend_type = 'pg_ring link'",
    );
    a.at("quorum");
    eventually("a's link is back", || a.get(0).is_ok());
    meanwhile();
    cluster.heal();
    c.comes_to_show(&format!("SELECT pid FROM pg_stat_activity WHERE pid IN ({backends})"), "");
}

/// `send` leaves a new document on b, and on its way from a to c in a message that nothing repeats.
fn is_refused_after_a_purge(prepare: impl Fn(&Cluster), send: impl Fn(&Cluster)) {
    // A node that a took to be silent would not be sent the message at all.
    let plan = untended(3).timers(Timer::Patience, 30.0).setting("ring.phi_threshold", "1000");
    let cluster = start(plan.timers(Timer::Period, 0.25), &["docs", "other"]);
    let mut b = cluster.session("b");
    let count = "SELECT count(*) FROM ring.local('docs')";

    prepare(&cluster);
    let purge = || {
        b.comes_to_show(count, "1");
        b.run("SELECT ring.delete('docs', id) FROM ring.local('docs')");
        tally(&mut b, PURGE, 1);
    };
    delay(&cluster, || send(&cluster), purge);
    assert_on_each_node(&cluster, count, "0");

    // Without the purge the same message does land, so above it was refused and not just lost.
    prepare(&cluster);
    let mut c = cluster.session("c");
    delay(&cluster, || send(&cluster), || assert_eq!(c.show(count), "0"));
    assert_eq!(c.show(count), "1");
}

#[test]
fn a_stalled_commit_that_arrives_after_the_purge_is_refused() {
    let send = |cluster: &Cluster| {
        let mut a = cluster.session("a");
        let cancel = format!("SELECT pg_cancel_backend({})", a.show("SELECT pg_backend_pid()"));
        a.at("all");
        let commit = a.start("SELECT ring.put('docs', '{}')");
        cluster.session("b").comes_to_show("SELECT count(*) FROM ring.local('docs')", "1");
        cluster.session("a").run(&cancel);
        assert_sqlstate(commit.finish().1, "40003");
    };
    is_refused_after_a_purge(|_| (), send);
}

#[test]
fn a_hint_that_arrives_after_the_purge_is_refused() {
    let send = |cluster: &Cluster| {
        let mut a = cluster.session("a");
        a.put_new(json!({})).unwrap();
        // As if a second try had got through.
        lose_hints(&mut a, "c", 1);
    };
    is_refused_after_a_purge(|_| (), send);
}

#[test]
fn a_repair_that_arrives_after_the_purge_is_refused() {
    let leave_only_on_a = |cluster: &Cluster| {
        let mut a = cluster.session("a");
        a.at("all").put(1, json!({})).unwrap();
        await_sync(&mut a);
        for mut session in [cluster.session("b"), cluster.session("c")] {
            let copies = copies_table(&mut session, "docs");
            session.run(&format!("DELETE FROM {copies}"));
        }
    };
    let send = |cluster: &Cluster| assert!(cluster.session("a").get(1).unwrap().is_some());
    is_refused_after_a_purge(leave_only_on_a, send);
}

#[test]
fn a_transaction_that_stays_open_across_a_purge_revives_nothing_and_loses_nothing() {
    let cluster = start(untended(3), &["docs"]);
    let mut a = put_two(&cluster);
    a.put(3, json!({"n": 3})).unwrap();
    await_sync(&mut a);
    let open = |node, level, sql: &str| {
        let mut session = cluster.session(node);
        session.at(level).run(&format!("BEGIN; {sql}"));
        session
    };
    let patch = r#"SELECT ring.patch('docs', u(1), '{"late": true}')"#;
    // At a strong level they would lock their rows, and the delete would wait for them.
    let doomed = [
        open("b", "any", patch),
        open("c", "one", patch),
        open("a", "one", r#"UPDATE docs SET doc = doc || '{"late": true}' WHERE id = u(1)"#),
        open("b", "one", "UPDATE docs SET expires_at = now() + '1 day' WHERE id = u(1)"),
    ];
    let harmless = [
        open("b", "quorum", r#"SELECT ring.patch('docs', u(2), '{"late": true}')"#),
        open("c", "one", r#"SELECT ring.put('docs', u(3), '{"anew": true}')"#),
    ];

    a.run("DELETE FROM docs WHERE id IN (u(1), u(3))");
    tally(&mut a, PURGE, 2);
    for mut session in doomed {
        session.refuses("COMMIT", "P0002", "docs");
    }
    for mut session in harmless {
        session.run("COMMIT");
    }
    await_sync(&mut a);
    assert_on_each_node(
        &cluster,
        "SELECT number(id), doc FROM ring.local('docs') ORDER BY 1",
        r#"2|{"n": 2, "late": true}, 3|{"anew": true}"#,
    );
}

#[test]
fn a_node_restored_from_before_a_purge_brings_nothing_back() {
    let cluster = start(tended(3), &["docs"]);
    let mut a = put_two(&cluster);
    cluster.stop("c");
    cluster.server("c").back_up();
    cluster.start_node("c");
    a.delete(1).unwrap();
    await_on_each_node(&cluster, &stored("docs"), "2");

    cluster.stop("c");
    cluster.server("c").restore();
    // Cut off, it cannot know, and takes a patch that would carry the whole document with it.
    cluster.isolate("c");
    cluster.start_node("c");
    let mut c = cluster.session("c");
    c.at("one").patch(1, json!({"late": true})).unwrap();
    cluster.heal();

    await_finding(&mut a, "purge", "restored from a backup", "");
    c.at("quorum").run("SET ring.timeout = '1s'");
    // It may refuse a read or pass it on, but must not count its own copy.
    assert_eq!(c.get(1).unwrap_or_default(), None);
    assert!(!c.scan().unwrap_or_default().contains_key(&1));
    assert!(c.patch(1, json!({"later": true})).is_err());
    a.refuses("SELECT ring.repair()", "53000", "restored from a backup");
    await_finding(&mut c, "this_node", "it is fenced", "ring.join");
    c.refuses("SELECT ring.repair()", "55000", "fenced");
    for mut session in [a, cluster.session("b")] {
        assert_eq!(session.show(&visible("docs")), "2");
        assert_eq!(session.show(&stored("docs")), "2");
    }
}

#[test]
fn a_put_through_a_slow_clock_beats_a_tombstone_that_a_purge_left_on_one_replica() {
    let cluster = start(untended(3).fake_clocks(), &["docs"]);
    let (mut a, mut c) = (put_two(&cluster), cluster.session("c"));
    a.at("all").delete(1).unwrap();
    let copies = copies_table(&mut c, "docs");
    c.run(&format!("CREATE TABLE tombstone AS SELECT * FROM {copies} WHERE id = u(1)"));
    tally(&mut a, PURGE, 1);
    c.run(&format!("INSERT INTO {copies} TABLE tombstone"));

    // After a restart b remembers no version, and those that it can ask have none.
    cluster.stop("b");
    cluster.refuse("b", "c");
    cluster.set_clock("b", Clock::OffsetSeconds(-50));
    cluster.start_node("b");
    let mut b = cluster.session("b");
    eventually("b reaches a", || b.get(2).is_ok());
    b.put(1, json!({"anew": true})).unwrap();

    cluster.heal();
    await_sync(&mut a);
    assert_eq!(a.show(&format!("SELECT {PURGE}")), "0");
    let own_copy = "SELECT doc FROM ring.local('docs') WHERE id = u(1)";
    assert_on_each_node(&cluster, own_copy, r#"{"anew": true}"#);
}
