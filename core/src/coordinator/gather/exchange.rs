//! The request to one node of a [`Gather`], and what follows from each outcome of it.
//!
//! A node that is busy, behind, or in the middle of a commit is asked again. Only an answer that may
//! count towards a quorum ends as [`GatherStep::Answered`].

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Gather, send};
use crate::cluster::error::Error;
use crate::cluster::transaction::{Decision, TxnId};
use crate::document::version::NodeId;
use crate::ports::host::{Host, Instant, Ticket};
use crate::ports::trust::Trust;
use crate::protocol::message::{Failure, Outcome, Reply, Request};
use crate::protocol::staging::{Decided, Learn, LedgerReply, Mark};

const BUSY_PAUSE: Duration = Duration::from_millis(10);

pub(super) enum GatherStep<T> {
    Asked(Ticket),
    Installing(Ticket),
    /// The node is merging a committed write that the read has to wait for.
    Merging(Ticket),
    Resting {
        until: Instant,
        cause: Failure,
    },
    Answered(T),
    Failed(Failure),
}

/// The state of the request to one node.
pub(super) struct Exchange<T> {
    pub step: GatherStep<T>,
    slow_at: Instant,
    was_sent_state: bool,
    /// Whether the node answered, but was not counted because this node had yet to be vouched for.
    was_set_aside: bool,
    /// The staged transactions that a strong read met at its first try, and how many tries it made.
    pub awaited: Option<Vec<TxnId>>,
    tries: u32,
    /// The committed parts that it has asked to have merged.
    pub merged: BTreeSet<(TxnId, u32)>,
}

impl<T> Exchange<T> {
    pub fn new(step: GatherStep<T>, slow_at: Instant) -> Self {
        let (was_sent_state, was_set_aside, awaited, tries, merged) = Default::default();
        Exchange { step, slow_at, was_sent_state, was_set_aside, awaited, tries, merged }
    }

    pub fn ticket(&self) -> Option<Ticket> {
        match self.step {
            GatherStep::Asked(ticket)
            | GatherStep::Installing(ticket)
            | GatherStep::Merging(ticket) => Some(ticket),
            _ => None,
        }
    }

    pub fn is_answered(&self) -> bool {
        matches!(self.step, GatherStep::Answered(_))
    }

    pub fn is_failed(&self) -> bool {
        matches!(self.step, GatherStep::Failed(_))
    }

    pub fn is_relied_on(&self, now: Instant) -> bool {
        self.is_answered() || self.is_awaited(now)
    }

    /// Whether its answer is still expected in time.
    pub fn is_awaited(&self, now: Instant) -> bool {
        !self.is_answered() && !self.is_failed() && now < self.slow_at
    }

    pub fn may_have_acted(&self) -> bool {
        self.was_set_aside
            || matches!(
                self.step,
                GatherStep::Asked(_)
                    | GatherStep::Answered(_)
                    | GatherStep::Failed(Failure::Failed(_))
            )
    }

    /// When this exchange needs attention even if no message arrives.
    pub fn next_event(&self, now: Instant) -> Option<Instant> {
        match self.step {
            GatherStep::Resting { until, .. } => Some(until),
            _ => self.ticket().map(|_| self.slow_at).filter(|&slow_at| slow_at > now),
        }
    }
}

impl Gather<'_> {
    pub(super) fn advance<T>(
        &self,
        host: &impl Host,
        node: NodeId,
        exchange: &mut Exchange<T>,
        outcome: Outcome,
        accept: &impl Fn(NodeId, Reply) -> Option<T>,
    ) -> Result<(), Error> {
        let installing = matches!(exchange.step, GatherStep::Installing(_));
        // A non-member asks only in order to join, and does not wait to be vouched for.
        let awaits_vouching = host.trust() < Trust::Vouched && self.cluster.check_member().is_ok();
        exchange.step = match outcome {
            Ok(_) if matches!(exchange.step, GatherStep::Merging(_)) => {
                GatherStep::Resting { until: host.now(), cause: Failure::Busy }
            }
            Ok(_) if installing => {
                exchange.was_sent_state = true;
                GatherStep::Resting { until: host.now(), cause: Failure::Behind }
            }
            Ok(_) if node != self.cluster.me && awaits_vouching => {
                exchange.was_set_aside = true;
                let cause = match host.trust() {
                    Trust::CatchingUp => "this node is catching up, which needs every other node",
                    _ => "this node has just started, and has yet to compare its disk with it",
                };
                GatherStep::Resting {
                    until: host.now() + BUSY_PAUSE,
                    cause: Failure::NotDone(cause.into()),
                }
            }
            // This node is not found at its own address, so it may be a clone. Writes go to that
            // address and would be missing here, so its own read must not count towards a quorum.
            Ok(Reply::Page(_) | Reply::Summary(_))
                if node == self.cluster.me
                    && host.trust() == Trust::Vouched
                    && self.needs.iter().any(|need| need.count > 1) =>
            {
                let cause = "this node's address does not lead to it";
                GatherStep::Resting {
                    until: host.now() + BUSY_PAUSE,
                    cause: Failure::NotDone(cause.into()),
                }
            }
            Ok(Reply::Ledger(LedgerReply::Marked(marks))) => {
                self.await_marks(host, node, exchange, &marks)
            }
            Ok(reply) => accept(node, reply).map_or_else(
                || GatherStep::Failed(Failure::unexpected_reply()),
                GatherStep::Answered,
            ),
            Err(Failure::Ahead(later)) if self.cluster.is_followed_by(&later) => {
                exchange.step = GatherStep::Failed(Failure::Busy);
                return Err(Error::Stale(later));
            }
            // A node that was just admitted answers `Stranger` until it is sent the state.
            Err(Failure::Behind | Failure::Stranger) if !installing && !exchange.was_sent_state => {
                let install = Request::Install(Box::new(self.cluster.state.clone()));
                GatherStep::Installing(send(
                    host,
                    self.cluster,
                    node,
                    install,
                    None,
                    host.timeout(),
                ))
            }
            Err(cause @ (Failure::Busy | Failure::Starting)) => {
                GatherStep::Resting { until: host.now() + BUSY_PAUSE, cause }
            }
            Err(failure) => GatherStep::Failed(failure),
        };
        Ok(())
    }

    /// The decision is usually on its way already, so the first tries follow each other at once. If it
    /// is not, the replica's node has the transaction recovered.
    fn await_marks<T>(
        &self,
        host: &impl Host,
        node: NodeId,
        exchange: &mut Exchange<T>,
        marks: &[Mark],
    ) -> GatherStep<T> {
        exchange.awaited = Some(marks.iter().map(|mark| mark.txn).collect());
        exchange.tries += 1;
        if let Some(&Mark { txn, part, .. }) = marks.iter().find(|mark| mark.is_committed) {
            exchange.merged.insert((txn, part));
            let decided = Decided { txn, decision: Decision::Commit, round: None };
            let learn = Request::Learn(Box::new(Learn { first_part: part, ..Learn::of(decided) }));
            return GatherStep::Merging(send(
                host,
                self.cluster,
                node,
                learn,
                None,
                host.timeout(),
            ));
        }
        let pause =
            Duration::from_millis(exchange.tries.saturating_sub(2).into()).min(2 * BUSY_PAUSE);
        let cause = Failure::NotDone("it has a write staged whose transaction is undecided".into());
        GatherStep::Resting { until: host.now() + pause, cause }
    }
}
