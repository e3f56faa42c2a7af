//! Which steps the model of locks and commits may take, and the promises that it checks in every state.

use stateright::{Model, Property};

use crate::rules::Step;
use crate::sets::{Placement, Set};
use crate::world::Safeguard::*;
use crate::world::*;

pub const ONE_OUTCOME: &str = "no transaction both commits and aborts";
pub const WHOLE: &str = "every quorum holds all that a committed transaction wrote to its slot";
pub const NO_RIVAL: &str = "of two rivals that commit, one did so before the other got its lock";
pub const NO_LOST_UPDATE: &str = "a row counts every committed update and increment";

impl Scenario {
    /// Those whom one step of a survey may hear.
    fn audiences(&self, placement: Placement) -> impl Iterator<Item = Set> {
        let singles = placement.replicas().each().map(Set::one).filter(|_| self.hears_singly);
        singles.chain(placement.quorums().iter().copied().filter(|_| !self.hears_singly))
    }

    fn coordinator_steps(&self, world: &World, txn: usize, steps: &mut Vec<Step>) {
        let program = self.programs[txn];
        if let Some(slot) = (0..program.uses.len()).find(|&slot| world.term(txn, slot).is_none()) {
            for term in (0..self.terms[slot].len()).filter(|&it| self.is_open(world, slot, it)) {
                let quorums = self.placement(slot, term).quorums().iter();
                steps.extend(quorums.map(|&read| Step::Lock { txn, slot, term, read }));
            }
            return;
        }
        if !self.has(NoAbortAlone) {
            steps.push(Step::GiveUp { txn });
        }
        if world.txns[txn].is_purged && world.txns[txn].has_round && self.has(RefuseOldRounds) {
            return;
        }
        for slot in self.manifest(txn).each() {
            let placement = self.placement(slot, world.term(txn, slot).unwrap());
            for part in program.parts_for(slot).each() {
                let stage = |on| Step::Stage { txn, slot, part, on };
                if !program.is_swift {
                    steps.extend(placement.replicas().each().map(Set::one).map(stage));
                } else if world.stagers(txn, slot).is_empty() {
                    steps.extend(placement.quorums().iter().copied().map(stage));
                }
            }
        }
    }

    fn recovery_steps(&self, world: &World, txn: usize, slot: usize, steps: &mut Vec<Step>) {
        let mut replicas = world.slots.iter().flat_map(|at| &at.replicas);
        let is_wanted =
            !world.txns[txn].is_purged || replicas.any(|it| it.entries[txn].is_undecided());
        let terms = world.term(txn, slot).unwrap()..self.terms[slot].len();
        for term in terms.filter(|&term| is_wanted && self.is_open(world, slot, term)) {
            let placement = self.placement(slot, term);
            if world.slots[slot].managers[term].verdicts[txn].is_none() {
                steps.extend(self.audiences(placement).map(|on| Step::Fence {
                    txn,
                    slot,
                    term,
                    on,
                }));
            } else {
                let replicas = placement.replicas().each();
                steps.extend(replicas.map(|on| Step::Verdict { txn, slot, term, on }));
            }
            if !self.has(LocksOutliveSuspicion) {
                steps.push(Step::DropLock { txn, slot, term });
            }
        }
    }

    fn outcome_steps(&self, world: &World, txn: usize, slot: usize, steps: &mut Vec<Step>) {
        for (outcome, known) in
            [(Outcome::Commit, world.committed), (Outcome::Abort, world.aborted)]
        {
            if known.has(txn) && !world.txns[txn].is_purged {
                let learn = |on| Step::Learn { txn, slot, outcome, on };
                match self.programs[txn].is_swift {
                    true => steps.push(learn(self.replicas(slot))),
                    false => steps.extend(self.replicas(slot).each().map(Set::one).map(learn)),
                }
            }
        }
    }

