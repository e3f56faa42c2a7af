//! Finds the term of a replica set, and opens a new one when its manager is gone.
//!
//! A claim is Paxos's first phase for all transactions of earlier terms at once, and the opening is
//! the second, as a no to all that the claim did not find. The manager grants no lock until a quorum
//! has the opening. The old manager may go on granting, but nothing can commit under its locks, so
//! a failover waits for no lease and may be as hasty as it likes. `locks` and `recovery` call this.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::gather::{Fanout, Gather, Holders, Reliance, SLOW_AFTER, send};
use crate::cluster::error::Error;
use crate::cluster::quorum::{Level, Need};
use crate::cluster::replica_set::{Opening, ReplicaSet, Term};
use crate::cluster::state::Cluster;
use crate::document::version::NodeId;
use crate::ports::host::{GRACE, Host, Instant, PATIENCE, Ticket, TimerKind};
use crate::protocol::locking::{LockReply, LockRequest};
use crate::protocol::message::{Failure, Outcome, Reply, Request};
use crate::protocol::staging::{LedgerReply, LedgerRequest};

pub type Purpose<'a> = &'a dyn Fn() -> String;

pub fn patience(host: &impl Host) -> Duration {
    host.scaled(TimerKind::Patience, PATIENCE).min(host.timeout() / 2)
}

pub fn grace(host: &impl Host) -> Duration {
    host.scaled(TimerKind::Patience, GRACE).min(patience(host))
}

/// Like [`super::gather::ask_each_with`], but a node that is suspected by then gets only [`grace`].
/// Otherwise a request that is sent just before the suspicion would double the pause after a death.
pub async fn ask_unless_dead(
    host: &impl Host,
    cluster: &Cluster,
    nodes: &[NodeId],
    request_for: impl Fn(NodeId) -> Request,
    patience: Duration,
) -> Vec<Outcome> {
    let ask = |&node| (node, send(host, cluster, node, request_for(node), None, patience));
    let (began, mut outcomes) = (host.now(), Vec::new());
    for (node, ticket) in Vec::from_iter(nodes.iter().map(ask)) {
        outcomes.push(receive_unless_dead(host, node, ticket, began, patience).await);
        host.forget(ticket);
    }
    outcomes
}

/// Awaits the outcome of a request that `node` was sent at `began`.
pub(super) async fn receive_unless_dead(
    host: &impl Host,
    node: NodeId,
    ticket: Ticket,
    began: Instant,
    patience: Duration,
) -> Outcome {
    let deadline =
        || began + if host.suspects(node) { grace(host).min(patience) } else { patience };
    loop {
        match host.receive(&[ticket], deadline().min(host.now() + SLOW_AFTER)).await {
            Some((_, outcome)) => return outcome,
            None if host.now() >= deadline() => return Err(Failure::timed_out()),
            None => {}
        }
    }
}

/// One request to a node's link, with no retry.
pub async fn ask_link(
    host: &impl Host,
    cluster: &Cluster,
    node: NodeId,
    request: LockRequest,
    patience: Duration,
) -> Outcome {
    if cluster.member(node).is_none() {
        return Err(Failure::Stranger);
    }
    let request = Cell::new(Some(request));
    let once = |_| Request::Locking(Box::new(request.take().expect("one node is asked")));
    ask_unless_dead(host, cluster, &[node], once, patience).await.remove(0)
}

/// The replicas that must take part in each step of an opening or a recovery.
pub(super) fn voters(host: &impl Host, cluster: &Cluster, set: &ReplicaSet) -> Need {
    let quorum = set.quorum(cluster);
    if host.needs_every_vote() { Level::All.of(&quorum.nodes) } else { quorum }
}

/// Asks every replica, and returns the replies of at least a quorum. `Done` becomes None.
pub(crate) async fn ask_quorum(
    host: &impl Host,
    cluster: &Cluster,
    set: &ReplicaSet,
    request: LedgerRequest,
    purpose: Purpose<'_>,
) -> Result<BTreeMap<NodeId, Option<LedgerReply>>, Error> {
    let needs = &[voters(host, cluster, set)];
    let gather = Gather { cluster, needs, purpose, fanout: Fanout::Everyone(None) };
    let accept = |_, reply| match reply {
        Reply::Done => Some(None),
        // Such a replica has not voted, so another must.
        Reply::Ledger(LedgerReply::Incomplete) => None,
        Reply::Ledger(reply) => Some(Some(reply)),
        _ => None,
    };
    let request = |_| Request::Ledger(Box::new(request.clone()));
    Ok(gather
        .run_heeding(host, Some(&Holders::default()), Reliance::Nothing, request, accept)
        .await?)
}

