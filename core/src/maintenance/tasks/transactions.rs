//! Finishes what transactions leave behind on this node: locks whose holders are gone, staged writes
//! with no decision, commits that are not merged or not known to a quorum, and old records.
//!
//! Each replica answers for its own ledger, and each manager's node for its own locks, so nothing
//! depends on a coordinator. The timers here only say when to act: every step is safe at any time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::schedule::{await_interval, trouble_of};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::replica_set::ReplicaSet;
use crate::cluster::state::Cluster;
use crate::cluster::transaction::{Decision, Record, TxnId};
use crate::coordinator::gather::{Fanout, Gather, SLOW_AFTER, ask_one};
use crate::coordinator::ledger::{list_unfinished, merge_parts, unfinished_in};
use crate::coordinator::locks::open_by_any_account;
use crate::coordinator::own_node::install_here;
use crate::coordinator::recovery::{self, Answer};
use crate::coordinator::terms::{self, ask_link};
use crate::maintenance::watermark;
use crate::ports::host::{Host, Instant, TimerKind};
use crate::ports::task_store::TaskStore;
use crate::protocol::locking::{ALL_NUMBERS, LockReply, LockRequest};
use crate::protocol::message::{Reply, Request};
use crate::protocol::report::{TaskKind, Trouble};
use crate::protocol::staging::{Decided, Learn, LedgerReply, LedgerRequest};

const PURPOSE: &str = "finish transactions";
const POLL: Duration = Duration::from_millis(250);
/// How long a coordinator that is alive may keep readers waiting for its decision.
const UNDECIDED_FOR: Duration = Duration::from_secs(1);
/// A recovery takes a second or two, so one that has not succeeded by now is reported.
const STUCK_AFTER: Duration = Duration::from_secs(10);
/// A replica locks the record of each until it commits.
const DECISIONS_PER_REQUEST: usize = 200;

/// Sleeps, and returns the state once this node takes part in transactions.
async fn next_turn(host: &impl Host) -> std::rc::Rc<Cluster> {
    loop {
        host.sleep(POLL).await;
        let cluster = host.cluster();
        if cluster.has_locks() && cluster.check_member().is_ok() {
            return cluster;
        }
    }
}

/// A step that failed is tried again in the next turn, under any later state that it was shown.
async fn tolerate<T>(host: &impl Host, cluster: &Cluster, result: Result<T, Error>) {
    if let Err(Error::Stale(later)) = result {
        let _ = install_here(host, &Cluster::new(cluster.me, *later)).await;
    }
}

async fn ask_own(host: &impl Host, cluster: &Cluster, request: Request) -> Result<Reply, Error> {
    ask_one(host, cluster, cluster.me, PURPOSE, &request, Some).await
}

fn ledger(request: LedgerRequest) -> Request {
    Request::Ledger(Box::new(request))
}

/// Frees the locks of transactions that have ended, or whose nodes answer nobody. Their writes may
/// be on the way, so the set must first have chosen.
pub async fn free_abandoned_locks(host: &impl Host, task_store: &impl TaskStore) {
    let mut silent_before = BTreeSet::new();
    loop {
        let cluster = &next_turn(host).await;
        let own_link =
            async |request| ask_link(host, cluster, cluster.me, request, host.timeout()).await;
        let owners = async || match own_link(LockRequest::Owners(POLL)).await {
            Ok(Reply::Locking(LockReply::Owners(owners))) => owners,
            _ => Vec::new(),
        };
        let asked_at = host.now();
        let are_open =
            open_by_any_account(host, cluster, owners().await.into_iter().map(|it| it.1)).await;
        // One quick failure may be a broken connection, which must not cost a transaction its locks.
        let has_waited = host.now() >= asked_at + terms::grace(host);
        let is_gone = |txn: &TxnId| match are_open.get(txn) {
            Some(None) => has_waited || silent_before.contains(txn),
            is_open => is_open == Some(&Some(false)),
        };
        if are_open.keys().any(is_gone) {
            for (set, txn) in owners().await.into_iter().filter(|(_, txn)| is_gone(txn)) {
                let freed = async {
                    if let Answer::Yes(yes) = recovery::answer(host, cluster, txn, &set).await? {
                        let sets = BTreeSet::from_iter(yes.manifest);
                        recover(host, task_store, cluster, txn, sets, Some(yes.round)).await?;
                    }
                    Ok(own_link(LockRequest::Release(txn, Some(set), ALL_NUMBERS)).await)
                };
                tolerate(host, cluster, freed.await).await;
            }
        }
        silent_before = are_open.into_iter().filter(|it| it.1.is_none()).map(|it| it.0).collect();
    }
}

