//! Operations count exactly once, wherever they were made and however they travel.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use pgrx_tests::{Cluster, Fault, Session, Sql, eventually, sqlstate};
use postgres::Error;

use crate::support::*;

const WRITES_PER_NODE: usize = 1000;
/// Each is a node to kill, and then a node to cut off.
const ROUNDS: [(&str, Fault, &str); 4] = [
    ("b", Fault::Isolated, "a"),
    ("a", Fault::RepliesLost, "c"),
    ("c", Fault::CutOutbound, "b"),
    ("a", Fault::Isolated, "c"),
];

/// Each write adds a number of its own both to a counter and to a set. So the set says which writes
/// took effect, and the counter must be its sum.
#[derive(Default)]
struct Writes {
    last_number: AtomicU64,
    /// How many each node is to make. It rises with each fault, so that none meets idle clients.
    quota: AtomicUsize,
    acknowledged: Mutex<BTreeMap<String, Vec<u64>>>,
    in_doubt: Mutex<BTreeSet<u64>>,
}

impl Writes {
    fn made_on(&self, node: &str) -> usize {
        self.acknowledged.lock().unwrap().get(node).map_or(0, Vec::len)
    }

    fn make(&self, node: &str, session: &mut Session) -> Result<(), Error> {
        if self.made_on(node) >= self.quota.load(SeqCst) {
            thread::sleep(Duration::from_millis(5));
            return Ok(());
        }
        let number = self.last_number.fetch_add(1, SeqCst) + 1;
        let text = number.to_string();
        let calls = [increment(1, "sum", &text), on_array("set_add", "numbers", &text)];
        let result = session.batch_execute(&calls.join("; "));
        if result.is_ok() {
            self.acknowledged.lock().unwrap().entry(node.into()).or_default().push(number);
        } else if sqlstate(&result) != Some("53000") {
            self.in_doubt.lock().unwrap().insert(number);
        }
        result
    }

    #[track_caller]
    fn await_count(&self, node: &str, count: usize) {
        eventually(&format!("{node} has made {count}"), || self.made_on(node) >= count);
    }
}

/// Empties the set, since every write takes longer as that grows.
fn take_numbers(cluster: &Cluster) -> Vec<u64> {
    let mut a = cluster.session("a");
    let doc = a.local().remove(&1).unwrap();
    assert!(everywhere(cluster).all(|mut it| it.local()[&1] == doc), "the replicas differ");
    cluster.await_contact(&cluster.names());
    a.at("all").unset(1, "numbers").unwrap();
    serde_json::from_value(doc["numbers"].clone()).unwrap()
}

