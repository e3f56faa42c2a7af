//! Decides a staged transaction without its coordinator.
//!
//! For each set in the manifest, this runs one instance of Paxos: it fences a quorum, proposes the
//! highest vote that it heard or else no, and has a quorum store that verdict. Any process may do so,
//! under a ballot of a term that has been opened. The maintenance worker calls this, and so does a
//! commit that was refused.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use super::gather::{Fanout, Gather, Holders, Reliance, ask_one, done, send};
use super::terms::{self, ask_quorum};
use crate::cluster::error::Error;
use crate::cluster::replica_set::{Opening, ReplicaSet, Term};
use crate::cluster::state::Cluster;
use crate::cluster::transaction::{Decision, RecoveryBallot, TxnId};
use crate::document::version::NodeId;
use crate::ports::host::{Host, Instant};
use crate::protocol::locking::{ALL_NUMBERS, LockRequest};
use crate::protocol::message::{Reply, Request};
use crate::protocol::staging::{Decided, Learn, LedgerReply, LedgerRequest, Proposal, Stage};

const PURPOSE: &str = "decide a transaction";
/// The longest pause after a try that another recovery or a failover got in the way of.
const MOST_BACKOFF: Duration = Duration::from_millis(40);

/// What one set has chosen, unless a replica already knew the decision.
pub enum Answer {
    Yes(Proposal),
    No,
    Known(Decided),
}

pub struct Recovered {
    pub decision: Decision,
    /// Whether this recovery made the decision. No outbox then owes the writes to anybody.
    pub is_new: bool,
}

/// Finds or makes the decision, and tells the replicas and the lock managers. Each of `sets` must be
/// in the transaction's manifest, since a no from any other says nothing about it.
pub async fn decide(
    host: &impl Host,
    cluster: &Cluster,
    txn: TxnId,
    mut sets: BTreeSet<ReplicaSet>,
    mut round: Option<u64>,
) -> Result<Recovered, Error> {
    let (mut asked, mut failure, mut unopposed) = (BTreeSet::new(), None, Decision::Abort);
    let (decision, is_new) = loop {
        let Some(set) = sets.difference(&asked).next().cloned() else {
            break failure.map_or(Ok((unopposed, true)), Err)?;
        };
        asked.insert(set.clone());
        // All that such a set held is lost, so it must not hold up the others for ever.
        if set.quorum(cluster).nodes.is_empty() {
            continue;
        }
        match answer(host, cluster, txn, &set).await {
            Ok(Answer::Yes(proposal)) => {
                sets.extend(proposal.manifest);
                (round, unopposed) = (Some(proposal.round), Decision::Commit);
            }
            Ok(Answer::No) => break (Decision::Abort, true),
            Ok(Answer::Known(known)) => {
                round = round.or(known.round);
                break (known.decision, false);
            }
            // Another set may still say no.
            Err(error @ Error::Unavailable(_)) => failure = Some(error),
            Err(error) => return Err(error),
        }
    };
    // Whoever misses the news recovers the transaction in turn, so no answer is worth waiting for.
    let is_told = |node: &NodeId| sets.iter().any(|it| it.contains(*node)) && !host.suspects(*node);
    let nodes: Vec<NodeId> = cluster.member_ids().into_iter().filter(is_told).collect();
    let learn = Request::Learn(Box::new(Learn::of(Decided { txn, decision, round })));
    let release = Request::Locking(Box::new(LockRequest::Release(txn, None, ALL_NUMBERS)));
    for request in [learn, release] {
        for &node in &nodes {
            host.forget(send(host, cluster, node, request.clone(), None, host.timeout()));
        }
    }
    Ok(Recovered { decision, is_new })
}

/// Has one set choose. After a no, nothing of the transaction can commit under that set's locks.
pub async fn answer(
    host: &impl Host,
    cluster: &Cluster,
    txn: TxnId,
    set: &ReplicaSet,
) -> Result<Answer, Error> {
    let (term, began) = (Term::FIRST, host.now());
    let mut recovery = Recovery {
        host,
        cluster,
        txn,
        set,
        term,
        number: 0,
        patient_until: began + terms::patience(host),
    };
    let deadline = began + host.timeout();
    loop {
        match recovery.try_once().await? {
            Some(answer) => return Ok(answer),
            None if host.now() >= deadline => return Err(Error::Contended),
            None => host.sleep(MOST_BACKOFF * (1 + host.random() as u32 % 16) / 16).await,
        }
    }
}

struct Recovery<'a, H> {
    host: &'a H,
    cluster: &'a Cluster,
    txn: TxnId,
    set: &'a ReplicaSet,
    /// The highest term and ballot number that a replica has shown.
    term: Term,
    number: u64,
    /// Until when a term that was claimed is left to be opened.
    patient_until: Instant,
}

/// A try ends early with an answer, or with None if it must be made again.
type Step<T> = Result<ControlFlow<Option<Answer>, T>, Error>;

macro_rules! proceed {
    ($step:expr) => {
        match $step.await? {
            Continue(value) => value,
            Break(end) => return Ok(end),
        }
    };
}

