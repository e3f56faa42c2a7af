//! Reads by key beside staged and weak writes, from a quorum and under a lease.
//!
//! The product differs in three ways, which the simulator's scripts cover. Its marks are in memory, as its
//! leases are, so a restart ends both. Its catch-up waits until the grantor's staged writes are decided,
//! and settles all copies by a repair, in place of taking over batches and marks. And its grantor goes on
//! naming a holder after the grant has lapsed, until that is revoked.
//!
//! # Without a lease
//!
//! A replica reports, with its copy, the undecided transactions that write the key. The reader waits
//! for the outcomes of those that it found at its first look, or recovers them, and then merges and
//! writes back as ever. A commit needs no write-back, since a quorum has it staged or applied.
//!
//! # Grants
//!
//! A replica, the *holder*, asks each other replica for a *grant*, and renews it. Until the grant
//! lapses, the grantor names the holder in each acknowledgement. The holder times the grant from when
//! it asked, and ends it early enough for any drift in the clocks' rates. Grants are in memory, so a
//! grantor that restarts names all replicas for as long as one lasts. After a gap a grant is a new one.
//!
//! With each new grant the holder *catches up*: it takes the grantor's staged batches, and then its
//! copies and marks. Those batches hold up reads, and are not votes. A holder has a *lease* while
//! it and the grantors that it has caught up with are a quorum.
//!
//! A write is *settled* once a quorum has acknowledged it, and each holder that those named has it
//! too. For a holder that is slow, the writer asks the grantor to renew no more, and to answer when
//! the grant has lapsed. **Nobody announces a commit until its `Stage` or `Verdict` is settled**, and
//! that is all that leases add to the commit.
//!
//! A write that is merged as it arrives leaves a *mark* on its key until the replica hears that it is
//! settled. Such are weak writes, hints, repairs, and lone rows under generated ids. The mark is stored
//! with the write. One on the whole slot may stand for many, until a repair among all replicas.
//!
//! # Under a lease
//!
//! 1. Check the lease, and wait for the outcomes of what is staged on the key.
//! 2. Take the snapshot.
//! 3. Check that what it shows has no mark, and that the same lease still runs. If not, ask a quorum.
//!
//! A read from a quorum settles a write that is marked wherever it finds it, before it answers.
//!
//! A grant is for one placement, and none is given for a slot that has a target. The round of a move
//! ends only when the earlier grants have lapsed.
//!
//! # Safeguards
//!
//! | Safeguard | Without it |
//! |---|---|
//! | `HideStaged` | A read returns what then aborts |
//! | `WaitForStaged` | A read misses a commit that is acknowledged and not yet applied |
//! | `StagedBeforeSnapshot` | The commit is applied between the snapshot and the look at what is staged |
//! | `MarksAfterSnapshot` | A weak write arrives between the look and the snapshot. The holder shows it, and a quorum then does not |
//! | `DurableMarks` | The same, after a restart |
//! | `WaitForHolders` | A commit is acknowledged that the holder has not heard of |
//! | `WriteBackToHolders` | Two replicas agree on a weak write and show it, and the holder then does not |
//! | `CatchUpOnCopies`, `CatchUpOnStaged` | The holder misses what was acknowledged before its grant |
//! | `CatchUpOnMarks` | The holder shows a weak write that it copied, as if that were settled, and another holder then does not |
//! | `HolderExpiresFirst`, `RestartNamesAll` | The grantor stops naming a holder that still reads |
//! | `LeaseBeforeSnapshot` | A stale snapshot passes a check of a lease that began after it |
//! | `LeaseAfterSnapshot` | The holder is frozen, its slot moves away and is emptied, and it finds nothing |
//! | `GrantsEndBeforeSwitch` | The new replicas take writes while an old one still reads |
//!
//! The model has no time: a grant ends first at the holder and then at the grantor, each at any moment.
//! Catching up is one step, and so is a read from a quorum. A move is only its last step.