#[test]
fn every_acknowledged_operation_counts_once_through_partitions_and_crashes() {
    let plan = tended(3).setting("ring.write_consistency", "one");
    let cluster = start(plan, &["docs"]);
    let (names, writes) = (cluster.names(), Writes::default());
    cluster.session("a").at("all").run(&put(1, "{}"));

    let write_through = |fault, victim| {
        let share = WRITES_PER_NODE / (2 * ROUNDS.len());
        let before = writes.quota.fetch_add(share, SeqCst);
        writes.await_count(victim, before + share / 5);
        cluster.with_fault(fault, victim, || {
            let running = names.iter().filter(|&&it| it != victim || fault != Fault::Killed);
            running.for_each(|node| writes.await_count(node, before + share));
        });
    };
    let (unfolded, mut numbers) = (unfolded(&mut cluster.session("a")), Vec::new());
    let write = |node: &str, session: &mut Session| writes.make(node, session);
    cluster.with_clients(&names, write, || {
        for (killed, cut, cut_off) in ROUNDS {
            write_through(Fault::Killed, killed);
            write_through(cut, cut_off);
            await_on_each_node(&cluster, &unfolded, "0|0");
            numbers.extend(take_numbers(&cluster));
        }
    });

    let acknowledged = writes.acknowledged.into_inner().unwrap();
    assert_eq!(Vec::from_iter(acknowledged.values().map(Vec::len)), [WRITES_PER_NODE; 3]);
    let sum = numbers.iter().sum::<u64>();
    assert_on_each_node(&cluster, &own_copy(1), &format!(r#"{{"sum": {sum}}}"#));

    let in_doubt = writes.in_doubt.into_inner().unwrap();
    assert_eq!(BTreeSet::from_iter(&numbers).len(), numbers.len(), "a number came twice");
    let certain = numbers.into_iter().filter(|number| !in_doubt.contains(number));
    let expected = BTreeSet::from_iter(acknowledged.into_values().flatten());
    assert_eq!(Vec::from_iter(&BTreeSet::from_iter(certain) ^ &expected), [0; 0]);
}

#[test]
fn a_put_wipes_out_the_increments_before_it_but_not_one_made_later_in_ignorance() {
    let (cluster, mut a) = holding(3, r#"{"n": 100}"#);
    isolate_all(&cluster);
    a.at("one").run(&increment(1, "n", "5"));
    cluster.session("b").at("one").run(&put(1, r#"{"n": 0}"#));
    a.run(&increment(1, "n", "1"));
    assert_eq!(a.show(&get(1)), r#"{"n": 106}"#);

    cluster.heal();
    await_on_each_node(&cluster, &own_copy(1), r#"{"n": 1}"#);
}

#[test]
fn operations_from_both_sides_of_a_partition_apply_in_the_order_of_their_stamps() {
    let (cluster, mut a) = holding(3, r#"{"set": ["old"]}"#);
    let mut b = cluster.session("b");
    isolate_all(&cluster);
    let sides = [a.at("one"), b.at("one")];
    for (side, call) in [
        (0, on_array("list_append", "list", "1")),
        (1, on_array("list_append", "list", "2")),
        (0, on_array("list_append", "list", "1")),
        (0, on_array("set_add", "set", r#""z""#)),
        (1, on_array("set_add", "set", r#""removed""#)),
        (1, on_array("set_remove", "set", r#""old""#)),
        (0, on_array("set_remove", "set", r#""removed""#)),
        (1, on_array("set_add", "set", r#""z""#)),
        (0, on_array("set_add", "set", r#""old""#)),
        // Each is right where it is made. The later one meets a value of another type.
        (0, increment(1, "mixed", "7")),
        (1, on_array("set_add", "mixed", "true")),
    ] {
        sides[side].run(&call);
    }

    cluster.heal();
    let merged = r#"{"set": ["z", "old"], "list": [1, 2, 1], "mixed": 7}"#;
    await_on_each_node(&cluster, &own_copy(1), merged);
    fold(&cluster, &mut a);
    assert_on_each_node(&cluster, &own_copy(1), merged);
}

#[test]
fn operations_work_at_every_level_through_replicas_and_other_nodes() {
    let (cluster, mut a) = holding(4, "{}");
    let levels = "any one two three quorum local_one local_quorum each_quorum all".split(' ');
    let mut made = Vec::new();
    for mut session in everywhere(&cluster) {
        for level in levels.clone() {
            let number = made.len().to_string();
            session.at(level).run(&increment(1, "n", "1"));
            session.run(&on_array("set_add", "set", &number));
            session.run(&on_array("list_append", "list", &number));
            session.run(&on_array("set_remove", "set", "0"));
            made.push(made.len());
        }
    }
    await_sync(&mut a);
    let expected = format!(r#"{{"n": 36, "set": {:?}, "list": {made:?}}}|3"#, &made[1..]);
    assert_eq!(a.show("SELECT doc, count(*) FROM ring.copies('docs', u(1)) GROUP BY 1"), expected);
}

#[test]
fn a_node_that_missed_thousands_of_increments_reads_and_holds_their_sum() {
    let (cluster, mut a) = holding(3, "{}");
    count_up(a.at("all"), 1, 100);
    cluster.kill("c");
    count_up(a.at("one"), 1, 1500);
    count_up(cluster.session("b").at("one"), 1, 1500);
    a.comes_to_show(&own_copy(1), r#"{"n": 3100}"#);
    assert_ne!(a.show(ARCHIVED), "0");

    // No hint reaches c before its own read has to repair it.
    cluster.refuse("a", "c");
    cluster.refuse("b", "c");
    cluster.start_node("c");
    let mut c = cluster.session("c");
    c.at("one").run(&increment(1, "n", "0.5"));
    assert_eq!(c.show(&get(1)), r#"{"n": 100.5}"#);
    // A read may pass over a replica that is this far behind, and so miss a write at `one` that only it has.
    for name in ["a", "b"] {
        cluster.session(name).comes_to_show(&own_copy(1), r#"{"n": 3100.5}"#);
    }
    assert_eq!(c.at("quorum").show(&get(1)), r#"{"n": 3100.5}"#);

    cluster.heal();
    await_sync(&mut a);
    assert_on_each_node(&cluster, &own_copy(1), r#"{"n": 3100.5}"#);
}
