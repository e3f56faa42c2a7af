//! Row locks, terms and failover. `commit.rs` has the state and the other messages.
//!
//! # Terms
//!
//! A term is a placement's epoch, a counter and a node, so no two managers share one. Any replica
//! may begin one at any time, and the first live replica should. It flushes the term before it sends
//! it, and never resumes one after a restart. It waits for no lease: the old manager may go on
//! granting locks, but nothing can commit under those.
//!
//! | Message | The replica |
//! |---|---|
//! | `Claim`: term | Admits the term. Reports its last opening, its votes with their keys and lock modes, and the commits that it does not know a quorum to know of |
//! | `Open`: term, survivors | Stores that as its last opening. It drops nothing: only an outcome does |
//!
//! The claim is Paxos's first phase for all earlier transactions at once. Once a quorum has answered,
//! the *survivors* are those that are reported as committed, or whose highest vote is yes. The
//! *opening* counts as a vote of no, at the ballot (term, 0), on every other transaction of an earlier
//! term. Of several openings, only the latest that a survey hears counts.
//!
//! The manager grants no lock and begins no recovery until a quorum has stored the opening. It then
//! holds the locks of the survivors that are undecided, and recovers them. So a failover is two
//! rounds that carry no documents, and a transaction that cannot be decided holds up only its own rows.
//!
//! # Locks
//!
//! `Lock` asks the manager for a key, shared or exclusive, and the answer names the term. A transaction
//! that is given two terms for one slot has lost its earlier locks. With the lock it reads the row as
//! any strong read does, and it stamps its write above all that it read. An increment needs only the
//! stamps, and does not wait for another increment's outcome.
//!
//! The manager frees a transaction's locks when it hears the outcome, which no replica need have
//! applied yet, or when the coordinator says that it will stage nothing under them. For a coordinator
//! that has gone silent, it first has a verdict chosen.
//!
//! To save the round trip for the lock, a coordinator may send its batch to the manager, which locks,
//! checks the versions that were read, and stages. Other replicas may be sent the batch at the same
//! time, but must not vote until they hear that the lock was granted: see `LockBeforeStage`.
//!
//! # Safeguards
//!
//! | Safeguard | Without it |
//! |---|---|
//! | `RefuseOldTerms`, `DurableTerm`: a replica refuses an earlier term's `Stage`, also after a restart | A lock from a manager that was frozen commits beside its successor's |
//! | `OpenOnQuorum`: no lock before a quorum has the opening | A rival commits, and a recovery that hears no opening revives what one replica had staged |
//! | `OpeningVotesNo` | The same, with the opening stored but not heeded |
//! | `OpeningListsCommits` | One replica has applied a commit and reports no vote. The opening leaves it out, and the others abort it |
//! | `SurvivorsKeepLocks` | A rival reads from the replicas that lack a survivor, which then commits |
//! | `VerdictOnQuorum`: an answer waits until a quorum has the verdict | The next manager hears other replicas, and answers otherwise |
//! | `HighestVote`: a later no beats an earlier yes | The next manager revives a transaction that has aborted |
//! | `LocksOutliveSuspicion`: no lock is freed on a time-out, or by a restart within a term | The silent coordinator's `Stage` arrives after its rival's |
//! | `LockBeforeStage`: no replica votes for a transaction that may not get its lock | It is refused the lock, and recovery finds its votes and commits it |
//! | `StageLockOnly`: a row that is only locked is staged too | `FOR UPDATE` on x, the lock is lost, x changes, and the write to y commits |
//! | `SharedExcludesExclusive` | An `UPDATE` overwrites an increment that it did not see |
//! | `ReadWaitsForStaged`: the read under a lock waits for staged writes | It misses the last holder's commit, which is not applied yet |
//! | `StampAboveRead` | A slow clock makes the later write lose the merge |

use crate::check::{holds, needed};
use crate::search::{NO_LOST_UPDATE, NO_RIVAL, ONE_OUTCOME};
use crate::sets::Placement::Old;
use crate::sets::Set;
use crate::world::Safeguard::*;
use crate::world::Use::{Add, Lock, Update};
use crate::world::{Program, Scenario, World};

const FAILOVER: Scenario = Scenario {
    programs: &[Program::of(&[Update]), Program::swift(&[Update])],
    terms: &[&[Old, Old]],
    hears_singly: false,
    purges: false,
    histories: &[
        ("what one replica had staged aborts, after the row was written again", |_, world| {
            let is_on_one = world.stagers(0, 0).each().count() == 1;
            is_on_one && !survives(world) && world.aborted.has(0) && world.committed.has(1)
        }),
        ("a transaction outlives its manager, and its rival follows it", |_, world| {
            survives(world) && world.committed == Set(0b11) && world.term(1, 0) == Some(1)
        }),
        ("a manager that was frozen grants a lock that another has granted", |_, world| {
            let are_both_open = (world.committed | world.aborted).is_empty();
            are_both_open && (world.term(0, 0), world.term(1, 0)) == (Some(0), Some(1))
        }),
    ],
    without: None,
};

