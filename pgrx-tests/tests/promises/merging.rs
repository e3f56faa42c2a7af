//! Writes that meet each other.

use std::thread;

use pgrx_tests::{Documents, Id, assert_sqlstate, eventually, eventually_eq, sql_id};
use serde_json::json;

use crate::support::{
    assert_settles_on, await_sync, documents, fill, keep_locks_on, nodes, reconnect, sessions,
    three_nodes, with_docs,
};

#[test]
fn a_slow_coordinator_does_not_revive_what_was_deleted_meanwhile() {
    // Gossip must not give up on a peer, or the commit would be refused before it is sent.
    let cluster = with_docs(nodes(3).setting("ring.timeout", "1min"));
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);
    // Opens the connections, which takes replies.
    a.at("all").delete(0).unwrap();

    a.at("quorum").run("BEGIN");
    let id = a.put_new(json!({})).unwrap();
    cluster.cut_replies("a", "b");
    cluster.cut("a", "c");
    let commit = a.start("COMMIT");

    eventually("the put can be read on b", || b.get(id).unwrap().is_some());
    b.delete(id).unwrap();

    cluster.heal();
    commit.finish().1.unwrap();
    assert_settles_on(&cluster, &Documents::new());
}

#[test]
fn several_writes_to_one_document_in_one_transaction_all_take_effect() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    fill(&mut a, 1..=4);

    a.run("BEGIN");
    a.put(1, json!({"put": 1, "unset": 1})).unwrap();
    a.patch(1, json!({"patch": 1})).unwrap();
    a.unset(1, "unset").unwrap();

    a.patch(2, json!({"first": 1, "both": 1})).unwrap();
    a.unset(2, "n").unwrap();
    a.patch(2, json!({"both": 2})).unwrap();

    a.patch(3, json!({"patch": 1})).unwrap();
    a.delete(3).unwrap();
    a.put(3, json!({"anew": 1})).unwrap();

    a.put(4, json!({})).unwrap();
    a.delete(4).unwrap();
    a.run("COMMIT");

    let expected = documents([
        (1, json!({"put": 1, "patch": 1})),
        (2, json!({"first": 1, "both": 2})),
        (3, json!({"anew": 1})),
    ]);
    assert_settles_on(&cluster, &expected);
    assert_sqlstate(a.patch(4, json!({"patch": 1})), "P0002");
}

#[test]
fn hot_documents_that_are_locked_in_one_order_neither_deadlock_nor_lose_a_field() {
    write_hot_documents("all", [[1, 2], [1, 2]]);
}

#[test]
fn hot_documents_at_a_weak_level_neither_deadlock_nor_lose_a_field_in_any_order() {
    write_hot_documents("one", [[1, 2], [2, 1]]);
}

/// Each node has two writers, which patch both documents, each in its own order.
fn write_hot_documents(level: &str, orders: [[Id; 2]; 2]) {
    const ROUNDS: u32 = 40;
    let cluster = three_nodes();
    fill(cluster.session("a").at("all"), 1..=2);

    let writers = cluster.names().into_iter().flat_map(|name| [(name, 1), (name, 2)]);
    thread::scope(|scope| {
        for (name, writer) in writers {
            let mut session = cluster.session(name);
            scope.spawn(move || {
                session.at(level);
                for round in 1..=ROUNDS {
                    session.run("BEGIN");
                    for id in orders[writer - 1] {
                        session.patch(id, json!({format!("{name}{writer}"): round})).unwrap();
                    }
                    session.put(3, json!({"round": round})).unwrap();
                    session.run("COMMIT");
                }
            });
        }
    });

    let patched = |n| json!({"n": n, "a1": ROUNDS, "a2": ROUNDS, "b1": ROUNDS, "b2": ROUNDS, "c1": ROUNDS, "c2": ROUNDS});
    let expected = documents([(1, patched(1)), (2, patched(2)), (3, json!({"round": ROUNDS}))]);
    assert_settles_on(&cluster, &expected);
    for name in cluster.names() {
        assert!(!cluster.server(name).log().contains("deadlock"), "on {name}");
    }
}

#[test]
fn a_replica_that_acknowledges_a_patch_holds_the_whole_document() {
    let cluster = three_nodes();
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);
    fill(a.at("all"), 1..=1);

    // b's transaction below must outlast both of the others.
    keep_locks_on(&cluster, "b");

    // c has an older put of the first, and nothing of the second.
    cluster.kill("c");
    a.at("quorum").put(1, json!({"put": 1})).unwrap();
    a.put(2, json!({"put": 2})).unwrap();

    // The patches read from a and b, so that no read repair brings c the documents.
    b.run("BEGIN");
    b.patch(1, json!({"patch": 1})).unwrap();
    b.patch(2, json!({"patch": 2})).unwrap();
    cluster.kill("a");
    cluster.start_node("c");
    cluster.await_contact(&["b", "c"]);
    b.run("COMMIT");

    let whole = documents([(1, json!({"put": 1, "patch": 1})), (2, json!({"put": 2, "patch": 2}))]);
    eventually_eq("c has merged what it staged", whole, || cluster.session("c").local());
}

#[test]
fn concurrent_patches_merge_past_the_size_limit_and_stall_nothing() {
    const NINE_MB: i32 = 9 << 20;
    let cluster = three_nodes();
    let [mut a, mut b, mut c] = sessions(&cluster, ["a", "b", "c"]);
    let id = sql_id("1");
    let patch = |field| {
        format!(
            "SELECT ring.patch('docs', {id}, jsonb_build_object('{field}', repeat('{field}', {NINE_MB})))"
        )
    };
    let is_whole =
        format!("doc->>'a' = repeat('a', {NINE_MB}) AND doc->>'b' = repeat('b', {NINE_MB})");
    fill(a.at("all"), 1..=1);

    // c gets both as hints, with a small write queued behind.
    cluster.cut("a", "c");
    cluster.cut("b", "c");
    a.at("one").run(&format!("BEGIN; {}", patch("a")));
    b.at("one").run(&patch("b"));
    a.run("COMMIT");
    let small = fill(a.at("quorum"), 2..=2);

    reconnect(&cluster);
    await_sync(&cluster);
    for node in [&mut a, &mut b, &mut c] {
        assert!(
            node.value::<bool>(&format!(
                "SELECT {is_whole} FROM ring.local('docs') WHERE id = {id}"
            ))
        );
    }
    assert!(c.value::<bool>(&format!("SELECT {is_whole} FROM ring.get('docs', {id}) AS doc")));
    assert!(c.value::<bool>(&format!("SELECT {is_whole} FROM docs WHERE id = {id}")));

    // It may shrink, though not grow.
    assert_sqlstate(c.patch(1, json!({"more": true})), "54000");
    c.run(&format!("SELECT ring.patch('docs', {id}, unset => '{{a, b}}')"));
    let mut expected = small;
    expected.insert(1, json!({"n": 1}));
    assert_settles_on(&cluster, &expected);
}
