//! Large documents, on connections that break or crawl.

use pgrx_tests::tending::configure;
use pgrx_tests::{Session, Sql, assert_sqlstate, eventually, eventually_eq};
use serde_json::json;

use crate::support::{await_sync, backlog, fill, nodes, with_docs};

fn put_large(bytes: usize) -> String {
    format!("SELECT ring.put('docs', jsonb_build_object('text', repeat('x', {bytes})))")
}

fn holds_large(session: &mut Session) -> bool {
    session.value("SELECT EXISTS (SELECT FROM ring.local('docs') WHERE doc ? 'text')")
}

#[test]
fn a_connection_that_breaks_as_it_opens_mixes_up_no_later_replies() {
    let cluster = with_docs(nodes(2));
    let mut contents = Vec::new();
    for name in ["cats", "dogs"] {
        // With one copy there is no second replica to put a wrong answer right.
        cluster.create_collection(name, 1);
        let mut session = cluster.session("a").on(name);
        (1..=20).for_each(|id| session.put(id, json!({"in": name})).unwrap());
        contents.push((session, (1..=20).map(|id| (id, json!({"in": name}))).collect()));
    }

    // Scans share the connection for bulk work.
    let mut a = cluster.session("a");
    let bulk = "FROM pg_stat_activity WHERE usename = 'ring_peer' AND query LIKE '%bulk work'";
    cluster.client("b").comes_to_show(&format!("SELECT count(*) {bulk} AND state = 'idle'"), "1");
    cluster.hang_up_after_prepare("a", "b");
    cluster.client("b").run(&format!("SELECT pg_terminate_backend(pid, 60000) {bulk}"));
    // It is the greeting that meets the break, so the write never leaves and is not in doubt.
    assert_sqlstate(a.batch_execute(&put_large(12_000_000)), "53000");
    cluster.heal();
    cluster.await_contact(&["a", "b"]);
    assert!(!holds_large(&mut a) && !holds_large(&mut cluster.session("b")));

    for _ in 0..3 {
        for (session, expected) in &mut contents {
            assert_eq!(&session.scan().unwrap(), expected);
        }
    }
}

#[test]
fn a_hint_crosses_a_link_that_is_too_slow_for_the_timeout() {
    let cluster = with_docs(nodes(2));
    configure(&cluster, "ring.timeout", "2s");
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    // The short timeout is for the maintenance worker's delivery, not for the write.
    a.run("SET ring.timeout = '30s'");
    cluster.refuse("a", "b");
    a.at("one").run(&put_large(3_000_000));
    eventually_eq("a has a hint for b", 1, || backlog(&mut a, "b"));

    // It then takes longer than the five seconds that any busy connection is given, too.
    cluster.heal();
    cluster.throttle("a", "b", 450_000);
    eventually_eq("b has acknowledged the hint", 0, || backlog(&mut a, "b"));
    assert!(holds_large(&mut b));
}

#[test]
fn a_slow_delivery_holds_up_no_hints_for_other_nodes() {
    let cluster = with_docs(nodes(3).setting("ring.timeout", "1h"));
    let mut a = cluster.session("a");
    a.run("RESET ring.timeout");
    // It takes minutes, yet fits in the sockets' buffers, so TCP sees no reason to give up.
    cluster.throttle("a", "c", 500);
    a.run(&put_large(70_000));
    eventually_eq("a has a hint for c", 1, || backlog(&mut a, "c"));

    cluster.kill("b");
    fill(a.at("one"), 1..=5);
    eventually("a has hints for b", || backlog(&mut a, "b") >= 5);
    cluster.start_node("b");
    eventually_eq("b has had its hints", 0, || backlog(&mut a, "b"));
    let mut c = cluster.session("c");
    assert!(!holds_large(&mut c));

    cluster.refuse("a", "c");
    cluster.heal();
    await_sync(&cluster);
    assert!(holds_large(&mut c));
}
