//! Removes tombstones, expired and swept documents, and patches whose put never came. The
//! maintenance worker and `ring.purge` call it.
//!
//! A purge must never let deleted data return. So a batch is first read from all its replicas,
//! which repairs those that lack it. Two rounds of the [`watermark`] later nothing older can
//! arrive, and each replica drops the copies that have not changed. A purge that stops half-way
//! leaves tombstones on some replicas, which the next purge finds.
//!
//! The votes of `put_if` are purged the same way, whatever their age. They go before their
//! document's tombstone, because a later `put_if` that finds votes but no trace of their winner
//! writes that winner again.

use std::collections::BTreeMap;

use super::search::Timeline;
use super::sweep::{Sweeper, log};
use super::watermark::{self, Clocks};
use super::{Pace, afresh, fold};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::{CollectionId, HiddenKind};
use crate::coordinator::gather::{Fanout, Gather, done};
use crate::coordinator::read::Sources;
use crate::coordinator::replicate::write_batches;
use crate::coordinator::scan::Cursor;
use crate::coordinator::under_latest_state;
use crate::document::key::Key;
use crate::document::merge::Versions;
use crate::document::version::{Micros, micros};
use crate::ports::host::Host;
use crate::ports::task_store::Policy;
use crate::protocol::maintenance::SearchOrder;
use crate::protocol::message::Request;

/// Bounds the versions that wait in memory for the GC watermark: about 100,000 tombstones.
const BATCH_BYTES: usize = 8 << 20;
/// A tombstone counts this many times its size, which limits a request to a few thousand.
const WEIGHT_IN_WRITE_BATCH: usize = 8;

type Batch = BTreeMap<CollectionId, Vec<(Key, Versions)>>;

/// Tracks which tombstones have the minimum age while the GC watermark is ahead of the clocks. A
/// timestamp then does not say how old its write is. But the write is older than the round that
/// passed it, so the maintenance worker remembers when that round was.
#[derive(Default)]
pub struct Ageing {
    /// Writes with a timestamp up to this have the minimum age.
    old_enough: Micros,
    /// A time that the GC watermark has reached, and a wall-clock time by which it had done so.
    reached: Option<(Micros, Micros)>,
}

impl Ageing {
    /// Like [`run`], but also purges what this tracker knows to be old enough.
    pub async fn purge(
        &mut self,
        host: &impl Host,
        collections: &[CollectionId],
        policy: Policy,
        pace: Pace,
    ) -> Result<u64, Error> {
        let (clocks, age) = (Clocks::read(host).await?, micros(policy.tombstone_min_age));
        let is_over = |(_, at): &mut (_, Micros)| clocks.earliest() >= at.saturating_add(age);
        if let Some((time, _)) = self.reached.take_if(is_over) {
            self.old_enough = time;
        }
        if !clocks.are_behind(host.cluster().watermark) {
            *self = Ageing::default();
        } else if age > 0 && self.reached.is_none() {
            let (watermark, clocks) = watermark::advance(host, 1).await?;
            self.reached = Some((watermark.time, clocks.at_most(host.now())));
        }
        purge(&Sweeper { host, clocks, policy, pace }, collections, self.old_enough).await
    }
}

/// Purges `collections`, and returns how many documents were removed.
pub async fn run(
    host: &impl Host,
    collections: &[CollectionId],
    policy: Policy,
    pace: Pace,
) -> Result<u64, Error> {
    purge(&Sweeper::new(host, policy, pace).await?, collections, 0).await
}

