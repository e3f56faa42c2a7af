//! Checks the guarantees. Those about disks are checked during the run, and the others afterwards
//! on its history.

mod bad_histories;
pub mod disks;
pub mod documents;
pub mod fencing;
pub mod ledgers;
pub mod leftovers;
mod levels;
pub mod outbox;
pub mod purges;
mod states;
mod sweeps;
pub mod tables;

use crate::history::{History, Violation};
use crate::world::plan::Plan;

/// Adds what a finished run's history shows to its violations.
pub fn history(plan: &Plan, history: &mut History) {
    let mut found = states::check(history);
    found.extend(levels::check(history));
    found.extend(documents::check(history));
    for (&id, document) in &history.documents {
        let mut broke = |promise, tick, what| {
            found.push(Violation { promise, document: Some(id), tick, what });
        };
        purges::check(plan, document, &mut broke);
        sweeps::check(plan, history, id, &mut broke);
    }
    history.violations.extend(found);
    history.violations.sort_by_key(|violation| violation.tick);
}
