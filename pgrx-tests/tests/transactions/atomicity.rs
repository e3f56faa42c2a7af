//! A transaction's writes all happen or none does, wherever its commit is stopped, and whoever has
//! to decide it.

use pgrx_tests::{Cluster, Failpoint, Running, Sql, assert_sqlstate};

use crate::support::*;

const TRANSFERRED: &str = "5, 25, 30";

fn transfer() -> String {
    format!("{}; {}", add(1, -5), add(2, 5))
}

/// Starts a transfer's commit, and holds its coordinator once the others' votes are in. `meanwhile`
/// comes just before anything is sent.
fn stage(cluster: &Cluster, coordinator: &str, meanwhile: impl FnOnce()) -> (Running, Failpoint) {
    let session = begin(cluster, coordinator, &transfer());
    let [stamped, staged] =
        ["commit-stamped", "commit-staged"].map(|it| cluster.hold_at(coordinator, it));
    let commit = session.start("COMMIT");
    stamped.await_arrival();
    meanwhile();
    stamped.release();
    staged.await_arrival();
    (commit, staged)
}

/// Stages a transfer from `a` on `c` alone, and then cuts that off. `c` can ask nobody about it.
fn stage_on_c_alone(cluster: &Cluster) -> (Running, Failpoint) {
    let staged = stage(cluster, "a", || {
        [("a", "b"), ("c", "a"), ("c", "b")]
            .into_iter()
            .for_each(|(from, to)| cluster.cut(from, to));
    });
    cluster.freeze("c");
    cluster.lose_held_traffic();
    cluster.heal();
    cluster.isolate("c");
    cluster.thaw("c");
    staged
}

/// Has `a` and `b` try to purge all that they can, and then lets `c` back in.
fn purge_and_bring_back_c(cluster: &Cluster) {
    for name in ["a", "b"] {
        let mut session = cluster.session(name).impatient();
        configure_node(&mut session, "ring.maintenance_interval", "200ms");
        assert_sqlstate(session.batch_execute("SELECT ring.purge()"), "53000");
    }
    cluster.await_down("a", "c");
    cluster.lose_held_traffic();
    cluster.heal();
    begin_tending(cluster);
}

#[test]
fn a_transfer_that_one_replica_alone_has_staged_loses_to_a_later_write_of_one_row() {
    let cluster = three_nodes();
    let (commit, staged) = stage_on_c_alone(&cluster);
    cluster.kill("a");
    assert!(commit.finish().1.is_err());
    staged.release();
    cluster.start_node("a");

    let mut b = cluster.session("b");
    b.run(&add(1, 1));
    assert_eq!(b.show(VALUES), "11, 20, 30");
    purge_and_bring_back_c(&cluster);
    assert_eq!(cluster.session("c").show(VALUES), "11, 20, 30");
    await_everywhere(&cluster, "11, 20, 30");
}

#[test]
fn a_replica_that_was_away_with_its_vote_learns_that_the_transfer_committed() {
    let cluster = three_nodes();
    let (commit, staged) = stage_on_c_alone(&cluster);
    staged.release();
    commit.finish().1.unwrap();

    assert_eq!(cluster.session("b").show(VALUES), TRANSFERRED);
    purge_and_bring_back_c(&cluster);
    assert_eq!(cluster.session("c").show(VALUES), TRANSFERRED);
    await_everywhere(&cluster, TRANSFERRED);
}

/// Each reads both rows through another node than the dead one, and all must agree for good.
#[test]
fn the_others_decide_a_transfer_whose_coordinator_is_dead() {
    let cluster = three_nodes();
    let [coordinator, first, second] = manager_and_others(&cluster);
    let (commit, staged) = stage(&cluster, coordinator, || ());
    // The first to take it up is stopped midway too.
    let fenced = [first, second].map(|name| cluster.hold_at(name, "recovery-fenced"));
    cluster.kill(coordinator);
    assert!(commit.finish().1.is_err());
    staged.release();
    let recoverer = first_to_arrive(&fenced);
    cluster.kill([first, second][recoverer]);
    drop(fenced);
    cluster.start_node([first, second][recoverer]);

    let decided = cluster.session(first).show(VALUES);
    assert!([UNCHANGED, TRANSFERRED].contains(&&*decided), "{decided}");
    assert_eq!(cluster.session(second).show(&format!("{VALUES} FOR UPDATE")), decided);
    cluster.start_node(coordinator);
    begin_tending(&cluster);
    await_everywhere(&cluster, &decided);
}

fn first_to_arrive(points: &[Failpoint]) -> usize {
    let arrived = || points.iter().position(|point| point.arrival().is_some());
    pgrx_tests::eventually("a process comes to one of the points", || arrived().is_some());
    arrived().expect("arrivals stay")
}

#[test]
fn a_coordinator_that_dies_between_two_batches_leaves_nothing() {
    let cluster = three_nodes();
    let many = "INSERT INTO docs (id, doc) SELECT u(i), '{}' FROM generate_series(4, 1200) i";
    let session = begin(&cluster, "a", &format!("{}; {many}", transfer()));
    let sealing = cluster.hold_at("a", "commit-sealing");
    let commit = session.start("COMMIT");
    sealing.await_arrival();
    cluster.kill("a");
    assert!(commit.finish().1.is_err());
    sealing.release();

    assert_eq!(cluster.session("b").show(&format!("{VALUES} FOR UPDATE")), UNCHANGED);
    cluster.start_node("a");
    await_everywhere(&cluster, UNCHANGED);
}

#[test]
fn ordinary_tables_commit_with_the_documents_or_roll_back_with_40003() {
    const ENTRIES: &str = "SELECT count(*) FROM ordinary";
    let cluster = three_nodes();
    begin_tending(&cluster);
    let mut a = cluster.session("a");
    a.run("CREATE TABLE ordinary ()");
    let both = format!("INSERT INTO ordinary DEFAULT VALUES; {}", transfer());

    let stamped = cluster.fail_at("a", "commit-stamped");
    assert_sqlstate(a.batch_execute(&both), "XX000");
    stamped.release();
    assert_eq!([a.show(ENTRIES), a.show(VALUES)], ["0", UNCHANGED]);

    a.run(&both);
    assert_eq!([a.show(ENTRIES), a.show(VALUES)], ["1", TRANSFERRED]);

    let staged = cluster.fail_at("a", "commit-staged");
    assert_sqlstate(a.batch_execute(&both), "40003");
    staged.release();
    let decided = a.show(&format!("{VALUES} FOR UPDATE"));
    assert!([TRANSFERRED, "0, 30, 30"].contains(&&*decided), "{decided}");
    assert_eq!(a.show(ENTRIES), "1");
    await_everywhere(&cluster, &decided);
}

#[test]
fn a_transfer_that_is_staged_as_its_rows_begin_to_move_reaches_their_new_replicas() {
    let cluster = with_rows(untended(3), &["docs, replicas => 2"]);
    let (commit, staged) = stage(&cluster, "a", || ());
    let committed = change_copies(&cluster, 3, || {
        staged.release();
        commit.finish().1
    });
    // A coordinator that was held for long may have been overruled.
    let is_committed = committed.is_ok();
    if !is_committed {
        assert_sqlstate(committed, "40001");
    }
    await_everywhere(&cluster, if is_committed { TRANSFERRED } else { UNCHANGED });
}
