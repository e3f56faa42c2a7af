//! Plays each scenario on the ordinary table and then on the collection, and reports where they part.

use std::collections::BTreeSet;

use pgrx_tests::Cluster;

use super::script::{self, Step};
use super::side::{Side, Turn};
use crate::support::{add, everywhere, three_nodes};

const MOST_DIFFERENCES: usize = 15;
/// What a scenario may provoke. Any other error on the ordinary table is a slip in its SQL.
const ERRORS: [&str; 7] = ["21000", "22012", "23505", "25P02", "40P01", "55P03", "57014"];

pub struct Tester<'a> {
    heap: Side<'a>,
    ring: Side<'a>,
    played: BTreeSet<Vec<Step>>,
    has_waited: bool,
    differences: Vec<String>,
}

/// Fails unless all that `scenarios` plays comes out alike on both tables.
pub fn assert_alike(scenarios: impl FnOnce(&mut Tester)) {
    let cluster = three_nodes();
    let mut tester = Tester::new(&cluster);
    scenarios(&mut tester);
    let Tester { played, differences, has_waited, .. } = tester;
    let (count, played) = (differences.len(), played.len());
    assert!(count == 0, "{count} of {played} plays differ:\n\n{}", differences.join("\n\n"));
    assert!(has_waited, "no step waited");
    println!("{played} plays are alike");
}

impl<'a> Tester<'a> {
    /// Each node also gets the ordinary table `factors`, which scenarios may lock but not change.
    fn new(cluster: &'a Cluster) -> Self {
        for mut session in everywhere(cluster) {
            session
                .run("CREATE TABLE factors AS SELECT i, 10 * i AS n FROM generate_series(1, 4) i");
        }
        let (played, has_waited, differences) = Default::default();
        Self {
            heap: Side::heap(cluster),
            ring: Side::ring(cluster),
            played,
            has_waited,
            differences,
        }
    }

    pub fn play(&mut self, script: &str) {
        self.compare(script::parse(script));
    }

    pub fn play_in_each_order(&mut self, script: &str) {
        script::orders(&script::parse(script)).into_iter().for_each(|order| self.compare(order));
    }

    /// For each pair: `a` runs the first in a transaction, `b` runs the second, and `a` ends so.
    pub fn play_each_pair(
        &mut self,
        firsts: &[impl AsRef<str>],
        seconds: &[impl AsRef<str>],
        end: &str,
    ) {
        for first in firsts.iter().map(AsRef::as_ref) {
            for second in seconds.iter().map(AsRef::as_ref) {
                self.play(&format!("a: BEGIN; {first}\n b: {second}\n a: {end}"));
            }
        }
    }

    fn compare(&mut self, steps: Vec<Step>) {
        if self.differences.len() >= MOST_DIFFERENCES {
            return;
        }
        let (order, turns) = self.play_on_heap(steps);
        let expected_rows = self.heap.finish();
        // Orders that differ only in steps that had to be put off come to the same.
        if !self.played.insert(order.clone()) {
            return;
        }
        let mut transcript = Vec::new();
        let parts = order.iter().zip(turns).find_map(|(step, expected)| {
            let turn = self.ring.play(step, Some(&expected.waiting));
            transcript.push(step.to_string());
            let is_alike = turn == expected;
            transcript.extend(is_alike.then(|| format!("    both: {turn:?}")));
            (!is_alike).then(|| [expected, turn].map(|it| format!("{it:?}")))
        });
        let rows = self.ring.finish();
        if let Some([heap, ring]) =
            parts.or((rows != expected_rows).then_some([expected_rows, rows]))
        {
            transcript.push(format!("    heap: {heap}\n    ring: {ring}"));
            self.differences.push(transcript.join("\n"));
        }
    }

    /// The steps of a session that waits are put off. Returns the order that this makes.
    fn play_on_heap(&mut self, mut steps: Vec<Step>) -> (Vec<Step>, Vec<Turn>) {
        let (mut order, mut turns) = (Vec::new(), Vec::<Turn>::new());
        while let Some(at) = steps.iter().position(|step| self.heap.can_play(step)) {
            let step = steps.remove(at);
            let turn = self.heap.play(&step, None);
            for code in turn.ended.values().filter_map(|result| result.strip_prefix("error ")) {
                assert!(ERRORS.contains(&code), "{code} on the ordinary table, after {step}");
            }
            self.has_waited |= !turn.waiting.is_empty();
            order.push(step);
            turns.push(turn);
        }
        let has_ended = steps.is_empty() && turns.last().is_some_and(|it| it.waiting.is_empty());
        assert!(has_ended, "the scenario is stuck after {order:#?}");
        (order, turns)
    }
}

#[test]
fn a_step_that_does_not_wait_another_result_and_other_rows_are_each_noticed() {
    let cluster = three_nodes();
    let mut tester = Tester::new(&cluster);
    let weakly = format!("SET LOCAL ring.write_consistency = 'one'; {}", add(1, 1));
    tester.play_each_pair(&[&weakly], &[&weakly], "ROLLBACK");
    tester.play("a: SELECT current_schema");
    tester.play("a: UPDATE docs SET doc['n'] = to_jsonb(current_schema::text) WHERE id = u(1)");

    let [waits, result, rows] = &tester.differences[..] else {
        panic!("{:#?}", tester.differences)
    };
    assert!(waits.contains(r#"heap: Turn { ended: {}, waiting: {"b"} }"#), "{waits}");
    assert!(result.contains(r#"ring: Turn { ended: {"a": "1 [public]"}"#), "{result}");
    assert!(rows.contains(r#"ring: 1|{"n": "public"}"#), "{rows}");
}
