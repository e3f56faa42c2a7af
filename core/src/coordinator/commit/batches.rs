//! Divides a write set into batches, and paces their sending.
//!
//! A batch only names its records, which stay in the write set, so memory does not grow with the
//! commit. Only `commit` calls this.

use std::cell::RefCell;
use std::collections::BTreeSet;

use futures_lite::future;

use super::Commit;
use crate::cluster::error::Error;
use crate::cluster::state::CollectionId;
use crate::coordinator::replicate::WRITE_BATCH_BYTES;
use crate::coordinator::write_set::{Spill, Spilled, WriteRecord};
use crate::document::key::Key;
use crate::document::version::{NodeId, Stamp};
use crate::ports::host::Host;
use crate::protocol::outbox::EntryId;

pub(super) enum Stamps {
    InMemory(Vec<Stamp>),
    Spilled(Spilled),
}

pub(super) struct WriteBatch {
    /// Its position among the commit's batches.
    pub number: u32,
    /// It has this many of the write set's records, which follow this document's.
    records: usize,
    after: Option<(CollectionId, Key)>,
    /// One stamp for each record, given once and kept through every retry.
    pub stamps: Option<Stamps>,
    pub entry: EntryId,
    /// The nodes that have merged or staged the batch. That includes this node if its maintenance
    /// worker has.
    pub acknowledged: BTreeSet<NodeId>,
}

impl<H: Host, S: Spill> Commit<'_, H, S> {
    pub(super) fn write_batches(&self) -> Vec<WriteBatch> {
        let mut write_batches: Vec<WriteBatch> = Vec::new();
        let (mut bytes, mut after) = (0, None);
        for record in self.set.records() {
            bytes += record.bytes as usize;
            match write_batches.last_mut() {
                Some(last)
                    if bytes <= WRITE_BATCH_BYTES
                        && last.records < self.host.writes_per_batch() =>
                {
                    last.records += 1
                }
                _ => {
                    bytes = record.bytes as usize;
                    let blank = self.new_batch(write_batches.len() as u32);
                    write_batches.push(WriteBatch { records: 1, after, ..blank });
                }
            }
            after = Some((record.collection, record.key));
        }
        write_batches
    }

    pub(super) fn new_batch(&self, number: u32) -> WriteBatch {
        let (records, after, stamps, acknowledged) = Default::default();
        WriteBatch {
            number,
            records,
            after,
            stamps,
            entry: EntryId(self.host.random()),
            acknowledged,
        }
    }

    pub(super) fn records_of(
        &self,
        write_batch: &WriteBatch,
    ) -> impl Iterator<Item = WriteRecord> + use<'_, H, S> {
        self.set.records_after(write_batch.after).take(write_batch.records)
    }

    pub(super) fn stamped_records_of(&self, write_batch: &WriteBatch) -> Vec<(WriteRecord, Stamp)> {
        let stamps = match write_batch.stamps.as_ref().expect("step 1 is over") {
            Stamps::InMemory(stamps) => stamps.clone(),
            Stamps::Spilled(spilled) => self.set.unspill(*spilled),
        };
        self.records_of(write_batch).zip(stamps).collect()
    }

    pub(super) async fn for_each_batch(
        &self,
        write_batches: &mut [WriteBatch],
        send: &impl AsyncFn(&mut WriteBatch) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // The first batch goes alone, since only then can a failure show that nothing was written.
        let Some((first, rest)) = write_batches.split_first_mut() else { return Ok(()) };
        let began = self.host.now();
        send(first).await?;
        // A batch that queues behind another loses that much of its timeout, so batches overlap
        // only if the first was quick and no write is large.
        let is_large = |record: WriteRecord| record.bytes as usize > WRITE_BATCH_BYTES;
        if rest.len() > 1
            && self.host.now().saturating_sub(began) < self.host.timeout() / 8
            && !self.set.records().any(is_large)
        {
            return Box::pin(Self::send_two_at_a_time(rest, send)).await;
        }
        for write_batch in rest {
            send(write_batch).await?;
        }
        Ok(())
    }

    /// Keeps two batches in flight, so that the next is on its way while replicas merge the last.
    async fn send_two_at_a_time(
        write_batches: &mut [WriteBatch],
        send: &impl AsyncFn(&mut WriteBatch) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let unsent = RefCell::new(write_batches.iter_mut());
        let next = || unsent.borrow_mut().next();
        let send_each = async || {
            while let Some(write_batch) = next() {
                send(write_batch).await.inspect_err(|_| drop(unsent.take()))?;
            }
            Ok(())
        };
        let (one, other) = future::zip(send_each(), send_each()).await;
        one.and(other)
    }
}
