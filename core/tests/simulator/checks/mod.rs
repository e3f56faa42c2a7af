//! The promises. Those about disks are checked as the run goes, and the others on its history.

pub mod disks;
mod documents;
mod states;

use crate::history::History;

/// Adds what a finished run's history shows to its violations.
pub fn history(history: &mut History) {
    let found = [states::check(history), documents::check(history)];
    history.violations.extend(found.into_iter().flatten());
    history.violations.sort_by_key(|violation| violation.tick);
}
