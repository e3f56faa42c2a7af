//! The four modes of row locks, among each other and against writes, with `NOWAIT` and `SKIP LOCKED`.

use super::tester::assert_alike;
use crate::support::{add, lock};

const MODES: [&str; 4] = ["KEY SHARE", "SHARE", "NO KEY UPDATE", "UPDATE"];

#[test]
fn the_modes_conflict_and_queue_as_on_one_server() {
    assert_alike(|tester| {
        let writes = [add(1, 1), "DELETE FROM docs WHERE id = u(1)".to_owned()];
        let takers = [&MODES.map(|mode| lock(1, mode))[..], &writes].concat();
        tester.play_each_pair(&takers, &takers, "COMMIT");
        for taker in &takers {
            let tries = MODES.map(|mode| {
                let skipping = format!("SELECT n(doc) FROM docs FOR {mode} SKIP LOCKED");
                format!("b: {}\n c: {skipping}", lock(1, &format!("{mode} NOWAIT")))
            });
            tester.play(&format!("a: BEGIN; {taker}\n {}", tries.join("\n")));
        }

        let [share, update, write] = [lock(1, "SHARE"), lock(1, "UPDATE"), add(1, 1)];
        // Whoever has waited sees what the holder made of the row.
        tester.play(&format!(
            "a: BEGIN; {update}; {write}
             b: {}
             a: COMMIT",
            lock(1, "KEY SHARE")
        ));
        // Waiters are served in the order in which they came.
        tester.play(&format!(
            "a: BEGIN; {update}
             c: BEGIN; {update}
             b: BEGIN; {update}
             a2: {write}
             a: COMMIT
             c: COMMIT
             b: COMMIT"
        ));
        // A share lock passes a writer that waits, which then waits for both.
        tester.play(&format!(
            "a: BEGIN; {share}
             b: {write}
             c: BEGIN; {share}
             a: COMMIT
             c: COMMIT"
        ));
        // So does a holder that wants a stronger lock.
        tester.play(&format!("a: BEGIN; {share}\n b: {update}\n a: {write}\n a: COMMIT"));
        // All who want to share are let in at once.
        tester.play(&format!(
            "a: BEGIN; {write}\n b: BEGIN; {share}\n c: BEGIN; {share}\n a: COMMIT"
        ));
    });
}

#[test]
fn only_the_rows_that_a_query_returns_are_locked() {
    const FREE: &str = "SELECT count(*) FROM (SELECT FROM docs FOR UPDATE SKIP LOCKED) free";
    const NEXT: &str = "SELECT id FROM docs ORDER BY n(doc) LIMIT 1 FOR UPDATE";
    assert_alike(|tester| {
        let queries = [
            "SELECT FROM docs LIMIT 1 FOR UPDATE",
            "SELECT FROM docs WHERE n(doc) % 20 = 10 FOR UPDATE",
            "SELECT FROM docs ORDER BY id OFFSET 1 LIMIT 1 FOR UPDATE",
            "SELECT FROM docs JOIN factors ON factors.n = n(doc) WHERE i > 2 FOR UPDATE OF docs",
            "SELECT FROM docs JOIN factors ON factors.n = n(doc) FOR UPDATE OF factors",
            "DECLARE rows CURSOR FOR SELECT FROM docs FOR UPDATE; FETCH 2 FROM rows",
            "UPDATE docs SET doc['n'] = '0' FROM factors WHERE factors.n = n(doc) AND i = 2",
        ];
        tester.play_each_pair(&queries, &[FREE], "ROLLBACK");

        // A queue, whose first job is taken by the time that the others look.
        let take = |how| format!("DELETE FROM docs WHERE id = ({NEXT} {how}) RETURNING doc");
        let [skipping, waiting, refusing] = ["SKIP LOCKED", "", "NOWAIT"].map(take);
        for end in ["COMMIT", "ROLLBACK"] {
            tester.play(&format!(
                "a: BEGIN; {skipping}
                 b: BEGIN; {skipping}
                 c: BEGIN; {skipping}
                 a2: {skipping}
                 b: {end}
                 a2: {skipping}
                 c: COMMIT"
            ));
            tester.play_each_pair(&[&skipping], &[&waiting, &refusing], end);
        }
    });
}
