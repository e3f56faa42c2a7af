//! The outbox's tables, for the core's drain: changes that reach the disk together, or not at all.

use ring_core::document::version::NodeId;
use ring_core::ports::outbox::{OutboxTables, Owed};
use ring_core::protocol::outbox::{OutboxEntry, Receipt};

use super::server::Server;
use super::transaction::Lock;
use crate::checks;
use crate::faults::short_transaction_commits;
use crate::history::CoveragePoint;
use crate::world::plan::Sabotage;

/// A change to the outbox. The number says which of its two tables it concerns.
pub enum OutboxChange {
    Hint(usize, Owed<usize>),
    DroppedHint(usize, Owed<usize>),
    Truncate(usize),
    FreeHints,
}

/// Runs `work` in a transaction of the maintenance worker. Returns `None` if that was rolled back.
pub fn transaction<T>(server: &Server, work: impl FnOnce(&Server) -> T) -> Option<T> {
    let (world, result) = (&server.world, work(server));
    let mut changes = server.outbox_changes.take();
    if changes.is_empty() {
        return Some(result);
    }
    let commits = short_transaction_commits(server);
    if !commits {
        world.history().count(CoveragePoint::DrainInterrupted);
        let is_torn = world.is_sabotaged(Sabotage::DrainsAreNotAtomic);
        changes.retain(|change| is_torn && matches!(change, OutboxChange::Truncate(_)));
    }
    let mut removed = Vec::new();
    changes.into_iter().for_each(|change| apply(server, change, &mut removed));
    checks::outbox::drained(server, &removed);
    commits.then_some(result)
}

fn apply(server: &Server, change: OutboxChange, removed: &mut Vec<(u64, OutboxEntry)>) {
    let (world, mut disk) = (&server.world, server.node().disk_to_flush());
    match change {
        OutboxChange::Hint(..) | OutboxChange::DroppedHint(..)
            if world.is_sabotaged(Sabotage::NoHintsAndNoRepair) => {}
        OutboxChange::Hint(half, Owed { row, receipt, .. }) => {
            let (number, OutboxEntry { id, writes, .. }) = disk.outbox[half][row].clone();
            disk.hints.insert((receipt.node, (number, id)), writes);
            world.history().count(CoveragePoint::Hint);
        }
        OutboxChange::DroppedHint(half, Owed { row, receipt, count, .. }) => {
            let number = disk.outbox[half][row].0;
            disk.drop_hint(receipt.node, count, number);
            world.history().count(CoveragePoint::DroppedHints);
        }
        OutboxChange::Truncate(half) => removed.append(&mut disk.outbox[half]),
        OutboxChange::FreeHints => disk.hints.clear(),
    }
}

impl OutboxTables for Server {
    type Row = usize;

    fn active_half(&self) -> usize {
        self.active_half.get()
    }

    fn is_empty(&self, half: usize) -> bool {
        self.node().disk.borrow().outbox[half].is_empty() && self.try_lock(half)
    }

    /// Nothing else runs before this transaction ends, so the lock need not be kept.
    fn try_lock(&self, half: usize) -> bool {
        !self.locks.is_held(Lock::Outbox(half))
    }

    fn owed(&self, half: usize) -> Vec<Owed<usize>> {
        let mut all = Vec::new();
        for (row, (_, entry)) in self.node().disk.borrow().outbox[half].iter().enumerate() {
            all.extend(entry.owed.iter().map(|&(node, count)| Owed {
                row,
                receipt: Receipt { entry: entry.id, node },
                count,
                has_writes: !entry.writes.is_empty(),
            }));
        }
        all
    }

    fn add_hints(&self, half: usize, owed: Vec<Owed<usize>>) {
        let changes = owed.into_iter().map(|owed| OutboxChange::Hint(half, owed));
        self.outbox_changes.borrow_mut().extend(changes);
    }

    fn add_dropped_hints(&self, half: usize, owed: Vec<Owed<usize>>) {
        let changes = owed.into_iter().map(|owed| OutboxChange::DroppedHint(half, owed));
        self.outbox_changes.borrow_mut().extend(changes);
    }

    fn truncate(&self, half: usize) {
        assert!(self.try_lock(half), "a commit is still appending to this half");
        self.outbox_changes.borrow_mut().push(OutboxChange::Truncate(half));
    }

    /// Here each commit counts the bytes itself.
    fn measure(&self) {}

    fn hinted_among(&self, nodes: &[NodeId]) -> Vec<NodeId> {
        let disk = self.node().disk.borrow();
        let is_hinted = |node: &NodeId| disk.hints.keys().any(|(to, _)| to == node);
        nodes.iter().copied().filter(is_hinted).collect()
    }

    fn free_hints(&self) {
        if !self.node().disk.borrow().hints.is_empty() {
            self.outbox_changes.borrow_mut().push(OutboxChange::FreeHints);
        }
    }
}
