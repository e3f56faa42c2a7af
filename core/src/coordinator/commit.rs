//! Commits a write set. The extension calls this just before its own transaction commits.
//!
//! 1. Check that enough replicas can be reached, learn the versions to beat, and stamp the writes.
//!    A failure up to here has written nothing, unless a `put_if` was decided to get its stamp.
//! 2. Send the writes, and wait for the acknowledgements that their levels need from other nodes.
//! 3. Merge into this node's copies and append to the outbox, inside the caller's transaction.
//!
//! Rows are locked only in the last step. Two coordinators that each held a row while waiting for
//! the other would form a deadlock that neither server can see.
//!
//! If no level needs another node, step 2 moves to after the commit, so that the writes are exactly
//! as atomic as the rest of the transaction. Otherwise they are not atomic anyway, so a large
//! commit has the maintenance worker merge this node's copies batch by batch, and no row stays
//! locked for long.
//!
//! A transaction that holds locks, or has several writes and a strong one among them, stages its
//! writes in step 2, so that it commits whole or not at all: see `staged`.

mod batches;
mod claims;
pub(super) mod expiry;
mod local;
mod patches;
mod staged;
mod stamps;
mod unlocked_condition;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;

use self::batches::{Stamps, WriteBatch};
pub use self::claims::claim_rows;
pub use self::local::AfterCommit;
use self::patches::read_again;
use super::following;
use super::gather::{Fanout, Gather, Holders, SLOW_AFTER, done};
use super::locks::Locks;
use super::replicate::replicate;
use super::write_set::{Body, PendingChange, Seen, Spill, WriteRecord, WriteSet};
use crate::cluster::change::ChangeKind;
use crate::cluster::error::Error;
use crate::cluster::placement::Placement;
use crate::cluster::quorum::{Level, Need};
use crate::cluster::state::Cluster;
use crate::cluster::watermark::Watermark;
use crate::coordinator::own_node::{await_right_to_write, install_here};
use crate::document::merge::Document;
use crate::document::version::{Micros, Stamp};
use crate::ports::host::Host;
use crate::ports::store::Store;
use crate::protocol::copies::Write;
use crate::protocol::message::Request;
use crate::protocol::outbox::EntryId;
use crate::replica::leases;
use expiry::Deadline;

/// About 1 MB. A transaction that has gone on from a savepoint after its spill ran out of room can
/// then still commit.
const BATCHES_STAMPED_IN_MEMORY: u32 = 64;

/// Runs the three steps, after which the caller commits the store's transaction. `exposed` turns
/// true as soon as another node may have a write: if the transaction then fails to commit, for any
/// reason, it is in doubt. The caller ends `locks` once its transaction has ended.
pub async fn commit(
    host: &impl Host,
    store: &impl Store,
    set: &mut WriteSet<impl Spill>,
    locks: &mut Locks,
    exposed: &Cell<bool>,
) -> Result<AfterCommit, Error> {
    await_right_to_write(host).await?;
    let watermark = store.pin_watermark();
    // This node counts itself without being asked, so it names its holders here.
    let (holders, cluster) = (Holders::default(), store.cluster());
    holders.add(cluster.me, &leases::holders(store, &cluster));
    // This comes before `read_again`, which would mistake a document that was put in the place of
    // an expired one for the document that the patch saw.
    let deadline = expiry::deadline(host, set).await?;
    if set.has_read_before(watermark.round) {
        read_again(host, set, watermark.round).await?;
    }
    let (began_exposed, maintenance_worker_merges) = (exposed.get(), false.into());
    let commit = Commit {
        host,
        set,
        watermark,
        deadline,
        exposed,
        began_exposed,
        maintenance_worker_merges,
        holders,
    };
    commit
        .run(store, locks)
        .await
        .map_err(|error| if exposed.get() { error.in_doubt() } else { error })
}

struct Commit<'a, H, S> {
    host: &'a H,
    set: &'a WriteSet<S>,
    watermark: Watermark,
    deadline: Option<Deadline>,
    exposed: &'a Cell<bool>,
    /// Whether some of the transaction, such as a truncation, took effect before its writes.
    began_exposed: bool,
    /// Whether each batch that is sent also goes to this node's maintenance worker, ahead of step
    /// 3.
    maintenance_worker_merges: Cell<bool>,
    holders: Holders,
}

