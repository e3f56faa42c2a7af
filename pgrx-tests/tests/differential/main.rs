//! Generated statements have the same outcome on collections as on plain tables.
//!
//! The same text goes to a node of the cluster and to a server without pg_ring. All the while
//! replicas miss writes, and the hints that would repair them are kept away. Each query runs with
//! local plans and excerpts, and without.
//! `PG_RING_DIFF_SEED` picks other statements.

mod change;
mod collection;
mod document;
mod filter;
mod generator;
mod query;
mod statement;
mod trial;

use pgrx_tests::{Cluster, eventually};

use crate::trial::Trial;

/// How many rounds of changes and queries run in each state of a cluster.
const ROUNDS: usize = 60;

fn start(nodes: usize) -> Cluster {
    Cluster::builder(nodes).setting("ring.maintenance_interval", "1d").start()
}

#[test]
fn one_node_answers_as_plain_tables_do() {
    let cluster = start(1);
    let mut trial = Trial::begin(&cluster);
    trial.run(4 * ROUNDS);
    trial.compare_contents();
    trial.assert_planned_locally(4 * ROUNDS);
}

#[test]
fn replicas_with_leases_answer_as_plain_tables_do_while_one_is_stale() {
    let cluster = start(3);
    let mut trial = Trial::begin(&cluster);
    trial.await_leases(&["a", "b", "c"]);
    trial.run(ROUNDS / 2);
    trial.assert_planned_locally(ROUNDS / 4);

    // It loses its leases, and answers from a quorum. The others go on alone.
    ["a", "b"].into_iter().for_each(|from| cluster.refuse(from, "c"));
    trial.unsettle_all_through("a");
    trial.await_leases(&["a", "b"]);
    trial.run(ROUNDS);
    trial.compare_contents();
    trial.assert_planned_locally(ROUNDS / 4);
}

#[test]
fn excerpts_answer_as_plain_tables_do_while_one_replica_is_stale() {
    let cluster = start(4);
    let mut trial = Trial::begin(&cluster);
    trial.await_leases(&["a", "b", "c", "d"]);
    trial.run(ROUNDS);
    trial.assert_answered_by_excerpts(ROUNDS / 4);

    ["a", "b", "c"].into_iter().for_each(|from| cluster.refuse(from, "d"));
    trial.unsettle_all_through("a");
    trial.await_leases(&["a", "b", "c"]);
    trial.run(ROUNDS / 2);
    trial.compare_contents();
    trial.assert_answered_by_excerpts(ROUNDS / 12);
}

#[test]
fn three_nodes_answer_as_plain_tables_do() {
    answers_as_plain_tables_through_faults(&start(3));
}

fn answers_as_plain_tables_through_faults(cluster: &Cluster) {
    let names = cluster.names();
    let (&victim, survivors) = names.split_last().expect("a node");
    let mut trial = Trial::begin(cluster);

    // Each coordinator's writes miss a different replica, so all are stale, each in its own way.
    for (from, to) in names.iter().zip(names.iter().cycle().skip(1)) {
        cluster.refuse(from, to);
    }
    trial.run(2 * ROUNDS);

    // The victim takes the hints for these writes down with it.
    trial.unsettle_all_through(victim);
    trial.coordinate_through(survivors);
    cluster.kill(victim);
    cluster.heal();
    cluster.await_contact(survivors);
    trial.run(ROUNDS / 2);

    // It comes back having missed all that, and goes on missing what the others write.
    survivors.iter().for_each(|from| cluster.refuse(from, victim));
    cluster.start_node(victim);
    let mut returned = cluster.session(victim);
    eventually("it reaches the others", || {
        returned.value("SELECT bool_and(alive AND error IS NULL) FROM ring.nodes")
    });
    trial.coordinate_through(&names);
    trial.run(ROUNDS);
    trial.compare_contents();
}

mod long {
    use super::*;

    #[test]
    fn five_nodes_answer_as_plain_tables_do() {
        answers_as_plain_tables_through_faults(&start(5));
    }
}
