//! What a node has committed, and the keeper's short transactions on it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ring_core::keeper::{Chores, Hint, HintPlace};
use ring_core::merge::Document;
use ring_core::message::Write;
use ring_core::outbox::{Backlog, Entry, Receipt};
use ring_core::paxos::{Acceptor, Ballot};
use ring_core::state::{Cluster, State};
use ring_core::version::NodeId;

use crate::history::{DocumentId, Feat};
use crate::plan::{MAINTENANCE_INTERVAL, Sabotage};
use crate::server::Server;
use crate::transaction::Lock;

/// Small, so that a backlog takes several deliveries.
const MOST_HINTS_AT_ONCE: usize = 8;

pub struct Disk {
    pub cluster: Rc<Cluster>,
    pub acceptor: Acceptor<State>,
    pub copies: BTreeMap<DocumentId, Document>,
    /// Each entry with the number of its transaction.
    pub outbox: [Vec<(u64, Entry)>; 2],
    hints: BTreeMap<(NodeId, HintPlace), Vec<Write>>,
}

impl Disk {
    pub fn new(cluster: Rc<Cluster>) -> Disk {
        let (acceptor, copies, outbox, hints) = Default::default();
        Disk { cluster, acceptor, copies, outbox, hints }
    }

    pub fn install(&mut self, cluster: Rc<Cluster>) {
        self.copies.retain(|&(collection, _), _| cluster.collection(collection).is_ok());
        self.acceptor = Acceptor::default();
        self.cluster = cluster;
    }

    pub fn backlog(&self) -> Option<Backlog> {
        let entries = self.outbox.iter().flatten().map(|&(number, _)| number);
        let numbers = entries.chain(self.hints.keys().map(|&(_, (number, _))| number));
        Some(Backlog { oldest: numbers.clone().min()?, newest: numbers.max()? })
    }
}

impl Chores for Server {
    fn drain_outbox(&self, delivered: &dyn Fn(Receipt) -> bool) -> bool {
        let half = 1 - self.active_half.get();
        if self.locks.is_held(Lock::Outbox(half)) {
            return false;
        }
        let mut disk = self.node().disk.borrow_mut();
        for (number, entry) in std::mem::take(&mut disk.outbox[half]) {
            for &(node, _) in &entry.owed {
                if !delivered(Receipt { entry: entry.id, node })
                    && !self.world.is_sabotaged(Sabotage::NoHintsAndNoRepair)
                {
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
        let mut nodes: Vec<_> = self.node().disk.borrow().hints.keys().map(|key| key.0).collect();
        nodes.dedup();
        nodes
    }

    fn hints(&self, node: NodeId, _bytes: usize) -> Vec<Hint> {
        let disk = self.node().disk.borrow();
        let owed = disk.hints.iter().filter(|((to, _), _)| *to == node).take(MOST_HINTS_AT_ONCE);
        owed.map(|(&(_, place), writes)| Hint { place, writes: writes.clone() }).collect()
    }

    fn remove_hints(&self, node: NodeId, places: &[HintPlace]) {
        for &place in places {
            self.node().disk.borrow_mut().hints.remove(&(node, place));
        }
    }

    fn open_vote(&self) -> Option<Ballot> {
        self.node().disk.borrow().acceptor.accepted().map(|&(ballot, _)| ballot)
    }

    fn doubts(&self) -> u64 {
        self.doubts.get()
    }

    fn maintenance_interval(&self) -> Duration {
        let is_idle = self.world.is_sabotaged(Sabotage::NoHintsAndNoRepair);
        if is_idle { Duration::from_secs(86_400) } else { MAINTENANCE_INTERVAL }
    }
}
