//! Chooses the slots that a joining node takes, and who gets those of a node that goes.
//!
//! The ring is cut into as many equal arcs as the new node is due slots, and it takes one slot in
//! each. That fixes its share and spreads its slots out, so that they seldom stand in for the same
//! copy. What remains is which slot of each arc: arc by arc, the choice moves to the slot that
//! leaves the least imbalance, until a whole pass improves nothing.
//!
//! Imbalance is the sum of the squares of the nodes' loads, each over its node's weight, which for a
//! fixed total is least when loads are in proportion to weights. It is summed over every number of copies up to [`MAX_COPIES`], because a ring
//! that is even for one can be uneven for another. All of it is in integers, and ties go by slot
//! order, so every machine computes the same ring.

use std::ops::Range;

use super::{Ring, SLOTS, preceded_by};

/// Loads are balanced for collections with up to this many copies.
const MAX_COPIES: usize = 5;

/// Bounds the time that a join takes, however slowly the passes settle.
const MAX_PASSES: usize = 8;

/// Load grows with the number of copies, so its square is divided by that number's square to make
/// each count alike. The numerator is the least that keeps the weights whole.
const WEIGHTS: [i64; MAX_COPIES] = [3600, 3600 / 4, 3600 / 9, 3600 / 16, 3600 / 25];

/// Divided by a node's weight, this is still close to a whole number.
const SCALE: i64 = 100_000;

pub(super) fn add_node(old: &Ring, weights: &[u32]) -> Ring {
    let newcomer = old.nodes() as u16;
    let due =
        SLOTS * weights[usize::from(newcomer)] as usize / weights.iter().sum::<u32>() as usize;
    let (mut ring, mut owned) = (old.clone(), vec![0; weights.len()]);
    old.owners.iter().for_each(|&owner| owned[usize::from(owner)] += 1);
    let take_one = |arc: Range<usize>| {
        let slot = arc
            .clone()
            .filter(|&slot| owned[usize::from(old.owners[slot])] > 1)
            .max_by_key(|&slot| {
                let owner = usize::from(old.owners[slot]);
                owned[owner] * SCALE / i64::from(weights[owner])
            })?;
        owned[usize::from(old.owners[slot])] -= 1;
        ring.owners[slot] = newcomer;
        Some((arc, slot))
    };
    let (arcs, mut taken): (Vec<_>, Vec<_>) =
        arcs(due.max(1)).into_iter().filter_map(take_one).unzip();
    let mut draft = Draft::new(ring, weights);

    for _ in 0..MAX_PASSES {
        let before = draft.loads.imbalance;
        for (arc, slot) in arcs.iter().zip(&mut taken) {
            draft.assign(*slot, old.owners[*slot]);
            *slot = draft.best_slot(arc, newcomer);
            draft.assign(*slot, newcomer);
        }
        if draft.loads.imbalance == before {
            break;
        }
    }
    debug_assert_eq!(draft.replicas, draft.ring.replicas(MAX_COPIES));
    draft.ring
}

/// Each of its slots goes first to the node with the fewest for its weight, and then, pass by pass,
/// to whichever leaves the least imbalance.
pub(super) fn remove_node(old: &Ring, node: u16, weights: &[u32]) -> Ring {
    let freed: Vec<usize> = (0..SLOTS).filter(|&slot| old.owners[slot] == node).collect();
    let (mut ring, mut owned) = (old.clone(), vec![0; weights.len()]);
    for owner in ring.owners.iter_mut().filter(|owner| **owner != node) {
        *owner -= u16::from(*owner > node);
        owned[usize::from(*owner)] += 1;
    }
    for &slot in &freed {
        let fullness = |&heir: &usize| (owned[heir] + 1) * SCALE / i64::from(weights[heir]);
        let heir = (0..weights.len()).min_by_key(fullness).expect("a node stays");
        owned[heir] += 1;
        ring.owners[slot] = heir as u16;
    }

    let mut draft = Draft::new(ring, weights);
    for _ in 0..MAX_PASSES {
        let before = draft.loads.imbalance;
        for &slot in &freed {
            let trials = (0..weights.len() as u16)
                .filter_map(|heir| Some((draft.imbalance_if_taken(slot, heir)?, heir)));
            if let Some((_, heir)) = trials.min() {
                draft.assign(slot, heir);
            }
        }
        if draft.loads.imbalance == before {
            break;
        }
    }
    draft.ring
}

