//! Begins, follows and cancels changes of placement: a leave, a removal or a new number of copies.
//!
//! Only one change runs at a time, and a retry finds its own change instead of beginning a second.
//! The SQL functions for membership, collections and jobs call this. It only edits and watches the
//! cluster state: the first member's maintenance worker moves the documents.

use std::time::Duration;

use super::agree::change_state;
use crate::cluster::change::ChangeKind;
use crate::cluster::error::{Error, MembershipError};
use crate::cluster::layout::{Copies, Layout};
use crate::cluster::state::{Cluster, CollectionId, State};
use crate::coordinator::gather::{ask_all, ask_each, done};
use crate::coordinator::under_latest_state;
use crate::document::version::NodeId;
use crate::ports::host::{Host, TimerKind};
use crate::protocol::message::{Failure, Reply, Request};
use crate::protocol::report::MoveProgress;

const POLL: Duration = Duration::from_millis(20);
const CHECK_EVERY: Duration = Duration::from_secs(5);
/// How many timeouts [`follow`] waits for a member that is down. A change resumes once the member
/// has restarted, so a restart is worth waiting for.
const TIMEOUTS_OF_PATIENCE: u32 = 12;

/// Retries `begin` while another change is under way, and now and then reports the wait to `tell`.
/// A member that is down ends the wait, because `begin` then fails with another error.
pub async fn in_turn<T>(
    host: &impl Host,
    mut begin: impl AsyncFnMut() -> Result<T, Error>,
    tell: impl Fn(&Error),
) -> Result<T, Error> {
    let (mut tell_at, mut deadline) =
        (host.now() + host.scaled(TimerKind::Period, CHECK_EVERY), None);
    loop {
        match begin().await {
            Err(busy @ Error::ChangeUnderWay(..)) => {
                deadline = None;
                if host.now() >= tell_at {
                    tell(&busy);
                    tell_at += host.scaled(TimerKind::Period, CHECK_EVERY);
                }
            }
            // Retrying is safe: `begin` recognizes its own proposal if that was chosen after all.
            Err(error)
                if matches!(error.cause(), Error::Contended)
                    && host.now() < *deadline.get_or_insert(host.now() + host.timeout()) => {}
            result => return result,
        }
        host.sleep(5 * POLL).await;
    }
}

/// Waits until `is_over` holds for this node's state, and fails if a member stays down for too
/// long. Now and then it reports to `tell` how much the change has copied.
pub async fn follow(
    host: &impl Host,
    is_over: impl Fn(&Cluster) -> bool,
    tell: impl Fn(MoveProgress),
) -> Result<(), Error> {
    let (mut all_up_at, mut check_at) =
        (host.now(), host.now() + host.scaled(TimerKind::Period, CHECK_EVERY));
    loop {
        // Both checks use the same state. Otherwise a leave that ended between them would be
        // reported as this node's removal.
        let cluster = host.cluster();
        if is_over(&cluster) {
            return Ok(());
        }
        cluster.check_member()?;
        if host.now() >= check_at {
            match under_latest_state(host, async |cluster| check_all_up(host, cluster).await).await
            {
                Ok(()) => all_up_at = host.now(),
                Err(error) if host.now() > all_up_at + host.timeout() * TIMEOUTS_OF_PATIENCE => {
                    return Err(Error::ChangeStalled(error.with_detail()));
                }
                Err(_) => {}
            }
            progress(host).await.into_iter().for_each(&tell);
            check_at = host.now() + host.scaled(TimerKind::Period, CHECK_EVERY);
        }
        host.sleep(POLL).await;
    }
}

/// Waits up to `timeout` for a change to end. Returns whether it has ended without being cancelled.
pub async fn await_job(host: &impl Host, job: u64, timeout: Duration) -> bool {
    let deadline = host.now().saturating_add(timeout);
    let is_running = || host.cluster().change.as_ref().is_some_and(|change| change.job == job);
    while is_running() && host.now() < deadline {
        host.sleep(POLL).await;
    }
    !is_running() && host.cluster().change_of(job).is_none_or(|change| !change.is_cancelled)
}

/// The progress of the running change, if the first member, which carries it out, answers.
pub async fn progress(host: &impl Host) -> Option<MoveProgress> {
    let cluster = host.cluster();
    let job = cluster.change.as_ref()?.job;
    match ask_each(host, &cluster, &[cluster.first_member().id], &Request::Report, 50 * POLL)
        .await
        .pop()?
    {
        Ok(Reply::Report(report)) => report.moved.filter(|moved| moved.job == job),
        _ => None,
    }
}

/// Begins this node's leave, and returns the job.
pub async fn leave(host: &impl Host) -> Result<u64, Error> {
    let me = host.cluster().me;
    let kind = ChangeKind::Leave(me);
    let job = begin(host, &kind, |state| {
        if state.is_alone() {
            return Err(MembershipError::LastNode.into());
        }
        Ok(Some((format!("{} leaves", state.list(&[me])), state.layout.without(|node| node == me))))
    });
    Ok(job.await?.expect("a leave always has something to do"))
}

