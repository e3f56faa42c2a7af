//! The outbox's tables, as seen from inside one flushed transaction of the maintenance worker.
//!
//! All that one transaction does takes effect together or not at all, which is what keeps a drain
//! safe from crashes. The drain in `maintenance` calls this.

use crate::document::version::NodeId;
use crate::protocol::outbox::Receipt;

/// One entry's writes for one node.
pub struct Owed<R> {
    /// Where the entry is stored.
    pub row: R,
    /// What would show that the node has them.
    pub receipt: Receipt,
    pub count: u32,
    /// False if the outbox had no room for the writes themselves.
    pub has_writes: bool,
}

/// Halves are numbered 0 and 1.
pub trait OutboxTables {
    type Row;

    /// The one that commits append to.
    fn active_half(&self) -> usize;
    /// False too if a transaction that has not ended has appended there.
    fn is_empty(&self, half: usize) -> bool;
    /// Keeps commits out until this transaction ends. It fails at once if one is still appending.
    fn try_lock(&self, half: usize) -> bool;
    fn owed(&self, half: usize) -> Vec<Owed<Self::Row>>;
    /// Copies each one's writes from its entry.
    fn add_hints(&self, half: usize, owed: Vec<Owed<Self::Row>>);
    fn add_dropped_hints(&self, half: usize, owed: Vec<Owed<Self::Row>>);
    fn truncate(&self, half: usize);
    /// Finds how much room the outbox takes now, so that commits can use what was freed.
    fn measure(&self);

    /// Those of `nodes` for which there are hints.
    fn hinted_among(&self, nodes: &[NodeId]) -> Vec<NodeId>;
    /// Gives back the room that the hints take. It may do nothing if that is little, or is in use.
    fn free_hints(&self);
}
