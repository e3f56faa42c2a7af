//! A commit that fails after it has sent its writes says `40003`, rolls back the ACID tables, and
//! ends up the same on all replicas with nobody reading.

use std::time::Duration;

use pgrx_tests::{
    Cluster, Documents, Running, Session, assert_sqlstate, eventually, eventually_eq, poll, sql_id,
    sqlstate,
};
use postgres::error::DbError;
use serde_json::json;

use crate::support::{
    assert_settles_on, await_everywhere, documents, fill, nodes, reconnect, with_docs,
};

/// No outbox knows of a failed commit, so here the repair pass runs often.
fn repairing_cluster() -> Cluster {
    let plan = nodes(3).setting("ring.maintenance_interval", "200ms");
    // Gossip must not give up on a peer, and close the connection that a commit waits on.
    let cluster = with_docs(plan.setting("ring.timeout", "1min"));
    cluster.session("a").run("CREATE TABLE ledger ()");
    cluster
}

/// A transaction on a, whose commit will reach b alone and hear from nobody.
struct Doomed {
    session: Session,
    backend: i32,
    /// What the collection holds if the commit counts.
    written: Documents,
}

impl Doomed {
    fn begin(cluster: &Cluster) -> Self {
        let mut session = cluster.session("a");
        // This also opens the connections, which takes replies.
        fill(session.at("all"), 1..=1);

        session.at("quorum").run("SET ring.timeout = '1h'");
        session.run("BEGIN; INSERT INTO ledger DEFAULT VALUES");
        session.patch(1, json!({"patched": true})).unwrap();
        let new = session.put_new(json!({"new": true})).unwrap();
        let written =
            documents([(1, json!({"n": 1, "patched": true})), (new, json!({"new": true}))]);

        Self { backend: session.value("SELECT pg_backend_pid()"), session, written }
    }

    /// Returns once b has had the commit recovered and has merged it, while a still waits to hear so.
    fn commit(self, cluster: &Cluster) -> (Running, Documents) {
        // If a noticed the cuts any earlier, it would refuse the commit and send nothing.
        let stamped = cluster.hold_at("a", "commit-stamped");
        let commit = self.session.start("COMMIT");
        stamped.await_arrival();
        cluster.cut_replies("a", "b");
        // A recovery that heard only a and c would abort it.
        cluster.isolate("c");
        stamped.release();
        let mut b = cluster.session("b");
        eventually_eq("b has the writes", self.written.clone(), || b.local());
        (commit, self.written)
    }
}

#[track_caller]
fn assert_rolled_back_yet_converges(cluster: &Cluster, written: &Documents) {
    assert_eq!(hidden_rows(cluster), 0);
    reconnect(cluster);
    await_everywhere(cluster, written);
}

fn hidden_rows(cluster: &Cluster) -> i64 {
    cluster.session("a").value("SELECT count(*) FROM ledger")
}

/// Lets the setting `limit` end a commit whose write only b is sent, and b is slow to take.
fn run_out_after_sending(cluster: &Cluster, limit: &str) -> DbError {
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    fill(a.at("all"), 1..=1);
    cluster.refuse("a", "c");
    let slow = cluster.hold_at("b", "peer-write");
    let mut result = Ok(());
    // On a stalled machine the time runs out before anything is sent.
    eventually("a commit is sent in time", || {
        a.at("quorum").run("BEGIN; INSERT INTO ledger DEFAULT VALUES");
        a.patch(1, json!({"patched": true})).unwrap();
        a.run(&format!("SET LOCAL {limit} = '500ms'"));
        result = a.batch_execute("COMMIT");
        assert!(result.is_err(), "no other replica has the write");
        sqlstate(&result) == Some("40003")
            && poll(Duration::from_secs(5), || slow.arrival().is_some())
    });
    slow.release();

    assert_eq!(hidden_rows(cluster), 0);

    // A recovery may get to b before the write does. The lock is free only once that is decided.
    reconnect(cluster);
    cluster.await_contact(&cluster.names());
    b.patch(1, json!({"later": true})).unwrap();
    let doc = b.get(1).unwrap().unwrap();
    let outcomes =
        [json!({"n": 1, "later": true}), json!({"n": 1, "patched": true, "later": true})];
    assert!(outcomes.contains(&doc), "{doc}");
    await_everywhere(cluster, &documents([(1, doc)]));
    assert_sqlstate(result, "40003")
}

