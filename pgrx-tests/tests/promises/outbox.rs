//! Writes that a coordinator still owes to replicas outlive whatever befalls it.

use std::thread;

use pgrx_tests::tending::copies_table;
use pgrx_tests::{Cluster, Documents, Id, eventually, eventually_eq, sql_id};
use serde_json::json;

use crate::support::{assert_settles_on, await_everywhere, backlog, fill, reconnect, three_nodes};

const COMMITS: Id = 2400;

/// Cuts a off, and commits thousands of writes there one by one. Returns what they leave.
fn pile_up_writes_on_a(cluster: &Cluster) -> Documents {
    let mut a = cluster.session("a");
    fill(a.at("all"), 1..=COMMITS);

    cluster.isolate("a");
    a.at("one").run(&format!(
        "DO $$ BEGIN
            FOR n IN 1..{COMMITS} LOOP
                CASE n % 3
                    WHEN 0 THEN PERFORM ring.put('docs', {id}, jsonb_build_object('put', n));
                    WHEN 1 THEN PERFORM ring.patch('docs', {id}, jsonb_build_object('patch', n));
                    ELSE PERFORM ring.delete('docs', {id});
                END CASE;
                COMMIT;
            END LOOP;
        END $$",
        id = sql_id("n")
    ));
    let outcome = |id| match id % 3 {
        0 => Some((id, json!({"put": id}))),
        1 => Some((id, json!({"n": id, "patch": id}))),
        _ => None,
    };
    (1..=COMMITS).filter_map(outcome).collect()
}

/// Sends SIGTERM to one of a's workers, and waits until it is gone.
fn terminate(cluster: &Cluster, worker: &str) {
    let mut a = cluster.client("a");
    let terminate = "SELECT FROM pg_stat_activity
                     WHERE CASE WHEN backend_type = $1 THEN pg_terminate_backend(pid, 60000) END";
    eventually(&format!("{worker} has been terminated"), || {
        !a.query(terminate, &[&worker]).unwrap().is_empty()
    });
}

fn await_first_delivery(cluster: &Cluster) {
    let mut b = cluster.session("b");
    eventually("b has had a delivery", || {
        b.value("SELECT EXISTS (SELECT FROM ring.local('docs') WHERE deleted)")
    });
}

/// The mishap comes once with everything undelivered, and again as soon as delivery has begun.
fn undelivered_writes_survive(mishap: impl Fn(&Cluster)) {
    let cluster = three_nodes();
    let expected = pile_up_writes_on_a(&cluster);

    mishap(&cluster);
    reconnect(&cluster);
    await_first_delivery(&cluster);
    mishap(&cluster);

    await_everywhere(&cluster, &expected);
    let mut a = cluster.session("a");
    eventually_eq("a owes nothing", 0, || {
        a.value::<i64>("SELECT sum(backlog)::bigint FROM ring.nodes")
    });
    assert_settles_on(&cluster, &expected);
}

#[test]
fn undelivered_writes_survive_a_crash_of_their_coordinator() {
    undelivered_writes_survive(|cluster| {
        cluster.kill("a");
        cluster.start_node("a");
    });
}

#[test]
fn undelivered_writes_survive_the_end_of_the_link() {
    undelivered_writes_survive(|cluster| terminate(cluster, "pg_ring link"));
}

#[test]
fn undelivered_writes_survive_the_end_of_the_maintenance_worker() {
    undelivered_writes_survive(|cluster| terminate(cluster, "pg_ring keeper"));
}

#[test]
fn a_late_hint_neither_revives_nor_overwrites() {
    let cluster = three_nodes();
    cluster.cut("a", "c");
    let mut expected = fill(&mut cluster.session("a"), 1..=3);

    let mut c = cluster.session("c");
    c.delete(1).unwrap();
    c.put(2, json!({"later": true})).unwrap();
    expected.remove(&1);
    expected.insert(2, json!({"later": true}));

    cluster.heal();
    assert_settles_on(&cluster, &expected);
}

/// Makes a large commit on a last seconds, however fast the machine is.
fn slow_down_merges(cluster: &Cluster) {
    let mut a = cluster.session("a");
    let copies = copies_table(&mut a, "docs");
    a.run(&format!(
        "CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
         AS 'BEGIN PERFORM pg_sleep(0.5); RETURN NULL; END';
         CREATE TRIGGER dawdle AFTER INSERT ON {copies} EXECUTE FUNCTION dawdle()"
    ));
}

#[test]
fn the_outbox_is_drained_while_large_commits_overlap() {
    /// Unequal, so that the sessions do not all pause between commits at the same time.
    const COMMIT_SIZES: [u32; 4] = [4000, 5000, 6000, 7000];
    let cluster = three_nodes();
    slow_down_merges(&cluster);
    cluster.kill("c");

    let watch = || {
        let mut a = cluster.session("a");
        // The first drains could come before the commits overlap.
        for _ in 0..3 {
            let before = backlog(&mut a, "c");
            eventually("more has become hints", || backlog(&mut a, "c") > before);
        }
    };
    thread::scope(|scope| {
        let watcher = scope.spawn(watch);
        let load = |size| {
            let mut a = cluster.session("a");
            let insert =
                format!("INSERT INTO docs (doc) SELECT '{{}}' FROM generate_series(1, {size})");
            while !watcher.is_finished() {
                a.at("one").run(&insert);
            }
        };
        thread::scope(|writers| {
            for size in COMMIT_SIZES {
                writers.spawn(move || load(size));
            }
        });
    });
}
