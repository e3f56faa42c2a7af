//! The outbox's tables, as seen from inside one flushed transaction of the maintenance worker.
//!
//! All that one transaction does takes effect together or not at all, so a crash cannot truncate an
//! entry without keeping its hints. The drain in `maintenance` calls this.

use crate::document::version::NodeId;
use crate::protocol::outbox::Receipt;

/// One entry's writes for one node.
pub struct Owed<R> {
    /// Where the entry is stored.
    pub row: R,
    /// The receipt that would show that the node has the writes.
    pub receipt: Receipt,
    pub count: u32,
    /// False if the outbox had no room for the writes themselves.
    pub has_writes: bool,
}

/// The outbox's two halves, numbered 0 and 1, and the tables of hints and dropped hints.
pub trait OutboxTables {
    type Row;

    /// The half that commits append to.
    fn active_half(&self) -> usize;
    /// Whether the half has no entries, counting those of transactions that have not ended.
    fn is_empty(&self, half: usize) -> bool;
    /// Keeps commits out of the half until this transaction ends. Returns false at once if a commit
    /// is still appending.
    fn try_lock(&self, half: usize) -> bool;
    fn owed(&self, half: usize) -> Vec<Owed<Self::Row>>;
    /// Stores a hint for each of `owed`, with the writes copied from its entry.
    fn add_hints(&self, half: usize, owed: Vec<Owed<Self::Row>>);
    fn add_dropped_hints(&self, half: usize, owed: Vec<Owed<Self::Row>>);
    fn truncate(&self, half: usize);
    /// Finds how much room the outbox takes now, so that commits can use what was freed.
    fn measure(&self);

    /// Those of `nodes` for which there are hints.
    fn hinted_among(&self, nodes: &[NodeId]) -> Vec<NodeId>;
    /// Frees the disk space that the hints take. It may do nothing if that is little, or if the
    /// table is in use.
    fn free_hints(&self);
}
