//! A transaction: its locks, and changes that reach the disk together or not at all.
//!
//! A store's methods cannot wait. So a transaction that meets another's lock goes on, and fails at
//! its commit, as it would under a short `lock_timeout`. Its caller first waits a little, so that
//! this happens only behind a transaction that stalls.

mod ledger;
mod store;

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::state::{Cluster, CollectionId, HiddenKind, State};
use ring_core::cluster::transaction::TxnId;
use ring_core::document::merge::Document;
use ring_core::document::operations::Chunk;
use ring_core::ports::ledger::Hold;
use ring_core::ports::store::Store;
use ring_core::protocol::incarnation::IncarnationCounter;
use ring_core::protocol::jobs::{Assignment, MigrationProgress};
use ring_core::protocol::message::Failure;
use ring_core::protocol::outbox::OutboxEntry;
use ring_core::protocol::paxos::Acceptor;

use super::disk::Disk;
use super::ledger::LedgerChange;
use super::link;
use super::server::Server;
use crate::checks;
use crate::faults::{crash_before_next_flush, crash_point};
use crate::history::{CoveragePoint, DocumentId, Promise, describe};
use crate::world::executor::{Executor, Signal};
use crate::world::plan::Sabotage;

/// Long enough for rounds of the GC watermark to pass, if nothing held them back.
const LONGEST_STALL_MILLIS: u64 = 3000;
/// Longer than a few commits that do not stall.
const SHORT_WAIT: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lock {
    Cluster,
    Round(u64),
    Outbox(usize),
    Terms(Hold),
    Record(TxnId),
    Row(DocumentId),
}

/// Each lock with the number of a transaction that holds it.
#[derive(Default)]
pub struct Locks(RefCell<BTreeSet<(Lock, u64)>>, Signal);

impl Locks {
    pub fn is_held(&self, lock: Lock) -> bool {
        self.0.borrow().iter().any(|&(held, _)| held == lock)
    }

    /// Waits a short while at most, if `is_in_the_way` while any write is under way.
    pub async fn give_way(&self, executor: &Executor, is_in_the_way: impl Fn() -> bool) {
        let is_written =
            || self.0.borrow().last().is_some_and(|it| it.0 >= Lock::Terms(Hold::Shared));
        let is_free = self.1.until(|| (!is_written() || !is_in_the_way()).then_some(()));
        executor.before(executor.now() + SHORT_WAIT, is_free).await;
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
    Ledger(LedgerChange),
}

pub struct Transaction<'a> {
    server: &'a Server,
    number: u64,
    changes: RefCell<Vec<Change>>,
    timed_out_on_lock: Cell<bool>,
    is_durable: Cell<bool>,
    /// Whether it flushes even if it changes nothing.
    flushes_earlier: Cell<bool>,
    /// For [`Sabotage::RoundsIgnoreStagedWrites`].
    hides_records: Cell<bool>,
}

impl<'a> Transaction<'a> {
    pub fn begin(server: &'a Server) -> Self {
        let number = server.world.executor.serial();
        let (changes, timed_out_on_lock, is_durable, flushes_earlier, hides_records) =
            Default::default();
        Transaction {
            server,
            number,
            changes,
            timed_out_on_lock,
            is_durable,
            flushes_earlier,
            hides_records,
        }
    }

    pub fn has_met_a_lock(&self) -> bool {
        self.timed_out_on_lock.get()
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
            Change::Ledger(LedgerChange::Term(..)) => {
                self.server.world.is_sabotaged(Sabotage::TermsAreNotFlushed)
            }
            Change::Ledger(LedgerChange::Part(_, Some(_))) => {
                self.server.world.is_sabotaged(Sabotage::StagesAreNotFlushed)
            }
            _ => false,
        };
        (self.is_durable.get() || self.flushes_earlier.get())
            && !self.changes.borrow().iter().any(is_spared)
    }

    pub fn commit_at_once(self) {
        let (world, node) = (&self.server.world, self.server.node());
        // Locking a row writes WAL, so a merge that changes nothing still has something to flush.
        let has_locked = self.is_durable.get() && self.holds_any(|it| matches!(it, Lock::Row(_)));
        if self.changes.borrow().is_empty() && !self.flushes_earlier.get() && !has_locked {
            return;
        } else if self.is_flushed() {
            node.unflushed.take();
        } else {
            node.unflushed.borrow_mut().push(self.disk().clone());
            let is_routine =
                !self.is_durable.get() && self.holds_any(|lock| matches!(lock, Lock::Record(_)));
            crash_before_next_flush(world, node.index, is_routine);
        }
        for change in self.changes.take() {
            let mut disk = node.disk.borrow_mut();
            if matches!(
                change,
                Change::Acceptor(_) | Change::Copy(..) | Change::Outbox(..) | Change::Ledger(_)
            ) {
                self.server.has_written.set(true);
            }
            match change {
                Change::Cluster(cluster) => {
                    world.note(node.index, None, format!("installs {}", describe(&cluster)));
                    if cluster.member(cluster.me.fenced()).is_some()
                        && node.disk_clone.get().is_none()
                        && cluster.me != disk.cluster.me
                        && !checks::fencing::cannot_read_its_removal(self.server, &disk.cluster)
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
                Change::Ledger(change) => {
                    checks::ledgers::changed(self.server, &disk.ledger, &change);
                    disk.ledger.apply(change);
                }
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

    fn holds_any(&self, is_meant: impl Fn(Lock) -> bool) -> bool {
        let locks = self.server.locks.0.borrow();
        locks.iter().any(|&(lock, holder)| is_meant(lock) && holder == self.number)
    }

    fn wait_for(&self, lock: Lock) {
        if self.server.locks.0.borrow().iter().any(|it| it.0 == lock && it.1 != self.number) {
            self.timed_out_on_lock.set(true);
        }
    }

    fn lock(&self, lock: Lock) {
        self.wait_for(lock);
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
        // One that met a lock may have been a trial by a waiter, which must not wake itself.
        if !self.has_met_a_lock() {
            self.server.locks.1.notify();
        }
    }
}
