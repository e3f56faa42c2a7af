//! A user's `COMMIT`, as the server runs it.

use std::cell::Cell;
use std::iter;

use ring_core::cluster::change::ChangeKind;
use ring_core::cluster::error::Error;
use ring_core::cluster::quorum::Level;
use ring_core::coordinator;
use ring_core::ports::host::Host;

use super::row_locks::RowLocks;
use super::transaction::Transaction;
use crate::checks;
use crate::faults::crash_point;
use crate::history::{CoveragePoint, Fate, Promise, Tick, Write};
use crate::users::statements::Session;
use crate::world::plan::{Sabotage, TIMEOUT};

/// A commit in progress. It enters the history when dropped, so that one cut short by a crash is
/// recorded too.
struct Commit<'a> {
    session: Session<'a>,
    began: Tick,
    /// For a commit that may stage its writes, the epoch at which it began.
    staged_from: Option<u64>,
    exposed: Cell<bool>,
    is_committed: bool,
    failure: String,
}

pub async fn commit(mut session: Session<'_>) {
    if session.set.borrow().is_empty() && session.locks.core.is_empty() {
        return;
    }
    let (host, world, began) = (session.host, session.world(), session.tick());
    let mut set = session.set.take();
    let mut locks = std::mem::replace(&mut session.locks, RowLocks::new(&host.server));
    let failure = "the node crashed".into();
    let may_stage =
        host.cluster().has_locks() && (!locks.core.is_empty() || set.records().nth(1).is_some());
    let staged_from = may_stage.then(|| host.cluster().epoch);
    let mut commit =
        Commit { session, began, staged_from, exposed: false.into(), is_committed: false, failure };
    let transaction = Transaction::begin(&host.server);
    let round = host.cluster().watermark.round;
    let is_unaware_of_join =
        host.cluster().joiner().is_none() && world.latest().is_some_and(|it| it.joiner().is_some());
    if set.has_read_before(round) {
        world.history().count(CoveragePoint::TransactionAcrossRounds);
    }

    let is_cancelled = world.fault(world.plan.commit_faults);
    let patience = if is_cancelled { world.rng.millis(0..10) } else { TIMEOUT * 60 };
    let sending =
        coordinator::commit::commit(host, &transaction, &mut set, &mut locks.core, &commit.exposed);
    let sending = host.committing(sending);
    let after_commit = match world.executor.before(host.now() + patience, sending).await {
        Some(Ok(after_commit)) => after_commit,
        Some(Err(error)) => {
            assert_eq!(matches!(error, Error::InDoubt(_)), commit.exposed.get(), "{error}");
            match &error {
                Error::OutboxFull => world.history().count(CoveragePoint::OutboxFull),
                Error::NoDocument { collection, id } => {
                    world.history().count(CoveragePoint::PatchOfPurgedRefused);
                    commit.session.observe_refusal(collection, *id, began);
                }
                _ => {}
            }
            commit.failure = error.to_string();
            return;
        }
        None => {
            assert!(is_cancelled, "a commit hangs");
            commit.failure = "cancelled".into();
            return;
        }
    };
    host.failpoint("own-commit").await;
    if let Err(failure) = transaction.commit().await {
        commit.failure = failure.to_string();
        return;
    }
    commit.is_committed = true;
    if host.cluster().watermark.round > round {
        world.history().count(CoveragePoint::CommitAcrossRounds);
    }
    let cluster = host.cluster();
    let is_leaving = cluster
        .change
        .as_ref()
        .is_some_and(|it| it.kind == ChangeKind::Leave(cluster.me) && it.target.is_some());
    let is_local = set.records().flat_map(|it| it.levels.each()).any(|it| it == Level::LocalQuorum)
        && world.plan.dcs > 1;
    let coverage_points = [
        (is_unaware_of_join, CoveragePoint::WriteUnawareOfJoin),
        (is_leaving, CoveragePoint::CommitWhileLeaving),
        (is_local, CoveragePoint::CommitAtLocalLevel),
    ];
    coverage_points
        .into_iter()
        .filter(|(is_so, _)| *is_so)
        .for_each(|(_, coverage_point)| world.history().count(coverage_point));
    drop(commit);
    crash_point(&host.server).await;
    after_commit.send(host);
    locks.end(true);
}

impl Drop for Commit<'_> {
    fn drop(&mut self) {
        let (server, world) = (&self.session.host.server, self.session.world());
        let is_exposed = self.exposed.get();
        let (fate, coverage_point) = if self.is_committed {
            self.failure.clear();
            (Fate::Acknowledged(self.session.tick()), CoveragePoint::AcknowledgedCommit)
        } else if is_exposed && !world.is_sabotaged(Sabotage::DoubtIsReportedAsRefusal) {
            server.doubts.update(|doubts| doubts + 1);
            (Fate::InDoubt, CoveragePoint::CommitInDoubt)
        } else {
            (Fate::Refused, CoveragePoint::RefusedCommit)
        };
        world.history().count(coverage_point);

        // A commit stamps each document once, in the order of collection and key. If it did
        // otherwise, versions would be put down to the wrong writes and the checks would fail.
        let stamps = self.session.host.stamps.take();
        let intents = std::mem::take(&mut self.session.intents);
        if self.is_committed && stamps.len() != intents.len() {
            let what = format!("{} writes were committed for {intents:?}", stamps.len());
            world.broke(Promise::Atomicity, None, what);
        }
        for (stamp, (id, intent)) in iter::zip(stamps, intents) {
            let (effect, statements) = (&intent.effect, &intent.statements);
            let (time, failure) = (stamp.time, &self.failure);
            let what = format!("{effect:?} {statements:?} at {time}: {fate:?} {failure}");
            world.note(server.index, Some(id), what);
            let write = Write { intent, version: stamp.into(), commit_began: self.began, fate };
            if self.is_committed {
                checks::disks::acknowledged(
                    world,
                    &server.node().cluster(),
                    id,
                    &write,
                    self.staged_from,
                );
            }
            if !world.history().of(id).purged.is_empty() {
                world.history().count(CoveragePoint::WriteAfterPurge);
            }
            world.history().of(id).writes.push(write);
        }
    }
}
