//! Makes a [`Gather`] at a strong level heed read leases.
//!
//! A replica's answer counts only once each holder that it names has answered too, or has lost that
//! replica's grant. So nothing is acknowledged or shown that a holder could miss. A holder that is
//! slow has its grants revoked, which takes at most as long as one lasts.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::exchange::Exchange;
use super::{Gather, SLOW_AFTER, ask_one, send};
use crate::cluster::error::Error;
use crate::cluster::lease::GRANT_TIME;
use crate::cluster::placement::Placement;
use crate::cluster::quorum::{Level, Need};
use crate::cluster::state::{Cluster, CollectionId};
use crate::document::version::NodeId;
use crate::ports::host::{Host, Instant, Ticket, TimerKind};
use crate::protocol::leasing::{LeaseReply, LeaseRequest, Standing};
use crate::protocol::message::{Outcome, Reply, Request};

/// The least that a holder may take longer than a quorum does, before its grants are revoked.
const HOLDER_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Grant {
    grantor: NodeId,
    holder: NodeId,
}

/// What follows from an answer that a replica gave under its own lease.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Reliance {
    #[default]
    Nothing,
    /// A quorum must answer, but no holder, since all that this replica shows is settled. The caller
    /// must compare the answers. Whether it sees all acknowledged writes then depends on no clock.
    Settled,
    /// No other replica is needed for this collection.
    Enough(CollectionId),
}

impl Reliance {
    /// For the first round of a read of these lists.
    pub fn of_read(
        host: &impl Host,
        cluster: &Cluster,
        collection: CollectionId,
        placement: &Placement,
        mut lists: impl Iterator<Item = usize>,
        level: Level,
    ) -> Reliance {
        let allows_lease = |list| Reliance::allows_lease(cluster, placement, list, level);
        match host.relies_on_leases() && lists.all(allows_lease) {
            true => Reliance::Enough(collection),
            false => Reliance::Settled,
        }
    }

    /// Any level above a majority promises to see some weak writes, which wait for no holder.
    pub fn allows_lease(
        cluster: &Cluster,
        placement: &Placement,
        list: usize,
        level: Level,
    ) -> bool {
        cluster.is_strong(placement, list, level)
            && placement.lists()[list].len() > 1
            && placement.is_met_by_staging(list, level)
    }
}

/// The grants that replicas have named to one operation. It keeps them from one gather to the next,
/// since a later one may count a replica without asking it again.
#[derive(Default)]
pub struct Holders(RefCell<BTreeSet<Grant>>);

impl Holders {
    pub fn add(&self, grantor: NodeId, holders: &[NodeId]) {
        self.0.borrow_mut().extend(holders.iter().map(|&holder| Grant { grantor, holder }));
    }

    pub fn nodes(&self) -> BTreeSet<NodeId> {
        self.0.borrow().iter().map(|it| it.holder).collect()
    }
}

enum Revocation {
    Asked(Ticket),
    Resting(Instant),
    Done,
}

/// The state of one gather. A revocation is of no use to another, whose grant may be a later one.
pub(super) struct Heeding<'a> {
    /// None at a weak level.
    holders: Option<&'a Holders>,
    reliance: Reliance,
    alone: BTreeSet<NodeId>,
    revocations: BTreeMap<Grant, Revocation>,
    began: Instant,
    /// Set once only holders are awaited.
    revoke_at: Option<Instant>,
}

type Exchanges<T> = BTreeMap<NodeId, Exchange<T>>;

impl<'a> Heeding<'a> {
    pub fn new(host: &impl Host, holders: Option<&'a Holders>, reliance: Reliance) -> Self {
        let (alone, revocations, revoke_at) = Default::default();
        Heeding { holders, reliance, alone, revocations, began: host.now(), revoke_at }
    }

    pub fn wants_lease(&self) -> bool {
        matches!(self.reliance, Reliance::Enough(_))
    }

