//! What each step does in the model of locks and commits.
//!
//! `commit.rs` and `locks.rs` explain the rules, and each runs them in its own scenarios.

use crate::sets::Placement::Old;
use crate::sets::Set;
use crate::world::Safeguard::*;
use crate::world::*;

/// One transaction in one group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub txn: usize,
    pub group: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// The lock is granted, and the row is read from a quorum.
    Lock {
        of: Share,
        term: usize,
        read: Set,
    },
    /// With no lock, the coordinator takes a term that a replica has promised.
    LookUp {
        of: Share,
        term: usize,
    },
    Stage {
        of: Share,
        part: usize,
        on: Set,
    },
    LastVote {
        txn: usize,
    },
    Claim {
        group: usize,
        term: usize,
        on: Set,
    },
    Open {
        group: usize,
        term: usize,
        on: usize,
    },
    Fence {
        of: Share,
        number: usize,
        on: Set,
    },
    Verdict {
        of: Share,
        number: usize,
        on: usize,
    },
    Learn {
        of: Share,
        decision: Decision,
        on: Set,
    },
    Flush {
        group: usize,
        on: usize,
    },
    Crash {
        group: usize,
        on: usize,
    },
    Purge {
        txn: usize,
    },
    // The rest take a missing safeguard.
    GiveUp {
        txn: usize,
    },
    DropLock {
        of: Share,
        term: usize,
    },
}

impl Replica {
    /// Returns whether the message is admitted. If so, no earlier term's ever will be.
    fn promise(&mut self, term: usize) -> bool {
        self.promised = self.promised.max(term as u8);
        usize::from(self.promised) == term
    }

    fn vote(&mut self, txn: usize, ballot: usize, is_yes: bool) {
        self.records[txn].vote = Some(Vote { ballot: ballot as u8, is_yes });
        self.replies.ballots[txn] |= Set::one(ballot);
    }

    fn flush(&mut self) {
        for record in self.records.iter_mut().filter(|record| record.is_unflushed) {
            let Record { decision, is_listed, .. } = *record;
            *record = Record { decision, is_listed, ..Record::default() };
        }
    }
}

impl Group {
    fn store_opening(&mut self, term: usize, on: usize) -> Option<()> {
        let survivors = self.managers[term].survivors?;
        self.replicas[on].opening = Opening { term: term as u8, survivors };
        let has_it = self.nodes(|replica| usize::from(replica.opening.term) >= term);
        // A later opening stands for this one's acknowledgement, which only adds histories.
        self.managers[term].is_open |= Old.is_quorum(has_it);
        Some(())
    }
}

/// Each method that returns an option gives none if the step cannot be taken.
impl Scenario {
    fn lock(
        &self,
        world: &mut World,
        Share { txn, group }: Share,
        term: usize,
        read: Set,
    ) -> Option<()> {
        let (at, decided) = (&world.groups[group], world.committed | world.aborted);
        let manager = &at.managers[term];
        let survivors = manager.survivors.filter(|_| self.has(SurvivorsKeepLocks));
        let granted = Set::of(TXNS, |other| world.term(other, group) == Some(term));
        let owners = (granted | survivors.unwrap_or_default()).without(decided | manager.dropped);
        let is_shared = |it: usize| self.programs[it].uses[group] == Use::Add;
        let must_wait = owners.each().any(|other| {
            self.conflict(txn, other, group)
                && (self.has(SharedExcludesExclusive) || !(is_shared(txn) || is_shared(other)))
        });
        if must_wait && self.has(LockBeforeStage) {
            return None;
        }
        let mut seen = Set::EMPTY;
        for replica in read.each().map(|node| &at.replicas[node]) {
            let is_awaited = |other: usize| {
                replica.records[other].marks_keys() && self.programs[other].counts(group)
            };
            if self.has(ReadWaitsForMarks) && (0..self.programs.len()).any(is_awaited) {
                return None;
            }
            seen |= replica.copy;
        }
        let floor = seen.each().map(|other| world.txns[other].time + 1).max();
        let own = &mut world.txns[txn];
        own.time = own.time.max(floor.filter(|_| self.has(StampAboveRead)).unwrap_or(0));
        own.locks[group] = Some(Lock { term: term as u8, seen, follows: world.committed });
        own.was_refused |= must_wait;
        Some(())
    }

    fn may_vote(&self, replica: &Replica, txn: usize, term: usize) -> bool {
        let Record { fence, decision, .. } = replica.records[txn];
        (usize::from(replica.promised) <= term || !self.has(RefuseOldTerms))
            && (fence == 0 || !self.has(Fence))
            && decision.is_none()
    }

