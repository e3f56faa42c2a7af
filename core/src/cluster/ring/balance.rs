//! Chooses the slots that a joining node takes, and who gets the slots of a node that goes.
//! [`Ring`] calls this when a node is added or removed.
//!
//! The ring is cut into equal arcs, and the new node takes one run of slots in each. Arc by arc,
//! the run moves to where it leaves the least [`RingDraft::cost`]. Then single slots at the ends of
//! runs change hands wherever that lowers it further.
//!
//! Runs matter where there are zones. A node that loses a lone slot to another zone hands its own
//! zone's copy on to a neighbour, which moves data between two nodes that were both there before. A
//! node that loses the front of a run still comes next clockwise, and keeps that copy. A cluster
//! without zones gets runs too, since its next node may add a zone.
//!
//! All arithmetic is in integers, and ties go by slot order, so every machine computes the same
//! ring.

use std::mem;

use super::draft::{NEGLIGIBLE_COST, RingDraft};
use super::{NodeSite, Ring};
use crate::document::token::SLOTS;

/// The most runs that a new node takes. Fewer leave too little choice for an even load, and more
/// leave too few slots inside runs.
const MOST_RUNS: usize = 96;

/// A run is tried at this many places in each stretch of its own length.
const TRIALS_PER_LENGTH: usize = 3;

/// These bound the time that a change takes, however slowly the passes settle.
const MOST_PASSES_OVER_RUNS: usize = 6;
const MOST_PASSES_OVER_SLOTS: usize = 30;

/// A pass that lowers the cost by less than one part in this many is the last.
const SETTLED: i128 = 256;

/// The step by which a pass visits slots. It is odd, so that it reaches every slot, and far from
/// any simple fraction of the ring, so that a pass's early changes are not all in one place.
const STRIDE: usize = 1567;

pub(super) fn add_node(old: &Ring, seats: &[NodeSite]) -> Ring {
    let newcomer = old.nodes() as u16;
    let weights: usize = seats.iter().map(|seat| seat.weight as usize).sum();
    let spare = spare_slots(old);
    let due = (SLOTS * seats[old.nodes()].weight as usize / weights).clamp(1, spare.len());

    let count = due.min(MOST_RUNS);
    let (mut ring, mut runs) = (old.clone(), Vec::new());
    for nth in 0..count {
        let part = |whole: usize| nth * whole / count..(nth + 1) * whole / count;
        let arc = &spare[part(spare.len())];
        let run = &arc[..part(due).len().min(arc.len())];
        run.iter().for_each(|&slot| ring.owners[slot] = newcomer);
        runs.push((arc, run));
    }

    let mut draft = RingDraft::of_join(old, ring, seats);
    settle(&mut draft, MOST_PASSES_OVER_RUNS, |draft| {
        for (arc, run) in &mut runs {
            let mut best = (draft.cost(), *run);
            draft.assign(run, |slot| old.owners[slot]);
            for trial in arc.windows(run.len()).step_by(run.len().div_ceil(TRIALS_PER_LENGTH)) {
                best = best.min((draft.cost_if_given(trial, newcomer), trial));
            }
            *run = best.1;
            draft.assign(run, |_| newcomer);
        }
    });
    settle(&mut draft, MOST_PASSES_OVER_SLOTS, |draft| {
        for slot in (0..SLOTS).map(|step| step * STRIDE % SLOTS) {
            if draft.is_end_of_run(slot) {
                let is_taken = draft.owner(slot) == newcomer;
                draft.give_if_better(&[slot], if is_taken { old.owners[slot] } else { newcomer });
            }
        }
    });
    draft.into_ring()
}

/// The slots that a new node may take: all but each node's first, since every node must keep one.
fn spare_slots(ring: &Ring) -> Vec<usize> {
    let mut has_one = vec![false; ring.nodes()];
    let is_spare = |&slot: &usize| mem::replace(&mut has_one[usize::from(ring.owners[slot])], true);
    (0..SLOTS).filter(is_spare).collect()
}

/// Gives each run of the node's slots first to the node with the fewest slots for its weight, and
/// then, pass by pass, to whichever leaves the least cost. Single slots at the ends of runs follow
/// likewise.
pub(super) fn remove_node(old: &Ring, node: u16, old_seats: &[NodeSite]) -> Ring {
    let mut seats = old_seats.to_vec();
    seats.remove(node.into());
    let heirs = 0..seats.len() as u16;
    let freed: Vec<usize> = (0..SLOTS).filter(|&slot| old.owners[slot] == node).collect();
    let runs = freed.chunk_by(|slot, next| slot + 1 == *next);

    let (mut ring, mut owned) = (old.clone(), vec![0; seats.len()]);
    for owner in ring.owners.iter_mut().filter(|owner| **owner != node) {
        *owner -= u16::from(*owner > node);
        owned[usize::from(*owner)] += 1;
    }
    for run in runs.clone() {
        let fullness =
            |&heir: &usize| (owned[heir] + run.len()) * SLOTS / seats[heir].weight as usize;
        let heir = (0..seats.len()).min_by_key(fullness).expect("a node stays");
        owned[heir] += run.len();
        run.iter().for_each(|&slot| ring.owners[slot] = heir as u16);
    }

    let mut draft = RingDraft::of_removal(old, old_seats, node, ring, &seats);
    settle(&mut draft, MOST_PASSES_OVER_RUNS, |draft| {
        for run in runs.clone() {
            heirs.clone().for_each(|heir| draft.give_if_better(run, heir));
        }
    });
    settle(&mut draft, MOST_PASSES_OVER_SLOTS, |draft| {
        for &slot in &freed {
            if draft.is_end_of_run(slot) {
                heirs.clone().for_each(|heir| draft.give_if_better(&[slot], heir));
            }
        }
    });
    draft.into_ring()
}

fn settle(draft: &mut RingDraft, most_passes: usize, mut pass: impl FnMut(&mut RingDraft)) {
    for _ in 0..most_passes {
        let before = draft.cost();
        if before < NEGLIGIBLE_COST {
            break;
        }
        pass(draft);
        if before - draft.cost() < before / SETTLED {
            break;
        }
    }
}
