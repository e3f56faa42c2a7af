//! Atomic commit in one round, recovery without the coordinator, and the purging of outcomes.
//!
//! This is Paxos Commit (Gray and Lamport), with one instance for each transaction and slot. Its
//! acceptors are the slot's replicas. A quorum is a majority of them.
//!
//! # State
//!
//! | Where | What | Kept |
//! |---|---|---|
//! | Replica, for a slot | The highest term that it has admitted, and the last opening (`locks.rs`) | On disk |
//! | Replica, for a transaction | The manifest, the batches, its last vote, and whether it is fenced. Later, only the outcome | On disk |
//! | Manager | The locks, and the verdicts that it has proposed | In memory |
//! | Coordinator | The write set, each lock's term, and the acknowledgements | In memory |
//!
//! A replica flushes before it answers. The *manifest* has the transaction's id, the watermark's round
//! in which its commit began, and for each slot its locks' term and its number of batches.
//!
//! # Messages
//!
//! A replica admits a message of a term only if it has admitted none of a later term. Once it knows
//! a transaction's outcome, it answers every message about it with that.
//!
//! | Message | From | The replica |
//! |---|---|---|
//! | `Stage`: manifest, one batch of stamped writes and of keys that are only locked | Coordinator | Unless it is fenced, stores the batch. With the last one it votes yes, at the ballot (term, 0) |
//! | `Fence`: term, id | Manager | Becomes fenced, and reports its vote and its last opening |
//! | `Verdict`: term, id, no or yes with the batches | Manager | Votes so at (term, 1), and becomes fenced |
//! | `Outcome`: id, commit or abort | Anybody who knows | Merges the batches if it commits, drops them, and keeps the outcome, all in one local transaction |
//!
//! # Rules
//!
//! **Commit.** A slot's answer is *chosen* once a quorum has voted for it at one ballot. The outcome
//! is commit if every slot in the manifest chose yes, and abort if any chose no. So the coordinator
//! stamps its writes, stages them everywhere at once, and can answer its client after that one round.
//! It writes nothing of its own. The outcome rides on later batches, and replicas may apply outcomes
//! in any order, since writes merge by stamp.
//!
//! **Recovery.** Whoever has waited too long asks the manager of each slot in the manifest for its
//! answer. That may be a replica, a reader, a manager, or the coordinator after a refusal. The manager
//! fences a quorum, proposes the highest vote that it heard or else no, and answers once a quorum has
//! stored that verdict. It proposes one verdict for a transaction in its term, so managers never duel
//! within a term. The coordinator reports an abort as `40001`, and no answer in time as `40003`.
//!
//! **Purging.** An outcome is a tombstone, under the rule for those. Whoever has it owes it to every
//! replica of every slot in the manifest, with the writes for one that lacks them, as the outbox owes
//! a hint. It goes two rounds after all had it. A message carries the round in which its commit or its
//! recovery began, and is refused two rounds later. Ids that count up on each node let a replica store
//! outcomes as ranges, which matters while a node that is away stops the rounds.
//!
//! # Safeguards
//!
//! | Safeguard | Without it |
//! |---|---|
//! | `AllParts`: a replica votes only with all of its batches | The coordinator dies between two, and the first commits |
//! | `AllSlots`: a commit takes every slot's yes | Half of a transfer commits |
//! | `NoAbortAlone`: once it has staged, a coordinator aborts only on a chosen no | It times out and reports a rollback, and its messages then arrive and commit |
//! | `Fence`, `DurableFence`: a fenced replica refuses `Stage`, also after a restart | Recovery finds nothing and aborts, while a late `Stage` completes the coordinator's quorum |
//! | `YesCarriesWrites`: a verdict of yes brings the batches | What one replica had commits, and a quorum without it misses the write |
//! | `PurgeWhenAllKnow` | A replica returns with the transaction staged, and recovery decides it anew |
//! | `RefuseOldRounds` | A late `Stage` revives a transaction whose abort was purged |
//! | `KeepAbortsWithoutRound`: an abort that came with no manifest stays until its term is over | A transaction is aborted while it only holds locks. It begins its commit after the purge, in a round that is new |

use crate::check::{holds, needed};
use crate::search::{ONE_OUTCOME, WHOLE};
use crate::sets::Placement::Old;
use crate::world::Safeguard::*;
use crate::world::Use::Update;
use crate::world::{Program, Scenario};

const TRANSFER: Scenario = Scenario {
    programs: &[Program::of(&[Update, Update])],
    terms: &[&[Old], &[Old]],
    hears_singly: false,
    purges: true,
    histories: &[
        ("the coordinator commits in one round", |_, world| {
            let has_no_verdict = |slot: usize| world.slots[slot].managers[0].verdicts[0].is_none();
            world.committed.has(0) && has_no_verdict(0) && has_no_verdict(1)
        }),
        ("recovery commits what one replica of each slot had", |_, world| {
            world.committed.has(0) && (0..2).all(|slot| world.stagers(0, slot).each().count() == 1)
        }),
        ("what is staged in all of one slot, and not in the other, aborts", |_, world| {
            world.aborted.has(0) && world.stagers(0, 0) == Old.replicas()
        }),
        ("a commit is purged", |_, world| world.txns[0].is_purged && world.committed.has(0)),
        ("an abort is purged", |_, world| world.txns[0].is_purged && world.aborted.has(0)),
    ],
    without: None,
};

const TWO_BATCHES: Scenario = Scenario {
    programs: &[Program { parts: 2, ..Program::of(&[Update]) }],
    terms: &[&[Old]],
    hears_singly: true,
    purges: true,
    histories: &[(
        "the coordinator dies between two batches, and nothing is written",
        |_, world| {
            let with_first = world.slots[0].nodes(|replica| replica.entries[0].parts.0 == 1);
            world.aborted.has(0) && with_first == Old.replicas()
        },
    )],
    without: None,
};

#[test]
fn a_transfer_commits_whole_or_not_at_all() {
    holds(TRANSFER);
}

#[test]
fn a_transaction_of_two_batches_commits_whole_or_not_at_all() {
    holds(TWO_BATCHES);
}

needed! {
    a_vote_before_the_last_batch_is_caught: TWO_BATCHES, AllParts => WHOLE;
    a_commit_on_one_slots_word_is_caught: TRANSFER, AllSlots => ONE_OUTCOME;
    a_coordinator_that_aborts_alone_is_caught: TRANSFER, NoAbortAlone => ONE_OUTCOME;
    a_stage_past_the_fence_is_caught: TWO_BATCHES, Fence => ONE_OUTCOME;
    a_fence_that_a_restart_forgets_is_caught: TWO_BATCHES, DurableFence => ONE_OUTCOME;
    a_yes_without_the_writes_is_caught: TWO_BATCHES, YesCarriesWrites => WHOLE;
    a_purge_while_a_replica_is_away_is_caught: TWO_BATCHES, PurgeWhenAllKnow => ONE_OUTCOME;
    a_stage_after_the_purge_is_caught: TWO_BATCHES, RefuseOldRounds => ONE_OUTCOME;
    a_commit_that_begins_after_the_purge_is_caught: TWO_BATCHES, KeepAbortsWithoutRound => ONE_OUTCOME;
}

mod long {
    use super::*;

    #[test]
    fn a_transfer_is_whole_when_managers_hear_replicas_one_by_one() {
        holds(Scenario { hears_singly: true, ..TRANSFER });
    }

    #[test]
    fn a_transfer_is_whole_through_a_failover() {
        holds(Scenario { terms: &[&[Old, Old], &[Old]], ..TRANSFER });
    }
}
