//! A writer waits for a row's holder, and then judges its condition again on the row as it is.

use super::tester::assert_alike;
use crate::support::{VALUES, add, lock};

const DOUBLE: &str = "UPDATE docs SET doc['n'] = to_jsonb(2 * n(doc))";
const DELETE: &str = "DELETE FROM docs WHERE id = u(1)";
const RETURNING: &str = "RETURNING number(docs.id), docs.doc";

/// Each finds row 1 as it begins, and most would not once that has changed.
fn by_own_condition() -> Vec<String> {
    let conditions =
        ["id = u(1)", "id = u(1) AND n(doc) = 10", "n(doc) < 15", r#"doc @> '{"n": 10}'"#];
    let statements = conditions.map(|it| format!("{DOUBLE} WHERE {it} {RETURNING}"));
    let others = [
        format!("{DOUBLE} {RETURNING}"),
        format!("UPDATE docs SET doc['other'] = doc->'n' WHERE id IN (u(1), u(2)) {RETURNING}"),
        format!(r#"UPDATE docs SET doc = '{{"whole": true}}' WHERE id = u(1) {RETURNING}"#),
        format!("{DELETE} {RETURNING}"),
        format!("DELETE FROM docs WHERE n(doc) <= 10 {RETURNING}"),
        "SELECT doc FROM docs WHERE n(doc) <= 10 FOR UPDATE".to_owned(),
    ];
    [&statements[..], &others].concat()
}

fn by_join_or_subquery() -> Vec<String> {
    let doubled = [
        "FROM factors WHERE factors.n = n(doc) AND i = 1",
        "FROM (VALUES (1), (2)) AS listed (i) WHERE id = u(i)",
        "WHERE id IN (SELECT id FROM docs WHERE n(doc) = 10)",
        "WHERE n(doc) = (SELECT min(n(doc)) FROM docs)",
        "WHERE id = u(1) AND EXISTS (SELECT FROM factors WHERE factors.n = n(doc))",
        "WHERE id = (SELECT id FROM docs WHERE n(doc) % 10 = 0 ORDER BY id LIMIT 1 FOR UPDATE)",
    ];
    let others = [
        "UPDATE docs SET doc['n'] = to_jsonb(n(docs.doc) + n(other.doc)) FROM docs other
         WHERE docs.id = u(1) AND other.id = u(2)",
        // The row that it only joins stays as it was first read.
        "UPDATE docs SET doc['n'] = to_jsonb(n(docs.doc) + n(same.doc)) FROM docs same
         WHERE docs.id = u(1) AND same.id = docs.id",
        "UPDATE docs SET doc['n'] = (SELECT to_jsonb(sum(i)) FROM factors WHERE factors.n < n(doc))
         WHERE id = u(1)",
        "DELETE FROM docs USING factors WHERE factors.n = n(doc) AND i < 3",
        "DELETE FROM docs USING docs other WHERE other.id = u(2) AND n(other.doc) = 2 * n(docs.doc)",
    ];
    let writes =
        doubled.map(|it| format!("{DOUBLE} {it}")).into_iter().chain(others.map(Into::into));
    let reads = [
        "SELECT i, doc FROM docs JOIN factors ON factors.n = n(doc) FOR UPDATE OF docs",
        "SELECT i, doc FROM docs LEFT JOIN factors ON factors.n = n(doc) FOR SHARE OF docs",
        "SELECT docs.doc, same.doc FROM docs JOIN docs same USING (id) FOR UPDATE",
        "WITH gone AS (DELETE FROM docs WHERE n(doc) < 15 RETURNING doc)
         INSERT INTO docs (id, doc) SELECT u(9), doc FROM gone RETURNING doc",
    ];
    writes.map(|it| format!("{it} {RETURNING}")).chain(reads.map(Into::into)).collect()
}

#[test]
fn a_condition_is_judged_again_after_a_wait() {
    assert_alike(|tester| {
        tester.play_each_pair(&[add(1, 1), DELETE.into()], &by_own_condition(), "COMMIT");
        tester.play_each_pair(&[add(1, 1), DELETE.into()], &by_own_condition()[..3], "ROLLBACK");
        tester.play_each_pair(&[add(1, 1)], &by_join_or_subquery(), "COMMIT");
        tester.play_each_pair(&[DELETE], &by_join_or_subquery()[2..6], "COMMIT");

        // A row that fails the condition as it is committed, or is not there yet, holds nobody up.
        let insert = r#"INSERT INTO docs (id, doc) VALUES (u(9), '{"n": 11}')"#;
        let unmatched = [
            format!("{DOUBLE} WHERE n(doc) = 11"),
            format!("{DOUBLE} WHERE id = u(1) AND n(doc) = 11"),
            format!("{DOUBLE} WHERE id = u(9)"),
            "DELETE FROM docs WHERE id = u(9)".to_owned(),
            lock(9, "UPDATE"),
            VALUES.to_owned(),
        ];
        tester.play_each_pair(&[format!("{}; {insert}", add(1, 1))], &unmatched, "COMMIT");
        // Nor does a statement hold the rows that it passed over.
        let all = format!("{insert}; {DOUBLE}");
        tester.play_each_pair(&[unmatched.join("; ")], &[all], "COMMIT");
    });
}

#[test]
fn transactions_that_overlap_in_any_order_come_out_as_on_one_server() {
    assert_alike(|tester| {
        let ([one, two], more) = ([add(1, -5), add(2, 5)], add(1, 100));
        tester.play_in_each_order(&format!(
            "a: BEGIN; {one}
             a: {two}
             a: COMMIT
             b: BEGIN; {DOUBLE} WHERE id = u(2) AND n(doc) = 20
             b: {VALUES}; COMMIT"
        ));
        tester.play_in_each_order(&format!(
            "a: BEGIN; {one}
             a: COMMIT
             b: BEGIN; DELETE FROM docs WHERE n(doc) < 8 RETURNING doc
             b: COMMIT
             c: {VALUES}"
        ));
        // While it waits for the first row, the second is changed and the third deleted.
        tester.play(&format!(
            "a: BEGIN; {one}
             b: {DOUBLE} WHERE id IN (SELECT id FROM docs ORDER BY id FOR UPDATE)
             c: {two}; DELETE FROM docs WHERE id = u(3)
             a: COMMIT"
        ));
        // A row stays locked though it failed the second judgement.
        tester.play(&format!(
            "a: BEGIN; {one}
             b: BEGIN; {DOUBLE} WHERE n(doc) = 10
             a: COMMIT
             c: {more}
             b: COMMIT"
        ));
        // Rows are sorted before they are locked, so they come out of order.
        tester.play(&format!(
            "a: BEGIN; {more}
             b: SELECT n(doc) FROM docs ORDER BY n(doc) FOR UPDATE
             a: COMMIT"
        ));
        tester.play(&format!(
            "a: BEGIN; {one}; {one}; {more}
             b: {one}
             c: {more}
             a2: {one}
             a: COMMIT"
        ));
    });
}
