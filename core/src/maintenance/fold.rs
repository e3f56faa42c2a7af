//! Folds the operations that the GC watermark has passed into plain field writes, and the nested
//! writes of a crowded document into writes of top-level fields. The maintenance worker,
//! `ring.purge` and migrations call it.
//!
//! A fold must see every operation that it replaces, or that operation is lost. Two rounds after
//! the [`watermark`] reaches a time, every write up to that time has arrived or never will. So the
//! replicas together then hold the field's whole history up to that time.

use std::collections::BTreeSet;
use std::time::Duration;

use super::search::Timeline;
use super::watermark::{self, Clocks};
use super::{Pace, afresh};
use crate::cluster::error::Error;
use crate::cluster::migration::Status;
use crate::cluster::quorum::Level;
use crate::cluster::state::{Cluster, CollectionId};
use crate::coordinator::read::Sources;
use crate::coordinator::replicate::write_all;
use crate::coordinator::scan::Cursor;
use crate::document::key::Key;
use crate::document::merge::{Base, Document, Versions};
use crate::document::version::Micros;
use crate::ports::host::Host;
use crate::protocol::copies::Depth;
use crate::protocol::maintenance::SearchOrder;

/// Folds what can be folded in `collections`, and returns those that had operations to fold.
pub async fn run(
    host: &impl Host,
    collections: &[CollectionId],
    pace: Pace,
) -> Result<BTreeSet<CollectionId>, Error> {
    let mut busy = BTreeSet::new();
    if collections.is_empty() || !has_work(host, collections, pace).await? {
        return Ok(busy);
    }
    let (watermark, _) = watermark::advance(host, 2).await?;
    let cluster = host.cluster();
    for &collection in collections.iter().filter(|&&it| may_fold(&cluster, it)) {
        let mut operated = Timeline::new(collection, SearchOrder::Operation, 0, watermark.time);
        while let Some(keys) = pace.step(host, operated.next(host)).await? {
            let (keys, is_allowed) =
                (Vec::from_iter(keys), || may_fold(&host.cluster(), collection));
            these(host, collection, keys, watermark.time, false, pace, is_allowed).await?;
            busy.insert(collection);
        }
    }
    Ok(busy)
}

/// False while a migration is rewriting the collection, because a fold would override what the
/// migration writes beneath the same operations. A migration that starts after a fold's read is
/// safe: it sees those operations too, and folds them first.
fn may_fold(state: &Cluster, collection: CollectionId) -> bool {
    state.collection(collection).is_ok_and(|collection| {
        collection.migrations.iter().all(|it| it.status != Status::Running || it.dry_run)
    })
}

/// Whether a document must be folded before it may be purged, because it has archived increments. A
/// patch may revive an expired or swept document just as it is purged, and would bring it back with
/// only the increments that its journal lists.
pub(super) fn precedes_purge(versions: &Versions) -> bool {
    matches!(versions.base, Some(Base::Put(_))) && versions.unlisted_increments() > 0
}

/// True for a live document, and for a dead one that [`precedes_purge`]. Other dead documents are
/// left to the purge. The clock is checked too, because a GC watermark that is ahead of the clocks
/// may have `passed` the expiry of a document that is still visible.
fn is_worth_folding(
    host: &impl Host,
    Document { versions, .. }: &Document,
    passed: Micros,
) -> bool {
    versions.dead_at() > passed
        || versions.is_visible(host.wall_clock())
        || precedes_purge(&versions.shortened())
}

/// Whether anything would be folded. This is asked first, because an idle cluster must not move its
/// GC watermark.
async fn has_work(
    host: &impl Host,
    collections: &[CollectionId],
    pace: Pace,
) -> Result<bool, Error> {
    let (clocks, cluster) = (Clocks::read(host).await?, host.cluster());
    let now = clocks.reach(cluster.watermark);
    for &collection in collections.iter().filter(|&&it| may_fold(&cluster, it)) {
        let mut operated = Timeline::new(collection, SearchOrder::Operation, 0, now);
        while let Some(keys) = pace.step(host, operated.next(host)).await? {
            let mut cursor = Cursor::of_keys(collection, Level::All, Sources::Nobody, keys);
            while let Some(batch) = pace.step(host, cursor.next_batch(host)).await? {
                if batch.values().any(|document| is_worth_folding(host, document, now)) {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}

/// Advances the GC watermark, and returns a time up to which operations can be folded. That time is
/// meant to cover the operations made before the call, so this first waits for the slowest clock,
/// for at most one timeout.
pub(super) async fn advance_past_now(host: &impl Host) -> Result<Micros, Error> {
    let clocks = Clocks::read(host).await?;
    let began = clocks.at_most(host.now());
    let skew = Duration::from_micros(began.saturating_sub(clocks.earliest()));
    host.sleep(skew.min(host.timeout())).await;
    let (watermark, _) = watermark::advance(host, 2).await?;
    if watermark.time >= began {
        return Ok(watermark.time);
    }
    // Another process may have begun that round, with clocks that it read before this call.
    Ok(watermark::advance(host, 2).await?.0.time)
}

/// Folds these documents' operations up to `until`, and stops early once `is_allowed` is false. The
/// GC watermark must have reached `until` at least two rounds ago, and `keys` must ascend. With
/// `collapses`, nested writes are folded too, however few they are.
pub(super) async fn these(
    host: &impl Host,
    collection: CollectionId,
    mut keys: Vec<Key>,
    until: Micros,
    collapses: bool,
    pace: Pace,
    is_allowed: impl Fn() -> bool,
) -> Result<(), Error> {
    afresh(async || {
        let mut cursor = Cursor::of_keys(collection, Level::All, Sources::Nearest, keys.clone());
        cursor.depth = Depth { since: until, ..Depth::NONE };
        while let Some(batch) = pace.step(host, cursor.next_batch(host)).await?
            && is_allowed()
        {
            let passed = host.cluster().watermark.time;
            let wanted =
                batch.iter().filter(|(_, document)| is_worth_folding(host, document, passed));
            let folds = wanted.map(|(key, document)| {
                let stamp = || host.stamp(host.cluster().me, document.versions.written_at());
                (*key, document.folded(until, collapses, stamp))
            });
            let folds: Vec<_> = folds.filter(|(_, fold)| *fold != Document::default()).collect();
            write_all(host, collection, Level::All, cursor.round, &folds).await?;
            keys.retain(|key| Some(key) > batch.keys().next_back());
        }
        Ok(())
    })
    .await
}
