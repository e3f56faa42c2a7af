//! The state of the model of locks and commits, and what can be read off it. `rules.rs` changes it.
//!
//! A replica set has three replicas and one row. The network is not stored: once a sender's state
//! shows that it has sent a message, that can arrive at any later time, any number of times, or never.
//! An acknowledgement is noted beside the replica that gave it, and nobody has to act on it. So a
//! process that dies is one that takes no more steps, and a frozen one takes them late.

use crate::sets::Placement::Old;
use crate::sets::Set;

pub const GROUPS: usize = 2;
pub const NODES: usize = 3;
pub const TERMS: usize = 3;
pub const TXNS: usize = 3;
pub const RECOVERIES: usize = 3;

/// Each is described with the scenarios that show the need for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    AllParts,
    AllSets,
    NoAbortAlone,
    Fence,
    DurableFence,
    RefuseLowBallots,
    VerdictOnQuorum,
    YesCarriesWrites,
    AbortOnlyInManifest,
    LastVoteIsLast,
    LastVoteIsChecked,
    LastVoteIsListed,
    RoundsWaitForStaged,
    RefuseOldRounds,
    KeepFencesWhileOpen,
    RefuseOldTerms,
    DurableTerm,
    HighestVote,
    CoordinatorRanksLowest,
    SealTermCounts,
    OpenOnQuorum,
    OpeningVotesNo,
    RecoverInOpenedTerm,
    OpeningListsCommits,
    ConfirmOnDisk,
    ClaimFlushes,
    SurvivorsKeepLocks,
    LocksOutliveSuspicion,
    LockBeforeStage,
    StageLockOnly,
    SharedExcludesExclusive,
    ReadWaitsForMarks,
    StampAboveRead,
}

/// What a transaction does in one replica set.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// `n = n + 1`, under an exclusive lock.
    Update,
    /// An increment of a counter, under a shared lock.
    Add,
    /// `FOR UPDATE`.
    Lock,
    /// It writes a row of its own, with no lock.
    Insert,
    /// It took a lock and rolled that back, so the set is not in its manifest.
    Undone,
}

#[derive(Clone, Copy)]
pub struct Program {
    /// From group 0 on.
    pub uses: &'static [Use],
    /// How many parts carry its writes to group 0. Other groups get one.
    pub parts: usize,
    /// It stages on a whole quorum in one step and needs no recovery, which makes it a cheap rival.
    pub is_swift: bool,
    /// Its coordinator is the replica of group 0 that [`Replica::is_home`], and votes last.
    pub votes_last: bool,
}

impl Program {
    pub const fn of(uses: &'static [Use]) -> Program {
        Program { uses, parts: 1, is_swift: false, votes_last: false }
    }

    pub const fn swift(uses: &'static [Use]) -> Program {
        Program { is_swift: true, ..Program::of(uses) }
    }

    pub const fn voting_last(uses: &'static [Use]) -> Program {
        Program { votes_last: true, ..Program::of(uses) }
    }

    pub fn parts_for(self, group: usize) -> Set {
        Set::of(if group == 0 { self.parts } else { 1 }, |_| true)
    }

    pub fn writes(self, group: usize) -> bool {
        matches!(self.uses.get(group), Some(Use::Update | Use::Add | Use::Insert))
    }

    /// Whether it adds one to the group's row.
    pub fn counts(self, group: usize) -> bool {
        matches!(self.uses.get(group), Some(Use::Update | Use::Add))
    }
}

pub type History = (&'static str, fn(&Scenario, &World) -> bool);

#[derive(Clone, Copy)]
pub struct Scenario {
    pub programs: &'static [Program],
    /// How many terms each group has. The first is open from the start.
    pub terms: &'static [usize],
    /// The term of each recovery that a transaction may get in a group, in the order of their ballots.
    pub recoveries: &'static [usize],
    /// Whether a claim or a fence hears replicas one at a time, or a whole quorum in one step.
    pub hears_singly: bool,
    /// Whether a replica learns a decision with no flush, and may forget it in a crash.
    pub crashes: bool,
    pub purges: bool,
    /// Each must be reached.
    pub histories: &'static [History],
    pub without: Option<Safeguard>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Decision {
    Abort,
    Commit,
}

/// The ballot is 0 for the coordinator, and one more than its number for a recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Vote {
    pub ballot: u8,
    pub is_yes: bool,
}

/// Votes no on every transaction of an earlier term but the survivors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Opening {
    pub term: u8,
    pub survivors: Set,
}

