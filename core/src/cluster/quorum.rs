//! Consistency levels, and how many answers each needs.
//!
//! Any two quorums of the same replicas must overlap, or a read could miss an acknowledged write.
//! `placement` turns a level into [`Need`]s, and coordinators wait until those are met.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::document::version::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// For writes: durable on the coordinator, replica or not.
    Any,
    One,
    /// This and `LocalQuorum` count only the replicas in the coordinator's data centre.
    LocalOne,
    Two,
    Three,
    LocalQuorum,
    Quorum,
    /// A quorum in each data centre.
    EachQuorum,
    All,
}

impl Level {
    pub const EACH: [Level; 9] = [
        Level::Any,
        Level::One,
        Level::LocalOne,
        Level::Two,
        Level::Three,
        Level::LocalQuorum,
        Level::Quorum,
        Level::EachQuorum,
        Level::All,
    ];

    /// How many of `replicas` must answer. The result may exceed `replicas`: such a request fails
    /// rather than promise less than its level says.
    pub fn needed(self, replicas: usize) -> usize {
        match self {
            Level::Any => 0,
            Level::One | Level::LocalOne => 1,
            Level::Two => 2,
            Level::Three => 3,
            Level::Quorum | Level::LocalQuorum | Level::EachQuorum => replicas / 2 + 1,
            Level::All => replicas,
        }
    }

    pub fn of(self, replicas: &[NodeId]) -> Need {
        Need {
            level: self,
            nodes: replicas.to_vec(),
            count: self.needed(replicas.len()),
            credit: 0,
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Level::Any => "any",
            Level::One => "one",
            Level::Two => "two",
            Level::Three => "three",
            Level::Quorum => "quorum",
            Level::LocalOne => "local_one",
            Level::LocalQuorum => "local_quorum",
            Level::EachQuorum => "each_quorum",
            Level::All => "all",
        })
    }
}

/// The levels of all the statements that wrote one document. Its commit must meet each.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Levels(u16);

impl Levels {
    #[must_use]
    pub fn with(self, level: Level) -> Levels {
        Levels(self.0 | 1 << level as u8)
    }

    pub fn each(self) -> impl Iterator<Item = Level> {
        Level::EACH.into_iter().filter(move |&level| self.0 >> level as u8 & 1 == 1)
    }
}

/// A requirement for answers from `count` of `nodes`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Need {
    pub level: Level,
    /// In order of preference.
    pub nodes: Vec<NodeId>,
    pub count: usize,
    /// How many replicas count towards the level without being asked.
    pub credit: usize,
}

impl Need {
    /// The need that remains once the nodes for which `done` is true have been counted.
    #[must_use]
    pub fn crediting(mut self, done: impl Fn(NodeId) -> bool) -> Need {
        let before = self.nodes.len();
        self.nodes.retain(|&node| !done(node));
        let credit = before - self.nodes.len();
        Need { count: self.count.saturating_sub(credit), credit: self.credit + credit, ..self }
    }

    pub fn is_met_by(&self, counts: impl Fn(NodeId) -> bool) -> bool {
        self.nodes.iter().filter(|&&node| counts(node)).count() >= self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_two_quorums_overlap() {
        assert!((1..=32).all(|replicas| 2 * Level::Quorum.needed(replicas) > replicas));
    }
}
