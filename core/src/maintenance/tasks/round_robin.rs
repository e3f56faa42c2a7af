//! Which collections a recurring task looks at in each turn, so that an idle node's work does not
//! grow with their number.
//!
//! Those that were written on this node, or that had work left, come every time. The others come a few
//! at a time, since documents also expire, and are written where this node is no replica.

use std::collections::BTreeSet;

use crate::cluster::state::CollectionId;
use crate::ports::host::{Host, Instant};
use crate::ports::task_store::TaskStore;

const QUIET_PER_TURN: usize = 32;
/// A write may not have committed by the first turn, and its votes are purged a turn before it.
const TURNS_AFTER_WRITE: u32 = 2;

#[derive(Default)]
pub struct RoundRobin {
    next_quiet: usize,
    /// When the last turn that was finished began.
    since: Instant,
    began: Instant,
    unfinished: BTreeSet<CollectionId>,
}

impl RoundRobin {
    /// Keeps the order of `all`. `written_at` is as [`TaskStore::written_at`].
    pub fn begin_turn(
        &mut self,
        host: &impl Host,
        task_store: &impl TaskStore,
        all: &[CollectionId],
        written_at: impl Fn(CollectionId) -> Option<Instant>,
    ) -> Vec<CollectionId> {
        let since = self.since.saturating_sub(task_store.policy().interval * TURNS_AFTER_WRITE);
        let first = self.next_quiet % all.len().max(1);
        (self.began, self.next_quiet) = (host.now(), first + QUIET_PER_TURN);
        let is_due = |&(at, &id): &(usize, &CollectionId)| {
            (at + all.len() - first) % all.len() < QUIET_PER_TURN
                || self.unfinished.contains(&id)
                || written_at(id).is_some_and(|time| time >= since)
        };
        all.iter().enumerate().filter(is_due).map(|(_, &id)| id).collect()
    }

    /// Not for a turn that failed, whose written collections then come again.
    pub fn end_turn(&mut self, unfinished: BTreeSet<CollectionId>) {
        (self.since, self.unfinished) = (self.began, unfinished);
    }
}
