//! Makes up for the promises and the votes on transactions that a copied data directory lacks.
//!
//! A quorum with such a node in it could miss a commit, or accept a term that has ended. But each lost
//! vote counted only together with a peer's. So while every replica takes part, a new term is opened in
//! each of the node's sets, and each unfinished transaction is voted on again. `catch_up` calls this
//! before it compares documents, which then include all that had committed.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::replica_set::{ReplicaSet, Term};
use crate::cluster::state::Cluster;
use crate::cluster::transaction::TxnId;
use crate::coordinator::gather::ask_all;
use crate::coordinator::ledger::{list_unfinished, merge_parts, unfinished_in};
use crate::coordinator::recovery::{self, Answer};
use crate::coordinator::terms::{self, ask_quorum};
use crate::ports::host::Host;
use crate::protocol::staging::{Decided, Learn, LedgerReply, LedgerRequest};

const PURPOSE: &str = "catch up";

/// What any member knows of one transaction.
#[derive(Default)]
struct Unfinished {
    sets: BTreeSet<ReplicaSet>,
    decided: Option<Decided>,
    /// No member can come to have more parts than all have now.
    most_parts: u32,
}

/// `host` must need every vote.
pub async fn vote_again(host: &impl Host, cluster: &Cluster) -> Result<(), Error> {
    if !cluster.has_locks() {
        return Ok(());
    }
    let is_shared = |set: &&ReplicaSet| set.contains(cluster.me) && set.nodes().len() > 1;
    let mut sets = BTreeSet::new();
    for collection in &cluster.collections {
        let placement = cluster.placement(collection.id)?;
        let placed = (0..placement.lists().len()).flat_map(|list| placement.replica_sets(list));
        sets.extend(placed.filter(is_shared).cloned());
    }
    for set in &sets {
        end_term(host, cluster, set).await?;
    }
    for (txn, Unfinished { sets, mut decided, most_parts }) in unfinished(host, cluster).await? {
        for set in sets.iter().filter(is_shared) {
            if decided.is_none() {
                decided = recover(host, cluster, txn, set).await?;
            }
        }
        if let Some(decided) = decided {
            let all = &[Level::All.of(&cluster.member_ids())];
            let learn = Learn { must_flush: true, ..Learn::of(decided) };
            merge_parts(host, cluster, all, PURPOSE, learn, most_parts).await?;
        }
    }
    Ok(())
}

/// After a no there may be no decision, since the set need not be in the manifest.
async fn recover(
    host: &impl Host,
    cluster: &Cluster,
    txn: TxnId,
    set: &ReplicaSet,
) -> Result<Option<Decided>, Error> {
    Ok(match recovery::answer(host, cluster, txn, set).await? {
        Answer::No => None,
        Answer::Known(decided) => Some(decided),
        Answer::Yes(yes) => {
            let (sets, round) = (BTreeSet::from_iter(yes.manifest), Some(yes.round));
            let decision = recovery::decide(host, cluster, txn, sets, round).await?.decision;
            Some(Decided { txn, decision, round })
        }
    })
}

async fn end_term(host: &impl Host, cluster: &Cluster, set: &ReplicaSet) -> Result<(), Error> {
    let purpose = &|| PURPOSE.into();
    let nobody = TxnId { node: cluster.me, process: 0, nonce: host.random() };
    // The highest term that any replica has promised, and the highest that any has the opening of.
    let highest = async || {
        let inquire = LedgerRequest::Inquire(set.clone(), nobody);
        let mut highest = (Term::FIRST, Term::FIRST);
        for reply in ask_quorum(host, cluster, set, inquire, purpose).await?.into_values() {
            if let Some(LedgerReply::Term { promised, opening }) = reply {
                highest = (highest.0.max(promised), highest.1.max(opening.term));
            }
        }
        Ok::<_, Error>(highest)
    };
    let (ended, _) = highest().await?;
    terms::replace(host, cluster, set, ended.just_above(), true, purpose).await?;
    // A claim that another node made meanwhile serves as well, since this one took no part in it.
    let (_, opened) = highest().await?;
    if opened > ended { Ok(()) } else { Err(Error::Contended) }
}

async fn unfinished(
    host: &impl Host,
    cluster: &Cluster,
) -> Result<BTreeMap<TxnId, Unfinished>, Error> {
    let mut all = BTreeMap::<TxnId, Unfinished>::new();
    for (txn, record) in ask_all(host, cluster, PURPOSE, &list_unfinished(), unfinished_in)
        .await?
        .into_values()
        .flatten()
    {
        let known = all.entry(txn).or_default();
        let decided =
            record.decision.map(|decision| Decided { txn, decision, round: record.round });
        known.decided = known.decided.or(decided);
        known.most_parts = known.most_parts.saturating_add(record.parts);
        known.sets.extend(record.shares.into_keys().chain(record.manifest));
    }
    Ok(all)
}
