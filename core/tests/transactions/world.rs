//! The state of the model of locks and commits, and what can be read off it. `rules.rs` changes it.
//!
//! A slot has one row. The network is not stored: once a sender's state shows that it has sent a
//! message, that can arrive at any later time, any number of times, or never. An acknowledgement
//! is noted beside the replica that gave it, and nobody has to act on it. So a coordinator or a
//! lock manager that dies is one that takes no more steps, and a frozen one takes them late.

use crate::sets::{Placement, Set};

pub const SLOTS: usize = 2;
pub const NODES: usize = 4;
pub const TERMS: usize = 3;
pub const TXNS: usize = 3;

/// Each is described with the model that shows the need for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    AllParts,
    AllSlots,
    NoAbortAlone,
    Fence,
    DurableFence,
    VerdictOnQuorum,
    YesCarriesWrites,
    PurgeWhenAllKnow,
    RefuseOldRounds,
    KeepAbortsWithoutRound,
    RefuseOldTerms,
    DurableTerm,
    HighestVote,
    OpenOnQuorum,
    OpeningVotesNo,
    OpeningListsCommits,
    SurvivorsKeepLocks,
    LocksOutliveSuspicion,
    LockBeforeStage,
    StageLockOnly,
    SharedExcludesExclusive,
    ReadWaitsForStaged,
    StampAboveRead,
    JointQuorums,
    DrainBeforeSwitch,
    RepairBeforeSwitch,
}

/// What a transaction does to a slot's row.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// `n = n + 1`, under an exclusive lock.
    Update,
    /// An increment of a counter, under a shared lock.
    Add,
    /// `FOR UPDATE`.
    Lock,
}

#[derive(Clone, Copy)]
pub struct Program {
    /// From slot 0 on.
    pub uses: &'static [Use],
    /// How many batches carry its writes to slot 0. Other slots get one.
    pub parts: usize,
    /// It stages on a whole quorum in one step and needs no recovery, which makes it a cheap rival.
    pub is_swift: bool,
}

impl Program {
    pub const fn of(uses: &'static [Use]) -> Program {
        Program { uses, parts: 1, is_swift: false }
    }

    pub const fn swift(uses: &'static [Use]) -> Program {
        Program { uses, parts: 1, is_swift: true }
    }

    pub fn parts_for(self, slot: usize) -> Set {
        Set::of(if slot == 0 { self.parts } else { 1 }, |_| true)
    }

    pub fn writes(self, slot: usize) -> bool {
        matches!(self.uses.get(slot), Some(Use::Update | Use::Add))
    }
}

pub type History = (&'static str, fn(&Scenario, &World) -> bool);

#[derive(Clone, Copy)]
pub struct Scenario {
    pub programs: &'static [Program],
    /// For each slot, the placement of each of its terms. The first term is open from the start.
    pub terms: &'static [&'static [Placement]],
    /// Whether a manager hears replicas one at a time, or a whole quorum in one step.
    pub hears_singly: bool,
    pub purges: bool,
    /// Each must be reached.
    pub histories: &'static [History],
    pub without: Option<Safeguard>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Outcome {
    Abort,
    Commit,
}

/// In term t, a `Stage` and an `Open` vote at the ballot 2t, and a `Verdict` at 2t + 1.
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

/// What a replica durably holds of one transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Entry {
    pub parts: Set,
    pub vote: Option<Vote>,
    pub is_fenced: bool,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Replica {
    pub promised: u8,
    pub opening: Opening,
    pub entries: [Entry; TXNS],
    /// The transactions that are merged into its copy of the row.
    pub copy: Set,
    pub replies: Replies,
}

/// What a replica has answered. It is other nodes that keep this, in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Replies {
    /// For each transaction, the ballots at which it voted.
    pub ballots: [Set; TXNS],
    pub openings: Set,
    /// For each term, the surveys under way that have heard it: see [`Manager::surveys`].
    pub surveys: [Set; TERMS],
    pub is_drained: bool,
}

/// The highest of what some replicas have reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Survey {
    pub opening: Opening,
    pub votes: [Option<Vote>; TXNS],
    pub committed: Set,
}