    /// Notes what `node` said beside an answer.
    pub fn hear(&mut self, host: &impl Host, node: NodeId, standing: &Standing) {
        let Some(holders) = self.holders else { return };
        holders.add(node, &standing.holders);
        self.forget_revocations(host, |grant| grant.grantor == node);
        self.alone.extend(standing.is_alone.then_some(node));
        if let Reliance::Enough(collection) = self.reliance {
            host.note_lease(node, collection, standing.is_alone);
        }
    }

    /// Whether no other replica is worth asking yet, since one is expected to answer alone.
    pub fn awaits_one<T>(
        &self,
        host: &impl Host,
        need: &Need,
        exchanges: &Exchanges<T>,
        now: Instant,
    ) -> bool {
        let Reliance::Enough(collection) = self.reliance else { return false };
        need.nodes.iter().any(|&node| {
            self.alone.contains(&node)
                || (exchanges.get(&node).is_some_and(|it| it.is_awaited(now))
                    && host.expects_lease(node, collection))
        })
    }

    pub fn is_met<T>(
        &self,
        gather: &Gather,
        need: &Need,
        exchanges: &Exchanges<T>,
        now: Instant,
    ) -> bool {
        let is = |node, what: &dyn Fn(&Exchange<T>) -> bool| exchanges.get(&node).is_some_and(what);
        let has_answered = |node| is(node, &Exchange::is_answered);
        if self.is_waived(need) {
            // Another replica that was asked may be the one that sends the content.
            let is_awaited = |&node: &NodeId| is(node, &|it| it.is_awaited(now));
            return need.is_met_by(has_answered)
                || (self.wants_lease() && !need.nodes.iter().any(is_awaited));
        }
        let open = self.open_grants(gather, need, exchanges);
        need.is_met_by(|node| has_answered(node) && open.iter().all(|it| it.grantor != node))
            && open.iter().all(|it| need.nodes.contains(&it.grantor))
    }

    fn is_waived(&self, need: &Need) -> bool {
        self.reliance != Reliance::Nothing && need.nodes.iter().any(|it| self.alone.contains(it))
    }

    /// The grants that keep a replica from counting towards `need`.
    fn open_grants<T>(&self, gather: &Gather, need: &Need, exchanges: &Exchanges<T>) -> Vec<Grant> {
        let Some(Holders(grants)) = self.holders.filter(|_| !self.is_waived(need)) else {
            return Vec::new();
        };
        let has_answered = |node| exchanges.get(&node).is_some_and(Exchange::is_answered);
        let counts =
            |node| if need.nodes.contains(&node) { has_answered(node) } else { need.credit > 0 };
        // A holder that was removed is in no need, but may not know that.
        let may_miss_it = |node| {
            !has_answered(node)
                && (gather.needs.iter().any(|it| it.nodes.contains(&node))
                    || gather.cluster.member(node).is_none())
        };
        let is_open = |it: &&Grant| {
            counts(it.grantor)
                && may_miss_it(it.holder)
                && !matches!(self.revocations.get(it), Some(Revocation::Done))
        };
        grants.borrow().iter().filter(is_open).copied().collect()
    }

    /// Revokes the grants that `need` has waited for long enough. Returns the holders to ask.
    pub fn pursue<T>(
        &mut self,
        host: &impl Host,
        gather: &Gather,
        need: &Need,
        exchanges: &Exchanges<T>,
        now: Instant,
    ) -> BTreeSet<NodeId> {
        let (cluster, open) = (gather.cluster, self.open_grants(gather, need, exchanges));
        let has_quorum =
            need.is_met_by(|node| exchanges.get(&node).is_some_and(Exchange::is_answered));
        if has_quorum && !open.is_empty() {
            let patience = host.scaled(TimerKind::Patience, HOLDER_PATIENCE).max(now - self.began);
            self.revoke_at.get_or_insert(now + patience.min(host.timeout() / 4));
        }
        let mut to_ask = BTreeSet::new();
        for grant @ Grant { grantor, holder } in open {
            let is_out = cluster.member(holder).is_none() || host.suspects(holder);
            let has_failed = exchanges.get(&holder).is_some_and(Exchange::is_failed);
            to_ask.extend((!is_out && !exchanges.contains_key(&holder)).then_some(holder));
            let is_due = match self.revocations.get(&grant) {
                None => is_out || has_failed || self.revoke_at.is_some_and(|at| at <= now),
                Some(Revocation::Resting(until)) => *until <= now,
                Some(Revocation::Asked(_) | Revocation::Done) => false,
            };
            if is_due {
                let request = Request::Leasing(LeaseRequest::Revoke(holder));
                let ticket = send(host, cluster, grantor, request, None, host.timeout());
                self.revocations.insert(grant, Revocation::Asked(ticket));
            }
        }
        to_ask
    }

