//! The GC watermark as the cluster state holds it: a round and a time, neither of which goes back.
//!
//! Replicas refuse writes from two or more rounds ago, which could bring back a purged document.
//! `maintenance::watermark` advances the watermark, and says why that is safe.

use serde::{Deserialize, Serialize};

use super::error::Error;
use crate::document::version::Micros;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Watermark {
    pub round: u64,
    pub time: Micros,
}

impl Watermark {
    /// Whether data from that round may still be stored.
    pub fn admits(&self, round: u64) -> bool {
        round.saturating_add(1) >= self.round
    }

    pub fn check_admits(&self, round: u64) -> Result<(), Error> {
        self.admits(round).then_some(()).ok_or(Error::Outdated)
    }
}
