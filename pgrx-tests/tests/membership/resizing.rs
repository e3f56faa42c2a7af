//! From three nodes to five and back, while clients on the nodes that stay notice nothing.

use pgrx_tests::{Cluster, Fault, Sql};

use crate::hold::{Hold, Step, add_ballast};
use crate::load::Load;
use crate::support::{ABC, LAST_JOB, LEAVE, assert_placed, await_fenced, servers, settle, start};

const FIVE: [&str; 5] = ["a", "b", "c", "d", "e"];

#[test]
fn three_nodes_become_five_and_three_again_under_load() {
    let (cluster, expected) = start(servers(5, 3).setting("ring.tombstone_min_age", "0"));
    let mut a = cluster.session("a");

    let load = Load::start(&cluster, &ABC, expected);
    for name in ["d", "e"] {
        load.await_round();
        cluster.join(name, "a").unwrap();
    }
    load.await_round();
    let mut expected = load.finish();
    assert_placed(&cluster, &FIVE, 3, &expected);

    // With their tombstones gone, nothing could hide an old copy of these when its slot comes back.
    for id in 100..=140 {
        a.delete(id).unwrap();
        expected.remove(&id);
    }
    a.comes_to_show(
        "SELECT ring.purge() = 0 AND NOT bool_or(deleted) FROM ring.local('docs')",
        "t",
    );

    let load = Load::start(&cluster, &ABC, expected);
    for name in ["d", "e"] {
        load.await_round();
        cluster.session(name).run(LEAVE);
        await_fenced(&cluster, name);
        assert_eq!(cluster.session(name).show("SELECT count(*) FROM ring.local('docs')"), "0");
    }
    load.await_round();
    assert_placed(&cluster, &ABC, 3, &load.finish());
}

/// `mover` makes the call, and `victim` has the fault for a part of `step`.
fn change_with_a_fault(
    cluster: &Cluster,
    load: &Load,
    step: Step,
    mover: &str,
    call: &str,
    (fault, victim): (Fault, &str),
) {
    let mut hold = Hold::at(cluster, step);
    let call = cluster.session(mover).start(call);
    let job = hold.await_arrival();
    load.await_round();
    assert_eq!(hold.await_arrival(), job, "the change has stayed in its step");
    cluster.inflict(fault, victim);
    drop(hold);
    load.await_round();
    cluster.lift(fault, victim);

    let mut b = cluster.session("b");
    b.comes_to_show(&format!("SELECT state FROM ring.jobs WHERE id = {job}"), "done");
    let (_, result) = call.finish();
    assert!((fault, victim) == (Fault::Killed, mover) || result.is_ok(), "{result:?}");
    settle(&mut b);
}

/// The source that dies is the oldest member, which also carries the changes out.
fn resize_with_crashes(step: Step) {
    let (cluster, expected) = start(servers(5, 3));
    add_ballast(&cluster);

    let load = Load::start(&cluster, &["b", "c"], expected);
    for (joiner, victim) in [("d", "d"), ("e", "a")] {
        let join = cluster.join_call(joiner, "b", None);
        change_with_a_fault(&cluster, &load, step, joiner, &join, (Fault::Killed, victim));
    }
    let expected = load.finish();
    assert_placed(&cluster, &FIVE, 3, &expected);

    let load = Load::start(&cluster, &["b", "c"], expected);
    for (leaver, victim) in [("d", "d"), ("e", "a")] {
        change_with_a_fault(&cluster, &load, step, leaver, LEAVE, (Fault::Killed, victim));
    }
    assert_placed(&cluster, &ABC, 3, &load.finish());
    assert_eq!(cluster.session("a").show(LAST_JOB), "leave|done");
}

#[test]
fn changes_outlast_crashes_during_copying() {
    resize_with_crashes(Step::Copying);
}

#[test]
fn changes_outlast_a_frozen_joiner_and_a_frozen_source() {
    let (cluster, expected) = start(servers(4, 3));
    add_ballast(&cluster);
    let load = Load::start(&cluster, &["b", "c"], expected);
    let join = cluster.join_call("d", "b", None);
    change_with_a_fault(&cluster, &load, Step::Copying, "d", &join, (Fault::Frozen, "d"));
    let expected = load.finish();
    assert_placed(&cluster, &cluster.names(), 3, &expected);

    let load = Load::start(&cluster, &["b", "c"], expected);
    change_with_a_fault(&cluster, &load, Step::Copying, "d", LEAVE, (Fault::Frozen, "a"));
    assert_placed(&cluster, &ABC, 3, &load.finish());
}

mod long {
    use super::*;

    #[test]
    fn changes_outlast_crashes_before_copying() {
        resize_with_crashes(Step::BeforeCopying);
    }

    #[test]
    fn changes_outlast_crashes_while_old_copies_are_dropped() {
        resize_with_crashes(Step::DroppingOldCopies);
    }
}
