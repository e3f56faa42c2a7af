//! Atomic commit in one round, recovery without the coordinator, and the purging of records.
//!
//! This is Paxos Commit (Gray and Lamport), with one instance for each transaction and replica set.
//!
//! | Step | In the product | The replica |
//! |---|---|---|
//! | `Stage` | `replica::staging::stage` | Stores a part. With the seal and all parts it votes yes, unless it is fenced or has promised a later term |
//! | `LastVote` | `replica::staging::cast_last_vote` | On the coordinator's node: votes, decides and merges at once |
//! | `Fence` | `coordinator::recovery`, `replica::voting` | Stores the opening, refuses the coordinator and lower ballots from now on, and shows its vote |
//! | `Verdict` | The same | Votes as told: the highest vote that the fence heard, or else no. A yes brings the parts |
//! | `Learn` | `replica::staging::learn` | Merges or drops the parts, and keeps only the decision |
//! | `Purge` | `replica::voting` | Forgets the record, some rounds of the GC watermark later |
//!
//! A set's answer is *chosen* once a quorum has voted for it at one ballot. The decision is commit if
//! every set in the manifest chose yes, and abort if any of those chose no.
//!
//! # Safeguards
//!
//! | Safeguard | Without it |
//! |---|---|
//! | `AllParts`: a replica votes only with all of its parts | The coordinator dies between two, and the first commits |
//! | `AllSets`: a commit takes every set's yes | Half of a transfer commits |
//! | `NoAbortAlone`: once it has sealed, a coordinator aborts only on a chosen no | It times out and reports a rollback, and its messages then arrive and commit |
//! | `Fence`, `DurableFence`: a fenced replica refuses a seal, also after a restart | Recovery finds nothing and aborts, while a late `Stage` completes the coordinator's quorum |
//! | `RefuseLowBallots` | Two recoveries in one term each have their verdict chosen |
//! | `YesCarriesWrites` | What one replica had commits, and a quorum without it misses the write |
//! | `AbortOnlyInManifest` | A manager frees a lock that was rolled back, and aborts what commits in other sets |
//! | `LastVoteIsLast` | The coordinator merges what no other replica has |
//! | `LastVoteIsChecked`: it is refused as any other vote is | The coordinator commits what a recovery has aborted |
//! | `RoundsWaitForStaged` | A replica returns with the transaction staged, and recovery decides it anew |
//! | `RefuseOldRounds` | A late `Stage` revives a transaction whose abort was purged |
//! | `KeepFencesWhileOpen`: a record with no round stays until the transaction has ended | It is aborted while it only holds locks, and begins its commit after the purge, in a round that is new |

use crate::check::{holds, needed};
use crate::search::{ONE_OUTCOME, WHOLE};
use crate::sets::Placement::Old;
use crate::world::Safeguard::*;
use crate::world::Use::{Undone, Update};
use crate::world::{Program, Scenario};

const TRANSFER: Scenario = Scenario {
    programs: &[Program::of(&[Update, Update])],
    terms: &[1, 1],
    recoveries: &[0],
    hears_singly: false,
    crashes: false,
    purges: true,
    histories: &[
        ("the coordinator commits in one round", |_, world| {
            let has_no_verdict =
                |group: usize| world.groups[group].recoveries[0][0].verdict.is_none();
            world.committed.has(0)
                && !world.txns[0].is_purged
                && has_no_verdict(0)
                && has_no_verdict(1)
        }),
        ("recovery commits what one replica of each set had", |_, world| {
            world.committed.has(0)
                && (0..2).all(|group| world.stagers(0, group).each().count() == 1)
        }),
        ("what is staged in all of one set, and not in the other, aborts", |_, world| {
            world.aborted.has(0) && world.stagers(0, 0) == Old.replicas()
        }),
        ("a commit is purged", |_, world| world.txns[0].is_purged && world.committed.has(0)),
        ("an abort is purged", |_, world| world.txns[0].is_purged && world.aborted.has(0)),
    ],
    without: None,
};