use stateright::{Model, Property};

use self::Safeguard::*;
use crate::check::{holds, needed};
use crate::sets::Placement::Old;
use crate::sets::Set;

const FRESH: &str = "a read sees all that was acknowledged or read before it began";
const CLEAN: &str = "a read sees nothing that has not committed";

const NODES: usize = 3;
/// The writes, each to a field of its own. One is staged, and one is merged as it arrives.
const STAGED: usize = 0;
const MERGED: usize = 1;
/// A write that only the slot's new replicas get, after a move.
const ELSEWHERE: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Safeguard {
    HideStaged,
    WaitForStaged,
    StagedBeforeSnapshot,
    MarksAfterSnapshot,
    DurableMarks,
    WaitForHolders,
    WriteBackToHolders,
    CatchUpOnCopies,
    CatchUpOnStaged,
    CatchUpOnMarks,
    HolderExpiresFirst,
    RestartNamesAll,
    LeaseBeforeSnapshot,
    LeaseAfterSnapshot,
    GrantsEndBeforeSwitch,
}

#[derive(Clone, Copy)]
struct Reads {
    writes: Set,
    /// The replicas that ask for grants.
    holders: Set,
    moves: bool,
    without: Option<Safeguard>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Replica {
    copy: Set,
    is_staged: bool,
    is_marked: bool,
    /// The holders that it names in its acknowledgements.
    grantees: Set,
    /// The grantors whose grants it takes to be running, and those of them that it has caught up with.
    grantors: Set,
    caught_up: Set,
    /// For each write that it has acknowledged, the holders that the writer must still hear of.
    named: [Option<Set>; 2],
}

/// A read under a lease. One at a time is enough, since reads change no replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Reading {
    on: usize,
    owed: Set,
    snapshot: Option<Set>,
    has_lost_lease: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct World {
    replicas: [Replica; NODES],
    /// The writes that a quorum and all holders have. The staged one is then announced as committed.
    settled: Set,
    is_aborted: bool,
    reading: Option<Reading>,
    has_switched: bool,
    /// For the checks: what was acknowledged or read, and whether a read missed any of that.
    owed: Set,
    was_stale: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    /// From the coordinator, a manager's verdict, a hint, a repair or a reader that writes back.
    Store {
        write: usize,
        on: usize,
    },
    Settle {
        write: usize,
        quorum: Set,
    },
    Abort,
    Learn {
        on: usize,
    },
    Unmark {
        on: usize,
    },
    Grant {
        from: usize,
        to: usize,
    },
    CatchUp {
        from: usize,
        to: usize,
    },
    /// The grant ends by the holder's clock, or the holder restarts.
    Expire {
        from: usize,
        to: usize,
    },
    /// The grant ends by the grantor's clock, and it tells the writers that wait.
    Lapse {
        from: usize,
        to: usize,
    },
    Restart {
        on: usize,
    },
    ReadQuorum(Set),
    Begin {
        on: usize,
    },
    Snapshot,
    Answer,
    Switch,
}

impl World {
    /// The holder is itself one of the majority.
    fn has_lease(&self, node: usize) -> bool {
        Old.is_quorum(self.replicas[node].caught_up | Set::one(node))
    }

    fn having(&self, write: usize) -> Set {
        Set::of(NODES, |node| self.replicas[node].named[write].is_some())
    }

    fn answer(&mut self, owed: Set, seen: Set) {
        self.was_stale |= !seen.covers(owed);
        self.owed |= seen;
    }
}

impl Reads {
    fn has(&self, safeguard: Safeguard) -> bool {
        self.without != Some(safeguard)
    }

    fn shown(&self, replica: &Replica) -> Set {
        let is_dirty = replica.is_staged && !self.has(HideStaged);
        replica.copy | if is_dirty { Set::one(STAGED) } else { Set::EMPTY }
    }

