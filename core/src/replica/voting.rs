//! A replica as an acceptor: for the terms of lock managers, and for the recovery of transactions
//! whose coordinators are gone.
//!
//! It answers no request of a term below the one that it has promised, and flushes before it
//! answers. `coordinator::terms` and `coordinator::recovery` ask, and explain the rules.

use std::ops::ControlFlow;

use crate::cluster::replica_set::{Opening, ReplicaSet, Term};
use crate::cluster::state::Cluster;
use crate::cluster::transaction::{Record, RecoveryBallot, TxnId, Vote};
use crate::document::merge::Document;
use crate::ports::ledger::Hold;
use crate::ports::store::Store;
use crate::protocol::copies::{Select, Write};
use crate::protocol::message::Reply;
use crate::protocol::staging::{Decided, LedgerReply, LedgerRequest, Proposal};

const FETCHED_BYTES: usize = 1 << 20;
/// A transaction of round r is staged until r + 1 at the latest, and is decided everywhere before
/// r + 2 ends. A recovery that began by then is refused from r + 4 on, and whatever it left behind
/// is decided before that round ends.
const ROUNDS_KEPT: u64 = 5;
const RECORDS_PER_PURGE: u32 = 5000;
/// With fewer finished records than this, no round is begun for their sake.
const RECORDS_WORTH_A_ROUND: u32 = 2000;

/// No replica misses this many failovers, and a term near the last number would have no successor.
const MOST_TERMS_MISSED: u64 = 1 << 32;

/// The reply that ends a request early.
type Refusal = Box<LedgerReply>;

pub(super) fn answer(store: &impl Store, cluster: &Cluster, request: LedgerRequest) -> Reply {
    match try_answer(store, cluster, request) {
        Ok(None) => Reply::Done,
        Ok(Some(reply)) => Reply::Ledger(reply),
        Err(refusal) => Reply::Ledger(*refusal),
    }
}

fn try_answer(
    store: &impl Store,
    cluster: &Cluster,
    request: LedgerRequest,
) -> Result<Option<LedgerReply>, Refusal> {
    Ok(Some(match request {
        LedgerRequest::Terms(sets) => {
            LedgerReply::Terms(sets.iter().map(|set| store.promised(set)).collect())
        }
        LedgerRequest::Claim(set, term) => {
            promise(store, &set, term, None)?;
            claimed(store, &set)
        }
        LedgerRequest::Open(set, opening) => {
            return promise(store, &set, opening.term, Some(&opening)).map(|()| None);
        }
        LedgerRequest::Inquire(set, txn) => {
            undecided(store, txn)?;
            LedgerReply::Term { promised: store.promised(&set), opening: store.opening(&set) }
        }
        LedgerRequest::Fence(set, txn, ballot, opening) => {
            let mut record = fenced(store, &set, txn, ballot, Some(&opening))?;
            store.save_record(txn, &record);
            let share = record.shares.remove(&set).unwrap_or_default();
            LedgerReply::Fenced { share, round: record.round, manifest: record.manifest }
        }
        LedgerRequest::Fetch(set, txn, first) => {
            let mut parts = store.parts(txn, first, FETCHED_BYTES);
            // Checked afterwards, since a decision takes parts away.
            undecided(store, txn)?;
            let next = parts.last().and_then(|last| last.number.checked_add(1));
            parts.retain(|part| part.set == set);
            parts
                .iter_mut()
                .flat_map(|part| &mut part.writes)
                .for_each(|it| read_again(store, cluster, it));
            LedgerReply::Parts(parts, next)
        }
        LedgerRequest::Verdict(set, txn, ballot, proposal) => {
            return verdict(store, &set, txn, ballot, proposal).map(|()| None);
        }
        LedgerRequest::Unfinished => LedgerReply::Unfinished(store.unfinished()),
        LedgerRequest::Ended(txns) => {
            for txn in txns {
                store.lock_record(txn);
                if let Some(record) = store.record(txn).filter(|it| it.round.is_none()) {
                    store.save_record(
                        txn,
                        &Record { round: Some(cluster.watermark.round), ..record },
                    );
                }
            }
            return Ok(None);
        }
        LedgerRequest::Purge => {
            let first_kept = (cluster.watermark.round + 1).saturating_sub(ROUNDS_KEPT);
            LedgerReply::Purged {
                has_more: store.purge_records(first_kept, RECORDS_PER_PURGE) == RECORDS_PER_PURGE,
                wants_round: store.count_finished(RECORDS_WORTH_A_ROUND) == RECORDS_WORTH_A_ROUND,
            }
        }
    }))
}

