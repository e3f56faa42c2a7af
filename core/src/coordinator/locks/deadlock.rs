//! Finds deadlocks across nodes, from the waits for row locks and for ordinary locks on all of them.
//!
//! Each waiter looks for itself, and all work out the same victim, so that only one gives up. The
//! nodes are not asked at one instant, so a cycle counts only if a second look finds it again.
//!
//! A manager that was replaced still has its queues, whose waiters may have moved on. So only the
//! latest term of each set counts, and a waiter in an earlier one is told to leave it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_lite::future;

use crate::cluster::error::Error;
use crate::cluster::replica_set::{ReplicaSet, Term};
use crate::cluster::state::Cluster;
use crate::cluster::transaction::TxnId;
use crate::coordinator::gather::ask_each;
use crate::coordinator::terms;
use crate::document::version::{NodeId, micros};
use crate::ports::host::Host;
use crate::protocol::locking::{LockReply, LockRequest, Wait};
use crate::protocol::message::{Reply, Request};

type Process = (NodeId, u32);

fn process_of(txn: TxnId) -> Process {
    (txn.node, txn.process)
}

#[derive(Default)]
struct WaitGraph {
    /// The waits for row locks, of transactions that are open.
    waits: Vec<Wait>,
    /// Who waits for whom, with the waiter's transaction if it has announced one.
    edges: BTreeSet<(Process, Process, Option<TxnId>)>,
    terms: BTreeMap<ReplicaSet, Term>,
}

/// Leaves out the nodes that do not answer. Their transactions soon lose their locks anyway.
async fn waits_of_all_nodes(host: &impl Host, cluster: &Cluster, patience: Duration) -> WaitGraph {
    let mut nodes = cluster.member_ids();
    nodes.retain(|&node| !host.suspects(node));
    let of_managers = Request::Locking(LockRequest::Waits.into());
    let (waits, sessions) = future::zip(
        ask_each(host, cluster, &nodes, &of_managers, patience),
        ask_each(host, cluster, &nodes, &Request::Sessions, patience),
    )
    .await;
    let (mut graph, mut open) = (WaitGraph::default(), BTreeSet::new());
    for (&node, outcome) in nodes.iter().zip(sessions) {
        let Ok(Reply::Sessions(sessions)) = outcome else { continue };
        for session in sessions {
            open.extend(session.txn);
            let edge = |blocker| ((node, session.process), (node, blocker), session.txn);
            graph.edges.extend(session.blocked_by.iter().copied().map(edge));
        }
    }
    let mut managed = Vec::new();
    for outcome in waits {
        if let Ok(Reply::Locking(LockReply::Waits(terms))) = outcome {
            managed.extend(terms);
        }
    }
    managed.sort_by_key(|(_, term, _)| Reverse(*term));
    for (set, term, waits) in managed {
        if *graph.terms.entry(set).or_insert(term) != term {
            continue;
        }
        for wait in waits.into_iter().filter(|wait| open.contains(&wait.txn)) {
            let blockers = wait.blockers.iter().filter(|blocker| open.contains(blocker));
            let edge = |&blocker| (process_of(wait.txn), process_of(blocker), Some(wait.txn));
            graph.edges.extend(blockers.map(edge));
            graph.waits.push(wait);
        }
    }
    graph
}

impl WaitGraph {
    /// The processes on a cycle through `start`.
    fn cycles_through(&self, start: Process) -> BTreeSet<Process> {
        let reached = |edges: &mut dyn Iterator<Item = (Process, Process)>| {
            let mut next = BTreeMap::<_, Vec<_>>::new();
            edges.for_each(|(from, to)| next.entry(from).or_default().push(to));
            let (mut reached, mut frontier) = (BTreeSet::new(), vec![start]);
            while let Some(from) = frontier.pop() {
                let targets = next.remove(&from).unwrap_or_default();
                frontier.extend(targets.into_iter().filter(|&to| reached.insert(to)));
            }
            reached
        };
        let forwards = reached(&mut self.edges.iter().map(|&(from, to, _)| (from, to)));
        let backwards = reached(&mut self.edges.iter().map(|&(from, to, _)| (to, from)));
        &forwards & &backwards
    }

    /// The waits in the deadlock that `txn` must end, if there is one. As in PostgreSQL, the victim is
    /// the waiter whose `deadlock_timeout` is the first to run out once the cycle has formed.
    fn deadlock_of(&self, txn: TxnId) -> Option<Vec<&Wait>> {
        let members = self.cycles_through(process_of(txn));
        let waits: Vec<&Wait> =
            self.waits.iter().filter(|wait| members.contains(&process_of(wait.txn))).collect();
        let formed = waits.iter().map(|wait| wait.since).max()?;
        let due =
            |wait: &&Wait| (wait.since.saturating_add(micros(wait.deadlock_timeout)), wait.txn);
        let (_, victim) = waits.iter().map(due).filter(|(at, _)| *at >= formed).min()?;
        (victim == txn).then_some(waits)
    }
}

