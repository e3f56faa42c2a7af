//! What a server remembers about read leases: the grants that it has given and taken, the
//! collections that it may read alone, and the writes that it may not show alone yet.
//!
//! None of this is on disk. A holder that restarts has no lease, and a grantor that restarts acts as
//! if it had granted to all, for as long as a grant lasts. `replica::leases` and the lease tasks of
//! `maintenance` work on it. One table serves all of a server's databases, so each entry names its node.

mod grants;
mod marks;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrayvec::ArrayVec;

pub use self::grants::Grants;
pub use self::marks::{Mark, Marks};
use super::state::{Cluster, CollectionId, MAX_MEMBERS};
use crate::document::key::{Key, Span};
use crate::document::version::NodeId;

/// A point on a clock that never stops, and that all of a server's processes share.
pub type LeaseTime = Duration;

/// How long a grantor keeps its promise after each renewal, and so the longest that a write waits
/// for a holder that is gone.
pub const GRANT_TIME: Duration = Duration::from_secs(1);
/// How long a holder relies on a grant, from when it asked. The rest allows for clocks whose rates
/// differ by a tenth.
pub const RELIED_ON_FOR: Duration = Duration::from_millis(900);
/// About as many reads as a lease must save to be worth one step of catching up.
pub const READS_PER_STEP: u64 = 32;
/// How long a collection that nobody reads keeps its lease, or its count of reads towards one.
const KEPT_FOR: Duration = Duration::from_secs(300);
const COUNTED_FOR: Duration = Duration::from_secs(10);
const MOST_LEASES: usize = 512;

pub struct LeaseTable {
    pub given: Grants,
    /// Counts the merges that may have left a part of a staged transaction in the copies.
    pub tears: u64,
    taken: ArrayVec<Taken, MAX_MEMBERS>,
    leases: ArrayVec<Lease, MOST_LEASES>,
    marks: Marks,
    /// Orders the grants taken and the catch-ups begun.
    serial: u64,
}

struct Taken {
    me: NodeId,
    grantor: NodeId,
    /// While this stays the same, the grantor has named this node without a gap.
    generation: u64,
    serial: u64,
    until: LeaseTime,
}

struct Lease {
    me: NodeId,
    collection: CollectionId,
    reads: AtomicU64,
    reads_spent: u64,
    /// The count of reads at the last look, and when it was last seen to rise.
    last_use: (u64, LeaseTime),
    /// Set from the first catch-up on. Merges are marked only while it is.
    tracking: Option<Tracking>,
}

#[derive(Clone, Copy)]
struct Tracking {
    placement_epoch: u64,
    since: u64,
    /// The last catch-up that ended. It covers the grants with lower serials.
    caught_up: Option<CatchUpId>,
}

/// Identifies one catch-up, and so the lease that it gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CatchUpId(u64);

/// One row of `ring.leases`.
pub struct LeaseStatus {
    pub collection: CollectionId,
    /// Whether it covers all of this node's slots now.
    pub is_held: bool,
    /// The grantors that count now. It is empty until the first catch-up has ended.
    pub grantors: Vec<NodeId>,
    pub unsettled: usize,
}

impl Lease {
    fn unspent_reads(&self) -> u64 {
        self.reads.load(Relaxed) - self.reads_spent
    }

    fn is_wanted(&self) -> bool {
        self.tracking.is_some() || self.unspent_reads() >= READS_PER_STEP
    }
}

impl LeaseTable {
    /// `random` keeps this run's generations apart from those of earlier runs.
    pub fn new(now: LeaseTime, random: u64) -> LeaseTable {
        LeaseTable {
            given: Grants::new(now, random),
            tears: 0,
            taken: ArrayVec::new(),
            leases: ArrayVec::new(),
            marks: Marks::NONE,
            serial: 0,
        }
    }

    fn lease(&self, me: NodeId, collection: CollectionId) -> Option<&Lease> {
        self.leases.iter().find(|it| (it.me, it.collection) == (me, collection))
    }

    fn lease_mut(&mut self, me: NodeId, collection: CollectionId) -> Option<&mut Lease> {
        self.leases.iter_mut().find(|it| (it.me, it.collection) == (me, collection))
    }

    /// Counts a read that a lease would serve. Returns false if [`Self::begin_counting`] is due.
    pub fn count_read(&self, me: NodeId, collection: CollectionId) -> bool {
        let lease = self.lease(me, collection);
        lease.map(|it| it.reads.fetch_add(1, Relaxed)).is_some() || self.leases.is_full()
    }

