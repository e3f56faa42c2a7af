//! The phi accrual failure detector (Hayashibara et al.).
//!
//! Phi is minus the decimal logarithm of the chance that a live node would stay silent for this
//! long, judging by the gaps between its earlier heartbeats. `gossip` keeps one detector for each
//! peer.

use std::collections::VecDeque;
use std::time::Duration;

use super::gossip;
use crate::ports::host::Instant;

const WINDOW: usize = 100;
/// A quiet network gives nearly equal gaps. Without these two allowances, one checkpoint or one
/// lost round would then mark a node down.
const LEAST_DEVIATION_SECS: f64 = 0.5;
const TOLERATED_PAUSE_SECS: f64 = 2.0;
/// A longer gap is an outage, and says nothing about the usual rhythm.
const LONGEST_GAP: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Detector {
    last: Instant,
    gaps_secs: VecDeque<f64>,
    /// The gaps' mean and deviation are cached, since phi is asked for far more often than a
    /// heartbeat comes.
    mean_secs: f64,
    deviation_secs: f64,
}

impl Detector {
    pub fn new(now: Instant) -> Self {
        let usual = gossip::INTERVAL.as_secs_f64();
        Detector { last: now, gaps_secs: [usual].into(), mean_secs: usual, deviation_secs: 0.0 }
    }

    pub fn heartbeat(&mut self, now: Instant) {
        let gap = now.saturating_sub(self.last);
        self.last = now;
        if gap <= LONGEST_GAP {
            self.gaps_secs.truncate(WINDOW - 1);
            self.gaps_secs.push_front(gap.as_secs_f64());
            let samples = self.gaps_secs.len() as f64;
            let mean = self.gaps_secs.iter().sum::<f64>() / samples;
            let squares: f64 = self.gaps_secs.iter().map(|gap| (gap - mean).powi(2)).sum();
            (self.mean_secs, self.deviation_secs) = (mean, (squares / samples).sqrt());
        }
    }

    /// Discounts a time in which this node itself was not listening.
    pub fn excuse(&mut self, pause: Duration, now: Instant) {
        self.last = now.min(self.last + pause);
    }

    pub fn phi(&self, now: Instant) -> f64 {
        let silence = now.saturating_sub(self.last).as_secs_f64();
        let z = (silence - self.mean_secs - TOLERATED_PAUSE_SECS)
            / self.deviation_secs.max(LEAST_DEVIATION_SECS);
        // The normal distribution's tail is close to 1 / (1 + e^x). This form cannot overflow.
        let x = 1.5976 * z + 0.070566 * z.powi(3);
        (x.max(0.0) + (-x.abs()).exp().ln_1p()) / std::f64::consts::LN_10
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_beats(gaps_millis: impl IntoIterator<Item = u64>) -> (Detector, Instant) {
        let (mut detector, mut now) = (Detector::new(Instant::ZERO), Instant::ZERO);
        for gap in gaps_millis {
            now += Duration::from_millis(gap);
            detector.heartbeat(now);
        }
        (detector, now)
    }

    #[test]
    fn a_short_silence_is_forgiven_and_a_long_one_is_not() {
        let (detector, now) = after_beats([1000; 60]);
        let phi = |secs| detector.phi(now + Duration::from_secs(secs));
        assert!(phi(0) < 0.01 && phi(4) < 8.0 && phi(6) > 8.0);
        assert!(phi(100_000_000).is_finite());
    }

    #[test]
    fn an_irregular_node_gets_more_time() {
        let (detector, now) = after_beats([200, 3000].repeat(30));
        assert!(detector.phi(now + Duration::from_secs(6)) < 8.0);
    }

    #[test]
    fn an_outage_does_not_slow_the_next_detection() {
        let (detector, now) = after_beats([1000, 1000, 3_600_000, 1000]);
        assert!(detector.phi(now + Duration::from_secs(6)) > 8.0);
    }
}
