//! Asks one replica set's manager for locks, waits in its queue, and replaces it if it is gone.
//!
//! All of a transaction's locks in a set must be of one term. So a failover goes unnoticed only by
//! a transaction that holds none there yet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Locks, Numbered, WaitPolicy, deadlock, open_by_any_account};
use crate::cluster::error::Error;
use crate::cluster::lock::Lock;
use crate::cluster::replica_set::{ReplicaSet, Term};
use crate::cluster::state::Cluster;
use crate::cluster::transaction::TxnId;
use crate::coordinator::terms::{self, ask_link, ask_unless_dead};
use crate::document::version::NodeId;
use crate::ports::host::{Host, Instant};
use crate::protocol::locking::{Acquire, Grant, LockNumber, LockReply, LockRequest};
use crate::protocol::message::{Failure, Reply, Request};

/// A manager that was replaced goes on granting locks, which then fail at the commit. So a term that
/// was seen longer ago than this is looked up again before a transaction's first lock.
const TERM_TRUSTED_FOR: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_millis(5);
/// How often a waiter asks again, since its grant may be lost or its manager gone.
const POLL: Duration = Duration::from_millis(250);

type Conflicts = Vec<(LockNumber, Vec<TxnId>)>;

impl Locks {
    /// Returns the numbers of the locks that `policy` went without.
    pub(super) async fn take_in(
        &mut self,
        host: &impl Host,
        cluster: &Cluster,
        set: &ReplicaSet,
        locks: &[Numbered],
        policy: WaitPolicy,
    ) -> Result<BTreeSet<LockNumber>, Error> {
        if let WaitPolicy::Wait { lock_timeout, deadlock_timeout } = policy {
            let waiting = Waiting { set, lock_timeout, deadlock_timeout };
            return self.wait_for(host, cluster, waiting, locks).await.map(|()| BTreeSet::new());
        }
        let (mut left, mut refused) = (locks.to_vec(), BTreeSet::new());
        let deadline = host.now() + terms::patience(host);
        while let Some(&(first, _)) = left.first() {
            let (term, conflicts) = self.ask(host, cluster, set, &left, None).await?;
            if conflicts.len() < left.len() {
                self.note_grant(set, term, first);
            }
            // A client hears of its commit before the manager does, and may have told ours.
            let mut ended = BTreeSet::new();
            if matches!(policy, WaitPolicy::Skip) && host.now() < deadline {
                let blockers = conflicts.iter().flat_map(|(_, blockers)| blockers).copied();
                let are_open = open_among(host, cluster, blockers).await;
                ended.extend(are_open.into_iter().filter(|it| it.1 == Some(false)).map(|it| it.0));
            }
            let (soon_free, held): (BTreeMap<_, _>, _) =
                conflicts.into_iter().partition(|(_, blockers)| {
                    !ended.is_empty() && blockers.iter().all(|it| ended.contains(it))
                });
            refused.extend(held.into_keys());
            left.retain(|(number, _)| soon_free.contains_key(number));
            if !left.is_empty() {
                host.sleep(RETRY_AFTER).await;
            }
        }
        Ok(refused)
    }

    async fn wait_for(
        &mut self,
        host: &impl Host,
        cluster: &Cluster,
        Waiting { set, lock_timeout, deadlock_timeout }: Waiting<'_>,
        mut locks: &[Numbered],
    ) -> Result<(), Error> {
        // The lock that is awaited, since when, and when to look for a deadlock next.
        let mut wait: Option<(LockNumber, Instant, Instant)> = None;
        let mut watch = BlockerWatch::new(host);
        while let Some(&(first, _)) = locks.first() {
            let (term, conflicts) =
                self.ask(host, cluster, set, locks, Some(deadlock_timeout)).await?;
            let is_queued = |(number, _): &Numbered| conflicts.iter().any(|it| it.0 == *number);
            let granted = locks.iter().position(is_queued).unwrap_or(locks.len());
            if granted > 0 {
                self.note_grant(set, term, first);
            }
            locks = &locks[granted..];
            let Some(&(number, lock)) = locks.first() else { break };

            let (txn, now) = (self.txn(host, cluster), host.now());
            wait.take_if(|(awaited, ..)| *awaited != number);
            let (_, since, check_at) = wait.get_or_insert((number, now, now + deadlock_timeout));
            let give_up_at = lock_timeout.map_or(Instant::MAX, |timeout| *since + timeout);
            if now >= give_up_at {
                return Err(Error::LockTimeout(cluster.describe_lock(&lock)));
            }
            // A former member's link still answers, but nothing frees its locks any more.
            let latest = host.cluster();
            latest.check_member()?;
            if latest.epoch > cluster.epoch && latest.member(term.manager).is_none() {
                return Err(Error::LocksLost);
            }
            if watch.finds_one_stuck(host, cluster, &conflicts).await {
                return Err(Error::LockStuck(cluster.describe_lock(&lock)));
            }
            // Unlike PostgreSQL, this looks again and again: a cycle may be closed by a wait for an
            // ordinary lock, whose own check cannot see ours.
            if now >= *check_at {
                let latest = deadlock::check(host, cluster, txn, now - *since).await?;
                *check_at = host.now() + deadlock_timeout.max(POLL);
                if let Some(&later) = latest.get(set).filter(|&&it| it > term) {
                    if self.term_in(set).is_some() {
                        return Err(Error::LocksLost);
                    }
                    self.known_terms.insert(set.clone(), (later, host.now()));
                    continue;
                }
            }
            let patience = give_up_at.min(*check_at).saturating_sub(host.now()).min(POLL);
            let grant = LockRequest::Await(Grant { txn, number, term });
            match ask_link(host, cluster, cluster.me, grant, patience).await {
                Ok(_) => {
                    self.note_grant(set, term, number);
                    locks = &locks[1..];
                }
                Err(_) => host.sleep((now + RETRY_AFTER).saturating_sub(host.now())).await,
            }
        }
        Ok(())
    }

