//! Document writes follow the transaction that makes them.

use pgrx_tests::tending::copies_table;
use pgrx_tests::{Documents, Sql, assert_sqlstate, sql_id, sqlstate};
use serde_json::json;

use crate::support::{
    assert_same, assert_settles_on, await_sync, documents, fill, keep_locks_on, reconnect,
    sessions, three_nodes,
};

const WRITE_LEVELS: [&str; 4] = ["any", "one", "quorum", "all"];

#[test]
fn a_transaction_that_does_not_commit_writes_nothing_on_any_node() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    let before = fill(a.at("all"), 1..=3);
    a.run("CREATE TABLE ledger (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)");

    let endings = [
        ("ROLLBACK", None),
        ("SELECT 1 / 0", Some("22012")),
        ("INSERT INTO ledger VALUES (1); COMMIT", Some("23505")),
    ];
    for level in WRITE_LEVELS {
        for (ending, failure) in endings {
            a.at(level).run("BEGIN; INSERT INTO ledger VALUES (1)");
            a.put(1, json!({"lost": true})).unwrap();
            a.patch(2, json!({"lost": true})).unwrap();
            a.delete(3).unwrap();
            a.put_new(json!({"lost": true})).unwrap();
            assert_eq!(sqlstate(&a.batch_execute(ending)), failure, "{ending}");
            a.run("COMMIT");
        }
        let mut vanishing = cluster.session("a");
        vanishing.at(level).run("BEGIN");
        vanishing.delete(1).unwrap();
    }

    // Nor does the session's next commit take them along.
    let mut expected = before;
    expected.extend(fill(&mut a, 4..=4));
    assert_settles_on(&cluster, &expected);
    assert_eq!(a.value::<i64>("SELECT count(*) FROM ledger"), 0);
}

#[test]
fn nothing_leaves_a_transaction_before_its_commit() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    let mut committed = Documents::new();

    for (id, level) in (1..).zip(WRITE_LEVELS) {
        a.at(level).run("BEGIN");
        let pending = fill(&mut a, id..=id);
        assert_eq!(cluster.session("a").at("all").scan().unwrap(), committed);
        assert_settles_on(&cluster, &committed);

        a.run("COMMIT");
        committed.extend(pending);
        assert_settles_on(&cluster, &committed);
    }
}

#[test]
fn a_refused_commit_writes_neither_documents_nor_rows() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    a.run("CREATE TABLE ledger ()");

    cluster.kill("c");
    a.run("BEGIN; INSERT INTO ledger DEFAULT VALUES");
    // Enough for several messages, of which all but one could have been acknowledged.
    fill(&mut a, 1..=1200);
    a.at("all").put(0, json!({})).unwrap();
    assert_sqlstate(a.batch_execute("COMMIT"), "53000");

    cluster.start_node("c");
    assert_settles_on(&cluster, &Documents::new());
    assert_eq!(a.value::<i64>("SELECT count(*) FROM ledger"), 0);
}

#[test]
fn savepoints_undo_exactly_what_came_after_them() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    fill(&mut a, 1..=2);

    a.run("BEGIN");
    a.patch(1, json!({"before": true})).unwrap();
    a.run("SAVEPOINT outermost");
    a.patch(1, json!({"outer": true})).unwrap();
    a.run("SAVEPOINT middle");
    a.delete(1).unwrap();
    a.run("SAVEPOINT innermost");
    a.put(3, json!({})).unwrap();
    a.run("RELEASE innermost; ROLLBACK TO middle");
    assert_eq!(a.get(1).unwrap(), Some(json!({"n": 1, "before": true, "outer": true})));
    assert_eq!(a.get(3).unwrap(), None);

    // A savepoint can be returned to again, from an error too, and past savepoints still open.
    a.run("ROLLBACK TO outermost");
    a.delete(2).unwrap();
    a.run("SAVEPOINT left_open");
    assert_sqlstate(a.patch(2, json!({"gone": true})), "P0002");
    a.run("ROLLBACK TO outermost");

    a.run("SAVEPOINT released");
    a.put(4, json!({"released": true})).unwrap();
    a.run("RELEASE released; SAVEPOINT open_at_commit");
    a.put(5, json!({"open": true})).unwrap();
    a.run("COMMIT");

    let expected = documents([
        (1, json!({"n": 1, "before": true})),
        (2, json!({"n": 2})),
        (4, json!({"released": true})),
        (5, json!({"open": true})),
    ]);
    assert_settles_on(&cluster, &expected);
}