async fn recover(
    host: &impl Host,
    task_store: &impl TaskStore,
    cluster: &Cluster,
    txn: TxnId,
    sets: BTreeSet<ReplicaSet>,
    round: Option<u64>,
) -> Result<(), Error> {
    let recovered = recovery::decide(host, cluster, txn, sets, round).await?;
    if recovered.is_new && recovered.decision == Decision::Commit {
        task_store.note_doubt();
    }
    Ok(())
}

/// Has this node's records decided and merged, once they have stood still for a turn.
pub async fn finish_records(host: &impl Host, task_store: &impl TaskStore) {
    let mut unchanged_since = BTreeMap::<TxnId, (Record, Instant)>::new();
    let mut failure: Option<String> = None;
    loop {
        let cluster = &next_turn(host).await;
        let records = ask_own(host, cluster, list_unfinished()).await.ok().and_then(unfinished_in);
        let (records, now) = (records.unwrap_or_default(), host.now());
        tolerate(host, cluster, confirm(host, cluster, &records).await).await;
        let with_age = |(txn, record): (TxnId, Record)| {
            // A fence is no progress, or recoveries that fail would keep putting each other off.
            let is_same = |earlier: &Record| {
                (earlier.parts, earlier.decision, earlier.marks_keys())
                    == (record.parts, record.decision, record.marks_keys())
            };
            let earlier = unchanged_since.get(&txn).filter(|(earlier, _)| is_same(earlier));
            let since = earlier.map_or(now, |(_, since)| *since);
            (txn, (record, since))
        };
        unchanged_since = records.into_iter().map(with_age).collect();
        let stale = unchanged_since.iter().filter(|(_, (record, since))| {
            *since < now && (record.is_pending() || record.round.is_none())
        });
        let marking = stale.clone().filter(|(_, (record, _))| record.marks_keys());
        let marking_since = Vec::from_iter(marking.map(|(_, (_, since))| *since));
        failure = failure.filter(|_| !marking_since.is_empty());
        note_undecided(host, task_store, &marking_since, failure.as_deref());
        let are_open = open_by_any_account(host, cluster, stale.clone().map(|(&txn, _)| txn)).await;
        let overdue = host.scaled(TimerKind::Patience, UNDECIDED_FOR);
        for (&txn, (record, since)) in stale {
            let is_overdue = host.now() >= *since + overdue;
            let step = async {
                if record.decision == Some(Decision::Commit) && record.parts > 0 {
                    let decided = Decided { txn, decision: Decision::Commit, round: None };
                    let me = &[Level::One.of(&[cluster.me])];
                    merge_parts(host, cluster, me, PURPOSE, Learn::of(decided), record.parts).await
                } else if !record.is_pending() {
                    let ended = Vec::from_iter((are_open[&txn] == Some(false)).then_some(txn));
                    match ended.is_empty() {
                        true => Ok(()),
                        false => ask_own(host, cluster, ledger(LedgerRequest::Ended(ended)))
                            .await
                            .map(drop),
                    }
                } else if match are_open[&txn] {
                    Some(true) => is_overdue && !record.manifest.is_empty(),
                    Some(false) => true,
                    None => is_overdue || !record.manifest.is_empty(),
                } {
                    let staged = record.shares.iter().filter(|(_, share)| share.parts > 0);
                    let sets =
                        staged.map(|(set, _)| set).chain(&record.manifest).cloned().collect();
                    recover(host, task_store, cluster, txn, sets, record.round).await
                } else {
                    Ok(())
                }
            };
            let result = step.await;
            // Each failure may take a timeout, so the report cannot wait for the next turn.
            if let Err(error) = &result {
                failure = Some(error.with_detail());
                note_undecided(host, task_store, &marking_since, failure.as_deref());
            }
            tolerate(host, cluster, result).await;
        }
    }
}

