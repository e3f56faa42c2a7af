//! The core's [`Store`]: changes that reach the disk together, or not at all.
//!
//! A store's methods cannot wait. So a transaction that meets another's row lock goes on, and
//! fails at its commit, as it would under a short `lock_timeout`.

use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use ring_core::cluster::state::{Cluster, CollectionId, HiddenKind, State};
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
use ring_core::protocol::maintenance::{Place, Search, SearchOrder, WatermarkStatus};
use ring_core::protocol::message::{Failure, Reply};
use ring_core::protocol::outbox::{Backlog, OutboxEntry};
use ring_core::protocol::paxos::Acceptor;
use ring_core::protocol::report::NodeReport;
use ring_core::query::{Digest, Query};

use crate::disk::Disk;
use crate::faults::{crash_before_next_flush, crash_point};
use crate::history::{CoveragePoint, DocumentId, Promise, describe};
use crate::plan::Sabotage;
use crate::server::Server;
use crate::{checks, indexes, link, scan_filter};

/// Long enough for rounds of the GC watermark to pass, if nothing held them back.
const LONGEST_STALL_MILLIS: u64 = 3000;
const MOST_DROPPED_AT_ONCE: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lock {
    Cluster,
    Round(u64),
    Outbox(usize),
    Row(DocumentId),
}

/// Each lock with the number of a transaction that holds it.
#[derive(Default)]
pub struct Locks(RefCell<BTreeSet<(Lock, u64)>>);

impl Locks {
    pub fn is_held(&self, lock: Lock) -> bool {
        self.0.borrow().iter().any(|&(held, _)| held == lock)
    }
}

enum Change {
    Cluster(Rc<Cluster>),
    Acceptor(Box<Acceptor<State>>),
    Copy(DocumentId, Document),
    /// From this number on.
    Chunks(DocumentId, String, u64, Vec<Chunk>),
    Purge(DocumentId),
    Drop(DocumentId),
    SetAside,
    IncarnationCounter(IncarnationCounter),
    Outbox(usize, OutboxEntry),
    Assignment(Box<Assignment>),
}

pub struct Transaction<'a> {
    server: &'a Server,
    number: u64,
    changes: RefCell<Vec<Change>>,
    timed_out_on_lock: Cell<bool>,
    is_durable: Cell<bool>,
}

impl<'a> Transaction<'a> {
    pub fn begin(server: &'a Server) -> Self {
        let number = server.world.executor.serial();
        let (changes, timed_out_on_lock, is_durable) = Default::default();
        Transaction { server, number, changes, timed_out_on_lock, is_durable }
    }

    pub fn installs(&self) -> bool {
        self.changes.borrow().iter().any(|change| matches!(change, Change::Cluster(_)))
    }

    /// Whether it would replace a placement, or an identity, that another transaction holds.
    pub fn awaits_cluster_lock(&self) -> bool {
        let held = |cluster: &Cluster| (cluster.me, cluster.id, cluster.placement_epoch);
        let replaces = |change: &Change| matches!(change, Change::Cluster(new) if held(new) != held(&self.cluster()));
        self.server.locks.is_held(Lock::Cluster) && self.changes.borrow().iter().any(replaces)
    }

    /// Takes time, with locks held, and may fail or crash the node.
    pub async fn commit(self) -> Result<(), Failure> {
        let world = &self.server.world;
        if self.timed_out_on_lock.get() {
            world.history().count(CoveragePoint::LockTimeout);
            return Err(Failure::Busy);
        }
        if !self.changes.borrow().is_empty() {
            let stall = world.rng.pick(&[100, 100, 100, LONGEST_STALL_MILLIS]);
            let longest_millis = if world.fault(world.plan.commit_faults) { stall } else { 1 };
            world.executor.sleep(world.rng.millis(0..longest_millis)).await;
            crash_point(self.server).await;
            if world.fault(world.plan.commit_faults) {
                return Err(Failure::NotDone("its disk is full".into()));
            }
        }
        self.commit_at_once();
        Ok(())
    }

    fn is_flushed(&self) -> bool {
        let is_spared = |change: &Change| match change {
            Change::Copy(..) => self.server.world.is_sabotaged(Sabotage::MergesAreNotFlushed),
            Change::Purge(_) => self.server.world.is_sabotaged(Sabotage::PurgesAreNotFlushed),
            _ => false,
        };
        self.is_durable.get() && !self.changes.borrow().iter().any(is_spared)
    }