/// The memory of the node that manages a slot's locks for one term.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Manager {
    /// One for each transaction's `Fence`, and last the one for the term's `Claim`.
    pub surveys: [Survey; TXNS + 1],
    /// Known once a quorum has answered the claim.
    pub survivors: Option<Set>,
    pub verdicts: [Option<bool>; TXNS],
    /// Locks that it gave up with no verdict, which takes a missing safeguard.
    pub dropped: Set,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Slot {
    pub replicas: [Replica; NODES],
    pub managers: [Manager; TERMS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lock {
    pub term: u8,
    /// The transactions that its read of the row showed.
    pub seen: Set,
    /// For the checks: those that had committed by then.
    pub follows: Set,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Txn {
    pub locks: [Option<Lock>; SLOTS],
    /// Clocks stand still, so only what it has read can raise this.
    pub time: u8,
    /// It staged along with its request for a lock, and did not get that.
    pub was_refused: bool,
    /// A replica has seen its manifest, and so the round in which its commit began.
    pub has_round: bool,
    pub is_purged: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct World {
    pub slots: [Slot; SLOTS],
    pub txns: [Txn; TXNS],
    pub has_switched: bool,
    /// For the checks: those of which anybody could ever have announced this outcome.
    pub committed: Set,
    pub aborted: Set,
}

impl Slot {
    pub fn nodes(&self, is_wanted: impl Fn(&Replica) -> bool) -> Set {
        Set::of(NODES, |node| is_wanted(&self.replicas[node]))
    }

    pub fn voters(&self, txn: usize, ballot: usize) -> Set {
        self.nodes(|replica| replica.replies.ballots[txn].has(ballot))
    }
}

impl World {
    pub fn term(&self, txn: usize, slot: usize) -> Option<usize> {
        self.txns[txn].locks[slot].map(|lock| lock.term.into())
    }

    /// The replicas that acknowledged the coordinator.
    pub fn stagers(&self, txn: usize, slot: usize) -> Set {
        self.term(txn, slot).map_or(Set::EMPTY, |term| self.slots[slot].voters(txn, 2 * term))
    }
}

impl Scenario {
    pub fn has(&self, safeguard: Safeguard) -> bool {
        self.without != Some(safeguard)
    }

    pub fn placement(&self, slot: usize, term: usize) -> Placement {
        match self.terms[slot][term] {
            Placement::Joint if !self.has(Safeguard::JointQuorums) => Placement::New,
            placement => placement,
        }
    }

    pub fn replicas(&self, slot: usize) -> Set {
        self.terms[slot].iter().fold(Set::EMPTY, |all, placement| all | placement.replicas())
    }

    /// The slots that the transaction's manifest lists.
    pub fn manifest(&self, txn: usize) -> Set {
        let program = self.programs[txn];
        let is_staged = |slot| program.writes(slot) || self.has(Safeguard::StageLockOnly);
        Set::of(program.uses.len(), is_staged)
    }

    pub fn is_committing(&self, world: &World, txn: usize) -> bool {
        world.txns[txn].locks[self.programs[txn].uses.len() - 1].is_some()
    }

    pub fn is_open(&self, world: &World, slot: usize, term: usize) -> bool {
        let at = &world.slots[slot];
        let stored = at.nodes(|replica| replica.replies.openings.has(term));
        term == 0
            || self.placement(slot, term).is_quorum(stored)
            || (!self.has(Safeguard::OpenOnQuorum) && at.managers[term].survivors.is_some())
    }

    /// Whether somebody can know that the slot's answer for the transaction is this one.
    fn is_chosen(&self, world: &World, txn: usize, slot: usize, is_yes: bool) -> bool {
        let Some(own) = world.term(txn, slot) else { return false };
        let at = &world.slots[slot];
        let is_staged = self.placement(slot, own).is_quorum(world.stagers(txn, slot));
        let by_verdict = |term: usize| {
            at.managers[term].verdicts[txn] == Some(is_yes)
                && (self.placement(slot, term).is_quorum(at.voters(txn, 2 * term + 1))
                    || !self.has(Safeguard::VerdictOnQuorum))
        };
        (is_yes && is_staged && !world.txns[txn].was_refused)
            || (own..self.terms[slot].len()).any(by_verdict)
    }

    pub fn may_announce(&self, world: &World, txn: usize, outcome: Outcome) -> bool {
        let mut slots = self.manifest(txn).each();
        match outcome {
            Outcome::Abort => slots.any(|slot| self.is_chosen(world, txn, slot, false)),
            Outcome::Commit if self.has(Safeguard::AllSlots) => {
                slots.all(|slot| self.is_chosen(world, txn, slot, true))
            }
            Outcome::Commit => slots.any(|slot| self.is_chosen(world, txn, slot, true)),
        }
    }

    pub fn conflict(&self, one: usize, other: usize, slot: usize) -> bool {
        let uses = [one, other].map(|txn| self.programs[txn].uses.get(slot));
        one != other && !uses.contains(&None) && uses != [Some(&Use::Add); 2]
    }

    /// The row's number once these writes are merged: the assignment with the latest stamp, and the
    /// increments that are stamped after it.
    pub fn value(&self, world: &World, slot: usize, merged: Set) -> usize {
        let stamp = |txn: usize| (world.txns[txn].time, txn);
        let that = |kind| {
            merged.each().filter(move |&txn| self.programs[txn].uses.get(slot) == Some(&kind))
        };
        let last = that(Use::Update).max_by_key(|&txn| stamp(txn));
        let read = last.and_then(|txn| world.txns[txn].locks[slot]);
        let assigned = read.map_or(0, |lock| self.value(world, slot, lock.seen) + 1);
        assigned + that(Use::Add).filter(|&txn| Some(stamp(txn)) > last.map(stamp)).count()
    }
}
