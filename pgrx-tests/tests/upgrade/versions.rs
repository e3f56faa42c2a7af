//! Bytes and schemas of a version that this library does not have.

use pgrx_tests::tending::{await_good_health, await_sync, copies_table, start, untended};
use pgrx_tests::{Cluster, Sql, eventually};
use serde_json::json;

use crate::releases::{THIS_RELEASE, current_script, stage};

const UNKNOWN_FORMAT: &str = "stored format version 99 is unknown to this release of pg_ring";
const UNKNOWN_PROTOCOL: &str = "peer protocol version 99 is unknown to this release of pg_ring";

fn restart(cluster: &Cluster, name: &str) {
    cluster.stop(name);
    cluster.start_node(name);
}

/// Waits until `ring.nodes` on a gives this reason for c.
#[track_caller]
fn await_error_of_c(cluster: &Cluster, reason: &str) {
    let query = format!(
        "SELECT CASE WHEN strpos(error, $r${reason}$r$) > 0 THEN 'given' ELSE error END
         FROM ring.nodes WHERE name = 'c'"
    );
    cluster.session("a").comes_to_show(&query, "given");
}

#[test]
fn a_copy_in_an_unknown_format_is_neither_read_nor_overwritten() {
    let cluster = start(untended(1), &["docs"]);
    let mut a = cluster.session("a");
    a.put(1, json!({"n": 1})).unwrap();
    let copies = copies_table(&mut a, "docs");
    a.run(&format!("UPDATE {copies} SET versions = set_byte(versions, 0, 99)"));
    let stored = a.show(&format!("TABLE {copies}"));

    for statement in [
        "SELECT ring.get('docs', u(1))",
        "SELECT * FROM docs",
        "SELECT to_jsonb(docs) FROM docs",
        "SELECT * FROM docs WHERE doc @> '{\"n\": 1}'",
        "SELECT * FROM ring.local('docs')",
        "SELECT ring.put('docs', u(1), '{}')",
        "SELECT ring.delete('docs', u(1))",
    ] {
        a.refuses(statement, "0A000", UNKNOWN_FORMAT);
    }
    assert_eq!(a.show(&format!("TABLE {copies}")), stored);
}

#[test]
fn a_node_whose_state_is_in_an_unknown_format_says_so_and_keeps_it() {
    let cluster = start(untended(3), &["docs"]);
    let format: i32 = cluster.session("c").value("SELECT get_byte(state, 0) FROM ring_store.node");
    let set_format = |version| {
        let update = format!("UPDATE ring_store.node SET state = set_byte(state, 0, {version})");
        cluster.client("c").run(&update);
        restart(&cluster, "c");
    };
    set_format(99);
    let mut c = cluster.client("c");
    for statement in ["TABLE docs", "SELECT ring.put('docs', '{}')", "TABLE ring.nodes"] {
        c.refuses(statement, "0A000", UNKNOWN_FORMAT);
    }
    assert_eq!(c.show("SELECT ring.ready()"), "f");
    c.run("CREATE TABLE ordinary AS SELECT 1");
    eventually("c's log has the cause", || cluster.server("c").log().contains(UNKNOWN_FORMAT));
    await_error_of_c(&cluster, UNKNOWN_FORMAT);
    cluster.session("a").put(1, json!({})).unwrap();

    set_format(format);
    await_sync(&mut cluster.session("a"));
    assert_eq!(cluster.session("c").local().len(), 1);
}

#[test]
fn a_peer_with_another_protocol_is_left_out_and_the_reason_is_shown() {
    // c hears another version than was sent, and then answers with another than it has.
    for body in
        ["ring.real_serve(set_byte(batch, 0, 99))", "set_byte(ring.real_serve(batch), 0, 99)"]
    {
        let cluster = start(untended(3), &["docs"]);
        cluster.client("c").run(&format!(
            "ALTER FUNCTION ring.serve RENAME TO real_serve;
             CREATE FUNCTION ring.serve(batch bytea) RETURNS bytea RETURN {body}"
        ));
        restart(&cluster, "c");
        await_error_of_c(&cluster, UNKNOWN_PROTOCOL);
        let mut a = cluster.session("a");
        a.put(1, json!({})).unwrap();
        a.at("all").refuses("SELECT ring.get('docs', u(1))", "53000", UNKNOWN_PROTOCOL);
    }
}

#[test]
fn nodes_move_to_a_new_release_in_turn_while_the_others_serve() {
    stage("earlier", &current_script(), "", THIS_RELEASE);
    let mismatch = format!(
        "extension pg_ring is at version earlier in this database, and the server has loaded {THIS_RELEASE}"
    );
    let cluster = start(untended(3), &["docs"]);
    for (turn, (name, other)) in (1..).zip([("c", "a"), ("a", "b"), ("b", "c")]) {
        // What a restart with a new library finds.
        let mut node = cluster.client(name);
        node.run("UPDATE pg_extension SET extversion = 'earlier' WHERE extname = 'pg_ring'");
        restart(&cluster, name);

        let mut node = cluster.session(name);
        for statement in ["TABLE docs", "SELECT ring.put('docs', '{}')", "TABLE ring.nodes"] {
            node.refuses(statement, "55000", &mismatch);
            node.refuses(statement, "55000", "ALTER EXTENSION pg_ring UPDATE");
        }
        assert_eq!(node.show("SELECT ring.ready()"), "f");
        if name == "c" {
            await_error_of_c(&cluster, &mismatch);
        }
        cluster.session(other).put(turn, json!({})).unwrap();

        node.run("ALTER EXTENSION pg_ring UPDATE");
        await_sync(&mut node);
        assert_eq!(node.local().len(), turn as usize);
        cluster.await_contact(&["a", "b", "c"]);
    }
    let mut a = cluster.session("a");
    a.comes_to_show("SELECT DISTINCT version FROM ring.nodes", THIS_RELEASE);
    await_good_health(&mut a);
}
