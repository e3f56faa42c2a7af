//! Each consistency level needs exactly its number of replicas.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::thread;

use pgrx_tests::{Cluster, Id, Session, assert_sqlstate, sql_id, sqlstate};
use serde_json::json;

use crate::support::{
    assert_settles_on, await_sync, documents, fill, nodes, reconnect, sessions, three_nodes,
};

const LEVELS: [&str; 6] = ["any", "one", "two", "three", "quorum", "all"];

fn needed(level: &str, copies: usize) -> usize {
    match level {
        "any" => 0,
        "one" => 1,
        "two" => 2,
        "three" => 3,
        "quorum" => copies / 2 + 1,
        _ => copies,
    }
}

/// A collection, seen through node a.
struct Probe {
    session: Session,
    copies: usize,
    /// A document for each set of replicas that there is.
    samples: BTreeMap<Vec<String>, Id>,
}

impl Probe {
    fn new(cluster: &Cluster, copies: usize) -> Self {
        let collection = format!("copies_{copies}");
        cluster.create_collection(&collection, copies);
        let mut session = cluster.session("a").on(&collection);
        let query = format!(
            "SELECT ARRAY(SELECT unnest(ring.replicas('{collection}', {})) ORDER BY 1), min(n)
             FROM generate_series(1, 2000) AS n GROUP BY 1",
            sql_id("n")
        );
        let rows = session.query(&query, &[]).unwrap();
        let samples: BTreeMap<_, _> =
            rows.iter().map(|row| (row.get(0), row.get::<_, i32>(1) as Id)).collect();
        for &id in samples.values() {
            session.at("all").put(id, json!({})).unwrap();
        }
        Self { session, copies, samples }
    }

    fn check(&mut self, up: &[&str]) {
        // Documents differ only in how many replicas they have left, and whether a is one.
        let case = |(replicas, &id): (&Vec<String>, &Id)| {
            let left = replicas.iter().filter(|name| up.contains(&name.as_str())).count();
            ((left, replicas.contains(&"a".to_owned())), id)
        };
        let cases: BTreeMap<_, _> = self.samples.iter().map(case).collect();
        let fewest_left = cases.keys().map(|&(left, _)| left).min().unwrap();

        for level in LEVELS {
            let (session, needed) = (self.session.at(level), needed(level, self.copies));
            for (&(left, here), &id) in &cases {
                let case = format!("{level}, {left} of {} left, a among them: {here}", self.copies);
                expect(session.put(id, json!({"level": level})), left >= needed, &case);
                // Even at `any`, a patch has to find its document.
                expect(session.patch(id, json!({"up": up})), left >= needed.max(1), &case);
                if level != "any" {
                    expect(session.get(id).map(Option::unwrap), left >= needed, &case);
                }
            }
            if level != "any" {
                let scan = session.scan().map(|rows| assert_eq!(rows.len(), self.samples.len()));
                expect(scan, fewest_left >= needed, &format!("a scan at {level} with {up:?} up"));
            }
        }
    }

    fn assert_only_replicas_hold_copies(&mut self, cluster: &Cluster) {
        let latest = self.session.at("all").scan().unwrap();
        for name in cluster.names() {
            let held = self.samples.iter().filter(|(replicas, _)| replicas.contains(&name.into()));
            let expected = held.map(|(_, id)| (*id, latest[id].clone())).collect();
            let collection = format!("copies_{}", self.copies);
            assert_eq!(cluster.session(name).on(&collection).local(), expected, "on {name}");
        }
    }
}

#[track_caller]
fn expect<T: Debug>(result: Result<T, postgres::Error>, succeeds: bool, case: &str) {
    let as_expected = if succeeds { result.is_ok() } else { sqlstate(&result) == Some("53000") };
    assert!(as_expected, "{case}: {result:?}");
}

#[test]
fn each_level_needs_exactly_its_number_of_replicas() {
    let cluster = nodes(5).start();
    let mut probes: Vec<_> = (1..=5).map(|copies| Probe::new(&cluster, copies)).collect();

    let names = cluster.names();
    for count in (1..=names.len()).rev() {
        if let Some(name) = names.get(count) {
            cluster.kill(name);
        }
        // Side by side, since each refusal waits for the next attempt to dial.
        thread::scope(|scope| {
            for probe in &mut probes {
                scope.spawn(|| probe.check(&names[..count]));
            }
        });
    }

    names[1..].iter().for_each(|name| cluster.start_node(name));
    cluster.await_contact(&names);
    await_sync(&cluster);
    probes.iter_mut().for_each(|probe| probe.assert_only_replicas_hold_copies(&cluster));
}

#[test]
fn a_write_keeps_the_level_of_its_statement() {
    let cluster = three_nodes();
    let mut a = cluster.session("a");
    cluster.kill("b");
    cluster.kill("c");

    a.at("one").run("BEGIN");
    let kept = fill(&mut a, 1..=1);
    a.at("all").run("COMMIT");

    // Neither a later setting nor a weaker write to the same document lowers it.
    a.at("quorum").run("BEGIN");
    // A generated id needs no lock, so only the commit can find that the level is not met.
    let new = a.put_new(json!({})).unwrap();
    a.at("any").put(new, json!({"weaker": true})).unwrap();
    assert_sqlstate(a.batch_execute("COMMIT"), "53000");

    // A write that was rolled back takes its level with it.
    a.at("one").run("BEGIN");
    fill(&mut a, 1..=1);
    a.run("SAVEPOINT weak");
    a.at("all").put_new(json!({})).unwrap();
    a.run("ROLLBACK TO weak; COMMIT");

    cluster.start_node("b");
    cluster.start_node("c");
    assert_settles_on(&cluster, &kept);
}

#[test]
fn both_sides_of_a_partition_write_at_one_and_then_agree() {
    let cluster = three_nodes();
    let [mut a, mut c] = sessions(&cluster, ["a", "c"]);
    fill(a.at("all"), 1..=3);

    cluster.isolate("c");
    a.at("one").patch(1, json!({"a": true})).unwrap();
    c.at("one").patch(1, json!({"c": true})).unwrap();
    a.put(2, json!({"earlier": true})).unwrap();
    c.put(2, json!({"later": true})).unwrap();
    // A later patch revives nothing.
    a.delete(3).unwrap();
    c.patch(3, json!({"c": true})).unwrap();

    reconnect(&cluster);
    let expected =
        documents([(1, json!({"n": 1, "a": true, "c": true})), (2, json!({"later": true}))]);
    assert_settles_on(&cluster, &expected);
}
