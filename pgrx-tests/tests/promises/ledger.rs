//! The ledger keeps staged writes through a crash, and costs no more as its tables age.

use pgrx_tests::tending::{
    await_on_each_node, await_sync, everywhere, leave_undecided, start, tended, untended,
};
use pgrx_tests::{Cluster, Session, Sql, assert_sqlstate, eventually};
use serde_json::json;

const QUEUES: &str = "schemaname = 'ring_store'
    AND relname IN ('unfinished_records', 'staged_parts', 'finished_records')";
const UNFINISHED: &str = "SELECT count(*) FROM ring_store.unfinished_records";

/// Restarts `b` and `c` with a staged write to 1 and 3 that they have voted for, after running `sql`
/// on both.
fn assert_staged_write_outlasts_a_crash(sql: &str) {
    let cluster = start(untended(3), &["docs"]);
    cluster.session("a").run("SELECT ring.put('docs', u(n), '{}') FROM generate_series(1, 40) n");
    let hold = || ["b", "c"].map(|name| cluster.hold_at(name, "recovery-fenced"));
    let recoveries = hold();
    leave_undecided(&cluster, r#"UPDATE docs SET doc = '{"new": 1}' WHERE id IN (u(1), u(3))"#);
    for name in ["b", "c"] {
        cluster.session(name).run(sql);
        cluster.kill(name);
    }
    drop(recoveries);
    let recoveries = hold();
    ["b", "c"].into_iter().for_each(|name| cluster.start_node(name));
    // Both have then tried to list their records in shared memory.
    recoveries.iter().for_each(|recovery| _ = recovery.await_arrival());

    let mut b = cluster.session("b");
    for id in (2..=40).filter(|&id| id != 3) {
        assert_eq!(b.get(id).unwrap(), Some(json!({})));
    }
    let mut impatient = cluster.session("b").impatient();
    assert_sqlstate(impatient.get(3), "53000");
    assert_sqlstate(impatient.scan(), "53000");
    assert_eq!(impatient.at("one").get(1).unwrap(), Some(json!({})));

    drop(recoveries);
    assert_eq!(b.show("SELECT number(id) FROM docs WHERE doc ? 'new' ORDER BY 1"), "1, 3");
    b.comes_to_show("SELECT count(*) FROM ring_store.staged_parts", "0");
}

#[test]
fn a_staged_write_outlasts_a_crash_and_holds_up_only_the_strong_reads_of_its_rows() {
    assert_staged_write_outlasts_a_crash("SELECT");
}

#[test]
fn a_staged_write_holds_up_reads_also_if_shared_memory_has_no_room_for_it() {
    // Blank records, which come first and all want the same entry of the directory.
    assert_staged_write_outlasts_a_crash(
        r"INSERT INTO ring_store.unfinished_records
          SELECT nonce - (n << 20), node, process, 0, 0, '\x0100000000000000'
          FROM ring_store.unfinished_records, generate_series(1, 40) n",
    );
}

#[test]
fn a_replica_merges_a_staged_write_without_a_flush() {
    const FLUSHED: &str = "SELECT pg_current_wal_flush_lsn()";
    let cluster = start(untended(3).setting("wal_writer_delay", "10s"), &["docs"]);
    let (mut b, mut id) = (cluster.session("b"), 0);
    // Background work may flush at any time, so this takes the first merge that has the WAL to itself.
    eventually("a merge leaves the WAL unflushed", || {
        id += 1;
        let staged = cluster.hold_at("a", "commit-staged");
        let commit =
            cluster.session("a").start(&format!("SELECT ring.put('docs', u({id}), '{{}}')"));
        b.comes_to_show("SELECT count(*) FROM ring_store.staged_parts", "1");
        let (flushed, copy) = (b.show(FLUSHED), b.at("one").get(id).unwrap());
        staged.release();
        commit.finish().1.unwrap();
        b.comes_to_show("SELECT count(*) FROM ring.local('docs')", &id.to_string());
        copy.is_none() && b.show(FLUSHED) == flushed
    });
}

#[test]
fn an_idle_ledger_takes_no_transaction_id_and_writes_no_wal() {
    const PROGRESS: &str =
        "SELECT pg_snapshot_xmax(pg_current_snapshot()), pg_current_wal_insert_lsn()";
    let cluster = start(tended(2), &["docs"]);
    let mut a = cluster.session("a");
    a.run("SELECT ring.put('docs', u(1), '{}')");
    eventually("a second's polls write nothing", || {
        let before = a.show(PROGRESS);
        a.run("SELECT pg_sleep(1)");
        a.show(PROGRESS) == before
    });
}

fn hold_snapshot(cluster: &Cluster, name: &str) -> Session {
    let mut session = cluster.session(name);
    session.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM pg_class");
    session
}

/// Commits 150 times, and waits until no record is unfinished.
fn commit_often(cluster: &Cluster) {
    let mut a = cluster.session("a");
    (0..150).for_each(|n| a.put(n % 10, json!({"text": "x".repeat(3000), "n": n})).unwrap());
    await_on_each_node(cluster, UNFINISHED, "0");
}

#[test]
fn under_an_old_snapshot_neither_reads_nor_polls_meet_the_dead_rows() {
    let cluster = start(untended(3), &["docs"]);
    let _old = hold_snapshot(&cluster, "b");
    commit_often(&cluster);

    let own_scans = |which: &str| {
        format!("SELECT sum(seq_scan + idx_scan) FROM pg_stat_xact_all_tables WHERE {which}")
    };
    let mut b = cluster.session("b");
    b.run("BEGIN; SELECT ring.get('docs', u(1)); TABLE docs");
    assert_ne!(b.show(&own_scans("relname LIKE 'copies%'")), "0");
    assert_eq!(b.show(&own_scans(QUEUES)), "0");
    b.run("COMMIT");

    let fetched =
        "SELECT idx_tup_read FROM pg_stat_all_indexes WHERE relname = 'unfinished_records'";
    eventually("the worker's polls read no row", || {
        let before = b.show(fetched);
        b.run("SELECT pg_sleep(2)");
        b.show(fetched) == before
    });
}

#[test]
fn under_an_old_snapshot_a_large_transaction_reads_each_part_only_a_few_times() {
    const PARTS: i64 = 24;
    let cluster = start(untended(2), &["docs"]);
    let _old = hold_snapshot(&cluster, "b");
    // A request merges one part of this size.
    cluster.session("a").run(&format!(
        "INSERT INTO docs (doc)
         SELECT jsonb_build_object('text', repeat('x', 550)) FROM generate_series(1, 500 * {PARTS})"
    ));
    let mut b = cluster.session("b");
    let removed = "SELECT n_tup_del FROM pg_stat_all_tables WHERE relname = 'staged_parts'";
    b.comes_to_show(removed, &PARTS.to_string());
    let parts: i64 =
        b.value("SELECT idx_tup_read FROM pg_stat_all_indexes WHERE relname = 'staged_parts'");
    assert!(parts <= 3 * PARTS, "{parts} parts were read");
}

#[test]
fn the_tables_level_off() {
    let cluster = start(tended(3).setting("autovacuum_naptime", "1s"), &["docs"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    let size = format!(
        "SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_all_tables WHERE {QUEUES}"
    );
    let toast =
        "SELECT pg_relation_size(reltoastrelid) FROM pg_class WHERE relname = 'staged_parts'";
    let old = hold_snapshot(&cluster, "b");
    commit_often(&cluster);
    drop(old);
    let of_one_wave: i64 = b.value(&size);
    assert_eq!(b.show(toast), "0");

    let vacuums = "SELECT autovacuum_count FROM pg_stat_all_tables WHERE relname = 'staged_parts'";
    let dead = format!("SELECT max(n_dead_tup) <= 60 FROM pg_stat_all_tables WHERE {QUEUES}");
    for _ in 0..3 {
        let before: i64 = b.value(vacuums);
        commit_often(&cluster);
        // The purge of a tombstone takes rounds of the GC watermark.
        eventually("five rounds pass", || {
            a.run("SELECT ring.delete('docs', u(99))");
            await_sync(&mut a);
            a.run("SELECT ring.purge()");
            b.value("SELECT count(*) < 20 FROM ring_store.finished_records")
        });
        eventually("autovacuum comes", || b.value::<i64>(vacuums) > before && b.value(&dead));
    }
    let size: i64 = b.value(&size);
    assert!(size < of_one_wave * 5 / 2, "{size} bytes after four waves of {of_one_wave}");
}

#[test]
fn a_node_that_rejoins_forgets_its_ledger() {
    let cluster = start(untended(3), &["docs"]);
    let rows = "SELECT (SELECT count(*) FROM ring_store.terms WHERE xmin::text::bigint < $old),
                       (SELECT count(*) FROM ring_store.finished_records)";
    cluster.session("a").at("all").run("SELECT ring.put('docs', u(1), '{}')");
    await_on_each_node(&cluster, UNFINISHED, "0");
    let mut c = cluster.session("c");
    let rows = rows.replace("$old", &c.show("SELECT pg_current_xact_id()"));
    assert_eq!(c.show(&rows), "1|1");
    c.run("SELECT ring.leave()");
    cluster.join("c", "a").unwrap();
    assert_eq!(c.show(&rows), "0|0");
    everywhere(&cluster).for_each(|mut node| node.put(1, json!({})).unwrap());
}
