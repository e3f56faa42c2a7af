//! Data centres, zones and weights.

use pgrx_tests::{Cluster, Documents, Sql, Timer, assert_sqlstate, sql_id};
use serde_json::json;

use crate::load::Load;
use crate::support::{
    LEAVE, assert_placed, assert_reads, forget_hints, servers, split, start, start_with, write,
};

const EAST: [&str; 2] = ["a", "b"];
const WEST: [&str; 2] = ["c", "d"];

fn two_data_centres(copies: &str) -> (Cluster, Documents) {
    let [east, west] = ["dc => 'east'", "dc => 'west'"];
    start_with(
        servers(4, 4).sites(&[east, east, west, west]),
        &format!("dc_replicas => '{copies}'"),
    )
}

/// A query for the distinct ways in which documents' copies lie over this column of `ring.nodes`.
fn spreads(column: &str) -> String {
    format!(
        "WITH nodes AS MATERIALIZED (SELECT * FROM ring.nodes)
         SELECT DISTINCT (SELECT string_agg({column}, ' ' ORDER BY {column}) FROM nodes
                          WHERE name = ANY (ring.replicas('docs', {})))
         FROM generate_series(1, 500) n",
        sql_id("n")
    )
}

/// East and west have one copy each. Returns the documents that this writes.
#[track_caller]
fn assert_reads_stay_on_their_side(cluster: &Cluster) -> Documents {
    // The two copies differ, so an answer shows where it came from.
    let mut a = cluster.session("a");
    split(cluster, &EAST, &WEST);
    let written = write(a.at("one"), 1..=180, "east");
    forget_hints(&mut a);
    cluster.heal();
    cluster.await_contact(&cluster.names());
    for (name, near) in [("b", "east"), ("d", "first")] {
        let mut node = cluster.session(name);
        let elsewhere: Vec<_> =
            (1..=180).filter(|&id| !node.replicas(id).contains(&name.into())).collect();
        // Or the far replica would rightly be asked too, whenever the near one is slow.
        node.at("one").run(&Timer::Hedge.scale(1000.0));
        assert!(!elsewhere.is_empty());
        for id in elsewhere {
            assert_eq!(node.get(id).unwrap().unwrap()["text"], near, "document {id} on {name}");
        }
    }
    written
}

