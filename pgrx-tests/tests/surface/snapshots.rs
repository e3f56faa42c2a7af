//! A `REPEATABLE READ` transaction reads one snapshot, on a node that stores what it reads.

use pgrx_tests::tending::{await_lease_on, await_sync, start, untended};
use pgrx_tests::{Cluster, eventually};
use postgres::Client;

use crate::sql::{ID, Sql, single_node};

const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ";
const ALL: &str = "SELECT (SELECT sum((doc->>'n')::int) FROM docs), (SELECT count(*) FROM other)";

fn change(client: &mut Client) {
    client.run(
        "UPDATE docs SET doc['n'] = to_jsonb((doc->>'n')::int + 1); INSERT INTO other (doc) VALUES ('{}')",
    );
}

fn three_nodes() -> Cluster {
    let cluster = start(untended(3), &["docs", "other"]);
    let mut a = cluster.session("a");
    a.run(&format!(r#"SELECT ring.put('docs', '{ID}', '{{"n": 0}}')"#));
    a.run("CREATE TABLE plain (n int); INSERT INTO plain VALUES (0)");
    cluster
}

#[test]
fn every_statement_sees_what_the_first_saw() {
    let cluster = three_nodes();
    let [mut a, mut beside, mut b] = ["a", "a", "b"].map(|node| cluster.session(node));
    a.run(&format!("PREPARE by_id AS SELECT doc->'n' FROM docs WHERE id = '{ID}'; EXECUTE by_id"));
    for round in 1..=5 {
        // A transaction that is open as the snapshot is taken stays hidden too.
        beside.run("BEGIN; UPDATE plain SET n = n + 1");
        a.run(BEGIN);
        change(&mut b);
        assert_eq!(a.show(ALL), format!("{round}|{round}"));
        beside.run("COMMIT");
        b.run("UPDATE docs SET doc['n'] = '-1'");
        await_sync(&mut b);
        assert_eq!(a.show(ALL), format!("{round}|{round}"));
        assert_eq!(a.show("EXECUTE by_id"), round.to_string());
        assert_eq!(a.show("TABLE plain"), (round - 1).to_string());
        a.refuses(&format!("SELECT ring.get('docs', '{ID}')"), "0A000", "plain SELECT");
        a.run("ROLLBACK");
        assert_eq!(a.show("EXECUTE by_id"), "-1");
        b.run(&format!("UPDATE docs SET doc['n'] = '{round}'"));
    }
}

#[test]
fn a_collection_that_is_first_read_later_is_of_the_same_snapshot_or_fails() {
    let cluster = three_nodes();
    let [mut a, mut b] = ["a", "b"].map(|node| cluster.session(node));
    let mut read_in_turn = |a: &mut Client, first: &str| {
        a.run(BEGIN);
        a.run(first);
        let before = b.show("SELECT count(*) FROM other");
        change(&mut b);
        let read = a.try_show("SELECT count(*) FROM other");
        a.run("ROLLBACK");
        read.map(|count| assert_eq!(count, before))
    };
    pgrx_tests::assert_sqlstate(read_in_turn(&mut a, "TABLE docs"), "40001");
    eventually("another try has a lease on both", || read_in_turn(&mut a, "TABLE docs").is_ok());
    for first in ["TABLE plain", "COPY plain TO '/dev/null'", "SELECT pg_export_snapshot()"] {
        pgrx_tests::assert_sqlstate(read_in_turn(&mut a, first), "40001");
    }

    await_sync(&mut a);
    a.run(&format!("{BEGIN}; TABLE plain"));
    assert_eq!(a.show("SELECT count(*) FROM other"), b.show("SELECT count(*) FROM other"));
}

#[test]
fn an_imported_snapshot_is_not_taken_anew() {
    let cluster = three_nodes();
    let [mut a, mut importer, mut b] = ["a", "a", "b"].map(|node| cluster.session(node));
    await_lease_on(&mut a, "docs");
    a.run(BEGIN);
    let name = a.show("SELECT pg_export_snapshot()");
    change(&mut b);
    importer.run(&format!("{BEGIN}; SET TRANSACTION SNAPSHOT '{name}'"));
    importer.refuses("TABLE docs", "40001", "has changed");
}

#[test]
fn what_no_snapshot_can_give_is_refused() {
    let cluster = three_nodes();
    let [mut a, mut b] = ["a", "b"].map(|node| cluster.session(node));
    a.run("SELECT ring.create_collection('spread', replicas => 1)");
    for read in [
        "TABLE spread",
        "SET LOCAL ring.read_consistency = 'one'; TABLE docs",
        "SET LOCAL ring.read_leases = off; TABLE docs",
        "TABLE docs; TABLE docs FOR SHARE",
        "TABLE docs; DELETE FROM docs",
    ] {
        a.refuses(&format!("{BEGIN}; {read}"), "0A000", "Use READ COMMITTED");
        a.run("ROLLBACK");
    }
    a.run(&format!("{BEGIN}; TABLE docs"));
    b.run("TRUNCATE docs");
    assert!(a.try_show("TABLE docs").is_err());
    a.run("ROLLBACK");

    cluster.isolate("a");
    a.run("SET ring.timeout = '100ms'");
    a.comes_to_show("SELECT count(*) FROM ring.leases WHERE held", "0");
    a.refuses(&format!("{BEGIN}; TABLE other"), "40001", "no snapshot");
}

#[test]
fn no_truncation_or_new_ttl_shows_in_an_earlier_snapshot() {
    let (cluster, mut a) = single_node();
    a.run("INSERT INTO docs (doc) VALUES ('{}')");
    a.run(&format!("{BEGIN}; SELECT count(*) FROM pg_class"));
    let mut other = cluster.client("a");
    other.run("TRUNCATE docs; INSERT INTO docs (doc) VALUES ('{}')");
    eventually("the new heap is ready", || other.show("EXPLAIN TABLE docs").contains("copies_"));
    a.refuses("TABLE docs", "40001", "truncated");

    a.run(&format!("ROLLBACK; {BEGIN}"));
    assert_eq!(a.show("SELECT expires_at FROM docs"), "null");
    other.run("SELECT ring.alter_collection('docs', ttl => '1 day')");
    a.refuses("SELECT expires_at FROM docs", "40001", "altered");
}

#[test]
fn neither_an_expiry_nor_a_new_index_changes_a_snapshot() {
    let (cluster, mut a) = single_node();
    let mut writer = cluster.client("a");
    writer.run(
        "INSERT INTO docs (doc) SELECT jsonb_build_object('n', n) FROM generate_series(1, 2000) n",
    );
    let found = "SELECT count(*) FROM docs WHERE doc->>'n' = '1'";
    a.run("SET enable_seqscan = off; SET enable_indexonlyscan = off");
    eventually("the snapshot is taken before the expiry", || {
        a.run(&format!("ROLLBACK; {BEGIN}"));
        let mut insert = |at| {
            writer
                .run(&format!(r#"INSERT INTO docs (doc, expires_at) VALUES ('{{"n": 1}}', {at})"#))
        };
        ["now()", "now() + '0.3 s'"].into_iter().for_each(&mut insert);
        a.show(found) == "2"
    });
    writer.run("DELETE FROM docs WHERE expires_at IS NULL");
    writer.run("SELECT ring.create_index('docs', 'by_n', $$((doc->>'n'))$$)");
    assert_eq!(writer.show("SELECT ring.await_job(id, '1 minute') FROM ring.jobs"), "t");
    writer.comes_to_show(found, "0");
    a.run(&format!("PREPARE found AS {found}"));

    let name = a.show("SELECT pg_export_snapshot()");
    let lasting = format!("{found} AND expires_at IS NULL");
    writer.run(&format!("SET enable_seqscan = off; PREPARE lasting AS {lasting}; EXECUTE lasting"));
    writer.run(&format!("{BEGIN}; SET TRANSACTION SNAPSHOT '{name}'"));
    assert_eq!(writer.show("EXECUTE lasting; COMMIT"), "1");

    a.run(
        "SAVEPOINT serial; SET LOCAL enable_seqscan = on; SET LOCAL parallel_setup_cost = 0;
         SET LOCAL parallel_tuple_cost = 0; SET LOCAL min_parallel_table_scan_size = 0;
         SET LOCAL parallel_leader_participation = off",
    );
    assert!(a.show(&format!("EXPLAIN {found}")).contains("Parallel"));
    assert_eq!(a.show(&format!("{found}; ROLLBACK TO serial")), "2");
    assert_eq!(a.show("EXECUTE found; COMMIT"), "2");
    assert!(a.show("EXPLAIN EXECUTE found").contains("index_"));
}