#[test]
fn a_commit_that_times_out_after_sending_is_in_doubt() {
    run_out_after_sending(&repairing_cluster(), "ring.timeout");
}

#[test]
fn a_commit_that_loses_its_connections_is_in_doubt() {
    let cluster = repairing_cluster();
    let (commit, written) = Doomed::begin(&cluster).commit(&cluster);

    cluster.lose_held_traffic();
    assert_sqlstate(commit.finish().1, "40003");
    assert_rolled_back_yet_converges(&cluster, &written);
}

#[test]
fn a_cancel_ends_a_commits_wait_and_leaves_it_in_doubt() {
    let cluster = repairing_cluster();
    let doomed = Doomed::begin(&cluster);
    let cancel = format!("SELECT pg_cancel_backend({})", doomed.backend);
    let (commit, mut written) = doomed.commit(&cluster);

    cluster.session("a").run(&cancel);
    let (mut session, result) = commit.finish();
    assert_sqlstate(result, "40003");
    assert_rolled_back_yet_converges(&cluster, &written);

    // The doubt belongs to that commit alone.
    assert_sqlstate(session.batch_execute("SELECT 1 / 0"), "22012");
    written.extend(fill(&mut session, 2..=2));
    assert_settles_on(&cluster, &written);
}

#[test]
fn a_commit_whose_session_is_terminated_ends_up_everywhere() {
    let cluster = repairing_cluster();
    let doomed = Doomed::begin(&cluster);
    let terminate = format!("SELECT pg_terminate_backend({})", doomed.backend);
    let (commit, written) = doomed.commit(&cluster);

    cluster.session("a").run(&terminate);
    assert!(commit.finish().1.is_err());
    assert_rolled_back_yet_converges(&cluster, &written);
}

#[test]
fn a_commit_whose_coordinator_is_killed_ends_up_everywhere() {
    let cluster = repairing_cluster();
    let (commit, written) = Doomed::begin(&cluster).commit(&cluster);

    cluster.kill("a");
    assert!(commit.finish().1.is_err());
    cluster.start_node("a");
    assert_rolled_back_yet_converges(&cluster, &written);
}

#[test]
fn an_error_in_postgres_own_commit_is_in_doubt_only_if_the_writes_were_sent() {
    // Postgres finds out that it cannot empty the parent only after extensions have had their turn.
    const FAILS_LAST: &str = "INSERT INTO ledger DEFAULT VALUES;
        CREATE TEMP TABLE parent (id int PRIMARY KEY) ON COMMIT DELETE ROWS;
        CREATE TEMP TABLE child (id int REFERENCES parent);
        COMMIT";
    let cluster = repairing_cluster();
    let mut a = cluster.session("a");

    for level in ["any", "one"] {
        a.at(level).run("BEGIN");
        fill(&mut a, 1..=1);
        assert_sqlstate(a.batch_execute(FAILS_LAST), "0A000");
    }

    // Every recovery then hears b, which has voted for the commit.
    cluster.kill("c");
    a.at("quorum").run("BEGIN");
    let sent = fill(&mut a, 2..=2);
    assert_sqlstate(a.batch_execute(FAILS_LAST), "40003");
    assert_eq!(hidden_rows(&cluster), 0);
    eventually_eq("b has the write", sent.clone(), || cluster.session("b").local());
    cluster.start_node("c");
    await_everywhere(&cluster, &sent);
    assert_settles_on(&cluster, &sent);
}

#[test]
fn statement_timeout_ends_a_commits_wait() {
    let cluster = repairing_cluster();
    let error = run_out_after_sending(&cluster, "statement_timeout");
    assert!(error.message().contains("statement timeout"), "{error}");

    // This one waits for its lock, and so has sent nothing.
    let before = cluster.session("a").local();
    ["b", "c"].into_iter().for_each(|peer| cluster.cut("a", peer));
    let put = format!(
        "SET statement_timeout = '200ms'; SELECT ring.put('docs', {}, '{{}}')",
        sql_id("2")
    );
    assert_sqlstate(cluster.session("a").start(&put).finish().1, "57014");
    reconnect(&cluster);
    assert_settles_on(&cluster, &before);
}
