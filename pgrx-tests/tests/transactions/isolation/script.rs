//! The steps of a scenario, as written, and the orders in which they can be played.
//!
//! A step is a session's name, a colon and its statements, which may go on in the following lines.
//! A session is named after its node, and `a2` is a second one on `a`.
//!
//! - `b: UPDATE …` is played until it ends or waits for a lock.
//! - `b!: UPDATE …` is played to its end, for a wait that a time-out or a deadlock ends.
//! - `b: \cancel` cancels the step in which `b` waits.

use std::fmt;

pub const SESSIONS: [&str; 4] = ["a", "a2", "b", "c"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    MayWait,
    EndsByItself,
    Cancel,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Step {
    pub session: &'static str,
    pub kind: Kind,
    pub sql: String,
}

impl Step {
    /// None for a line that continues a step.
    fn beginning(line: &str) -> Option<Step> {
        let (label, sql) = line.split_once(": ")?;
        let session = SESSIONS.into_iter().find(|&name| name == label.trim_end_matches('!'))?;
        let kind = match sql {
            r"\cancel" => Kind::Cancel,
            _ if label.ends_with('!') => Kind::EndsByItself,
            _ => Kind::MayWait,
        };
        Some(Step { session, kind, sql: sql.to_owned() })
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.session, self.sql)
    }
}

pub fn parse(script: &str) -> Vec<Step> {
    let mut steps = Vec::<Step>::new();
    for line in script.lines().map(str::trim) {
        match Step::beginning(line) {
            Some(step) => steps.push(step),
            None => steps.last_mut().expect("a script begins with a step").sql.extend([" ", line]),
        }
    }
    steps
}

/// Every order that keeps each session's own steps as they are.
pub fn orders(steps: &[Step]) -> Vec<Vec<Step>> {
    if steps.is_empty() {
        return vec![Vec::new()];
    }
    let next_of = |name| steps.iter().position(|step| step.session == name);
    let beginning_with = |at| {
        let mut rest = steps.to_vec();
        let first = rest.remove(at);
        orders(&rest).into_iter().map(move |order| [vec![first.clone()], order].concat())
    };
    SESSIONS.into_iter().filter_map(next_of).flat_map(beginning_with).collect()
}

#[test]
fn the_orders_are_all_interleavings_of_the_sessions() {
    let text = |order: Vec<Step>| String::from_iter(order.into_iter().map(|step| step.sql));
    let all = orders(&parse("a: 1\n a: 2\n b: x\n b: y")).into_iter().map(text);
    assert_eq!(Vec::from_iter(all), ["12xy", "1x2y", "1xy2", "x12y", "x1y2", "xy12"]);
}
