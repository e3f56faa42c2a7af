//! Asks nodes until enough of them have answered to meet a set of [`Need`]s.
//!
//! Trouble with a single node is handled here: if it fails or is slow the next is asked, if it is
//! busy it is asked again, and if its state is older it is sent ours first. No peer's answer counts
//! until this node's disk is vouched for, or a restored backup could complete a quorum. Reads,
//! commits, `control`, `maintenance` and `admin` all ask through this.

mod ask;
mod exchange;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::ask::{ask_all, ask_each, ask_each_with, ask_one};
use self::exchange::{Exchange, GatherStep};
use crate::cluster::error::{Error, Shortfall};
use crate::cluster::quorum::Need;
use crate::cluster::state::Cluster;
use crate::cluster::transaction::TxnId;
use crate::document::version::NodeId;
use crate::ports::host::{Destination, Host, Instant, Ticket, TimerKind};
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
        self.run_by_node(host, request_for, |_, reply| accept(reply)).await
    }

    /// As [`Self::run`], but `accept` is also told whose reply it is.
    pub async fn run_by_node<T>(
        &self,
        host: &impl Host,
        mut request_for: impl FnMut(NodeId) -> Request,
        accept: impl Fn(NodeId, Reply) -> Option<T>,
    ) -> Result<BTreeMap<NodeId, T>, Unmet> {
        let mut exchanges = BTreeMap::new();
        let result = self.exchange(host, &mut exchanges, &mut request_for, &accept).await;
        for (&node, exchange) in &mut exchanges {
            // Take any answer that has already arrived: for a write, it saves an outbox entry.
            if let (Ok(()), GatherStep::Asked(ticket)) = (&result, &exchange.step)
                && let Some((_, Ok(reply))) = host.receive(&[*ticket], Instant::ZERO).await
                && let Some(answer) = accept(node, reply)
            {
                exchange.step = GatherStep::Answered(answer);
            }
            exchange.ticket().inspect(|&ticket| host.forget(ticket));
        }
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
        request_for: &mut impl FnMut(NodeId) -> Request,
        accept: &impl Fn(NodeId, Reply) -> Option<T>,
    ) -> Result<(), Error> {
        let (slow_after, entry, patience) = match self.fanout {
            Fanout::Fewest(slow_after) => (slow_after, None, host.timeout()),
            Fanout::Everyone(entry) => (SLOW_AFTER, entry, host.timeout()),
            Fanout::Patiently(patience) => (patience, None, patience),
        };
        let mut ask = |node, awaited: Option<&Vec<TxnId>>| {
            let (mut request, receipt) =
                (request_for(node), entry.map(|entry| Receipt { entry, node }));
            if let Request::StrongRead(read) = &mut request {
                read.awaited = awaited.cloned();
            }
            GatherStep::Asked(send(host, self.cluster, node, request, receipt, patience))
        };
        let mut deadline = host.now() + patience;
        loop {
            let now = host.now();
            let can_answer = |node| exchanges.get(&node).is_none_or(|e| !e.is_failed());
            if let Some(need) = self.needs.iter().find(|need| !need.is_met_by(can_answer)) {
                return Err(self.shortfall(need, exchanges, false));
            }
            let answered = |node| exchanges.get(&node).is_some_and(Exchange::is_answered);
            let unmet = self.needs.iter().find(|need| !need.is_met_by(answered));
            match unmet {
                // A write that needs no other node must still be sent once before this returns.
                None if !exchanges.is_empty() => return Ok(()),
                Some(need) if now >= deadline => return Err(self.shortfall(need, exchanges, true)),
                _ => {}
            }

            for (&node, exchange) in exchanges.iter_mut() {
                if matches!(exchange.step, GatherStep::Resting { until, .. } if until <= now) {
                    exchange.step = ask(node, exchange.awaited.as_ref());
                }
            }
            for need in self.needs {
                while let Some(node) = self.next_to_ask(host, need, exchanges, now) {
                    let slow_at = now + host.scaled(TimerKind::Hedge, slow_after);
                    exchanges.insert(node, Exchange::new(ask(node, None), slow_at));
                }
            }
            if unmet.is_none() {
                return Ok(());
            }

            let tickets: Vec<Ticket> = exchanges.values().filter_map(Exchange::ticket).collect();
            let wake =
                exchanges.values().filter_map(|e| e.next_event(now)).fold(deadline, Instant::min);
            let Some((ticket, outcome)) = host.receive(&tickets, wake).await else { continue };
            if let Some((&node, exchange)) =
                exchanges.iter_mut().find(|(_, e)| e.ticket() == Some(ticket))
            {
                deadline = deadline.min(after_setback(host, &outcome));
                // A large commit takes long to merge, and the read only has to see progress.
                let merged_before = exchange.merged.len();
                self.advance(host, node, exchange, outcome, accept)?;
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

pub(super) fn send(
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