    pub fn commit_at_once(self) {
        let (world, node) = (&self.server.world, self.server.node());
        if self.changes.borrow().is_empty() {
            return;
        } else if self.is_flushed() {
            node.unflushed.take();
        } else {
            node.unflushed.borrow_mut().push(self.disk().clone());
            crash_before_next_flush(world, node.index);
        }
        for change in self.changes.take() {
            let mut disk = node.disk.borrow_mut();
            if matches!(change, Change::Acceptor(_) | Change::Copy(..) | Change::Outbox(..)) {
                self.server.has_written.set(true);
            }
            match change {
                Change::Cluster(cluster) => {
                    world.note(node.index, None, format!("installs {}", describe(&cluster)));
                    if cluster.member(cluster.me.fenced()).is_some()
                        && node.disk_clone.get().is_none()
                        && cluster.me != disk.cluster.me
                    {
                        world.broke(
                            Promise::Fencing,
                            None,
                            format!("{} fences itself for nothing", node.name),
                        );
                    }
                    world.history().install(world.executor.serial(), world.true_time(), &cluster);
                    link::follow(self.server, &cluster);
                    checks::tables::installed(self.server, &disk, &cluster);
                    disk.install(cluster);
                    world.installed.notify();
                }
                Change::Acceptor(_)
                    if world.is_sabotaged(Sabotage::VotesAreNotSaved)
                        && !disk.cluster.is_alone() => {}
                Change::Acceptor(acceptor) => disk.acceptor = *acceptor,
                // Its collection was dropped while it waited to commit.
                Change::Copy((collection, _), _)
                    if disk.cluster.collection(collection).is_err() => {}
                Change::Copy((collection, _), _)
                    if world.is_sabotaged(Sabotage::LogIsNotSaved) && is_log(&disk, collection) => {
                }
                Change::Copy((collection, _), _)
                    if world.is_sabotaged(Sabotage::BallotsAreNotSaved)
                        && is_votes(&disk, collection) => {}
                Change::Copy(id, document) => {
                    let stored = world.stored(&disk, document.clone());
                    world.history().store(id, stored, disk.copies.get(&id));
                    disk.copies.insert(id, document);
                }
                Change::Chunks(.., chunks)
                    if chunks.is_empty() && world.is_sabotaged(Sabotage::ChunksAreKept) => {}
                Change::Chunks(id, field, first_number, chunks) => {
                    let stack = disk.archive.entry(id).or_default().entry(field).or_default();
                    if !chunks.is_empty() {
                        let is_reopened = stack.len() > first_number as usize;
                        let coverage_point = if is_reopened {
                            CoveragePoint::ArchiveReopened
                        } else {
                            CoveragePoint::Archived
                        };
                        world.history().count(coverage_point);
                    }
                    stack.truncate(first_number as usize);
                    stack.extend(chunks);
                }
                Change::Purge((collection, _))
                    if world.is_sabotaged(Sabotage::BallotsAreKept)
                        && is_votes(&disk, collection) => {}
                Change::Purge(id) => {
                    disk.archive.remove(&id);
                    let Some(copy) = disk.copies.remove(&id) else { continue };
                    world.note(node.index, Some(id), format!("purges {:?}", copy.versions));
                    let purged = world.stored(&disk, copy);
                    world.history().purge(id, purged);
                    if world.faults_are_on.get() {
                        world.history().count(CoveragePoint::PurgeUnderFaults);
                    }
                    if world.is_sabotaged(Sabotage::PurgesUncoverPuts) {
                        let first = world.history().of(id).stored.first().map(|it| it.copy.clone());
                        let uncovered = first.map(|copy| world.stored(&disk, copy));
                        world.history().of(id).stored.extend(uncovered);
                    }
                    world.purges.update(|purges| purges + 1);
                    world.purged.notify();
                }
                Change::Drop(_) if world.is_sabotaged(Sabotage::OldCopiesAreKept) => {}
                Change::Drop(id) => {
                    world.note(node.index, Some(id), "drops its copy");
                    world.note_gone(&disk, disk.copies.get(&id).map(|_| id).into_iter());
                    disk.copies.remove(&id);
                    disk.archive.remove(&id);
                }
                Change::SetAside => {
                    world.note_gone(&disk, disk.copies.keys().copied());
                    world.history().count(CoveragePoint::CopiesSetAside);
                    disk.begin_setting_aside();
                }
                Change::IncarnationCounter(counter) => {
                    *disk.incarnations.last_mut().expect("a run has begun") = counter
                }
                Change::Assignment(assignment) => {
                    disk.migrations.insert(assignment.ticket, MigrationProgress::new(&assignment));
                }
                Change::Outbox(half, entry) => disk.outbox[half].push((self.number, entry)),
            }
        }
    }

    fn disk(&self) -> Ref<'_, Disk> {
        self.server.node().disk.borrow()
    }

    fn change(&self, change: Change) {
        self.changes.borrow_mut().push(change);
    }

    fn holds(&self, lock: Lock) -> bool {
        self.server.locks.0.borrow().contains(&(lock, self.number))
    }

    fn share(&self, lock: Lock) {
        self.server.locks.0.borrow_mut().insert((lock, self.number));
    }

    fn lock(&self, lock: Lock) {
        if self.server.locks.is_held(lock) && !self.holds(lock) {
            self.timed_out_on_lock.set(true);
        }
        self.share(lock);
    }
}