    fn must_wait(&self, replica: &Replica) -> bool {
        replica.is_staged && self.has(WaitForStaged) && self.has(HideStaged)
    }

    fn read_quorum(&self, world: &mut World, quorum: Set) -> Option<()> {
        let asked = || quorum.each().map(|node| &world.replicas[node]);
        let seen = asked().fold(Set::EMPTY, |seen, replica| seen | self.shown(replica));
        let is_known_settled = asked().any(|it| it.copy.has(MERGED) && !it.is_marked);
        let agree = asked().all(|replica| replica.copy.has(MERGED));
        // The steps that store and settle the write stand for the reader's writing it back.
        let may_answer = !seen.has(MERGED)
            || is_known_settled
            || world.settled.has(MERGED)
            || (agree && !self.has(WriteBackToHolders));
        (may_answer && !asked().any(|it| self.must_wait(it)))
            .then(|| world.answer(world.owed, seen))
    }

    fn catch_up(&self, world: &mut World, from: usize, to: usize) {
        let (grantor, holder) = (world.replicas[from], &mut world.replicas[to]);
        if self.has(CatchUpOnCopies) {
            let is_news = grantor.copy.without(holder.copy).has(MERGED);
            holder.is_marked |= is_news && grantor.is_marked && self.has(CatchUpOnMarks);
            holder.copy |= grantor.copy;
        }
        holder.is_staged |= grantor.is_staged && self.has(CatchUpOnStaged);
        holder.caught_up |= Set::one(from);
    }

    /// Gives none if the step cannot be taken, or would have to wait.
    fn take(&self, world: &mut World, step: Step) -> Option<()> {
        match step {
            Step::Store { write, on } => {
                let replica = &mut world.replicas[on];
                replica.named[write] = Some(replica.grantees);
                if write == STAGED {
                    replica.is_staged = true;
                } else if !replica.copy.has(MERGED) {
                    replica.copy |= Set::one(MERGED);
                    replica.is_marked = true;
                }
            }
            Step::Settle { write, quorum } => {
                for node in quorum.each() {
                    let named = world.replicas[node].named[write]?;
                    (world.having(write).covers(named) || !self.has(WaitForHolders))
                        .then_some(())?;
                }
                (write != STAGED || !world.is_aborted).then_some(())?;
                world.settled |= Set::one(write);
                world.owed |= Set::one(write);
            }
            Step::Abort => world.is_aborted = !world.settled.has(STAGED),
            Step::Learn { on } => {
                let replica = &mut world.replicas[on];
                (replica.is_staged && (world.is_aborted || world.settled.has(STAGED)))
                    .then_some(())?;
                replica.copy |= world.settled & Set::one(STAGED);
                replica.is_staged = false;
            }
            Step::Unmark { on } => world.replicas[on].is_marked &= !world.settled.has(MERGED),
            Step::Grant { from, to } => {
                world.replicas[from].grantees |= Set::one(to);
                world.replicas[to].grantors |= Set::one(from);
            }
            Step::CatchUp { from, to } => self.catch_up(world, from, to),
            Step::Expire { from, to } => {
                let holder = &mut world.replicas[to];
                holder.grantors = holder.grantors.without(Set::one(from));
                holder.caught_up = holder.caught_up & holder.grantors;
                let has_lease = world.has_lease(to);
                if let Some(reading) = world.reading.as_mut().filter(|it| it.on == to) {
                    reading.has_lost_lease |= !has_lease;
                }
            }
            Step::Lapse { from, to } => {
                let grantor = &mut world.replicas[from];
                grantor.grantees = grantor.grantees.without(Set::one(to));
                grantor.named = grantor.named.map(|it| Some(it?.without(Set::one(to))));
            }
            Step::Restart { on } => {
                let replica = &mut world.replicas[on];
                replica.grantors.is_empty().then_some(())?;
                replica.is_marked &= self.has(DurableMarks);
                replica.grantees = match self.has(RestartNamesAll) {
                    true => self.holders.without(Set::one(on)),
                    false => Set::EMPTY,
                };
            }
            Step::ReadQuorum(quorum) => self.read_quorum(world, quorum)?,
            Step::Begin { on } => {
                let replica = &world.replicas[on];
                let waits = (self.must_wait(replica) && self.has(StagedBeforeSnapshot))
                    || (replica.is_marked && !self.has(MarksAfterSnapshot));
                (!waits && (world.has_lease(on) || !self.has(LeaseBeforeSnapshot))).then_some(())?;
                let owed = world.owed;
                world.reading = Some(Reading { on, owed, snapshot: None, has_lost_lease: false });
            }
            Step::Snapshot => {
                let reading = world.reading.as_mut()?;
                reading.snapshot.get_or_insert(self.shown(&world.replicas[reading.on]));
            }
            Step::Answer => {
                let Reading { on, owed, snapshot, has_lost_lease } = world.reading.take()?;
                let (seen, replica) = (snapshot?, &world.replicas[on]);
                let waits = (self.must_wait(replica) && !self.has(StagedBeforeSnapshot))
                    || (seen.has(MERGED) && replica.is_marked && self.has(MarksAfterSnapshot));
                let is_leased = world.has_lease(on) && !has_lost_lease;
                // Otherwise it starts again, as a read from a quorum.
                if !waits && (is_leased || !self.has(LeaseAfterSnapshot)) {
                    world.answer(owed, seen);
                }
            }
            Step::Switch => {
                let is_granted = world.replicas.iter().any(|it| !it.grantees.is_empty());
                (!is_granted || !self.has(GrantsEndBeforeSwitch)).then_some(())?;
                world.replicas.iter_mut().for_each(|replica| replica.copy = Set::EMPTY);
                world.owed |= Set::one(ELSEWHERE);
                world.has_switched = true;
            }
        }
        Some(())
    }

