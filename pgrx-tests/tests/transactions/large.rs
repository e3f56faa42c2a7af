//! An `UPDATE` of very many rows commits whole, and no process needs memory for each of them.

use pgrx_tests::memory::peak_during;
use pgrx_tests::{Cluster, Sql, assert_sqlstate};
use ring_core::coordinator::locks::LOCKS_BEFORE_ESCALATION;

use crate::support::*;

const UPDATE: &str = "UPDATE docs SET doc['n'] = to_jsonb(n(doc) + 1)";
const ROWS_PER_LOAD: usize = 10_000;

/// Gives `docs` this many rows, all with 0, in transactions too small to raise the peak.
fn load(cluster: &Cluster, rows: usize, more_fields: &str) {
    let mut a = cluster.session("a");
    a.run("DELETE FROM docs");
    for first in (1..=rows).step_by(ROWS_PER_LOAD) {
        let last = rows.min(first + ROWS_PER_LOAD - 1);
        a.run(&format!(
            "INSERT INTO docs (doc) SELECT jsonb_build_object('n', 0, {more_fields})
             FROM generate_series({first}, {last}) i"
        ));
    }
    a.comes_to_show("SELECT ring.await_sync()", "t");
}

#[track_caller]
fn assert_all_updated(cluster: &Cluster, rows: usize) {
    let counts = "SELECT n(doc), count(*) FROM docs GROUP BY 1";
    assert_eq!(cluster.session("b").show(counts), format!("1|{rows}"));
    cluster.session("a").comes_to_show("SELECT ring.await_sync()", "t");
    let own = "SELECT n(doc), count(*) FROM ring.local('docs') WHERE NOT deleted GROUP BY 1";
    await_on_each_node(cluster, own, &format!("1|{rows}"));
    cluster.session("c").comes_to_show("SELECT count(*) FROM ring.locks", "0");
}

/// Rows of one partition share a slot, so a few more than the threshold show the escalation.
#[test]
fn many_row_locks_become_locks_on_slots_that_keep_rivals_out() {
    let rows = LOCKS_BEFORE_ESCALATION + 2000;
    let cluster = start(untended(3).without_proxies(), &["docs, partition_by => '{part}'"]);
    define_n(&cluster);
    load(&cluster, rows, "'part', i % 20");

    let mut holder = begin(&cluster, "a", UPDATE);
    let mut b = cluster.session("b");
    let locks: i64 = b.value("SELECT count(*) FROM ring.locks");
    assert!((1..rows as i64 - 500).contains(&locks), "{locks} locks");
    let only_in_slot = b.show(
        "SELECT id FROM docs WHERE id NOT IN (SELECT id FROM ring.locks WHERE id IS NOT NULL) LIMIT 1",
    );
    let rival = format!("SELECT FROM docs WHERE id = '{only_in_slot}' FOR SHARE NOWAIT");
    assert_sqlstate(b.batch_execute(&rival), "55P03");
    holder.run("COMMIT");
    assert_all_updated(&cluster, rows);
}

mod long {
    use super::*;

    const ROWS: usize = 1_000_000;
    /// Of private memory, in the largest process of any node. The rows themselves take over 300 MB.
    const MOST_MEGABYTES: u64 = 128;

    #[test]
    fn an_update_of_a_million_rows_commits_whole_in_bounded_memory() {
        let cluster = with_rows(untended(3).without_proxies(), &["docs"]);
        load(&cluster, ROWS, "'padding', repeat('.', 300)");

        let mut a = cluster.session("a");
        let (updated, peak) = peak_during(&cluster, || {
            let updated = a.execute(UPDATE, &[]).unwrap();
            a.comes_to_show("SELECT ring.await_sync()", "t");
            updated
        });
        assert_eq!(updated, ROWS as u64);
        println!("The largest process held {} MB.", peak >> 20);
        assert_all_updated(&cluster, ROWS);
        assert!(peak >> 20 <= MOST_MEGABYTES);
    }
}
