//! The report that a node gives about its own health and background work.
//!
//! `src/storage/report.rs` fills it in, and `admin::health` judges the reports of all nodes. It
//! goes on the wire, so a change of layout would break nodes of an earlier release.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::cluster::state::{Collection, CollectionId, Grant};
use crate::document::version::{Micros, NodeId};

/// Where the report's counts of rows stop, so that it does not hold up the maintenance worker's
/// other work.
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
    /// This and the next run only from feature level 2, so no earlier release is told of them.
    Recovery,
    RecordPurge,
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

/// One node's answer to a health check.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeReport {
    pub clock: Micros,
    pub outbox_bytes: u64,
    pub outbox_limit: u64,
    /// The nodes for which writes were left out of the outbox.
    pub dropped_hints: Vec<NodeId>,
    pub troubles: Vec<(TaskKind, Trouble)>,
    /// When the node last finished comparing its share of the ring, if it has since it started.
    pub last_repair: Option<Micros>,
    /// Why an index could not be built, or a migration could not continue.
    pub job_failures: Vec<String>,
    pub moved: Option<MoveProgress>,
    /// One entry for each node for which this node has hints.
    pub owed: Vec<OutboxBacklog>,
    /// The collections that have rows on which an index throws, and how many. The count stops at
    /// [`MOST_COUNTED`].
    pub unindexed_rows: Vec<(CollectionId, u64)>,
    /// Whether an index or a migration could not be started at the last try.
    pub lacks_worker_slot: bool,
    pub blocked_jobs: Vec<BlockedJob>,
    /// The roles that own a collection or have a privilege on one, but do not exist on this node.
    pub missing_roles: BTreeSet<String>,
    /// Superusers have every privilege, and so are left out of each [`Table::privileges`].
    pub superusers: BTreeSet<String>,
    /// The table of each collection that the node knows, by origin.
    pub tables: BTreeMap<CollectionId, Table>,
}

impl NodeReport {
    /// A privilege that `collection` grants to one of the node's roles, and that the node's table
    /// lacks. Only the privileges of 0.1.0 count, since a later `REVOKE` changes the state too.
    pub fn lacking_grant(&self, collection: &Collection) -> Option<Grant> {
        let table = self.tables.get(&collection.origin)?;
        let is_current = table.grant_epoch == collection.grant_epoch();
        let held = table.privileges.as_ref().filter(|_| is_current)?;
        collection.granted().find(|Grant { role, privilege, .. }| {
            let with_option = format!("{privilege} WITH GRANT OPTION");
            let ways = [privilege.as_str(), &with_option, Table::OWNERSHIP];
            Grant::PRIVILEGES.contains(&privilege.as_str())
                && !self.missing_roles.contains(role)
                && !self.superusers.contains(role)
                && !ways.into_iter().any(|way| held.contains(&(role.clone(), way.into())))
        })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OutboxBacklog {
    pub node: NodeId,
    /// The count may stop once it is at [`MOST_COUNTED`].
    pub writes: u64,
    /// The age of the oldest hint.
    pub age: Micros,
}

/// A job's worker that is waiting for a lock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BlockedJob {
    pub waited: Micros,
    /// Process ids, and zero for a prepared transaction.
    pub blockers: Vec<i32>,
}

/// A collection's table on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Table {
    /// The epoch of the last grant or revocation on the collection that the node has heard of, or 0
    /// while it has yet to apply a grant.
    pub grant_epoch: u64,
    /// Roles with their privileges, superusers apart. None if the node lacks the table.
    pub privileges: Option<BTreeSet<(String, String)>>,
}

impl Table {
    /// The entry in `privileges` that stands for all the rights of the table's owner.
    pub const OWNERSHIP: &str = "ownership";
}