    fn grant_steps(&self, world: &World, from: usize, to: usize, steps: &mut Vec<Step>) {
        let is_running = world.replicas[to].grantors.has(from);
        if is_running {
            steps.extend([Step::CatchUp { from, to }, Step::Expire { from, to }]);
        } else {
            steps.push(Step::Grant { from, to });
        }
        if !is_running || !self.has(HolderExpiresFirst) {
            steps.push(Step::Lapse { from, to });
        }
    }
}

impl Model for Reads {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        vec![World::default()]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        match world.reading {
            None => steps.extend(self.holders.each().map(|on| Step::Begin { on })),
            Some(_) => steps.extend([Step::Snapshot, Step::Answer]),
        }
        if world.has_switched {
            return;
        }
        for on in 0..NODES {
            steps.extend(self.writes.each().map(|write| Step::Store { write, on }));
            steps.extend([Step::Learn { on }, Step::Unmark { on }, Step::Restart { on }]);
            for to in self.holders.without(Set::one(on)).each() {
                self.grant_steps(world, on, to, steps);
            }
        }
        for &quorum in Old.quorums() {
            steps.extend(self.writes.each().map(|write| Step::Settle { write, quorum }));
            steps.push(Step::ReadQuorum(quorum));
        }
        steps.extend(self.writes.has(STAGED).then_some(Step::Abort));
        steps.extend(self.moves.then_some(Step::Switch));
    }

