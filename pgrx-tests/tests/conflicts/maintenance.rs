//! What folds, joins, migrations, sweeps and drops do with operations and votes.

use pgrx_tests::{Cluster, Session, Sql, eventually};

use crate::support::*;

/// Document 1 has archived increments on every node, and document 2 has votes, which only
/// feature level 1 makes.
fn leave_side_state(cluster: &Cluster, a: &mut Session) {
    a.at("all").run(&put(1, "{}"));
    count_up(a, 1, 50);
    a.run(&put_if(2, "{}", "NULL"));
    assert_on_each_node(cluster, ARCHIVED, "1");
    // Its own vote goes through its maintenance worker, and the others can decide without it.
    let votes = votes(a);
    a.comes_to_show(&votes, "1");
}

fn count_votes(session: &mut Session) -> String {
    let votes = votes(session);
    session.show(&votes)
}

#[test]
fn a_fold_waits_for_every_node_and_changes_the_version_but_not_the_value() {
    let (cluster, mut a) = holding(3, "{}");
    count_up(&mut a, 1, 50);
    let version = a.show(&format!("SELECT quote_literal({})", current(1)));
    cluster.kill("c");
    a.refuses("SELECT ring.purge('docs')", "53000", r#""c""#);
    let unfolded = unfolded(&mut a);
    assert_eq!(a.show(&unfolded), "1|1");

    cluster.start_node("c");
    cluster.await_contact(&cluster.names());
    fold(&cluster, &mut a);
    assert_on_each_node(&cluster, &own_copy(1), r#"{"n": 50}"#);
    a.refuses(&put_if(1, "{}", &version), "40001", "expected version");
}

#[test]
fn a_put_or_a_purged_delete_leaves_no_increments_and_no_votes() {
    let (cluster, _level, mut a) = holding_at_level_1(3, "{}");
    leave_side_state(&cluster, &mut a);
    a.run(&put(1, "{}"));
    assert_on_each_node(&cluster, &unfolded(&mut a), "0|0");

    count_up(&mut a, 1, 50);
    a.run("DELETE FROM docs");
    eventually("the tombstones are purged", || {
        a.run("SELECT ring.purge('docs')");
        a.show("SELECT count(*) FROM ring.local('docs')") == "0"
    });
    assert_on_each_node(&cluster, ARCHIVED, "0");
    assert_on_each_node(&cluster, &votes(&mut a), "0");
    // The last winner must not be taken for one that was never written.
    a.run(&put_if(2, r#"{"new": true}"#, "NULL"));
    assert_eq!(a.show("SELECT doc FROM docs"), r#"{"new": true}"#);
}

#[test]
fn truncate_and_drop_leave_no_increments_and_no_votes() {
    let (cluster, _level, mut a) = holding_at_level_1(2, "{}");
    leave_side_state(&cluster, &mut a);
    a.run("TRUNCATE docs");
    await_on_each_node(&cluster, ARCHIVED, "0");
    assert_eq!(count_votes(&mut a), "0");

    leave_side_state(&cluster, &mut a);
    a.run("SELECT ring.drop_collection('docs')");
    await_on_each_node(&cluster, ARCHIVED, "0");
    let heaps = "SELECT tablename FROM pg_tables WHERE tablename LIKE 'copies%'";
    await_on_each_node(&cluster, heaps, "");
}

#[test]
fn a_join_moves_counters_with_their_archived_increments() {
    const COUNTERS: u32 = 12;
    let cluster = start(untended(2).joined(1), &["docs, replicas => 1"]);
    let mut a = cluster.session("a");
    for id in 1..=COUNTERS {
        a.run(&put(id, "{}"));
        count_up(&mut a, id, 75);
    }
    cluster.join("b", "a").unwrap();
    a.comes_to_show("SELECT id FROM ring.jobs WHERE state = 'running'", "");

    let mut held = 0;
    for mut session in everywhere(&cluster) {
        let counters = session.local().len();
        assert_ne!(counters, 0);
        assert_eq!(session.show(ARCHIVED), (2 * counters).to_string());
        held += counters;
    }
    assert_eq!(held, COUNTERS as usize);
    a.run("SELECT ring.increment('docs', id, 'n') FROM docs");
    fold(&cluster, &mut a);
    assert_eq!(a.show("SELECT doc, count(*) FROM docs GROUP BY 1"), r#"{"n": 76}|12"#);
}

#[test]
fn a_migration_rewrites_the_value_that_pending_operations_give() {
    let (cluster, mut a) = holding(3, r#"{"n": 1}"#);
    count_up(&mut a, 1, 50);
    a.run(&[on_array("set_add", "old", "1"), increment(1, "untouched", "1")].join("; "));
    let expression =
        "doc - 'old' || jsonb_build_object('n', (doc->>'n')::int * 2, 'new', doc->'old')";
    let job = a.show(&format!("SELECT ring.migrate('docs', $${expression}$$)"));
    let status = format!(
        "SELECT CASE state WHEN 'done' THEN state ELSE detail END FROM ring.jobs WHERE id = {job}"
    );
    a.comes_to_show(&status, "done");
    assert_eq!(a.show(&get(1)), r#"{"n": 102, "new": [1], "untouched": 1}"#);

    a.run(&increment(1, "n", "1"));
    fold(&cluster, &mut a);
    assert_on_each_node(&cluster, &own_copy(1), r#"{"n": 103, "new": [1], "untouched": 1}"#);
}

#[test]
fn the_sweeper_pulls_an_element_that_set_add_brought_once_that_is_folded() {
    let cluster = start(untended(1), &["docs", "tags, key => '{name}'"]);
    let mut a = cluster.session("a");
    a.run(r#"INSERT INTO tags (doc) VALUES ('{"name": "gone"}'), ('{"name": "kept"}')"#);
    a.run("SELECT ring.add_reference('docs', 'tags[]', 'tags', 'pull', grace => '0')");
    a.run(&put(1, "{}"));
    for tag in [r#""gone""#, r#""kept""#] {
        a.run(&on_array("set_add", "tags", tag));
    }
    a.run("DELETE FROM tags WHERE doc->>'name' = 'gone'");
    begin_tending(&cluster);
    a.comes_to_show(&get(1), r#"{"tags": ["kept"]}"#);
}
