//! The payloads of the requests for repair, purge, sweeps and the GC watermark, and of their
//! replies.
//!
//! `maintenance` sends them, and `replica` answers. They go on the wire, so a change of layout
//! would break nodes of an earlier release.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::document::key::{Key, Span};
use crate::document::token::SLOTS;
use crate::document::version::Micros;

/// A part with this many copies has no digest, and is split.
pub const MOST_COPIES_DIGESTED: u32 = 100_000;

const SPLIT_BITS: u32 = 4;

/// One of 2^n equal shares of the ring, encoded as 2^n plus the share's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Part(u32);

impl Part {
    pub(crate) fn of_slot(slot: usize) -> Part {
        Part((SLOTS + slot) as u32)
    }

    pub fn span(self) -> Span {
        let parts = 1 << self.0.max(1).ilog2();
        Span::share(self.0 % parts, parts)
    }

    /// Splits the part into equal smaller ones. None once that no longer helps, because what is
    /// left is one partition.
    pub(crate) fn split(self) -> Option<impl Iterator<Item = Part>> {
        let first = self.0.checked_mul(1 << SPLIT_BITS)?;
        Some((0..1 << SPLIT_BITS).map(move |number| Part(first + number)))
    }
}

/// A copy's position in a search's order. A search for children has no order, so its times are
/// zero.
pub type Place = (Micros, Key);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SearchOrder {
    /// By [`crate::document::merge::Versions::dead_at`].
    Death,
    /// By [`crate::document::merge::Versions::written_at`]. Only parents that are copied from have
    /// the index.
    Writing,
    /// By [`crate::document::merge::Versions::operated_at`].
    Operation,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Search {
    /// The first `limit` copies after a place, up to and including a time.
    Timeline { order: SearchOrder, after: Place, until: Micros, limit: u32 },
    /// Any `limit` of the copies, dead or alive, that mention one of `parents` under this
    /// reference.
    Children { reference: u64, parents: Vec<Uuid>, limit: u32 },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WatermarkStatus {
    pub clock: Micros,
    /// Whether a transaction that pinned the round before the installed one is still open.
    pub has_earlier_writes: bool,
}