    fn note_grant(&mut self, set: &ReplicaSet, term: Term, number: LockNumber) {
        let (_, first) = self.open.terms.entry(set.clone()).or_insert((term, number));
        *first = number.min(*first);
    }

    /// One answer from the set's manager, whichever node that is by then.
    async fn ask(
        &mut self,
        host: &impl Host,
        cluster: &Cluster,
        set: &ReplicaSet,
        locks: &[Numbered],
        queues: Option<Duration>,
    ) -> Result<(Term, Conflicts), Error> {
        let (txn, began, held_in) = (self.txn(host, cluster), host.now(), self.term_in(set));
        self.open.asked_at = began;
        let Lock { collection, .. } = locks[0].1;
        let purpose = &|| format!("write to {}", cluster.describe(collection));
        let recent = self.known_terms.get(set).filter(|(_, at)| began < *at + TERM_TRUSTED_FOR);
        let mut term = match held_in.or(recent.map(|(term, _)| *term)) {
            Some(term) => term,
            None => self.look_up(host, cluster, set, purpose).await?,
        };
        let (grace, patience, mut asked_since) =
            (terms::grace(host), terms::patience(host), host.now());
        loop {
            let Term { manager, .. } = term;
            let acquire = Acquire { set: set.clone(), term, txn, locks: locks.to_vec(), queues };
            self.open.managers.insert(manager);
            let outcome = ask_link(host, cluster, manager, LockRequest::Acquire(acquire), patience);
            let (is_up, is_over) = match outcome.await {
                Ok(Reply::Locking(LockReply::Conflicts(conflicts))) => {
                    return Ok((term, conflicts));
                }
                Ok(_) => (true, true),
                Err(Failure::Stranger) if cluster.member(manager).is_none() => (false, true),
                Err(Failure::Busy) => (false, host.now() >= asked_since + patience),
                Err(_) => (false, host.now() >= asked_since + grace),
            };
            let mut next = term.max(self.look_up(host, cluster, set, purpose).await?);
            if next == term && is_over {
                next = terms::replace(host, cluster, set, term, is_up, purpose).await?;
                self.known_terms.insert(set.clone(), (next, host.now()));
            }
            if held_in.is_some() && next != term {
                return Err(Error::LocksLost);
            } else if host.now() >= began + host.timeout() + patience {
                return Err(Error::NoLockManager);
            } else if next == term {
                host.sleep(RETRY_AFTER).await;
            } else {
                (term, asked_since) = (next, host.now());
            }
        }
    }

    async fn look_up(
        &mut self,
        host: &impl Host,
        cluster: &Cluster,
        set: &ReplicaSet,
        purpose: terms::Purpose<'_>,
    ) -> Result<Term, Error> {
        let asked_at = host.now();
        let term = terms::latest(host, cluster, std::slice::from_ref(set), purpose).await?[set];
        self.known_terms.insert(set.clone(), (term, asked_at));
        Ok(term)
    }
}

struct Waiting<'a> {
    set: &'a ReplicaSet,
    lock_timeout: Option<Duration>,
    deadlock_timeout: Duration,
}

/// Bounds the wait for a transaction that is gone. It keeps its locks until it is decided, which takes
/// a quorum of each set that it touched.
struct BlockerWatch {
    next_look: Instant,
    /// The blockers that were not open at the last look.
    gone: BTreeSet<TxnId>,
}

impl BlockerWatch {
    fn new(host: &impl Host) -> BlockerWatch {
        BlockerWatch { next_look: host.now() + host.timeout() / 2, gone: BTreeSet::new() }
    }

    /// Whether one of the blockers has been gone for the whole timeout.
    async fn finds_one_stuck(
        &mut self,
        host: &impl Host,
        cluster: &Cluster,
        conflicts: &Conflicts,
    ) -> bool {
        if host.now() < self.next_look {
            return false;
        }
        let blockers = conflicts.iter().flat_map(|(_, blockers)| blockers).copied();
        let mut are_open = open_by_any_account(host, cluster, blockers).await;
        are_open.retain(|_, is_open| *is_open != Some(true));
        let is_stuck = are_open.keys().any(|txn| self.gone.contains(txn));
        self.gone = are_open.into_keys().collect();
        self.next_look = host.now() + host.timeout();
        is_stuck
    }
}

/// Whether each transaction is still open on its node. None if that node does not say.
pub async fn open_among(
    host: &impl Host,
    cluster: &Cluster,
    txns: impl IntoIterator<Item = TxnId>,
) -> BTreeMap<TxnId, Option<bool>> {
    let is_member = |txn: TxnId| cluster.member(txn.node).is_some();
    let mut are_open: BTreeMap<_, _> =
        txns.into_iter().map(|txn| (txn, (!is_member(txn)).then_some(false))).collect();
    let mut by_node = BTreeMap::<NodeId, Vec<TxnId>>::new();
    for &txn in are_open.keys().filter(|&&txn| is_member(txn)) {
        by_node.entry(txn.node).or_default().push(txn);
    }
    let nodes: Vec<NodeId> = by_node.keys().copied().collect();
    let request = |node| Request::AreOpen(by_node[&node].clone());
    let outcomes = ask_unless_dead(host, cluster, &nodes, request, terms::patience(host)).await;
    for (txns, outcome) in by_node.values().zip(outcomes) {
        if let Ok(Reply::AreOpen(answers)) = outcome {
            are_open.extend(txns.iter().copied().zip(answers.into_iter().map(Some)));
        }
    }
    are_open
}