fn arcs(count: usize) -> Vec<Range<usize>> {
    (0..count).map(|arc| arc * SLOTS / count..(arc + 1) * SLOTS / count).collect()
}

/// A ring under change, with its replicas and loads kept current so that a trial is cheap.
struct Draft {
    ring: Ring,
    replicas: Vec<Vec<u16>>,
    loads: Loads,
}

impl Draft {
    fn new(ring: Ring, weights: &[u32]) -> Draft {
        let replicas = ring.replicas(MAX_COPIES);
        let mut loads = Loads::new(weights);
        for list in &replicas {
            loads.add(list, 1);
        }
        Draft { ring, replicas, loads }
    }

    /// The slot of the arc that leaves the least imbalance when `node` takes it.
    fn best_slot(&mut self, arc: &Range<usize>, node: u16) -> usize {
        let (_, slot) = arc
            .clone()
            .filter_map(|slot| Some((self.imbalance_if_taken(slot, node)?, slot)))
            .min()
            .expect("the slot just given back can be taken again");
        slot
    }

    /// `None` if the slot is its owner's last.
    fn imbalance_if_taken(&mut self, slot: usize, node: u16) -> Option<i64> {
        let owner = self.ring.owners[slot];
        if self.loads.slots_owned(owner) == 1 {
            return None;
        }
        self.assign(slot, node);
        let imbalance = self.loads.imbalance;
        self.assign(slot, owner);
        Some(imbalance)
    }

    fn assign(&mut self, slot: usize, owner: u16) {
        self.ring.owners[slot] = owner;
        // Each list follows from the next one's, so the change spreads anticlockwise, and no
        // further than the first list that it leaves as it was.
        let mut list = Vec::with_capacity(MAX_COPIES);
        for slot in (0..=slot).rev().chain((slot + 1..SLOTS).rev()) {
            let next = &self.replicas[(slot + 1) % SLOTS];
            list.clear();
            list.extend(preceded_by(self.ring.owners[slot], next));
            if list == self.replicas[slot] {
                break;
            }
            self.loads.add(&self.replicas[slot], -1);
            self.loads.add(&list, 1);
            self.replicas[slot].copy_from_slice(&list);
        }
    }
}

struct Loads {
    /// For each node, how many slots it holds in a collection of 1, 2, … copies.
    held: Vec<[i64; MAX_COPIES]>,
    /// For each node, [`SCALE`] over its weight.
    scales: Vec<i64>,
    imbalance: i64,
}

impl Loads {
    fn new(weights: &[u32]) -> Loads {
        let scales = weights.iter().map(|&weight| SCALE / i64::from(weight)).collect();
        Loads { held: vec![[0; MAX_COPIES]; weights.len()], scales, imbalance: 0 }
    }

    fn slots_owned(&self, node: u16) -> i64 {
        self.held[usize::from(node)][0]
    }

    /// Counts one slot's replicas in, or out if `change` is -1.
    fn add(&mut self, replicas: &[u16], change: i64) {
        for (rank, &node) in replicas.iter().enumerate() {
            // A replica holds the slot in every collection with more copies than its rank.
            let held = &mut self.held[usize::from(node)][rank..];
            for (load, weight) in held.iter_mut().zip(&WEIGHTS[rank..]) {
                self.imbalance += self.scales[usize::from(node)]
                    * weight
                    * ((*load + change).pow(2) - load.pow(2));
                *load += change;
            }
        }
    }
}
