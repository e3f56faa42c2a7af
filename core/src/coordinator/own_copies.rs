//! Decides whether this node's copies alone answer a read, so that it needs no request.
//!
//! They do if the level needs no other replica, or under a lease. The order matters: look for staged
//! writes, read or take a snapshot, and only then check. `ring.get`, a scan for one id and the
//! extension's ordinary plans call this.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::gather::{Fanout, Gather, Reliance};
use super::read::{Reader, Sources};
use super::under_latest_state;
use crate::cluster::error::Error;
use crate::cluster::lease::Mark;
use crate::cluster::placement::Placement;
use crate::cluster::quorum::Level;
use crate::cluster::state::{Cluster, CollectionId};
use crate::document::key::{Key, Span};
use crate::document::version::NodeId;
use crate::ports::host::{Host, Instant, TimerKind};
use crate::ports::store::Store;
use crate::ports::trust::Trust;
use crate::protocol::copies::{Depth, Read, Select};
use crate::protocol::message::Reply;
use crate::protocol::staging::ReadOrQuery;
use crate::query::Content;
use crate::replica::leases::LeasedRead;

/// How long a snapshot waits for staged writes. Its statement may not need their rows at all.
const STAGED_PATIENCE: Duration = Duration::from_millis(50);
const LEASE_POLL: Duration = Duration::from_millis(20);

/// Why this node may answer alone.
#[derive(Clone, Copy, PartialEq)]
pub enum Footing {
    /// The level needs no other replica.
    Level,
    Lease,
}

impl Footing {
    /// None if this node does not store all of `span`, or if no lease would help.
    pub fn of(cluster: &Cluster, placement: &Placement, span: Span, level: Level) -> Option<Self> {
        let (lists, is_me) = (placement.lists_holding([span].into_iter()), |it| it == cluster.me);
        let needs_no_other =
            |&list: &usize| placement.needs(list, level).iter().all(|it| it.is_met_by(is_me));
        // A fenced or removed node is not among the replicas, so it needs no check of its own.
        if !lists.iter().all(|&list| placement.lists()[list].contains(&cluster.me)) {
            None
        } else if lists.iter().all(|&list| Reliance::allows_lease(cluster, placement, list, level))
        {
            Some(Footing::Lease)
        } else {
            lists.iter().all(needs_no_other).then_some(Footing::Level)
        }
    }
}

pub struct OwnRead {
    cluster: Rc<Cluster>,
    collection: CollectionId,
    span: Span,
    leased: Option<LeasedRead>,
    /// Whether another node's commit may be staged here, which the read must see.
    heeds_staged: bool,
}

impl OwnRead {
    pub fn begin(
        host: &impl Host,
        store: &impl Store,
        collection: CollectionId,
        span: Span,
        level: Level,
    ) -> Option<OwnRead> {
        let (cluster, level) = (host.cluster(), level.max(Level::One));
        let placement = cluster.placement(collection).ok()?;
        if host.clock_is_disputed() || !host.trust().reaches(Trust::FOR_OWN_CLIENTS, &cluster) {
            return None;
        }
        let leased = match Footing::of(&cluster, &placement, span, level)? {
            Footing::Level => None,
            Footing::Lease
                if host.relies_on_leases() && host.expects_lease(cluster.me, collection) =>
            {
                Some(LeasedRead::begin(store, &cluster, collection, true)?)
            }
            Footing::Lease => return None,
        };
        let is_strong = |list| cluster.is_strong(&placement, list, level);
        let heeds_staged = leased.is_some()
            || (!cluster.is_alone()
                && placement.lists_holding([span].into_iter()).into_iter().any(is_strong));
        Some(OwnRead { cluster, collection, span, leased, heeds_staged })
    }

    pub fn meets_staged(&self, store: &impl Store) -> bool {
        self.heeds_staged && !store.marks(self.collection, &[self.span]).is_empty()
    }

    /// Waits for the writes that are staged now, and returns false if one is left at `deadline`.
    async fn await_staged(&self, host: &impl Host, store: &impl Store, deadline: Instant) -> bool {
        if !self.meets_staged(store) {
            return true;
        }
        let (cluster, collection) = (&*self.cluster, self.collection);
        let select = Select::Spans { spans: vec![self.span], limit: 1, scan_filter: None };
        let read = Read { collection, select, content: Content::None, depth: Depth::NONE };
        let gather = Gather {
            cluster,
            needs: &[Level::One.of(&[cluster.me])],
            purpose: &String::new,
            fanout: Fanout::Patiently(deadline.saturating_sub(host.now())),
        };
        let request = |_| ReadOrQuery::Read(read.clone()).at_strength(true);
        gather.run(host, request, |it| matches!(it, Reply::Page(_)).then_some(())).await.is_ok()
    }

