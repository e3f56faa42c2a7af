//! Row locks, terms and failover. `commit.rs` has the other steps.
//!
//! | Step | In the product | What happens |
//! |---|---|---|
//! | `Lock` | `coordinator::locks`, `transport::lock_table` | A term's manager grants the lock. The holder reads the row from a quorum, once that has no mark on it, and stamps its write above what it read |
//! | `LookUp` | `coordinator::terms::latest` | A transaction with no lock seals with a term that may not be open yet |
//! | `Claim` | `coordinator::terms`, `replica::voting` | The replica promises the term, and flushes. It reports its last opening, its votes of yes, and the commits that it voted for and has not confirmed |
//! | `Open` | The same | It stores the opening, which lists those as the *survivors*, unless the last opening overrode them |
//!
//! The claim is Paxos's first phase for all transactions of earlier terms at once. The opening is a vote
//! of no on all but the survivors. A commit is *confirmed* once a quorum has its decision on disk, since
//! every recovery then hears that. A manager frees a lock once its holder is decided.
//!
//! # Safeguards
//!
//! | Safeguard | Without it |
//! |---|---|
//! | `RefuseOldTerms`, `DurableTerm`: a replica refuses an earlier term's seal, also after a restart | A lock from a manager that was frozen commits beside its successor's |
//! | `OpenOnQuorum`: no lock before a quorum has the opening | A rival commits, and a claim that hears no opening revives what one replica had staged |
//! | `OpeningVotesNo` | The same, with the opening stored but not heeded |
//! | `RecoverInOpenedTerm` | A recovery commits under a term whose opening then leaves the transaction out |
//! | `OpeningListsCommits`, `LastVoteIsListed` | One replica has merged a commit and reports no vote. The opening leaves it out, and the others abort it |
//! | `ConfirmOnDisk`, `ClaimFlushes` | The same, after a crash has undone a decision that the confirmation counted |
//! | `SurvivorsKeepLocks` | A rival reads from the replicas that lack a survivor, which then commits |
//! | `VerdictOnQuorum`: an answer waits until a quorum has the verdict | The next recovery hears other replicas, and answers otherwise |
//! | `HighestVote`: a later no beats an earlier yes | The next recovery revives a transaction that has aborted |
//! | `CoordinatorRanksLowest`, whatever the term of its seal | A yes under a new term beats the no that a recovery of the last term had chosen |
//! | `SealTermCounts`: an opening spares all that is sealed with its term | A recovery of the last term repeats a yes, and so exposes it to the opening |
//! | `LocksOutliveSuspicion`: no lock is freed on a time-out, or by a restart within a term | The silent coordinator's `Stage` arrives after its rival's |
//! | `LockBeforeStage`: no replica votes for a transaction that may not get its lock | It is refused the lock, and recovery finds its votes and commits it |
//! | `StageLockOnly`: a set with only locks votes too | `FOR UPDATE` on x, the lock is lost, x changes, and the write to y commits |
//! | `SharedExcludesExclusive` | An `UPDATE` overwrites an increment that it did not see |
//! | `ReadWaitsForMarks`, which a replica has only once it has voted yes | The read misses the last holder's commit, which is not merged yet |
//! | `StampAboveRead` | A slow clock makes the later write lose the merge |

use crate::check::{holds, needed};
use crate::search::{NO_LOST_UPDATE, NO_RIVAL, ONE_OUTCOME};
use crate::sets::Placement::Old;
use crate::sets::Set;
use crate::world::Safeguard::*;
use crate::world::Use::{Add, Insert, Lock, Update};
use crate::world::{Program, Scenario, World};

const FAILOVER: Scenario = Scenario {
    programs: &[Program::of(&[Update]), Program::swift(&[Update])],
    terms: &[2],
    recoveries: &[0, 1],
    hears_singly: false,
    crashes: false,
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
    histories: &[("recoveries in two terms propose different verdicts", |_, world| {
        world.groups[0].has_proposed(0, true) && world.groups[0].has_proposed(0, false)
    })],
    ..FAILOVER
};

/// Nothing recovers before the second failover, which may not hear of the first.
const TWO_FAILOVERS: Scenario = Scenario {
    terms: &[3],
    recoveries: &[2],
    histories: &[("a transaction outlives two managers", |_, world| {
        let managers = &world.groups[0].managers[1..];
        world.committed.has(0) && managers.iter().all(|it| it.survivors == Some(Set::one(0)))
    })],
    ..FAILOVER
};

const NO_LOCKS: Scenario = Scenario {
    programs: &[Program::of(&[Insert])],
    purges: false,
    histories: &[("a transaction commits under a term that is never opened", |_, world| {
        let is_claimed_only = world.groups[0].managers[1].survivors.is_none();
        world.committed.has(0) && world.term(0, 0) == Some(1) && is_claimed_only
    })],
    ..RECOVERY
};