    fn next_state(&self, before: &World, step: Step) -> Option<World> {
        let mut world = *before;
        self.take(&mut world, step)?;
        // Acknowledgements are of no more use once their write is settled or has aborted.
        let over = world.settled | Set::of(1, |_| world.is_aborted);
        for write in over.each() {
            world.replicas.iter_mut().for_each(|replica| replica.named[write] = None);
        }
        (world != *before).then_some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(FRESH, |_, world: &World| !world.was_stale),
            Property::always(CLEAN, |_, world: &World| {
                world.settled.has(STAGED) || !world.owed.has(STAGED)
            }),
            Property::sometimes(
                "a holder reads every write alone",
                |model: &Self, world: &World| {
                    let is_whole =
                        |it: Reading| it.snapshot == Some(model.writes) && !it.has_lost_lease;
                    world.settled == model.writes && world.reading.is_some_and(is_whole)
                },
            ),
            Property::sometimes("writes go on without a holder", |model: &Self, world: &World| {
                let holder = &world.replicas[0];
                let has_lost_lease =
                    world.reading.is_some_and(|it| it.on == 0 && it.has_lost_lease);
                let has_nothing = holder.copy.is_empty() && !holder.is_staged;
                world.settled == model.writes && has_lost_lease && has_nothing
            }),
            Property::sometimes(
                "a slot leaves under a frozen read",
                |model: &Self, world: &World| {
                    !model.moves || (world.has_switched && world.reading.is_some())
                },
            ),
        ]
    }
}

const COMMIT: Reads =
    Reads { writes: Set(1 << STAGED), holders: Set(1), moves: true, without: None };
const WEAK_WRITE: Reads = Reads { writes: Set(1 << MERGED), ..COMMIT };
const NO_MOVE: Reads = Reads { moves: false, ..COMMIT };

#[test]
fn reads_beside_a_commit_are_fresh_and_clean() {
    holds(COMMIT);
}

#[test]
fn reads_beside_a_weak_write_never_go_back() {
    holds(WEAK_WRITE);
}

#[test]
fn where_nothing_moves_a_check_of_the_lease_before_the_snapshot_is_enough() {
    holds(Reads { without: Some(LeaseAfterSnapshot), ..NO_MOVE });
}

needed! {
    a_read_of_a_staged_write_is_caught: COMMIT, HideStaged => CLEAN;
    a_read_past_a_staged_write_is_caught: COMMIT, WaitForStaged => FRESH;
    a_late_look_at_what_is_staged_is_caught: COMMIT, StagedBeforeSnapshot => FRESH;
    an_early_look_at_the_marks_is_caught: WEAK_WRITE, MarksAfterSnapshot => FRESH;
    a_mark_that_a_restart_forgets_is_caught: WEAK_WRITE, DurableMarks => FRESH;
    a_commit_behind_a_holders_back_is_caught: COMMIT, WaitForHolders => FRESH;
    a_quorum_read_behind_a_holders_back_is_caught: WEAK_WRITE, WriteBackToHolders => FRESH;
    a_lease_without_the_grantors_copies_is_caught: COMMIT, CatchUpOnCopies => FRESH;
    a_lease_without_what_the_grantor_staged_is_caught: COMMIT, CatchUpOnStaged => FRESH;
    a_lease_without_the_grantors_marks_is_caught: Reads { holders: Set(0b11), ..WEAK_WRITE }, CatchUpOnMarks => FRESH;
    a_grant_that_outlasts_its_promise_is_caught: NO_MOVE, HolderExpiresFirst => FRESH;
    a_grant_that_a_restart_forgets_is_caught: NO_MOVE, RestartNamesAll => FRESH;
    a_lease_that_begins_after_the_snapshot_is_caught: COMMIT, LeaseBeforeSnapshot => FRESH;
    a_read_that_outlasts_its_lease_is_caught: COMMIT, LeaseAfterSnapshot => FRESH;
    a_switch_under_a_running_grant_is_caught: COMMIT, GrantsEndBeforeSwitch => FRESH;
}

mod long {
    use super::*;

    #[test]
    fn reads_beside_both_kinds_of_write_are_fresh_and_clean() {
        holds(Reads { writes: Set(0b11), ..COMMIT });
    }

    #[test]
    fn reads_on_two_holders_are_fresh_and_clean() {
        holds(Reads { holders: Set(0b11), ..COMMIT });
        holds(Reads { holders: Set(0b11), ..WEAK_WRITE });
    }
}
