//! Skips in time, damage, and waits for what background work reports.

pub use pgrx_tests::tending::*;
use pgrx_tests::{Clock, Cluster, Session, Sql, eventually};

/// Sets all clocks this far ahead of the real time. The nodes are down meanwhile, so that none
/// finds its clock apart from the others'. Sessions do not outlive this.
pub fn skip_to_hour(cluster: &Cluster, hour: i64) {
    let names = cluster.names();
    names.iter().for_each(|name| cluster.stop(name));
    for name in &names {
        cluster.set_clock(name, Clock::OffsetSeconds(hour * 3600));
        cluster.start_node(name);
    }
    cluster.await_contact(&names);
}

/// A query for the numbers of the documents that a reader sees.
pub fn visible(collection: &str) -> String {
    format!("SELECT number(id) FROM {collection} ORDER BY 1")
}

/// A query for the numbers of a node's own copies, dead ones included. It repairs nothing.
pub fn stored(collection: &str) -> String {
    format!("SELECT number(id) FROM ring.local('{collection}') ORDER BY 1")
}

/// Makes this session's node forget the `count` writes that it owes to `node`.
#[track_caller]
pub fn lose_hints(session: &mut Session, node: &str, count: usize) {
    let backlog = format!("SELECT backlog FROM ring.nodes WHERE name = '{node}'");
    session.comes_to_show(&backlog, &count.to_string());
    session.run("DELETE FROM ring_store.hints");
}

/// Repeats a call that returns a count, until the counts add up to exactly `expected`. Even a grace
/// period or an age of zero is over only once every clock is known to have passed it.
#[track_caller]
pub fn tally(session: &mut Session, call: &str, expected: i64) {
    let mut total = 0;
    eventually(&format!("{call} has counted {expected}"), || {
        total += session.value::<i64>(&format!("SELECT {call}"));
        total >= expected
    });
    assert_eq!(total, expected, "{call}");
}

/// Repeats a statement, with little patience, until it fails because of `cause`.
#[track_caller]
pub fn await_refusal(cluster: &Cluster, node: &str, sql: &str, cause: &str) {
    let mut session = cluster.session(node).impatient();
    eventually(&format!("{sql} fails with {cause:?}"), || {
        let Err(error) = session.batch_execute(sql) else { return false };
        let error = error.as_db_error().expect("an error from the server");
        error.code().code() == "53000" && error.to_string().contains(cause)
    });
}