    fn slot_steps(&self, world: &World, slot: usize, steps: &mut Vec<Step>) {
        for term in 1..self.terms[slot].len() {
            let placement = self.placement(slot, term);
            if world.slots[slot].managers[term].survivors.is_some() {
                steps.extend(placement.replicas().each().map(|on| Step::Open { slot, term, on }));
            } else if self.terms[slot][term] != Placement::New || world.has_switched {
                steps.extend(self.audiences(placement).map(|on| Step::Claim { slot, term, on }));
            }
        }
        if self.terms[slot].contains(&Placement::New) && !world.has_switched {
            let unasked = world.slots[slot].nodes(|it| !it.replies.is_drained);
            steps.extend(unasked.each().map(|on| Step::Drain { on }).chain([Step::Switch]));
        }
        if !self.has(DurableFence) || !self.has(DurableTerm) {
            steps.extend(self.replicas(slot).each().map(|on| Step::Restart { slot, on }));
        }
    }

    fn is_whole(&self, world: &World, txn: usize, slot: usize) -> bool {
        let parts = self.programs[txn].parts_for(slot);
        let holders =
            world.slots[slot].nodes(|it| it.copy.has(txn) || it.entries[txn].parts == parts);
        let placement =
            if slot == 0 && world.has_switched { Placement::New } else { Placement::Old };
        !self.programs[txn].writes(slot) || placement.is_quorum(holders)
    }
}

impl Model for Scenario {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        vec![World::default()]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        for (txn, program) in self.programs.iter().enumerate() {
            self.coordinator_steps(world, txn, steps);
            for slot in self.manifest(txn).each().filter(|_| self.is_committing(world, txn)) {
                if !program.is_swift {
                    self.recovery_steps(world, txn, slot, steps);
                }
                self.outcome_steps(world, txn, slot, steps);
            }
            if self.purges && !world.txns[txn].is_purged {
                steps.push(Step::Purge { txn });
            }
        }
        (0..self.terms.len()).for_each(|slot| self.slot_steps(world, slot, steps));
    }

    fn next_state(&self, before: &World, step: Step) -> Option<World> {
        let mut world = *before;
        self.take(&mut world, step)?;
        if let Step::Stage { txn, .. } | Step::Fence { txn, .. } | Step::Verdict { txn, .. } = step
        {
            if self.may_announce(&world, txn, Outcome::Commit) {
                world.committed |= Set::one(txn);
            }
            if self.may_announce(&world, txn, Outcome::Abort) {
                world.aborted |= Set::one(txn);
            }
        }
        // Replicas that play the same part are kept in order, so that states which differ only in
        // their names are one. In a printed history, a number can so mean another node at each step.
        for slot in 0..self.terms.len() {
            let alike = if self.replicas(slot).has(3) { 1..3 } else { 0..3 };
            world.slots[slot].replicas[alike].sort_unstable();
        }
        (world != *before).then_some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::always(ONE_OUTCOME, |_, world: &World| {
                (world.committed & world.aborted).is_empty()
            }),
            Property::always(WHOLE, |model: &Self, world: &World| {
                let is_whole = |txn| (0..SLOTS).all(|slot| model.is_whole(world, txn, slot));
                world.committed.each().all(is_whole)
            }),
            Property::always(NO_RIVAL, |model: &Self, world: &World| {
                let follows = |txn: usize, other, slot: usize| {
                    world.txns[txn].locks[slot].is_some_and(|lock| lock.follows.has(other))
                };
                let are_in_order = |one, other| {
                    let mut shared = (0..SLOTS).filter(|&slot| model.conflict(one, other, slot));
                    shared.all(|slot| follows(one, other, slot) || follows(other, one, slot))
                };
                let committed = world.committed;
                committed.each().all(|one| committed.each().all(|other| are_in_order(one, other)))
            }),
            Property::always(NO_LOST_UPDATE, |model: &Self, world: &World| {
                (0..model.terms.len()).all(|slot| {
                    let writers =
                        world.committed.each().filter(|&it| model.programs[it].writes(slot));
                    model.value(world, slot, world.committed) == writers.count()
                })
            }),
        ];
        properties
            .extend(self.histories.iter().map(|&(name, is_met)| Property::sometimes(name, is_met)));
        properties
    }
}
