//! The usual cluster, and checks on all of its copies.

use std::ops::RangeInclusive;

use pgrx_tests::{
    Cluster, ClusterBuilder, Documents, Id, Session, Sql, eventually, eventually_eq, sql_id,
};
use serde_json::{Value, json};

/// A module with one test for each `Fault`, which runs the function of the same name.
macro_rules! under_each_fault {
    ($history:ident) => {
        under_each_fault!($history: killed = Killed, frozen = Frozen, isolated = Isolated,
            cut_inbound = CutInbound, cut_outbound = CutOutbound, replies_lost = RepliesLost);
    };
    ($history:ident: $($test:ident = $fault:ident),+) => {
        mod $history {
            $(#[test]
            fn $test() {
                super::$history(pgrx_tests::Fault::$fault);
            })+
        }
    };
}
pub(crate) use under_each_fault;

/// No repair pass ever runs, so whatever converges does so by the outbox or by a read.
pub fn nodes(count: usize) -> ClusterBuilder {
    Cluster::builder(count).setting("ring.maintenance_interval", "1d")
}

pub fn with_docs(plan: ClusterBuilder) -> Cluster {
    let cluster = plan.start();
    cluster.create_collection("docs", 3);
    cluster
}

pub fn three_nodes() -> Cluster {
    with_docs(nodes(3))
}

pub fn sessions<const N: usize>(cluster: &Cluster, names: [&str; N]) -> [Session; N] {
    names.map(|name| cluster.session(name))
}

pub fn documents<const N: usize>(pairs: [(Id, Value); N]) -> Documents {
    Documents::from(pairs)
}

/// Puts `{"n": id}` under each id in one statement, and returns what it wrote.
#[track_caller]
pub fn fill(session: &mut Session, ids: RangeInclusive<Id>) -> Documents {
    session.run(&format!(
        "SELECT count(ring.put('docs', {}, jsonb_build_object('n', n)))
         FROM generate_series({}, {}) AS n",
        sql_id("n"),
        ids.start(),
        ids.end()
    ));
    ids.map(|id| (id, json!({"n": id}))).collect()
}

/// How many document writes this session's node holds as hints for another.
#[track_caller]
pub fn backlog(session: &mut Session, node: &str) -> i64 {
    session.value(&format!("SELECT backlog FROM ring.nodes WHERE name = '{node}'"))
}

/// Makes a node the manager of the locks, in a cluster of three with no cuts. A node that cannot
/// reach the manager has the job passed on.
pub fn keep_locks_on(cluster: &Cluster, name: &str) {
    let mut session = cluster.session(name);
    let mut manager = || {
        session.run("BEGIN");
        session.delete(0).unwrap();
        let manager = session.show("SELECT manager FROM ring.locks");
        session.run("ROLLBACK");
        manager
    };
    eventually(&format!("{name} keeps the locks"), || {
        let before = manager();
        if !before.is_empty() && before != name {
            cluster.refuse(name, &before);
            manager();
            cluster.heal();
            cluster.await_contact(&cluster.names());
        }
        before == name
    });
}

/// Ends every cut. What the cuts held is lost, so only a new delivery can make up for it.
pub fn reconnect(cluster: &Cluster) {
    cluster.lose_held_traffic();
    cluster.heal();
}

#[track_caller]
pub fn await_sync(cluster: &Cluster) {
    assert!(cluster.session("a").value::<bool>("SELECT ring.await_sync()"), "no sync in a minute");
}

/// Waits until every node's own copies are `expected`, without a read that could repair them.
#[track_caller]
pub fn await_everywhere(cluster: &Cluster, expected: &Documents) {
    for name in cluster.names() {
        let mut session = cluster.session(name);
        eventually_eq(&format!("{name} has caught up"), NO_DIFFERENCE, || {
            differences(&session.local(), expected)
        });
    }
}

/// Once nothing is left to deliver, every node's own copies are `expected`. Unlike
/// [`await_everywhere`], this also shows that a write is not merely late.
#[track_caller]
pub fn assert_settles_on(cluster: &Cluster, expected: &Documents) {
    await_sync(cluster);
    for name in cluster.names() {
        assert_eq!(
            differences(&cluster.session(name).local(), expected),
            NO_DIFFERENCE,
            "on {name}"
        );
    }
}

/// `assert_eq!` for more documents than anybody wants to see printed.
#[track_caller]
pub fn assert_same(actual: &Documents, expected: &Documents) {
    assert_eq!(differences(actual, expected), NO_DIFFERENCE);
}

const NO_DIFFERENCE: [String; 0] = [];
const DIFFERENCES_SHOWN: usize = 5;

fn differences(actual: &Documents, expected: &Documents) -> Vec<String> {
    let unexpected = actual.keys().filter(|id| !expected.contains_key(id));
    (expected.keys().chain(unexpected))
        .filter(|id| actual.get(id) != expected.get(id))
        .map(|id| format!("{id} is {:?}, not {:?}", actual.get(id), expected.get(id)))
        .take(DIFFERENCES_SHOWN)
        .collect()
}
