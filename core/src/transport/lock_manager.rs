//! The link's part in locking: it keeps the locks of the replica sets that this node manages, and
//! wakes this node's sessions when their locks are granted.
//!
//! All of it is in memory. That is safe because a link manages only a term that it named itself, and
//! only once, so after a restart it needs a new term, which replicas accept in place of the old. The
//! [`super::router::Router`] calls this.

use std::collections::BTreeMap;
use std::time::Duration;

use super::lock_table::LockTable;
use super::socket::LinkHost;
use crate::cluster::replica_set::{ReplicaSet, Term};
use crate::document::version::{MAX_COUNT, NodeId};
use crate::ports::host::{Instant, TimerKind};
use crate::protocol::locking::{Grant, LockReply, LockRequest};
use crate::protocol::message::{Failure, Outcome, Reply};

/// How long one process has to open a term, before another may try.
const OPENING_TIME: Duration = Duration::from_secs(1);
/// A grant can overtake the reply that says to wait for it. One that is dropped too early only
/// delays its session, which also asks the manager again.
const GRANTS_KEPT_FOR: Duration = Duration::from_secs(1);

/// `A` is whoever awaits a grant.
pub struct LockManager<A> {
    tables: BTreeMap<ReplicaSet, (Term, LockTable)>,
    /// The terms that are being opened, each with the time until which no other is named.
    nominations: BTreeMap<ReplicaSet, (Term, Instant)>,
    sleepers: BTreeMap<Grant, (A, Instant)>,
    unclaimed: BTreeMap<Grant, Instant>,
    /// Grants for the caller to send to other nodes.
    pub to_send: Vec<Grant>,
    /// Those whose grant has come, for the caller to answer.
    pub woken: Vec<A>,
}

impl<A> Default for LockManager<A> {
    fn default() -> Self {
        let (tables, nominations, sleepers, unclaimed, to_send, woken) = Default::default();
        LockManager { tables, nominations, sleepers, unclaimed, to_send, woken }
    }
}

impl<A> LockManager<A> {
    pub fn answer(
        &mut self,
        host: &impl LinkHost,
        me: NodeId,
        request: &LockRequest,
        now: Instant,
    ) -> Outcome {
        let tables = || self.tables.values().map(|(_, table)| table);
        Ok(Reply::Locking(match request {
            LockRequest::Acquire(acquire)
                if self.opening(&acquire.set, now) == Some(acquire.term) =>
            {
                return Err(Failure::Busy);
            }
            LockRequest::Acquire(acquire) => match self.tables.get_mut(&acquire.set) {
                Some((term, table)) if *term == acquire.term => {
                    LockReply::Conflicts(table.acquire(acquire, now, host.wall_clock()))
                }
                _ => LockReply::Unmanaged,
            },
            LockRequest::Release(txn, only, numbers) => {
                let mut grants = Vec::new();
                for (set, (term, table)) in &mut self.tables {
                    if only.as_ref().is_none_or(|only| only == set) {
                        let grant = |(txn, number)| Grant { txn, number, term: *term };
                        grants.extend(table.release(*txn, numbers).into_iter().map(grant));
                    }
                }
                grants.into_iter().for_each(|grant| self.deliver(me, grant, now));
                return Ok(Reply::Done);
            }
            LockRequest::Granted(grant) if grant.txn.node == me => {
                self.deliver(me, *grant, now);
                return Ok(Reply::Done);
            }
            LockRequest::Nominate(set, above) if set.contains(me) && above.number < MAX_COUNT => {
                let managed = self.tables.get(set).map(|(term, _)| *term);
                match managed.max(self.opening(set, now)).filter(|term| term >= above) {
                    Some(term) => LockReply::Managed(term),
                    None => {
                        let term =
                            Term { number: above.number + 1, manager: me, nonce: host.random() };
                        let until = now + host.scaled(TimerKind::Patience, OPENING_TIME);
                        self.nominations.insert(set.clone(), (term, until));
                        LockReply::Nominated(term)
                    }
                }
            }
            LockRequest::Manage(set, term, survivors) => {
                if self.nominations.get(set).is_some_and(|(named, _)| named == term) {
                    self.nominations.remove(set);
                    // Their locks count as old at once, since their sessions will not free them.
                    let table = LockTable::new(survivors, Instant::ZERO);
                    self.tables.insert(set.clone(), (*term, table));
                }
                return Ok(Reply::Done);
            }
            LockRequest::Owners(age) => {
                let owners = self.tables.iter().flat_map(|(set, (_, table))| {
                    table.owners_since(now.saturating_sub(*age)).map(|txn| (set.clone(), txn))
                });
                LockReply::Owners(owners.collect())
            }
            LockRequest::Waits => {
                let all = self.tables.iter();
                LockReply::Waits(
                    all.map(|(set, (term, it))| (set.clone(), *term, it.waits().collect()))
                        .collect(),
                )
            }
            LockRequest::Holds => LockReply::Holds(tables().flat_map(LockTable::holds).collect()),
            LockRequest::Granted(_) | LockRequest::Nominate(..) | LockRequest::Await(_) => {
                return Err(Failure::not_served());
            }
        }))
    }

    fn opening(&self, set: &ReplicaSet, now: Instant) -> Option<Term> {
        self.nominations.get(set).filter(|(_, until)| now < *until).map(|(term, _)| *term)
    }

    fn deliver(&mut self, me: NodeId, grant: Grant, now: Instant) {
        if grant.txn.node != me {
            self.to_send.push(grant);
        } else if let Some((sleeper, _)) = self.sleepers.remove(&grant) {
            self.woken.push(sleeper);
        } else {
            self.unclaimed.insert(grant, now + GRANTS_KEPT_FOR);
        }
    }

    /// Puts `asker` among the woken once `grant` has come. It is forgotten after `until`.
    pub fn await_grant(&mut self, grant: Grant, asker: A, until: Instant) {
        match self.unclaimed.remove(&grant) {
            Some(_) => self.woken.push(asker),
            None => drop(self.sleepers.insert(grant, (asker, until))),
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.sleepers.retain(|_, (_, until)| now < *until);
        self.unclaimed.retain(|_, until| now < *until);
    }
}
