//! A node's disk: what it has committed, and the maintenance worker's short transactions, which are
//! all flushed.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::state::{Cluster, CollectionId, State};
use ring_core::document::key::{Key, Span};
use ring_core::document::merge::Document;
use ring_core::document::operations::Chunk;
use ring_core::document::version::NodeId;
use ring_core::ports::task_store::{Hint, HintPlace, Policy, TaskStore};
use ring_core::ports::trust::Trust;
use ring_core::protocol::copies::Write;
use ring_core::protocol::incarnation::IncarnationCounter;
use ring_core::protocol::jobs::MigrationProgress;
use ring_core::protocol::outbox::{Backlog, DroppedHints, OutboxEntry};
use ring_core::protocol::paxos::{Acceptor, Ballot};
use ring_core::protocol::report::{MoveProgress, TaskKind, Trouble};
use ring_core::replica::fencing::lacks;
use uuid::Uuid;

use super::ledger::LedgerTables;
use super::outbox;
use super::server::Server;
use super::tables::Tables;
use super::transaction::Transaction;
use crate::history::{CoveragePoint, DocumentId};
use crate::world::plan::{MAINTENANCE_INTERVAL, Sabotage};

/// Small, so that a backlog takes several deliveries.
const MOST_HINTS_AT_ONCE: usize = 8;
const DAY: Duration = Duration::from_secs(86_400);
/// Short, so that entries are purged too.
const LOG_RETENTION: Duration = Duration::from_secs(10);
const STREAM_BYTES_PER_SECOND: u64 = 1 << 20;

#[derive(Clone)]
pub struct Disk {
    pub cluster: Rc<Cluster>,
    pub acceptor: Acceptor<State>,
    pub copies: BTreeMap<DocumentId, Document>,
    /// By field.
    pub archive: BTreeMap<DocumentId, BTreeMap<String, Vec<Chunk>>>,
    pub ledger: LedgerTables,
    /// Each entry with the number of its transaction.
    pub outbox: [Vec<(u64, OutboxEntry)>; 2],
    /// The tables of each collection that an installed state has had, until they are dropped.
    pub tables: BTreeMap<CollectionId, Tables>,
    /// By name, whether each is valid.
    pub indexes: BTreeMap<String, bool>,
    /// By ticket.
    pub migrations: BTreeMap<u64, MigrationProgress>,
    /// How far each incarnation got, the current one last.
    pub incarnations: Vec<IncarnationCounter>,
    /// Whether the node can tell that this disk is a copy, which it cannot after a snapshot was
    /// rolled back.
    pub is_copy: bool,
    /// The last incarnation counter that each peer gave, with the cluster in which it did.
    counters: BTreeMap<NodeId, (Uuid, IncarnationCounter)>,
    pub hints: BTreeMap<(NodeId, HintPlace), Vec<Write>>,
    /// Each node's dropped hints, with the range of the transactions whose writes they held.
    dropped_hints: BTreeMap<NodeId, (DroppedHints, Backlog)>,
}

impl Disk {
    /// An empty disk. All have the same identity, as servers made from one image do.
    pub fn blank() -> Disk {
        let cluster = Cluster::new(NodeId(1), State::of_one(Uuid::nil(), NodeId(1)));
        let (
            acceptor,
            copies,
            archive,
            outbox,
            migrations,
            incarnations,
            counters,
            hints,
            dropped_hints,
        ) = Default::default();
        Disk {
            is_copy: false,
            cluster,
            ledger: LedgerTables::default(),
            tables: BTreeMap::new(),
            indexes: BTreeMap::new(),
            acceptor,
            copies,
            archive,
            outbox,
            migrations,
            incarnations,
            counters,
            hints,
            dropped_hints,
        }
    }

    pub fn install(&mut self, cluster: Rc<Cluster>) {
        for collection in &cluster.collections {
            self.tables.entry(collection.id).or_default();
        }
        self.acceptor = Acceptor::default();
        self.is_copy &= cluster.id == self.cluster.id;
        self.cluster = cluster;
    }

    /// It leaves the copies to the reconciler, as the extension does for all but a few collections.
    pub fn begin_setting_aside(&mut self) {
        self.tables.values_mut().for_each(|tables| tables.awaits_setting_aside = true);
        (self.archive, self.ledger, self.outbox, self.hints, self.dropped_hints) =
            Default::default();
    }

    pub fn forget_copies(&mut self, collection: CollectionId) {
        self.copies.retain(|&(of, _), _| of != collection);
        self.archive.retain(|&(of, _), _| of != collection);
    }

    /// Whether the dropped hints for `node` include the commit with this number.
    pub fn owes_repair(&self, node: NodeId, number: u64) -> bool {
        self.dropped_hints
            .get(&node)
            .is_some_and(|(_, of)| (of.oldest..=of.newest).contains(&number))
    }

    pub fn incarnation_counter_of(&self, node: NodeId) -> Option<IncarnationCounter> {
        self.counters
            .get(&node)
            .filter(|(of, _)| *of == self.cluster.id)
            .map(|&(_, counter)| counter)
    }

