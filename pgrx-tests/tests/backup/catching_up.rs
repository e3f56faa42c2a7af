//! A node that starts from a copy of its data directory counts only once it has all that its peers have.

use pgrx_tests::tending::{await_finding, await_on_each_node, start, untended};
use pgrx_tests::{Cluster, Server, Sql};

use crate::support::{ABC, COUNT, WRITE, fill};

const CATCHING_UP: &str = "started from a copy";
const READY: &str = "SELECT ring.ready()";

/// Only the timeline then tells that it was a standby.
fn promote_in_place(server: &Server) {
    server.write_file("standby.signal", "");
    server.start();
    assert_eq!(server.client().show("SELECT pg_promote()"), "t");
}

/// Puts `c` back to a copy that lacks a write, which then only `a` has. No peer can tell, since none
/// has dialled `c` since the copy was made.
fn assert_makes_up_for_a_write(copy: impl FnOnce(&Server), start_copy: impl FnOnce(&Server)) {
    let cluster = start(untended(3), &["docs"]);
    for (from, to) in [("a", "c"), ("b", "c"), ("c", "b")] {
        cluster.refuse(from, to);
    }
    copy(cluster.server("c"));
    cluster.session("c").run(WRITE);
    cluster.kill("c");
    cluster.stop("a");
    cluster.heal();
    start_copy(cluster.server("c"));

    assert_waits_for_a(&cluster);
    assert_eq!(cluster.session("c").local().len(), 1);
    cluster.await_contact(&ABC);
    cluster.stop("a");
    assert_eq!(cluster.session("b").show(COUNT), "1");
}

/// Starts `a`, which is down.
#[track_caller]
fn assert_waits_for_a(cluster: &Cluster) {
    await_finding(&mut cluster.session("c"), "this_node", CATCHING_UP, "every other node");
    cluster.await_alive(&["b", "c"]);
    for name in ["b", "c"] {
        cluster.session(name).impatient().refuses(COUNT, "53000", "");
    }
    let mut c = cluster.session("c").impatient();
    c.at("any").refuses(WRITE, "53000", "needs every other node up");
    cluster.start_node("a");
    cluster.client("c").comes_to_show(READY, "t");
}

#[test]
fn a_base_backup_gets_the_write_that_it_lacks_before_it_counts() {
    assert_makes_up_for_a_write(Server::back_up_online, |server| {
        server.restore();
        server.start();
    });
}

#[test]
fn a_copy_of_a_stopped_server_gets_the_write_that_it_lacks_before_it_counts() {
    let copy = |server: &Server| {
        server.stop();
        server.back_up();
        server.start();
    };
    assert_makes_up_for_a_write(copy, |server| {
        server.clone_backup_of(server);
        server.start();
    });
}

#[test]
fn a_copy_makes_up_for_the_vote_and_the_decision_that_it_lacks() {
    let cluster = start(untended(3), &["docs"]);
    // Otherwise `a` would decide the transaction, and leave the catch-up only documents to compare.
    let _recovery = cluster.hold_at("a", "recovery-fenced");
    for (from, to) in [("a", "b"), ("a", "c"), ("b", "a"), ("b", "c"), ("c", "b")] {
        cluster.refuse(from, to);
    }
    cluster.server("c").back_up_online();
    let staged = cluster.hold_at("c", "commit-staged");
    let commit = cluster.session("c").start("SELECT ring.put('docs', u(1), '{}')");
    staged.await_arrival();
    cluster.refuse("c", "a");
    staged.release();
    commit.finish().1.unwrap();
    assert_eq!(cluster.session("a").local().len(), 0);
    cluster.kill("c");
    cluster.stop("a");
    cluster.heal();
    cluster.server("c").restore();
    cluster.start_node("c");

    assert_waits_for_a(&cluster);
    cluster.await_contact(&ABC);
    cluster.stop("a");
    assert_eq!(cluster.session("b").show(COUNT), "1");
}

#[test]
fn a_promoted_standby_catches_up_first_and_after_a_crash_waits_for_no_node() {
    let cluster = start(untended(3), &["docs"]);
    ["a", "c"].into_iter().for_each(|name| cluster.stop(name));
    promote_in_place(cluster.server("c"));
    assert_waits_for_a(&cluster);

    cluster.stop("a");
    cluster.kill("c");
    cluster.start_node("c");
    cluster.client("c").comes_to_show(READY, "t");
    cluster.session("c").run(WRITE);
}

#[test]
fn deleting_the_old_backup_label_does_not_make_a_directory_a_copy() {
    let cluster = start(untended(3), &["docs"]);
    let c = cluster.server("c");
    cluster.stop("c");
    c.write_file("backup_label.old", "START WAL LOCATION: 0/2000028\n");
    cluster.start_node("c");
    cluster.client("c").comes_to_show(READY, "t");

    ["a", "c"].into_iter().for_each(|name| cluster.stop(name));
    std::fs::remove_file(c.data_directory().join("backup_label.old")).unwrap();
    cluster.start_node("c");
    cluster.client("c").comes_to_show(READY, "t");
}

#[test]
fn nodes_that_all_move_to_new_disks_at_once_do_not_wait_for_each_other() {
    let cluster = start(untended(3), &["docs"]);
    fill(&cluster, 10);
    for name in ABC {
        cluster.stop(name);
        cluster.server(name).back_up();
        cluster.server(name).clone_backup_of(cluster.server(name));
    }
    ABC.into_iter().for_each(|name| cluster.start_node(name));
    await_on_each_node(&cluster, READY, "t");
    assert_eq!(cluster.session("a").at("all").show(COUNT), "10");
}
