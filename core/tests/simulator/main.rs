//! A whole cluster in one thread, in virtual time, running the real core under faults.
//!
//! A seed decides everything in a run, so a failure comes back with:
//!
//! ```text
//! PG_RING_SIM_FIRST_SEED=<seed> PG_RING_SIM_SEEDS=1 \
//!     cargo test --profile simulator -p ring-core --test simulator the_promises_hold
//! ```
//!
//! - `world` is the machines, virtual time, and the `plan` that the seed gives.
//! - `extension` stands in for the extension: a server's processes, tables and transactions.
//! - `faults` is what goes wrong, as often as the plan says.
//! - `users` are the clients and operators. What they ask and are told goes in the `history`.
//! - `scenario` is the course of a random run, and `checks` judges it.
//! - `scripts` are runs with a set course.
//! - `counters`, `put_if` and `transfers` are runs for operations, for `put_if` and for transactions
//!   that lock, under the same faults. They judge their own histories.
//! - `scripts::upgrades` has the runs in which machines of two releases share a cluster.
//! - A `suite` plays one kind of run with many seeds.

mod checks;
mod counters;
mod extension;
mod faults;
mod history;
mod put_if;
mod scenario;
mod scripts;
mod suite;
mod transfers;
mod users;
mod world;

use crate::extension::commit;
use crate::history::{CoveragePoint, Promise};
use crate::scripts::scripted::{self, ScriptedCluster};
use crate::suite::Suite;
use crate::users::statements::Session;
use crate::world::WallClock;
use crate::world::plan::Sabotage;
use ring_core::cluster::layout::Copies;
use ring_core::cluster::quorum::Level;

const SUITE: Suite = Suite { scenario: scenario::run, default_seeds: 300 };

#[test]
fn the_promises_hold_under_faults() {
    SUITE.assert_keeps_promises_through(CoveragePoint::OF_DOCUMENTS);
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    assert_histories_repeat(0..3);
}

mod long {
    use super::*;

    #[test]
    fn further_seeds_give_the_same_history_every_time() {
        assert_histories_repeat(3..20);
    }
}

fn assert_histories_repeat(seeds: std::ops::Range<u64>) {
    let timeline = |seed| SUITE.run(seed, None).history.take().timeline;
    let mut previous = Vec::new();
    for seed in seeds {
        let first = timeline(seed);
        assert!(first == timeline(seed), "seed {seed} gave two histories");
        assert!(first != previous, "seed {seed} changes nothing");
        previous = first;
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
fn a_maintenance_worker_that_repairs_nothing_is_caught() {
    assert_caught(
        Sabotage::NoHintsAndNoRepair,
        &[Promise::Convergence, Promise::SyncMeansDelivered],
    );
}

#[test]
fn a_drain_that_a_crash_tears_is_caught() {
    assert_caught(Sabotage::DrainsAreNotAtomic, &[Promise::OwedWritesAreKept]);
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
    let script = async |scripted: &ScriptedCluster| {
        let (world, id) = (&scripted.world, scripted.held_by(&[0]));
        let delete = async move |host| {
            let mut session = Session::begin(&host, Level::All);
            session.delete(id).await.unwrap();
            commit::commit(session).await;
        };
        world.session(0, delete).await;
        world.await_purge(scripted::A_WHILE).await;
        world.nodes[1].wall_clock.set(WallClock::Running { ahead_micros: -25_000_000 });
        assert!(scripted.put(1, Level::All, id).await);
    };
    let (sabotage, one) = (Sabotage::StampsIgnoreTheWatermark, Copies::Anywhere(1));
    scripted::assert_caught(sabotage, &[Promise::DeletesStay], 2, one, script);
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
fn a_backup_that_is_not_fenced_is_caught() {
    assert_caught(Sabotage::AnyIncarnationIsAccepted, &[Promise::Fencing]);
}

#[test]
fn a_merge_that_is_not_flushed_is_caught() {
    assert_caught(Sabotage::MergesAreNotFlushed, &[Promise::Durability]);
}

#[test]
fn a_purge_that_is_not_flushed_is_caught() {
    assert_caught(Sabotage::PurgesAreNotFlushed, &[Promise::DeletesStay]);
}

#[test]
fn a_backup_that_serves_before_it_has_checked_itself_is_caught() {
    assert_caught(Sabotage::TrustIsNotEarned, &[Promise::Fencing]);
}

#[test]
fn a_filter_that_leaves_out_a_match_is_caught() {
    assert_caught(Sabotage::FiltersMissPatches, &[Promise::Completeness]);
}
