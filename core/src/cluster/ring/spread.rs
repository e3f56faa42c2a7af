//! The order in which nodes get a slot's copies, and how many slots each is due under that rule.
//!
//! The order spreads copies over zones and data centres. `layout` picks replicas by it, so changing
//! it would send requests to nodes that lack the data. `draft` balances the ring against the dues.

use std::collections::BTreeMap;
use std::iter;

use crate::document::token::SLOTS;

/// A node's location and weight. Data centres and zones have small numbers, and zones in different
/// data centres never share a number.
#[derive(Clone, Copy, Debug)]
pub struct NodeSite {
    pub dc: usize,
    pub zone: usize,
    pub weight: u32,
}

/// Ranks nodes for a slot's copies. It keeps its buffers, since balancing asks it millions of
/// times.
pub(crate) struct Spread<'a> {
    seats: &'a [NodeSite],
    in_zone: Vec<u16>,
    /// For each data centre, how many of its nodes have been ranked in each turn of [`Self::rank`].
    in_dc: Vec<Vec<u16>>,
    keys: Vec<[u16; 4]>,
}

impl<'a> Spread<'a> {
    pub fn new(seats: &'a [NodeSite]) -> Self {
        let count =
            |of: fn(&NodeSite) -> usize| seats.iter().map(of).max().map_or(0, |most| most + 1);
        let mut in_dc = vec![Vec::new(); count(|seat| seat.dc)];
        seats.iter().for_each(|seat| in_dc[seat.dc].push(0));
        Spread { seats, in_zone: vec![0; count(|seat| seat.zone)], in_dc, keys: Vec::new() }
    }

    /// Whether all nodes are in one zone, in which case the ranking is the clockwise order itself.
    pub fn has_one_zone(&self) -> bool {
        self.in_zone.len() == 1
    }

    /// Ranks the nodes in turns: the first node of each zone, then the second of each, and so on.
    /// Within a turn, data centres alternate likewise. Otherwise the order stays clockwise.
    pub fn rank(&mut self, clockwise: &[u16]) -> impl Iterator<Item = u16> {
        self.keys.clear();
        for (position, &node) in (0..).zip(clockwise) {
            let NodeSite { dc, zone, .. } = self.seats[usize::from(node)];
            let turn = self.in_zone[zone];
            let dc_turn = &mut self.in_dc[dc][usize::from(turn)];
            self.keys.push([turn, *dc_turn, position, node]);
            self.in_zone[zone] += 1;
            *dc_turn += 1;
        }
        for &[turn, .., node] in &self.keys {
            let NodeSite { dc, zone, .. } = self.seats[usize::from(node)];
            (self.in_zone[zone], self.in_dc[dc][usize::from(turn)]) = (0, 0);
        }
        self.keys.sort_unstable();
        self.keys.iter().map(|&[.., node]| node)
    }

    /// How many slots each node should hold with this many copies: in proportion to its weight, as
    /// far as the ranking allows. If a zone gets one copy of every slot, its nodes share that copy,
    /// however many they are.
    pub(super) fn dues(&mut self, copies: usize) -> Vec<i64> {
        let all: Vec<u16> = (0..self.seats.len() as u16).collect();
        let (seats, mut dues) = (self.seats, vec![0; all.len()]);
        let total = (SLOTS * copies.min(all.len())) as i64;
        for (due, dc) in self.divide(total, &all, |seat| seat.dc, copies) {
            for (due, zone) in self.divide(due, &dc, |seat| seat.zone, copies) {
                let claim = |&node: &u16| CopyClaim {
                    weight: seats[usize::from(node)].weight.into(),
                    least: 0,
                    most: SLOTS as i64,
                };
                let claims: Vec<_> = zone.iter().map(claim).collect();
                for (node, due) in iter::zip(zone, shares(due, &claims)) {
                    dues[usize::from(node)] = due;
                }
            }
        }
        dues
    }

    /// Splits `nodes` into groups, each with its part of `due`.
    fn divide(
        &mut self,
        due: i64,
        nodes: &[u16],
        group_of: fn(&NodeSite) -> usize,
        copies: usize,
    ) -> Vec<(i64, Vec<u16>)> {
        let mut groups = BTreeMap::<usize, Vec<u16>>::new();
        for &node in nodes {
            groups.entry(group_of(&self.seats[usize::from(node)])).or_default().push(node);
        }
        let claims: Vec<_> = groups.values().map(|group| self.claim(group, copies)).collect();
        iter::zip(shares(due, &claims), groups.into_values()).collect()
    }

    /// A group's weight, and the limits on the slots that it can hold. It gets the fewest of a
    /// slot's copies when it comes last clockwise, and the most when it comes first.
    fn claim(&mut self, group: &[u16], copies: usize) -> CopyClaim {
        let weight =
            group.iter().map(|&node| i64::from(self.seats[usize::from(node)].weight)).sum();
        let is_in_group = |node: &u16| group.binary_search(node).is_ok();
        let others: Vec<u16> =
            (0..self.seats.len() as u16).filter(|node| !is_in_group(node)).collect();
        let [least, most] = [[&others[..], group], [group, &others[..]]].map(|order| {
            let order = order.concat();
            let chosen = self.rank(&order).take(copies);
            (chosen.filter(is_in_group).count() * SLOTS) as i64
        });
        CopyClaim { weight, least, most }
    }
}

struct CopyClaim {
    weight: i64,
    least: i64,
    most: i64,
}

/// Divides `total` by weight, within each claim's limits.
fn shares(total: i64, claims: &[CopyClaim]) -> Vec<i64> {
    // Fine enough that a step adds at most a slot to the heaviest claim that there can be.
    const STEPS: i64 = 1 << 20;
    let at = |level: i64| {
        claims
            .iter()
            .map(move |claim| (level * claim.weight / STEPS).clamp(claim.least, claim.most))
    };
    let (mut low, mut high) = (0, total * STEPS);
    while low < high {
        let middle = low.midpoint(high);
        if at(middle).sum::<i64>() < total { low = middle + 1 } else { high = middle }
    }
    at(low).collect()
}
