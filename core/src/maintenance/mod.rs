//! The work that keeps a cluster in order: repair, purge, folding, sweeps and migrations.
//!
//! All of it goes through requests, in small steps that hold nothing open. So a maintenance worker runs it
//! slowly and by itself, and a session runs the same code at once for a user who asks.

pub mod fold;
pub mod migrate;
pub mod purge;
pub mod repair;
pub mod search;
mod stream;
pub mod sweep;
pub mod tasks;
pub mod watermark;

use std::time::Duration;

use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::CollectionId;
use crate::coordinator::replicate::{WRITE_BATCH_BYTES, replicate};
use crate::coordinator::under_latest_state;
use crate::document::key::Key;
use crate::document::merge::Document;
use crate::ports::host::Host;
use crate::protocol::message::Write;

const MOST_TRIES: usize = 10;

/// The settings of the node that does the work.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub interval: Duration,
    pub tombstone_min_age: Duration,
    pub log_retention: Duration,
    /// How fast documents are copied to a replica that has few of them.
    pub stream_bytes_per_second: u64,
}

/// How long work rests after each step, as a multiple of the time that the step took. A busy
/// cluster makes steps slower, and so gets longer rests.
#[derive(Clone, Copy, Debug)]
pub struct Pace(pub f64);

impl Pace {
    pub const AT_ONCE: Pace = Pace(0.0);
    /// For work that writes cause, and that has to keep up with them.
    pub const BRISK: Pace = Pace(4.0);
    /// One step that was held up must not stop the work for long.
    const LONGEST_REST: Duration = Duration::from_secs(30);

    pub async fn step<T>(
        self,
        host: &impl Host,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let began = host.now();
        let result = work.await?;
        host.sleep((host.now() - began).mul_f64(self.0).min(Pace::LONGEST_REST)).await;
        Ok(result)
    }

    fn at_least_brisk(self) -> Pace {
        Pace(self.0.min(Pace::BRISK.0))
    }
}

/// Sends whole documents that were read, or made, in `round`. They are in no outbox: the caller
/// tries again after a failure, and a repair brings them to the replicas that `level` leaves out.
pub(crate) async fn write_all(
    host: &impl Host,
    collection: CollectionId,
    level: Level,
    round: u64,
    documents: &[(Key, Document)],
) -> Result<(), Error> {
    for write_batch in write_batches(documents, |(_, document)| document.bytes()) {
        under_latest_state(host, async |cluster| {
            cluster.watermark.check_admits(round)?;
            let placement = cluster.placement(collection)?;
            let write = |(key, document): &(Key, Document)| {
                let (key, document) = (*key, document.clone());
                let write = Write { collection, key, document, needs_base: None, round };
                (write, placement.needs(placement.list_of(&key), level))
            };
            let writes: Vec<_> = write_batch.iter().map(write).collect();
            let purpose = &|| format!("write to {}", cluster.describe(collection));
            Ok(replicate(host, cluster, &writes, None, purpose).await?)
        })
        .await?;
    }
    Ok(())
}

/// Runs `step`, which reads and then writes, again if the GC watermark passed it in between. Other work
/// moves the GC watermark at any time, and on an idle cluster two rounds take milliseconds.
async fn afresh<T>(mut step: impl AsyncFnMut() -> Result<T, Error>) -> Result<T, Error> {
    for _ in 1..MOST_TRIES {
        match step().await {
            Err(Error::Outdated) => {}
            result => return result,
        }
    }
    step().await
}

/// Runs of `items` of about a megabyte.
fn write_batches<T>(items: &[T], bytes_of: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let mut bytes = 0;
    let is_last = |item: &T| {
        bytes += bytes_of(item);
        let is_full = bytes >= WRITE_BATCH_BYTES;
        bytes *= usize::from(!is_full);
        is_full
    };
    items.split_inclusive(is_last).collect()
}
