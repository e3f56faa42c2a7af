//! Asks nodes until enough of them have answered to meet a set of [`Need`]s.
//!
//! Trouble with a single node is handled here: if it fails or is slow the next is asked, if it is
//! busy it is asked again, and if its state is older it is sent ours first. No peer's answer counts
//! until this node's disk is vouched for, or a restored backup could complete a quorum. Reads,
//! commits, `control`, `maintenance` and `admin` all ask through this.

mod ask;
mod exchange;
mod holders;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::ask::{ask_all, ask_each, ask_each_with, ask_one};
use self::exchange::{Exchange, GatherStep};
use self::holders::Heeding;
pub use self::holders::{Holders, Reliance, revoke};
use crate::cluster::error::{Error, Shortfall};
use crate::cluster::quorum::Need;
use crate::cluster::state::Cluster;
use crate::cluster::transaction::TxnId;
use crate::document::version::NodeId;
use crate::ports::host::{Destination, Host, Instant, Ticket, TimerKind};
use crate::protocol::leasing::Standing;
use crate::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use crate::protocol::outbox::{EntryId, Receipt};
use crate::protocol::staging::LedgerReply;

/// After this long another node is asked as well, though the slow node's answer still counts.
pub const SLOW_AFTER: Duration = Duration::from_millis(50);

pub struct Gather<'a> {
    pub cluster: &'a Cluster,
    pub needs: &'a [Need],
    /// Completes the error message "too few nodes answered to …".
    pub purpose: &'a dyn Fn() -> String,
    pub fanout: Fanout,
}

#[derive(Clone, Copy)]
pub enum Fanout {
    /// Ask as few nodes as the needs allow, and one more for each that takes longer than this.
    Fewest(Duration),
    /// Ask every node that is not suspected, and suspected ones only if needed. Acknowledgements
    /// count as receipts for the outbox entry, if one is given.
    Everyone(Option<EntryId>),
    /// Like `Fewest`, but wait this long in place of the usual timeout.
    Patiently(Duration),
}

/// Why the needs were not met.
pub struct Unmet {
    pub error: Error,
    /// Whether any node may have carried the request out.
    pub reached_any: bool,
}

impl From<Unmet> for Error {
    fn from(unmet: Unmet) -> Error {
        unmet.error
    }
}

