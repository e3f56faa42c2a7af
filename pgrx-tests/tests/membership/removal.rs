//! Dead nodes are removed or replaced, and one that has moved is found again.

use pgrx_tests::{Cluster, Running, Sql, assert_sqlstate, eventually, sqlstate};
use serde_json::json;

use crate::hold::{Hold, Step, add_ballast, lock_copies};
use crate::load::Load;
use crate::support::{
    ABC, LAST_JOB, LEAVE, MEMBERS, assert_placed, await_fenced, servers, split, start, start_with,
    write,
};

#[test]
fn a_removal_waits_while_the_only_up_to_date_replica_is_cut_off() {
    let (cluster, mut expected) = start(servers(5, 5));
    let [mut a, mut d] = ["a", "d"].map(|name| cluster.session(name));
    let is_on_abc = |&id: &_| a.replicas(id).iter().all(|name| ABC.contains(&name.as_str()));
    let id = (1..).find(is_on_abc).unwrap();
    split(&cluster, &["a"], &["c", "d", "e"]);
    expected.extend(write(&mut a, id..=id, "on a and b"));
    cluster.kill("b");

    let removal = cluster.session("d").start("SELECT ring.remove_node('b')");
    d.comes_to_show(MEMBERS, "a, c, d, e");
    assert_sqlstate(d.get(id), "53000");
    d.refuses("SELECT ring.cancel_job(max(id)) FROM ring.jobs", "55000", "cannot be cancelled");
    assert_eq!(d.show(LAST_JOB), "removal|running");
    assert!(!removal.has_ended());

    cluster.heal();
    removal.finish().1.unwrap();
    assert_placed(&cluster, &["a", "c", "d", "e"], 3, &expected);
}

#[test]
fn a_removed_node_is_fenced_and_rejoins_with_its_old_copies_set_aside() {
    let (cluster, expected) = start(servers(4, 4));
    let mut d = cluster.session("d");
    let old_copies = d.show("SELECT count(*) FROM ring.local('docs')");
    cluster.kill("d");

    let load = Load::start(&cluster, &ABC, expected);
    let mut b = cluster.session("b");
    b.run("SELECT ring.remove_node('d')");
    load.await_round();
    let mut expected = load.finish();
    assert_placed(&cluster, &ABC, 3, &expected);
    for id in 100..=140 {
        b.delete(id).unwrap();
        expected.remove(&id);
    }
    b.run("SET ring.tombstone_min_age = 0");
    b.comes_to_show(
        "SELECT ring.purge() = 0 AND NOT bool_or(deleted) FROM ring.local('docs')",
        "t",
    );

    cluster.start_node("d");
    await_fenced(&cluster, "d");
    let mut d = cluster.session("d");
    assert_eq!(d.show("SELECT count(*) FROM ring.local('docs')"), old_copies);
    cluster.join("d", "b").unwrap();
    assert_placed(&cluster, &cluster.names(), 3, &expected);
    let aside = d.show("SELECT oid::regclass FROM pg_class WHERE relname LIKE 'aside%docs'");
    assert_eq!(d.show(&format!("SELECT count(*) FROM {aside}")), old_copies);
    d.run(&format!("DROP TABLE {aside}"));
}

