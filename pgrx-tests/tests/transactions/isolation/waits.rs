//! Waits that end in an error: deadlocks, time-outs and cancels.

use super::tester::assert_alike;
use crate::support::{add, lock};

/// The session that closes a cycle looks first, and so is its victim.
const LOOK: &str = "SET LOCAL deadlock_timeout = '10ms'";

#[test]
fn a_deadlock_costs_one_transaction_as_on_one_server() {
    assert_alike(|tester| {
        let [one, two, three] = [1, 2, 3].map(|id| add(id, 1));
        let insert = |id| format!("INSERT INTO docs (id, doc) VALUES (u({id}), '{{}}')");
        let share = lock(1, "SHARE");
        for [a_holds, b_holds, a_wants, b_wants] in [
            [&one, &two, &two, &one],
            [&share, &share, &one, &one],
            [&insert(8), &insert(9), &insert(9), &insert(8)],
        ] {
            tester.play(&format!(
                "a: BEGIN; {a_holds}
                 b: BEGIN; {b_holds}
                 a: {a_wants}
                 b!: {LOOK}; {b_wants}
                 a: COMMIT
                 b: COMMIT"
            ));
        }
        tester.play(&format!(
            "a: BEGIN; {one}
             b: BEGIN; {two}
             c: BEGIN; {three}
             a: {two}
             b: {three}
             c!: {LOOK}; {one}
             b: COMMIT
             a: COMMIT"
        ));
        // The victim loses only what it took since its savepoint.
        tester.play(&format!(
            "a: BEGIN; {one}
             b: BEGIN; {two}; SAVEPOINT s
             a: {two}
             b!: {LOOK}; {one}
             b: ROLLBACK TO s; COMMIT
             a: COMMIT"
        ));
        // No node sees this cycle by itself, and one of its waits is for a lock of PostgreSQL's.
        for ordinary in [
            "SELECT FROM factors WHERE i = 1 FOR UPDATE",
            "LOCK factors",
            "SELECT pg_advisory_xact_lock(1)",
        ] {
            tester.play(&format!(
                "a: BEGIN; {one}
                 a2: BEGIN; {ordinary}
                 b: BEGIN; {two}
                 a: {ordinary}
                 a2: {two}
                 b!: {LOOK}; {one}
                 a2: COMMIT
                 a: COMMIT"
            ));
        }
        // A chain is no cycle, however often its last waiter looks.
        tester.play(&format!(
            "a: BEGIN; {one}
             b: BEGIN; {two}; {one}
             c!: {LOOK}; SET LOCAL lock_timeout = '400ms'; {two}
             a: COMMIT
             b: COMMIT"
        ));
    });
}

#[test]
fn a_wait_that_times_out_or_is_cancelled_leaves_the_queue() {
    assert_alike(|tester| {
        let [one, two] = [add(1, 1), add(2, 1)];
        let upsert = "INSERT INTO docs (id, doc) VALUES (u(1), '{}') ON CONFLICT (id) DO UPDATE SET doc = '{}'";
        for waiter in [&*one, &lock(1, "SHARE"), upsert] {
            for ending in [
                format!("b!: SET LOCAL lock_timeout = '20ms'; {waiter}"),
                format!("b: {waiter}\n b: \\cancel"),
            ] {
                tester.play(&format!(
                    "a: BEGIN; {one}
                     b: BEGIN; {two}; SAVEPOINT s
                     {ending}
                     c: {one}
                     a: COMMIT
                     b: ROLLBACK TO s; {one}; COMMIT"
                ));
            }
        }
        tester.play(&format!(
            "a: BEGIN; {one}
             b: BEGIN; {two}
             c: {two}
             b!: SET LOCAL statement_timeout = '50ms'; {one}
             b: COMMIT
             a: COMMIT"
        ));
        // The first in the queue gives up, and the second takes its place.
        tester.play(&format!("a: BEGIN; {one}\n b: {one}\n c: {one}\n b: \\cancel\n a: COMMIT"));
    });
}
