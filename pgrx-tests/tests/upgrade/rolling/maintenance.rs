//! Repair, purge and folding, run by each node in turn while its peers may be of another release.

use pgrx_tests::tending::{assert_on_each_node, await_on_each_node, await_sync, copies_table};
use pgrx_tests::{Cluster, Session, Sql, eventually};

use super::NAMES;
use crate::history::with_ids;

/// All nodes must serve, and be in sync but for the load.
pub fn check(cluster: &Cluster) {
    for (at, name) in NAMES.into_iter().enumerate() {
        let mut node = cluster.session(name);
        check_repair(cluster, &mut node, NAMES[(at + 1) % NAMES.len()]);
        check_purge(cluster, &mut node);
    }
    // The load's clients must notice nothing of this, and nothing that they deleted may return.
    cluster.session("c").run("SELECT ring.purge('load'); SELECT ring.repair('load')");
}

/// `victim` loses a patched document, a tombstone, and one with a set and a list.
fn check_repair(cluster: &Cluster, node: &mut Session, victim: &str) {
    let own = "SELECT * FROM ring.local('docs') ORDER BY id";
    let expected = node.show(own);
    let copies = copies_table(node, "docs");
    cluster
        .session(victim)
        .run(&with_ids(&format!("DELETE FROM {copies} WHERE id IN (#2, #3, #6)")));
    assert_eq!(node.show("SELECT ring.repair('docs')"), "3", "repaired on {victim}");
    assert_on_each_node(cluster, own, &expected);
}

/// A tombstone goes from every node, and an increment is folded on each.
fn check_purge(cluster: &Cluster, node: &mut Session) {
    let [dead, counted] = [(); 2].map(|()| node.show(r#"SELECT ring.put('spare', '{"n": 1}')"#));
    node.run(&format!("SELECT ring.delete('spare', '{dead}'::uuid)"));
    node.run(&format!("SELECT ring.increment('spare', '{counted}'::uuid, 'n')"));
    await_sync(node);
    let copies = copies_table(node, "spare");
    let left = format!("SELECT count(*) FROM {copies} WHERE id = '{dead}' OR operated <> '{{}}'");
    assert_on_each_node(cluster, &left, "2");
    eventually("a purge removes the tombstone", || node.show("SELECT ring.purge('spare')") == "1");
    await_on_each_node(cluster, &left, "0");
    let own = format!("SELECT doc FROM ring.local('spare') WHERE id = '{counted}'");
    assert_on_each_node(cluster, &own, r#"{"n": 2}"#);
}