    /// The last part comes with the seal, and only a seal can be refused.
    fn stage(&self, replica: &mut Replica, of: Share, term: usize, part: usize) -> Option<()> {
        let (txn, parts) = (of.txn, self.programs[of.txn].parts_for(of.group));
        let is_sealed = !parts.has(part + 1) || !self.has(AllParts);
        let is_admitted = !is_sealed || self.may_vote(replica, txn, term);
        let record = &mut replica.records[txn];
        (is_admitted && record.decision.is_none()).then_some(())?;
        record.parts |= Set::one(part);
        if is_sealed && (record.parts == parts || !self.has(AllParts)) {
            replica.vote(txn, 0, true);
        }
        Some(())
    }

    /// The vote, the decision and the merge are one transaction on the coordinator's node.
    fn last_vote(&self, world: &mut World, txn: usize) -> Option<()> {
        let home = world.groups[0].nodes(|replica| replica.is_home);
        let has_votes = self.manifest(txn).each().all(|group| {
            Old.is_quorum(world.stagers(txn, group) | if group == 0 { home } else { Set::EMPTY })
        });
        (has_votes || !self.has(LastVoteIsLast)).then_some(())?;
        let term = world.term(txn, 0)?;
        let replica = &mut world.groups[0].replicas[home.each().next()?];
        (self.may_vote(replica, txn, term) || !self.has(LastVoteIsChecked)).then_some(())?;
        let (decision, is_listed) = (Some(Decision::Commit), self.has(LastVoteIsListed));
        replica.records[txn] = Record { decision, is_listed, ..Record::default() };
        replica.replies.ballots[txn] |= Set::one(0);
        replica.copy |= Set::one(txn);
        world.committed |= Set::one(txn);
        Some(())
    }

    /// Paxos's first phase for all transactions of earlier terms.
    fn claim(&self, world: &mut World, group: usize, term: usize, on: Set) -> Option<()> {
        let terms: [_; TXNS] = std::array::from_fn(|txn| world.term(txn, group));
        let at = &mut world.groups[group];
        let mut claim = at.managers[term].claim;
        for node in on.each() {
            // A commit is confirmed as soon as it could be, which is the worst case.
            let confirmed = Set::of(TXNS, |txn| {
                let counts = |it: Record| {
                    it.decision.is_some() && (!it.is_unflushed || !self.has(ConfirmOnDisk))
                };
                Old.is_quorum(at.nodes(|it| counts(it.records[txn])) | Set::one(node))
            });
            let replica = &mut at.replicas[node];
            (replica.promise(term) && !replica.replies.claims.has(term)).then_some(())?;
            replica.replies.claims |= Set::one(term);
            if self.has(ClaimFlushes) {
                replica.flush();
            }
            claim.opening = claim.opening.max(replica.opening);
            for (txn, record) in replica.records.iter().enumerate() {
                if record.is_listed && !confirmed.has(txn) && self.has(OpeningListsCommits) {
                    claim.committed |= Set::one(txn);
                }
                let yes = record.vote.filter(|vote| vote.is_yes && record.decision.is_none());
                claim.votes[txn] = claim.votes[txn].max(yes);
            }
        }
        if Old.is_quorum(at.nodes(|it| it.replies.claims.has(term))) {
            let found = Set::of(TXNS, |txn| {
                let sealed = claim.votes[txn].zip(terms[txn]);
                sealed.is_some_and(|(vote, term)| self.survives(txn, term, vote, claim.opening))
            });
            at.managers[term].survivors = Some(found | claim.committed);
            claim = Claim::default();
            for heard in at.replicas.iter_mut().map(|it| &mut it.replies.claims) {
                *heard = heard.without(Set::one(term));
            }
        }
        at.managers[term].claim = claim;
        Some(())
    }

    /// Admits a recovery's message. A replica that knows the decision answers with that instead.
    fn raise_fence(&self, replica: &mut Replica, txn: usize, number: usize) -> Option<()> {
        let is_current = replica.promise(self.recoveries[number]);
        let (record, ballot) = (&mut replica.records[txn], number as u8 + 1);
        let is_highest = record.fence <= ballot || !self.has(RefuseLowBallots);
        record.fence = record.fence.max(ballot);
        (is_current && is_highest && record.decision.is_none()).then_some(())
    }

    /// Paxos's first phase for one transaction.
    fn fence(
        &self,
        world: &mut World,
        Share { txn, group }: Share,
        number: usize,
        on: Set,
    ) -> Option<()> {
        let (sealed_in, term) = (world.term(txn, group)?, self.recoveries[number]);
        let at = &mut world.groups[group];
        let mut heard = at.recoveries[txn][number].heard;
        for node in on.each() {
            let replica = &mut at.replicas[node];
            (!replica.replies.fences[txn].has(number)).then_some(())?;
            self.raise_fence(replica, txn, number)?;
            replica.replies.fences[txn] |= Set::one(number);
            let vote = replica.records[txn].vote.filter(|it| it.is_yes || self.has(HighestVote));
            heard = heard.into_iter().chain(vote).max_by_key(|&it| self.rank(it, sealed_in));
            at.store_opening(term, node);
        }
        let mut verdict = None;
        if Old.is_quorum(at.nodes(|it| it.replies.fences[txn].has(number))) {
            let opening = at.managers[term]
                .survivors
                .map(|survivors| Opening { term: term as u8, survivors });
            let survives = |vote| self.survives(txn, sealed_in, vote, opening.unwrap_or_default());
            verdict = Some(heard.take().is_some_and(survives));
            for heard in at.replicas.iter_mut().map(|it| &mut it.replies.fences[txn]) {
                *heard = heard.without(Set::one(number));
            }
        }
        at.recoveries[txn][number] = Recovery { heard, verdict };
        Some(())
    }

