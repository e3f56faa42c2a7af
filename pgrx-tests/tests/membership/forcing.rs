//! Going on without a majority.

use pgrx_tests::{Sql, eventually, sqlstate};

use crate::support::{
    ABC, MEMBERS, assert_placed, await_fenced, back_up, servers, settle, split, start, write,
};

#[test]
fn one_node_of_two_goes_on_alone_and_the_two_clusters_never_mix() {
    let (cluster, before) = start(servers(3, 2));
    // Each owes the other a write as they part.
    split(&cluster, &["a"], &["b"]);
    let (mut on_a, mut on_b) = (before.clone(), before);
    on_a.extend(write(cluster.session("a").at("one"), 1..=10, "on a"));
    on_b.extend(write(cluster.session("b").at("one"), 11..=20, "on b"));
    cluster.kill("b");
    cluster.heal();

    let mut a = cluster.session("a");
    a.refuses("SELECT ring.remove_node('b')", "53000", r#""b""#);
    a.run("SELECT ring.force_new_cluster('{a}')");
    on_a.extend(write(&mut a, 21..=30, "in the new cluster"));
    cluster.join("c", "a").unwrap();

    cluster.start_node("b");
    let mut b = cluster.session("b");
    b.comes_to_show("SELECT error LIKE '%another cluster' FROM ring.nodes WHERE name = 'a'", "t");
    b.refuses("SELECT ring.put('docs', '{}')", "53000", "another cluster");
    b.refuses("SELECT ring.force_new_cluster('{a,b}')", "55000", "another");
    assert_eq!(b.local(), on_b);
    assert_placed(&cluster, &["a", "c"], 2, &on_a);

    b.run("SELECT ring.force_new_cluster('{b}')");
    on_b.extend(write(&mut b, 31..=40, "in a third cluster"));
    b.refuses(&cluster.join_call("b", "a", None), "55000", "collections of its own");
    assert_placed(&cluster, &["b"], 1, &on_b);
    assert_placed(&cluster, &["a", "c"], 2, &on_a);
}

#[test]
fn a_node_that_was_left_out_joins_the_forced_cluster_with_its_copies_set_aside() {
    let (cluster, mut expected) = start(servers(2, 2));
    let mut a = cluster.session("a");
    a.refuses("SELECT ring.force_new_cluster('{a}')", "55000", r#"node "b" is up"#);
    cluster.kill("b");
    a.run("SELECT ring.force_new_cluster('{a}')");
    expected.extend(write(&mut a, 1..=10, "in the new cluster"));
    cluster.start_node("b");
    cluster.join("b", "a").unwrap();
    assert_placed(&cluster, &["a", "b"], 2, &expected);
    let aside = "SELECT count(*) FROM pg_tables WHERE tablename LIKE 'aside%'";
    assert_eq!(cluster.session("b").show(aside), "1");
}

#[test]
fn a_force_that_a_crash_cut_short_is_resumed_on_the_survivor_that_missed_it() {
    const FORCE: &str = "SELECT ring.force_new_cluster('{a,b}')";
    let (cluster, mut expected) = start(servers(4, 4));
    let mut blocker = cluster.session("b");
    ["c", "d"].into_iter().for_each(|name| cluster.kill(name));
    // b answers, but cannot install a new placement.
    blocker.run("BEGIN; LOCK ring_store.node IN ROW SHARE MODE");
    let force = cluster.session("a").start(FORCE);
    cluster.client("a").comes_to_show(MEMBERS, "a, b");
    ["a", "b"].into_iter().for_each(|name| cluster.kill(name));
    assert!(force.finish().1.is_err());

    // Otherwise a would pass the new cluster on unasked.
    cluster.refuse("a", "b");
    ["a", "b"].into_iter().for_each(|name| cluster.start_node(name));
    let mut b = cluster.session("b");
    assert_eq!(b.show(MEMBERS), "a, b, c, d");
    let force = cluster.session("b").start(FORCE);
    b.comes_to_show(MEMBERS, "a, b");
    cluster.heal();
    force.finish().1.unwrap();
    expected.extend(write(b.at("all"), 1..=10, "in the new cluster"));
    assert_placed(&cluster, &["a", "b"], 2, &expected);
}

#[test]
fn a_forced_cluster_with_no_collections_is_not_taken_back() {
    let (cluster, _) = start(servers(3, 2));
    cluster.kill("b");
    let mut a = cluster.session("a");
    a.run("SELECT ring.force_new_cluster('{a}')");
    a.run("SELECT ring.drop_collection('docs')");

    cluster.start_node("b");
    let mut b = cluster.session("b");
    b.refuses("SELECT ring.put('docs', '{}')", "53000", "another cluster");
    assert_eq!(a.show("SELECT name FROM ring.nodes"), "a");
    assert_eq!(a.show("SELECT name FROM ring.collections"), "");
}

#[test]
fn a_backup_from_before_the_force_brings_no_purged_document_back() {
    let (cluster, mut expected) = start(servers(3, 3));
    back_up(&cluster, "b", &["a", "c"]);
    cluster.kill("c");
    let mut a = cluster.session("a");
    a.run("SELECT ring.force_new_cluster('{a,b}')");
    settle(&mut a);
    a.delete(1).unwrap();
    expected.remove(&1);
    a.run("SET ring.tombstone_min_age = 0");
    a.comes_to_show(
        "SELECT ring.purge() = 0 AND NOT bool_or(deleted) FROM ring.local('docs')",
        "t",
    );

    cluster.server("b").restore();
    cluster.start_node("b");
    let mut b = cluster.session("b").impatient();
    eventually("b is fenced", || {
        assert!(!matches!(a.get(1), Ok(Some(_))), "the deleted document is back");
        sqlstate(&b.get(1)) == Some("55000")
    });
    await_fenced(&cluster, "b");
    assert_eq!(a.local(), expected);
}

mod long {
    use super::*;

    #[test]
    fn nodes_that_were_all_restored_form_a_new_cluster_with_all_that_any_backup_has() {
        let (cluster, mut expected) = start(servers(3, 3));
        back_up(&cluster, "a", &["b", "c"]);
        back_up(&cluster, "b", &["a", "c"]);
        expected.extend(write(cluster.session("a").at("all"), 1..=50, "only in the last backup"));
        back_up(&cluster, "c", &["a", "b"]);
        ABC.into_iter().for_each(|name| cluster.server(name).restore());
        ABC.into_iter().for_each(|name| cluster.start_node(name));
        for name in ["a", "b"] {
            let mut node = cluster.session(name);
            eventually(&format!("{name} is fenced"), || sqlstate(&node.get(200)) == Some("55000"));
        }

        let mut a = cluster.session("a");
        a.refuses(&cluster.join_call("a", "c", Some("a")), "53000", r#""b""#);
        assert_eq!(a.local().len(), 180, "a refused join leaves the copies where they are");

        a.run("SELECT ring.force_new_cluster('{a,b,c}')");
        cluster.await_contact(&ABC);
        for (id, name) in (301..).zip(ABC) {
            expected.extend(write(cluster.session(name).at("all"), id..=id, name));
        }
        cluster.session("b").run("SELECT ring.repair()");
        assert_placed(&cluster, &ABC, 3, &expected);
    }
}