/// Refuses earlier terms from now on, and stores the opening if there is one.
fn promise(
    store: &impl Store,
    set: &ReplicaSet,
    term: Term,
    opening: Option<&Opening>,
) -> Result<(), Refusal> {
    store.hold_terms(Hold::Exclusive);
    let (promised, stored) = (store.promised(set), store.opening(set));
    if promised > term {
        return Err(LedgerReply::Superseded(promised).into());
    } else if term.number - promised.number > MOST_TERMS_MISSED {
        return Err(LedgerReply::Refused.into());
    }
    let opening = opening.unwrap_or(&stored);
    if (promised, stored.term) != (term, opening.term) {
        store.save_term(set, term, opening);
    }
    Ok(())
}

fn claimed(store: &impl Store, set: &ReplicaSet) -> LedgerReply {
    // The reply leaves out commits that are confirmed, which counts on this node's knowing them.
    store.flush();
    let (mut yes, mut committed) = (Vec::new(), Vec::new());
    for (txn, mut record) in store.unfinished() {
        committed.extend(record.unconfirmed.contains(set).then_some(txn));
        yes.extend(record.shares.remove(set).filter(|it| it.has_voted_yes()).map(|it| (txn, it)));
    }
    LedgerReply::Claimed { opening: store.opening(set), yes, committed }
}

fn undecided(store: &impl Store, txn: TxnId) -> Result<Record, Refusal> {
    let record = store.record(txn).unwrap_or_default();
    match record.decision {
        Some(decision) => {
            Err(LedgerReply::Decided(Decided { txn, decision, round: record.round }).into())
        }
        None => Ok(record),
    }
}

/// The locked record with its fence raised to `ballot`, which the caller saves.
fn fenced(
    store: &impl Store,
    set: &ReplicaSet,
    txn: TxnId,
    ballot: RecoveryBallot,
    opening: Option<&Opening>,
) -> Result<Record, Refusal> {
    promise(store, set, ballot.term, opening.filter(|it| it.term == ballot.term))?;
    store.lock_record(txn);
    let mut record = undecided(store, txn)?;
    let fence = &mut record.shares.entry(set.clone()).or_default().fence;
    match fence.replace(ballot) {
        Some(higher) if higher > ballot => Err(LedgerReply::Outbid(higher).into()),
        _ => Ok(record),
    }
}

fn verdict(
    store: &impl Store,
    set: &ReplicaSet,
    txn: TxnId,
    ballot: RecoveryBallot,
    proposal: Option<Proposal>,
) -> Result<(), Refusal> {
    let mut record = fenced(store, set, txn, ballot, None)?;
    let share = record.shares.entry(set.clone()).or_default();
    share.vote = Some(Vote { ballot: Some(ballot), is_yes: proposal.is_some() });
    if let Some(Proposal { round, manifest, seal }) = proposal {
        share.seal = Some(seal);
        if !share.is_whole() {
            return Err(LedgerReply::Incomplete.into());
        }
        (record.round, record.manifest) = (Some(round), manifest);
    }
    store.save_record(txn, &record);
    Ok(())
}

/// Merges this node's copy into a staged write, which so becomes data that was read in this round. The
/// replica that it goes to may lack a patch's base, or purge a tombstone before the write arrives.
fn read_again(store: &impl Store, cluster: &Cluster, write: &mut Write) {
    (write.needs_base, write.round) = (None, cluster.watermark.round);
    if cluster.collection(write.collection).is_ok() {
        let select = Select::Keys(vec![write.key]);
        store.visit(write.collection, &select, &mut |_, versions, content| {
            let own = Document { versions, content: content() };
            write.document = own.merge(std::mem::take(&mut write.document));
            ControlFlow::Break(())
        });
    }
}