/// How a patch travels.
#[derive(Clone, Copy)]
enum Form {
    FieldsOnly,
    WholeDocument,
}

impl<H: Host, S: Spill> Commit<'_, H, S> {
    async fn run(&self, store: &impl Store, locks: &mut Locks) -> Result<AfterCommit, Error> {
        if self.host.clock_is_skewed()
            || (self.host.clock_is_disputed() && expiry::is_involved(self.set))
        {
            return Err(Error::ClockSkewed);
        }
        let mut write_batches = self.write_batches();
        self.maintenance_worker_merges.set(write_batches.len() > 1);
        let mut cluster = self.host.cluster();
        let homeless = self.set.records().filter(|record| is_only_in_outbox(&cluster, record));
        let homeless_bytes: usize = homeless.map(|record| record.bytes as usize).sum();
        if homeless_bytes > 0 && !store.outbox_has_room(homeless_bytes) {
            return Err(Error::OutboxFull);
        }
        if self.set.condition().is_some() {
            // Its votes may bring the write about, so it cannot be part of a commit that is staged.
            if !locks.is_empty() {
                return Err(Error::LocksLost);
            }
        } else if self.needs_staging(&cluster, locks)? {
            if write_batches.is_empty() {
                write_batches.push(self.new_batch(0));
            }
            let staged = Box::pin(self.run_staged(store, locks, &mut write_batches));
            if let Some(after) = staged.await? {
                return Ok(after);
            }
        }
        loop {
            let attempt = async |cluster: &Cluster| {
                if cluster.has_locks() && self.set.condition().is_some() {
                    Box::pin(self.lock_for_condition(cluster, locks, &write_batches)).await?;
                }
                self.stamp_and_send(cluster, &mut write_batches).await
            };
            let sent = following(&mut cluster, attempt).await?;
            if cluster.epoch > store.cluster().epoch {
                install_here(self.host, &cluster).await?;
            }
            // Checked again, since a node that was isolated as the commit began may have met its
            // peers since, and lost its right to write.
            await_right_to_write(self.host).await?;
            let held = store.hold_cluster();
            if held.is_placed_like(&cluster) {
                let is_settled = sent && self.is_strong(&held, self.set.records())?;
                let after = self.write_here(store, &held, &write_batches, sent, is_settled)?;
                return self.check_deadline().map(|()| after);
            }
            store.release_cluster();
            cluster = held;
        }
    }

    /// Whether each of the writes has a strong level. A commit that is not staged has one such write
    /// and no other, unless it needs no other node or is decided already.
    fn is_strong(
        &self,
        cluster: &Cluster,
        records: impl Iterator<Item = WriteRecord>,
    ) -> Result<bool, Error> {
        for record in records {
            let placement = cluster.placement(record.collection)?;
            let list = placement.list_of(&record.key);
            if !record.levels.each().any(|level| cluster.is_strong(&placement, list, level)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fails if a document whose expiry this commit extends has expired meanwhile. If the write
    /// reached its replicas only after the expiry, a reader may have seen the document gone, so the
    /// write must not be acknowledged.
    fn check_deadline(&self) -> Result<(), Error> {
        self.deadline.map_or(Ok(()), |deadline| deadline.check(self.host))
    }

    /// Step 1. Returns whether the writes' levels need any other node.
    async fn prepare(
        &self,
        cluster: &Cluster,
        write_batches: &mut [WriteBatch],
    ) -> Result<bool, Error> {
        check_may_write(cluster)?;
        let mut needs = BTreeSet::new();
        for record in self.set.records() {
            needs.extend(needs_of_others(cluster, &record)?);
        }
        let needs: Vec<Need> = needs.into_iter().filter(|need| need.count > 0).collect();
        self.check_reachable(cluster, &needs).await?;
        for write_batch in write_batches.iter_mut() {
            write_batch.acknowledged.clear();
            if write_batch.stamps.is_none() {
                let stamps =
                    self.stamps(cluster, &Vec::from_iter(self.records_of(write_batch))).await?;
                write_batch.stamps = Some(match write_batch.number < BATCHES_STAMPED_IN_MEMORY {
                    true => Stamps::InMemory(stamps),
                    false => Stamps::Spilled(self.set.spill(&stamps)),
                });
            } else {
                // A retry needs a new outbox entry id. A node's share of the batch may have grown
                // since the last try, so that try's receipts must not count.
                write_batch.entry = EntryId(self.host.random());
            }
        }
        self.host.failpoint("commit-stamped").await;
        // Once any write may be on another node, stopping would only leave the commit partial.
        if !self.exposed.get() {
            self.check_deadline()?;
        }
        Ok(!needs.is_empty())
    }

    /// Steps 1 and 2. Returns whether the writes were sent.
    async fn stamp_and_send(
        &self,
        cluster: &Cluster,
        write_batches: &mut [WriteBatch],
    ) -> Result<bool, Error> {
        if !self.prepare(cluster, write_batches).await? {
            return Ok(false);
        }
        let send = async |write_batch: &mut WriteBatch| self.send(cluster, write_batch).await;
        self.for_each_batch(write_batches, &send).await.map(|()| true)
    }

    /// Pings nodes for each need that depends on a suspected one. Suspicion alone refuses nothing,
    /// since a node may be back before gossip says so.
    async fn check_reachable(&self, cluster: &Cluster, needs: &[Need]) -> Result<(), Error> {
        let in_question = |need: &&Need| !need.is_met_by(|node| !self.host.suspects(node));
        let needs: Vec<Need> = needs.iter().filter(in_question).cloned().collect();
        let purpose = &|| self.purpose(cluster);
        let gather = Gather { cluster, needs: &needs, purpose, fanout: Fanout::Fewest(SLOW_AFTER) };
        gather.run(self.host, |_| Request::Ping, done).await?;
        Ok(())
    }

    /// Sends one batch. Patches go as their fields, and again as whole documents if a replica turns
    /// out to lack their base.
    async fn send(&self, cluster: &Cluster, write_batch: &mut WriteBatch) -> Result<(), Error> {
        let holders =
            self.is_strong(cluster, self.records_of(write_batch))?.then_some(&self.holders);
        for form in [Form::FieldsOnly, Form::WholeDocument] {
            let writes = self.writes(cluster, write_batch, form, |_| true)?;
            let was_exposed = self.exposed.replace(true);
            let merged =
                replicate(self.host, cluster, &writes, Some(write_batch.entry), holders, &|| {
                    self.purpose(cluster)
                })
                .await;
            let merged =
                merged.inspect_err(|unmet| self.exposed.set(was_exposed || unmet.reached_any))?;
            write_batch
                .acknowledged
                .extend(merged.iter().filter(|(_, had_bases)| **had_bases).map(|(node, _)| node));
            if merged.values().all(|&had_bases| had_bases) {
                break;
            }
        }
        if self.maintenance_worker_merges.get() {
            self.hand_to_maintenance_worker(cluster, write_batch).await?;
        }
        Ok(())
    }

    /// Has the maintenance worker merge this node's share of a batch. If that fails, this batch and
    /// the rest are left to step 3, which can wait for a lock for any length of time.
    async fn hand_to_maintenance_worker(
        &self,
        cluster: &Cluster,
        write_batch: &mut WriteBatch,
    ) -> Result<(), Error> {
        let needs = vec![Level::One.of(&[cluster.me])];
        let own = self.own_writes(cluster, write_batch)?.into_iter();
        let own: Vec<_> = own.map(|write| (write, needs.clone())).collect();
        match replicate(self.host, cluster, &own, None, None, &String::new).await {
            Ok(_) => drop(write_batch.acknowledged.insert(cluster.me)),
            Err(_) => self.maintenance_worker_merges.set(false),
        }
        Ok(())
    }

    fn own_writes(&self, cluster: &Cluster, write_batch: &WriteBatch) -> Result<Vec<Write>, Error> {
        let mut own = Vec::new();
        for &(ref record, stamp) in &self.stamped_records_of(write_batch) {
            if cluster.placement(record.collection)?.replicas(&record.key).contains(&cluster.me) {
                own.push(self.write(record, stamp, Form::WholeDocument));
            }
        }
        Ok(own)
    }

    /// The batch's writes whose needs pass `is_wanted`, each with what it still needs of other
    /// nodes.
    fn writes(
        &self,
        cluster: &Cluster,
        write_batch: &WriteBatch,
        form: Form,
        is_wanted: impl Fn(&[Need]) -> bool,
    ) -> Result<Vec<(Write, Vec<Need>)>, Error> {
        let mut writes = Vec::new();
        for &(ref record, stamp) in &self.stamped_records_of(write_batch) {
            let needs = needs_of_others(cluster, record)?.into_iter();
            let needs: Vec<Need> = needs
                .map(|need| need.crediting(|it| write_batch.acknowledged.contains(&it)))
                .collect();
            if is_wanted(&needs) {
                writes.push((self.write(record, stamp, form), needs));
            }
        }
        Ok(writes)
    }

    fn write(&self, record: &WriteRecord, stamp: Stamp, form: Form) -> Write {
        let version = stamp.into();
        let with_expiry = |document: Document, written: Option<Option<Micros>>| match written {
            Some(at) => document.expiring(version, at),
            None => document,
        };
        let (document, needs_base) = match self.set.change(record) {
            PendingChange::Put(Body { content, expires_at }) => {
                (with_expiry(Document::put(version, content), expires_at.map(Some)), None)
            }
            PendingChange::Delete => (Document::tombstone(version), None),
            PendingChange::Patch { edit, seen: Seen { document: seen, .. } } => {
                let patch = Document::patch(version, edit.names, edit.values);
                let patch = with_expiry(patch, edit.expires_at)
                    .merge(Document::operation(stamp, edit.operations));
                // The patch may revive a document that a replica purges before the fields arrive.
                // In that case the whole document is sent.
                let may_be_purged = seen.versions.purgeable_at() <= self.watermark.time;
                match form {
                    Form::FieldsOnly if !may_be_purged => (patch, seen.versions.base_version()),
                    _ => (seen.merge(patch), None),
                }
            }
        };
        let round = self.watermark.round;
        Write { collection: record.collection, key: record.key, document, needs_base, round }
    }

    fn purpose(&self, cluster: &Cluster) -> String {
        let collections: BTreeSet<_> = self.set.records().map(|record| record.collection).collect();
        if collections.is_empty() {
            return "commit the transaction's row locks".into();
        }
        let names: Vec<_> = collections.into_iter().map(|id| cluster.describe(id)).collect();
        format!("write to {}", names.join(" and "))
    }
}

/// The acknowledgements that a write needs from other nodes. This node is counted in advance,
/// because the client is told of success only if the local commit succeeds.
fn needs_of_others(cluster: &Cluster, record: &WriteRecord) -> Result<Vec<Need>, Error> {
    let placement = cluster.placement(record.collection)?;
    // No level needs anything of removed nodes, so if only those hold the key, the write could end
    // up on no node at all. A need that cannot be met refuses it instead.
    let may_be_cancelled = cluster.change.as_ref().is_some_and(|it| it.kind != ChangeKind::Removal);
    if !placement.has_future_replica(&record.key)
        || (may_be_cancelled && placement.is_lost(&record.key))
    {
        return Ok(vec![Level::One.of(&[])]);
    }
    let needs = record
        .levels
        .each()
        .flat_map(|level| placement.needs(placement.list_of(&record.key), level));
    Ok(needs.map(|need| need.crediting(|node| node == cluster.me)).collect())
}

/// Whether the commit may end with the write on no node that is sure to stay its replica.
fn is_only_in_outbox(cluster: &Cluster, record: &WriteRecord) -> bool {
    let stays_here = |placement: Rc<Placement>| placement.stays_on(&record.key, cluster.me);
    record.levels.each().all(|level| level == Level::Any)
        && !cluster.placement(record.collection).is_ok_and(stays_here)
}

fn check_may_write(cluster: &Cluster) -> Result<(), Error> {
    if [cluster.joiner(), cluster.departing()].contains(&Some(cluster.me)) {
        return Err(Error::InTransit);
    }
    cluster.check_member()
}