#[test]
fn a_replacement_gets_exactly_the_dead_nodes_share_and_that_node_is_fenced() {
    let (cluster, expected) = start(servers(5, 4));
    let shares = "SELECT share FROM ring.nodes ORDER BY name";
    let before = cluster.client("a").show(shares);
    let held = cluster.session("d").local();
    let mut e = cluster.session("e");
    let replace = cluster.join_call("e", "a", Some("d"));
    e.refuses(&replace, "55000", r#"node "d" is up"#);

    cluster.kill("d");
    e.run(&replace);
    assert_eq!(e.local(), held);
    assert_eq!(e.show(shares), before);
    cluster.start_node("d");
    await_fenced(&cluster, "d");
    assert_placed(&cluster, &["a", "b", "c", "e"], 3, &expected);
}

#[test]
fn a_removal_outlasts_a_crash_of_the_node_that_carries_it_out() {
    let (cluster, mut expected) = start(servers(4, 4));
    add_ballast(&cluster);
    let mut hold = Hold::at(&cluster, Step::Copying);
    cluster.kill("d");
    let removal = cluster.session("a").start("SELECT ring.remove_node('d')");
    hold.await_arrival();
    let mut b = cluster.session("b");
    expected.extend(write(&mut b, 1..=50, "during the removal"));
    cluster.kill("a");
    assert!(removal.finish().1.is_err());
    drop(hold);

    cluster.start_node("a");
    assert_placed(&cluster, &ABC, 3, &expected);
    assert_eq!(b.show(LAST_JOB), "removal|done");
}

#[test]
fn a_cancelled_replacement_leaves_the_dead_node_removed_and_its_share_with_the_others() {
    let (cluster, mut expected) = start(servers(5, 4));
    add_ballast(&cluster);
    let mut hold = Hold::at(&cluster, Step::Copying);
    cluster.kill("d");
    let replacement = cluster.session("e").start(&cluster.join_call("e", "a", Some("d")));
    let job = hold.await_arrival();
    let mut b = cluster.session("b");
    expected.extend(write(&mut b, 1..=50, "during the replacement"));

    assert_eq!(b.show(&format!("SELECT ring.cancel_job({job})")), "t");
    drop(hold);
    assert_sqlstate(replacement.finish().1, "55000");
    let jobs = format!("SELECT kind, state FROM ring.jobs WHERE id >= {job} ORDER BY id");
    b.comes_to_show(&jobs, "join|cancelled, removal|done");
    assert_placed(&cluster, &ABC, 3, &expected);
    await_fenced(&cluster, "e");
}

#[test]
fn a_node_that_has_moved_gets_what_it_missed_at_its_new_address() {
    let (cluster, mut expected) = start(servers(3, 3));
    // Its proxy was its address. The server's own port stands for the new one.
    ["a", "b", "c"].into_iter().for_each(|name| cluster.refuse(name, "c"));
    let [mut a, mut c] = ["a", "c"].map(|name| cluster.session(name));
    expected.extend(write(&mut a, 1..=50, "missed"));

    let port = cluster.server("c").port();
    c.run(&format!("SELECT ring.set_address('host=127.0.0.1 port={port}')"));
    a.comes_to_show(&format!("SELECT name FROM ring.nodes WHERE address ~ 'port={port}'"), "c");
    assert_placed(&cluster, &ABC, 3, &expected);
    a.at("all").put(1, json!({})).unwrap();
}

#[test]
fn a_removal_overtakes_a_join_that_waits_for_the_dead_node() {
    let (cluster, mut expected) = start(servers(5, 4));
    add_ballast(&cluster);
    let mut hold = Hold::at(&cluster, Step::Copying);
    let call = cluster.join_call("e", "b", None);
    let join = cluster.session("e").start(&call);
    let job = hold.await_arrival();
    cluster.kill("a");
    drop(hold);
    let mut impatient = cluster.session("e").impatient();
    eventually("a repeated call gives up on the job", || {
        sqlstate(&impatient.batch_execute(&call)) == Some("40003")
    });

    let mut b = cluster.session("b");
    b.refuses(LEAVE, "53000", r#""a""#);
    expected.extend(write(&mut b, 1..=50, "while the join waits"));
    b.run("SELECT ring.remove_node('a')");
    join.finish().1.unwrap();
    b.comes_to_show(&format!("SELECT state FROM ring.jobs WHERE id = {job}"), "done");
    assert_placed(&cluster, &["b", "c", "d", "e"], 3, &expected);
}

#[test]
fn a_removal_loses_only_what_no_other_node_held() {
    let (cluster, mut expected) = start_with(servers(3, 3), "replicas => 1");
    let lost = cluster.session("c").local();
    cluster.kill("c");
    let mut a = cluster.session("a");
    assert_sqlstate(a.scan(), "53000");
    a.run("SELECT ring.remove_node('c')");
    expected.retain(|id, _| !lost.contains_key(id));
    assert_placed(&cluster, &["a", "b"], 1, &expected);
}

/// Removes d while e is down too, so that its share cannot move, and then tries to remove e.
fn refuse_second_removal(cluster: &Cluster) -> Running {
    ["d", "e"].into_iter().for_each(|name| cluster.kill(name));
    let first = cluster.session("a").start("SELECT ring.remove_node('d')");
    let mut b = cluster.session("b");
    b.comes_to_show(MEMBERS, "a, b, c, e");
    b.refuses("SELECT ring.remove_node('e')", "55000", "ring.force_new_cluster");
    assert_eq!(b.show(MEMBERS), "a, b, c, e");
    first
}

#[test]
fn a_second_removal_that_could_lose_a_write_at_quorum_is_refused() {
    let (cluster, mut expected) = start(servers(5, 5));
    let mut d = cluster.session("d");
    let has_both = |names: Vec<String>| names.contains(&"d".into()) && names.contains(&"e".into());
    let id = (1..).find(|&id| has_both(d.replicas(id))).unwrap();
    split(&cluster, &["d", "e"], &ABC);
    expected.extend(write(&mut d, id..=id, "on d and e"));
    let first = refuse_second_removal(&cluster);

    cluster.heal();
    cluster.start_node("e");
    first.finish().1.unwrap();
    assert_placed(&cluster, &["a", "b", "c", "e"], 3, &expected);
}

#[test]
fn a_forced_cluster_goes_on_without_a_second_node_that_is_gone_for_good() {
    let (cluster, expected) = start(servers(5, 5));
    let first = refuse_second_removal(&cluster);
    cluster.session("b").run("SELECT ring.force_new_cluster('{a,b,c}')");
    // It may have given up on its job before that.
    drop(first.finish());
    assert_placed(&cluster, &ABC, 3, &expected);
}

#[test]
fn a_node_that_another_member_reaches_is_not_removed() {
    let (cluster, expected) = start(servers(3, 3));
    split(&cluster, &["a"], &["c"]);
    cluster.session("a").refuses("SELECT ring.remove_node('c')", "55000", r#"node "c" is up"#);
    cluster.heal();
    cluster.await_contact(&ABC);
    assert_placed(&cluster, &ABC, 3, &expected);
}

#[test]
fn a_replacement_takes_over_the_site_that_it_is_not_given() {
    let site = "dc => 'west', zone => 'w2', weight => 2";
    let (cluster, expected) = start(servers(4, 3).sites(&["dc => 'east'", "dc => 'east'", site]));
    cluster.kill("c");
    let mut d = cluster.session("d");
    d.run(&cluster.join_call("d", "a", Some("c")));
    assert_eq!(d.show("SELECT dc, zone, weight FROM ring.nodes WHERE is_self"), "west|w2|2");
    assert_placed(&cluster, &["a", "b", "d"], 3, &expected);
}

#[test]
fn a_migration_whose_node_was_removed_is_resumed_by_repeating_the_call() {
    let (cluster, _) = start(servers(3, 3));
    let migrate = r#"SELECT ring.migrate('docs', $$doc || '{"v": 2}'$$)"#;
    let locks = ["a", "b"].map(|name| lock_copies(&cluster, name, "docs", "SHARE"));
    let job: i64 = cluster.session("c").value(migrate);
    cluster.kill("c");
    drop(locks);
    let mut a = cluster.session("a");
    a.run("SELECT ring.remove_node('c')");
    a.comes_to_show("SELECT count(*) FROM ring.health WHERE detail ~ 'no longer a member'", "1");

    assert_eq!(a.value::<i64>(migrate), job);
    assert!(a.value::<bool>(&format!("SELECT ring.await_job({job})")));
    assert_eq!(a.show("SELECT count(*) FROM docs WHERE doc ? 'v'"), "180");
}
