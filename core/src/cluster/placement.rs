//! The replicas of each slot of one collection, and which of their answers a consistency level
//! needs. Coordinators consult this for reads and writes.
//!
//! While documents move, a slot has two sets of replicas, the old and the new, and every read and
//! write must meet its level in each. Such a request overlaps all those from before the move and
//! all those after it, so the move can finish or be cancelled at any moment.

use std::collections::{BTreeMap, BTreeSet};

use super::layout::{Copies, Layout};
use super::quorum::{Level, Need};
use super::replica_set::ReplicaSet;
use super::ring::SlotRun;
use crate::document::key::{Key, Span};
use crate::document::token::SLOTS;
use crate::document::version::NodeId;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Holder {
    node: NodeId,
    dc: String,
    /// False for a removed node, which still counts towards the size of a quorum.
    is_member: bool,
}

/// The replicas of every slot. Many slots have the same list of replicas, so work on a whole
/// collection goes list by list instead of slot by slot.
#[derive(Debug)]
pub struct Placement {
    /// Each distinct list of replicas: the members that are in any of its `sets`.
    lists: Vec<Vec<NodeId>>,
    /// For each list, its one set of replicas, or during a move the old set and the new.
    sets: Vec<Vec<Vec<Holder>>>,
    /// The same by their names, without any set that has no member left.
    replica_sets: Vec<Vec<ReplicaSet>>,
    list_of_slot: Vec<usize>,
    own_dc: String,
}

impl Placement {
    /// `stages` has the current layout and number of copies, followed during a move by the
    /// target's.
    pub fn new(stages: &[(&Layout, &Copies)], members: &[NodeId], own_dc: &str) -> Self {
        let runs: Vec<_> = stages.iter().map(|(layout, copies)| layout.runs(copies)).collect();
        let mut unplaced: Vec<&[SlotRun]> = runs.iter().map(Vec::as_slice).collect();
        let mut placement = Placement {
            lists: Vec::new(),
            sets: Vec::new(),
            replica_sets: Vec::new(),
            list_of_slot: Vec::with_capacity(SLOTS),
            own_dc: own_dc.into(),
        };
        let (mut numbers, mut indexes) = (BTreeMap::new(), Vec::<&[u16]>::new());
        while let Some(end) = unplaced.iter().filter_map(|it| Some(it.first()?.slots.end)).min() {
            indexes.clear();
            for stage in &mut unplaced {
                indexes.push(&stage[0].nodes);
                *stage = &stage[usize::from(stage[0].slots.end == end)..];
            }
            let number = numbers.get(&indexes).copied().unwrap_or_else(|| {
                let set = |((layout, _), indexes): (&(&Layout, _), &&[u16])| {
                    let nodes = indexes.iter().map(|&index| &layout.nodes[usize::from(index)]);
                    nodes
                        .map(|(node, site)| Holder {
                            node: *node,
                            dc: site.dc.clone(),
                            is_member: members.contains(node),
                        })
                        .collect()
                };
                let number = placement.add(stages.iter().zip(&indexes).map(set).collect());
                numbers.insert(indexes.clone(), number);
                number
            });
            placement.list_of_slot.resize(end, number);
        }
        placement
    }

    fn add(&mut self, mut sets: Vec<Vec<Holder>>) -> usize {
        sets.dedup_by(|new, old| BTreeSet::from_iter(&*new) == BTreeSet::from_iter(&*old));
        if let [old, new] = sets.as_mut_slice() {
            // Nodes in both sets come first, since one answer from them counts in both.
            old.sort_by_key(|holder| !new.contains(holder));
            new.sort_by_key(|holder| !old.contains(holder));
        }
        let mut seen = BTreeSet::new();
        let members =
            sets.iter().flatten().filter(|holder| holder.is_member && seen.insert(holder.node));
        self.lists.push(members.map(|holder| holder.node).collect());
        let held = sets.iter().filter(|set| set.iter().any(|holder| holder.is_member));
        self.replica_sets
            .push(held.map(|set| ReplicaSet::new(set.iter().map(|it| it.node))).collect());
        self.sets.push(sets);
        self.lists.len() - 1
    }

    pub fn replicas(&self, key: &Key) -> &[NodeId] {
        &self.lists[self.list_of(key)]
    }

    pub fn list_of(&self, key: &Key) -> usize {
        self.list_of_slot[key.slot()]
    }

    /// The distinct lists of replicas.
    pub fn lists(&self) -> &[Vec<NodeId>] {
        &self.lists
    }

    /// The indexes into [`Self::lists`] of the lists that hold any part of `spans`.
    pub fn lists_holding(&self, spans: impl Iterator<Item = Span>) -> BTreeSet<usize> {
        let mut lists = BTreeSet::new();
        for span in spans {
            if span == Span::ALL {
                return (0..self.lists.len()).collect();
            }
            let runs = self.list_of_slot[span.first.slot()..=span.last.slot()].chunk_by(usize::eq);
            lists.extend(runs.map(|run| run[0]));
        }
        lists
    }

    /// For each slot, its index into [`Self::lists`].
    pub fn list_of_slot(&self) -> &[usize] {
        &self.list_of_slot
    }

    pub fn is_moving(&self, slot: usize) -> bool {
        self.sets[self.list_of_slot[slot]].len() > 1
    }

