//! Calls on the collection `docs`, and looks at the state behind them.

pub use pgrx_tests::tending::*;
use pgrx_tests::{Cluster, Failpoint, Session, Sql};

/// How many chunks of increments a node has archived.
pub const ARCHIVED: &str = "SELECT count(*) FROM ring_store.increments";
/// The `operated_at` of a copy that has nested writes, but nothing to fold.
const NOTHING_TO_FOLD: i64 = i64::MAX - 1;

/// Untended nodes with the collection `docs`, in which document 1 is `doc`, and a session on a.
pub fn holding(nodes: usize, doc: &str) -> (Cluster, Session) {
    let cluster = start(untended(nodes), &["docs"]);
    let mut a = cluster.session("a");
    a.run(&put(1, doc));
    await_sync(&mut a);
    (cluster, a)
}

/// As [`holding`], at feature level 1 for as long as the failpoint is kept.
pub fn holding_at_level_1(nodes: usize, doc: &str) -> (Cluster, Failpoint, Session) {
    let (cluster, _) = holding(nodes, doc);
    let level = hold_at_feature_level_1(&cluster);
    let a = cluster.session("a");
    (cluster, level, a)
}

/// Starts `sql`, and returns once `observer` sees that it waits for a row lock.
#[track_caller]
pub fn start_waiting(
    mut session: Session,
    sql: &str,
    observer: &mut Session,
) -> pgrx_tests::Running {
    let me = session
        .show("SELECT format('(%s, %L)', pg_backend_pid(), name) FROM ring.nodes WHERE is_self");
    let running = session.start(sql);
    let waits = format!("SELECT count(*) FROM ring.locks WHERE NOT granted AND (pid, node) = {me}");
    observer.comes_to_show(&waits, "1");
    running
}

pub fn put(id: u32, doc: &str) -> String {
    format!("SELECT ring.put('docs', u({id}), '{doc}')")
}

/// `expected` is SQL.
pub fn put_if(id: u32, doc: &str, expected: &str) -> String {
    format!("SELECT ring.put_if('docs', u({id}), '{doc}', {expected})")
}

/// SQL for the version that a document has when the statement runs.
pub fn current(id: u32) -> String {
    format!("ring.version('docs', u({id}))")
}

pub fn get(id: u32) -> String {
    format!("SELECT ring.get('docs', u({id}))")
}

/// `step` is SQL.
pub fn increment(id: u32, field: &str, step: &str) -> String {
    format!("SELECT ring.increment('docs', u({id}), '{field}', {step})")
}

/// A call of `set_add`, `set_remove` or `list_append` on document 1.
pub fn on_array(function: &str, field: &str, value: &str) -> String {
    format!("SELECT ring.{function}('docs', u(1), '{field}', '{value}')")
}

/// Adds 1 to `n` this many times. Each has its own transaction, which would join them into one.
#[track_caller]
pub fn count_up(session: &mut Session, id: u32, times: u32) {
    session.run(&format!(
        "DO $$ BEGIN FOR i IN 1..{times} LOOP
             PERFORM ring.increment('docs', u({id}), 'n'); COMMIT;
         END LOOP; END $$"
    ));
}

/// A query for the content of a node's own copy. It repairs nothing.
pub fn own_copy(id: u32) -> String {
    format!("SELECT doc FROM ring.local('docs') WHERE id = u({id})")
}

/// The heaps that hold votes, in a cluster with no reference.
pub fn vote_tables(session: &mut Session) -> Vec<String> {
    session.value(
        "SELECT ARRAY(SELECT 'ring_store.' || tablename FROM pg_tables
                      WHERE schemaname = 'ring_store' AND tablename LIKE 'copies%'
                      EXCEPT SELECT 'ring_store.copies_' || lpad(to_hex(id), 16, '0')
                      FROM ring_store.collections WHERE relation IS NOT NULL)",
    )
}

/// A query for how many documents a node has votes on, in a cluster with one collection.
#[track_caller]
pub fn votes(session: &mut Session) -> String {
    let [table] = vote_tables(session).try_into().expect("one table of votes");
    format!("SELECT count(*) FROM {table}")
}

/// A query for how many of a node's copies have operations, and how many chunks it has archived.
pub fn unfolded(session: &mut Session) -> String {
    let table = copies_table(session, "docs");
    format!("SELECT count(*), ({ARCHIVED}) FROM {table} WHERE operated_at < {NOTHING_TO_FOLD}")
}

/// Purges until no node has an operation left. Even so, one is folded only once every clock is known
/// to have passed it.
#[track_caller]
pub fn fold(cluster: &Cluster, session: &mut Session) {
    let unfolded = unfolded(session);
    pgrx_tests::eventually("all is folded", || {
        session.run("SELECT ring.purge('docs')");
        session.show(&unfolded) == "0|0"
    });
    assert_on_each_node(cluster, &unfolded, "0|0");
}

/// Splits the cluster into single nodes.
pub fn isolate_all(cluster: &Cluster) {
    cluster.names().into_iter().for_each(|name| cluster.isolate(name));
}