/// Reports the transactions that have held up strong reads since these times.
fn note_undecided(
    host: &impl Host,
    task_store: &impl TaskStore,
    since: &[Instant],
    failure: Option<&str>,
) {
    let oldest = since.iter().min().copied();
    task_store.note_undecided(since.len(), oldest);
    let age = oldest.map(|oldest| host.now().saturating_sub(oldest));
    let trouble =
        age.filter(|&age| age >= host.scaled(TimerKind::Period, STUCK_AFTER)).map(|age| {
            let (count, age) = (since.len(), age.as_secs());
            let why = failure.map(|failure| format!(": {failure}")).unwrap_or_default();
            let cause = format!("{count} undecided transactions, the oldest for {age} s{why}");
            Trouble { cause, is_watermark: false }
        });
    task_store.note(TaskKind::Recovery, trouble);
}

/// Brings commits to a quorum of each set in which this node voted, so that it need not list them
/// for new managers.
async fn confirm(
    host: &impl Host,
    cluster: &Cluster,
    records: &[(TxnId, Record)],
) -> Result<(), Error> {
    let mut by_set = BTreeMap::<&ReplicaSet, Vec<Decided>>::new();
    for &(txn, ref record) in records.iter().filter(|(_, record)| record.parts == 0) {
        for set in &record.unconfirmed {
            let decided = Decided { txn, decision: Decision::Commit, round: record.round };
            by_set.entry(set).or_default().push(decided);
        }
    }
    for (set, decided) in by_set {
        let needs = &[set.quorum(cluster).crediting(|node| node == cluster.me)];
        if !needs[0].is_met_by(|node| !host.suspects(node)) {
            continue;
        }
        let fanout = Fanout::Fewest(SLOW_AFTER);
        let gather = Gather { cluster, needs, purpose: &String::new, fanout };
        for decided in decided.chunks(DECISIONS_PER_REQUEST) {
            let learn = |known_by, must_flush| {
                let decided = decided.to_vec();
                Request::Learn(Box::new(Learn { decided, known_by, first_part: 0, must_flush }))
            };
            let told = gather.run(host, |_| learn(Vec::new(), true), Some).await?;
            ask_own(host, cluster, learn(told.into_keys().collect(), false)).await?;
        }
    }
    Ok(())
}

/// Purges finished records, and has the GC watermark advance while many are waiting for it.
pub async fn purge_records(host: &impl Host, task_store: &impl TaskStore) {
    let mut round_before = None;
    loop {
        await_interval(host, task_store, None).await;
        let cluster = &next_turn(host).await;
        while let Ok(Reply::Ledger(LedgerReply::Purged { has_more, wants_round })) =
            ask_own(host, cluster, ledger(LedgerRequest::Purge)).await
        {
            if has_more {
                continue;
            }
            // Any node's round serves all, so it is no failure if another was quicker.
            let round = Some(cluster.watermark.round);
            let mut failure = None;
            if std::mem::replace(&mut round_before, round) == round && wants_round {
                failure = watermark::advance(host, 1).await.err();
            }
            let failure = failure.filter(|_| Some(host.cluster().watermark.round) == round);
            task_store.note(TaskKind::RecordPurge, failure.as_ref().map(trouble_of));
            break;
        }
    }
}