fn is_log(disk: &Disk, collection: CollectionId) -> bool {
    disk.cluster
        .collection(collection)
        .is_ok_and(|it| matches!(it.hidden, Some((HiddenKind::Log, _))))
}

fn is_votes(disk: &Disk, collection: CollectionId) -> bool {
    disk.cluster.voted_on(collection).is_some()
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        self.server.locks.0.borrow_mut().retain(|&(_, holder)| holder != self.number);
    }
}

impl Store for Transaction<'_> {
    fn commit_durably(&self) {
        self.is_durable.set(true);
    }

    fn cluster(&self) -> Rc<Cluster> {
        self.disk().cluster.clone()
    }

    fn hold_cluster(&self) -> Rc<Cluster> {
        self.share(Lock::Cluster);
        self.cluster()
    }

    fn release_cluster(&self) {
        assert!(self.changes.borrow().is_empty(), "something was written under the lock");
        self.server.locks.0.borrow_mut().remove(&(Lock::Cluster, self.number));
    }

    fn pin_watermark(&self) -> Watermark {
        let watermark = self.cluster().watermark;
        self.share(Lock::Round(watermark.round));
        let is_ignored = self.server.world.is_sabotaged(Sabotage::StampsIgnoreTheWatermark);
        if is_ignored { Watermark { time: 0, ..watermark } } else { watermark }
    }

    fn watermark_status(&self) -> WatermarkStatus {
        let Server { world, index, locks, .. } = self.server;
        let earlier = self.cluster().watermark.round.checked_sub(1);
        let has_earlier_writes = earlier.is_some_and(|round| locks.is_held(Lock::Round(round)));
        WatermarkStatus { clock: world.wall_time(*index), has_earlier_writes }
    }

    fn install(&self, me: NodeId, state: &State) {
        self.change(Change::Cluster(self.cluster().succeeded_by(me, state.clone())));
    }

    fn acceptor(&self) -> Acceptor<State> {
        self.disk().acceptor.clone()
    }

    fn save_acceptor(&self, acceptor: &Acceptor<State>) {
        self.change(Change::Acceptor(Box::new(acceptor.clone())));
    }

    fn visit(
        &self,
        collection: CollectionId,
        select: &Select,
        visitor: &mut Visitor,
    ) -> Option<Key> {
        let limit = match select {
            Select::Keys(_) => usize::MAX,
            Select::Spans { .. } if self.server.world.is_sabotaged(Sabotage::RangesEndEarly) => 1,
            Select::Spans { limit, .. } => *limit as usize,
        };
        let is_selected =
            |key: &Key| select.spans().any(|span| (span.first..=span.last).contains(key));
        let mut copies: BTreeMap<Key, Document> = (self.disk().copies_in(collection, Span::ALL))
            .filter(|(key, _)| is_selected(key))
            .map(|(key, copy)| (key, copy.clone()))
            .collect();
        for change in self.changes.borrow().iter() {
            if let Change::Copy((of, key), own) = change
                && *of == collection
                && is_selected(key)
            {
                copies.insert(*key, own.clone());
            }
        }
        let gave_up_at = match select {
            Select::Spans { scan_filter: Some(it), .. } => {
                scan_filter::sift(&self.server.world, it, &mut copies)
            }
            _ => None,
        };
        for (key, copy) in copies.into_iter().take(limit) {
            if visitor(key, copy.versions.clone(), &|| copy.content.clone()).is_break() {
                break;
            }
        }
        gave_up_at
    }

    /// It takes SQL to give more.
    fn query(&self, _: &Query) -> Reply {
        Reply::Summary(None)
    }

    fn index_progress(&self) -> Vec<IndexProgress> {
        Vec::new()
    }

    fn insert_or_lock(&self, collection: CollectionId, documents: &[(Key, Document)]) -> Vec<Key> {
        assert!(self.holds(Lock::Cluster), "a merge must hold the state that placed it");
        assert!(documents.is_sorted_by_key(|(key, _)| key), "rows are locked in key order");
        let mut inserted = Vec::new();
        for (key, document) in documents {
            self.lock(Lock::Row((collection, *key)));
            if !self.disk().copies.contains_key(&(collection, *key)) {
                self.replace(collection, *key, document);
                inserted.push(*key);
            }
        }
        inserted
    }

    fn replace(&self, collection: CollectionId, key: Key, document: &Document) {
        assert!(self.holds(Lock::Row((collection, key))));
        let mut document = document.clone();
        if self.server.world.is_sabotaged(Sabotage::RemovalsAreFinal)
            && document.versions.removal.is_some()
            && document.versions.removed_at().is_none()
        {
            document = document.removed(0);
        }
        self.change(Change::Copy((collection, key), document));
    }

    fn archived(
        &self,
        ChunkStack { collection, key, field }: ChunkStack,
        numbers: Range<u64>,
    ) -> Vec<Chunk> {
        let disk = self.disk();
        let stack = disk.archive.get(&(collection, key)).and_then(|shelves| shelves.get(field));
        let wanted = stack.into_iter().flatten().take(numbers.end as usize);
        wanted.skip(numbers.start as usize).cloned().collect()
    }

    fn archive(
        &self,
        ChunkStack { collection, key, field }: ChunkStack,
        first_number: u64,
        chunks: &[Chunk],
    ) {
        assert!(self.holds(Lock::Row((collection, key))));
        self.change(Change::Chunks((collection, key), field.into(), first_number, chunks.into()));
    }

    fn digests(&self, collection: CollectionId, spans: &[Span], most_copies: u32) -> Vec<Digest> {
        let disk = self.disk();
        if self.server.world.is_sabotaged(Sabotage::MovesCopyNothing)
            && disk.cluster.target().is_some()
        {
            return vec![(0, 0); spans.len()];
        }
        let copies: Vec<_> = disk.copies_in(collection, Span::ALL).collect();
        spans.iter().map(|&span| indexes::digest(&copies, span, most_copies)).collect()
    }

    fn find(&self, collection: CollectionId, search: &Search) -> Option<Vec<Place>> {
        let is_for_fold = matches!(search, Search::Timeline { order: SearchOrder::Operation, .. });
        let is_hidden = is_for_fold && self.server.world.is_sabotaged(Sabotage::NothingIsFolded);
        indexes::find(&self.disk(), collection, search).filter(|_| !is_hidden)
    }

    fn purge(&self, collection: CollectionId, copies: &[(Key, Versions)]) {
        for (key, versions) in copies {
            let id = (collection, *key);
            if !self.server.locks.is_held(Lock::Row(id))
                && self.disk().copies.get(&id).is_some_and(|copy| copy.versions == *versions)
            {
                self.lock(Lock::Row(id));
                self.change(Change::Purge(id));
            }
        }
    }

    fn drop_copies(&self, collection: CollectionId, spans: &[Span], limit: u32) -> Option<Key> {
        // Far fewer than it may, so that tidying takes several steps.
        let limit = MOST_DROPPED_AT_ONCE.min(limit as usize);
        let disk = self.disk();
        let copies = spans.iter().flat_map(|&span| disk.copies_in(collection, span));
        let keys: Vec<Key> = copies.map(|(key, _)| key).take(limit).collect();
        for &key in &keys {
            self.lock(Lock::Row((collection, key)));
            self.change(Change::Drop((collection, key)));
        }
        keys.get(limit - 1).copied()
    }

    fn set_aside(&self) {
        self.change(Change::SetAside);
    }

    fn own_incarnation_counter(&self) -> Option<IncarnationCounter> {
        let mut counter = *self.disk().incarnations.last()?;
        if self.server.has_written.take() {
            counter.count += 1;
            self.change(Change::IncarnationCounter(counter));
        }
        Some(counter)
    }

    fn count_of_incarnation(&self, incarnation: u64) -> Option<u64> {
        if self.server.world.is_sabotaged(Sabotage::AnyIncarnationIsAccepted) {
            return Some(u64::MAX);
        }
        self.disk()
            .incarnations
            .iter()
            .find(|counter| counter.incarnation == incarnation)
            .map(|counter| counter.count)
    }

    fn incarnation_counter_of(&self, node: NodeId) -> Option<IncarnationCounter> {
        self.disk().incarnation_counter_of(node)
    }

    fn trust(&self) -> Trust {
        self.server.trust()
    }

    fn raise_trust(&self, trust: Trust) {
        self.server.earn(trust);
    }

    fn report(&self) -> NodeReport {
        NodeReport {
            clock: self.server.world.wall_time(self.server.index),
            ..NodeReport::default()
        }
    }

    fn assign(&self, assignment: &Assignment) {
        self.change(Change::Assignment(Box::new(assignment.clone())));
    }

    fn migration_progress(&self) -> Vec<(u64, MigrationProgress)> {
        self.disk().migrations.clone().into_iter().collect()
    }

    fn outbox_has_room(&self, bytes: usize) -> bool {
        self.disk().outbox_bytes() + bytes <= self.server.world.plan.outbox_bytes
    }

    fn append_to_outbox(&self, entry: &OutboxEntry) {
        let half = self.server.active_half.get();
        self.share(Lock::Outbox(half));
        self.change(Change::Outbox(half, entry.clone()));
    }

    fn backlog(&self) -> Option<Backlog> {
        self.disk().backlog()
    }
}