#[test]
fn savepoints_hold_after_the_writes_have_spilled_to_disk() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    let put_large = |first: u32, last: u32, letter: char| {
        format!(
            "SELECT ring.put('docs', {}, jsonb_build_object('text', repeat('{letter}', 2000)))
             FROM generate_series({first}, {last}) AS n",
            sql_id("n")
        )
    };
    let large = |letter: &str| json!({"text": letter.repeat(2000)});

    // The file is made under a savepoint that is then rolled back.
    a.run("SET work_mem = '64kB'; BEGIN");
    a.run(&put_large(1, 10, 'a'));
    a.run(&format!("SAVEPOINT in_memory; {}", put_large(1, 200, 'b')));
    assert!(a.value::<bool>("SELECT EXISTS (SELECT FROM pg_ls_tmpdir())"));
    a.run("ROLLBACK TO in_memory");

    a.run(&put_large(11, 100, 'c'));
    a.run(&format!("SAVEPOINT on_disk; {}; ROLLBACK TO on_disk", put_large(1, 200, 'd')));
    let expected = (1..=100).map(|id| (id, large(if id <= 10 { "a" } else { "c" }))).collect();
    assert_same(&a.scan().unwrap(), &expected);

    a.run("COMMIT");
    assert_settles_on(&cluster, &expected);
    assert!(!a.value::<bool>("SELECT EXISTS (SELECT FROM pg_ls_tmpdir())"));
}

#[test]
fn procedures_catch_errors_and_commit_as_they_go() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    a.run(&format!(
        "CREATE PROCEDURE batch() LANGUAGE plpgsql AS $$ BEGIN
            FOR n IN 1..6 LOOP
                PERFORM ring.put('docs', {id}, '{{}}');
                BEGIN
                    PERFORM ring.patch('docs', {id}, '{{\"caught\": false}}');
                    PERFORM 1 / (n % 2);
                EXCEPTION WHEN division_by_zero THEN
                END;
                IF n = 6 THEN RAISE 'the last round fails'; END IF;
                IF n = 3 THEN ROLLBACK; ELSE COMMIT; END IF;
            END LOOP;
        END $$",
        id = sql_id("n")
    ));
    assert_sqlstate(a.batch_execute("CALL batch()"), "P0001");

    let kept = json!({"caught": false});
    let expected = documents([(1, kept.clone()), (2, json!({})), (4, json!({})), (5, kept)]);
    assert_settles_on(&cluster, &expected);

    // Postgres reads the rest of the loop's scan inside the first commit.
    a.run(
        "DO $$ DECLARE found_id uuid; BEGIN
            FOR found_id IN SELECT id FROM docs LOOP
                PERFORM ring.delete('docs', found_id);
                COMMIT;
            END LOOP;
        END $$",
    );
    assert_settles_on(&cluster, &Documents::new());
}

#[test]
fn a_transaction_reads_its_own_writes_over_what_others_commit() {
    let cluster = three_nodes();
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);
    fill(&mut a, 1..=4);

    a.run("BEGIN");
    a.put(1, json!({"put": true})).unwrap();
    a.patch(2, json!({"mine": true})).unwrap();
    a.delete(3).unwrap();
    a.put(5, json!({"new": true})).unwrap();
    // At this level it does not wait for a's lock.
    b.at("one").patch(2, json!({"theirs": true})).unwrap();
    await_sync(&cluster);

    let expected = documents([
        (1, json!({"put": true})),
        (2, json!({"n": 2, "mine": true, "theirs": true})),
        (4, json!({"n": 4})),
        (5, json!({"new": true})),
    ]);
    assert_eq!(a.scan().unwrap(), expected);
    for id in 1..=5 {
        assert_eq!(a.get(id).unwrap().as_ref(), expected.get(&id));
    }
    a.run("COMMIT");
    assert_settles_on(&cluster, &expected);
}

