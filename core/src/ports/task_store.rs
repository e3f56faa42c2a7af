//! A node's tables as its maintenance tasks see them: each call is a transaction of its own.
//!
//! The tasks in `maintenance` and `control::incarnation` use it. They take turns in one process, so
//! a transaction left open across a wait would hold up all of them.

use std::pin::Pin;
use std::time::Duration;

use super::host::Instant;
use super::leases::LeaseMemory;
use super::outbox::OutboxTables;
use super::trust::Trust;
use crate::cluster::state::CollectionId;
use crate::document::version::NodeId;
use crate::protocol::copies::Write;
use crate::protocol::incarnation::IncarnationCounter;
use crate::protocol::outbox::DroppedHints;
use crate::protocol::paxos::Ballot;
use crate::protocol::report::{MoveProgress, TaskKind, Trouble};

/// One outbox entry that is still owed to one node.
pub struct Hint {
    /// The key by which [`TaskStore::remove_hints`] finds the hint.
    pub place: HintPlace,
    pub writes: Vec<Write>,
}

/// The transaction's number, and the entry's id.
pub type HintPlace = (u64, crate::protocol::outbox::EntryId);

/// The maintenance worker's own storage. Each call is a short transaction of its own, and is
/// flushed: a delivered hint that a crash brought back could be too old for its node ever to take.
pub trait TaskStore: LeaseMemory {
    type Outbox: OutboxTables;

    /// Runs `work` in one transaction, and returns None if that was rolled back. `purpose`
    /// completes "could not" in the warning.
    fn with_outbox<T>(&self, purpose: &str, work: impl FnOnce(&Self::Outbox) -> T) -> Option<T>;
    /// Makes the idle half the one that commits append to.
    fn swap_halves(&self);
    /// The oldest hints for a node: at least one if there is any, and up to about `bytes`.
    fn hints(&self, node: NodeId, bytes: usize) -> Vec<Hint>;
    fn remove_hints(&self, node: NodeId, places: &[HintPlace]);
    /// The ballot under which this node has accepted a state that it has not seen chosen.
    fn open_vote(&self) -> Option<Ballot>;
    /// A number that changes whenever a commit on this node ends in doubt.
    fn doubts(&self) -> u64;
    /// Changes that number, after a recovery has committed writes that are in no outbox.
    fn note_doubt(&self);
    /// Dropped hints that arise after this call are kept apart from those that it returns.
    fn dropped_hints(&self) -> Vec<DroppedHints>;
    /// Forgets each of these records, unless it has grown since it was read.
    fn clear_dropped_hints(&self, dropped_hints: &[DroppedHints]);
    /// Records that a new incarnation has begun. Returns false if that failed.
    fn begin_incarnation(&self, incarnation: u64) -> bool;
    fn incarnation_counter_of(&self, node: NodeId) -> Option<IncarnationCounter>;
    fn remember(&self, cluster: uuid::Uuid, node: NodeId, counter: IncarnationCounter);
    /// Whether this node's disk lacks what `counter` stands for, as `replica::fencing::lacks`
    /// judges it. None if that could not be determined.
    fn lacks(&self, counter: IncarnationCounter) -> Option<bool>;
    /// Whether this member runs on a copy of its data directory that it has yet to adopt. Joining
    /// or forcing another cluster adopts the directory. None if that could not be determined.
    fn is_copy(&self) -> Option<bool>;
    /// Records the present data directory as this node's own.
    fn adopt_directory(&self);
    /// Raises this node's trust to `trust`, and never lowers it.
    fn raise_trust(&self, trust: Trust);
    fn policy(&self) -> Policy;
    /// A time no earlier than the last write to this node's copies of the collection, if one is
    /// recorded. It is only advisory.
    fn written_at(&self, _: CollectionId) -> Option<Instant> {
        None
    }
    /// Records how a task last went, for [`crate::ports::store::Store::report`].
    fn note(&self, task_kind: TaskKind, trouble: Option<Trouble>);
    /// Records how many staged transactions have stood still here for a turn while they hold up strong
    /// reads, and since when the oldest has.
    fn note_undecided(&self, _count: usize, _since: Option<Instant>) {}
    /// Records that this node has just finished comparing its share of the ring.
    fn note_repair(&self);
    fn note_move(&self, progress: MoveProgress);
}

pub type Task<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// The settings of the node that does the work.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub interval: Duration,
    pub tombstone_min_age: Duration,
    pub log_retention: Duration,
    /// How fast documents are copied to a replica that has few of them.
    pub stream_bytes_per_second: u64,
}