/// For each set, the highest term that a quorum reports. No later one had been opened.
pub async fn latest(
    host: &impl Host,
    cluster: &Cluster,
    sets: &[ReplicaSet],
    purpose: Purpose<'_>,
) -> Result<BTreeMap<ReplicaSet, Term>, Error> {
    let needs: Vec<Need> = sets.iter().map(|set| set.quorum(cluster)).collect();
    let gather = Gather { cluster, needs: &needs, purpose, fanout: Fanout::Fewest(SLOW_AFTER) };
    let sets_of = |node| sets.iter().filter(move |set| set.contains(node)).cloned();
    let request = |node| Request::Ledger(Box::new(LedgerRequest::Terms(sets_of(node).collect())));
    let accept = |reply| {
        if let Reply::Ledger(LedgerReply::Terms(terms)) = reply { Some(terms) } else { None }
    };
    let mut latest: BTreeMap<_, _> = sets.iter().map(|set| (set.clone(), Term::FIRST)).collect();
    for (node, terms) in gather.run(host, request, accept).await? {
        for (set, term) in sets_of(node).zip(terms) {
            latest.entry(set).and_modify(|known| *known = term.max(*known));
        }
    }
    Ok(latest)
}

/// Has a term opened in place of `ended`, and returns the term to try next. That may be one which
/// another process is still opening, or `ended` itself if no link would take the job.
///
/// A manager that is up keeps its job. Otherwise the job goes round the set, so all nodes choose the
/// same successor, and a cut between two nodes soon leaves it with a third that both can reach.
pub async fn replace(
    host: &impl Host,
    cluster: &Cluster,
    set: &ReplicaSet,
    ended: Term,
    is_manager_up: bool,
    purpose: Purpose<'_>,
) -> Result<Term, Error> {
    let mut candidates = set.nodes().to_vec();
    let first = match candidates.iter().position(|&node| node == ended.manager) {
        Some(at) => at + usize::from(!is_manager_up),
        // Spreads the sets of a large cluster over its nodes.
        None => candidates.iter().fold(0, |mixed, node| mixed ^ node.0) as usize,
    };
    candidates.rotate_left(first % set.nodes().len().max(1));
    candidates.sort_by_key(|&node| host.suspects(node));
    for node in candidates {
        let nominate = LockRequest::Nominate(set.clone(), ended);
        match ask_link(host, cluster, node, nominate, patience(host)).await {
            Ok(Reply::Locking(LockReply::Managed(term))) => return Ok(term),
            Ok(Reply::Locking(LockReply::Nominated(term))) => {
                return open(host, cluster, set, term, purpose).await;
            }
            _ => {}
        }
    }
    Ok(ended)
}

/// Opens `term` and hands it to its manager. Returns it, or a higher term that got in its way.
async fn open(
    host: &impl Host,
    cluster: &Cluster,
    set: &ReplicaSet,
    term: Term,
    purpose: Purpose<'_>,
) -> Result<Term, Error> {
    let claim = LedgerRequest::Claim(set.clone(), term);
    let (mut last, mut voted, mut survivors) = (Opening::default(), Vec::new(), BTreeSet::new());
    for reply in ask_quorum(host, cluster, set, claim, purpose).await?.into_values() {
        match reply {
            Some(LedgerReply::Claimed { opening, yes, committed }) => {
                last = std::cmp::max_by_key(last, opening, |it| it.term);
                voted.extend(yes);
                survivors.extend(committed);
            }
            Some(LedgerReply::Superseded(higher)) => return Ok(higher),
            _ => return Ok(term),
        }
    }
    // A commit needs no locks any more: the next holder's read waits until it is merged.
    voted.retain(|(txn, share)| share.survives(*txn, &last) && !survivors.contains(txn));
    let locks: BTreeMap<_, _> =
        voted.into_iter().filter_map(|(txn, share)| Some((txn, share.seal?.locks))).collect();
    survivors.extend(locks.keys());
    host.failpoint("term-claimed").await;

    let open = LedgerRequest::Open(set.clone(), Opening { term, survivors });
    for reply in ask_quorum(host, cluster, set, open, purpose).await?.into_values() {
        match reply {
            None => {}
            Some(LedgerReply::Superseded(higher)) => return Ok(higher),
            Some(_) => return Ok(term),
        }
    }
    // If this is lost, the manager soon says that the term is unmanaged, and another is opened.
    let manage = LockRequest::Manage(set.clone(), term, locks.into_iter().collect());
    let _ = ask_link(host, cluster, term.manager, manage, patience(host)).await;
    Ok(term)
}