    /// Call this after the read. What was read may be shown once the writes that this returns are
    /// [settled](settle), and never if it returns None.
    pub fn unsettled(&self, host: &impl Host, store: &impl Store) -> Option<Vec<Mark>> {
        // If the placement changed during the read, copies may have been dropped from this node.
        if !host.cluster().is_placed_like(&self.cluster) {
            return None;
        }
        match &self.leased {
            Some(leased) => leased.unsettled(store, &self.cluster, self.span),
            None => Some(Vec::new()),
        }
    }
}

/// Calls `take` for a snapshot of this node's copies that answers a read of these collections. At a
/// strong level it has each strong transaction whole. Returns it with each collection's
/// writes that must be [settled](settle) before it is shown.
///
/// A caller that `insists` accepts no other, and waits for leases and staged writes until its timeout.
pub async fn snapshot<T>(
    host: &impl Host,
    store: &impl Store,
    collections: &[CollectionId],
    level: Level,
    insists: bool,
    mut take: impl AsyncFnMut() -> Option<T>,
) -> Option<(T, Vec<Vec<Mark>>)> {
    let usual = host.scaled(TimerKind::Patience, STAGED_PATIENCE);
    let deadline = host.now() + if insists { host.timeout() } else { usual };
    loop {
        // What was staged earlier is awaited below. Any other transaction is torn only after this.
        let tears = store.leases(|table, _| table.tears);
        let begin = |&collection| OwnRead::begin(host, store, collection, Span::ALL, level);
        if let Some(reads) = collections.iter().map(begin).collect::<Option<Vec<_>>>() {
            let is_leased = reads.iter().all(|it| it.leased.is_some());
            // Tears are counted only under a lease, and a lone node has none.
            let is_weak = !insists && reads.iter().all(|it| !it.heeds_staged);
            (is_leased || is_weak || host.cluster().is_alone()).then_some(())?;
            for read in &reads {
                read.await_staged(host, store, deadline).await.then_some(())?;
            }
            let taken = take().await?;
            let is_torn = is_leased && store.leases(|table, _| table.tears) != tears;
            match reads.iter().map(|it| it.unsettled(host, store)).collect() {
                Some(unsettled) if !is_torn => return Some((taken, unsettled)),
                Some(_) if host.now() < deadline => continue,
                _ => {}
            }
        }
        if !insists || !host.relies_on_leases() || host.now() >= deadline {
            return None;
        }
        let me = host.cluster().me;
        store.change_leases(|table, now| {
            collections.iter().for_each(|&it| table.demand(me, it, now))
        });
        host.sleep(LEASE_POLL).await;
    }
}

/// Settles what this node has merged of the marked keys. A strong read settles all that it shows, so
/// this only has to read them, with this node's copies.
pub async fn settle(
    host: &impl Host,
    collection: CollectionId,
    marks: &[Mark],
) -> Result<(), Error> {
    settle_on(host, host.cluster().me, collection, marks.iter().map(|mark| mark.key).collect())
        .await
}

/// As [`settle`], for what any replica has merged.
pub(super) async fn settle_on(
    host: &impl Host,
    replica: NodeId,
    collection: CollectionId,
    keys: BTreeSet<Key>,
) -> Result<(), Error> {
    under_latest_state(host, async |cluster| {
        let reader = Reader {
            required: Some(replica),
            ..Reader::new(host, cluster, collection, Level::Quorum)
        };
        let mut keys: Vec<Key> = keys.iter().copied().collect();
        while !keys.is_empty() {
            let page = &keys[..keys.len().min(super::scan::PAGE_ROWS as usize)];
            let mut run = reader.run(Select::Keys(page.to_vec()), Sources::Nobody).await?;
            let last = run.cut_at.unwrap_or(page[page.len() - 1]);
            keys.retain(|&key| key > last);
            while !run.disputed.is_empty() {
                reader.settle(&mut run.disputed).await?;
            }
        }
        Ok(())
    })
    .await
}

/// As [`settle`], for a statement. It takes off the marks that it can, to save the next one the work.
pub async fn settle_for_all(
    host: &impl Host,
    store: &impl Store,
    collection: CollectionId,
    marks: &[Mark],
) -> Result<(), Error> {
    let writers = store.writers();
    settle(host, collection, marks).await?;
    let merged = marks.iter().filter(|mark| !writers.contains(&mark.writer));
    let (me, numbers) = (host.cluster().me, Vec::from_iter(merged.map(|mark| mark.number)));
    store.change_leases(|table, _| table.unmark(me, collection, &numbers));
    Ok(())
}
