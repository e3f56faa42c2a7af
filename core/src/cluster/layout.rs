//! Which nodes share the ring, their data centres, zones and weights, and so each slot's replicas.
//!
//! Every node works the replicas out for itself, so the result must depend only on the layout and
//! the number of copies. Otherwise a read could miss a write. `placement` asks for the replicas,
//! and a change of membership derives the next layout.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ring::{NodeSite, Ring, SlotRun, Spread};
use super::state::MAX_MEMBERS;
use crate::document::version::NodeId;

/// The weights that a node may have, in hundredths.
pub const WEIGHTS: std::ops::RangeInclusive<u32> = 10..=1000;
pub const USUAL_WEIGHT: u32 = 100;
const MOST_ORDERS_REMEMBERED: usize = 720;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    pub dc: String,
    /// A zone's name counts only within its data centre.
    pub zone: String,
    pub weight: u32,
}

impl Default for Site {
    fn default() -> Self {
        Site { dc: "default".into(), zone: "default".into(), weight: USUAL_WEIGHT }
    }
}

/// How many copies a collection keeps of each document.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Copies {
    Anywhere(usize),
    PerDc(BTreeMap<String, usize>),
}

impl Copies {
    /// One on every node, since no cluster has more.
    pub const EVERYWHERE: Copies = Copies::Anywhere(MAX_MEMBERS);

    pub fn total(&self) -> usize {
        match self {
            Copies::Anywhere(count) => *count,
            Copies::PerDc(counts) => {
                counts.values().fold(0, |sum, &count| sum.saturating_add(count))
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    /// The ring refers to these by index. A removed node stays here until its share has moved.
    pub nodes: Vec<(NodeId, Site)>,
    pub ring: Ring,
}

impl Layout {
    pub fn of_one(node: NodeId, site: Site) -> Layout {
        Layout { nodes: vec![(node, site)], ring: Ring::of_one() }
    }

    pub fn is_well_formed(&self) -> bool {
        self.ring.nodes() == self.nodes.len()
            && self.nodes.iter().all(|(_, site)| WEIGHTS.contains(&site.weight))
    }

    pub fn holds(&self, node: NodeId) -> bool {
        self.nodes.iter().any(|(id, _)| *id == node)
    }

    #[must_use]
    pub fn with(&self, node: NodeId, site: &Site) -> Layout {
        let nodes = [self.nodes.clone(), vec![(node, site.clone())]].concat();
        Layout { ring: self.ring.with_node_added(&seats(&nodes)), nodes }
    }

    /// This layout without the nodes for which `goes` is true. At least one node must stay.
    #[must_use]
    pub fn without(&self, goes: impl Fn(NodeId) -> bool) -> Layout {
        let mut layout = self.clone();
        while let Some(index) = layout.nodes.iter().position(|(id, _)| goes(*id)) {
            layout.ring = layout.ring.without_node(index as u16, &seats(&layout.nodes));
            layout.nodes.remove(index);
        }
        layout
    }

    /// This layout with `new` in exactly the slots of `old`, so that nothing else moves.
    #[must_use]
    pub fn replacing(&self, old: NodeId, new: NodeId, site: &Site) -> Layout {
        let node =
            |each: &(NodeId, Site)| if each.0 == old { (new, site.clone()) } else { each.clone() };
        Layout { nodes: self.nodes.iter().map(node).collect(), ring: self.ring.clone() }
    }

    /// One slot's entry in [`Self::replicas`].
    pub fn replicas_of(&self, slot: usize, copies: &Copies) -> Vec<u16> {
        self.choose(&mut Spread::new(&seats(&self.nodes)), &self.ring.order_from(slot), copies)
    }

    /// For every slot, its replicas as indexes into `nodes`.
    pub fn replicas(&self, copies: &Copies) -> Vec<Vec<u16>> {
        SlotRun::by_slot(self.runs(copies))
    }

    /// Whether some node has a copy of every slot.
    pub fn has_whole_copy(&self, copies: &Copies) -> bool {
        let runs = self.runs(copies);
        runs[0].nodes.iter().any(|node| runs.iter().all(|run| run.nodes.contains(node)))
    }

    /// [`Self::replicas`], once for each run of slots.
    pub fn runs(&self, copies: &Copies) -> Vec<SlotRun> {
        let seats = seats(&self.nodes);
        let mut spread = Spread::new(&seats);
        if spread.has_one_zone() {
            let only_dc = &self.nodes[0].1.dc;
            let here = if let Copies::PerDc(counts) = copies {
                counts.get(only_dc).copied()
            } else {
                None
            };
            return self.ring.runs(here.unwrap_or(copies.total()), <[u16]>::to_vec);
        }
        // A small cluster has few different clockwise orders, so the choice for each is cached.
        let mut known = BTreeMap::<Vec<u16>, Vec<u16>>::new();
        self.ring.runs(self.nodes.len(), |clockwise| {
            if let Some(chosen) = known.get(clockwise) {
                return chosen.clone();
            }
            let chosen = self.choose(&mut spread, clockwise, copies);
            if known.len() < MOST_ORDERS_REMEMBERED {
                known.insert(clockwise.into(), chosen.clone());
            }
            chosen
        })
    }

    fn choose(&self, spread: &mut Spread, clockwise: &[u16], copies: &Copies) -> Vec<u16> {
        let ranked: Vec<u16> = spread.rank(clockwise).collect();
        let mut chosen = Vec::new();
        if let Copies::PerDc(counts) = copies {
            let mut left = counts.clone();
            let is_wanted = |node: &&u16| {
                let left = left.get_mut(&self.nodes[usize::from(**node)].1.dc);
                left.filter(|left| **left > 0).map(|left| *left -= 1).is_some()
            };
            chosen.extend(ranked.iter().filter(is_wanted));
        }
        // This also covers a collection whose named data centres have all lost their last node,
        // since its documents must still be stored somewhere.
        if chosen.is_empty() {
            chosen.extend(ranked.iter().take(copies.total()));
        }
        chosen
    }
}

fn seats(nodes: &[(NodeId, Site)]) -> Vec<NodeSite> {
    let (mut dcs, mut zones) = (BTreeMap::new(), BTreeMap::new());
    nodes
        .iter()
        .map(|(_, Site { dc, zone, weight })| NodeSite {
            dc: number(&mut dcs, dc),
            zone: number(&mut zones, (dc, zone)),
            weight: *weight,
        })
        .collect()
}

/// Numbers distinct items from 0, in the order in which they first appear. Returns `item`'s number.
fn number<T: Ord>(numbers: &mut BTreeMap<T, usize>, item: T) -> usize {
    let next = numbers.len();
    *numbers.entry(item).or_insert(next)
}
