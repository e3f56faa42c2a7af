//! A replica's part in a commit: it stages writes, votes for the coordinator, merges or drops the
//! writes once it learns the decision, and holds up strong reads in between.
//!
//! It votes yes only with all of its parts, in a term that has not ended, and unless a recovery has
//! fenced the transaction. A decision is final, and answers every later request.

use std::ops::ControlFlow;

use super::{Pooled, leases};
use crate::cluster::replica_set::{ReplicaSet, Term};
use crate::cluster::state::Cluster;
use crate::cluster::transaction::{Decision, Record, Share, TxnId, Vote};
use crate::document::version::NodeId;
use crate::ports::ledger::Hold;
use crate::ports::store::Store;
use crate::protocol::copies::{Select, Write};
use crate::protocol::message::{Envelope, Reply, Request};
use crate::protocol::staging::{Decided, Learn, LedgerReply, Mark, Stage, StrongRead};

/// How much of one transaction a request merges, which bounds how long its rows stay locked.
const MERGED_BYTES: usize = 256 << 10;

/// Takes the locks of a batch that changes several records. Taken as its requests come, they would
/// deadlock with a fence, or with a batch that names the same transactions in another order.
pub(super) fn lock_in_order(store: &impl Store, batch: &[Envelope]) {
    let (mut txns, mut votes) = (Vec::new(), false);
    for envelope in batch {
        match &envelope.request {
            Request::Stage(stage) => {
                txns.push(stage.txn);
                votes = true;
            }
            Request::Learn(learn) => txns.extend(learn.decided.iter().map(|it| it.txn)),
            _ => {}
        }
    }
    if txns.len() > 1 {
        if votes {
            store.hold_terms(Hold::Shared);
        }
        txns.sort_unstable();
        txns.into_iter().for_each(|txn| store.lock_record(txn));
    }
}

pub(super) fn stage(
    store: &impl Store,
    cluster: &Cluster,
    stage: Stage,
    pooled: &mut Pooled,
) -> Reply {
    let Stage { txn, round, parts, seals, manifest, deadline, is_copied } = stage;
    store.hold_terms(Hold::Shared);
    store.lock_record(txn);
    let mut record = store.record(txn).unwrap_or_default();
    match record.decision {
        Some(Decision::Abort) => return Reply::Ledger(LedgerReply::Refused),
        Some(Decision::Commit) => {
            let writes = parts.into_iter().flat_map(|part| part.writes);
            pooled.writes.extend(writes.filter(|write| belongs_here(cluster, write)));
            return Reply::Done;
        }
        None => {}
    }
    let is_late = deadline.is_some_and(|at| at <= store.wall_clock());
    if is_late || !seals.iter().all(|(set, seal)| may_vote(store, &record, set, seal.term)) {
        return Reply::Ledger(LedgerReply::Refused);
    }
    if parts.iter().flat_map(|part| &part.writes).any(|write| lacks_base(store, write)) {
        return Reply::LacksBase;
    }
    store.commit_durably();
    record.round = Some(round);
    for part in parts.iter().filter(|part| store.add_part(txn, part)) {
        record.shares.entry(part.set.clone()).or_default().parts += 1;
        record.parts += 1;
        record.has_copied_parts |= is_copied;
    }
    let mut is_complete = true;
    for (set, seal) in seals {
        let share = record.shares.entry(set).or_default();
        share.seal.get_or_insert(seal);
        match share.is_whole() {
            true => share.vote = Some(Vote { ballot: None, is_yes: true }),
            false => is_complete = false,
        }
        record.manifest.clone_from(&manifest);
    }
    store.save_record(txn, &record);
    if is_complete { Reply::Done } else { Reply::Ledger(LedgerReply::Incomplete) }
}

fn may_vote(store: &impl Store, record: &Record, set: &ReplicaSet, term: Term) -> bool {
    store.promised(set) <= term && record.shares.get(set).is_none_or(|it| it.fence.is_none())
}

fn lacks_base(store: &impl Store, write: &Write) -> bool {
    let mut base = None;
    if write.needs_base.is_some() {
        store.visit(write.collection, &Select::Keys(vec![write.key]), &mut |_, versions, _| {
            base = versions.base_version();
            ControlFlow::Break(())
        });
    }
    base < write.needs_base
}

