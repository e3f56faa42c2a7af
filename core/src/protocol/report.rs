//! What one node says of itself when it is asked how it is.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::cluster::state::CollectionId;
use crate::document::version::{Micros, NodeId};

/// A maintenance worker makes the report between its other work, so it counts rows only this far.
pub const MOST_COUNTED: u64 = 1000;

/// One of a maintenance worker's tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TaskKind {
    UrgentRepair,
    RoutineRepair,
    Purge,
    PromptSweep,
    RoutineSweep,
    Move,
    Fold,
}

/// How many slots a change of placement has copied, counted once for each collection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MoveProgress {
    pub job: u64,
    pub done: u64,
    pub total: u64,
}

/// Why a task's last try failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trouble {
    pub cause: String,
    pub is_watermark: bool,
}

/// One node's part.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeReport {
    pub clock: Micros,
    pub outbox_bytes: u64,
    pub outbox_limit: u64,
    /// The nodes for which writes were left out of the outbox.
    pub dropped_hints: Vec<NodeId>,
    pub troubles: Vec<(TaskKind, Trouble)>,
    /// When it last finished comparing its share of the ring, since it started.
    pub last_repair: Option<Micros>,
    /// Why an index could not be built, or a migration go on.
    pub job_failures: Vec<String>,
    pub moved: Option<MoveProgress>,
    /// For each node that it has hints for.
    pub owed: Vec<Owed>,
    /// Those collections that have any such rows. The count stops at [`MOST_COUNTED`].
    pub unindexed_rows: Vec<(CollectionId, u64)>,
    /// Whether an index or a migration could not be started at the last try.
    pub lacks_worker_slot: bool,
    pub blocked_jobs: Vec<BlockedJob>,
    /// Of those that created a collection, or are granted something on one.
    pub missing_roles: BTreeSet<String>,
    /// They have every privilege, and so are in no table's list.
    pub superusers: BTreeSet<String>,
    /// By origin, for each collection that it knows.
    pub tables: BTreeMap<CollectionId, Table>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Owed {
    pub node: NodeId,
    /// The count may stop once it is at [`MOST_COUNTED`].
    pub writes: u64,
    /// Of the oldest.
    pub age: Micros,
}

/// A job's worker that is waiting for a lock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BlockedJob {
    pub waited: Micros,
    /// Process ids, and zero for a prepared transaction.
    pub blockers: Vec<i32>,
}

/// A collection's foreign table on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Table {
    /// Of the last `ring.grant` or `ring.revoke` on it that the node has heard of.
    pub grant_epoch: u64,
    /// Roles with their privileges, superusers apart. None if the node lacks the table.
    pub privileges: Option<BTreeSet<(String, String)>>,
}

impl Table {
    /// Stands among the privileges for all that come with owning it.
    pub const OWNERSHIP: &str = "ownership";
}
