//! `ring.stats` counts what clients ask of a node, and nothing that it does by itself.

use pgrx_tests::tending::{await_sync, copies_table, start, tended, untended};
use pgrx_tests::{Session, Sql};
use postgres::NoTls;

const REQUESTS: &str = "SELECT kind, requests FROM ring.stats WHERE kind <> 'peer'";

#[test]
fn requests_are_counted_by_kind_and_by_database_and_maintenance_is_not() {
    let cluster = start(tended(2), &["docs"]);
    let mut a = cluster.session("a");
    assert_eq!(a.show(REQUESTS), "read|0, scan|0, commit|0");
    let times = "SELECT total_ms, mean_ms, p50_ms, p99_ms FROM ring.stats WHERE kind = 'read'";
    assert_eq!(a.show(times), "0|null|null|null");

    a.at("all").run("SELECT ring.put('docs', u(n), '{}') FROM generate_series(1, 5) n");
    a.run("SELECT ring.get('docs', u(1)); SELECT * FROM docs WHERE id = u(2); TABLE docs");
    a.run("SELECT ring.delete('docs', u(1))");
    a.run("BEGIN; SELECT ring.delete('docs', u(2)); ROLLBACK");
    // The purge reads the tombstone first.
    a.comes_to_show("SELECT count(*) FROM ring.local('docs')", "4");
    assert_eq!(a.show(REQUESTS), "read|2, scan|1, commit|2");
    let is_timed = "SELECT bool_and(0 < mean_ms AND mean_ms <= p99_ms AND p50_ms <= p99_ms)
                    FROM ring.stats WHERE kind <> 'peer'";
    assert_eq!(a.show(is_timed), "t");
    a.run("SELECT count(*) FROM docs");
    assert_eq!(a.show("SELECT requests > 1 FROM ring.stats WHERE kind = 'scan'"), "t");
    let served = "SELECT kind FROM ring.stats WHERE requests > 0";
    assert_eq!(cluster.session("b").show(served), "peer");

    a.run("CREATE DATABASE other");
    let mut other = cluster.server("a").config().dbname("other").connect(NoTls).unwrap();
    other.run("CREATE EXTENSION pg_ring");
    assert_eq!(other.show(served), "");
}

#[test]
fn errors_conflicts_and_read_repairs_are_counted_apart() {
    let cluster = start(untended(2), &["docs"]);
    let mut a = cluster.session("a");
    let counts = |session: &mut Session, column: &str| {
        session.show(&format!("SELECT {column} FROM ring.stats WHERE kind <> 'peer'"))
    };
    a.run("SELECT ring.put('docs', u(n), '{}') FROM generate_series(1, 3) n");
    await_sync(&mut a);
    let copies = copies_table(&mut a, "docs");
    a.run(&format!("DELETE FROM {copies}"));
    a.run("SELECT ring.get('docs', u(1)); TABLE docs; TABLE docs");
    assert_eq!(counts(&mut a, "read_repairs"), "1, 2, 0");

    a.refuses("SELECT ring.put_if('docs', u(1), '{}', NULL)", "40001", "");
    assert_eq!(counts(&mut a, "conflicts, errors"), "0|0, 0|0, 1|0");

    cluster.stop("b");
    a.refuses("SELECT ring.get('docs', u(1))", "53000", "");
    a.refuses("TABLE docs", "53000", "");
    a.refuses("SELECT ring.put('docs', u(1), '{}')", "53000", "");
    assert_eq!(counts(&mut a, "conflicts, errors"), "0|1, 0|1, 1|1");
}
