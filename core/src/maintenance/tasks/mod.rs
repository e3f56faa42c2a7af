//! What a node does with nobody asking: the endless tasks of its maintenance worker.
//!
//! The tasks run side by side, so a peer that holds up one delays no other.

mod handoff;
mod moves;
mod round_robin;
mod schedule;
mod state;

use std::pin::Pin;

use super::Policy;
use crate::cluster::state::CollectionId;
use crate::control::incarnation::{self, IncarnationCounter, Trust};
use crate::document::version::NodeId;
use crate::ports::host::{Host, Instant};
use crate::protocol::message::Write;
use crate::protocol::outbox::{DroppedHints, Receipt};
use crate::protocol::paxos::Ballot;
use crate::protocol::report::{MoveProgress, TaskKind, Trouble};

/// One outbox entry that is still owed to one node.
pub struct Hint {
    /// What [`TaskStore::remove_hints`] finds it by.
    pub place: HintPlace,
    pub writes: Vec<Write>,
}

/// The transaction's number, and the entry's id.
pub type HintPlace = (u64, crate::protocol::outbox::EntryId);

/// The maintenance worker's own storage. Each call is a short transaction of its own, and is flushed: a delivered
/// hint that a crash brought back could be too old for its node ever to take.
pub trait TaskStore {
    /// Empties the idle half of the outbox, leaving a hint for each node that an entry is owed to
    /// and that is not `delivered`, or a record of dropped hints if it has no writes. False while a transaction is still appending there.
    fn drain_outbox(&self, delivered: &dyn Fn(Receipt) -> bool) -> bool;
    /// Makes the idle half the one that commits append to.
    fn swap_halves(&self);
    /// Those of [`crate::cluster::state::State::all_node_ids`] for which there are hints.
    fn hinted_nodes(&self) -> Vec<NodeId>;
    /// The oldest hints for a node: at least one if there is any, and up to about `bytes`.
    fn hints(&self, node: NodeId, bytes: usize) -> Vec<Hint>;
    fn remove_hints(&self, node: NodeId, places: &[HintPlace]);
    /// The ballot under which this node has accepted a state that it has not seen chosen.
    fn open_vote(&self) -> Option<Ballot>;
    /// A number that changes whenever a commit on this node ends in doubt.
    fn doubts(&self) -> u64;
    /// Dropped hints that arise after this call are kept apart from those that it returns.
    fn dropped_hints(&self) -> Vec<DroppedHints>;
    /// Forgets each of these, unless it has grown since.
    fn clear_dropped_hints(&self, dropped_hints: &[DroppedHints]);
    /// False if that failed.
    fn begin_incarnation(&self, incarnation: u64) -> bool;
    fn incarnation_counter_of(&self, node: NodeId) -> Option<IncarnationCounter>;
    fn remember(&self, cluster: uuid::Uuid, node: NodeId, counter: IncarnationCounter);
    /// [`incarnation::lacks`], unless it could not tell.
    fn lacks(&self, counter: IncarnationCounter) -> Option<bool>;
    /// Never lowers it.
    fn raise_trust(&self, trust: Trust);
    fn policy(&self) -> Policy;
    /// No earlier than the last write to this node's copies, if that is kept. It is only a hint.
    fn written_at(&self, _: CollectionId) -> Option<Instant> {
        None
    }
    /// Keeps how a task last went, for [`crate::ports::store::Store::report`].
    fn note(&self, task_kind: TaskKind, trouble: Option<Trouble>);
    /// Keeps that this node has just finished comparing its share of the ring.
    fn note_repair(&self);
    fn note_move(&self, progress: MoveProgress);
}

pub type Task<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// None of these ever ends.
pub fn tasks<'a>(host: &'a impl Host, task_store: &'a impl TaskStore) -> Vec<Task<'a>> {
    let at_home = |task: Task<'a>| -> Task<'a> { Box::pin(incarnation::unless_away(host, task)) };
    vec![
        Box::pin(handoff::drain_outbox(host, task_store)),
        Box::pin(handoff::deliver_hints(host, task_store)),
        Box::pin(state::spread(host)),
        Box::pin(state::finish_abandoned_changes(host, task_store)),
        Box::pin(incarnation::run(host, task_store)),
        at_home(Box::pin(moves::run(host, task_store))),
        at_home(Box::pin(schedule::repair_at_once(host, task_store))),
        at_home(Box::pin(schedule::repair_routinely(host, task_store))),
        at_home(Box::pin(schedule::purge(host, task_store))),
        at_home(Box::pin(schedule::fold(host, task_store))),
        at_home(Box::pin(schedule::sweep_promptly(host, task_store))),
        at_home(Box::pin(schedule::sweep_routinely(host, task_store))),
    ]
}
