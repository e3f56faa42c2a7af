//! The row locks that the SQL functions take, how they follow a transaction, and how they are shown.

use pgrx_tests::{Sql, assert_sqlstate};

use crate::support::*;

const LOCKS: &str = "SELECT number(id), mode, granted, node FROM ring.locks ORDER BY 1, 3 DESC";
const DELETE: &str = "SELECT ring.delete('docs', u(1))";
const PATCH: &str = r#"SELECT ring.patch('docs', u(1), '{"n": 5}')"#;

#[test]
fn each_function_waits_for_every_other_except_that_operations_share_a_row() {
    let (cluster, mut a) = holding(3, "{}");
    let mut b = cluster.session("b");
    b.run("SET lock_timeout = '20ms'");
    let calls = [
        (put(1, "{}"), "update"),
        (put_if(1, "{}", &current(1)), "update"),
        (DELETE.into(), "update"),
        (PATCH.into(), "no key update"),
        (increment(1, "n", "1"), "operation"),
        (on_array("set_add", "set", "1"), "operation"),
        (on_array("set_remove", "set", "1"), "operation"),
        (on_array("list_append", "list", "1"), "operation"),
    ];
    for (held, mode) in &calls {
        a.run(&format!("BEGIN; {held}"));
        assert_eq!(b.show(LOCKS), format!("1|{mode}|t|a"), "{held}");
        for (asked, _) in calls.iter().filter(|(_, other)| [*mode, other] != ["operation"; 2]) {
            b.refuses(asked, "55P03", "lock timeout");
        }
        a.run("ROLLBACK");
    }

    a.run(&format!("BEGIN; {}", increment(1, "n", "1")));
    cluster.session("c").run(&increment(1, "n", "2"));
    a.run("COMMIT");
    assert_eq!(b.show(&get(1)), r#"{"n": 3}"#);
}

#[test]
fn a_function_that_has_waited_goes_by_what_the_holder_left() {
    let (cluster, mut a) = holding(3, "{}");
    let stale = a.show(&format!("SELECT quote_literal({})", current(1)));
    for (held, asked, failure) in [
        (increment(1, "n", "1"), put_if(1, "{}", &stale), "40001"),
        (put(1, r#"{"n": []}"#), increment(1, "n", "1"), "22023"),
        (DELETE.into(), PATCH.into(), "P0002"),
    ] {
        a.run(&format!("BEGIN; {held}"));
        let waiter = start_waiting(cluster.session("b"), &asked, &mut a);
        a.run("COMMIT");
        assert_sqlstate(waiter.finish().1, failure);
    }
}

#[test]
fn a_generated_id_a_weak_level_and_a_new_collection_take_no_lock() {
    let (_cluster, mut a) = holding(3, "{}");
    a.run("BEGIN; SELECT ring.put('docs', '{}'), ring.create_collection('new')");
    a.run("SELECT ring.put('new', u(1), '{}'), ring.put_if('new', u(2), '{}', NULL)");
    a.at("one").run(&[PATCH, DELETE].join("; "));
    assert_eq!(a.show(LOCKS), "");
    a.run(&put_if(2, "{}", "NULL"));
    assert_eq!(a.show(LOCKS), "2|update|t|a");
    a.run("COMMIT");
    assert_eq!(a.show("SELECT (SELECT count(*) FROM docs), count(*) FROM new"), "2|2");
}

#[test]
fn a_savepoint_a_cancel_and_the_end_of_a_session_free_locks() {
    let (cluster, mut a) = holding(3, "{}");
    let [mut b, mut c] = ["b", "c"].map(|name| cluster.session(name));
    a.run(&format!("BEGIN; {}; SAVEPOINT s; {PATCH}", put(2, "{}")));
    let waiter = start_waiting(cluster.session("b"), PATCH, &mut c);
    a.run("ROLLBACK TO s");
    waiter.finish().1.unwrap();
    assert_eq!(c.show(LOCKS), "2|update|t|a");

    // The first waiter's transaction stays open, and must not be given the lock.
    let waiting = "FROM pg_stat_activity WHERE (wait_event_type, wait_event) = ('Lock', 'tuple')";
    let sql = format!("BEGIN; SAVEPOINT s; {}", put(2, "{}"));
    let waiter = start_waiting(cluster.session("b"), &sql, &mut c);
    b.comes_to_show(&format!("SELECT pg_cancel_backend(pid) {waiting}"), "t");
    let (_open, result) = waiter.finish();
    assert_sqlstate(result, "57014");

    let waiter = start_waiting(cluster.session("b"), &put(2, "{}"), &mut c);
    b.comes_to_show(&format!("SELECT pg_terminate_backend(pid) {waiting}"), "t");
    assert!(waiter.finish().1.is_err());

    let waiter = start_waiting(cluster.session("b"), &put(2, r#"{"last": 1}"#), &mut c);
    drop(a);
    waiter.finish().1.unwrap();
    assert_eq!(c.show(&get(2)), r#"{"last": 1}"#);
}

#[test]
fn a_deadlock_across_nodes_fails_one_transaction_and_names_no_id() {
    let (cluster, mut a) = holding(3, "{}");
    let mut b = cluster.session("b");
    a.run(&format!("SET deadlock_timeout = '1h'; BEGIN; {}", put(1, "{}")));
    b.run(&format!("SET deadlock_timeout = '10ms'; BEGIN; {}", put(2, "{}")));
    let survivor = start_waiting(a, &format!("{}; COMMIT", put(2, r#"{"by": "a"}"#)), &mut b);
    let error = assert_sqlstate(b.batch_execute(DELETE), "40P01");
    let detail = error.detail().unwrap();
    let wait = r#"on node "b" waits for a row of collection "public.docs"; blocked by process"#;
    assert!(detail.contains(wait) && !detail.contains("0000-"), "{detail}");
    survivor.finish().1.unwrap();
    assert_eq!(cluster.session("c").show(&get(2)), r#"{"by": "a"}"#);
}

#[test]
fn the_view_shows_who_waits_for_whom_and_ids_only_to_readers() {
    let (cluster, mut a) = holding(3, "{}");
    let mut c = cluster.session("c");
    c.run("CREATE ROLE stranger; CREATE ROLE watcher IN ROLE ring_monitor");
    c.run("CREATE ROLE reader IN ROLE pg_read_all_data");
    let holder = a.show(&format!("BEGIN; {PATCH} IS NULL; SELECT pg_backend_pid() || '@a'"));
    let holder = holder.rsplit(", ").next().unwrap();
    let waiter = start_waiting(cluster.session("b"), DELETE, &mut c);

    let all = "SELECT collection, number(id), slot IS NULL, mode, node, waiting_since IS NULL,
                      blocked_by FROM ring.locks ORDER BY node";
    let rows = |id| {
        format!("public.docs|{id}|no key update|a|t|{{}}, public.docs|{id}|update|b|f|{{{holder}}}")
    };
    for (role, rows) in
        [("reader", rows("1|f")), ("watcher", rows("null|t")), ("stranger", "".into())]
    {
        c.run(&format!("SET ROLE {role}"));
        assert_eq!(c.show(all), rows, "{role}");
    }
    a.run("COMMIT");
    waiter.finish().1.unwrap();
    assert_eq!(a.show(LOCKS), "");
}

#[test]
fn the_view_warns_of_a_node_that_does_not_answer() {
    let cluster = start(untended(3), &["docs"]);
    let (sender, notices) = std::sync::mpsc::channel();
    let mut config = cluster.server("a").config();
    config.notice_callback(move |notice| sender.send(notice.to_string()).unwrap());
    let mut a = config.connect(postgres::NoTls).unwrap();
    cluster.kill("c");
    // A stalled machine may make b silent for a moment too.
    pgrx_tests::eventually("the view warns of c alone", || {
        a.run("SELECT * FROM ring.locks");
        let heard: Vec<String> = notices.try_iter().collect();
        let warning = r#"WARNING: node "c" did not say which locks it keeps"#;
        matches!(&heard[..], [only] if only.starts_with(warning))
    });
}

#[test]
fn an_undo_of_a_sweep_waits_for_a_writer_and_leaves_its_document_alone() {
    let cluster = start(untended(1), &["docs", "parents"]);
    let mut a = cluster.session("a");
    a.run("SELECT ring.add_reference('docs', 'of', 'parents', 'delete', grace => '0')");
    a.run("SELECT ring.put('docs', u(1), jsonb_build_object('of', u(9)))");
    a.run("SELECT ring.delete('parents', u(9))");
    a.comes_to_show("SELECT ring.sweep('docs') < 0; SELECT count(*) FROM docs", "f, 0");

    a.run(&format!("BEGIN; {}", put(1, r#"{"new": 1}"#)));
    let undo = "SELECT ring.undo_sweep('docs', '-infinity')";
    let waiter = start_waiting(cluster.session("a"), undo, &mut a);
    a.run("COMMIT");
    waiter.finish().1.unwrap();
    assert_eq!(a.show(&get(1)), r#"{"new": 1}"#);
}