    fn verdict(&self, at: &mut Group, of: Share, number: usize, on: usize) -> Option<()> {
        let (is_yes, replica) = (at.recoveries[of.txn][number].verdict?, &mut at.replicas[on]);
        self.raise_fence(replica, of.txn, number)?;
        replica.vote(of.txn, number + 1, is_yes);
        if is_yes && self.has(YesCarriesWrites) {
            replica.records[of.txn].parts = self.programs[of.txn].parts_for(of.group);
        }
        Some(())
    }

    fn learn(&self, replica: &mut Replica, Share { txn, group }: Share, decision: Decision) {
        let (program, record) = (self.programs[txn], &mut replica.records[txn]);
        if record.decision.is_some() {
            return;
        }
        (record.decision, record.is_unflushed) = (Some(decision), true);
        if decision == Decision::Commit {
            record.is_listed = record.vote.is_some_and(|vote| vote.is_yes);
            if record.parts == program.parts_for(group) && program.writes(group) {
                replica.copy |= Set::one(txn);
            }
        }
        if !self.crashes {
            replica.flush();
        }
    }

    fn crash(&self, replica: &mut Replica) {
        for (txn, record) in replica.records.iter_mut().enumerate() {
            if record.is_unflushed {
                *record =
                    Record { decision: None, is_listed: false, is_unflushed: false, ..*record };
                replica.copy = replica.copy.without(Set::one(txn));
            }
            if !self.has(DurableFence) {
                record.fence = 0;
            }
        }
        if !self.has(DurableTerm) {
            replica.promised = replica.opening.term;
        }
    }

    /// Stands for the rounds of the GC watermark that a record is kept, after which no recovery still
    /// acts on what it heard before.
    fn purge(&self, world: &mut World, txn: usize) -> Option<()> {
        (world.committed | world.aborted).has(txn).then_some(())?;
        for at in &mut world.groups {
            for replica in &mut at.replicas {
                match replica.records[txn].is_pending() {
                    true => (!self.has(RoundsWaitForStaged)).then_some(())?,
                    false => replica.records[txn] = Record::default(),
                }
                (replica.replies.ballots[txn], replica.replies.fences[txn]) = Default::default();
            }
            at.recoveries[txn] = Default::default();
        }
        world.txns[txn].is_purged = true;
        Some(())
    }

    pub fn take(&self, world: &mut World, step: Step) -> Option<()> {
        match step {
            Step::Lock { of, term, read } => self.lock(world, of, term, read)?,
            Step::LookUp { of, term } => {
                let (seen, follows) = Default::default();
                world.txns[of.txn].locks[of.group] = Some(Lock { term: term as u8, seen, follows });
            }
            Step::Stage { of, part, on } => {
                let term = world.term(of.txn, of.group)?;
                for node in on.each() {
                    self.stage(&mut world.groups[of.group].replicas[node], of, term, part)?;
                }
                world.txns[of.txn].has_round |= self.purges && !world.txns[of.txn].is_purged;
            }
            Step::LastVote { txn } => self.last_vote(world, txn)?,
            Step::Claim { group, term, on } => self.claim(world, group, term, on)?,
            Step::Open { group, term, on } => {
                world.groups[group].replicas[on].promise(term).then_some(())?;
                world.groups[group].store_opening(term, on)?;
            }
            Step::Fence { of, number, on } => self.fence(world, of, number, on)?,
            Step::Verdict { of, number, on } => {
                self.verdict(&mut world.groups[of.group], of, number, on)?
            }
            Step::Learn { of, decision, on } => {
                for node in on.each() {
                    self.learn(&mut world.groups[of.group].replicas[node], of, decision);
                }
            }
            Step::Flush { group, on } => world.groups[group].replicas[on].flush(),
            Step::Crash { group, on } => self.crash(&mut world.groups[group].replicas[on]),
            Step::Purge { txn } => self.purge(world, txn)?,
            Step::GiveUp { txn } => world.aborted |= Set::one(txn).without(world.committed),
            Step::DropLock { of, term } => {
                world.groups[of.group].managers[term].dropped |= Set::one(of.txn)
            }
        }
        Some(())
    }
}
