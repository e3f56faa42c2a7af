//! Folds the operations that the GC watermark has passed into plain field writes.
//!
//! Two rounds after the [`watermark`] has a time, every write up to that time has arrived or never
//! will. So what all replicas then hold between them is the field's whole history up to there.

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

/// Returns the collections that had operations to fold.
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
            these(host, collection, keys, watermark.time, pace, is_allowed).await?;
            busy.insert(collection);
        }
    }
    Ok(busy)
}

/// A fold would beat what a migration is writing under the same operations. One that starts after
/// a fold's read sees those operations too, and folds them first.
fn may_fold(state: &Cluster, collection: CollectionId) -> bool {
    state.collection(collection).is_ok_and(|collection| {
        collection.migrations.iter().all(|it| it.status != Status::Running || it.dry_run)
    })
}

/// A patch may revive an expired or swept document just as it is purged. It then brings the document
/// back with only the increments that are listed.
pub(super) fn precedes_purge(versions: &Versions) -> bool {
    matches!(versions.base, Some(Base::Put(_))) && versions.unlisted_increments() > 0
}

/// Other dead documents are left to the purge. A GC watermark that is ahead has `passed` some that live.
fn is_worth_folding(
    host: &impl Host,
    Document { versions, .. }: &Document,
    passed: Micros,
) -> bool {
    versions.dead_at() > passed
        || versions.is_visible(host.wall_clock())
        || precedes_purge(&versions.shortened())
}

/// An idle cluster must not move its GC watermark.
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

/// Returns a time up to which operations can be folded, and that follows those made before the call.
pub(super) async fn settle_the_past(host: &impl Host) -> Result<Micros, Error> {
    let clocks = Clocks::read(host).await?;
    let began = clocks.at_most(host.now());
    let skew = Duration::from_micros(began.saturating_sub(clocks.earliest()));
    host.sleep(skew.min(host.timeout())).await;
    let (watermark, _) = watermark::advance(host, 2).await?;
    if watermark.time >= began {
        return Ok(watermark.time);
    }
    // Somebody else may have begun that round, with clocks that were read before the call.
    Ok(watermark::advance(host, 2).await?.0.time)
}

/// Folds these documents' operations up to `until`, which the GC watermark had two rounds ago, for as
/// long as that `is_allowed`. `keys` ascend.
pub(super) async fn these(
    host: &impl Host,
    collection: CollectionId,
    mut keys: Vec<Key>,
    until: Micros,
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
            let folds = wanted.map(|(key, document)| (*key, document.fold(until)));
            let folds: Vec<_> = folds.filter(|(_, fold)| *fold != Document::default()).collect();
            write_all(host, collection, Level::All, cursor.round, &folds).await?;
            keys.retain(|key| Some(key) > batch.keys().next_back());
        }
        Ok(())
    })
    .await
}
