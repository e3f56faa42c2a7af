//! The ways in which one node can fail, as values, so that one history can be run under each.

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
    /// It acts on what others ask, but they never hear so.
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

    /// Ends a fault. For a fault of the network that ends every cut, and loses what they held.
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

    /// Lifts the fault after a panic too: a client of a frozen node would never see the test fail.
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