/// The slot may have moved on, or the collection may have been dropped, since the write was staged.
fn belongs_here(cluster: &Cluster, write: &Write) -> bool {
    cluster
        .placement(write.collection)
        .is_ok_and(|it| it.replicas(&write.key).contains(&cluster.me))
}

/// Whether [`cast_last_vote`] would succeed now. This takes no lock.
pub fn may_cast_last_vote(store: &impl Store, txn: TxnId, terms: &[(ReplicaSet, Term)]) -> bool {
    let record = store.record(txn).unwrap_or_default();
    match record.decision {
        Some(decision) => decision == Decision::Commit,
        None => terms.iter().all(|(set, term)| may_vote(store, &record, set, *term)),
    }
}

/// The coordinator's own vote in these sets, when it is the last that the transaction needs. It
/// takes effect with the caller's commit, and so does the decision, so nothing is staged here: the
/// caller merges its writes. Returns false if the vote is refused.
pub fn cast_last_vote(
    store: &impl Store,
    cluster: &Cluster,
    decided: Decided,
    terms: &[(ReplicaSet, Term)],
    is_staged_elsewhere: bool,
) -> bool {
    store.hold_terms(Hold::Shared);
    store.lock_record(decided.txn);
    if !may_cast_last_vote(store, decided.txn, terms) {
        return false;
    }
    if is_staged_elsewhere {
        let mut record = store.record(decided.txn).unwrap_or_default();
        record.unconfirmed.extend(terms.iter().map(|(set, _)| set.clone()));
        decide(store, cluster, &mut record, decided, &[]);
        store.save_record(decided.txn, &record);
    }
    true
}

pub(super) fn learn(
    store: &impl Store,
    cluster: &Cluster,
    learn: Learn,
    pooled: &mut Pooled,
) -> Reply {
    if learn.must_flush {
        store.flush();
    }
    let mut has_unmerged = false;
    for decided in learn.decided {
        let txn = decided.txn;
        store.lock_record(txn);
        let mut record = store.record(txn).unwrap_or_default();
        if record.decision.is_some() && record.is_finished() {
            continue;
        }
        decide(store, cluster, &mut record, decided, &learn.known_by);
        if record.parts > 0 {
            let parts = store.parts(txn, learn.first_part, MERGED_BYTES);
            if let Some(last) = parts.last() {
                store.remove_parts(txn, learn.first_part..=last.number);
                record.parts = record.parts.saturating_sub(parts.len() as u32);
            }
            let writes = parts.into_iter().flat_map(|part| part.writes);
            let pool = match record.has_copied_parts {
                true => &mut pooled.writes,
                false => &mut pooled.staged_writes,
            };
            pool.extend(writes.filter(|write| belongs_here(cluster, write)));
        }
        has_unmerged |= record.parts > 0;
        store.save_record(txn, &record);
    }
    if has_unmerged {
        leases::note_tear(store);
        return Reply::Ledger(LedgerReply::Unmerged);
    }
    Reply::Done
}

fn decide(
    store: &impl Store,
    cluster: &Cluster,
    record: &mut Record,
    decided: Decided,
    known_by: &[NodeId],
) {
    record.round = record.round.or(decided.round);
    record.manifest.clear();
    let shares = std::mem::take(&mut record.shares);
    if *record.decision.get_or_insert(decided.decision) == Decision::Commit {
        let voted = shares.into_iter().filter(|(_, share)| Share::has_voted_yes(share));
        record.unconfirmed.extend(voted.map(|(set, _)| set));
        let knows = |node| node == cluster.me || known_by.contains(&node);
        record.unconfirmed.retain(|set| !set.quorum(cluster).is_met_by(knows));
    } else if std::mem::take(&mut record.parts) > 0 {
        store.remove_parts(decided.txn, 0..=u32::MAX);
    }
}

/// The staged writes that a read must wait for. They are looked for before the copies are read, or
/// a commit could be merged between the two and be missed by both.
pub(super) fn marks(store: &impl Store, read: &StrongRead) -> Vec<Mark> {
    let mut marks = store.marks(read.of.collection(), &read.of.spans());
    marks.retain(|(txn, _)| read.awaited.as_ref().is_none_or(|awaited| awaited.contains(txn)));
    let mark = |(txn, part)| {
        let decision = store.record(txn).and_then(|record| record.decision);
        Mark { txn, part, is_committed: decision == Some(Decision::Commit) }
    };
    marks.into_iter().map(mark).collect()
}
