//! `INSERT`, `ON CONFLICT` and `MERGE`, against rows that another transaction is making, changing,
//! deleting or only holding.

use super::tester::assert_alike;
use crate::support::{add, lock};

const DO_ADD: &str =
    "ON CONFLICT (id) DO UPDATE SET doc['n'] = to_jsonb(n(docs.doc) + n(excluded.doc))";
const MATCHED_ADD: &str = "THEN UPDATE SET doc['n'] = to_jsonb(n(doc) + 2)";
const OR_INSERT: &str = r#"WHEN NOT MATCHED THEN INSERT (id, doc) VALUES (u(i), '{"n": 2}')"#;
const DELETE: &str = "DELETE FROM docs WHERE id = u(1)";

fn insert(id: u32, rest: &str) -> String {
    format!(r#"INSERT INTO docs (id, doc) VALUES (u({id}), '{{"n": 1}}') {rest} RETURNING doc"#)
}

fn merge(id: u32, actions: &str) -> String {
    format!("MERGE INTO docs USING (VALUES ({id})) AS source (i) ON id = u(i) {actions}")
}

fn inserts(id: u32) -> [String; 4] {
    let guarded = format!("{DO_ADD} WHERE n(docs.doc) = 10");
    ["", "ON CONFLICT DO NOTHING", DO_ADD, &guarded].map(|rest| insert(id, rest))
}

#[test]
fn inserts_and_upserts_race_as_on_one_server() {
    assert_alike(|tester| {
        for end in ["COMMIT", "ROLLBACK"] {
            tester.play_each_pair(&[insert(9, "")], &inserts(9), end);
            tester.play_each_pair(&[DELETE], &inserts(1), end);
        }
        tester.play_each_pair(&[add(1, 5), lock(1, "SHARE")], &inserts(1), "COMMIT");
        tester.play_each_pair(&[lock(1, "UPDATE")], &inserts(1)[2..], "COMMIT");
        tester.play_each_pair(&[lock(1, "KEY SHARE")], &inserts(1)[1..3], "COMMIT");
        // What each of them holds of a row that was there already.
        let rivals = [add(1, 5), lock(1, "KEY SHARE")];
        let unmet = insert(1, &format!("{DO_ADD} WHERE false"));
        tester.play_each_pair(&[&inserts(1)[1..3], &[unmet]].concat(), &rivals, "COMMIT");

        let upsert = insert(9, DO_ADD);
        tester.play_in_each_order(&format!(
            "a: BEGIN; {upsert}
             a: COMMIT
             b: BEGIN; {upsert}
             b: {upsert}; COMMIT"
        ));
        // A row that was made and deleted again has never been there.
        let undone = format!("{upsert}; DELETE FROM docs WHERE id = u(9)");
        tester.play_each_pair(&[undone], &[insert(9, "")], "ROLLBACK");
        tester.play(&format!(
            "b: INSERT INTO docs (id, doc) VALUES (u(9), '{{}}'), (u(9), '{{}}') {DO_ADD}"
        ));
    });
}

#[test]
fn merge_chooses_its_action_again_after_a_wait() {
    assert_alike(|tester| {
        let actions = [
            format!("WHEN MATCHED {MATCHED_ADD} {OR_INSERT}"),
            format!("WHEN MATCHED AND n(doc) = 10 {MATCHED_ADD} WHEN MATCHED THEN DELETE"),
            format!("WHEN MATCHED AND n(doc) = 10 THEN DELETE WHEN MATCHED {MATCHED_ADD}"),
            "WHEN MATCHED AND n(doc) = 10 THEN DELETE".to_owned(),
            format!("WHEN MATCHED THEN DO NOTHING {OR_INSERT}"),
        ];
        let merges = actions.each_ref().map(|actions| merge(1, actions));
        tester.play_each_pair(&[add(1, 5), DELETE.into(), merges[0].clone()], &merges, "COMMIT");
        tester.play_each_pair(&[DELETE.into(), lock(1, "SHARE")], &merges[..3], "ROLLBACK");
        tester.play_each_pair(&merges[2..], &[add(1, 5)], "COMMIT");

        // Unlike an upsert, it does not turn an insert that lost into an update.
        let new = [merge(9, &actions[0])];
        for end in ["COMMIT", "ROLLBACK"] {
            tester.play_each_pair(&new, &[new[0].clone(), insert(9, DO_ADD)], end);
        }
        // A row that no longer joins is not matched.
        let by_value = format!(
            r#"MERGE INTO docs USING factors ON factors.n = n(doc) WHEN MATCHED {MATCHED_ADD}
               WHEN NOT MATCHED THEN INSERT (id, doc) VALUES (u(10 + i), '{{"n": 0}}')"#
        );
        tester.play_each_pair(&[add(1, 5)], &[by_value], "COMMIT");
        let twice =
            format!("MERGE INTO docs USING factors ON id = u(1) WHEN MATCHED {MATCHED_ADD}");
        tester.play_each_pair(&[add(1, 5)], &[twice], "COMMIT");
    });
}
