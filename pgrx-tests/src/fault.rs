//! The ways in which one node can fail, as values, so that a test can run under each in turn.

use crate::cluster::Cluster;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Killed,
    Frozen,
    /// Cut off in both directions.
    Isolated,
    /// Others cannot reach it, but it reaches them.
    CutInbound,
    /// It cannot reach others, but they reach it.
    CutOutbound,
    /// It acts on other nodes' requests, but they never get its replies.
    RepliesLost,
}

impl Fault {
    pub const EACH: [Self; 6] = [
        Self::Killed,
        Self::Frozen,
        Self::Isolated,
        Self::CutInbound,
        Self::CutOutbound,
        Self::RepliesLost,
    ];
}

impl Cluster {
    pub fn inflict(&self, fault: Fault, name: &str) {
        let others = self.names().into_iter().filter(|&other| other != name);
        match fault {
            Fault::Killed => self.kill(name),
            Fault::Frozen => self.freeze(name),
            Fault::Isolated => self.isolate(name),
            Fault::CutInbound => others.for_each(|other| self.cut(other, name)),
            Fault::CutOutbound => others.for_each(|other| self.cut(name, other)),
            Fault::RepliesLost => others.for_each(|other| self.cut_replies(other, name)),
        }
    }

    /// Ends a fault. For a network fault this ends every cut, and discards the traffic that was
    /// held.
    pub fn lift(&self, fault: Fault, name: &str) {
        match fault {
            Fault::Killed => self.start_node(name),
            Fault::Frozen => self.thaw(name),
            _ => {
                self.lose_held_traffic();
                self.heal();
            }
        }
    }

    /// Runs `meanwhile` under a fault. The fault is lifted after a panic too, or a client thread
    /// that waits on a frozen node would keep the failed test from ending.
    pub fn with_fault(&self, fault: Fault, name: &str, meanwhile: impl FnOnce()) {
        self.inflict(fault, name);
        let _lift = LiftOnDrop { cluster: self, fault, name };
        meanwhile();
    }
}

struct LiftOnDrop<'a> {
    cluster: &'a Cluster,
    fault: Fault,
    name: &'a str,
}

impl Drop for LiftOnDrop<'_> {
    fn drop(&mut self) {
        self.cluster.lift(self.fault, self.name);
    }
}
