//! Rolling back frees the locks that were taken since, and no others.

use super::tester::assert_alike;
use crate::support::{add, lock};

#[test]
fn a_rollback_to_a_savepoint_frees_what_it_does_on_one_server() {
    assert_alike(|tester| {
        let [first, second, rival] = [add(1, 1), add(2, 1), add(1, 100)];
        let [share, update] = [lock(1, "SHARE"), lock(1, "UPDATE")];
        let delete = "DELETE FROM docs WHERE id = u(1)";
        let insert = "INSERT INTO docs (id, doc) VALUES (u(9), '{}')";

        for (taken, wanted) in
            [(&*first, &*rival), (&update, &rival), (delete, &rival), (insert, insert)]
        {
            for end in ["ROLLBACK TO s", "RELEASE s", "SELECT 1 / 0"] {
                tester.play(&format!(
                    "a: BEGIN; {second}; SAVEPOINT s; {taken}
                     b: {wanted}
                     c: {second}
                     a: {end}
                     a: COMMIT"
                ));
            }
        }
        // A lock that was made stronger goes back to what it was.
        for (before, after) in [(&*share, &*first), (&first, delete), (&first, &first)] {
            tester.play(&format!(
                "a: BEGIN; {before}; SAVEPOINT s; {after}
                 b: {share}
                 a: ROLLBACK TO s
                 c: {update}
                 a: COMMIT"
            ));
        }
        // A cursor that has read a row under a lock which was then freed must look again.
        let sum = "SELECT sum(n) FROM (SELECT n(doc) AS n FROM docs WHERE id < u(3) FOR UPDATE) AS locked";
        tester.play(&format!(
            "a: BEGIN; DECLARE c CURSOR FOR SELECT n(doc) > 100 FROM docs WHERE id IN (u(1), u(2)) FOR UPDATE
             a: SAVEPOINT s; {sum}; MOVE c; ROLLBACK TO s
             b: UPDATE docs SET doc['n'] = '500' WHERE id IN (u(1), u(2))
             a: {sum}; FETCH c
             a: COMMIT"
        ));
        // What an inner savepoint has released goes with the outer one.
        tester.play(&format!(
            "a: BEGIN; SAVEPOINT s; SAVEPOINT t; {first}; RELEASE t; SAVEPOINT u; {second}
             c: {second}
             a: ROLLBACK TO u
             a: ROLLBACK TO s
             b: {rival}"
        ));
        // A row that was given up must be locked and read anew.
        tester.play_in_each_order(&format!(
            "a: BEGIN; SAVEPOINT s; {first}
             a: ROLLBACK TO s
             a: {first}; COMMIT
             b: BEGIN; {rival}
             b: COMMIT"
        ));
        let caught = format!(
            "DO $$ BEGIN {second}; BEGIN {first}; RAISE 'undone'; EXCEPTION WHEN others THEN END; END $$"
        );
        tester.play_each_pair(&[caught], &[&rival, &second], "COMMIT");
        // An error ends a transaction's locks before its ROLLBACK does.
        tester.play_each_pair(&[&first], &[&rival], "SELECT 1 / 0");
    });
}
