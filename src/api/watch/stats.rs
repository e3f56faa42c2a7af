//! The counters of this node's requests, read from shared memory for `ring.stats` and `metrics`.

use pgrx::iter::TableIterator;
use pgrx::{name, pg_extern};
use ring_core::ports::stats::{StatsKind, StatsSnapshot};

use crate::pg::shmem::shared;

pub(super) fn tallies() -> [(&'static str, StatsSnapshot); StatsKind::EACH.len()] {
    StatsKind::EACH.map(|kind| (kind.name(), shared().this_database().stats.snapshot(kind)))
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn stat_list() -> TableIterator<
    'static,
    (
        name!(kind, &'static str),
        name!(requests, i64),
        name!(errors, i64),
        name!(conflicts, i64),
        name!(read_repairs, i64),
        name!(total_ms, f64),
        name!(p50_ms, Option<f64>),
        name!(p99_ms, Option<f64>),
    ),
> {
    TableIterator::new(tallies().map(|(kind, tally)| {
        let [p50, p99] =
            [0.5, 0.99].map(|share| Some((tally.quantile(share)? * 1e6).round() / 1e3));
        (
            kind,
            tally.requests() as i64,
            tally.errors as i64,
            tally.conflicts as i64,
            tally.read_repairs as i64,
            tally.time.as_micros() as f64 / 1e3,
            p50,
            p99,
        )
    }))
}
