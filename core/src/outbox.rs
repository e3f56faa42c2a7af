//! The outbox: hinted handoff as durable as the commit.
//!
//! A commit appends an entry for the writes that some replica has not acknowledged. Normally the
//! link is about to get those acknowledgements, and notes each as a receipt. Deleting entries one by
//! one would leave dead rows behind any old snapshot, so the outbox has two halves that take turns.
//! The keeper turns whatever has no receipt in the idle half into hints, and truncates it.
//!
//! A lost receipt costs a second delivery, which merging absorbs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::host::Instant;
use crate::message::Write;
use crate::version::NodeId;

/// How long each half takes appends.
const TURN: Duration = Duration::from_secs(1);

/// Random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EntryId(pub u64);

#[derive(Clone, Debug)]
pub struct Entry {
    pub id: EntryId,
    pub writes: Vec<Write>,
    /// The replicas that have not acknowledged, each with the number of writes that are for it.
    pub owed: Vec<(NodeId, u32)>,
}

/// `node` has committed its share of `entry`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Receipt {
    pub entry: EntryId,
    pub node: NodeId,
}

/// The least and the greatest number of the transactions whose writes are not all delivered.
/// A node numbers its transactions upwards.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Backlog {
    pub oldest: u64,
    pub newest: u64,
}

/// The half that takes appends: 0 or 1. Going by the clock needs no shared state, and locks, not
/// timing, keep a late append safe.
pub fn active_half(now: Instant) -> usize {
    (now.as_millis() / TURN.as_millis() % 2) as usize
}

/// The middle of the next turn, when acknowledgements for the last one have had time to come.
pub fn next_drain(now: Instant) -> Instant {
    let turns = (now + TURN / 2).as_millis() / TURN.as_millis();
    Duration::from_millis((turns * TURN.as_millis()) as u64) + TURN / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drains_fall_in_the_middle_of_each_turn() {
        let next = |millis| next_drain(Duration::from_millis(millis)).as_millis();
        assert_eq!([0, 499, 500, 1499, 1500].map(next), [500, 500, 1500, 1500, 2500]);
    }
}
