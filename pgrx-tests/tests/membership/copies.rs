//! Changing a collection's number of copies.

use pgrx_tests::{Sql, assert_sqlstate};

use crate::hold::{Hold, Step, add_ballast, lock_copies};
use crate::load::Load;
use crate::support::{
    ABC, LAST_JOB, assert_placed, assert_reads, forget_hints, servers, start_with, write,
};

fn alter(copies: usize) -> String {
    format!("SELECT ring.alter_collection('docs', replicas => {copies})")
}

#[test]
fn a_change_of_copies_outlasts_crashes_while_it_copies_and_while_it_drops() {
    let (cluster, expected) = start_with(servers(3, 3), "replicas => 1");
    add_ballast(&cluster);
    let lock = lock_copies(&cluster, "c", "docs", "SHARE");
    let change = cluster.session("b").start(&alter(3));
    let copy_waits =
        "SELECT count(*) > 0 FROM pg_locks WHERE NOT granted AND mode = 'RowExclusiveLock'";
    cluster.client("c").comes_to_show(copy_waits, "t");
    ["a", "c"].into_iter().for_each(|name| cluster.kill(name));
    drop(lock);
    ["a", "c"].into_iter().for_each(|name| cluster.start_node(name));
    let (mut b, changed) = change.finish();
    changed.unwrap();
    assert_placed(&cluster, &ABC, 3, &expected);

    cluster.await_contact(&ABC);
    let mut hold = Hold::at(&cluster, Step::DroppingOldCopies);
    b.run(&alter(1));
    hold.await_arrival();
    cluster.kill("a");
    drop(hold);
    cluster.start_node("a");
    assert_placed(&cluster, &ABC, 1, &expected);
    assert_eq!(b.show(LAST_JOB), "copies|done");
}

#[test]
fn a_cancelled_change_of_copies_keeps_what_was_written_meanwhile() {
    let (cluster, mut expected) = start_with(servers(3, 3), "replicas => 1");
    // Nothing can be copied to c.
    let lock = lock_copies(&cluster, "c", "docs", "SHARE");
    let change = cluster.session("b").start(&alter(3));
    let mut a = cluster.session("a");
    a.comes_to_show(LAST_JOB, "copies|running");
    let id = (1..).find(|&id| a.replicas(id)[0] != "c").unwrap();
    expected.extend(write(&mut a, id..=id, "meanwhile"));

    assert_eq!(a.show("SELECT ring.cancel_job(id) FROM ring.jobs WHERE kind = 'copies'"), "t");
    drop(lock);
    assert_sqlstate(change.finish().1, "55000");
    assert_placed(&cluster, &cluster.names(), 1, &expected);
    assert_eq!(a.show("SELECT replicas FROM ring.collections"), "1");
}

#[test]
fn a_removal_cancels_a_change_that_would_leave_copies_on_the_dead_node_alone() {
    let (cluster, expected) = start_with(servers(3, 3), "replicas => 3");
    let lock = lock_copies(&cluster, "c", "docs", "ACCESS EXCLUSIVE");
    let change = cluster.session("b").start(&alter(1));
    let mut a = cluster.session("a");
    a.comes_to_show(LAST_JOB, "copies|running");
    cluster.kill("c");
    drop(lock);

    a.run("SELECT ring.remove_node('c')");
    assert_sqlstate(change.finish().1, "55000");
    assert_placed(&cluster, &["a", "b"], 2, &expected);
}

mod long {
    use super::*;

    #[test]
    fn no_read_misses_when_copies_go_from_one_to_three_or_from_five_to_three() {
        let (cluster, expected) = start_with(servers(5, 5), "replicas => 1");
        let (all, mut a) = (cluster.names(), cluster.session("a"));

        let load = Load::start(&cluster, &all, expected);
        a.run(&alter(3));
        load.await_round();
        let mut expected = load.finish();
        assert_placed(&cluster, &all, 3, &expected);
        assert_eq!(a.show(LAST_JOB), "copies|done");

        // With d and e behind, a majority of three of the five replicas can lack these writes.
        a.run(&alter(5));
        assert_placed(&cluster, &all, 5, &expected);
        ["d", "e"].into_iter().for_each(|name| cluster.refuse("a", name));
        expected.extend(write(&mut a, 101..=300, "on a bare majority"));
        forget_hints(&mut a);
        cluster.heal();
        cluster.await_contact(&all);
        let mut e = cluster.session("e");
        e.run(&alter(3));
        assert_reads(e.at("one"), &expected);
        assert_placed(&cluster, &all, 3, &expected);
        assert_eq!(a.show("SELECT replicas FROM ring.collections"), "3");
    }
}
