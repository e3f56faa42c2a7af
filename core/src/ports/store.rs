//! A node's tables, as seen from inside one transaction. `replica` answers requests through this
//! trait, and coordinators use it for this node's own copies.
//!
//! The caller begins and commits the transaction. A storage error must unwind and abort it, since
//! no method returns one.

use std::ops::{ControlFlow, Range};
use std::rc::Rc;

use super::leases::LeaseMemory;
use super::ledger::Ledger;
use super::trust::Trust;
use crate::cluster::state::{Cluster, CollectionId, State};
use crate::cluster::watermark::Watermark;
use crate::document::json::Json;
use crate::document::key::{Key, Span};
use crate::document::merge::{Document, Versions};
use crate::document::operations::Chunk;
use crate::document::version::NodeId;
use crate::protocol::copies::Select;
use crate::protocol::incarnation::IncarnationCounter;
use crate::protocol::jobs::{Assignment, IndexProgress, MigrationProgress};
use crate::protocol::maintenance::{Place, Search, WatermarkStatus};
use crate::protocol::message::Reply;
use crate::protocol::outbox::{Backlog, OutboxEntry};
use crate::protocol::paxos::Acceptor;
use crate::protocol::report::NodeReport;
use crate::query::{Digest, Query};

/// Called for each copy. The content is loaded only on demand, since it costs more than the
/// versions.
pub type Visitor<'v> = dyn FnMut(Key, Versions, &dyn Fn() -> Json) -> ControlFlow<()> + 'v;

pub trait Store: Ledger + LeaseMemory {
    /// Makes the commit flush the WAL, whatever the server's settings. Otherwise a crash may undo
    /// it.
    fn commit_durably(&self);

    /// The installed state.
    fn cluster(&self) -> Rc<Cluster>;
    /// The installed state, whose placement cannot change until the transaction ends.
    fn hold_cluster(&self) -> Rc<Cluster>;
    /// Undoes [`Self::hold_cluster`], when nothing was written under it.
    fn release_cluster(&self);
    /// The installed GC watermark. Until the transaction ends, this node's [`WatermarkStatus`] in
    /// the next round says that an earlier write is under way.
    fn pin_watermark(&self) -> Watermark;
    /// The other transactions that have pinned the GC watermark, and whose commits are not visible
    /// yet. Every transaction that merges or stages a write does so first.
    fn writers(&self) -> Vec<u64>;
    /// What stands for this transaction in [`Self::writers`].
    fn own_number(&self) -> u64;
    /// Whether this node neither suspects the peer, nor finds that it lags.
    fn is_prompt(&self, node: NodeId) -> bool;
    /// Only the maintenance worker calls this, so it never overlaps [`Self::install`].
    fn watermark_status(&self) -> WatermarkStatus;
    /// Replaces the state, clears the acceptor, and makes room for the copies of new collections.
    /// If the placement or `me` changes, it first waits until nobody holds the old one. Only a
    /// maintenance worker calls this and the acceptor's methods, so they never overlap.
    fn install(&self, me: NodeId, state: &State);

    /// The acceptor for the epoch after the installed one.
    fn acceptor(&self) -> Acceptor<State>;
    fn save_acceptor(&self, acceptor: &Acceptor<State>);

    /// Visits the latest committed copies in key order. If it stops searching for copies that pass
    /// a filter before the end, it returns the last key that it examined.
    fn visit(
        &self,
        collection: CollectionId,
        select: &Select,
        visitor: &mut Visitor,
    ) -> Option<Key>;
    /// In the order given, inserts each document whose key is new, and locks the existing copy of
    /// every other. Returns the keys that it inserted.
    fn insert_or_lock(&self, collection: CollectionId, documents: &[(Key, Document)]) -> Vec<Key>;
    /// Replaces a locked copy.
    fn replace(&self, collection: CollectionId, key: Key, document: &Document);
    /// The chunks with these numbers, in order.
    fn archived(&self, stack: ChunkStack, numbers: Range<u64>) -> Vec<Chunk>;
    /// Replaces all the chunks from `first_number` on with `chunks`. The copy must be locked.
    /// Whatever removes a copy also removes its chunks.
    fn archive(&self, stack: ChunkStack, first_number: u64, chunks: &[Chunk]);

    fn query(&self, query: &Query) -> Reply;
    fn index_progress(&self) -> Vec<IndexProgress>;

    /// A digest for each span, which covers at most `most_copies` of its copies.
    fn digests(&self, collection: CollectionId, spans: &[Span], most_copies: u32) -> Vec<Digest>;
    /// The places of the copies that match, or None if the index that the search needs is not
    /// ready.
    fn find(&self, collection: CollectionId, search: &Search) -> Option<Vec<Place>>;
    /// Removes the copies that have exactly these versions. It may skip one that is locked.
    fn purge(&self, collection: CollectionId, copies: &[(Key, Versions)]);
    /// Removes up to `limit` of the copies in these spans, starting with the first span. Returns a
    /// key from whose slot to continue, or None if no copy is left.
    fn drop_copies(&self, collection: CollectionId, spans: &[Span], limit: u32) -> Option<Key>;
    /// Puts every copy out of use without destroying it, and forgets the outbox and the ledger.
    fn set_aside(&self);
    fn report(&self) -> NodeReport;

    /// This node's counter, raised first if anything was written since it was last raised. None
    /// before the first incarnation has begun.
    fn own_incarnation_counter(&self) -> Option<IncarnationCounter>;
    fn count_of_incarnation(&self, incarnation: u64) -> Option<u64>;
    /// The counter that this node last heard from `node`, in its present cluster.
    fn incarnation_counter_of(&self, node: NodeId) -> Option<IncarnationCounter>;
    /// Trust is kept in memory, so neither this method nor the next is part of the transaction.
    fn trust(&self) -> Trust;
    fn raise_trust(&self, trust: Trust);

    fn assign(&self, assignment: &Assignment);
    fn migration_progress(&self) -> Vec<(u64, MigrationProgress)>;

    /// Whether the outbox has room. If so, the room is reserved for this transaction's next
    /// entries.
    fn outbox_has_room(&self, bytes: usize) -> bool;
    fn append_to_outbox(&self, entry: &OutboxEntry);
    /// The range of transactions that have writes in the outbox, the hints or the dropped hints, if
    /// any do.
    fn backlog(&self) -> Option<Backlog>;
}

/// Identifies the archived chunks of one field of one document.
#[derive(Clone, Copy, Debug)]
pub struct ChunkStack<'a> {
    pub collection: CollectionId,
    pub key: Key,
    pub field: &'a str,
}
