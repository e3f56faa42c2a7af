//! What a node knows of its peers, and how little a sick one can do to it.

use std::thread;

use pgrx_tests::{Cluster, Running, Session, assert_sqlstate, eventually, eventually_eq, sql_id};
use serde_json::json;

use crate::support::{fill, nodes, reconnect, sessions, three_nodes, with_docs};

fn is_in_sync(session: &mut Session, timeout: &str) -> bool {
    session.value(&format!("SELECT ring.await_sync('{timeout}')"))
}

#[test]
fn await_sync_covers_the_writes_of_every_node() {
    let cluster = three_nodes();
    let [mut a, mut b, mut c] = sessions(&cluster, ["a", "b", "c"]);

    // b reaches everybody and owes nothing, so only a's dropped hints to c can hold it up.
    cluster.cut("a", "c");
    assert!(is_in_sync(&mut b, "1 minute"));
    let written = fill(&mut a, 1..=10);
    assert!(!is_in_sync(&mut b, "0"));
    assert!(!is_in_sync(&mut b, "2 seconds"));

    reconnect(&cluster);
    assert!(is_in_sync(&mut b, "1 minute"));
    assert_eq!(c.local(), written);
}

#[test]
fn nodes_shows_a_dead_peer_and_what_is_owed_to_it() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    let view = |session: &mut Session| -> Vec<(String, bool, bool, i64)> {
        let query = "SELECT name, alive, phi >= 8, backlog FROM ring.nodes ORDER BY name";
        let rows = session.query(query, &[]).unwrap();
        rows.iter().map(|row| (row.get(0), row.get(1), row.get(2), row.get(3))).collect()
    };
    let well = |name: &str| (name.to_owned(), true, false, 0);

    cluster.kill("c");
    let mut written = fill(&mut a, 1..=7);
    written.extend(fill(&mut a, 8..=8));
    let dead = ("c".to_owned(), false, true, 8);
    eventually_eq("a shows c dead", [well("a"), well("b"), dead], || view(&mut a));
    assert!(!is_in_sync(&mut a, "1 second"));

    cluster.start_node("c");
    assert!(is_in_sync(&mut a, "1 minute"));
    assert_eq!(cluster.session("c").local(), written);
    eventually_eq("a shows c well", ["a", "b", "c"].map(well), || view(&mut a));
}

#[test]
fn a_frozen_peer_hangs_no_session_and_no_shutdown() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    fill(&mut a, 1..=1);

    cluster.freeze("c");
    a.patch(1, json!({"at": "quorum"})).unwrap();
    let mut impatient = cluster.session("a").impatient();
    let error = assert_sqlstate(impatient.at("all").get(1), "53000");
    assert!(error.detail().is_some_and(|detail| detail.contains("\"c\"")), "{error}");
    assert_sqlstate(impatient.put(1, json!({})), "53000");

    let get = format!("SELECT ring.get('docs', {})", sql_id("1"));
    let delete = format!("SELECT ring.delete('docs', {})", sql_id("1"));
    for statement in [&get, &delete, "TABLE docs", "SELECT ring.await_sync('1 hour')"] {
        let (backend, waiting) = start_endless_wait(&cluster, statement);
        a.run(&format!("SELECT pg_cancel_backend({backend})"));
        // The delete's commit had sent nothing, so it is not in doubt.
        assert_sqlstate(waiting.finish().1, "57014");
    }
    assert_eq!(a.get(1).unwrap(), Some(json!({"n": 1, "at": "quorum"})));

    let (_, waiting) = start_endless_wait(&cluster, &get);
    a.run("CREATE TABLE ordinary AS SELECT 1; CHECKPOINT");
    cluster.stop("a");
    assert!(waiting.finish().1.is_err());
}

/// Returns the id of the process that waits.
fn start_endless_wait(cluster: &Cluster, statement: &str) -> (i32, Running) {
    let [mut session, mut observer] = sessions(cluster, ["a", "a"]);
    session.at("all").run("SET ring.timeout = '1h'");
    let backend: i32 = session.value("SELECT pg_backend_pid()");
    let waiting = session.start(statement);
    let is_waiting = format!(
        "SELECT EXISTS (SELECT FROM pg_stat_activity
                        WHERE pid = {backend} AND wait_event_type = 'Extension')"
    );
    eventually("the statement waits", || observer.value(&is_waiting));
    (backend, waiting)
}

mod long {
    use super::*;

    #[test]
    fn many_clients_need_no_more_peer_connections_than_one() {
        const CLIENTS_PER_NODE: usize = 200;
        /// Gossip, control, reads, writes and bulk work, from each of the two peers.
        const CONNECTIONS: i64 = 2 * 5;
        let cluster = with_docs(nodes(3).setting("max_connections", "250"));
        cluster.create_collection("empty", 3);
        let work = |session: &mut Session| {
            let id = session.at("all").put_new(json!({})).unwrap();
            session.patch(id, json!({"patched": true})).unwrap();
            // Scans of what they all write would take time by the square of their number.
            session.run("TABLE empty");
        };
        let connections = |session: &mut Session| -> i64 {
            session.value("SELECT count(*) FROM pg_stat_activity WHERE usename = 'ring_peer'")
        };

        let mut observers = sessions(&cluster, ["a", "b", "c"]);
        for session in &mut observers {
            work(session);
            assert!(is_in_sync(session, "1 minute"));
        }
        for session in &mut observers {
            eventually_eq("each kind of traffic has a connection", CONNECTIONS, || {
                connections(session)
            });
        }

        let names = cluster.names().repeat(CLIENTS_PER_NODE);
        let mut clients: Vec<Session> =
            names.into_iter().map(|name| cluster.session(name)).collect();
        thread::scope(|scope| {
            for client in &mut clients {
                scope.spawn(|| work(client));
            }
        });
        for session in &mut observers {
            assert!(connections(session) <= CONNECTIONS);
        }
    }
}