/// What a replica holds of one transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Record {
    pub parts: Set,
    pub vote: Option<Vote>,
    /// The highest ballot that it has heard.
    pub fence: u8,
    pub decision: Option<Decision>,
    /// It voted yes for what committed, and says so to a claim until the commit is confirmed.
    pub is_listed: bool,
    /// A crash would undo the decision. The first three fields are kept for that case only.
    pub is_unflushed: bool,
}

impl Record {
    pub fn is_pending(&self) -> bool {
        self.decision.is_none() && !self.parts.is_empty()
    }

    pub fn marks_keys(&self) -> bool {
        self.is_pending() && self.vote.is_some_and(|vote| vote.is_yes)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Replica {
    pub is_home: bool,
    pub promised: u8,
    pub opening: Opening,
    pub records: [Record; TXNS],
    /// The transactions that are merged into its copies.
    pub copy: Set,
    pub replies: Replies,
}

/// What a replica has answered. It is other nodes that keep this, in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Replies {
    /// For each transaction, the ballots at which it voted.
    pub ballots: [Set; TXNS],
    /// The terms whose claims are under way, and have heard it.
    pub claims: Set,
    /// For each transaction, the same for the fences of its recoveries.
    pub fences: [Set; TXNS],
}

/// What a claim has heard so far: the latest opening, and each transaction's highest yes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Claim {
    pub opening: Opening,
    pub votes: [Option<Vote>; TXNS],
    pub committed: Set,
}

/// The memory of the process that opens a term, and of the link that then manages it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Manager {
    pub claim: Claim,
    /// Known once a quorum has answered the claim.
    pub survivors: Option<Set>,
    /// A quorum has stored the opening.
    pub is_open: bool,
    /// Locks that it gave up with no verdict, which takes a missing safeguard.
    pub dropped: Set,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Recovery {
    /// The highest vote that its fence has heard so far.
    pub heard: Option<Vote>,
    /// Known once a quorum has answered the fence.
    pub verdict: Option<bool>,
}

