//! A read repairs the replicas that it finds behind, so that no later read goes back in time.
//!
//! The coordinator of the missed writes stays cut off from the stale replica, so no hint helps.

use pgrx_tests::{Cluster, Documents, Session};
use serde_json::json;

use crate::support::{assert_same, documents, fill, reconnect, sessions, three_nodes};

/// Returns what c still holds, and what it has missed.
fn leave_c_behind(cluster: &Cluster) -> (Documents, Documents) {
    let mut a = cluster.session("a");
    let stale = fill(a.at("all"), 1..=3);

    cluster.cut("a", "c");
    a.at("quorum").put(1, json!({"put": true})).unwrap();
    a.patch(2, json!({"patched": true})).unwrap();
    a.delete(3).unwrap();
    a.put(4, json!({"new": true})).unwrap();
    let current = documents([
        (1, json!({"put": true})),
        (2, json!({"n": 2, "patched": true})),
        (4, json!({"new": true})),
    ]);
    (stale, current)
}

/// A read waits only until a quorum is up to date, which need not take in the stale replica.
fn put_c_in_every_quorum(cluster: &Cluster) {
    cluster.cut("b", "a");
    cluster.cut("c", "b");
}

#[test]
fn a_get_repairs_the_document_that_it_reads() {
    let cluster = three_nodes();
    let (stale, current) = leave_c_behind(&cluster);
    let mut c = cluster.session("c");
    c.run("SELECT ring.copies('docs', id) FROM ring.local('docs')");
    assert_eq!(c.local(), stale);

    // Two are read on the stale node itself, and two on a node that has to ask it.
    put_c_in_every_quorum(&cluster);
    for (id, reader) in [(1, "c"), (2, "b"), (3, "c"), (4, "b")] {
        assert_eq!(c.local().get(&id), stale.get(&id));
        assert_eq!(cluster.session(reader).get(id).unwrap().as_ref(), current.get(&id));
        assert_eq!(c.local().get(&id), current.get(&id));
    }
}

#[test]
fn a_scan_repairs_all_that_it_passes() {
    let cluster = three_nodes();
    let (_, mut current) = leave_c_behind(&cluster);
    let [mut a, mut b, mut c] = sessions(&cluster, ["a", "b", "c"]);
    put_c_in_every_quorum(&cluster);

    current.extend(fill(&mut a, 10..=1500));
    assert_same(&c.scan().unwrap(), &current);
    assert_same(&c.local(), &current);

    current.extend(fill(&mut a, 1501..=3000));
    assert_same(&b.scan().unwrap(), &current);
    assert_same(&c.local(), &current);
}

fn never_goes_back_in_time(read: impl Fn(&mut Session) -> Documents) {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    fill(a.at("all"), 1..=2);

    cluster.cut("a", "b");
    cluster.cut("a", "c");
    a.at("one").put(1, json!({"newer": true})).unwrap();
    a.delete(2).unwrap();
    let newer = documents([(1, json!({"newer": true}))]);

    cluster.cut("b", "c");
    assert_eq!(read(&mut cluster.session("b")), newer);

    // The only node that had the writes before they were read is gone.
    cluster.wipe("a");
    reconnect(&cluster);
    assert_eq!(read(&mut cluster.session("c")), newer);
}

#[test]
fn what_a_get_has_seen_every_later_one_sees() {
    never_goes_back_in_time(|session| {
        (1..=2).filter_map(|id| Some((id, session.get(id).unwrap()?))).collect()
    });
}

#[test]
fn what_a_scan_has_seen_every_later_one_sees() {
    never_goes_back_in_time(|session| session.scan().unwrap());
}
