//! How long after the grace period a deleted parent's children are gone, with nobody calling anything.

use std::thread;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use pgrx_tests::{Session, eventually_within};

use super::Figures;
use super::collection::{CHILDREN, Collection, GRACE, INTERVAL, parent_id};
use crate::report::median;
use crate::ring::PATIENCE;

/// After a sweep, the sweeper soon takes one more turn, and only then rests for a whole interval.
const EXTRA_TURN: Duration = Duration::from_secs(1);

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Parents that are deleted, one after another.
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    pub parents: u16,
}

pub fn measure(docs: &mut Collection, options: &Options) -> Figures {
    docs.announce("sweep");
    // Waking begins a turn, which gives the first delete a known place in the interval too.
    docs.rest();
    thread::sleep(INTERVAL);
    docs.wake();
    let mut delays = Vec::new();
    for turn in 0..options.parents {
        // The wait for the sweeper's next turn is most of the delay, so the deletes are spread
        // evenly over the interval.
        let place = (f64::from(turn) + 0.5) / f64::from(options.parents);
        thread::sleep(EXTRA_TURN + INTERVAL.mul_f64(place));
        delays.push(delete_parent(docs).as_secs_f64());
    }
    docs.announce(&format!("seconds after the grace period, by parent: {delays:.2?}"));

    docs.check();
    let orphans = format!(
        "SELECT count(*) FROM docs WHERE doc->>'parent' < '{}'",
        parent_id(docs.parents.start)
    );
    assert_eq!(docs.session(0).value::<i64>(&orphans), 0, "children of deleted parents");
    vec![
        ("sweep of 1,000 children, median s after grace", median(delays.iter().copied())),
        ("  longest", delays.into_iter().fold(0.0, f64::max)),
    ]
}

/// Returns the time from the end of the grace period until no node has a child of it.
fn delete_parent(docs: &mut Collection) -> Duration {
    let parent = parent_id(docs.parents.next().expect("a parent to delete"));
    docs.expected -= i64::from(CHILDREN);
    let swept = i64::from(docs.size) - docs.expected;
    let mut sessions: Vec<Session> = docs.sessions().collect();
    let mut deleter = docs.session(0).on("parents");

    let end_of_grace = Instant::now() + GRACE;
    deleter.delete(parent.as_u128()).expect("delete a parent");
    for session in &mut sessions {
        eventually_within(PATIENCE, "the children are swept", || docs.tombstones(session) >= swept);
    }
    Instant::now().checked_duration_since(end_of_grace).expect("no sweep within the grace period")
}
