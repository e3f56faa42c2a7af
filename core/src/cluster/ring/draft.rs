//! A ring that `balance` is editing, with its cost kept current so that trying a change is cheap.
//! The holders that are updated incrementally must equal a fresh computation, which `into_ring`
//! asserts.
//!
//! The cost measures how far each node's load is from its fair share (its due), and how much data
//! moves needlessly. Both are taken as fractions, and to the fourth power, so that the worst error
//! outweighs many small ones. The cost is summed over every number of copies up to [`MAX_COPIES`],
//! because a ring that is even for one number can be uneven for another.

use std::{array, iter, mem};

use super::{NodeSite, Ring, Spread};
use crate::document::token::SLOTS;

/// Enough for three copies in each of two data centres.
const MAX_COPIES: usize = 6;

/// The fraction 1 in fixed point. With a finer scale, a sum of fourth powers could overflow.
const WHOLE: i64 = 1 << 16;

/// A needless move is paid for once and an uneven load for good, so a load that is 1% off costs as
/// much as moving this many percent more data than necessary.
const MOVES_PER_LOAD: i64 = 2;

/// The cost of a single node whose load is 1% off its due.
pub(super) const NEGLIGIBLE_COST: i128 = cost_of(WHOLE / 100);

const fn cost_of(fraction: i64) -> i128 {
    ((fraction * fraction) as i128).pow(2)
}

/// Fills a place in a list for which there is no node, or whose node has gone.
const NOBODY: u16 = u16::MAX;

type List = [u16; MAX_COPIES];

pub(super) struct RingDraft<'a> {
    ring: Ring,
    spread: Spread<'a>,
    holders: Vec<Holders>,
    /// Each slot's ranked holders before the change.
    before: Vec<List>,
    newcomer: Option<u16>,
    /// For collections of 1, 2, … copies.
    counts: [CopyCounts; MAX_COPIES],
    trial: Trial,
}

/// A change that is applied to the ring, but not yet to the counts. Most are undone at once.
#[derive(Default)]
struct Trial {
    /// The owners that the change replaced, by slot. `holders` has the replaced holders.
    owners: Vec<(usize, u16)>,
    holders: Vec<(usize, Holders)>,
    /// For each node, how many slots it gains at each rank. It holds those slots in every
    /// collection with more copies than that rank.
    gains: Vec<[i32; MAX_COPIES]>,
    /// Every node that gains or loses, some of them twice.
    touched: Vec<u16>,
    /// For each number of copies, how many more moves are needless than with one copy less.
    needless_moves: [i64; MAX_COPIES + 1],
}

impl<'a> RingDraft<'a> {
    /// The new node has the last of `seats`.
    pub fn of_join(old: &Ring, ring: Ring, seats: &'a [NodeSite]) -> Self {
        let newcomer = seats.len() - 1;
        let mut draft =
            RingDraft::new(ring, seats, ranked_holders(old, seats), Some(newcomer as u16));
        draft.counts.iter_mut().for_each(|tally| tally.must_move = tally.loads[newcomer].due);
        draft
    }

    pub fn of_removal(
        old: &Ring,
        old_seats: &[NodeSite],
        leaver: u16,
        ring: Ring,
        seats: &'a [NodeSite],
    ) -> Self {
        let (mut before, mut at_rank) = (ranked_holders(old, old_seats), [0; MAX_COPIES]);
        for (rank, node) in before.iter_mut().flat_map(|list| list.iter_mut().enumerate()) {
            if *node == leaver {
                at_rank[rank] += 1;
                *node = NOBODY;
            } else if *node > leaver && *node != NOBODY {
                *node -= 1;
            }
        }
        let mut draft = RingDraft::new(ring, seats, before, None);
        for (rank, tally) in draft.counts.iter_mut().enumerate() {
            tally.must_move = at_rank[..=rank].iter().sum();
            tally.needless_moves -= tally.must_move;
        }
        draft
    }

    fn new(ring: Ring, seats: &'a [NodeSite], before: Vec<List>, newcomer: Option<u16>) -> Self {
        let mut spread = Spread::new(seats);
        let holders = Holders::of_each_slot(&ring, &mut spread);
        let counts = array::from_fn(|rank| CopyCounts::new(spread.dues(rank + 1)));
        let trial = Trial { gains: vec![[0; MAX_COPIES]; seats.len()], ..Trial::default() };
        let mut draft = RingDraft { ring, spread, holders, before, newcomer, counts, trial };
        (0..SLOTS).for_each(|slot| draft.recount(slot, &[NOBODY; MAX_COPIES]));
        draft.keep_trial();
        draft
    }