/// Begins to change a collection's number of copies. Returns the job, or `None` if the collection
/// has these copies already.
pub async fn set_copies(
    host: &impl Host,
    origin: CollectionId,
    copies: &Copies,
) -> Result<Option<u64>, Error> {
    begin(host, &ChangeKind::Copies(origin, copies.clone()), |state| {
        let collection = state.with_origin(origin)?;
        state.check_copies(copies)?;
        let count = match *copies == Copies::EVERYWHERE {
            true => "a copy on every node".into(),
            false => format!("{} copies", copies.total()),
        };
        let description = format!("collection \"{}\" gets {count}", collection.name);
        Ok((collection.definition.copies != *copies).then(|| (description, state.layout.clone())))
    })
    .await
}

/// Begins a change of this kind, or finds it running, and returns its job. `plan` gives the
/// change's description and target layout, or `None` if there is nothing to do.
async fn begin(
    host: &impl Host,
    kind: &ChangeKind,
    plan: impl Fn(&State) -> Result<Option<(String, Layout)>, Error>,
) -> Result<Option<u64>, Error> {
    let running = |state: &State| {
        let change =
            state.change.as_ref().filter(|change| change.kind == *kind && !change.is_cancelled);
        change.map(|change| change.job)
    };
    under_latest_state(host, async |cluster| {
        // `plan` is valid only between changes, when the members are the nodes of the layout.
        if running(cluster).is_none() && (cluster.change.is_some() || plan(cluster)?.is_some()) {
            check_all_up(host, cluster).await?;
        }
        Ok(())
    })
    .await?;
    let (mut job, mut proposed) = (None, None);
    change_state(host, |state| {
        // Our earlier proposal may have been chosen without our knowing, and may even have ended.
        let is_ours = |&job: &u64| state.change_of(job).is_some_and(|change| change.kind == *kind);
        job = running(state).or(proposed.filter(is_ours));
        if job.is_some() {
            return Ok(None);
        }
        state.check_no_change()?;
        let Some((description, target)) = plan(state)? else { return Ok(None) };
        (job, proposed) = (Some(state.epoch + 1), Some(state.epoch + 1));
        Ok(Some(state.next(|next| next.begin_change(kind.clone(), description, target))))
    })
    .await?;
    Ok(job)
}

/// Fails unless every member answers. A change cannot end without all of them, and until it ends,
/// requests need more replicas than before.
pub(super) async fn check_all_up(host: &impl Host, cluster: &Cluster) -> Result<(), Error> {
    ask_all(host, cluster, "change where documents are", &Request::Ping, done).await.map(drop)
}

/// Cancels a change. Returns false if it is too late for that.
pub async fn cancel(host: &impl Host, job: u64) -> Result<bool, Error> {
    let (mut is_cancelled, mut was_running) = (false, false);
    change_state(host, |state| {
        let change = state.change_of(job).ok_or(Error::NoJob(job))?;
        if change.target.is_none() {
            is_cancelled = was_running && change.is_cancelled;
            return Ok(None);
        }
        if change.kind == ChangeKind::Removal {
            return Err(MembershipError::RemovalIsFinal.into());
        }
        (is_cancelled, was_running) = (true, true);
        Ok(Some(state.next(State::cancel_change)))
    })
    .await?;
    Ok(is_cancelled)
}

/// Removes a member that does not answer, and returns its id. Its documents move afterwards, and
/// have all moved once the node is no longer in the layout. A removal that could lose writes at
/// `quorum` is refused: only [`super::forcing`] accepts that.
pub async fn remove(host: &impl Host, name: &str) -> Result<NodeId, Error> {
    let node =
        under_latest_state(host, async |cluster| dead_member(host, cluster, name).await).await?;
    change_state(host, |state| {
        if state.member(node).is_none() {
            return Ok(None);
        }
        if !state.outlives(|each| each == node) {
            return Err(MembershipError::NoShare.into());
        }
        let next = state.next(|next| next.remove_members(|each| each == node));
        if let Some(collection) = next.losing_majority_with(node) {
            let (node, collection) = (name.into(), collection.name.to_string());
            return Err(MembershipError::LosesMajority { node, collection }.into());
        }
        Ok(Some(next))
    })
    .await?;
    Ok(node)
}

/// The id of the member `name`, provided that no member can reach it. A working node is refused,
/// because removing it would lose the writes that it has not delivered.
pub(super) async fn dead_member(
    host: &impl Host,
    cluster: &Cluster,
    name: &str,
) -> Result<NodeId, Error> {
    let member = cluster.member_named(name)?;
    let node = member.id;
    let mut answers = ask_each(host, cluster, &[node], &Request::Ping, host.timeout() / 2).await;
    let is_alive = match (answers.pop(), &member.address) {
        (Some(Err(Failure::Ahead(later))), _) if cluster.is_followed_by(&later) => {
            return Err(Error::Stale(later));
        }
        (Some(Ok(Reply::Done) | Err(Failure::Behind)), _) | (_, None) => true,
        // The member may be cut off from this node alone, so the others try its address too.
        (_, Some(address)) => {
            let others: Vec<_> =
                cluster.peers().map(|peer| peer.id).filter(|&id| id != node).collect();
            let probe = Request::Probe(address.clone());
            let found = ask_each(host, cluster, &others, &probe, host.timeout()).await;
            found.iter().any(|answer| {
                matches!(answer, Ok(Reply::Hello { node: there, state }) if *there == node && state.id == cluster.id)
            })
        }
    };
    if is_alive || node == cluster.me {
        return Err(MembershipError::IsAlive(name.into()).into());
    }
    Ok(node)
}