/// A replica set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Group {
    pub replicas: [Replica; NODES],
    pub managers: [Manager; TERMS],
    pub recoveries: [[Recovery; RECOVERIES]; TXNS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lock {
    /// The term of its seal. For an insert that is all there is.
    pub term: u8,
    /// The transactions that its read of the row showed.
    pub seen: Set,
    /// For the checks: those that had committed by then.
    pub follows: Set,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Txn {
    pub locks: [Option<Lock>; GROUPS],
    /// Clocks stand still, so only what it has read can raise this.
    pub time: u8,
    /// It staged along with its request for a lock, and did not get that.
    pub was_refused: bool,
    /// A replica has seen the round in which its commit began.
    pub has_round: bool,
    pub is_purged: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct World {
    pub groups: [Group; GROUPS],
    pub txns: [Txn; TXNS],
    /// For the checks: those of which anybody could ever have announced this decision.
    pub committed: Set,
    pub aborted: Set,
}

impl Group {
    pub fn nodes(&self, is_wanted: impl Fn(&Replica) -> bool) -> Set {
        Set::of(NODES, |node| is_wanted(&self.replicas[node]))
    }

    pub fn voters(&self, txn: usize, ballot: usize) -> Set {
        self.nodes(|replica| replica.replies.ballots[txn].has(ballot))
    }

    pub fn has_proposed(&self, txn: usize, is_yes: bool) -> bool {
        self.recoveries[txn].iter().any(|recovery| recovery.verdict == Some(is_yes))
    }
}

impl World {
    pub fn term(&self, txn: usize, group: usize) -> Option<usize> {
        self.txns[txn].locks[group].map(|lock| lock.term.into())
    }

    /// The replicas that voted for the coordinator.
    pub fn stagers(&self, txn: usize, group: usize) -> Set {
        self.groups[group].voters(txn, 0)
    }
}

impl Scenario {
    pub fn has(&self, safeguard: Safeguard) -> bool {
        self.without != Some(safeguard)
    }

    pub fn manifest(&self, txn: usize) -> Set {
        let uses = self.programs[txn].uses;
        Set::of(uses.len(), |group| match uses[group] {
            Use::Undone => false,
            Use::Lock => self.has(Safeguard::StageLockOnly),
            Use::Update | Use::Add | Use::Insert => true,
        })
    }

    pub fn is_committing(&self, world: &World, txn: usize) -> bool {
        world.txns[txn].locks[self.programs[txn].uses.len() - 1].is_some()
    }

    pub fn grants_locks(&self, world: &World, group: usize, term: usize) -> bool {
        let Manager { is_open, survivors, .. } = world.groups[group].managers[term];
        term == 0 || is_open || (!self.has(Safeguard::OpenOnQuorum) && survivors.is_some())
    }

    /// The term of the recovery that cast `vote`, if one did.
    pub fn term_of(&self, vote: Vote) -> Option<usize> {
        Some(self.recoveries[usize::from(vote.ballot).checked_sub(1)?])
    }

    /// Orders votes on a transaction that is sealed with `term`.
    pub fn rank(&self, vote: Vote, term: usize) -> (usize, Vote) {
        let coordinators = if self.has(Safeguard::CoordinatorRanksLowest) { 0 } else { term };
        (self.term_of(vote).unwrap_or(coordinators), vote)
    }

    /// Whether `vote` is a yes that `opening` does not override. `term` is that of the seal.
    pub fn survives(&self, txn: usize, term: usize, vote: Vote, opening: Opening) -> bool {
        let least = if self.has(Safeguard::SealTermCounts) { term } else { 0 };
        let latest = self.term_of(vote).map_or(term, |cast_in| cast_in.max(least));
        let is_spared = latest >= opening.term.into() || opening.survivors.has(txn);
        vote.is_yes && (is_spared || !self.has(Safeguard::OpeningVotesNo))
    }

    /// Whether somebody can know that the group's answer for the transaction is this one.
    pub fn is_chosen(&self, world: &World, txn: usize, group: usize, is_yes: bool) -> bool {
        let at = &world.groups[group];
        let by_verdict = |number: usize| {
            at.recoveries[txn][number].verdict == Some(is_yes)
                && (Old.is_quorum(at.voters(txn, number + 1))
                    || !self.has(Safeguard::VerdictOnQuorum))
        };
        (is_yes && Old.is_quorum(world.stagers(txn, group)) && !world.txns[txn].was_refused)
            || (0..RECOVERIES).any(by_verdict)
    }

    pub fn may_announce(&self, world: &World, txn: usize, decision: Decision) -> bool {
        let has_chosen = |is_yes| Set::of(GROUPS, |it| self.is_chosen(world, txn, it, is_yes));
        let manifest = self.manifest(txn);
        match decision {
            Decision::Abort if self.has(Safeguard::AbortOnlyInManifest) => {
                !(has_chosen(false) & manifest).is_empty()
            }
            Decision::Abort => !has_chosen(false).is_empty(),
            Decision::Commit if self.has(Safeguard::AllSets) => has_chosen(true).covers(manifest),
            Decision::Commit => !has_chosen(true).is_empty(),
        }
    }

    pub fn conflict(&self, one: usize, other: usize, group: usize) -> bool {
        let uses = [one, other].map(|txn| self.programs[txn].uses.get(group));
        let locks = |it: &Option<&Use>| matches!(it, Some(Use::Update | Use::Add | Use::Lock));
        one != other && uses.iter().all(locks) && uses != [Some(&Use::Add); 2]
    }

    /// The row's number once these writes are merged: the assignment with the latest stamp, and the
    /// increments that are stamped after it.
    pub fn value(&self, world: &World, group: usize, merged: Set) -> usize {
        let stamp = |txn: usize| (world.txns[txn].time, txn);
        let that = |kind| {
            merged.each().filter(move |&txn| self.programs[txn].uses.get(group) == Some(&kind))
        };
        let last = that(Use::Update).max_by_key(|&txn| stamp(txn));
        let read = last.and_then(|txn| world.txns[txn].locks[group]);
        let assigned = read.map_or(0, |lock| self.value(world, group, lock.seen) + 1);
        assigned + that(Use::Add).filter(|&txn| Some(stamp(txn)) > last.map(stamp)).count()
    }
}