impl Gather<'_> {
    /// Asks until every need is met, and returns the answers by node. `request_for` may be called
    /// more than once for a node. `accept` extracts the expected reply, and any other is a failure.
    pub async fn run<T>(
        &self,
        host: &impl Host,
        request_for: impl FnMut(NodeId) -> Request,
        accept: impl Fn(Reply) -> Option<T>,
    ) -> Result<BTreeMap<NodeId, T>, Unmet> {
        self.run_heeding(host, None, Reliance::Nothing, request_for, |_, reply| accept(reply)).await
    }

    /// As [`Self::run`], but `accept` is also told whose reply it is. Whatever is at a strong level
    /// must pass `holders`, so that the holders of read leases take part too.
    pub async fn run_heeding<T>(
        &self,
        host: &impl Host,
        holders: Option<&Holders>,
        reliance: Reliance,
        mut request_for: impl FnMut(NodeId) -> Request,
        accept: impl Fn(NodeId, Reply) -> Option<T>,
    ) -> Result<BTreeMap<NodeId, T>, Unmet> {
        let mut exchanges = BTreeMap::new();
        let mut heeding = Heeding::new(host, holders, reliance);
        let result =
            self.exchange(host, &mut exchanges, &mut heeding, &mut request_for, &accept).await;
        for (&node, exchange) in &mut exchanges {
            // Take any answer that has already arrived: for a write, it saves an outbox entry.
            if let (Ok(()), GatherStep::Asked(ticket)) = (&result, &exchange.step)
                && let Some((_, Ok(reply))) = host.receive(&[*ticket], Instant::ZERO).await
                && let (reply, standing) = reply.split()
                && let Some(answer) = accept(node, reply)
            {
                heeding.hear(host, node, &standing);
                exchange.step = GatherStep::Answered(answer);
            }
            exchange.ticket().inspect(|&ticket| host.forget(ticket));
        }
        heeding.end(host);
        if let Err(error) = result {
            return Err(Unmet {
                error,
                reached_any: exchanges.values().any(Exchange::may_have_acted),
            });
        }
        let answer = |(node, exchange): (NodeId, Exchange<T>)| match exchange.step {
            GatherStep::Answered(answer) => Some((node, answer)),
            _ => None,
        };
        Ok(exchanges.into_iter().filter_map(answer).collect())
    }

    async fn exchange<T>(
        &self,
        host: &impl Host,
        exchanges: &mut BTreeMap<NodeId, Exchange<T>>,
        heeding: &mut Heeding<'_>,
        request_for: &mut impl FnMut(NodeId) -> Request,
        accept: &impl Fn(NodeId, Reply) -> Option<T>,
    ) -> Result<(), Error> {
        let (slow_after, entry, patience) = match self.fanout {
            Fanout::Fewest(slow_after) => (slow_after, None, host.timeout()),
            Fanout::Everyone(entry) => (SLOW_AFTER, entry, host.timeout()),
            Fanout::Patiently(patience) => (patience, None, patience),
        };
        let wants_lease = heeding.wants_lease();
        let mut ask = |node, awaited: Option<&Vec<TxnId>>| {
            let (mut request, receipt) =
                (request_for(node), entry.map(|entry| Receipt { entry, node }));
            if let Request::StrongRead(read) = &mut request {
                (read.awaited, read.wants_lease) = (awaited.cloned(), wants_lease);
            }
            GatherStep::Asked(send(host, self.cluster, node, request, receipt, patience))
        };
        let mut deadline = host.now() + patience;
        loop {
            let now = host.now();
            let can_answer = |node| exchanges.get(&node).is_none_or(|e| !e.is_failed());
            let unmet =
                self.needs.iter().filter(|need| !heeding.is_met(self, need, exchanges, now));
            let unmet = Vec::from_iter(unmet);
            if let Some(need) = unmet.iter().find(|need| !need.is_met_by(can_answer)) {
                return Err(self.shortfall(need, exchanges, false));
            }
            match unmet.first() {
                // A write that needs no other node must still be sent once before this returns.
                None if !exchanges.is_empty() => return Ok(()),
                Some(need) if now >= deadline + heeding.overtime() => {
                    return Err(self.shortfall(need, exchanges, true));
                }
                _ => {}
            }

            for (&node, exchange) in exchanges.iter_mut() {
                if matches!(exchange.step, GatherStep::Resting { until, .. } if until <= now) {
                    exchange.step = ask(node, exchange.awaited.as_ref());
                }
            }
            let slow_at = now + host.scaled(TimerKind::Hedge, slow_after);
            for need in self.needs {
                while !heeding.awaits_one(host, need, exchanges, now)
                    && let Some(node) = self.next_to_ask(host, need, exchanges, now)
                {
                    exchanges.insert(node, Exchange::new(ask(node, None), slow_at));
                }
            }
            if unmet.is_empty() {
                return Ok(());
            }
            for need in unmet {
                for holder in heeding.pursue(host, self, need, exchanges, now) {
                    exchanges.insert(holder, Exchange::new(ask(holder, None), slow_at));
                }
            }

            let tickets = exchanges.values().filter_map(Exchange::ticket).chain(heeding.tickets());
            let events = exchanges.values().filter_map(|it| it.next_event(now));
            let wake = events
                .chain(heeding.next_event(now))
                .fold(deadline + heeding.overtime(), Instant::min);
            let Some((ticket, outcome)) = host.receive(&Vec::from_iter(tickets), wake).await else {
                continue;
            };
            heeding.advance(host, ticket, &outcome);
            if let Some((&node, exchange)) =
                exchanges.iter_mut().find(|(_, e)| e.ticket() == Some(ticket))
            {
                deadline = deadline.min(after_setback(host, &outcome));
                // A large commit takes long to merge, and the read only has to see progress.
                let merged_before = exchange.merged.len();
                let mut standing = Standing::default();
                let outcome = outcome.map(|reply| {
                    let (reply, its) = reply.split();
                    standing = its;
                    reply
                });
                self.advance(host, node, exchange, outcome, accept)?;
                if exchange.is_answered() {
                    heeding.hear(host, node, &standing);
                }
                if exchange.merged.len() > merged_before {
                    deadline = host.now() + patience;
                }
            }
        }
    }

    fn next_to_ask<T>(
        &self,
        host: &impl Host,
        need: &Need,
        exchanges: &BTreeMap<NodeId, Exchange<T>>,
        now: Instant,
    ) -> Option<NodeId> {
        let unasked = need.nodes.iter().copied().filter(|node| !exchanges.contains_key(node));
        // Ties go to the next id after our own. So all of this node's sessions ask the same peer,
        // in larger batches, while other nodes ask others. With several needs their own order is
        // kept, since it lets one answer count towards more of them.
        let turn = |node: NodeId| match self.needs {
            [_] => node.0.wrapping_sub(self.cluster.me.0),
            _ => 0,
        };
        let best = unasked.min_by_key(|&node| {
            (
                node != self.cluster.me,
                host.suspects(node),
                self.cluster.distance(node),
                host.lags(node),
                turn(node),
            )
        })?;
        let short =
            !need.is_met_by(|node| exchanges.get(&node).is_some_and(|e| e.is_relied_on(now)));
        let unconditional = matches!(self.fanout, Fanout::Everyone(_)) && !host.suspects(best);
        (short || unconditional).then_some(best)
    }

    fn shortfall<T>(
        &self,
        need: &Need,
        exchanges: &BTreeMap<NodeId, Exchange<T>>,
        timed_out: bool,
    ) -> Error {
        let failure_of = |node: &NodeId| {
            let cause = match &exchanges.get(node)?.step {
                GatherStep::Failed(failure) => failure.to_string(),
                GatherStep::Resting { cause, .. } if timed_out => cause.to_string(),
                GatherStep::Asked(_) | GatherStep::Installing(_) | GatherStep::Merging(_)
                    if timed_out =>
                {
                    Failure::timed_out().to_string()
                }
                _ => return None,
            };
            Some((self.cluster.name_of(*node).to_string(), cause))
        };
        let failures: Vec<_> = need.nodes.iter().filter_map(failure_of).collect();
        let total = need.nodes.len() + need.credit;
        Error::Unavailable(Box::new(Shortfall {
            purpose: (self.purpose)(),
            level: need.level,
            needed: need.count + need.credit,
            available: total - failures.len(),
            total,
            failures,
        }))
    }
}

/// Until when the other replicas are waited for, after one has given no vote. The caller has another
/// way to go on, and the others may be dead. Staging all parts again costs more than a recovery.
fn after_setback(host: &impl Host, outcome: &Outcome) -> Instant {
    let (kind, wait) = match outcome {
        Ok(Reply::Ledger(LedgerReply::Refused)) => (TimerKind::Hedge, SLOW_AFTER),
        Ok(Reply::Ledger(LedgerReply::Incomplete)) => (TimerKind::Patience, 10 * SLOW_AFTER),
        _ => return Instant::MAX,
    };
    host.now() + host.scaled(kind, wait)
}

/// An `accept` function for requests whose reply is `Done`.
pub fn done(reply: Reply) -> Option<()> {
    matches!(reply, Reply::Done).then_some(())
}

pub(crate) fn send(
    host: &impl Host,
    cluster: &Cluster,
    node: NodeId,
    request: Request,
    receipt: Option<Receipt>,
    patience: Duration,
) -> Ticket {
    host.send(
        Destination::of(cluster, node),
        Envelope::new(cluster, node, request),
        receipt,
        patience,
    )
}