/// Fails if `txn`, which has waited this long, is the victim of a deadlock. Otherwise returns the latest
/// term that it has heard of in each set.
///
/// It takes no grant meanwhile, so a node that has just died must not hold it up for long. One that
/// is only slow gets more time in each later look.
pub async fn check(
    host: &impl Host,
    cluster: &Cluster,
    txn: TxnId,
    waited: Duration,
) -> Result<BTreeMap<ReplicaSet, Term>, Error> {
    let patience = (waited / 4).clamp(terms::grace(host), terms::patience(host));
    let mut graph = waits_of_all_nodes(host, cluster, patience).await;
    if graph.deadlock_of(txn).is_none() {
        return Ok(graph.terms);
    }
    let again = waits_of_all_nodes(host, cluster, patience).await;
    graph.edges = &graph.edges & &again.edges;
    let Some(waits) = graph.deadlock_of(txn) else { return Ok(again.terms) };
    let name = |txn: TxnId| format!("{} on node \"{}\"", txn.process, cluster.name_of(txn.node));
    let describe = |wait: &Wait| {
        let blockers =
            Vec::from_iter(wait.blockers.iter().copied().map(name)).join(" and process ");
        let (waiter, lock) = (name(wait.txn), cluster.describe_lock(&wait.lock));
        format!("Process {waiter} waits for {lock}; blocked by process {blockers}.")
    };
    Err(Error::Deadlock(waits.into_iter().map(describe).collect()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::cluster::lock::{Lock, LockMode, LockScope};
    use crate::cluster::state::CollectionId;

    fn txn(process: u32) -> TxnId {
        TxnId { node: NodeId(u64::from(process % 2)), process, nonce: 0 }
    }

    /// Each wait for a row is a waiter, its blocker, since when, and its `deadlock_timeout`.
    fn victims(for_rows: &[(u32, u32, u64, u64)], ordinary: &[(u32, u32)]) -> Vec<u32> {
        let lock =
            Lock { collection: CollectionId(1), scope: LockScope::Slot(0), mode: LockMode::Share };
        let wait = |&(waiter, blocker, since, timeout)| Wait {
            txn: txn(waiter),
            lock,
            blockers: vec![txn(blocker)],
            since,
            deadlock_timeout: Duration::from_micros(timeout),
        };
        let edges = for_rows.iter().map(|it| (it.0, it.1)).chain(ordinary.iter().copied());
        let edge = |(from, to)| (process_of(txn(from)), process_of(txn(to)), Some(txn(from)));
        let graph = WaitGraph {
            waits: for_rows.iter().map(wait).collect(),
            edges: edges.map(edge).collect(),
            terms: BTreeMap::new(),
        };
        (0..8).filter(|&process| graph.deadlock_of(txn(process)).is_some()).collect()
    }

    #[test]
    fn the_victim_is_the_first_whose_timeout_runs_out_once_the_cycle_has_formed() {
        assert_eq!(victims(&[(0, 1, 0, 10), (1, 0, 5, 10)], &[]), [0]);
        assert_eq!(victims(&[(0, 1, 0, 10), (1, 0, 11, 10)], &[]), [1]);
        assert_eq!(victims(&[(0, 1, 0, 100), (1, 2, 1, 10), (2, 0, 2, 50)], &[]), [1]);
    }

    #[test]
    fn a_tie_has_one_victim_and_so_have_absurd_times() {
        assert_eq!(victims(&[(0, 1, 0, 10), (1, 0, 0, 10)], &[]), [0]);
        assert_eq!(victims(&[(0, 1, u64::MAX, u64::MAX), (1, 0, 0, 0)], &[]), [0]);
    }

    #[test]
    fn those_who_only_wait_for_a_cycle_are_spared_and_each_cycle_has_its_victim() {
        assert!(victims(&[(0, 1, 0, 1), (1, 2, 0, 1), (3, 1, 0, 1)], &[]).is_empty());
        let waits = [(0, 1, 0, 10), (1, 0, 1, 10), (2, 0, 1, 1), (3, 4, 3, 10), (4, 3, 2, 10)];
        assert_eq!(victims(&waits, &[]), [0, 4]);
    }

    #[test]
    fn a_cycle_through_an_ordinary_lock_is_ended_by_a_waiter_for_a_row() {
        assert_eq!(victims(&[(0, 1, 0, 10), (1, 2, 20, 10)], &[(2, 0)]), [1]);
        assert!(victims(&[(1, 0, 0, 10)], &[(0, 2), (2, 0)]).is_empty());
    }
}
