//! Databases come and go, and none gets what another has left in shared memory.

use pgrx_tests::tending::{start, untended};
use pgrx_tests::{Sql, eventually};
use postgres::NoTls;

const COMMITS: &str = "SELECT requests FROM ring.stats WHERE kind = 'commit'";
const PUT: &str = "SELECT ring.put('docs', '{}')";

#[test]
fn more_databases_than_there_are_slots_share_none() {
    // There is a slot for each process, and so twelve.
    let processes = [
        ("max_connections", "6"),
        ("max_worker_processes", "4"),
        ("autovacuum_max_workers", "1"),
        ("max_wal_senders", "0"),
    ];
    let plan = processes.iter().fold(untended(1), |plan, (name, value)| plan.setting(name, value));
    let cluster = start(plan, &["docs"]);
    let mut a = cluster.session("a");
    a.run(PUT);
    for _ in 0..14 {
        a.run("CREATE DATABASE brief STRATEGY file_copy");
        let mut brief = cluster.server("a").config().dbname("brief").connect(NoTls).unwrap();
        brief.run("CREATE EXTENSION pg_ring");
        // The maintenance workers of those that were dropped may hold the worker slots for a moment.
        eventually("it has a maintenance worker", || {
            brief.try_show("SELECT ring.create_collection('docs')").is_ok()
        });
        brief.run(PUT);
        assert_eq!(brief.show(COMMITS), "1");
        drop(brief);
        a.run("DROP DATABASE brief WITH (FORCE)");
    }
    assert_eq!(a.show(COMMITS), "1");
}
