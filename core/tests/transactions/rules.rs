//! What each step does in the model of locks and commits.
//!
//! `commit.rs`, `locks.rs` and `moves.rs` explain the rules, and each runs them in its own scenarios.

use crate::sets::{Placement, Set};
use crate::world::Safeguard::*;
use crate::world::*;

/// The number of a claim among a manager's surveys.
const CLAIM: usize = TXNS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// The lock is granted, and the row is read from a quorum.
    Lock {
        txn: usize,
        slot: usize,
        term: usize,
        read: Set,
    },
    Stage {
        txn: usize,
        slot: usize,
        part: usize,
        on: Set,
    },
    Claim {
        slot: usize,
        term: usize,
        on: Set,
    },
    Open {
        slot: usize,
        term: usize,
        on: usize,
    },
    Fence {
        txn: usize,
        slot: usize,
        term: usize,
        on: Set,
    },
    Verdict {
        txn: usize,
        slot: usize,
        term: usize,
        on: usize,
    },
    Learn {
        txn: usize,
        slot: usize,
        outcome: Outcome,
        on: Set,
    },
    Purge {
        txn: usize,
    },
    Drain {
        on: usize,
    },
    Switch,
    // The rest change nothing unless a safeguard is missing.
    Restart {
        slot: usize,
        on: usize,
    },
    GiveUp {
        txn: usize,
    },
    DropLock {
        txn: usize,
        slot: usize,
        term: usize,
    },
}

impl Entry {
    pub fn is_undecided(&self) -> bool {
        !self.parts.is_empty()
    }
}

impl Replica {
    /// Returns whether the message is admitted. If so, no earlier term's ever will be.
    fn admit(&mut self, term: usize) -> bool {
        self.promised = self.promised.max(term as u8);
        usize::from(self.promised) == term
    }

    fn vote(&mut self, txn: usize, ballot: usize, is_yes: bool) {
        self.entries[txn].vote = Some(Vote { ballot: ballot as u8, is_yes });
        self.replies.ballots[txn] |= Set::one(ballot);
    }
}

/// Each method that returns an option gives none if the step cannot be taken.
impl Scenario {
    fn lock(
        &self,
        world: &mut World,
        txn: usize,
        slot: usize,
        term: usize,
        read: Set,
    ) -> Option<()> {
        let (at, decided) = (&world.slots[slot], world.committed | world.aborted);
        let manager = &at.managers[term];
        let survivors = manager.survivors.filter(|_| self.has(SurvivorsKeepLocks));
        let granted = Set::of(TXNS, |other| world.term(other, slot) == Some(term));
        let owners = (granted | survivors.unwrap_or_default()).without(decided | manager.dropped);
        let is_shared = |it: usize| self.programs[it].uses[slot] == Use::Add;
        let must_wait = owners.each().any(|other| {
            self.conflict(txn, other, slot)
                && (self.has(SharedExcludesExclusive) || !(is_shared(txn) || is_shared(other)))
        });
        if must_wait && self.has(LockBeforeStage) {
            return None;
        }
        let mut seen = Set::EMPTY;
        for replica in read.each().map(|node| &at.replicas[node]) {
            let is_awaited = |other: usize| {
                replica.entries[other].is_undecided()
                    && self.programs[other].writes(slot)
                    && self.conflict(txn, other, slot)
            };
            if self.has(ReadWaitsForStaged) && (0..self.programs.len()).any(is_awaited) {
                return None;
            }
            seen |= replica.copy;
        }
        let floor = seen.each().map(|other| world.txns[other].time + 1).max();
        let own = &mut world.txns[txn];
        own.time = own.time.max(floor.filter(|_| self.has(StampAboveRead)).unwrap_or(0));
        own.locks[slot] = Some(Lock { term: term as u8, seen, follows: world.committed });
        own.was_refused |= must_wait;
        Some(())
    }

    fn stage(
        &self,
        replica: &mut Replica,
        txn: usize,
        slot: usize,
        term: usize,
        part: usize,
    ) -> Option<()> {
        let is_current = replica.admit(term) || !self.has(RefuseOldTerms);
        let entry = &mut replica.entries[txn];
        if !is_current || entry.outcome.is_some() || (entry.is_fenced && self.has(Fence)) {
            return None;
        }
        entry.parts |= Set::one(part);
        let is_whole = entry.parts == self.programs[txn].parts_for(slot) || !self.has(AllParts);
        if is_whole && entry.vote.is_none() {
            replica.vote(txn, 2 * term, true);
        }
        Some(())
    }

