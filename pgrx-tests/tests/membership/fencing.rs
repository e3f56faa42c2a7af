//! A disk that lacks what its node has acknowledged never serves. One that lacks nothing always does.

use std::thread;

use pgrx_tests::{Cluster, Session, Sql, assert_sqlstate, eventually, sql_id, sqlstate};

use crate::load::Load;
use crate::support::{
    ABC, assert_placed, assert_reads, await_fenced, back_up, servers, settle, split, start,
    start_and_meet, write,
};

#[test]
fn a_node_that_is_restored_from_a_backup_is_fenced_and_can_take_its_own_place() {
    let (cluster, mut expected) = start(servers(3, 3));
    back_up(&cluster, "c", &["a", "b"]);
    let mut a = cluster.session("a");
    expected.extend(write(a.at("all"), 1..=50, "after the backup"));
    cluster.server("c").restore();
    cluster.start_node("c");

    await_fenced(&cluster, "c");
    a.refuses("SELECT * FROM docs", "53000", r#""c""#);
    assert_reads(a.at("quorum"), &expected);
    cluster.stop("c");
    cluster.start_node("c");
    let mut c = cluster.session("c");
    c.refuses("SELECT * FROM docs", "55000", "replace =>");

    c.refuses(&cluster.join_call("c", "a", None), "22023", r#""c""#);
    assert_eq!(c.local().len(), 180, "a refused join leaves the copies where they are");
    c.run(&cluster.join_call("c", "a", Some("c")));
    assert_placed(&cluster, &ABC, 3, &expected);
}

/// Puts `c` back to a backup that lacks a write to document 1, which only `a` then has.
fn restore_after_write_on_a_and_c(cluster: &Cluster) {
    back_up(cluster, "c", &["a", "b"]);
    split(cluster, &["b"], &["a", "c"]);
    write(&mut cluster.session("a"), 1..=1, "after the backup");
    cluster.server("c").restore();
}

/// Keeps trying until `c` is fenced.
#[track_caller]
fn assert_never_answers(cluster: &Cluster, attempts: &mut [(Session, &str)]) {
    let mut c = cluster.session("c").impatient();
    eventually("c is fenced", || {
        // Together, since one that waits may do so until the node is fenced.
        thread::scope(|scope| {
            for (session, sql) in attempts.iter_mut() {
                scope.spawn(move || {
                    let result = session.execute(*sql, &[]);
                    assert!(result.is_err(), "{sql} was answered from the backup");
                });
            }
        });
        sqlstate(&c.at("all").get(1)) == Some("55000")
    });
}

#[test]
fn a_restored_node_serves_no_client_while_it_waits_for_its_peers() {
    // It waits for a part of this, and then takes its peers to be away.
    let (cluster, _) = start(servers(3, 3).setting("ring.timeout", "30s"));
    restore_after_write_on_a_and_c(&cluster);
    cluster.start_node("c");
    let get = format!("SELECT ring.get('docs', {})", sql_id("1"));
    let attempts =
        [("one", &*get), ("one", "SELECT * FROM docs"), ("any", "SELECT ring.put('docs', '{}')")];
    let mut attempts = attempts.map(|(level, sql)| {
        let mut c = cluster.session("c");
        c.at(level);
        (c, sql)
    });
    assert_never_answers(&cluster, &mut attempts);
}

#[test]
fn a_restored_node_that_starts_cut_off_is_never_part_of_a_quorum() {
    let (cluster, _) = start(servers(3, 3));
    restore_after_write_on_a_and_c(&cluster);
    cluster.stop("a");
    cluster.start_node("c");
    assert_eq!(cluster.session("c").at("one").show("SELECT count(*) FROM docs"), "180");
    let read = "SELECT * FROM docs";
    let mut attempts = ["b", "c"].map(|name| (cluster.session(name).impatient(), read));
    cluster.heal();
    assert_never_answers(&cluster, &mut attempts);
}

#[test]
fn a_clone_is_fenced_and_can_join_while_its_original_goes_on() {
    let (cluster, mut expected) = start(servers(4, 3));
    back_up(&cluster, "c", &["a", "b"]);
    cluster.server("d").clone_backup_of(cluster.server("c"));
    cluster.start_node("d");
    await_fenced(&cluster, "d");

    expected.extend(write(cluster.session("c").at("all"), 1..=50, "by the original"));
    assert_placed(&cluster, &ABC, 3, &expected);
    cluster.join("d", "a").unwrap();
    assert_placed(&cluster, &cluster.names(), 3, &expected);
}

#[test]
fn a_clone_of_a_member_that_is_down_takes_no_writes_and_declares_nothing() {
    let (cluster, expected) = start(servers(4, 3));
    cluster.stop("c");
    cluster.server("c").back_up();
    cluster.server("d").clone_backup_of(cluster.server("c"));
    cluster.start_node("d");
    let mut d = cluster.session("d");
    assert_reads(&mut d, &expected);
    let mut d = d.impatient();
    for call in ["put('docs', '{}')", "drop_collection('docs')"] {
        let error = assert_sqlstate(d.in_time(&format!("SELECT ring.{call}")), "55000");
        assert!(error.to_string().contains("ring.set_address"), "{error}");
    }
    cluster.stop("d");
    cluster.start_node("c");
    assert_placed(&cluster, &ABC, 3, &expected);
}

#[test]
fn a_backup_from_before_the_first_join_is_fenced_however_far_it_has_gone_on_alone() {
    let (cluster, mut expected) = start(servers(3, 1));
    cluster.stop("a");
    cluster.server("a").back_up();
    start_and_meet(&cluster, "a", &[]);
    ["b", "c"].into_iter().for_each(|name| cluster.join(name, "a").unwrap());
    let mut b = cluster.session("b");
    settle(&mut b);
    cluster.stop("a");
    start_and_meet(&cluster, "a", &["b", "c"]);
    expected.extend(write(&mut b, 1..=50, "after the backup"));

    split(&cluster, &["a"], &["b", "c"]);
    cluster.server("a").restore();
    cluster.start_node("a");
    let mut a = cluster.session("a");
    // Each of these is an epoch.
    for hours in 1..=40 {
        a.run(&format!("SELECT ring.alter_collection('docs', ttl => '{hours} hours')"));
    }
    cluster.heal();
    await_fenced(&cluster, "a");
    assert_reads(&mut b, &expected);
    a.run(&cluster.join_call("a", "b", Some("a")));
    assert_placed(&cluster, &ABC, 3, &expected);
}

#[test]
fn a_node_that_only_crashed_is_never_fenced() {
    let (cluster, mut expected) = start(servers(3, 3).setting("synchronous_commit", "off"));
    for victim in ABC {
        let others: Vec<_> = ABC.into_iter().filter(|&name| name != victim).collect();
        let load = Load::start(&cluster, &others, expected);
        for _ in 0..2 {
            load.await_round();
            cluster.kill(victim);
            start_and_meet(&cluster, victim, &others);
        }
        expected = load.finish();
        cluster.await_contact(&ABC);
    }
    ABC.into_iter().for_each(|name| cluster.kill(name));
    cluster.start_node("a");
    start_and_meet(&cluster, "b", &["a"]);
    start_and_meet(&cluster, "c", &["a", "b"]);
    cluster.await_contact(&ABC);
    for (id, name) in (1..).zip(ABC) {
        expected.extend(write(cluster.session(name).at("all"), id..=id, name));
    }
    assert_placed(&cluster, &ABC, 3, &expected);
}