#[test]
fn a_statement_does_not_read_its_own_output() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    fill(&mut a, 1..=1200);

    // The second round copies the first one's output too, which is then pending.
    a.run("BEGIN");
    for count in [1200, 2400] {
        assert_eq!(a.execute("SELECT ring.put('docs', doc) FROM docs", &[]).unwrap(), count);
    }
    a.run("COMMIT");
    assert_eq!(cluster.session("b").value::<i64>("SELECT count(*) FROM docs"), 4800);
}

#[test]
fn one_commit_takes_tens_of_thousands_of_documents() {
    let cluster = three_nodes();
    cluster.cut("a", "c");
    let expected = fill(&mut cluster.session("a"), 1..=30_000);
    assert_same(&cluster.session("b").local(), &expected);

    reconnect(&cluster);
    assert_settles_on(&cluster, &expected);
}

#[test]
fn a_commit_of_many_write_batches_that_loses_its_peers_while_they_merge_it_is_whole() {
    let cluster = three_nodes();
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);
    fill(a.at("all"), 1..=1);
    let ids = format!("(SELECT {} FROM generate_series(1, 3000) n) AS ids (id)", sql_id("n"));
    // The last write batch waits on b for this row.
    let last =
        a.show(&format!("SELECT id FROM {ids} ORDER BY ring.token('docs', id) DESC LIMIT 1"));
    a.run(&format!("SELECT ring.put('docs', '{last}', '{{}}')"));
    let mut holder = cluster.session("b");
    let copies = copies_table(&mut b, "docs");
    holder.run(&format!("BEGIN; SELECT FROM {copies} WHERE id = '{last}' FOR UPDATE"));
    cluster.stop("c");

    a.at("quorum").run("BEGIN");
    let expected = fill(&mut a, 1..=3000);
    let commit = a.start("COMMIT");
    b.comes_to_show("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted", "t");
    cluster.kill("b");
    commit.finish().1.unwrap();

    cluster.start_node("b");
    cluster.start_node("c");
    cluster.await_contact(&cluster.names());
    assert_settles_on(&cluster, &expected);
}

#[test]
fn a_transaction_keeps_its_locks_though_their_node_cannot_dial_its_own() {
    let cluster = three_nodes();
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);
    keep_locks_on(&cluster, "b");
    cluster.refuse("b", "a");
    a.run("BEGIN");
    let mut expected = fill(&mut a, 1..=1);

    // Each of these locks is freed in a later turn of the task that would also free a's.
    for id in 2..=4 {
        let mut doomed = cluster.session("c");
        doomed.run("BEGIN");
        doomed.put(id, json!({})).unwrap();
        let backend = doomed.show("SELECT pg_backend_pid()");
        // A process that is ended while it waits has no chance to release its locks.
        let doomed = doomed.start(&format!("SELECT ring.delete('docs', {})", sql_id("1")));
        b.comes_to_show("SELECT count(*) FROM ring.locks WHERE NOT granted", "1");
        cluster.session("c").run(&format!("SELECT pg_terminate_backend({backend})"));
        assert!(doomed.finish().1.is_err());
        expected.extend(fill(&mut b, id..=id));
    }
    a.run("COMMIT");
    reconnect(&cluster);
    assert_settles_on(&cluster, &expected);
}

#[test]
fn a_temporary_file_that_is_refused_under_a_savepoint_loses_none_of_the_earlier_writes() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    a.run("SET work_mem = '64kB'; SET temp_file_limit = '1MB'; BEGIN");
    let large = json!({"text": "x".repeat(200_000)});
    a.put(5000, large.clone()).unwrap();
    let mut expected = fill(&mut a, 1..=1000);
    expected.insert(5000, large);

    a.run("SAVEPOINT filled");
    let flood = "SELECT ring.put('docs', jsonb_build_object('text', repeat('y', 30000)))
                 FROM generate_series(1, 100)";
    a.refuses(flood, "53400", "temp_file_limit");
    a.run("ROLLBACK TO filled; COMMIT");
    assert_settles_on(&cluster, &expected);
}
