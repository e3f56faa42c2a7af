//! The errors that the core's operations return, with their messages.
//!
//! The extension gives each kind its SQLSTATE and its hint, in `src/runtime/error.rs`. A failure
//! that may have left a write in effect must be wrapped in [`Error::InDoubt`], or a client would
//! take the write as not done.

use std::fmt;

use uuid::Uuid;

use super::feature_level::FeatureLevel;
use super::quorum::Level;
use super::reference::ReferenceError;
use super::state::{Address, CollectionName, State};
use crate::document::identity::IdentityError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("too few nodes answered to {}", .0.purpose)]
    Unavailable(Box<Shortfall>),
    /// The change failed after part of it had been sent, so it may still take effect.
    #[error(transparent)]
    InDoubt(Box<Error>),
    /// A peer has this later state. Operations start over with it, so users never see this error.
    #[error("the cluster's state has changed")]
    Stale(Box<State>),
    /// Background work took so long that replicas now refuse writes made from what it read.
    #[error("the GC watermark kept moving past what this call had read")]
    Outdated,
    #[error("this node's clock is more than a minute from those of most other nodes")]
    ClockSkewed,
    #[error("this node takes no writes while it joins or leaves the cluster")]
    InTransit,
    #[error(
        "this node has just started, and has yet to compare its disk with what other nodes remember"
    )]
    Starting,
    #[error("this node was started from a copy of its data directory, and is catching up")]
    CatchingUp,
    #[error("this node takes no writes, because its address in the cluster does not lead to it")]
    NotAtHome,
    #[error("this node is fenced, and no longer a member of its cluster")]
    Removed,
    #[error(
        "{feature} needs feature level {needed} (pg_ring {}), and the cluster is at level {current}",
        needed.release()
    )]
    FeatureLevelTooLow { feature: &'static str, needed: FeatureLevel, current: FeatureLevel },
    #[error("job {0} is still changing where documents are: {1}")]
    ChangeUnderWay(u64, String),
    #[error("the change has begun, and cannot go on for now: {0}")]
    ChangeStalled(String),
    #[error("other changes to the cluster kept getting ahead of this one")]
    Contended,
    #[error("document {id} does not exist in collection \"{collection}\"")]
    NoDocument { collection: CollectionName, id: Uuid },
    #[error("document {id} in collection \"{collection}\" expired before the commit")]
    Expired { collection: CollectionName, id: Uuid },
    /// Holds a description of what is damaged.
    #[error("{0} is damaged, and cannot be read")]
    Damaged(String),
    /// Holds a description of what is too deep, and the limit.
    #[error("{0} is nested more than {1} levels deep")]
    TooDeep(&'static str, usize),
    #[error("{name:?} {complaint}")]
    UnclearField { name: String, complaint: &'static str },
    #[error("the patched document would have {bytes} bytes as text, and the limit is {limit}")]
    TooLarge { bytes: usize, limit: usize },
    #[error("too many of the document's fields have been written since it was put")]
    TooManyFields,
    #[error("field {field:?} is {found}, and cannot be used as {needed}")]
    WrongType { field: String, found: &'static str, needed: &'static str },
    #[error("the document has too many operations that are not folded yet")]
    TooManyOperations,
    #[error("document {id} in collection \"{collection}\" {complaint}")]
    ConditionFailed { collection: CollectionName, id: Uuid, complaint: &'static str },
    #[error("other writes to the document kept getting ahead of this call")]
    HotDocument,
    #[error("the collection was dropped or truncated")]
    CollectionDropped,
    #[error("collection \"{0}\" does not exist")]
    NoCollection(CollectionName),
    #[error("index \"{0}\" already exists, with another definition")]
    IndexDefinedDifferently(String),
    #[error("a collection can have at most {0} indexes")]
    TooManyIndexes(usize),
    #[error("a cluster can have at most {0} collections")]
    TooManyCollections(usize),
    #[error("the collection has no index \"{0}\"")]
    NoIndex(String),
    #[error("there is no job {0}")]
    NoJob(u64),
    #[error("must be owner of collection \"{0}\"")]
    NotOwner(CollectionName),
    #[error("cannot drop collection \"{name}\", because {dependent} depends on it")]
    DependedOn { name: CollectionName, dependent: String },
    #[error("collection \"{0}\" already exists, with another definition")]
    DefinedDifferently(CollectionName),
    #[error("document {id} already exists in collection \"{collection}\"")]
    Duplicate { collection: CollectionName, id: Uuid },
    #[error(transparent)]
    Identity(#[from] IdentityError),
    #[error("{from} could not reach a pg_ring node at \"{address}\": {cause}")]
    Unreachable { from: String, address: Address, cause: String },
    #[error("address \"{0}\" leads to another node, not to this one")]
    NotThisNode(Address),
    #[error(transparent)]
    Membership(#[from] MembershipError),
    #[error("this node's outbox is full, and it is no replica of a document written at level any")]
    OutboxFull,
    /// Holds a description of what keeps the GC watermark from advancing.
    #[error("the GC watermark cannot advance: {0}")]
    WatermarkHeld(String),
    #[error("collection \"{parent}\" is referenced by \"{path}\" of collection \"{child}\"")]
    Referenced { parent: CollectionName, child: CollectionName, path: String },
    #[error(transparent)]
    Reference(#[from] ReferenceError),
    #[error("migration {0} is still running on this collection")]
    MigrationRunning(u64),
    #[error("this migration was left unfinished as job {0}, and another has run since")]
    MigrationOvertaken(u64),
    #[error("its expression could not be evaluated: {0}")]
    Evaluation(String),
    /// Nothing was written.
    #[error("the transaction lost its row locks")]
    LocksLost,
    /// Holds a description of the lock.
    #[error("canceling statement due to lock timeout")]
    LockTimeout(String),
    /// Holds a sentence for each wait in the cycle.
    #[error("deadlock detected")]
    Deadlock(Vec<String>),
    #[error("a transaction can hold at most {0} row locks")]
    TooManyLocks(usize),
    #[error("no replica could take over the row locks")]
    NoLockManager,
    /// Holds a description of the lock.
    #[error("{0} is locked by a transaction that is gone, and too few nodes answer to decide it")]
    LockStuck(String),
}

#[derive(Debug, thiserror::Error)]
pub enum MembershipError {
    #[error("this node is already a member of a cluster, as \"{0}\"")]
    AlreadyMember(String),
    #[error("this node has collections of its own")]
    HasCollections,
    #[error("the seed is this node itself")]
    SeedIsSelf,
    #[error("the seed has no address of its own")]
    SeedUninitialized,
    #[error(
        "this node would give role \"{role}\" {privilege} on \"{collection}\", which it lacks on node \"{node}\""
    )]
    RevivesGrant { role: String, privilege: String, collection: String, node: String },
    #[error("the cluster already has a node named \"{0}\"")]
    NameTaken(String),
    #[error("node \"{0}\" already has that address")]
    AddressTaken(String),
    #[error("the cluster has no node named \"{0}\"")]
    NoMember(String),
    #[error("no node is in data centre \"{0}\"")]
    NoDc(String),
    #[error("node \"{0}\" is up")]
    IsAlive(String),
    #[error("node \"{0}\" is up, and is not among the survivors")]
    LeftOutIsUp(String),
    #[error("without the node to be replaced, the members are no majority")]
    NoMajorityLeft,
    #[error("this node is the last of its cluster")]
    LastNode,
    #[error("a node's removal cannot be cancelled")]
    RemovalIsFinal,
    #[error("the address of node \"{0}\" leads to another node or another cluster")]
    NotSurvivor(String),
    #[error("the survivors must be members, and include this node")]
    MustSurvive,
    #[error("none of the nodes that would be left holds a share of the documents")]
    NoShare,
    #[error("{0} could bring back documents that a later survivor has deleted and purged")]
    SurvivorsApart(String),
    #[error(
        "removing node \"{node}\" too could lose writes to \"{collection}\" that were acknowledged at quorum"
    )]
    LosesMajority { node: String, collection: String },
    #[error("the cluster already has the most nodes allowed, {0}")]
    Full(usize),
    #[error("job {0} was cancelled")]
    Cancelled(u64),
}

impl Error {
    /// If too few nodes answered, makes the message name the whole operation rather than the step
    /// that failed.
    pub fn for_purpose(mut self, purpose: impl FnOnce() -> String) -> Error {
        if let Error::Unavailable(shortfall) = &mut self {
            shortfall.purpose = purpose();
        }
        self
    }

    /// The message and its detail on one line, for places that have no separate field for detail.
    pub fn with_detail(&self) -> String {
        match self {
            Error::Unavailable(shortfall) => format!("{self}. {shortfall}"),
            _ => self.to_string(),
        }
    }

    pub fn in_doubt(self) -> Error {
        match self {
            Error::InDoubt(_) => self,
            _ => Error::InDoubt(Box::new(self)),
        }
    }

    /// What went wrong, whether or not it left the outcome in doubt.
    pub fn cause(&self) -> &Error {
        if let Error::InDoubt(cause) = self { cause } else { self }
    }
}

/// How far the answers to a request fell short of its consistency level.
#[derive(Debug)]
pub struct Shortfall {
    /// Completes "too few nodes answered to".
    pub purpose: String,
    pub level: Level,
    pub needed: usize,
    pub available: usize,
    pub total: usize,
    /// Each node that failed, by name, and why.
    pub failures: Vec<(String, String)>,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shortfall { level, needed, available, total, .. } = self;
        if needed > total {
            return write!(f, "Level {level} needs {needed} nodes, and only {total} hold a copy.");
        }
        write!(
            f,
            "Level {level} needs {needed} of {total} nodes, and at most {available} can answer."
        )?;
        self.failures.iter().try_for_each(|(node, cause)| {
            write!(f, " Node \"{node}\": {}.", cause.trim_end_matches('.'))
        })
    }
}
