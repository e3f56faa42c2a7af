//! The storage layer: all SQL on pg_ring's own tables, which are in the schema `ring_store`. It
//! implements the core's [`Store`] for `txn`, `scan`, `workers` and `api`, and may use only `pg` and
//! `runtime`.
//!
//! The tables are reached through [`open`], as their owner, so callers must check a user's
//! privileges first. Ids are unsigned in Rust and `bigint` in SQL, with the same bits.

pub mod access;
pub mod aggregate;
mod archive;
pub mod catalog;
pub mod copies;
pub mod drafts;
mod excerpt;
pub mod expression;
pub mod guard;
pub mod heaps;
pub mod incarnation;
pub mod indexes;
pub mod leases;
pub mod ledger;
mod look_ups;
mod maintenance;
pub mod migrations;
pub mod node;
pub mod outbox;
pub mod own_indexes;
pub mod pending_restores;
pub mod refusals;
pub mod report;
pub mod rights;
pub mod spans;
pub mod tables;
mod time_budget;
pub mod top_n;
mod watermark;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use ring_core::cluster::state::{Cluster, CollectionId, State};
use ring_core::cluster::transaction::TxnId;
use ring_core::cluster::watermark::Watermark;
use ring_core::document::key::{Key, Span};
use ring_core::document::merge::{Document, Versions};
use ring_core::document::operations::Chunk;
use ring_core::document::version::NodeId;
use ring_core::ports::store::{ChunkStack, Store, Visitor};
use ring_core::ports::trust::Trust;
use ring_core::protocol::copies::Select;
use ring_core::protocol::incarnation::IncarnationCounter;
use ring_core::protocol::jobs::{Assignment, IndexProgress, MigrationProgress};
use ring_core::protocol::maintenance::{Place, Search, WatermarkStatus};
use ring_core::protocol::message::Reply;
use ring_core::protocol::outbox::{Backlog, OutboxEntry};
use ring_core::protocol::paxos::Acceptor;
use ring_core::protocol::report::NodeReport;
use ring_core::query::{Digest, Query, Question, Summary};

use crate::pg;

/// Access to the storage tables. Only [`open`] makes one, so a function that takes it runs as their
/// owner.
pub struct Tables {
    /// The half of the outbox that this transaction appends to. It is chosen once, so that a long
    /// commit never keeps both halves from being drained.
    outbox_half: OnceCell<usize>,
    outbox_claim: Cell<outbox::OutboxReservation>,
    /// The ledger's records that were locked through this value, each once it has been read.
    locked_records: RefCell<BTreeMap<TxnId, Option<ledger::Locked>>>,
}

/// Runs `work` as `ring_owner`, the unprivileged role that owns the tables.
pub fn open<T>(work: impl FnOnce(&Tables) -> T) -> T {
    pg::role::acting_as(pg::role::id_of(c"ring_owner"), || {
        work(&Tables {
            outbox_half: OnceCell::new(),
            outbox_claim: Cell::default(),
            locked_records: RefCell::default(),
        })
    })
}

impl Store for Tables {
    fn commit_durably(&self) {
        pg::xact::commit_durably();
    }

    fn cluster(&self) -> Rc<Cluster> {
        catalog::current().cluster.clone()
    }

    fn hold_cluster(&self) -> Rc<Cluster> {
        catalog::hold_placement();
        self.cluster()
    }

    fn release_cluster(&self) {
        catalog::release_placement();
    }

    fn pin_watermark(&self) -> Watermark {
        watermark::pin()
    }

    fn writers(&self) -> Vec<u64> {
        watermark::pinned_by()
    }

    fn own_number(&self) -> u64 {
        pg::lock::own_number()
    }

    fn is_prompt(&self, node: NodeId) -> bool {
        let shared = pg::shmem::shared();
        !shared.suspects.contains(node) && !shared.laggards.contains(node)
    }

    fn watermark_status(&self) -> WatermarkStatus {
        watermark::watermark_status()
    }

    fn install(&self, me: NodeId, state: &State) {
        node::install(self, me, state);
    }

    fn acceptor(&self) -> Acceptor<State> {
        node::acceptor(self)
    }

