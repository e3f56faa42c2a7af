//! An `UPDATE` of very many rows commits whole, and no process needs memory for each of them.

use pgrx_tests::memory::peak_during;
use pgrx_tests::{Cluster, Sql, assert_sqlstate};
use ring_core::coordinator::locks::LIMIT_OVER_ESCALATION;

use crate::support::*;

const UPDATE: &str = "UPDATE docs SET doc['n'] = to_jsonb(n(doc) + 1)";
const ROWS_PER_LOAD: usize = 10_000;
/// The least value of `ring.locks_before_escalation`.
const FEW_LOCKS: usize = 1000;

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
fn escalating_early() -> Cluster {
    let threshold = FEW_LOCKS.to_string();
    let plan = untended(3).without_proxies().setting("ring.locks_before_escalation", &threshold);
    let cluster = start(plan, &["docs, partition_by => '{part}'"]);
    define_n(&cluster);
    cluster
}

#[test]
fn many_row_locks_become_locks_on_slots_that_keep_rivals_out() {
    let (cluster, rows) = (escalating_early(), FEW_LOCKS + 2000);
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

#[test]
fn a_transaction_that_cannot_take_its_slot_is_refused_at_the_limit() {
    let cluster = start(untended(1), &["docs, key => '{part,n}', partition_by => '{part}'"]);
    let insert = |first: usize, last: usize| {
        format!(
            "INSERT INTO docs (doc)
             SELECT jsonb_build_object('part', 1, 'n', n) FROM generate_series({first}, {last}) n"
        )
    };
    let mut a = cluster.session("a");
    a.run(&format!("SET ring.locks_before_escalation = {FEW_LOCKS}"));
    let mut holder = begin(&cluster, "a", &insert(0, 0));
    a.refuses(&insert(1, (LIMIT_OVER_ESCALATION + 1) * FEW_LOCKS), "54000", "40000 row locks");
    holder.run("COMMIT");
    assert_eq!(a.show("SELECT count(*) FROM docs"), "1");
}

/// With an earlier escalation, each would take slots in which the other has no row yet.
#[test]
fn two_loads_of_different_rows_do_not_wait_for_each_other() {
    let cluster = start(untended(1), &["docs"]);
    let mut loaders = [0, 1].map(|_| begin(&cluster, "a", "SET lock_timeout = '1ms'"));
    for turn in 0..4 {
        let (first, last) = (turn * 12_000 + 1, turn * 12_000 + 12_000 - turn / 2 * 9000);
        loaders[turn % 2].run(&format!(
            "INSERT INTO docs (id, doc) SELECT u(i), '{{}}' FROM generate_series({first}, {last}) i"
        ));
    }
    loaders.iter_mut().for_each(|loader| loader.run("COMMIT"));
    assert_eq!(cluster.session("a").show("SELECT count(*) FROM docs"), "30000");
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
