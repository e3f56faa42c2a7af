//! The feature level: what the members of a cluster may send each other, store, and rely on.
//!
//! The level is part of the agreed state. It rises only once every member can run the next level,
//! and never falls, so code that finds a level in the state may count on it on every node.
//! `control::feature_level` raises it. Requests and declarations check it.
//!
//! To add a level, give it a constant and an entry in `RELEASES`. Then name it in the properties of
//! each new request, and call [`FeatureLevel::allows`] before anything that older nodes would get
//! wrong.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::error::Error;
use crate::document::codec::DecodeError;

/// For each level, from 1 on, the first release that can run it.
const RELEASES: [&str; 2] = ["0.1.0", "0.2.0"];

/// Version n of the peer protocol carries the messages of level n, so this also numbers those
/// versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u8", into = "u8")]
pub struct FeatureLevel(u8);

impl FeatureLevel {
    pub const V1: FeatureLevel = FeatureLevel(1);
    /// Adds the feature level itself, row locks and atomic commits, and makes every change of a
    /// collection's owner or privileges hold on all nodes.
    pub const V2: FeatureLevel = FeatureLevel(2);

    /// This release can run the levels from `OLDEST` to [`Self::NEWEST`].
    pub const OLDEST: FeatureLevel = FeatureLevel::V1;
    pub const NEWEST: FeatureLevel = FeatureLevel(RELEASES.len() as u8);

    pub fn next(self) -> Option<FeatureLevel> {
        FeatureLevel::try_from(self.0 + 1).ok()
    }

    /// The first release that can run this level.
    pub fn release(self) -> &'static str {
        RELEASES[usize::from(self.0) - 1]
    }

    /// Fails unless this level is at least `needed`. `feature` is the subject of the error message.
    pub fn allows(self, feature: &'static str, needed: FeatureLevel) -> Result<(), Error> {
        let too_low = Error::FeatureLevelTooLow { feature, needed, current: self };
        if self >= needed { Ok(()) } else { Err(too_low) }
    }
}

impl TryFrom<u8> for FeatureLevel {
    type Error = DecodeError;

    fn try_from(found: u8) -> Result<FeatureLevel, DecodeError> {
        let (level, known) = (FeatureLevel(found), FeatureLevel::NEWEST.0);
        let is_known = (FeatureLevel::OLDEST..=FeatureLevel::NEWEST).contains(&level);
        is_known.then_some(level).ok_or(DecodeError::Unknown {
            name: "feature level",
            found,
            known,
        })
    }
}

impl From<FeatureLevel> for u8 {
    fn from(level: FeatureLevel) -> u8 {
        level.0
    }
}

impl fmt::Display for FeatureLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