    pub fn begin_counting(&mut self, me: NodeId, collection: CollectionId, now: LeaseTime) {
        if !self.count_read(me, collection) {
            let (reads, reads_spent, last_use) = (1.into(), 0, (0, now));
            self.leases.push(Lease {
                me,
                collection,
                reads,
                reads_spent,
                last_use,
                tracking: None,
            });
        }
    }

    /// Counts as many reads as one step of catching up takes.
    pub fn demand(&mut self, me: NodeId, collection: CollectionId, now: LeaseTime) {
        (0..READS_PER_STEP).for_each(|_| self.begin_counting(me, collection, now));
    }

    /// Takes the price of a step of catching up from the reads that were counted, if they cover it.
    pub fn pay_for_step(&mut self, me: NodeId, collection: CollectionId) -> bool {
        let lease =
            self.lease_mut(me, collection).filter(|it| it.unspent_reads() >= READS_PER_STEP);
        lease.map(|it| it.reads_spent += READS_PER_STEP).is_some()
    }

    /// Forgets the leases that nobody uses, and those of this node's that `cluster` has outdated.
    pub fn expire(&mut self, cluster: &Cluster, now: LeaseTime) {
        let LeaseTable { taken, leases, marks, .. } = self;
        leases.retain(|lease| {
            let reads = lease.reads.load(Relaxed);
            if reads != lease.last_use.0 {
                lease.last_use = (reads, now);
            }
            let is_outdated = |it: Tracking| {
                lease.me == cluster.me
                    && (it.placement_epoch != cluster.placement_epoch
                        || cluster.collection(lease.collection).is_err())
            };
            let kept_for = if lease.tracking.is_some() { KEPT_FOR } else { COUNTED_FOR };
            let is_kept =
                now < lease.last_use.1 + kept_for && !lease.tracking.is_some_and(is_outdated);
            if !is_kept {
                marks.remove(lease.me, lease.collection, |_| true);
            }
            is_kept
        });
        taken.retain(|it| now < it.until + KEPT_FOR);
    }

    /// The collections for which this node should have grants.
    pub fn wanted(&self, me: NodeId) -> Vec<CollectionId> {
        let wanted = self.leases.iter().filter(|it| it.me == me && it.is_wanted());
        wanted.map(|it| it.collection).collect()
    }

    /// Records a grant that was asked for at `asked_at`.
    pub fn take(&mut self, me: NodeId, grantor: NodeId, generation: u64, asked_at: LeaseTime) {
        let is_pair = |it: &Taken| (it.me, it.grantor) == (me, grantor);
        self.taken.retain(|it| !is_pair(it) || it.generation == generation);
        let until = asked_at + RELIED_ON_FOR;
        match self.taken.iter_mut().find(|it| is_pair(it)) {
            Some(taken) => taken.until = until,
            None => {
                self.serial += 1;
                let _ = self.taken.try_push(Taken {
                    me,
                    grantor,
                    generation,
                    serial: self.serial,
                    until,
                });
            }
        }
    }

    fn running(&self, me: NodeId, now: LeaseTime) -> impl Iterator<Item = &Taken> {
        self.taken.iter().filter(move |it| it.me == me && now < it.until)
    }

    /// Whether a grant runs that the collection's lease does not count yet.
    pub fn needs_catch_up(&self, me: NodeId, collection: CollectionId, now: LeaseTime) -> bool {
        let caught_up = self.lease(me, collection).and_then(|it| it.tracking?.caught_up);
        self.running(me, now).any(|it| caught_up.is_none_or(|last| last.0 < it.serial))
    }

    /// Begins to mark merges, and returns the grantors that must take part.
    pub fn begin_catch_up(
        &mut self,
        cluster: &Cluster,
        collection: CollectionId,
        now: LeaseTime,
    ) -> Option<(CatchUpId, Vec<NodeId>)> {
        let (me, placement_epoch) = (cluster.me, cluster.placement_epoch);
        // One that is renewed later would otherwise count without having taken part.
        self.taken.retain(|it| it.me != me || now < it.until);
        self.serial += 1;
        let since = self.serial;
        let tracking = &mut self.lease_mut(me, collection)?.tracking;
        tracking.take_if(|it| it.placement_epoch != placement_epoch);
        tracking.get_or_insert(Tracking { placement_epoch, since, caught_up: None });
        Some((CatchUpId(since), self.running(me, now).map(|it| it.grantor).collect()))
    }

