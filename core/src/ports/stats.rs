//! Counts of the requests that a node has handled, and of how long they took.
//!
//! Coordinators and the serving of peers' batches update the counters, and the SQL functions read
//! them. Counting must stay cheap: a request that succeeds costs two readings of the clock and two
//! relaxed additions.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::host::{Host, Instant};
use crate::cluster::error::Error;
use crate::document::version::micros;

/// The number of latency buckets. Their bounds double from 32 µs to 17 s, and the last takes the
/// rest.
pub const BUCKETS: usize = 21;
const FIRST_BOUND_BITS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatsKind {
    /// A read of documents by id or key.
    Read,
    /// A page of rows, or one step of a query that replicas work out.
    Scan,
    Commit,
    /// A batch from another node.
    Peer,
}

impl StatsKind {
    pub const EACH: [StatsKind; 4] =
        [StatsKind::Read, StatsKind::Scan, StatsKind::Commit, StatsKind::Peer];

    pub fn name(self) -> &'static str {
        match self {
            StatsKind::Read => "read",
            StatsKind::Scan => "scan",
            StatsKind::Commit => "commit",
            StatsKind::Peer => "peer",
        }
    }
}

/// Lock-free, so that all of a server's processes can share one. It starts as zeroes.
#[derive(Default)]
pub struct Stats([Counters; StatsKind::EACH.len()]);

/// Aligned to cache lines, so that updates do not slow the readers of neighbouring memory.
#[derive(Default)]
#[repr(align(64))]
struct Counters {
    micros: AtomicU64,
    buckets: [AtomicU64; BUCKETS],
    errors: AtomicU64,
    conflicts: AtomicU64,
    read_repairs: AtomicU64,
}

/// The counters of one kind. They are read one by one, so they may be a few requests apart.
pub struct StatsSnapshot {
    pub time: Duration,
    pub buckets: [u64; BUCKETS],
    pub errors: u64,
    /// Requests that lost to other writes to their document. They do not count as errors.
    pub conflicts: u64,
    pub read_repairs: u64,
}

impl Stats {
    pub fn clear(&self) {
        for Counters { micros, buckets, errors, conflicts, read_repairs } in &self.0 {
            for counter in buckets.iter().chain([micros, errors, conflicts, read_repairs]) {
                counter.store(0, Relaxed);
            }
        }
    }

    pub fn snapshot(&self, kind: StatsKind) -> StatsSnapshot {
        let counters = &self.0[kind as usize];
        StatsSnapshot {
            time: Duration::from_micros(counters.micros.load(Relaxed)),
            buckets: counters.buckets.each_ref().map(|bucket| bucket.load(Relaxed)),
            errors: counters.errors.load(Relaxed),
            conflicts: counters.conflicts.load(Relaxed),
            read_repairs: counters.read_repairs.load(Relaxed),
        }
    }
}

impl StatsSnapshot {
    pub fn requests(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// Each bucket's bound in seconds, with how many requests took no longer.
    pub fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        self.buckets.iter().enumerate().scan(0, |sum, (bucket, count)| {
            *sum += count;
            let bound = (1u64 << (FIRST_BOUND_BITS + bucket as u32)) as f64 / 1e6;
            Some((if bucket + 1 < BUCKETS { bound } else { f64::INFINITY }, *sum))
        })
    }

    /// The least bucket bound, in seconds, within which this share of the requests finished.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let rank = (self.requests() as f64 * share).max(1.0);
        self.cumulative().find(|&(_, count)| count as f64 >= rank).map(|(bound, _)| bound)
    }
}

impl Counters {
    fn count_failure(&self, error: &Error) {
        match error.cause() {
            // The operation starts over, so the user sees no error.
            Error::Stale(_) => 0,
            Error::ConditionFailed { .. }
            | Error::HotDocument
            | Error::Deadlock(_)
            | Error::LockTimeout(_) => self.conflicts.fetch_add(1, Relaxed),
            _ => self.errors.fetch_add(1, Relaxed),
        };
    }

    fn count(&self, took: Duration) {
        let took = micros(took);
        let bits = u64::BITS - took.saturating_sub(1).leading_zeros();
        let bucket = (bits.saturating_sub(FIRST_BOUND_BITS) as usize).min(BUCKETS - 1);
        self.buckets[bucket].fetch_add(1, Relaxed);
        self.micros.fetch_add(took, Relaxed);
    }
}

/// Times and counts one request. A timer that is dropped without being stopped, as by a cancel,
/// counts as an error.
pub struct Timer<'h, H: Host> {
    host: &'h H,
    running: Option<(&'h Counters, Instant)>,
}

impl<'h, H: Host> Timer<'h, H> {
    pub fn start(host: &'h H, kind: StatsKind) -> Self {
        Timer { host, running: host.stats().map(|stats| (&stats.0[kind as usize], host.now())) }
    }

    pub fn succeed(mut self) {
        self.end();
    }

    /// For a try that is made again another way, and counted then.
    pub fn discard(mut self) {
        self.running = None;
    }

    pub fn stop<T>(mut self, result: Result<T, Error>) -> Result<T, Error> {
        if let (Some(counters), Err(error)) = (self.end(), &result) {
            counters.count_failure(error);
        }
        result
    }

    fn end(&mut self) -> Option<&'h Counters> {
        let (counters, began) = self.running.take()?;
        counters.count(self.host.now().saturating_sub(began));
        Some(counters)
    }
}

impl<H: Host> Drop for Timer<'_, H> {
    fn drop(&mut self) {
        if let Some(counters) = self.end() {
            counters.errors.fetch_add(1, Relaxed);
        }
    }
}

/// Counts a write that failed at its lock or its condition, and so has no commit to be counted by.
pub fn count_failed_write(host: &impl Host, error: &Error) {
    if let Some(stats) = host.stats() {
        stats.0[StatsKind::Commit as usize].count_failure(error);
    }
}

pub fn count_repairs(host: &impl Host, kind: StatsKind, documents: u64) {
    if let Some(stats) = host.stats() {
        stats.0[kind as usize].read_repairs.fetch_add(documents, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally_of(micros: &[u64]) -> StatsSnapshot {
        let stats = Stats::default();
        micros.iter().for_each(|&each| stats.0[0].count(Duration::from_micros(each)));
        stats.snapshot(StatsKind::Read)
    }

    #[test]
    fn a_time_falls_under_the_least_bound_that_it_does_not_exceed() {
        let bounds = [0, 32, 33, 64, 1 << 24, (1 << 24) + 1, u64::MAX]
            .map(|micros| tally_of(&[micros]).quantile(0.5).unwrap());
        assert_eq!(bounds, [32e-6, 32e-6, 64e-6, 64e-6, 16.777216, f64::INFINITY, f64::INFINITY]);
    }

    #[test]
    fn a_quantile_is_not_moved_by_the_requests_above_it() {
        let tally = tally_of(&[[100; 99].as_slice(), &[1000]].concat());
        assert_eq!(
            [0.5, 0.99, 1.0].map(|it| tally.quantile(it)),
            [128e-6, 128e-6, 1024e-6].map(Some)
        );
        assert_eq!((tally.requests(), tally.time.as_micros()), (100, 10_900));
        assert_eq!(tally_of(&[]).quantile(0.5), None);
    }
}