const CONFIRMATION: Scenario = Scenario {
    programs: &[Program::of(&[Update])],
    recoveries: &[1],
    crashes: true,
    histories: &[
        ("an opening leaves out a commit that is confirmed", |_, world| {
            let survivors = world.groups[0].managers[1].survivors;
            world.committed.has(0) && world.term(0, 0) == Some(0) && survivors == Some(Set::EMPTY)
        }),
        ("an opening lists a commit", |_, world| world.committed.has(0) && survives(world)),
    ],
    ..FAILOVER
};

const LAST_VOTE: Scenario = Scenario {
    programs: &[Program::voting_last(&[Update]), Program::swift(&[Update])],
    recoveries: &[1],
    histories: &[("a rival in the next term follows the last vote", |_, world| {
        let home = world.groups[0].nodes(|replica| replica.is_home);
        let terms = (world.term(0, 0), world.term(1, 0));
        world.stagers(0, 0).covers(home)
            && world.committed == Set(0b11)
            && terms == (Some(0), Some(1))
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
    terms: &[2, 1],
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
    world.groups[0].managers[1].survivors.is_some_and(|survivors| survivors.has(0))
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
fn no_update_is_lost_in_two_failovers() {
    holds(TWO_FAILOVERS);
}

#[test]
fn a_transaction_with_no_locks_has_one_outcome_in_a_failover() {
    holds(NO_LOCKS);
}

#[test]
fn a_commit_stands_when_crashes_undo_the_news_of_it() {
    holds(CONFIRMATION);
}

#[test]
fn no_update_is_lost_when_the_coordinator_votes_last() {
    holds(LAST_VOTE);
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
    a_lock_before_the_opening_is_stored_is_caught: TWO_FAILOVERS, OpenOnQuorum => NO_LOST_UPDATE;
    a_recovery_that_ignores_the_opening_is_caught: FAILOVER, OpeningVotesNo => NO_LOST_UPDATE;
    an_opening_that_leaves_out_a_commit_is_caught: RECOVERY, OpeningListsCommits => ONE_OUTCOME;
    a_recovery_before_the_opening_is_caught: FAILOVER, RecoverInOpenedTerm => NO_LOST_UPDATE;
    a_last_vote_that_no_claim_hears_of_is_caught: LAST_VOTE, LastVoteIsListed => ONE_OUTCOME;
    a_last_vote_under_an_old_term_is_caught: LAST_VOTE, LastVoteIsChecked => NO_LOST_UPDATE;
    a_confirmation_from_memory_is_caught: CONFIRMATION, ConfirmOnDisk => ONE_OUTCOME;
    a_claim_that_does_not_flush_is_caught: CONFIRMATION, ClaimFlushes => ONE_OUTCOME;
    a_coordinators_vote_that_ranks_by_its_term_is_caught: NO_LOCKS, CoordinatorRanksLowest => ONE_OUTCOME;
    an_opening_that_overrides_its_own_term_is_caught: NO_LOCKS, SealTermCounts => ONE_OUTCOME;
    a_survivor_without_its_locks_is_caught: FAILOVER, SurvivorsKeepLocks => NO_LOST_UPDATE;
    a_verdict_that_is_not_stored_is_caught: RECOVERY, VerdictOnQuorum => ONE_OUTCOME;
    a_yes_that_beats_a_later_no_is_caught: RECOVERY, HighestVote => ONE_OUTCOME;
    a_lock_freed_on_suspicion_is_caught: FAILOVER, LocksOutliveSuspicion => NO_LOST_UPDATE;
    a_vote_before_the_lock_is_granted_is_caught: FAILOVER, LockBeforeStage => NO_LOST_UPDATE;
    a_locked_row_that_is_not_staged_is_caught: LOCK_ONLY, StageLockOnly => NO_RIVAL;
    an_increment_beside_an_update_is_caught: COUNTER, SharedExcludesExclusive => NO_LOST_UPDATE;
    a_read_past_a_staged_write_is_caught: FAILOVER, ReadWaitsForMarks => NO_LOST_UPDATE;
    a_stamp_from_the_clock_alone_is_caught: COUNTER, StampAboveRead => NO_LOST_UPDATE;
}

mod long {
    use super::*;

    #[test]
    fn no_update_is_lost_when_both_rivals_need_recovery_in_one_term() {
        holds(Scenario {
            programs: const { &[Program::of(&[Update]); 2] },
            terms: &[1],
            recoveries: &[0],
            hears_singly: true,
            histories: &[("recovery commits both", |_, world| {
                let by_recovery = |txn| !Old.is_quorum(world.stagers(txn, 0));
                world.committed == Set(0b11) && by_recovery(0) && by_recovery(1)
            })],
            ..FAILOVER
        });
    }

    #[test]
    fn no_update_is_lost_when_claims_hear_replicas_one_by_one() {
        holds(Scenario { hears_singly: true, ..FAILOVER });
    }

    #[test]
    fn a_recovery_has_one_outcome_through_two_failovers() {
        holds(Scenario { terms: &[3], recoveries: &[0, 1, 2], hears_singly: false, ..RECOVERY });
    }
}
