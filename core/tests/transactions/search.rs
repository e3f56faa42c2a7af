//! Which steps the model of locks and commits may take, and the promises that it checks in every state.

use stateright::{Model, Property};

use crate::rules::{Share, Step};
use crate::sets::Placement::Old;
use crate::sets::Set;
use crate::world::Safeguard::*;
use crate::world::*;

pub const ONE_OUTCOME: &str = "no transaction both commits and aborts";
pub const WHOLE: &str = "every quorum has merged or marked all that a committed transaction wrote";
pub const NO_RIVAL: &str = "of two rivals that commit, one did so before the other got its lock";
pub const NO_LOST_UPDATE: &str = "a row counts every committed update and increment";

fn singles() -> impl Iterator<Item = Set> {
    (0..NODES).map(Set::one)
}

fn quorums() -> impl Iterator<Item = Set> {
    Old.quorums().iter().copied()
}

impl Scenario {
    /// Those whom one step of a claim or a fence may hear.
    fn audiences(&self) -> impl Iterator<Item = Set> {
        singles().filter(|_| self.hears_singly).chain(quorums().filter(|_| !self.hears_singly))
    }

    fn locking_steps(&self, world: &World, of: Share, steps: &mut Vec<Step>) {
        let at = &world.groups[of.group];
        for term in 0..self.terms[of.group] {
            if matches!(self.programs[of.txn].uses[of.group], Use::Insert | Use::Undone) {
                let is_promised = at.replicas.iter().any(|it| usize::from(it.promised) == term);
                steps.extend(is_promised.then_some(Step::LookUp { of, term }));
            } else if self.grants_locks(world, of.group, term) {
                steps.extend(quorums().map(|read| Step::Lock { of, term, read }));
            }
        }
    }

    fn coordinator_steps(&self, world: &World, txn: usize, steps: &mut Vec<Step>) {
        let program = self.programs[txn];
        if let Some(group) = (0..program.uses.len()).find(|&it| world.term(txn, it).is_none()) {
            return self.locking_steps(world, Share { txn, group }, steps);
        }
        if !self.has(NoAbortAlone) {
            steps.push(Step::GiveUp { txn });
        }
        let Txn { is_purged, has_round, .. } = world.txns[txn];
        if is_purged && self.has(if has_round { RefuseOldRounds } else { KeepFencesWhileOpen }) {
            return;
        }
        steps.extend(program.votes_last.then_some(Step::LastVote { txn }));
        for group in self.manifest(txn).each() {
            let others = world.groups[group].nodes(|it| !(it.is_home && program.votes_last));
            for part in program.parts_for(group).each() {
                let stage = |on| Step::Stage { of: Share { txn, group }, part, on };
                if !program.is_swift {
                    steps.extend(others.each().map(Set::one).map(stage));
                } else if world.stagers(txn, group).is_empty() {
                    steps.extend(quorums().map(stage));
                }
            }
        }
    }

    fn recovery_steps(&self, world: &World, of: Share, steps: &mut Vec<Step>) {
        let mut replicas = world.groups.iter().flat_map(|at| &at.replicas);
        if world.txns[of.txn].is_purged && !replicas.any(|it| it.records[of.txn].is_pending()) {
            return;
        }
        let at = &world.groups[of.group];
        for (number, &term) in self.recoveries.iter().enumerate() {
            let is_opened = term == 0 || at.managers[term].survivors.is_some();
            if at.recoveries[of.txn][number].verdict.is_some() {
                steps.extend((0..NODES).map(|on| Step::Verdict { of, number, on }));
            } else if is_opened || !self.has(RecoverInOpenedTerm) {
                steps.extend(self.audiences().map(|on| Step::Fence { of, number, on }));
            }
            if !self.has(LocksOutliveSuspicion) {
                steps.push(Step::DropLock { of, term });
            }
        }
    }

    fn learning_steps(&self, world: &World, of: Share, steps: &mut Vec<Step>) {
        for (decision, known) in
            [(Decision::Commit, world.committed), (Decision::Abort, world.aborted)]
        {
            if known.has(of.txn) && !world.txns[of.txn].is_purged {
                let learn = |on| Step::Learn { of, decision, on };
                match self.programs[of.txn].is_swift {
                    true => steps.push(learn(Old.replicas())),
                    false => steps.extend(singles().map(learn)),
                }
            }
        }
    }

