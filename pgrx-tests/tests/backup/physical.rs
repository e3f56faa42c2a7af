//! Base backups: looking into one, and going back to those of all nodes.

use pgrx_tests::Sql;
use pgrx_tests::tending::{
    assert_on_each_node, await_finding, await_sync, copies_table, start, tended, untended,
};

use crate::support::{ABC, COUNT, WRITE, assert_complains, await_fenced, dump, fill};

const RUN: &str = "SELECT run FROM ring_store.runs WHERE is_current";

#[test]
fn a_standalone_backup_shows_its_copies_meets_no_peer_and_does_not_change() {
    let cluster = untended(4).joined(3).start();
    cluster.session("a").run("SELECT ring.create_collection('docs')");
    fill(&cluster, 20);
    let (original, backup) = (cluster.server("c"), cluster.server("d"));
    original.back_up_online();
    cluster.session("a").at("all").run("DELETE FROM docs");
    backup.clone_backup_of(original);
    backup.add_setting("ring.standalone", "on");
    backup.start();

    let mut d = cluster.session("d");
    assert_eq!(d.local().len(), 20);
    assert_eq!(d.at("one").show(COUNT), "20");
    d.at("quorum").refuses(COUNT, "53000", "ring.standalone");
    assert_complains(dump(backup, &[]), &["ring.standalone"]);
    d.at("any");
    for call in [WRITE, "TRUNCATE docs", "SELECT ring.leave()", r"SELECT ring.serve('\x010000')"] {
        d.refuses(call, "55000", "ring.standalone is on");
    }
    d.comes_to_show("SELECT count(*) FROM ring.nodes WHERE error LIKE '%ring.standalone%'", "2");
    // Maintenance would have begun a run before any of those reads was served.
    assert_eq!(d.show(RUN), original.client().show(RUN));
    let its_sessions = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'd'";
    assert_on_each_node(&cluster, its_sessions, "0");
    assert_eq!(cluster.session("c").at("all").show(COUNT), "0");

    backup.stop();
    backup.add_setting("ring.standalone", "off");
    backup.start();
    await_fenced(&cluster, "d");
}

#[test]
fn a_standalone_cluster_of_one_can_be_dumped_and_purges_nothing() {
    let cluster = untended(1).start();
    cluster.create_collection("docs", 1);
    let (server, mut a) = (cluster.server("a"), cluster.session("a"));
    a.run(r#"SELECT ring.put('docs', '{"is": "kept"}'), ring.delete('docs', ring.new_id())"#);
    server.stop();
    server.add_setting("ring.standalone", "on");
    server.start();

    let mut a = cluster.session("a");
    await_finding(&mut a, "this_node", "ring.standalone is on", "Turn it off");
    assert_eq!(a.show("SELECT ring.ready()"), "f");
    a.refuses("SELECT ring.purge()", "55000", "ring.standalone is on");
    assert_eq!(a.show("SELECT count(*) FROM ring.local('docs') WHERE deleted"), "1");
    assert!(dump(server, &[]).unwrap().contains("kept"));
}

#[test]
fn base_backups_of_all_nodes_come_back_as_a_cluster_with_all_that_any_of_them_has() {
    let cluster = tended(3).start();
    cluster.create_collection("docs", 2);
    let mut a = cluster.session("a");
    fill(&cluster, 60);
    cluster.server("a").back_up_online();
    // Each of these is on b or c too. The purge takes the later backups some rounds ahead.
    fill(&cluster, 40);
    cluster.create_collection("later", 3);
    a.at("all").run("SELECT ring.put('later', '{}'), ring.delete('later', ring.new_id())");
    a.comes_to_show("SELECT count(*) FROM ring.local('later')", "1");
    ["b", "c"].into_iter().for_each(|name| cluster.server(name).back_up_online());
    let expected = a.scan().unwrap();
    a.run("DELETE FROM docs");

    ABC.into_iter().for_each(|name| cluster.server(name).restore());
    ABC.into_iter().rev().for_each(|name| cluster.start_node(name));
    let mut a = cluster.session("a");
    a.run("SET ring.allow_resurrection = on");
    a.run("SELECT ring.force_new_cluster('{a,b,c}')");
    // At once, as in the manual, and so before the copies could have caught up by chance.
    a.run("SELECT ring.repair()");
    cluster.await_contact(&ABC);

    let copies: usize = ABC.into_iter().map(|name| cluster.session(name).local().len()).sum();
    assert_eq!((copies, a.scan().unwrap()), (200, expected));
    ABC.into_iter().for_each(|name| cluster.session(name).run(WRITE));
    await_sync(&mut a);
    assert_on_each_node(
        &cluster,
        &format!("SELECT ({COUNT}), count(*) FROM ring.local('later')"),
        "103|1",
    );
}

#[test]
fn base_backups_with_a_purge_between_them_do_not_form_one_cluster() {
    let cluster = untended(3).start();
    cluster.create_collection("docs", 3);
    fill(&cluster, 10);
    cluster.server("a").back_up_online();
    let mut a = cluster.session("a");
    a.at("all").run("DELETE FROM docs");
    fill(&cluster, 3);
    a.comes_to_show(
        "SELECT ring.purge() = 0 AND NOT bool_or(deleted) FROM ring.local('docs')",
        "t",
    );
    ["b", "c"].into_iter().for_each(|name| cluster.server(name).back_up_online());

    ABC.into_iter().for_each(|name| cluster.server(name).restore());
    ABC.into_iter().rev().for_each(|name| cluster.start_node(name));
    await_fenced(&cluster, "a");
    for name in ["a", "c"] {
        let force = "SELECT ring.force_new_cluster('{a,b,c}')";
        cluster.session(name).refuses(force, "55000", r#"node "a" could bring back"#);
    }

    cluster.session("c").run("SELECT ring.force_new_cluster('{b,c}')");
    cluster.join("a", "c").unwrap();
    assert_on_each_node(&cluster, COUNT, "3");
    let mut a = cluster.session("a");
    let aside = a.show("SELECT oid::regclass FROM pg_class WHERE relname LIKE 'aside%docs'");
    assert_eq!(a.show(&format!("SELECT count(*) FROM {aside}")), "10");
}

/// Peers tell a restored backup from its node by this count.
#[test]
fn a_node_raises_its_count_after_a_commit_that_was_under_way_when_it_last_did() {
    const MARK: &str = "SELECT count FROM ring_store.runs WHERE is_current";
    let cluster = start(untended(2), &["docs", "others"]);
    let [mut a, mut blocker, mut writer] = ["a"; 3].map(|name| cluster.session(name));
    let copies = copies_table(&mut blocker, "docs");
    blocker.run(&format!("BEGIN; LOCK {copies} IN SHARE MODE"));
    writer.at("all");
    let write = writer.start(WRITE);
    let waiting = format!(
        "SELECT count(*) FROM pg_locks WHERE relation = '{copies}'::regclass AND NOT granted"
    );
    a.comes_to_show(&waiting, "1");

    let before: i64 = a.value(MARK);
    a.at("all").run("SELECT ring.put('others', '{}')");
    a.comes_to_show(&format!("SELECT ({MARK}) > {before}"), "t");
    let meanwhile: i64 = a.value(MARK);
    drop(blocker);
    write.finish().1.unwrap();
    a.comes_to_show(&format!("SELECT ({MARK}) > {meanwhile}"), "t");
}