    fn save_acceptor(&self, acceptor: &Acceptor<State>) {
        node::save_acceptor(self, acceptor);
    }

    fn visit(
        &self,
        collection: CollectionId,
        select: &Select,
        visitor: &mut Visitor,
    ) -> Option<Key> {
        copies::visit(collection, select, visitor)
    }

    fn query(&self, Query { collection, span, question }: &Query) -> Reply {
        let is_unmade = heaps::is_unmade(*collection);
        match question {
            Question::TopN(_) if is_unmade => Reply::TopN(Vec::new()),
            Question::Summary(..) if is_unmade => Reply::Summary(Some(Summary::default())),
            // A node with a skewed clock would misjudge what has expired, so it declines, and the
            // coordinator reads the rows.
            Question::Summary(..)
                if pg::shmem::shared().this_database().clock_is_disputed.load(SeqCst) =>
            {
                Reply::Summary(None)
            }
            Question::Excerpt(_) if is_unmade => Reply::Excerpt(Some(Box::default())),
            Question::Excerpt(query) => {
                Reply::Excerpt(excerpt::of(self, *collection, query).map(Box::new))
            }
            Question::TopN(wanted) => Reply::TopN(top_n::of(self, *collection, *span, wanted)),
            Question::Summary(aggregation, content) => {
                Reply::Summary(aggregate::summarize(self, *collection, *span, aggregation, content))
            }
        }
    }

    fn index_progress(&self) -> Vec<IndexProgress> {
        indexes::progress(&self.cluster())
    }

    fn insert_or_lock(&self, collection: CollectionId, documents: &[(Key, Document)]) -> Vec<Key> {
        copies::insert_or_lock(self, collection, documents)
    }

    fn replace(&self, collection: CollectionId, key: Key, document: &Document) {
        copies::replace(collection, key, document);
    }

    fn archived(&self, stack: ChunkStack, numbers: Range<u64>) -> Vec<Chunk> {
        archive::read(stack, numbers)
    }

    fn archive(&self, stack: ChunkStack, first_number: u64, chunks: &[Chunk]) {
        archive::write(stack, first_number, chunks);
    }

    fn digests(&self, collection: CollectionId, spans: &[Span], most_copies: u32) -> Vec<Digest> {
        maintenance::digests(collection, spans, most_copies)
    }

    fn find(&self, collection: CollectionId, search: &Search) -> Option<Vec<Place>> {
        maintenance::find(collection, search)
    }

    fn purge(&self, collection: CollectionId, copies: &[(Key, Versions)]) {
        maintenance::purge(collection, copies);
    }

    fn drop_copies(&self, collection: CollectionId, spans: &[Span], limit: u32) -> Option<Key> {
        maintenance::drop_copies(collection, spans, limit)
    }

    fn set_aside(&self) {
        ledger::empty(self);
        tables::set_aside(self);
    }

    fn report(&self) -> NodeReport {
        report::of_this_node(self)
    }

    fn own_incarnation_counter(&self) -> Option<IncarnationCounter> {
        incarnation::own_incarnation_counter(self)
    }

    fn count_of_incarnation(&self, incarnation: u64) -> Option<u64> {
        incarnation::count_of_incarnation(self, incarnation)
    }

    fn incarnation_counter_of(&self, node: NodeId) -> Option<IncarnationCounter> {
        incarnation::incarnation_counter_of(self, node)
    }

    fn trust(&self) -> Trust {
        pg::shmem::shared().this_database().trust()
    }

    fn raise_trust(&self, trust: Trust) {
        pg::shmem::shared().this_database().raise_trust(trust);
    }

    fn assign(&self, assignment: &Assignment) {
        migrations::assign(self, assignment);
    }

    fn migration_progress(&self) -> Vec<(u64, MigrationProgress)> {
        migrations::progress(self)
    }

    fn outbox_has_room(&self, bytes: usize) -> bool {
        outbox::claim_room(self, bytes)
    }

    fn append_to_outbox(&self, entry: &OutboxEntry) {
        outbox::append(self, entry);
    }

    fn backlog(&self) -> Option<Backlog> {
        outbox::backlog(self, &self.cluster().all_node_ids())
    }
}