const TWO_BATCHES: Scenario = Scenario {
    programs: &[Program { parts: 2, ..Program::of(&[Update]) }],
    terms: &[1],
    hears_singly: true,
    histories: &[(
        "the coordinator dies between two batches, and nothing is written",
        |_, world| {
            let with_first = world.groups[0].nodes(|replica| replica.records[0].parts.0 == 1);
            world.aborted.has(0) && with_first == Old.replicas()
        },
    )],
    ..TRANSFER
};

const DUEL: Scenario = Scenario {
    programs: &[Program::of(&[Update])],
    recoveries: &[0, 0],
    histories: &[("two recoveries in one term propose different verdicts", |_, world| {
        world.groups[0].has_proposed(0, true) && world.groups[0].has_proposed(0, false)
    })],
    ..TWO_BATCHES
};

const LAST_VOTE: Scenario = Scenario {
    programs: &[Program::voting_last(&[Update, Update])],
    purges: false,
    histories: &[
        ("the coordinator and one other replica commit", |_, world| {
            let home = world.groups[0].nodes(|replica| replica.is_home);
            world.stagers(0, 0).covers(home) && world.stagers(0, 0).each().count() == 2
        }),
        ("recovery commits what the coordinator never voted for", |_, world| {
            world.committed.has(0) && world.stagers(0, 0).each().count() == 1
        }),
    ],
    ..TRANSFER
};

const SAVEPOINT: Scenario = Scenario {
    programs: &[Program::of(&[Update, Undone])],
    histories: &[("a transaction commits after a no outside its manifest", |model, world| {
        world.committed.has(0) && model.is_chosen(world, 0, 1, false)
    })],
    ..LAST_VOTE
};

#[test]
fn a_transfer_commits_whole_or_not_at_all() {
    holds(TRANSFER);
}

#[test]
fn a_transaction_of_two_batches_commits_whole_or_not_at_all() {
    holds(TWO_BATCHES);
}

#[test]
fn recoveries_that_duel_have_one_outcome() {
    holds(DUEL);
}

#[test]
fn a_transfer_is_whole_when_its_coordinator_votes_last() {
    holds(LAST_VOTE);
}

#[test]
fn a_no_outside_the_manifest_decides_nothing() {
    holds(SAVEPOINT);
}

needed! {
    a_vote_before_the_last_batch_is_caught: TWO_BATCHES, AllParts => WHOLE;
    a_commit_on_one_sets_word_is_caught: TRANSFER, AllSets => ONE_OUTCOME;
    a_coordinator_that_aborts_alone_is_caught: TRANSFER, NoAbortAlone => ONE_OUTCOME;
    a_stage_past_the_fence_is_caught: TWO_BATCHES, Fence => ONE_OUTCOME;
    a_fence_that_a_restart_forgets_is_caught: TWO_BATCHES, DurableFence => ONE_OUTCOME;
    a_verdict_past_a_higher_fence_is_caught: DUEL, RefuseLowBallots => ONE_OUTCOME;
    a_yes_without_the_writes_is_caught: TWO_BATCHES, YesCarriesWrites => WHOLE;
    an_abort_from_outside_the_manifest_is_caught: SAVEPOINT, AbortOnlyInManifest => ONE_OUTCOME;
    a_last_vote_before_the_others_is_caught: LAST_VOTE, LastVoteIsLast => WHOLE;
    a_last_vote_past_the_fence_is_caught: LAST_VOTE, LastVoteIsChecked => ONE_OUTCOME;
    a_purge_while_a_replica_is_away_is_caught: TWO_BATCHES, RoundsWaitForStaged => ONE_OUTCOME;
    a_stage_after_the_purge_is_caught: TWO_BATCHES, RefuseOldRounds => ONE_OUTCOME;
    a_commit_that_begins_after_the_purge_is_caught: TWO_BATCHES, KeepFencesWhileOpen => ONE_OUTCOME;
}

mod long {
    use super::*;

    #[test]
    fn a_transfer_is_whole_when_recoveries_hear_replicas_one_by_one() {
        holds(Scenario { hears_singly: true, ..TRANSFER });
    }

    #[test]
    fn a_transfer_is_whole_through_a_failover() {
        holds(Scenario { terms: &[2, 1], recoveries: &[0, 1], ..TRANSFER });
    }
}
