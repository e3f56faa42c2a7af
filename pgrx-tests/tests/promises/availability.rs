//! With a quorum everything goes on. Without one everything fails, and never with a wrong answer.

use pgrx_tests::{
    Cluster, Documents, Fault, Session, Timer, assert_sqlstate, eventually, sqlstate,
};
use serde_json::json;

use crate::support::{
    assert_same, await_everywhere, await_sync, documents, fill, nodes, sessions, three_nodes,
    under_each_fault, with_docs,
};

under_each_fault!(two_nodes_go_on_and_the_third_catches_up_unread);
fn two_nodes_go_on_and_the_third_catches_up_unread(fault: Fault) {
    let cluster = three_nodes();
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);
    fill(cluster.session("a").at("all"), 1..=4);
    let filled_at = b.writetime(1).unwrap();

    cluster.inflict(fault, "c");
    a.put(1, json!({"by": "a"})).unwrap();
    assert_eq!(b.get(1).unwrap(), Some(json!({"by": "a"})));
    b.put(1, json!({"by": "b"})).unwrap();
    assert_eq!(a.get(1).unwrap(), Some(json!({"by": "b"})));
    assert!(a.writetime(1).unwrap() > filled_at);

    a.patch(2, json!({"patched": true})).unwrap();
    b.unset(2, "n").unwrap();
    b.delete(3).unwrap();
    assert_eq!(a.get(3).unwrap(), None);
    let new = a.put_new(json!({"new": true})).unwrap();

    let expected = documents([
        (1, json!({"by": "b"})),
        (2, json!({"patched": true})),
        (4, json!({"n": 4})),
        (new, json!({"new": true})),
    ]);
    assert_eq!(a.scan().unwrap(), expected);
    assert_eq!(b.scan().unwrap(), expected);

    cluster.lift(fault, "c");
    await_everywhere(&cluster, &expected);
}

under_each_fault!(a_node_that_missed_writes_reads_them_and_writes_over_them);
fn a_node_that_missed_writes_reads_them_and_writes_over_them(fault: Fault) {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    fill(a.at("all"), 1..=4);

    cluster.inflict(fault, "c");
    a.at("quorum").put(1, json!({"by": "a"})).unwrap();
    a.put(2, json!({"by": "a"})).unwrap();
    a.delete(3).unwrap();
    a.patch(4, json!({"by": "a"})).unwrap();

    // The coordinator takes its hints with it, so that c stays behind.
    cluster.kill("a");
    cluster.lift(fault, "c");
    cluster.await_contact(&["b", "c"]);
    let mut c = cluster.session("c");
    assert_eq!(c.get(1).unwrap(), Some(json!({"by": "a"})));
    c.put(2, json!({"by": "c"})).unwrap();
    assert_sqlstate(c.patch(3, json!({"by": "c"})), "P0002");

    let expected = documents([
        (1, json!({"by": "a"})),
        (2, json!({"by": "c"})),
        (4, json!({"n": 4, "by": "a"})),
    ]);
    assert_eq!(c.scan().unwrap(), expected);
    cluster.start_node("a");
    await_everywhere(&cluster, &expected);
}

under_each_fault!(one_node_alone_fails_every_request);
fn one_node_alone_fails_every_request(fault: Fault) {
    // It waits for a to notice that its peers are silent.
    let cluster = with_docs(nodes(3).timers(Timer::Patience, 1.0));
    let before = fill(cluster.session("a").at("all"), 1..=2);
    let mut a = cluster.session("a").impatient();

    // Others that cannot dial would still answer a, so it is a that must not get out.
    let victims: &[&str] = if fault == Fault::CutOutbound { &["a"] } else { &["b", "c"] };
    victims.iter().for_each(|name| cluster.inflict(fault, name));
    for present_or_absent in [1, 99] {
        assert_sqlstate(a.get(present_or_absent), "53000");
        assert_sqlstate(a.writetime(present_or_absent), "53000");
        assert_sqlstate(a.patch(present_or_absent, json!({"refused": true})), "53000");
        assert_sqlstate(a.put(present_or_absent, json!({"refused": true})), "53000");
        assert_sqlstate(a.delete(present_or_absent), "53000");
    }
    assert_sqlstate(a.scan(), "53000");
    assert_sqlstate(a.query("SELECT count(*) FROM docs", &[]), "53000");
    assert_sqlstate(a.query("SELECT FROM docs LIMIT 1", &[]), "53000");
    let in_doubt = put_new_until_refused(&mut a);

    victims.iter().for_each(|name| cluster.lift(fault, name));
    cluster.await_contact(&cluster.names());
    await_sync(&cluster);
    let mut after = cluster.session("a").at("all").scan().unwrap();
    after.retain(|_, doc| doc["attempt"].as_u64().is_none_or(|attempt| attempt >= in_doubt));
    assert_eq!(after, before);
}

/// A put under a new id reads nothing first, so it is sent until the node notices that its peers
/// are silent. Returns how many attempts ended in doubt.
fn put_new_until_refused(session: &mut Session) -> u64 {
    let mut attempt = 0;
    eventually("a put is refused", || {
        let result = session.put_new(json!({"attempt": attempt}));
        if sqlstate(&result) == Some("53000") {
            return true;
        }
        assert_sqlstate(result, "40003");
        attempt += 1;
        false
    });
    attempt
}

#[test]
fn a_commit_that_reached_nobody_is_refused_and_not_in_doubt() {
    let cluster = three_nodes();
    cluster.kill("b");
    cluster.kill("c");
    let mut a = cluster.session("a");
    assert_sqlstate(a.get(1), "53000");

    let error = assert_sqlstate(a.put_new(json!({})), "53000");
    assert!(error.message().contains("docs"), "{error}");
    assert_eq!(a.local(), Documents::new());
}

#[test]
fn a_scan_outlives_one_replica_and_fails_with_the_second() {
    let cluster = three_nodes();
    // Several pages, so that the scan has to ask again after the fault.
    let expected = fill(cluster.session("a").at("all"), 1..=3500);

    // Only one of the two is being read, and the test cannot tell which.
    for fault in [Fault::Killed, Fault::Frozen] {
        for name in ["b", "c"] {
            let (mut a, mut rows) = begin_scan(&cluster);
            cluster.inflict(fault, name);
            let rest = a.documents("FETCH ALL FROM scan").unwrap();
            assert_eq!(rows.len() + rest.len(), expected.len());
            rows.extend(rest);
            assert_same(&rows, &expected);
            cluster.lift(fault, name);
            cluster.await_contact(&cluster.names());
        }
    }

    let (mut a, _) = begin_scan(&cluster);
    cluster.kill("b");
    cluster.kill("c");
    assert_sqlstate(a.batch_execute("FETCH ALL FROM scan"), "53000");
}

fn begin_scan(cluster: &Cluster) -> (Session, Documents) {
    let mut session = cluster.session("a");
    session.run("BEGIN; DECLARE scan CURSOR FOR SELECT id, doc FROM docs");
    let first_rows = session.documents("FETCH 10 FROM scan").unwrap();
    (session, first_rows)
}