    fn group_steps(&self, world: &World, group: usize, steps: &mut Vec<Step>) {
        for term in 1..self.terms[group] {
            match world.groups[group].managers[term].survivors {
                Some(_) => steps.extend((0..NODES).map(|on| Step::Open { group, term, on })),
                None => steps.extend(self.audiences().map(|on| Step::Claim { group, term, on })),
            }
        }
        if self.crashes || !self.has(DurableFence) || !self.has(DurableTerm) {
            steps.extend(
                (0..NODES).flat_map(|on| [Step::Crash { group, on }, Step::Flush { group, on }]),
            );
        }
    }

    fn is_whole(&self, world: &World, txn: usize, group: usize) -> bool {
        let parts = self.programs[txn].parts_for(group);
        let holds = |replica: &Replica| {
            let record = replica.records[txn];
            replica.copy.has(txn) || (record.parts == parts && record.marks_keys())
        };
        !self.programs[txn].writes(group) || Old.is_quorum(world.groups[group].nodes(holds))
    }
}

impl Model for Scenario {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        let mut world = World::default();
        world.groups[0].replicas[NODES - 1].is_home = self.programs.iter().any(|it| it.votes_last);
        vec![world]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        for (txn, program) in self.programs.iter().enumerate() {
            self.coordinator_steps(world, txn, steps);
            for group in (0..program.uses.len()).filter(|_| self.is_committing(world, txn)) {
                if !program.is_swift {
                    self.recovery_steps(world, Share { txn, group }, steps);
                }
                if self.manifest(txn).has(group) {
                    self.learning_steps(world, Share { txn, group }, steps);
                }
            }
            if self.purges && !world.txns[txn].is_purged {
                steps.push(Step::Purge { txn });
            }
        }
        (0..self.terms.len()).for_each(|group| self.group_steps(world, group, steps));
    }

    fn next_state(&self, before: &World, step: Step) -> Option<World> {
        let mut world = *before;
        self.take(&mut world, step)?;
        if let Step::Stage { of, .. } | Step::Fence { of, .. } | Step::Verdict { of, .. } = step {
            if self.may_announce(&world, of.txn, Decision::Commit) {
                world.committed |= Set::one(of.txn);
            }
            if self.may_announce(&world, of.txn, Decision::Abort) {
                world.aborted |= Set::one(of.txn);
            }
        }
        // Replicas are kept in order, so that states which differ only in their names are one. In a
        // printed history, a number can so mean another node at each step.
        world.groups[..self.terms.len()].iter_mut().for_each(|at| at.replicas.sort_unstable());
        (world != *before).then_some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::always(ONE_OUTCOME, |_, world: &World| {
                (world.committed & world.aborted).is_empty()
            }),
            Property::always(WHOLE, |model: &Self, world: &World| {
                let is_whole = |txn| (0..GROUPS).all(|group| model.is_whole(world, txn, group));
                world.committed.each().all(is_whole)
            }),
            Property::always(NO_RIVAL, |model: &Self, world: &World| {
                let follows = |txn: usize, other, group: usize| {
                    world.txns[txn].locks[group].is_some_and(|lock| lock.follows.has(other))
                };
                let are_in_order = |one, other| {
                    let mut shared = (0..GROUPS).filter(|&group| model.conflict(one, other, group));
                    shared.all(|group| follows(one, other, group) || follows(other, one, group))
                };
                let committed = world.committed;
                committed.each().all(|one| committed.each().all(|other| are_in_order(one, other)))
            }),
            Property::always(NO_LOST_UPDATE, |model: &Self, world: &World| {
                (0..model.terms.len()).all(|group| {
                    let writers =
                        world.committed.each().filter(|&it| model.programs[it].counts(group));
                    model.value(world, group, world.committed) == writers.count()
                })
            }),
        ];
        properties
            .extend(self.histories.iter().map(|&(name, is_met)| Property::sometimes(name, is_met)));
        properties
    }
}
