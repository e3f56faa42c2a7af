//! How transactions that lock get on with writes at weak levels, which neither lock nor wait.

use pgrx_tests::{Fault, Sql, assert_sqlstate};

use crate::support::*;

#[test]
fn what_a_level_promises_to_see_is_seen_at_once() {
    let cluster = three_nodes();
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|name| cluster.session(name));
    let transfer = format!("{}; {}", add(1, -1), add(2, 1));
    let mut moved = 0;
    for (written_at, read_at) in [("all", "one"), ("one", "all"), ("quorum", "quorum")].repeat(5) {
        a.at(written_at).run(&transfer);
        moved += 1;
        let expected = format!("{}, {}, 30", 10 - moved, 20 + moved);
        // A session sees its own commit at any level, on a node that is a replica.
        for reader in [b.at(read_at), c.at(read_at), a.at("one")] {
            assert_eq!(reader.show(VALUES), expected, "{written_at}, then {read_at}");
        }
    }
}

#[test]
fn a_weak_write_does_not_wait_and_merges_with_the_holders_by_field() {
    let cluster = three_nodes();
    let mut holder = begin(&cluster, "a", &add(1, 1));
    // A wait would never end, so this only keeps a failure short.
    let mut b = cluster.session("b");
    b.at("one")
        .run("SET lock_timeout = '10s'; UPDATE docs SET doc['weak'] = 'true' WHERE id = u(1)");
    b.run("SELECT ring.increment('docs', u(1), 'views')");
    holder.run("COMMIT");
    let merged = r#"{"n": 11, "weak": true, "views": 1}"#;
    await_on_each_node(&cluster, "SELECT doc FROM ring.local('docs') WHERE id = u(1)", merged);
}

#[test]
fn an_update_that_assigns_what_it_read_wins_or_loses_like_any_other() {
    let cluster = three_nodes();
    let [_, connected, cut_off] = manager_and_others(&cluster);
    let [mut strong, mut weak] = [connected, cut_off].map(|name| cluster.session(name));
    weak.at("one");
    cluster.with_fault(Fault::Isolated, cut_off, || {
        weak.run(&add(1, 100));
        strong.run(&format!("{}; {}", add(1, 0), add(2, 0)));
        weak.run(&add(2, 100));
    });
    await_everywhere(&cluster, "10, 120, 30");
}

#[test]
fn a_transaction_that_holds_a_lock_commits_even_its_weak_writes_at_a_strong_level() {
    let cluster = three_nodes();
    let [manager, ..] = manager_and_others(&cluster);
    let weakly = format!("SET LOCAL ring.write_consistency = 'one'; {}", add(2, 100));
    let mut holder = begin(&cluster, manager, &format!("{}; {weakly}", lock(1, "UPDATE")));
    cluster.with_fault(Fault::Isolated, manager, || {
        holder.run("SET LOCAL ring.timeout = '200ms'");
        let error = holder.batch_execute("COMMIT").expect_err("a node alone is no majority");
        let code = error.code().map(|it| it.code());
        assert!(matches!(code, Some("53000" | "40003")), "{error:?}");
        // With no lock, the same write goes through.
        holder.run(&weakly.replace("u(2)", "u(3)"));
        assert_sqlstate(holder.impatient().batch_execute(&add(3, 1)), "53000");
    });
    await_everywhere(&cluster, "10, 20, 130");
}