async fn purge(
    sweeper: &Sweeper<'_, impl Host>,
    collections: &[CollectionId],
    old_enough: Micros,
) -> Result<u64, Error> {
    let Sweeper { host, ref clocks, policy, pace } = *sweeper;
    let reach = clocks.reach(host.cluster().watermark);
    let (mut batch, mut bytes, mut removed) = (Batch::new(), 0, 0);
    for &collection in collections {
        let is_of_votes = host.cluster().voted_on(collection).is_some();
        let age = if is_of_votes { 0 } else { micros(policy.tombstone_min_age) };
        // Expiry goes by the wall clocks, even while write timestamps are ahead of them.
        let expired_by = clocks.earliest().saturating_sub(age);
        let until = if age == 0 { reach } else { expired_by.max(old_enough) };
        let mut dead = Timeline::new(collection, SearchOrder::Death, 0, until);
        while let Some(mut keys) = pace.step(host, dead.next(host)).await? {
            sweeper.keep_out_parents(collection, &mut keys).await?;
            let mut cursor = Cursor::of_keys(collection, Level::All, Sources::Nobody, keys);
            while let Some(confirmed) = pace.step(host, cursor.next_batch(host)).await? {
                for (key, document) in confirmed {
                    let versions = &document.versions;
                    if versions.purgeable_at() <= until
                        && !versions.is_visible(expired_by)
                        && !fold::precedes_purge(versions)
                    {
                        bytes += document.versions.bytes();
                        batch.entry(collection).or_default().push((key, document.versions));
                    }
                }
                if bytes >= BATCH_BYTES {
                    removed += remove(sweeper, std::mem::take(&mut batch)).await?;
                    bytes = 0;
                }
            }
        }
    }
    Ok(removed + remove(sweeper, batch).await?)
}

/// Waits two rounds of the GC watermark, then purges what in `batch` is still safe to purge.
/// Returns how many documents that was.
async fn remove(sweeper: &Sweeper<'_, impl Host>, batch: Batch) -> Result<u64, Error> {
    let Sweeper { host, pace, .. } = *sweeper;
    if batch.is_empty() {
        return Ok(0);
    }
    let (watermark, _) = watermark::advance(host, 2).await?;
    let mut removed = 0;
    for (collection, mut copies) in batch {
        // Look for children again: those that were still in an outbox have arrived by now.
        let mut childless = copies.iter().map(|(key, _)| *key).collect();
        sweeper.keep_out_parents(collection, &mut childless).await?;
        // Check the time again, since a clock may have been set back after the batch was chosen.
        copies.retain(|(key, its)| childless.contains(key) && its.purgeable_at() <= watermark.time);
        copies.sort_by_key(|(key, _)| *key);
        copies.dedup_by_key(|(key, _)| *key);
        let cluster = host.cluster();
        let origin = cluster.collection(collection)?.origin;
        let read =
            |of| Cursor::of_keys(of, Level::All, Sources::Nobody, copies.iter().map(|it| it.0));
        if let Some(documents) = cluster.voted_on(collection) {
            // Reading the documents repairs a winner that only a minority has, before its votes are
            // purged.
            let mut cursor = read(documents);
            while pace.step(host, cursor.next_batch(host)).await?.is_some() {}
            // A `put_if` that read earlier may have missed the winner, and must still find the
            // votes. One more round lets it finish.
            watermark::advance(host, 1).await?;
        } else if let Some(votes) = cluster.hidden(HiddenKind::Votes, origin) {
            let voted_on = pace.step(host, read(votes).collect(host)).await?;
            copies.retain(|(key, _)| !voted_on.contains_key(key));
        }
        if let Some(log) = cluster.hidden(HiddenKind::Log, origin) {
            let unswept = copies.iter().filter(|(_, versions)| versions.removed_at().is_none());
            let ids = unswept.map(|(key, _)| key.id);
            let forbid = async || log::forbid_restoring(host, log, ids.clone()).await;
            pace.step(host, afresh(forbid)).await?;
        }
        for write_batch in
            write_batches(&copies, |(_, versions)| WEIGHT_IN_WRITE_BATCH * versions.bytes())
        {
            pace.step(host, send(host, collection, write_batch)).await?;
        }
        removed += copies.len() as u64;
    }
    Ok(removed)
}

async fn send(
    host: &impl Host,
    collection: CollectionId,
    copies: &[(Key, Versions)],
) -> Result<(), Error> {
    under_latest_state(host, async |cluster| {
        let placement = cluster.placement(collection)?;
        let needs = &[Level::All.of(&cluster.member_ids())];
        let purpose = &|| format!("purge {}", cluster.describe(collection));
        let gather = Gather { cluster, needs, purpose, fanout: Fanout::Everyone(None) };
        let request = |node| {
            let share = copies.iter().filter(|(key, _)| placement.replicas(key).contains(&node));
            Request::Purge(collection, share.cloned().collect())
        };
        gather.run(host, request, done).await?;
        Ok(())
    })
    .await
}