    /// Paxos's first phase: for one transaction, or for all of earlier terms if `subject` is the claim.
    fn survey(
        &self,
        world: &mut World,
        slot: usize,
        term: usize,
        subject: usize,
        on: Set,
    ) -> Option<()> {
        let placement = self.placement(slot, term);
        let terms: [_; TXNS] = std::array::from_fn(|txn| world.term(txn, slot));
        let at = &mut world.slots[slot];
        let widely_known = Set::of(TXNS, |txn| {
            placement.is_quorum(at.nodes(|it| it.entries[txn].outcome.is_some()))
        });
        let mut survey = at.managers[term].surveys[subject];
        for node in on.each() {
            let replica = &mut at.replicas[node];
            (replica.admit(term) && !replica.replies.surveys[term].has(subject)).then_some(())?;
            replica.replies.surveys[term] |= Set::one(subject);
            survey.opening = survey.opening.max(replica.opening);
            for txn in (0..TXNS).filter(|&txn| subject == txn || subject == CLAIM) {
                let entry = &mut replica.entries[txn];
                if subject == txn {
                    // A replica that knows the outcome answers with that, which ends the recovery.
                    entry.outcome.is_none().then_some(())?;
                    entry.is_fenced = true;
                } else if entry.outcome == Some(Outcome::Commit) && !widely_known.has(txn) {
                    survey.committed |= Set::one(txn);
                }
                let counts = |vote: &Vote| vote.is_yes || self.has(HighestVote);
                survey.votes[txn] = survey.votes[txn].max(entry.vote.filter(counts));
            }
        }
        if placement.is_quorum(at.nodes(|it| it.replies.surveys[term].has(subject))) {
            let found = Set::of(TXNS, |txn| self.may_be_yes(&survey, txn, terms[txn]));
            let manager = &mut at.managers[term];
            if subject != CLAIM {
                manager.verdicts[subject] = Some(found.has(subject));
            } else if self.has(OpeningListsCommits) {
                manager.survivors = Some(found | survey.committed);
            } else {
                manager.survivors = Some(found);
            }
            survey = Survey::default();
            for heard in at.replicas.iter_mut().map(|it| &mut it.replies.surveys[term]) {
                *heard = heard.without(Set::one(subject));
            }
        }
        at.managers[term].surveys[subject] = survey;
        Some(())
    }

    /// Whether the highest vote in the survey is a yes. `term` is that of the transaction's lock.
    fn may_be_yes(&self, survey: &Survey, txn: usize, term: Option<usize>) -> bool {
        let Opening { term: opened, survivors } = survey.opening;
        let is_left_out = term < Some(opened.into()) && !survivors.has(txn);
        let no = Vote { ballot: 2 * opened, is_yes: false };
        let implied = (is_left_out && self.has(OpeningVotesNo)).then_some(no);
        survey.votes[txn].max(implied).is_some_and(|vote| vote.is_yes)
    }

    fn verdict(
        &self,
        at: &mut Slot,
        txn: usize,
        slot: usize,
        term: usize,
        on: usize,
    ) -> Option<()> {
        let (is_yes, replica) = (at.managers[term].verdicts[txn]?, &mut at.replicas[on]);
        (replica.admit(term) && replica.entries[txn].outcome.is_none()).then_some(())?;
        replica.vote(txn, 2 * term + 1, is_yes);
        replica.entries[txn].is_fenced = true;
        if is_yes && self.has(YesCarriesWrites) {
            replica.entries[txn].parts = self.programs[txn].parts_for(slot);
        }
        Some(())
    }

    fn learn(&self, replica: &mut Replica, txn: usize, slot: usize, outcome: Outcome) {
        let program = self.programs[txn];
        let is_whole = replica.entries[txn].parts == program.parts_for(slot);
        if outcome == Outcome::Commit && is_whole && program.writes(slot) {
            replica.copy |= Set::one(txn);
        }
        replica.entries[txn] = Entry { outcome: Some(outcome), ..Entry::default() };
    }

