//! Waits that cannot be compared with an ordinary table's: those of the functions, those that only
//! other nodes can explain, and those that the manual lists as different.

use pgrx_tests::{Sql, assert_sqlstate, eventually, sqlstate};

use crate::support::*;

const INCREMENT: &str = "SELECT ring.increment('docs', u(1), 'n')";

#[test]
fn an_increment_counts_beside_an_open_update_or_put_if() {
    let cluster = three_nodes();
    let swap = "SELECT ring.put_if('docs', u(1), jsonb_build_object('n', n(doc) + 100), version)
                FROM ring.get_versioned('docs', u(1))";
    for write in [&add(1, 100), swap] {
        let mut holder = begin(&cluster, "a", write);
        let increment = start_waiting(&cluster, "b", INCREMENT);
        holder.run("COMMIT");
        increment.finish().1.unwrap();
    }
    assert_eq!(cluster.session("c").show(VALUES), "212, 20, 30");

    // Increments do not wait for each other, and an update waits for them all.
    let holders = ["a", "b"].map(|name| begin(&cluster, name, INCREMENT));
    let update = start_waiting(&cluster, "c", &add(1, 100));
    holders.into_iter().for_each(|mut holder| holder.run("COMMIT"));
    update.finish().1.unwrap();
    await_everywhere(&cluster, "314, 20, 30");
}

#[test]
fn a_wait_for_a_live_transaction_outlasts_ring_timeout() {
    const HAS_OUTLASTED: &str = "SELECT EXISTS (SELECT FROM pg_stat_activity
        WHERE query LIKE 'SET ring.timeout%' AND now() - query_start > '1500ms')";
    let cluster = three_nodes();
    let mut b = cluster.session("b");
    // On a stalled machine an ordinary request can take that long.
    eventually("a wait ends only with its holder", || {
        let mut holder = begin(&cluster, "a", &lock(1, "UPDATE"));
        let waiter = cluster
            .session("b")
            .start(&format!("SET ring.timeout = '500ms'; {}", lock(1, "SHARE")));
        eventually("it has waited for long", || waiter.has_ended() || b.value(HAS_OUTLASTED));
        let has_waited = !waiter.has_ended();
        holder.run("ROLLBACK");
        waiter.finish().1.is_ok() && has_waited
    });
}

/// PostgreSQL's own detector cannot see the wait for the row, so the row's waiter must look again.
#[test]
fn a_deadlock_is_found_though_a_wait_for_an_ordinary_lock_closes_it() {
    const ADVISORY: &str = "SELECT pg_advisory_xact_lock(1)";
    let cluster = with_rows(untended(3).setting("deadlock_timeout", "10ms"), &["docs"]);
    let holder = begin(&cluster, "a", &add(1, 1));
    let waiter = start_waiting(&cluster, "a", &format!("{ADVISORY}; {}", add(1, 100)));
    let closer = holder.start(&format!("{ADVISORY}; COMMIT"));

    let outcomes = [waiter, closer].map(|it| it.finish().1);
    let survivor = match outcomes.each_ref().map(sqlstate) {
        [Some("40P01"), None] => "11, 20, 30",
        [None, Some("40P01")] => "110, 20, 30",
        _ => panic!("{outcomes:?}"),
    };
    await_everywhere(&cluster, survivor);
}

/// On an ordinary table the insert would fail at once, and the update would find no row.
#[test]
fn an_insert_waits_for_a_row_that_is_only_locked_and_a_row_made_anew_counts_as_updated() {
    const INSERT: &str = r#"INSERT INTO docs (id, doc) VALUES (u(1), '{"n": 100}')"#;
    let cluster = three_nodes();
    let mut holder = begin(&cluster, "a", &lock(1, "UPDATE"));
    let insert = start_waiting(&cluster, "b", INSERT);
    holder.run("COMMIT");
    assert_sqlstate(insert.finish().1, "23505");

    holder.run(&format!("BEGIN; DELETE FROM docs WHERE id = u(1); {INSERT}"));
    let update = start_waiting(&cluster, "b", &add(1, 1));
    holder.run("COMMIT");
    update.finish().1.unwrap();
    await_everywhere(&cluster, "101, 20, 30");
}
