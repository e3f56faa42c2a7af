//! The promises, checked from outside on containers: clients record a history while faults strike.
//!
//! - A `fleet` is the containers, each a `node`.
//! - A `schedule` says which faults come when, and the `nemesis` applies them.
//! - The `workload` fills the `history`, `check` judges it, and a `report` shows what went wrong.
//! - `run` is the course of it all, and `compose` tests the example that brings up three nodes.

mod check;
mod compose;
mod fleet;
mod history;
mod nemesis;
mod node;
mod report;
mod run;
mod schedule;
mod workload;

use std::env;
use std::time::Duration;

use run::Plan;

fn image() -> String {
    env::var("PG_RING_IMAGE").expect("use `make test-long` or `make chaos`, which build the image")
}

fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is no number"));
    env::var(name).map_or(default, parse)
}

mod long {
    use super::*;

    #[test]
    fn the_promises_hold_under_every_kind_of_fault() {
        let minutes = setting("PG_RING_CHAOS_MINUTES", 0);
        let plan = Plan {
            seed: setting("PG_RING_CHAOS_SEED", 1),
            nodes: setting("PG_RING_CHAOS_NODES", 3) as usize,
            length: Duration::from_secs(60 * minutes),
            // A node is marked down after five to ten seconds.
            longest_fault: Duration::from_secs(if minutes == 0 { 6 } else { 16 }),
        };
        assert!((3..=12).contains(&plan.nodes), "a run takes 3 to 12 nodes");
        run::run(&image(), &plan);
    }
}