    /// Stands for two rounds of the GC watermark, so no manager still acts on what it heard before.
    fn purge(&self, world: &mut World, txn: usize) -> Option<()> {
        for slot in self.manifest(txn).each() {
            let term = world.txns[txn].locks[slot]?.term;
            let at = &mut world.slots[slot];
            let is_term_over = at.nodes(|it| it.promised > term) == self.replicas(slot);
            (world.txns[txn].has_round || is_term_over || !self.has(KeepAbortsWithoutRound))
                .then_some(())?;
            let knowing = at.nodes(|replica| replica.entries[txn].outcome.is_some());
            let is_due = match self.has(PurgeWhenAllKnow) {
                true => knowing == self.replicas(slot),
                false => Placement::Old.is_quorum(knowing),
            };
            is_due.then_some(())?;
            for replica in &mut at.replicas {
                if replica.entries[txn].outcome.is_some() {
                    replica.entries[txn] = Entry::default();
                }
                replica.replies.ballots[txn] = Set::EMPTY;
                let heard = &mut replica.replies.surveys;
                *heard = heard.map(|it| it.without(Set::one(txn)));
            }
            for manager in &mut at.managers {
                (manager.surveys[txn], manager.verdicts[txn]) = Default::default();
            }
        }
        world.txns[txn].is_purged = true;
        Some(())
    }

    /// A member installs the joint placement, and shows that nothing from before it is undecided there.
    fn drain(&self, world: &mut World, on: usize) -> Option<()> {
        let earlier = Set::of(TXNS, |txn| world.term(txn, 0) == Some(0));
        let replica = &mut world.slots[0].replicas[on];
        let is_clear = earlier.each().all(|txn| !replica.entries[txn].is_undecided());
        replica.admit(1);
        replica.replies.is_drained = true;
        (is_clear || !self.has(DrainBeforeSwitch)).then_some(())
    }

    /// The round ends with the delivery of those outcomes. Then slot 0 is repaired, and the target
    /// takes effect.
    fn switch(&self, world: &mut World) -> Option<()> {
        let earlier = Set::of(TXNS, |txn| world.term(txn, 0) == Some(0));
        let replicas = &mut world.slots[0].replicas;
        replicas.iter().all(|replica| replica.replies.is_drained).then_some(())?;
        for txn in earlier.each() {
            if let Some(outcome) = replicas.iter().find_map(|it| it.entries[txn].outcome) {
                replicas.iter_mut().for_each(|replica| self.learn(replica, txn, 0, outcome));
            }
        }
        if self.has(RepairBeforeSwitch) {
            let merged = replicas.iter().fold(Set::EMPTY, |all, replica| all | replica.copy);
            replicas.iter_mut().for_each(|replica| replica.copy = merged);
        }
        world.has_switched = true;
        Some(())
    }

    pub fn take(&self, world: &mut World, step: Step) -> Option<()> {
        match step {
            Step::Lock { txn, slot, term, read } => self.lock(world, txn, slot, term, read)?,
            Step::Stage { txn, slot, part, on } => {
                let term = world.term(txn, slot)?;
                for node in on.each() {
                    self.stage(&mut world.slots[slot].replicas[node], txn, slot, term, part)?;
                }
                world.txns[txn].has_round |= self.purges && !world.txns[txn].is_purged;
            }
            Step::Claim { slot, term, on } => self.survey(world, slot, term, CLAIM, on)?,
            Step::Open { slot, term, on } => {
                let survivors = world.slots[slot].managers[term].survivors?;
                let replica = &mut world.slots[slot].replicas[on];
                replica.admit(term).then_some(())?;
                replica.opening = Opening { term: term as u8, survivors };
                replica.replies.openings |= Set::one(term);
            }
            Step::Fence { txn, slot, term, on } => self.survey(world, slot, term, txn, on)?,
            Step::Verdict { txn, slot, term, on } => {
                self.verdict(&mut world.slots[slot], txn, slot, term, on)?
            }
            Step::Learn { txn, slot, outcome, on } => {
                for node in on.each() {
                    self.learn(&mut world.slots[slot].replicas[node], txn, slot, outcome);
                }
            }
            Step::Purge { txn } => self.purge(world, txn)?,
            Step::Drain { on } => self.drain(world, on)?,
            Step::Switch => self.switch(world)?,
            Step::Restart { slot, on } => {
                let replica = &mut world.slots[slot].replicas[on];
                if self.has(DurableTerm) {
                    replica
                        .entries
                        .iter_mut()
                        .for_each(|it| it.is_fenced &= self.has(DurableFence));
                } else {
                    replica.promised = replica.opening.term;
                }
            }
            Step::GiveUp { txn } => world.aborted |= Set::one(txn).without(world.committed),
            Step::DropLock { txn, slot, term } => {
                world.slots[slot].managers[term].dropped |= Set::one(txn)
            }
        }
        Some(())
    }
}
