//! What a node has committed, and the keeper's short transactions on it, which are all flushed.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::state::{Cluster, CollectionId, State};
use ring_core::control::lineage::{self, Mark, Trust};
use ring_core::document::key::{Key, Span};
use ring_core::document::merge::Document;
use ring_core::document::operations::Chunk;
use ring_core::document::version::NodeId;
use ring_core::maintenance::Policy;
use ring_core::maintenance::migrate::Progress;
use ring_core::maintenance::tasks::{Chores, Hint, HintPlace};
use ring_core::protocol::message::Write;
use ring_core::protocol::outbox::{Backlog, Debt, Entry, Receipt};
use ring_core::protocol::paxos::{Acceptor, Ballot};
use ring_core::protocol::report::{Duty, MoveProgress, Trouble};
use uuid::Uuid;

use crate::history::{DocumentId, Feat};
use crate::plan::{MAINTENANCE_INTERVAL, Sabotage};
use crate::server::Server;
use crate::transaction::{Lock, Transaction};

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
    /// Each entry with the number of its transaction.
    pub outbox: [Vec<(u64, Entry)>; 2],
    /// By ticket.
    pub migrations: BTreeMap<u64, Progress>,
    /// How far each run got, the current one last.
    pub runs: Vec<Mark>,
    /// The last that each peer gave, with the cluster in which it did.
    marks: BTreeMap<NodeId, (Uuid, Mark)>,
    hints: BTreeMap<(NodeId, HintPlace), Vec<Write>>,
    /// Each with the span of the transactions that ran it up.
    debts: BTreeMap<NodeId, (Debt, Backlog)>,
}

impl Disk {
    /// All start with one identity, as servers made from one image do.
    pub fn blank() -> Disk {
        let cluster = Cluster::new(NodeId(1), State::of_one(Uuid::nil(), NodeId(1)));
        let (acceptor, copies, archive, outbox, migrations, runs, marks, hints, debts) =
            Default::default();
        Disk { cluster, acceptor, copies, archive, outbox, migrations, runs, marks, hints, debts }
    }

    pub fn install(&mut self, cluster: Rc<Cluster>) {
        self.copies.retain(|&(collection, _), _| cluster.collection(collection).is_ok());
        self.archive.retain(|&(collection, _), _| cluster.collection(collection).is_ok());
        self.acceptor = Acceptor::default();
        self.cluster = cluster;
    }

    pub fn set_aside(&mut self) {
        (self.copies, self.archive, self.outbox, self.hints, self.debts) = Default::default();
    }

    pub fn mark_of(&self, node: NodeId) -> Option<Mark> {
        self.marks.get(&node).filter(|(of, _)| *of == self.cluster.id).map(|&(_, mark)| mark)
    }

    pub fn backlog(&self) -> Option<Backlog> {
        let nodes = self.cluster.all_node_ids();
        let hints = self.hints.keys().filter(|(node, _)| nodes.contains(node));
        let debts = self.debts.values().filter(|(debt, _)| nodes.contains(&debt.node));
        let entries = self.outbox.iter().flatten().map(|&(number, _)| number);
        let numbers = entries.chain(hints.map(|&(_, (number, _))| number));
        let numbers = numbers.chain(debts.flat_map(|(_, of)| [of.oldest, of.newest]));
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

    fn run_up_debt(&mut self, node: NodeId, writes: u32, number: u64) {
        let fresh = (Debt { node, writes: 0 }, Backlog { oldest: number, newest: number });
        let (debt, span) = self.debts.entry(node).or_insert(fresh);
        debt.writes += u64::from(writes);
        *span = Backlog { oldest: span.oldest.min(number), newest: span.newest.max(number) };
    }
}

impl Chores for Server {
    fn drain_outbox(&self, delivered: &dyn Fn(Receipt) -> bool) -> bool {
        let half = 1 - self.active_half.get();
        if self.locks.is_held(Lock::Outbox(half)) {
            return false;
        }
        if self.node().disk.borrow().outbox[half].is_empty() {
            return true;
        }
        let mut disk = self.node().disk_to_flush();
        for (number, entry) in std::mem::take(&mut disk.outbox[half]) {
            for &(node, writes) in &entry.owed {
                if delivered(Receipt { entry: entry.id, node })
                    || self.world.is_sabotaged(Sabotage::NoHintsAndNoRepair)
                {
                    continue;
                }
                if entry.writes.is_empty() {
                    disk.run_up_debt(node, writes, number);
                    self.world.history().count(Feat::Debt);
                } else {
                    disk.hints.insert((node, (number, entry.id)), entry.writes.clone());
                    self.world.history().count(Feat::Hint);
                }
            }
        }
        true
    }

    fn swap_halves(&self) {
        self.active_half.update(|half| 1 - half);
    }

    fn hinted_nodes(&self) -> Vec<NodeId> {
        let mut disk = self.node().disk.borrow_mut();
        let mut nodes = disk.cluster.all_node_ids();
        nodes.retain(|node| disk.hints.keys().any(|(to, _)| to == node));
        if nodes.is_empty() {
            disk.hints.clear();
        }
        nodes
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

    fn debts(&self) -> Vec<Debt> {
        self.node().disk.borrow().debts.values().map(|&(debt, _)| debt).collect()
    }

    fn clear_debts(&self, paid: &[Debt]) {
        if !paid.is_empty() {
            self.node().disk_to_flush().debts.retain(|_, (debt, _)| !paid.contains(debt));
        }
    }

    fn begin_run(&self, run: u64) -> bool {
        self.node().disk_to_flush().runs.push(Mark { run, count: 0 });
        true
    }

    fn mark_of(&self, node: NodeId) -> Option<Mark> {
        self.node().disk.borrow().mark_of(node)
    }

    fn remember(&self, cluster: Uuid, node: NodeId, mark: Mark) {
        if self.mark_of(node) != Some(mark) {
            self.node().disk_to_flush().marks.insert(node, (cluster, mark));
        }
    }

    fn lacks(&self, mark: Mark) -> Option<bool> {
        Some(lineage::lacks(&Transaction::begin(self), mark))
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

    fn note(&self, duty: Duty, trouble: Option<Trouble>) {
        if let Some(Trouble { cause, .. }) = trouble {
            self.world.note(self.index, None, format!("fails at {duty:?}: {cause}"));
        }
    }

    fn note_move(&self, MoveProgress { job, done, total }: MoveProgress) {
        assert!(done <= total, "job {job} has moved {done} of {total} slots");
    }

    fn note_repair(&self) {
        // A pass over nothing ends too.
        let disk = self.node().disk.borrow();
        if !disk.cluster.is_alone() && !disk.copies.is_empty() {
            self.world.history().count(Feat::RoutineRepair);
        }
    }
}