impl<H: Host> Recovery<'_, H> {
    async fn try_once(&mut self) -> Result<Option<Answer>, Error> {
        let (host, txn, set) = (self.host, self.txn, self.set);
        let opening = proceed!(self.opening());
        self.number = self.number.saturating_add(1);
        let ballot =
            RecoveryBallot { term: opening.term, number: self.number, nonce: host.random() };

        let fence = LedgerRequest::Fence(set.clone(), txn, ballot, opening.clone());
        let mut heard = Vec::new();
        for (node, reply) in proceed!(self.ask(fence)) {
            let Some(LedgerReply::Fenced { share, round, manifest }) = reply else {
                return Ok(None);
            };
            heard.push((node, share, round, manifest));
        }
        let has_parts = |node: &NodeId| heard.iter().any(|it| it.0 == *node && it.1.is_whole());
        let lacks_parts = !set.quorum(self.cluster).nodes.iter().all(has_parts);
        let highest = heard.into_iter().max_by_key(|(_, share, ..)| share.vote);
        let yes = highest.filter(|(_, share, ..)| share.survives(txn, &opening));
        let yes = yes.and_then(|(node, share, round, manifest)| {
            Some((node, Proposal { round: round?, manifest, seal: share.seal? }))
        });
        if let Some((source, proposal)) = yes.as_ref().filter(|_| lacks_parts) {
            proceed!(self.copy_parts(*source, proposal.round));
        }
        host.failpoint("recovery-fenced").await;

        let proposal = yes.map(|(_, proposal)| proposal);
        let verdict = LedgerRequest::Verdict(set.clone(), txn, ballot, proposal.clone());
        let is_chosen = proceed!(self.ask(verdict)).iter().all(|(_, reply)| reply.is_none());
        Ok(is_chosen.then(|| proposal.map_or(Answer::No, Answer::Yes)))
    }

    /// The opening of the latest term. If that was claimed and never opened, this has it replaced.
    async fn opening(&mut self) -> Step<Opening> {
        let replies = match self.ask(LedgerRequest::Inquire(self.set.clone(), self.txn)).await? {
            Continue(replies) => replies,
            Break(end) => return Ok(Break(end)),
        };
        let mut latest = Opening::default();
        for (_, reply) in replies {
            if let Some(LedgerReply::Term { promised, opening }) = reply {
                self.term = self.term.max(promised);
                latest = std::cmp::max_by_key(latest, opening, |it| it.term);
            }
        }
        if latest.term >= self.term {
            return Ok(Continue(latest));
        }
        let is_up = !self.host.suspects(self.term.manager);
        // Its manager may be content with it, if all replicas that had the opening were removed.
        let mut ended = self.term;
        if self.host.now() >= self.patient_until {
            ended = ended.just_above();
            self.patient_until = self.host.now() + terms::patience(self.host);
        }
        terms::replace(self.host, self.cluster, self.set, ended, is_up, &|| PURPOSE.into()).await?;
        Ok(Break(None))
    }

    async fn ask(&mut self, request: LedgerRequest) -> Step<Vec<(NodeId, Option<LedgerReply>)>> {
        let replies = ask_quorum(self.host, self.cluster, self.set, request, &|| PURPOSE.into());
        let (replies, mut is_refused) = (replies.await?, false);
        for reply in replies.values().flatten() {
            match *reply {
                LedgerReply::Decided(known) => return Ok(Break(Some(Answer::Known(known)))),
                LedgerReply::Superseded(term) => self.term = self.term.max(term),
                LedgerReply::Outbid(ballot) => self.number = self.number.max(ballot.number),
                _ => continue,
            }
            is_refused = true;
        }
        Ok(if is_refused { Break(None) } else { Continue(replies.into_iter().collect()) })
    }

    /// Brings the parts to a quorum, and to any other replica that is up. A yes without them would
    /// commit writes that a strong read could miss.
    async fn copy_parts(&self, source: NodeId, round: u64) -> Step<()> {
        let Recovery { host, cluster, txn, set, .. } = *self;
        let needs = &[terms::voters(host, cluster, set).crediting(|node| node == source)];
        let gather =
            Gather { cluster, needs, purpose: &|| PURPOSE.into(), fanout: Fanout::Everyone(None) };
        let mut next = Some(0);
        while let Some(first) = next {
            let fetch = Request::Ledger(Box::new(LedgerRequest::Fetch(set.clone(), txn, first)));
            let accept = |reply| if let Reply::Ledger(reply) = reply { Some(reply) } else { None };
            let parts;
            (parts, next) = match ask_one(host, cluster, source, PURPOSE, &fetch, accept).await? {
                LedgerReply::Parts(parts, next) if next.is_none_or(|it| it > first) => {
                    (parts, next)
                }
                LedgerReply::Decided(known) => return Ok(Break(Some(Answer::Known(known)))),
                _ => return Ok(Break(None)),
            };
            if !parts.is_empty() {
                let (seals, manifest, deadline) = Default::default();
                let stage = Stage { txn, round, parts, seals, manifest, deadline, is_copied: true };
                let request = |_| Request::Stage(Box::new(stage.clone()));
                // A holder that lacked the parts would lose its lease at the verdict.
                let holders = Some(&Holders::default());
                gather
                    .run_heeding(host, holders, Reliance::Nothing, request, |_, it| done(it))
                    .await?;
            }
        }
        Ok(Continue(()))
    }
}