    /// Whether `node` is a replica of `key` whether a move finishes or is cancelled.
    pub fn stays_on(&self, key: &Key, node: NodeId) -> bool {
        self.sets[self.list_of(key)].iter().all(|set| set.iter().any(|holder| holder.node == node))
    }

    /// Whether every node that held `key` has been removed.
    pub fn is_lost(&self, key: &Key) -> bool {
        self.sets[self.list_of(key)][0].iter().all(|holder| !holder.is_member)
    }

    /// Whether a member will hold `key` once any move has taken effect.
    pub fn has_future_replica(&self, key: &Key) -> bool {
        self.sets[self.list_of(key)].last().is_some_and(|set| set.iter().any(|it| it.is_member))
    }

    /// Whether some slot that a member holds now would be on no member after the move.
    pub fn drops_last_copies(&self) -> bool {
        let is_held = |set: &[Holder]| set.iter().any(|holder| holder.is_member);
        self.sets
            .iter()
            .any(|sets| matches!(&sets[..], [old, new] if is_held(old) && !is_held(new)))
    }

    /// Whether `node` is in a set of several replicas of which a majority has been removed. A write
    /// at `quorum` may have reached only those.
    pub fn has_lost_majority_with(&self, node: NodeId) -> bool {
        self.sets.iter().flatten().any(|set| {
            let removed = set.iter().filter(|holder| !holder.is_member).count();
            set.len() > 1
                && removed >= Level::Quorum.needed(set.len())
                && set.iter().any(|holder| holder.node == node)
        })
    }

    /// The answers that `level` needs from one list of replicas. Every need must be met. Together
    /// they name every replica, so a write goes to all.
    pub fn needs(&self, list: usize, level: Level) -> Vec<Need> {
        let mut needs = Vec::new();
        self.sets[list].iter().for_each(|set| self.add_needs(set, level, &mut needs));
        if matches!(level, Level::LocalOne | Level::LocalQuorum) {
            needs.push(Level::Any.of(&self.lists[list]));
        }
        needs
    }

    fn add_needs(&self, set: &[Holder], level: Level, needs: &mut Vec<Need>) {
        let in_dc = |dc: &str| need(level, set.iter().filter(|holder| holder.dc == dc));
        match level {
            Level::LocalOne | Level::LocalQuorum => needs.push(match in_dc(&self.own_dc) {
                // This data centre has no replica left, and asking nobody would find nothing.
                Need { count: 0, .. } => need(level, set.iter()),
                local => local,
            }),
            Level::EachQuorum => {
                let dcs: BTreeSet<&str> = set.iter().map(|holder| holder.dc.as_str()).collect();
                needs.extend(dcs.into_iter().map(in_dc));
            }
            _ => needs.push(need(level, set.iter())),
        }
    }

    /// The sets in which a list's rows are locked and staged. During a move the old one comes first.
    pub fn replica_sets(&self, list: usize) -> &[ReplicaSet] {
        &self.replica_sets[list]
    }

    /// Whether the answers that meet `level` always include a majority of each set.
    pub fn implies_majority(&self, list: usize, level: Level) -> bool {
        level == Level::Quorum
            || self.in_each_set(list, level, |majority, needs| {
                needs.iter().map(|need| need.count).sum::<usize>() >= majority.count.max(1)
            })
    }

    /// Whether a write at `level` is done once any majority has staged it. If not, replicas must merge
    /// it before it is acknowledged, since a weak read that is promised to see it waits for nothing.
    /// Such a read may ask half of an even number of replicas, or a majority of one data centre's.
    pub fn is_met_by_staging(&self, list: usize, level: Level) -> bool {
        self.in_each_set(list, level, |majority, needs| {
            // If it takes a majority to overlap a need, then any majority also meets that need.
            let least_overlap = |need: &Need| (need.nodes.len() + 1).saturating_sub(need.count);
            needs.iter().all(|need| need.count == 0 || least_overlap(need) >= majority.count)
        })
    }

    fn in_each_set(
        &self,
        list: usize,
        level: Level,
        holds: impl Fn(Need, &[Need]) -> bool,
    ) -> bool {
        self.sets[list].iter().all(|set| {
            let mut needs = Vec::new();
            self.add_needs(set, level, &mut needs);
            holds(need(Level::Quorum, set.iter()), &needs)
        })
    }

    /// The fraction of all keys of which `node` holds a copy.
    pub fn share(&self, node: NodeId) -> f64 {
        let held = self.list_of_slot.iter().filter(|&&list| self.lists[list].contains(&node));
        held.count() as f64 / SLOTS as f64
    }
}

/// What `level` needs of `holders`. Removed nodes can never answer, and what only they held is
/// lost, so the count is capped at the members that are left. A level that exceeds all holders
/// stays unmet.
fn need<'h>(level: Level, holders: impl Iterator<Item = &'h Holder> + Clone) -> Need {
    let nodes: Vec<NodeId> =
        holders.clone().filter(|holder| holder.is_member).map(|holder| holder.node).collect();
    let all = holders.count();
    let needed = level.needed(all);
    let count = if needed > all { needed } else { needed.min(nodes.len()) };
    Need { level, nodes, count, credit: 0 }
}