#[test]
fn data_centres_that_are_cut_apart_both_go_on_and_agree_after_healing() {
    let (cluster, before) = two_data_centres(r#"{"east": 2, "west": 2}"#);
    for (east, west) in EAST.into_iter().flat_map(|east| WEST.map(|west| (east, west))) {
        cluster.cut(east, west);
        cluster.cut(west, east);
    }
    let mut expected = before.clone();
    for (side, ids, deleted) in [(EAST, 1..=20, 50), (WEST, 21..=40, 51)] {
        let [mut writer, mut reader] = side.map(|name| cluster.session(name));
        let written = write(writer.at("local_quorum"), ids, side[0]);
        writer.delete(deleted).unwrap();
        writer.patch(60, json!({side[0]: true})).unwrap();
        let mut here = before.clone();
        for documents in [&mut here, &mut expected] {
            documents.extend(written.clone());
            documents.remove(&deleted);
            documents.get_mut(&60).unwrap()[side[0]] = json!(true);
        }
        assert_reads(reader.at("local_quorum"), &here);
        assert_reads(reader.at("local_one"), &here);

        let mut reader = reader.impatient();
        for level in ["each_quorum", "quorum"] {
            assert_sqlstate(reader.at(level).get(1), "53000");
            assert_sqlstate(reader.put(70, json!({"refused": true})), "53000");
        }
    }
    cluster.lose_held_traffic();
    cluster.heal();
    cluster.await_contact(&cluster.names());
    assert_placed(&cluster, &cluster.names(), 4, &expected);
    cluster.session("a").at("each_quorum").put(1, json!({"everywhere": true})).unwrap();
    split(&cluster, &EAST, &WEST);
    let read = cluster.session("d").at("local_quorum").get(1).unwrap();
    assert_eq!(read, Some(json!({"everywhere": true})));
}

#[test]
fn copies_are_counted_per_data_centre_and_reads_prefer_the_near_one() {
    let (cluster, mut expected) = two_data_centres(r#"{"east": 1, "west": 1}"#);
    let mut a = cluster.session("a");
    assert_eq!(a.show(&spreads("dc")), "east west");
    assert_eq!(
        a.show("SELECT replicas, dc_replicas FROM ring.collections"),
        r#"2|{"east": 1, "west": 1}"#
    );

    expected.extend(assert_reads_stay_on_their_side(&cluster));

    a.run(r#"SELECT ring.alter_collection('docs', dc_replicas => '{"west": 2}')"#);
    assert_eq!(a.show(&spreads("dc")), "west west");
    assert_placed(&cluster, &cluster.names(), 2, &expected);
    assert_sqlstate(a.at("local_quorum").get(1), "53000");
    assert_sqlstate(a.put(1, json!({})), "53000");

    a.run("SELECT ring.alter_collection('docs', replicas => 2)");
    assert_eq!(a.show(&spreads("dc")), "east west");
    assert_placed(&cluster, &cluster.names(), 2, &expected);
}

#[test]
fn reads_prefer_a_replica_of_the_same_zone() {
    let [east, west] = ["zone => 'east'", "zone => 'west'"];
    let (cluster, _) = start_with(servers(4, 4).sites(&[east, east, west, west]), "replicas => 2");
    assert_eq!(cluster.session("a").show(&spreads("zone")), "east west");
    assert_reads_stay_on_their_side(&cluster);
}

#[test]
fn quorum_outlasts_the_loss_of_a_whole_zone_of_three() {
    let [x, y, z] = ["zone => 'x'", "zone => 'y'", "zone => 'z'"];
    let (cluster, expected) = start(servers(5, 5).sites(&[x, x, y, y, z]));
    assert_eq!(cluster.session("e").show(&spreads("zone")), "x y z");
    let load = Load::start(&cluster, &["c", "d", "e"], expected);
    load.await_round();
    ["a", "b"].into_iter().for_each(|name| cluster.kill(name));
    load.await_round();
    let expected = load.finish();
    assert_reads(&mut cluster.session("e"), &expected);
    ["a", "b"].into_iter().for_each(|name| cluster.start_node(name));
    assert_placed(&cluster, &cluster.names(), 3, &expected);
}

#[test]
fn a_nodes_share_follows_its_weight() {
    let plan = servers(3, 2).sites(&["weight => 0.5", "weight => 1.5", "weight => 3"]);
    let (cluster, mut expected) = start_with(plan, "replicas => 1");
    let mut a = cluster.session("a");
    expected.extend(write(&mut a, 201..=2020, "more"));
    cluster.join("c", "a").unwrap();
    assert_placed(&cluster, &cluster.names(), 1, &expected);
    let shares = "SELECT weight, round(share::numeric, 1) FROM ring.nodes ORDER BY name";
    assert_eq!(a.show(shares), "0.5|0.1, 1.5|0.3, 3|0.6");
    for (name, fair) in [("a", 200), ("b", 600), ("c", 1200)] {
        let held = cluster.session(name).local().len();
        assert!(held.abs_diff(fair) < 100, "{name} holds {held} documents");
    }
}

#[test]
fn the_last_node_of_the_only_data_centre_with_copies_does_not_take_them_away() {
    let plan = servers(3, 3).sites(&["dc => 'east'", "dc => 'east'", "dc => 'west'"]);
    let (cluster, expected) = start_with(plan, r#"dc_replicas => '{"west": 1}'"#);
    let mut c = cluster.session("c");
    assert_eq!(c.local(), expected);
    c.run(LEAVE);
    assert_placed(&cluster, &EAST, 1, &expected);

    cluster.join("c", "a").unwrap();
    assert_placed(&cluster, &cluster.names(), 1, &expected);
    assert_eq!(c.local(), expected);
}
