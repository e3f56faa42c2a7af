//! The hybrid logical clock: wall time, pushed forward by the versions that writes must beat.
//!
//! A write always gets a time above the version that it replaces, however far ahead that is, but a
//! version from the far future does not move the clock. The clock may therefore hand out one time
//! twice, as it also may after a restart. The serial number keeps such stamps apart, which merging
//! depends on. The core gets its stamps through `Host::stamp`.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::version::{Micros, NodeId, Stamp};

/// Clocks further apart than this count as wrong rather than as skewed.
pub const MAX_SKEW_MICROS: Micros = 60_000_000;

/// Lock-free, so that all of a server's processes can share one.
#[derive(Debug)]
pub struct Clock {
    latest: AtomicU64,
    serial: AtomicU32,
}

impl Clock {
    /// `first_serial` must be random, since nothing else keeps new stamps apart from those given
    /// before a restart.
    pub fn new(first_serial: u32) -> Self {
        Clock { latest: AtomicU64::new(0), serial: AtomicU32::new(first_serial) }
    }

    /// A stamp that no other write has, with a time above `floor`.
    pub fn stamp(&self, node: NodeId, wall: Micros, floor: Micros) -> Stamp {
        let plausible = |time: Micros| if time <= wall + MAX_SKEW_MICROS { time } else { 0 };
        let tick = |latest: Micros| wall.max(plausible(latest).max(plausible(floor)) + 1);
        let previous = self.latest.update(Relaxed, Relaxed, tick);
        Stamp {
            time: tick(previous).max(floor.saturating_add(1)),
            node,
            serial: self.serial.fetch_add(1, Relaxed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: NodeId = NodeId(1);
    const NOW: Micros = 1_700_000_000_000_000;
    const NEXT_YEAR: Micros = NOW + 365 * 86_400_000_000;

    #[test]
    fn time_advances_while_the_wall_clock_stands_or_steps_back() {
        let clock = Clock::new(0);
        let times = [NOW, NOW, NOW - 5_000_000].map(|wall| clock.stamp(NODE, wall, 0).time);
        assert_eq!(times, [NOW, NOW + 1, NOW + 2]);
    }

    #[test]
    fn a_version_from_the_near_future_moves_the_clock() {
        let clock = Clock::new(0);
        clock.stamp(NODE, NOW, NOW + 5_000_000);
        assert_eq!(clock.stamp(NODE, NOW, 0).time, NOW + 5_000_002);
    }

    #[test]
    fn a_version_from_the_far_future_is_beaten_but_moves_no_clock() {
        let clock = Clock::new(0);
        let [first, second] = [(); 2].map(|()| clock.stamp(NODE, NOW, NEXT_YEAR));
        assert!(first.time > NEXT_YEAR && second.time > NEXT_YEAR);
        assert_ne!(first, second);
        assert_eq!(clock.stamp(NODE, NOW, 0).time, NOW + 2);
    }

    #[test]
    fn a_corrected_wall_clock_brings_the_clock_back() {
        let clock = Clock::new(0);
        clock.stamp(NODE, NEXT_YEAR, 0);
        assert_eq!(clock.stamp(NODE, NOW, 0).time, NOW);
    }
}