    pub fn into_ring(mut self) -> Ring {
        assert!(self.holders == Holders::of_each_slot(&self.ring, &mut self.spread));
        self.ring
    }

    pub fn cost(&self) -> i128 {
        self.counts.iter().map(|tally| tally.cost_with(0, 0)).sum()
    }

    pub fn owner(&self, slot: usize) -> u16 {
        self.ring.owners[slot % SLOTS]
    }

    pub fn is_end_of_run(&self, slot: usize) -> bool {
        [slot + SLOTS - 1, slot + 1].into_iter().any(|next| self.owner(next) != self.owner(slot))
    }

    /// Gives `run` to `node` if that lowers the cost. `run` must have one owner, which keeps it if
    /// it has no other slot.
    pub fn give_if_better(&mut self, run: &[usize], node: u16) {
        let owner = self.owner(run[0]);
        let owned = self.counts[0].loads[usize::from(owner)].held;
        if owner != node && owned > run.len() as i64 && self.cost_if_given(run, node) < self.cost()
        {
            self.assign(run, |_| node);
        }
    }

    /// Changes the owners of `slots`, which must ascend, here and in the methods below.
    pub fn assign(&mut self, slots: &[usize], owner_of: impl Fn(usize) -> u16) {
        self.begin_trial(slots, owner_of);
        self.keep_trial();
    }

    pub fn cost_if_given(&mut self, slots: &[usize], node: u16) -> i128 {
        self.begin_trial(slots, |_| node);
        let RingDraft { ring, holders, counts, trial, .. } = self;
        trial.owners.drain(..).for_each(|(slot, old)| ring.owners[slot] = old);
        trial.holders.drain(..).rev().for_each(|(slot, old)| holders[slot] = old);
        let mut imbalances = [0; MAX_COPIES];
        let needless_moves = trial.drain(|rank, node, gain| {
            imbalances[rank] += counts[rank].loads[node].cost_of_gain(gain);
        });
        let cost = |rank: usize| counts[rank].cost_with(imbalances[rank], needless_moves[rank]);
        (0..MAX_COPIES).map(cost).sum()
    }

    fn keep_trial(&mut self) {
        let RingDraft { counts, trial, .. } = self;
        trial.owners.clear();
        trial.holders.clear();
        let needless_moves = trial.drain(|rank, node, gain| counts[rank].add(node, gain));
        iter::zip(counts, needless_moves).for_each(|(tally, more)| tally.needless_moves += more);
    }

    fn begin_trial(&mut self, slots: &[usize], owner_of: impl Fn(usize) -> u16) {
        for &slot in slots {
            let old = mem::replace(&mut self.ring.owners[slot], owner_of(slot));
            self.trial.owners.push((slot, old));
        }
        let (first, last) = (slots[0], slots[slots.len() - 1]);
        // A slot's holders follow from the next slot's, so the change spreads anticlockwise. It
        // stops at the first slot beyond `slots` whose holders stay the same.
        for step in 0.. {
            let slot = (last + SLOTS - step % SLOTS) % SLOTS;
            let next = self.holders[(slot + 1) % SLOTS];
            let new = next.preceded_by(self.owner(slot), &mut self.spread);
            let old = mem::replace(&mut self.holders[slot], new);
            self.trial.holders.push((slot, old));
            if old.ranked != new.ranked {
                self.recount(slot, &old.ranked);
            } else if old == new && step >= last - first {
                break;
            }
        }
    }

    /// Records in the trial that a slot's holders have changed from `old` to the current ones.
    fn recount(&mut self, slot: usize, old: &List) {
        let (new, before, trial) =
            (&self.holders[slot].ranked, &self.before[slot], &mut self.trial);
        for rank in (0..MAX_COPIES).filter(|&rank| old[rank] != new[rank]) {
            for (node, change) in [(old[rank], -1), (new[rank], 1)] {
                // `NOBODY` has no entry in `gains`.
                let Some(gains) = trial.gains.get_mut(usize::from(node)) else { continue };
                if *gains == [0; MAX_COPIES] {
                    trial.touched.push(node);
                }
                gains[rank] += change;
                if Some(node) != self.newcomer {
                    let earlier = before.iter().position(|&it| it == node).unwrap_or(MAX_COPIES);
                    trial.needless_moves[rank] += i64::from(change);
                    trial.needless_moves[earlier.max(rank)] -= i64::from(change);
                }
            }
        }
    }
}

