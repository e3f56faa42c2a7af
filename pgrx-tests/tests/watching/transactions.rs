//! The row `transactions` of `ring.health`, and the ledger's metrics.

use pgrx_tests::tending::{
    await_finding, await_good_health, begin_tending, leave_undecided, start, untended,
};
use pgrx_tests::{Sql, Timer, eventually};

use crate::metrics::sample;

#[test]
fn a_transaction_that_cannot_be_decided_is_named_until_a_majority_is_back() {
    let cluster = start(untended(3).timers(Timer::Period, 0.1), &["docs"]);
    let mut b = cluster.session("b");
    let recoveries = ["b", "c"].map(|name| cluster.hold_at(name, "recovery-fenced"));
    leave_undecided(&cluster, "SELECT ring.put('docs', u(1), '{}')");
    cluster.kill("c");
    drop(recoveries);

    await_finding(&mut b, "transactions", r#"node "b" has 1 undecided"#, "a majority");
    assert_eq!(sample(&mut b, "pg_ring_undecided_transactions"), Some(1.0));
    assert!(sample(&mut b, "pg_ring_undecided_age_seconds") >= Some(1.0));

    cluster.start_node("c");
    b.comes_to_show("SELECT ok FROM ring.health WHERE name = 'transactions'", "t");
    eventually("the age is reset", || sample(&mut b, "pg_ring_undecided_age_seconds") == Some(0.0));
    assert_eq!(b.show("SELECT count(*) FROM docs"), "1");
}

#[test]
fn records_that_pile_up_while_a_node_is_away_are_named_and_go_once_it_is_back() {
    const RECORDS: &str = "SELECT count(*) FROM ring_store.finished_records";
    let cluster = start(untended(3), &["docs"]);
    let mut a = cluster.session("a");
    a.run("SELECT ring.put('docs', u(1), '{}')");
    a.comes_to_show(RECORDS, "1");
    cluster.stop("c");
    let before = sample(&mut a, "pg_ring_ledger_bytes").unwrap();
    // These stand for as many commits, and take several purges.
    a.run(
        "INSERT INTO ring_store.finished_records
         SELECT n, node, process, round, xact + n / 7, record
         FROM ring_store.finished_records, generate_series(1, 12000) n",
    );
    assert!(sample(&mut a, "pg_ring_ledger_bytes").unwrap() > before + 500_000.0);
    for name in ["a", "b"] {
        cluster.server(name).add_setting("ring.maintenance_interval", "200ms");
        cluster.session(name).run("SELECT pg_reload_conf()");
    }
    await_finding(&mut a, "transactions", r#"pile up on node "a""#, "GC watermark");

    let mut old_snapshot = cluster.session("a");
    old_snapshot.run(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {RECORDS}"));
    cluster.start_node("c");
    begin_tending(&cluster);
    a.comes_to_show(RECORDS, "0");
    await_good_health(&mut a);
}
