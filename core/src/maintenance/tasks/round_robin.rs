//! Chooses the collections that a recurring task looks at in each turn, so that an idle node's work
//! does not grow with their number. The purge, fold and sweep tasks of `schedule` use it.
//!
//! Collections that were written on this node, or had work left, are in every turn. The others come
//! a few at a time, and none may be skipped for good, since documents also expire, and are written
//! where this node is no replica.

use std::collections::BTreeSet;

use crate::cluster::state::CollectionId;
use crate::ports::host::{Host, Instant};
use crate::ports::task_store::TaskStore;

const QUIET_PER_TURN: usize = 32;
/// How many more turns a write keeps its collection due. The write may not have committed by the
/// first turn, and its votes are purged a turn before the document.
const TURNS_AFTER_WRITE: u32 = 2;

#[derive(Default)]
pub struct RoundRobin {
    next_quiet: usize,
    /// The start of the last turn that finished.
    since: Instant,
    began: Instant,
    unfinished: BTreeSet<CollectionId>,
}

impl RoundRobin {
    /// The collections due in this turn, in the order of `all`. `written_at` has the meaning of
    /// [`TaskStore::written_at`].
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

    /// Records a turn that succeeded. Skip this after a failure, so that the collections that were
    /// written stay due.
    pub fn end_turn(&mut self, unfinished: BTreeSet<CollectionId>) {
        (self.since, self.unfinished) = (self.began, unfinished);
    }
}