impl Trial {
    /// Empties the trial, calling `visit` with a tally's index, a node, and the slots that the node
    /// gains in that tally. Returns the change in each tally's needless moves.
    fn drain(&mut self, mut visit: impl FnMut(usize, usize, i64)) -> [i64; MAX_COPIES] {
        for node in self.touched.drain(..).map(usize::from) {
            let mut gain = 0;
            for (rank, more) in mem::take(&mut self.gains[node]).into_iter().enumerate() {
                gain += i64::from(more);
                if gain != 0 {
                    visit(rank, node, gain);
                }
            }
        }
        let (steps, mut sum) = (mem::take(&mut self.needless_moves), 0);
        array::from_fn(|rank| {
            sum += steps[rank];
            sum
        })
    }
}

/// The nodes that hold a slot in a collection of [`MAX_COPIES`].
#[derive(Clone, Copy, PartialEq)]
struct Holders {
    clockwise: List,
    /// In order of rank. A collection with n copies uses the first n.
    ranked: List,
}

impl Holders {
    fn of_each_slot(ring: &Ring, spread: &mut Spread) -> Vec<Holders> {
        let mut holders = vec![Holders::among(&ring.order_from(0), spread); SLOTS];
        for slot in (1..SLOTS).rev() {
            holders[slot] = holders[(slot + 1) % SLOTS].preceded_by(ring.owners[slot], spread);
        }
        holders
    }

    fn among(clockwise: &[u16], spread: &mut Spread) -> Holders {
        if spread.has_one_zone() {
            let first = list(clockwise.iter().copied());
            return Holders { clockwise: first, ranked: first };
        }
        let ranked = list(spread.rank(clockwise));
        let clockwise = list(clockwise.iter().copied().filter(|node| ranked.contains(node)));
        Holders { clockwise, ranked }
    }

    /// The holders of the previous slot, which `owner` owns. Putting a node in front never brings
    /// in a node that was not a holder, so the rest of the ring need not be read.
    fn preceded_by(self, owner: u16, spread: &mut Spread) -> Holders {
        if self.clockwise[0] == owner {
            return self;
        }
        let (mut order, mut length) = ([owner; MAX_COPIES + 1], 1);
        for node in self.clockwise.into_iter().filter(|&node| node != owner && node != NOBODY) {
            order[length] = node;
            length += 1;
        }
        Holders::among(&order[..length], spread)
    }
}

fn list(mut nodes: impl Iterator<Item = u16>) -> List {
    array::from_fn(|_| nodes.next().unwrap_or(NOBODY))
}

fn ranked_holders(ring: &Ring, seats: &[NodeSite]) -> Vec<List> {
    let holders = Holders::of_each_slot(ring, &mut Spread::new(seats));
    holders.iter().map(|holders| holders.ranked).collect()
}

/// The loads and moves of a collection with one particular number of copies, counted in slots.
struct CopyCounts {
    loads: Vec<Load>,
    /// The sum of the loads' costs.
    imbalance: i128,
    /// The share of the node that comes or goes.
    must_move: i64,
    needless_moves: i64,
}

impl CopyCounts {
    fn new(dues: Vec<i64>) -> CopyCounts {
        let load = |due: i64| Load { held: 0, due, one_slot: WHOLE / due.max(1) };
        let loads: Vec<_> = dues.into_iter().map(load).collect();
        let imbalance = loads.iter().map(Load::cost).sum();
        CopyCounts { loads, imbalance, must_move: 0, needless_moves: 0 }
    }

    fn add(&mut self, node: usize, gain: i64) {
        self.imbalance += self.loads[node].cost_of_gain(gain);
        self.loads[node].held += gain;
    }

    /// The cost, if `imbalance` and `needless_moves` were added to the current values.
    fn cost_with(&self, imbalance: i128, needless_moves: i64) -> i128 {
        // The sum is negative if too few nodes are left for this many copies.
        let needless =
            (self.needless_moves + needless_moves).max(0) * WHOLE / self.must_move.max(1);
        self.imbalance + imbalance + cost_of(needless / MOVES_PER_LOAD)
    }
}

struct Load {
    held: i64,
    due: i64,
    /// One slot as a fraction of `due`.
    one_slot: i64,
}

impl Load {
    fn cost(&self) -> i128 {
        cost_of((self.held - self.due) * self.one_slot)
    }

    fn cost_of_gain(&self, slots: i64) -> i128 {
        Load { held: self.held + slots, ..*self }.cost() - self.cost()
    }
}
