//! The requests that a link answers as a lock manager, and their replies.
//!
//! `coordinator::locks` sends them, and `transport::lock_manager` answers from memory. None waits
//! for a lock, since a connection answers in order: a waiter is queued, and told later.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::lock::Lock;
use crate::cluster::replica_set::{ReplicaSet, Term};
use crate::cluster::transaction::TxnId;
use crate::document::version::Micros;

/// A transaction numbers its locks upwards from 1, and never uses a number again. So a release that
/// arrives late frees nothing that was asked for after it.
pub type LockNumber = u64;
pub const ALL_NUMBERS: Range<LockNumber> = 0..LockNumber::MAX;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LockRequest {
    Acquire(Acquire),
    /// Free these locks, and end these waits: in one set, or in all.
    Release(TxnId, Option<ReplicaSet>, Range<LockNumber>),
    /// From a manager to the link of the waiter's node.
    Granted(Grant),
    /// Only from the node itself: answer once this grant has come.
    Await(Grant),
    /// Name a term above this one, for the asker to open on your behalf.
    Nominate(ReplicaSet, Term),
    /// The term is open. Manage it, beginning with the survivors' locks.
    Manage(ReplicaSet, Term, Vec<(TxnId, Vec<Lock>)>),
    /// Which transactions have held or awaited locks for this long?
    Owners(Duration),
    Waits,
    Holds,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acquire {
    pub set: ReplicaSet,
    pub term: Term,
    pub txn: TxnId,
    /// Granted in this order. Asking again for one that is held or awaited changes nothing.
    pub locks: Vec<(LockNumber, Lock)>,
    /// With the waiter's `deadlock_timeout`, the first lock that conflicts is queued, and the rest
    /// are left for another request. Without, each that conflicts is refused.
    pub queues: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Grant {
    pub txn: TxnId,
    pub number: LockNumber,
    pub term: Term,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LockReply {
    /// The locks that conflict, each with the transactions in its way.
    Conflicts(Vec<(LockNumber, Vec<TxnId>)>),
    /// This link does not manage that term, and never will.
    Unmanaged,
    Nominated(Term),
    /// No new term is needed, since this link manages or is opening this one.
    Managed(Term),
    Owners(Vec<(ReplicaSet, TxnId)>),
    /// Each term that this link manages, even one that has ended without its knowing, with its waits.
    Waits(Vec<(ReplicaSet, Term, Vec<Wait>)>),
    Holds(Vec<(TxnId, Lock)>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub txn: TxnId,
    pub lock: Lock,
    pub blockers: Vec<TxnId>,
    /// By the manager's wall clock.
    pub since: Micros,
    pub deadlock_timeout: Duration,
}

/// A process that runs a transaction which others know of, or that waits for an ordinary lock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionStatus {
    pub process: u32,
    pub txn: Option<TxnId>,
    /// The processes of the same node whose ordinary locks are in its way.
    pub blocked_by: Vec<u32>,
}
