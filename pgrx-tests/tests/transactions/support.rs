//! The usual cluster, statements on its rows, and looks at their locks.

pub use pgrx_tests::tending::*;
use pgrx_tests::{Cluster, ClusterBuilder, Running, Session, Sql, eventually, sqlstate};
use postgres::Error;

pub const FILL: &str = "INSERT INTO docs (id, doc)
    SELECT u(i), jsonb_build_object('n', 10 * i) FROM generate_series(1, 3) i";
/// The field `n` of each row.
pub const VALUES: &str = "SELECT n(doc) FROM docs ORDER BY id";
pub const UNCHANGED: &str = "10, 20, 30";

pub fn three_nodes() -> Cluster {
    with_rows(untended(3), &["docs"])
}

/// `docs` must be among the collections.
pub fn with_rows(plan: ClusterBuilder, collections: &[&str]) -> Cluster {
    let cluster = start(plan, collections);
    define_n(&cluster);
    let mut a = cluster.session("a");
    a.run(FILL);
    await_sync(&mut a);
    cluster
}

/// Makes `n(doc)` stand for that field as an integer.
pub fn define_n(cluster: &Cluster) {
    for mut session in everywhere(cluster) {
        session.run("CREATE FUNCTION n(doc jsonb) RETURNS int IMMUTABLE RETURN (doc->>'n')::int");
    }
}

/// A plain read-modify-write of one row.
pub fn add(id: u32, amount: i32) -> String {
    format!("UPDATE docs SET doc['n'] = to_jsonb(n(doc) + {amount}) WHERE id = u({id})")
}

/// `clause` follows the word `FOR`.
pub fn lock(id: u32, clause: &str) -> String {
    format!("SELECT n(doc) FROM docs WHERE id = u({id}) FOR {clause}")
}

/// A new session that has run `statements` in a transaction, which is still open.
#[track_caller]
pub fn begin(cluster: &Cluster, node: &str, statements: &str) -> Session {
    let mut session = cluster.session(node);
    session.run(&format!("BEGIN; {statements}"));
    session
}

/// Sends statements in a new session, and returns once they wait for a row.
#[track_caller]
pub fn start_waiting(cluster: &Cluster, node: &str, statements: &str) -> Running {
    let mut session = cluster.session(node);
    let pid: i32 = session.value("SELECT pg_backend_pid()");
    let waits = format!(
        "SELECT EXISTS (SELECT FROM ring.locks WHERE node = '{node}' AND pid = {pid} AND NOT granted)"
    );
    let (running, mut watcher) = (session.start(statements), cluster.session(node));
    eventually("the statement waits", || running.has_ended() || watcher.value(&waits));
    if running.has_ended() {
        panic!("{statements} did not wait, and gave {:?}", running.finish().1);
    }
    running
}

/// The node that keeps the locks of `docs`, and then the two others.
pub fn manager_and_others(cluster: &Cluster) -> [&str; 3] {
    let mut holder = begin(cluster, "a", &lock(1, "UPDATE"));
    let manager = holder.show("SELECT DISTINCT manager FROM ring.locks");
    holder.run("ROLLBACK");
    let mut names: [&str; 3] = cluster.names().try_into().expect("three nodes");
    names.sort_by_key(|&name| name != manager);
    assert_eq!(names[0], manager);
    names
}

/// Runs a transaction again for as long as it loses its locks, as a program must. Even with no
/// fault, a machine that stalls can cause a failover.
pub fn retrying(session: &mut Session, statements: &str) -> Result<String, Error> {
    let mut result = Ok(String::new());
    eventually(&format!("{statements} keeps its locks"), || {
        result = session.try_show(statements);
        sqlstate(&result) != Some("40001")
    });
    result
}

/// Waits until the field `n` is as expected in each node's own copies, with no read that could
/// repair them, and until no lock is left. A read at `all` must then agree.
#[track_caller]
pub fn await_everywhere(cluster: &Cluster, expected: &str) {
    let own = "SELECT n(doc) FROM ring.local('docs') WHERE NOT deleted ORDER BY id";
    await_on_each_node(cluster, own, expected);
    cluster.await_contact(&cluster.names());
    let mut a = cluster.session("a");
    a.comes_to_show("SELECT * FROM ring.locks", "");
    assert_eq!(a.at("all").show(VALUES), expected);
}

/// Changes the number of copies of `docs`, and returns once they have moved. `meanwhile` runs when
/// the move has begun, so it may end a transaction that the move waits for.
#[track_caller]
pub fn change_copies<T>(cluster: &Cluster, copies: u32, meanwhile: impl FnOnce() -> T) -> T {
    let alter = format!("SELECT ring.alter_collection('docs', replicas => {copies})");
    let mut watcher = cluster.session("c");
    let last_job = watcher.show("SELECT coalesce(max(id), 0) FROM ring.jobs");
    let change = cluster.session("c").start(&alter);
    let has_begun = format!("SELECT EXISTS (SELECT FROM ring.jobs WHERE id > {last_job})");
    eventually("the move begins", || change.has_ended() || watcher.value(&has_begun));
    let result = meanwhile();
    change.finish().1.expect("change the number of copies");
    await_no_job(&mut watcher);
    result
}

#[track_caller]
pub fn await_no_job(session: &mut Session) {
    session.comes_to_show("SELECT detail FROM ring.jobs WHERE state = 'running'", "");
}
