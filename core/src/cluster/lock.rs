//! Row locks as plain data: what is locked, in which mode, and which modes conflict.
//!
//! The modes are PostgreSQL's four, and one for counters, sets and lists. `coordinator::locks` asks
//! for locks, and `transport::lock_table` grants them.

use std::fmt;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::state::CollectionId;
use crate::document::key::Key;
use crate::document::token::SLOTS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum LockMode {
    /// `FOR KEY SHARE`.
    KeyShare,
    /// `FOR SHARE`.
    Share,
    /// An operation on a counter, a set or a list. Those commute, so they share the row.
    Operate,
    /// `UPDATE`, and `FOR NO KEY UPDATE`.
    NoKeyExclusive,
    /// `INSERT`, `DELETE`, and `FOR UPDATE`.
    Exclusive,
}

impl LockMode {
    pub const EACH: [LockMode; 5] = [
        LockMode::KeyShare,
        LockMode::Share,
        LockMode::Operate,
        LockMode::NoKeyExclusive,
        LockMode::Exclusive,
    ];

    pub fn conflicts_with(self, other: LockMode) -> bool {
        match (self.min(other), self.max(other)) {
            (_, LockMode::Exclusive) => true,
            (LockMode::KeyShare, _) => false,
            (weaker, stronger) => weaker != stronger || stronger == LockMode::NoKeyExclusive,
        }
    }

    /// Whether holding this mode keeps out all that `other` would.
    pub fn covers(self, other: LockMode) -> bool {
        let keeps_out = |rival| self.conflicts_with(rival) || !other.conflicts_with(rival);
        LockMode::EACH.into_iter().all(keeps_out)
    }
}

impl fmt::Display for LockMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            LockMode::KeyShare => "key share",
            LockMode::Share => "share",
            LockMode::Operate => "operation",
            LockMode::NoKeyExclusive => "no key update",
            LockMode::Exclusive => "update",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum LockScope {
    Row(Key),
    /// Every row of a slot, also those that do not exist.
    Slot(#[serde(deserialize_with = "slot_in_range")] u16),
}

fn slot_in_range<'de, D: Deserializer<'de>>(input: D) -> Result<u16, D::Error> {
    let slot = u16::deserialize(input)?;
    (usize::from(slot) < SLOTS).then_some(slot).ok_or_else(|| D::Error::custom("no such slot"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lock {
    pub collection: CollectionId,
    pub scope: LockScope,
    pub mode: LockMode,
}

impl Lock {
    pub fn slot(&self) -> usize {
        match self.scope {
            LockScope::Row(key) => key.slot(),
            LockScope::Slot(slot) => usize::from(slot),
        }
    }

    /// The same lock on the whole slot.
    #[must_use]
    pub fn escalated(self) -> Lock {
        Lock { scope: LockScope::Slot(self.slot() as u16), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::LockMode::*;

    #[test]
    fn the_four_modes_of_postgresql_conflict_as_they_do_there() {
        let modes = [KeyShare, Share, NoKeyExclusive, Exclusive];
        let table = modes.map(|held| modes.map(|asked| u8::from(held.conflicts_with(asked))));
        assert_eq!(table, [[0, 0, 0, 1], [0, 0, 1, 1], [0, 1, 1, 1], [1, 1, 1, 1]]);
    }

    #[test]
    fn operations_wait_for_all_but_each_other_and_key_shares() {
        let waits = super::LockMode::EACH.map(|held| u8::from(Operate.conflicts_with(held)));
        assert_eq!(waits, [0, 1, 0, 1, 1]);
        assert!(NoKeyExclusive.covers(Operate) && !Share.covers(Operate) && !Operate.covers(Share));
    }
}
