//! A whole cluster in one thread, in virtual time, running the real core under faults.
//!
//! A seed decides everything in a run, so a failure comes back with:
//!
//! ```text
//! PG_RING_SIM_FIRST_SEED=<seed> PG_RING_SIM_SEEDS=1 cargo test -p ring-core --test simulator promises
//! ```
//!
//! - `server`, `link`, `transaction`, `disk`, `indexes` and `commit` stand in for the extension.
//! - `network`, `faults` and `losses` are what goes wrong, as often as the seed's `plan` says.
//! - `client`, `statements`, `operator`, `mover` and `caretaker` are the users. They and `background` fill
//!   the `history`, in which documents are `fields`.
//! - `scenario` is the course of a run, and `checks` judges it. `scripts` and `moves` are
//!   runs with a set course.
//! - `counters` and `contests` are runs for operations and for `put_if`, under the same faults. They
//!   make their own `calls`, judge their own histories, and play scripts as a `rehearsal`.
//! - A `suite` plays one kind of run with many seeds.

mod background;
mod calls;
mod caretaker;
mod checks;
mod client;
mod commit;
mod contests;
mod counters;
mod dice;
mod disk;
mod executor;
mod faults;
mod fields;
mod history;
mod indexes;
mod link;
mod losses;
mod mover;
mod moves;
mod network;
mod operator;
mod plan;
mod rehearsal;
mod scenario;
mod scripts;
mod server;
mod statements;
mod suite;
mod transaction;
mod world;

use history::{Feat, Promise};
use plan::Sabotage;
use suite::Suite;

const SUITE: Suite =
    Suite { scenario: scenario::run, default_seeds: 300, seeds_for_every_feat: 200, likely_seed };

#[test]
fn the_promises_hold_under_faults() {
    if let Some(feats) = SUITE.assert_keeps_promises() {
        assert_eq!(feats.len(), Feat::COUNT, "some things never happened");
    }
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    let timeline = |seed| SUITE.run(seed, None).history.take().timeline;
    for seed in 0..10 {
        assert!(timeline(seed) == timeline(seed), "seed {seed} gave two histories");
    }
    assert!(timeline(0) != timeline(1));
}

fn likely_seed(sabotage: Sabotage) -> Option<u64> {
    match sabotage {
        Sabotage::GraceIsSkipped => Some(28),
        Sabotage::MovesCopyNothing => Some(26),
        Sabotage::StampsIgnoreTheHorizon => Some(93),
        Sabotage::NoPurgeFence => Some(55),
        Sabotage::RemovalsAreFinal => Some(68),
        _ => None,
    }
}

#[track_caller]
fn assert_caught(sabotage: Sabotage, promises: &[Promise]) {
    SUITE.assert_caught(sabotage, promises);
}

#[test]
fn a_disk_that_loses_acknowledged_writes_is_caught() {
    assert_caught(Sabotage::CrashLosesCopies, &[Promise::Durability, Promise::Completeness]);
}

#[test]
fn a_disk_that_loses_votes_is_caught() {
    assert_caught(Sabotage::VotesAreNotSaved, &[Promise::OneStatePerEpoch]);
}

#[test]
fn a_keeper_that_mends_nothing_is_caught() {
    assert_caught(
        Sabotage::NoHintsAndNoRepair,
        &[Promise::Convergence, Promise::SyncMeansDelivered],
    );
}

#[test]
fn level_one_passed_off_as_quorum_is_caught() {
    let promises = [Promise::Durability, Promise::FreshReads, Promise::LaterWriteWins];
    assert_caught(Sabotage::QuorumMeansOne, &promises);
}

#[test]
fn a_savepoint_that_undoes_nothing_is_caught() {
    let promises = [Promise::Atomicity, Promise::OwnWritesAreSeen];
    assert_caught(Sabotage::RollbackToSavepointDoesNothing, &promises);
}

#[test]
fn a_refused_write_that_takes_effect_is_caught() {
    assert_caught(Sabotage::DoubtIsReportedAsRefusal, &[Promise::Atomicity]);
}

#[test]
fn a_partial_scan_is_caught() {
    assert_caught(Sabotage::RangesEndEarly, &[Promise::Completeness]);
}

#[test]
fn two_writes_with_one_version_are_caught() {
    assert_caught(Sabotage::SerialsRestartAtZero, &[Promise::UniqueVersions]);
}

#[test]
fn a_purge_without_its_fence_is_caught() {
    assert_caught(Sabotage::NoPurgeFence, &[Promise::DeletesStay]);
}

#[test]
fn a_write_stamped_below_a_purged_tombstone_is_caught() {
    assert_caught(Sabotage::StampsIgnoreTheHorizon, &[Promise::DeletesStay]);
}

#[test]
fn a_sweep_that_beats_a_users_patch_is_caught() {
    assert_caught(Sabotage::RemovalsAreFinal, &[Promise::UsersWin]);
}

#[test]
fn a_sweep_before_the_end_of_grace_is_caught() {
    assert_caught(Sabotage::GraceIsSkipped, &[Promise::SweepsAreSafe]);
}

#[test]
fn a_sweep_that_is_not_in_the_log_is_caught() {
    assert_caught(Sabotage::LogIsNotSaved, &[Promise::SweepsAreSafe]);
}

#[test]
fn a_move_that_leaves_documents_behind_is_caught() {
    assert_caught(Sabotage::MovesCopyNothing, &[Promise::Durability, Promise::Completeness]);
}

#[test]
fn a_node_that_keeps_what_it_gave_up_is_caught() {
    assert_caught(Sabotage::OldCopiesAreKept, &[Promise::Convergence]);
}

#[test]
fn a_backup_that_is_not_fenced_is_caught() {
    assert_caught(Sabotage::AnyMarkIsAccepted, &[Promise::Fencing]);
}