    /// Whether merges have been marked ever since the catch-up began, and its grants have had no gap.
    pub fn may_go_on(
        &self,
        me: NodeId,
        collection: CollectionId,
        id: CatchUpId,
        grantors: &[NodeId],
        now: LeaseTime,
    ) -> bool {
        let runs =
            |grantor| self.running(me, now).any(|it| it.grantor == grantor && it.serial < id.0);
        self.lease(me, collection).and_then(|it| it.tracking).is_some_and(|it| it.since <= id.0)
            && grantors.iter().copied().all(runs)
    }

    pub fn end_catch_up(&mut self, me: NodeId, collection: CollectionId, id: CatchUpId) {
        let tracking = self.lease_mut(me, collection).and_then(|it| it.tracking.as_mut());
        if let Some(tracking) = tracking.filter(|it| it.since <= id.0) {
            tracking.caught_up = Some(id);
        }
    }

    /// The catch-up that this node's lease rests on, whether or not its grants still run.
    pub fn caught_up(&self, cluster: &Cluster, collection: CollectionId) -> Option<CatchUpId> {
        let tracking = self.lease(cluster.me, collection)?.tracking?;
        tracking.caught_up.filter(|_| tracking.placement_epoch == cluster.placement_epoch)
    }

    /// Whether the lease from this catch-up has a majority for each of this node's slots in `spans`.
    pub fn covers(
        &self,
        cluster: &Cluster,
        collection: CollectionId,
        id: CatchUpId,
        spans: &[Span],
        now: LeaseTime,
    ) -> bool {
        let (me, Ok(placement)) = (cluster.me, cluster.placement(collection)) else { return false };
        let lists = placement.lists_holding(spans.iter().copied());
        let sets = lists.into_iter().flat_map(|list| placement.replica_sets(list));
        let mut quorums = sets.filter(|it| it.contains(me)).map(|it| it.quorum(cluster));
        self.caught_up(cluster, collection) == Some(id)
            && quorums.all(|it| it.is_met_by(|node| self.backs(me, id, node, now)))
    }

    fn backs(&self, me: NodeId, id: CatchUpId, node: NodeId, now: LeaseTime) -> bool {
        node == me || self.running(me, now).any(|it| it.grantor == node && it.serial < id.0)
    }

    pub fn is_tracking(&self, me: NodeId, collection: CollectionId) -> bool {
        self.lease(me, collection).is_some_and(|it| it.tracking.is_some())
    }

    /// Marks a key that the transaction `writer` merges. With no room for that, the lease ends.
    pub fn mark(&mut self, me: NodeId, collection: CollectionId, key: Key, writer: u64) {
        if self.is_tracking(me, collection) && !self.marks.add(me, collection, key, writer) {
            self.leases.retain(|it| (it.me, it.collection) != (me, collection));
            self.marks.remove(me, collection, |_| true);
        }
    }

    pub fn marks_of(&self, me: NodeId, collection: CollectionId) -> impl Iterator<Item = &Mark> {
        self.marks.of(me, collection)
    }

    /// `spans` must be disjoint and ascend.
    pub fn is_marked(&self, me: NodeId, collection: CollectionId, spans: &[Span]) -> bool {
        self.marks.of(me, collection).any(|mark| {
            let span = spans.get(spans.partition_point(|span| span.last < mark.key));
            span.is_some_and(|span| span.first <= mark.key)
        })
    }

    /// `numbers` must ascend.
    pub fn unmark(&mut self, me: NodeId, collection: CollectionId, numbers: &[u64]) {
        self.marks.remove(me, collection, |mark| numbers.binary_search(&mark.number).is_ok());
    }

    pub fn statuses(&self, cluster: &Cluster, now: LeaseTime) -> Vec<LeaseStatus> {
        let status = |collection| {
            let caught_up = self.caught_up(cluster, collection);
            let counts =
                |&node: &NodeId| caught_up.is_some_and(|id| self.backs(cluster.me, id, node, now));
            let grantors = cluster.peers().map(|it| it.id).filter(counts).collect();
            let is_held =
                caught_up.is_some_and(|id| self.covers(cluster, collection, id, &[Span::ALL], now));
            LeaseStatus {
                collection,
                is_held,
                grantors,
                unsettled: self.marks.of(cluster.me, collection).count(),
            }
        };
        self.wanted(cluster.me).into_iter().map(status).collect()
    }
}
