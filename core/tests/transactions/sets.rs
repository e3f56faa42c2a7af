//! Sets of nodes, transactions or writes, small enough to be a byte of a model's state.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Set(pub u8);

impl Set {
    pub const EMPTY: Set = Set(0);

    pub fn one(member: usize) -> Set {
        Set(1 << member)
    }

    /// Those below `end` that are wanted.
    pub fn of(end: usize, mut is_wanted: impl FnMut(usize) -> bool) -> Set {
        Set((0..end).fold(0, |bits, member| bits | u8::from(is_wanted(member)) << member))
    }

    pub fn has(self, member: usize) -> bool {
        self.0 >> member & 1 == 1
    }

    pub fn covers(self, other: Set) -> bool {
        self & other == other
    }

    pub fn without(self, other: Set) -> Set {
        Set(self.0 & !other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn each(self) -> impl Iterator<Item = usize> {
        (0..8 - self.0.leading_zeros() as usize).filter(move |&member| self.has(member))
    }
}

impl BitOr for Set {
    type Output = Set;
    fn bitor(self, other: Set) -> Set {
        Set(self.0 | other.0)
    }
}

impl BitOrAssign for Set {
    fn bitor_assign(&mut self, other: Set) {
        self.0 |= other.0;
    }
}

impl BitAnd for Set {
    type Output = Set;
    fn bitand(self, other: Set) -> Set {
        Set(self.0 & other.0)
    }
}

impl fmt::Debug for Set {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.each()).finish()
    }
}

/// Where a slot's copies are. A move takes them from the nodes 0, 1 and 2 to 1, 2 and 3.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    Old,
    Joint,
    New,
}

impl Placement {
    pub fn replicas(self) -> Set {
        match self {
            Placement::Old => Set(0b0111),
            Placement::Joint => Set(0b1111),
            Placement::New => Set(0b1110),
        }
    }

    /// The least sets that hold a majority of the replicas, or during a move of the old and of the new.
    pub fn quorums(self) -> &'static [Set] {
        match self {
            Placement::Old => &[Set(0b0011), Set(0b0101), Set(0b0110)],
            Placement::Joint => &[Set(0b0110), Set(0b1011), Set(0b1101)],
            Placement::New => &[Set(0b0110), Set(0b1010), Set(0b1100)],
        }
    }

    pub fn is_quorum(self, nodes: Set) -> bool {
        self.quorums().iter().any(|&quorum| nodes.covers(quorum))
    }
}
