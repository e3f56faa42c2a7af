//! Tracks which round of the GC watermark this node's commits are in, for `Store`. Each commit
//! holds a shared lock on its round. The next round cannot end while that lock is held, so no
//! tombstone is purged while an older write is still under way.

use ring_core::cluster::watermark::Watermark;
use ring_core::protocol::maintenance::WatermarkStatus;

use super::catalog;
use crate::pg::{self, os};

/// The current GC watermark, with its round locked until the transaction ends.
pub(super) fn pin() -> Watermark {
    loop {
        let watermark = catalog::current().cluster.watermark;
        pg::lock::share_round(watermark.round);
        // The next round may have begun, and found the lock free, just before we took it.
        if catalog::current().cluster.watermark.round == watermark.round {
            return watermark;
        }
    }
}

pub(super) fn watermark_status() -> WatermarkStatus {
    let earlier = catalog::current().cluster.watermark.round.checked_sub(1);
    WatermarkStatus {
        clock: os::wall_clock(),
        has_earlier_writes: earlier.is_some_and(pg::lock::round_is_shared),
    }
}

/// No round ends while a transaction has the one before it pinned.
pub(super) fn pinned_by() -> Vec<u64> {
    let round = catalog::current().cluster.watermark.round;
    (round.saturating_sub(1)..=round).flat_map(pg::lock::sharers_of_round).collect()
}
