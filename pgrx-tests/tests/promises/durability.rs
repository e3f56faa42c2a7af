//! An acknowledged write survives a lost disk and any crash.

use pgrx_tests::{
    Cluster, Documents, Fault, Id, Session, assert_sqlstate, eventually, eventually_eq,
};
use serde_json::json;

use crate::support::{
    await_everywhere, documents, fill, nodes, reconnect, three_nodes, under_each_fault, with_docs,
};

/// One write of each kind, over the documents 1 to 3. Returns what the collection then holds.
fn put_patch_and_delete(session: &mut Session) -> Documents {
    session.put(1, json!({"put": true})).unwrap();
    session.patch(2, json!({"patched": true})).unwrap();
    session.delete(3).unwrap();
    documents([(1, json!({"put": true})), (2, json!({"n": 2, "patched": true}))])
}

under_each_fault!(a_write_survives_its_coordinators_disk_while_a_replica_missed_it);
fn a_write_survives_its_coordinators_disk_while_a_replica_missed_it(fault: Fault) {
    let cluster = three_nodes();
    fill(cluster.session("a").at("all"), 1..=3);

    cluster.inflict(fault, "c");
    let expected = put_patch_and_delete(&mut cluster.session("a"));
    cluster.wipe("a");
    cluster.lift(fault, "c");

    cluster.await_contact(&["b", "c"]);
    assert_eq!(cluster.session("c").scan().unwrap(), expected);
}

#[test]
fn a_write_survives_the_disk_of_the_replica_that_acknowledged_it() {
    let cluster = three_nodes();
    fill(cluster.session("a").at("all"), 1..=3);

    cluster.cut("a", "c");
    let expected = put_patch_and_delete(&mut cluster.session("a"));
    cluster.wipe("b");

    // An empty node at the old address must not make a quorum with the stale one.
    cluster.start_node("b");
    cluster.create_extension("b");
    assert_sqlstate(
        cluster.client("b").batch_execute("SELECT ring.create_collection('docs')"),
        "55000",
    );
    cluster.cut("c", "a");
    assert_sqlstate(cluster.session("c").impatient().get(1), "53000");

    reconnect(&cluster);
    cluster.await_contact(&["a", "c"]);
    assert_eq!(cluster.session("c").scan().unwrap(), expected);
}

#[test]
fn a_write_survives_the_disk_of_a_coordinator_that_is_no_replica() {
    let cluster = with_docs(nodes(4));
    let mut a = cluster.session("a");
    let id = (1..).find(|&id| !a.replicas(id).contains(&"a".to_owned())).unwrap();

    cluster.cut("a", "d");
    a.put(id, json!({"kept": true})).unwrap();
    cluster.wipe("a");
    cluster.wipe("b");

    assert_eq!(cluster.session("d").get(id).unwrap(), Some(json!({"kept": true})));
}

/// Here an ordinary commit is still in the server's memory when it is killed.
fn lazily_committing_cluster() -> Cluster {
    with_docs(nodes(3).setting("synchronous_commit", "off").setting("wal_writer_delay", "10s"))
}

fn kill_all(cluster: &Cluster) {
    // Frozen first, so that no node has time to flush while another is being killed.
    cluster.names().into_iter().for_each(|name| cluster.freeze(name));
    cluster.names().into_iter().for_each(|name| cluster.kill(name));
}

fn start_all(cluster: &Cluster) {
    cluster.names().into_iter().for_each(|name| cluster.start_node(name));
}

#[test]
fn a_quorum_has_a_write_on_disk_whatever_synchronous_commit_says() {
    let cluster = lazily_committing_cluster();
    fill(cluster.session("a").at("all"), 1..=3);

    cluster.cut("a", "c");
    let expected = put_patch_and_delete(&mut cluster.session("a"));
    kill_all(&cluster);

    // b may have the last write only staged, so it takes a read to show that. c has none.
    cluster.isolate("a");
    start_all(&cluster);
    assert_eq!(cluster.session("a").local(), expected);
    cluster.await_contact(&["b", "c"]);
    assert_eq!(cluster.session("b").scan().unwrap(), expected);
    reconnect(&cluster);
    await_everywhere(&cluster, &expected);
}

#[test]
fn a_write_that_only_its_coordinator_has_survives_a_crash_of_all_nodes() {
    let cluster = lazily_committing_cluster();
    let mut expected = Documents::new();

    // Each level has a crash of its own, since a later flush would save an earlier write.
    for (id, level) in [(1, "any"), (2, "one")] {
        cluster.isolate("a");
        cluster.session("a").at(level).put(id, json!({"level": level})).unwrap();
        expected.insert(id, json!({"level": level}));
        kill_all(&cluster);

        reconnect(&cluster);
        start_all(&cluster);
        await_everywhere(&cluster, &expected);
    }
}

#[test]
fn what_sessions_have_seen_of_a_collections_table_survives_a_crash() {
    let exists = "SELECT to_regclass('other') IS NOT NULL";
    let is_readable = "SELECT has_table_privilege('ring_monitor', 'docs', 'select')";
    for (change, effect) in [
        ("SELECT ring.create_collection('other')", exists),
        ("SELECT ring.grant('docs', '{select}', 'ring_monitor')", is_readable),
        ("SELECT ring.drop_collection('docs')", "SELECT to_regclass('docs') IS NULL"),
    ] {
        let cluster = lazily_committing_cluster();
        cluster.session("a").run(change);
        let mut b = cluster.session("b");
        eventually(effect, || b.value(effect));
        cluster.kill("b");
        // Its maintenance worker then leaves the tables as they are.
        cluster.server("b").add_setting("ring.standalone", "on");
        cluster.start_node("b");
        assert!(cluster.session("b").value::<bool>(effect), "{change}");
    }
}

#[test]
fn a_purge_survives_a_crash() {
    let cluster =
        with_docs(nodes(1).setting("synchronous_commit", "off").setting("wal_writer_delay", "10s"));
    let mut a = cluster.session("a");
    a.delete(1).unwrap();
    a.run("SET ring.tombstone_min_age = 0");
    eventually("the tombstone is purged", || a.value("SELECT ring.purge() = 1"));
    kill_all(&cluster);

    start_all(&cluster);
    assert_eq!(cluster.session("a").value::<i64>("SELECT count(*) FROM ring.local('docs')"), 0);
}

#[test]
fn a_write_with_one_copy_survives_a_crash_of_all_nodes() {
    let cluster = lazily_committing_cluster();
    cluster.create_collection("single", 1);
    let session = |name| cluster.session(name).on("single");
    let id_on = |name: &str| -> Id {
        let mut a = session("a");
        (1..).find(|&id| a.replicas(id) == [name]).unwrap()
    };

    // The first leaves nothing in the outbox, and the second leaves nothing anywhere else.
    for (owner, level) in [("a", "one"), ("b", "any")] {
        let id = id_on(owner);
        cluster.isolate("a");
        session("a").at(level).put(id, json!({"level": level})).unwrap();
        kill_all(&cluster);

        reconnect(&cluster);
        start_all(&cluster);
        let mut owner = session(owner);
        let expected = documents([(id, json!({"level": level}))]);
        eventually_eq("the owner has the write", expected, || owner.local());
    }
}
