//! A replica's part in read leases: it gives grants, names their holders, marks what it merges, and
//! says whether it read under a lease of its own.
//!
//! A write is *settled* once a quorum has it, and so has each holder that this quorum named. A holder
//! has every settled write, and shows no other alone. `replica` calls this for each batch, and so do
//! a commit and a read of this node's own copy.

use crate::cluster::lease::{CatchUpId, Mark};
use crate::cluster::state::{Cluster, CollectionId};
use crate::document::key::{Key, Span};
use crate::document::version::NodeId;
use crate::ports::store::Store;
use crate::protocol::copies::Write;
use crate::protocol::leasing::{LeaseReply, LeaseRequest};
use crate::protocol::message::Reply;
use crate::query::excerpt::Excerpt;

pub(super) fn answer(store: &impl Store, cluster: &Cluster, request: LeaseRequest) -> Reply {
    let me = cluster.me;
    Reply::Leasing(match request {
        LeaseRequest::Grant(holder) if holder == me || cluster.member(holder).is_none() => {
            LeaseReply::Granted(None)
        }
        LeaseRequest::Grant(holder) => {
            let is_prompt = store.is_prompt(holder);
            LeaseReply::Granted(
                store.change_leases(|it, now| it.given.give(me, holder, is_prompt, now)),
            )
        }
        LeaseRequest::Revoke(holder) => {
            LeaseReply::Revoked(store.change_leases(|it, now| it.given.revoke(me, holder, now)))
        }
        LeaseRequest::Writers => LeaseReply::Writers(store.writers()),
    })
}

/// The holders that this node names. A write must ask after it has pinned the GC watermark, since a
/// later holder waits for the pins. A read must ask after it has read, since a later holder gets
/// all that it saw.
pub fn holders(store: &impl Store, cluster: &Cluster) -> Vec<NodeId> {
    store.leases(|table, now| table.given.holders(cluster, now))
}

/// Marks writes that this transaction merges, and that may not be settled. The GC watermark must be
/// pinned.
pub fn mark(store: &impl Store, me: NodeId, writes: &[Write]) {
    if store.leases(|table, _| writes.iter().any(|it| table.is_tracking(me, it.collection))) {
        let writer = store.own_number();
        store.change_leases(|table, _| {
            writes.iter().for_each(|it| table.mark(me, it.collection, it.key, writer));
        });
    }
}

/// Notes that this transaction merges a part of one that stays staged.
pub(super) fn note_tear(store: &impl Store) {
    store.change_leases(|table, _| table.tears += 1);
}

/// Notes a tear if a staged transaction has one of these keys. What is merged may have that one's write
/// in it, as a repair or the row's next writer brings it. The keys must ascend.
pub(super) fn note_merge<'k>(
    store: &impl Store,
    collection: CollectionId,
    keys: impl Iterator<Item = &'k Key>,
) {
    let me = store.cluster().me;
    if store.leases(|table, _| table.is_tracking(me, collection))
        && !store.marks(collection, &Vec::from_iter(keys.copied().map(Span::of))).is_empty()
    {
        note_tear(store);
    }
}

/// A read that may turn out to need no other replica.
pub struct LeasedRead {
    collection: CollectionId,
    caught_up: CatchUpId,
}

impl LeasedRead {
    /// Call this before looking for staged writes. `is_wanted` counts the read towards a lease.
    pub fn begin(
        store: &impl Store,
        cluster: &Cluster,
        collection: CollectionId,
        is_wanted: bool,
    ) -> Option<LeasedRead> {
        let (is_counted, caught_up) = store.leases(|table, _| {
            (
                !is_wanted || table.count_read(cluster.me, collection),
                table.caught_up(cluster, collection),
            )
        });
        if !is_counted {
            store.change_leases(|table, now| table.begin_counting(cluster.me, collection, now));
        }
        Some(LeasedRead { collection, caught_up: caught_up? })
    }

    /// Whether this node's copies in `spans` are the answer for all replicas. Call this after they
    /// were read, since the process may have stood still for any time before that.
    pub fn is_enough(self, store: &impl Store, cluster: &Cluster, mut spans: Vec<Span>) -> bool {
        let (LeasedRead { collection, caught_up }, me) = (self, cluster.me);
        spans.sort_unstable();
        store.leases(|table, now| {
            table.covers(cluster, collection, caught_up, &spans, now)
                && !table.is_marked(me, collection, &spans)
        })
    }

    /// Adds the marked keys to an excerpt that has just been read. None if the lease has ended.
    pub(super) fn vouch_for(
        self,
        store: &impl Store,
        cluster: &Cluster,
        mut excerpt: Box<Excerpt>,
    ) -> Option<Box<Excerpt>> {
        excerpt.unsettled =
            self.unsettled(store, cluster, Span::ALL)?.iter().map(|it| it.key).collect();
        Some(excerpt)
    }

    /// As [`Self::is_enough`], but returns the marks in the way. None if the lease is.
    pub fn unsettled(
        &self,
        store: &impl Store,
        cluster: &Cluster,
        span: Span,
    ) -> Option<Vec<Mark>> {
        let is_within = |mark: &Mark| (span.first..=span.last).contains(&mark.key);
        store.leases(|table, now| {
            let marks = table.marks_of(cluster.me, self.collection).copied().filter(is_within);
            table
                .covers(cluster, self.collection, self.caught_up, &[span], now)
                .then(|| marks.collect())
        })
    }
}