    pub fn backlog(&self) -> Option<Backlog> {
        let nodes = self.cluster.all_node_ids();
        let hints = self.hints.keys().filter(|(node, _)| nodes.contains(node));
        let dropped_hints =
            self.dropped_hints.values().filter(|(dropped, _)| nodes.contains(&dropped.node));
        let entries = self.outbox.iter().flatten().map(|&(number, _)| number);
        let numbers = entries.chain(hints.map(|&(_, (number, _))| number));
        let numbers = numbers.chain(dropped_hints.flat_map(|(_, of)| [of.oldest, of.newest]));
        Some(Backlog { oldest: numbers.clone().min()?, newest: numbers.max()? })
    }

    pub fn copies_in(
        &self,
        collection: CollectionId,
        span: Span,
    ) -> impl Iterator<Item = (Key, &Document)> {
        let within = self.copies.range((collection, span.first)..=(collection, span.last));
        within.map(|(&(_, key), copy)| (key, copy))
    }

    /// Of the writes in the outbox and the hints.
    pub fn outbox_bytes(&self) -> usize {
        let entries = self.outbox.iter().flatten().map(|(_, entry)| &entry.writes);
        entries.chain(self.hints.values()).flatten().map(|write| write.document.bytes()).sum()
    }

    pub fn drop_hint(&mut self, node: NodeId, writes: u32, number: u64) {
        let fresh = (DroppedHints { node, writes: 0 }, Backlog { oldest: number, newest: number });
        let (dropped, span) = self.dropped_hints.entry(node).or_insert(fresh);
        dropped.writes += u64::from(writes);
        *span = Backlog { oldest: span.oldest.min(number), newest: span.newest.max(number) };
    }
}

impl TaskStore for Server {
    type Outbox = Server;

    fn with_outbox<T>(&self, _: &str, work: impl FnOnce(&Server) -> T) -> Option<T> {
        outbox::transaction(self, work)
    }

    fn swap_halves(&self) {
        self.active_half.update(|half| 1 - half);
    }

    fn hints(&self, node: NodeId, _bytes: usize) -> Vec<Hint> {
        let disk = self.node().disk.borrow();
        let owed = disk.hints.iter().filter(|((to, _), _)| *to == node).take(MOST_HINTS_AT_ONCE);
        owed.map(|(&(_, place), writes)| Hint { place, writes: writes.clone() }).collect()
    }

    fn remove_hints(&self, node: NodeId, places: &[HintPlace]) {
        for &place in places {
            self.node().disk_to_flush().hints.remove(&(node, place));
        }
    }

    fn open_vote(&self) -> Option<Ballot> {
        self.node().disk.borrow().acceptor.accepted().map(|&(ballot, _)| ballot)
    }

    fn doubts(&self) -> u64 {
        self.doubts.get()
    }

    fn note_doubt(&self) {
        self.doubts.update(|doubts| doubts + 1);
    }

    fn dropped_hints(&self) -> Vec<DroppedHints> {
        self.node().disk.borrow().dropped_hints.values().map(|&(dropped, _)| dropped).collect()
    }

    fn clear_dropped_hints(&self, paid: &[DroppedHints]) {
        if !paid.is_empty() {
            self.node()
                .disk_to_flush()
                .dropped_hints
                .retain(|_, (dropped, _)| !paid.contains(dropped));
        }
    }

    fn begin_incarnation(&self, incarnation: u64) -> bool {
        self.node().disk_to_flush().incarnations.push(IncarnationCounter { incarnation, count: 0 });
        true
    }

    fn incarnation_counter_of(&self, node: NodeId) -> Option<IncarnationCounter> {
        self.node().disk.borrow().incarnation_counter_of(node)
    }

    fn remember(&self, cluster: Uuid, node: NodeId, counter: IncarnationCounter) {
        if self.incarnation_counter_of(node) != Some(counter) {
            self.node().disk_to_flush().counters.insert(node, (cluster, counter));
        }
    }

    fn lacks(&self, counter: IncarnationCounter) -> Option<bool> {
        Some(lacks(&Transaction::begin(self), counter))
    }

    fn is_copy(&self) -> Option<bool> {
        Some(self.node().disk.borrow().is_copy)
    }

    fn adopt_directory(&self) {
        self.node().disk_to_flush().is_copy = false;
    }

    fn raise_trust(&self, trust: Trust) {
        self.earn(trust);
    }

    fn policy(&self) -> Policy {
        let is_idle = self.world.is_sabotaged(Sabotage::NoHintsAndNoRepair);
        let interval = if is_idle { DAY } else { MAINTENANCE_INTERVAL };
        let tombstone_min_age = self.world.plan.tombstone_min_age;
        Policy {
            interval,
            tombstone_min_age,
            log_retention: LOG_RETENTION,
            stream_bytes_per_second: STREAM_BYTES_PER_SECOND,
        }
    }

    fn note(&self, task_kind: TaskKind, trouble: Option<Trouble>) {
        if let Some(Trouble { cause, .. }) = trouble {
            self.world.note(self.index, None, format!("fails at {task_kind:?}: {cause}"));
        }
    }

    fn note_move(&self, MoveProgress { job, done, total }: MoveProgress) {
        assert!(done <= total, "job {job} has moved {done} of {total} slots");
    }

    fn note_repair(&self) {
        // A pass over nothing ends too.
        let disk = self.node().disk.borrow();
        if !disk.cluster.is_alone() && !disk.copies.is_empty() {
            self.world.history().count(CoveragePoint::RoutineRepair);
        }
    }
}
