//! Lets a test stretch or shorten the extension's fixed timers, by kind. `src/runtime/testing.rs`
//! is the extension's side.

use crate::builder::ClusterBuilder;

/// The default factor for [`Timer::Patience`], so that a machine which stalls for a few seconds
/// fails no test. More would cost time, since tests with silent nodes wait these deadlines out.
pub(crate) const USUAL_PATIENCE: f64 = 4.0;

/// A kind of timer. It mirrors the core's `TimerKind`.
#[derive(Clone, Copy)]
pub enum Timer {
    /// Deadlines after which work goes on without a node's answer.
    Patience,
    /// The wait before a read asks one more replica.
    Hedge,
    /// The pauses between turns of background work.
    Period,
}

impl Timer {
    /// The statement that does for one session what [`ClusterBuilder::timers`] does for all.
    pub fn scale(self, factor: f64) -> String {
        format!("SET {} = {factor}", self.setting())
    }

    pub(crate) fn setting(self) -> &'static str {
        match self {
            Self::Patience => "ring_test.patience",
            Self::Hedge => "ring_test.hedge",
            Self::Period => "ring_test.period",
        }
    }
}

impl ClusterBuilder {
    /// On every node, timers of this kind last `factor` times as long as in a release.
    pub fn timers(self, kind: Timer, factor: f64) -> Self {
        self.setting(kind.setting(), &factor.to_string())
    }
}