    /// How far the gather may run past its deadline. Otherwise, under a short timeout, a holder's death
    /// would fail what a quorum has answered.
    pub fn overtime(&self) -> Duration {
        self.revoke_at.map_or(Duration::ZERO, |_| GRANT_TIME)
    }

    pub fn tickets(&self) -> impl Iterator<Item = Ticket> {
        self.revocations
            .values()
            .filter_map(|it| if let Revocation::Asked(ticket) = it { Some(*ticket) } else { None })
    }

    pub fn next_event(&self, now: Instant) -> Option<Instant> {
        let rests = self
            .revocations
            .values()
            .filter_map(|it| if let Revocation::Resting(until) = it { Some(*until) } else { None });
        rests.chain(self.revoke_at).filter(|&at| at > now).min()
    }

    /// Takes the outcome of one of [`Self::tickets`].
    pub fn advance(&mut self, host: &impl Host, ticket: Ticket, outcome: &Outcome) {
        let is_meant =
            |it: &&mut Revocation| matches!(it, Revocation::Asked(its) if *its == ticket);
        if let Some(revocation) = self.revocations.values_mut().find(is_meant) {
            *revocation = match *outcome {
                Ok(Reply::Leasing(LeaseReply::Revoked(None))) => Revocation::Done,
                Ok(Reply::Leasing(LeaseReply::Revoked(Some(left)))) => {
                    Revocation::Resting(host.now() + left.min(GRANT_TIME))
                }
                _ => Revocation::Resting(host.now() + SLOW_AFTER),
            };
        }
    }

    pub fn end(mut self, host: &impl Host) {
        self.forget_revocations(host, |_| true);
    }

    fn forget_revocations(&mut self, host: &impl Host, is_meant: impl Fn(&Grant) -> bool) {
        for (_, revocation) in self.revocations.extract_if(.., |grant, _| is_meant(grant)) {
            if let Revocation::Asked(ticket) = revocation {
                host.forget(ticket);
            }
        }
    }
}

/// Returns once each of `holders` has lost the grant that it had from any of `grantors`.
pub async fn revoke(
    host: &impl Host,
    cluster: &Cluster,
    grantors: &[NodeId],
    holders: &[NodeId],
) -> Result<(), Error> {
    let pairs = grantors
        .iter()
        .flat_map(|&grantor| holders.iter().map(move |&holder| Grant { grantor, holder }));
    let (mut running, deadline) = (Vec::from_iter(pairs), host.now() + host.timeout() + GRANT_TIME);
    while !running.is_empty() {
        let mut longest = Duration::ZERO;
        for grant in std::mem::take(&mut running) {
            let request = &Request::Leasing(LeaseRequest::Revoke(grant.holder));
            let accept = |reply| {
                if let Reply::Leasing(LeaseReply::Revoked(left)) = reply {
                    Some(left)
                } else {
                    None
                }
            };
            if let Some(left) =
                ask_one(host, cluster, grant.grantor, "end a read lease", request, accept).await?
            {
                longest = longest.max(left.min(GRANT_TIME));
                running.push(grant);
            }
        }
        if !running.is_empty() && host.now() >= deadline {
            return Err(Error::Contended);
        }
        host.sleep(longest).await;
    }
    Ok(())
}