/// One transaction, whose recovery is itself cut short by failovers.
const RECOVERY: Scenario = Scenario {
    programs: &[Program::of(&[Update])],
    hears_singly: true,
    purges: true,
    histories: &[("two managers propose different verdicts", |_, world| {
        let verdicts = world.slots[0].managers.map(|manager| manager.verdicts[0]);
        verdicts.contains(&Some(true)) && verdicts.contains(&Some(false))
    })],
    ..FAILOVER
};

const COUNTER: Scenario = Scenario {
    programs: &[Program::swift(&[Add]), Program::swift(&[Add]), Program::swift(&[Update])],
    histories: &[
        ("two increments hold the lock at once, and an update counts both", |model, world| {
            let follows = |txn: usize| world.txns[txn].locks[0].map(|lock| lock.follows);
            [0, 1, 2].map(follows) == [Set::EMPTY, Set::EMPTY, Set(0b11)].map(Some)
                && model.value(world, 0, world.committed) == 3
        }),
        ("an increment that waited for an update counts", |model, world| {
            world.txns[0].locks[0].is_some_and(|lock| lock.follows.has(2))
                && model.value(world, 0, world.committed) == 3
        }),
    ],
    ..FAILOVER
};

/// `FOR UPDATE` on one row and a write to another, beside a write to the first.
const LOCK_ONLY: Scenario = Scenario {
    programs: &[Program::swift(&[Lock, Update]), Program::swift(&[Update])],
    terms: &[&[Old, Old], &[Old]],
    histories: &[
        ("the lock is lost, and the staged write to the other row does not commit", |_, world| {
            let lost = world.txns[1].locks[0].is_some_and(|lock| lock.follows.is_empty());
            lost && world.committed == Set::one(1) && !world.stagers(0, 1).is_empty()
        }),
        ("a row that is only locked stays so in the next term", |_, world| {
            survives(world) && world.committed == Set(0b11)
        }),
    ],
    ..FAILOVER
};

fn survives(world: &World) -> bool {
    world.slots[0].managers[1].survivors.is_some_and(|survivors| survivors.has(0))
}

#[test]
fn no_update_is_lost_in_a_failover() {
    holds(FAILOVER);
}

#[test]
fn a_recovery_that_a_failover_cuts_short_has_one_outcome() {
    holds(RECOVERY);
}

#[test]
fn increments_share_a_lock_and_all_count() {
    holds(COUNTER);
}

#[test]
fn a_row_that_is_only_locked_has_no_rival() {
    holds(LOCK_ONLY);
}

needed! {
    a_stage_under_an_old_term_is_caught: FAILOVER, RefuseOldTerms => NO_LOST_UPDATE;
    a_term_that_a_restart_forgets_is_caught: FAILOVER, DurableTerm => NO_LOST_UPDATE;
    a_lock_before_the_opening_is_stored_is_caught: FAILOVER, OpenOnQuorum => NO_LOST_UPDATE;
    a_recovery_that_ignores_the_opening_is_caught: FAILOVER, OpeningVotesNo => NO_LOST_UPDATE;
    an_opening_that_leaves_out_a_commit_is_caught: RECOVERY, OpeningListsCommits => ONE_OUTCOME;
    a_survivor_without_its_locks_is_caught: FAILOVER, SurvivorsKeepLocks => NO_LOST_UPDATE;
    a_verdict_that_is_not_stored_is_caught: RECOVERY, VerdictOnQuorum => ONE_OUTCOME;
    a_yes_that_beats_a_later_no_is_caught: RECOVERY, HighestVote => ONE_OUTCOME;
    a_lock_freed_on_suspicion_is_caught: FAILOVER, LocksOutliveSuspicion => NO_LOST_UPDATE;
    a_vote_before_the_lock_is_granted_is_caught: FAILOVER, LockBeforeStage => NO_LOST_UPDATE;
    a_locked_row_that_is_not_staged_is_caught: LOCK_ONLY, StageLockOnly => NO_RIVAL;
    an_increment_beside_an_update_is_caught: COUNTER, SharedExcludesExclusive => NO_LOST_UPDATE;
    a_read_past_a_staged_write_is_caught: FAILOVER, ReadWaitsForStaged => NO_LOST_UPDATE;
    a_stamp_from_the_clock_alone_is_caught: COUNTER, StampAboveRead => NO_LOST_UPDATE;
}

mod long {
    use super::*;

    #[test]
    fn no_update_is_lost_when_both_rivals_need_recovery_in_one_term() {
        holds(Scenario {
            programs: const { &[Program::of(&[Update]); 2] },
            terms: &[&[Old]],
            hears_singly: true,
            histories: &[("recovery commits both", |_, world| {
                let by_recovery = |txn| !Old.is_quorum(world.stagers(txn, 0));
                world.committed == Set(0b11) && by_recovery(0) && by_recovery(1)
            })],
            ..FAILOVER
        });
    }

    #[test]
    fn no_update_is_lost_when_managers_hear_replicas_one_by_one() {
        holds(Scenario { hears_singly: true, ..FAILOVER });
    }

    #[test]
    fn a_recovery_has_one_outcome_through_two_failovers() {
        holds(Scenario { terms: &[&[Old, Old, Old]], hears_singly: false, ..RECOVERY });
    }
}
