//! The bounds that an overload must not break.

use super::clients::Tally;
use super::gauges::Gauges;

pub const OUTBOX_LIMIT: u64 = 64 << 20;
/// Five from each of two peers. Sessions that a peer has given up on take a moment to end.
const MOST_PEER_CONNECTIONS: u64 = 2 * 10;
const LONGEST_ORDINARY_MS: u64 = 5000;
/// Too few replicas in time, a full outbox, and a commit in doubt.
const EXPECTED_ERRORS: [&str; 3] = ["53000", "53400", "40003"];
/// A steady leak would take twice as much by the end as by half-time.
const MOST_GROWTH: f64 = 1.5;
const NOISE_BYTES: u64 = 16 << 20;

type Gauge = fn(&Gauges) -> u64;

const MEMORY: [(&str, Gauge); 4] = [
    ("the link", |gauges| gauges.link),
    ("the maintenance worker", |gauges| gauges.maintenance_worker),
    ("the largest backend", |gauges| gauges.largest_backend),
    ("all processes", |gauges| gauges.all_processes),
];

pub struct Period {
    pub peaks: Gauges,
    pub tally: Tally,
}

/// Describes each.
pub fn broken_bounds(periods: &[Period]) -> Vec<String> {
    let mut broken = Vec::new();
    for (number, Period { peaks, tally }) in (1..).zip(periods) {
        let is_unexpected = |code: &&String| !EXPECTED_ERRORS.contains(&code.as_str());
        let unexpected = tally.errors.keys().filter(is_unexpected).count() as u64;
        for (what, value, bounds) in [
            ("samples", peaks.samples, 3..=u64::MAX),
            ("requests served", tally.served, 1..=u64::MAX),
            ("unexpected kinds of error", unexpected, 0..=0),
            ("bytes in an outbox", peaks.outbox_bytes, 0..=OUTBOX_LIMIT),
            ("peer connections", peaks.peer_connections, 1..=MOST_PEER_CONNECTIONS),
            ("ordinary updates", tally.ordinary_ms.len(), 1..=u64::MAX),
            ("failed ordinary updates", tally.ordinary_failures, 0..=0),
            ("ms for an ordinary update", tally.ordinary_ms.max(), 0..=LONGEST_ORDINARY_MS),
        ] {
            if !bounds.contains(&value) {
                broken.push(format!("period {number} had {value} {what}"));
            }
        }
    }
    for (what, gauge) in MEMORY {
        let peak = |part: &[Period]| part.iter().map(|it| gauge(&it.peaks)).max().unwrap_or(0);
        let (first_half, last_fifth) =
            (peak(&periods[..periods.len() / 2]), peak(&periods[periods.len() * 4 / 5..]));
        if first_half == 0 || last_fifth > (first_half as f64 * MOST_GROWTH) as u64 + NOISE_BYTES {
            broken.push(format!(
                "{what} went from {} to {} MB",
                first_half >> 20,
                last_fifth >> 20
            ));
        }
    }
    broken
}
