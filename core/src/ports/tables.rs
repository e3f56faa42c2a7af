//! The tables and indexes that a node keeps for its collections, as its maintenance worker sees
//! them.
//!
//! Each change is a transaction of its own and may fail. It must be safe to repeat, because the
//! reconcilers in `maintenance` retry until the tables match the cluster state.

use std::rc::Rc;
use std::time::Duration;

use crate::cluster::state::{Cluster, Collection, CollectionId, Index};
use crate::ports::host::{Instant, TimerKind};

#[derive(Clone, Copy, Debug)]
pub enum TableChange<'a> {
    /// Makes the table of copies, unless it exists.
    CreateHeap,
    /// Makes the table that users query.
    CreateTable(&'a Collection),
    /// Gives the table its owner and its privileges.
    ApplyGrants(&'a Collection),
    /// Applies as much of `ApplyGrants` as needs no change of owner.
    ApplyGrantsShortOfOwner(&'a Collection),
    /// Drops both tables, and forgets the collection.
    Drop,
    /// Puts the copies out of use without destroying them, and leaves an empty table.
    SetAside,
}

/// Why a change was rolled back.
#[derive(Debug)]
pub struct Obstacle {
    pub message: String,
    /// Whether the change only gave up waiting for a lock, which is not worth a warning.
    pub is_lock_wait: bool,
}

pub trait CollectionTables {
    fn now(&self) -> Instant;
    /// As [`super::host::Host::scaled`].
    fn scaled(&self, _: TimerKind, duration: Duration) -> Duration {
        duration
    }
    /// The installed state. It is the same `Rc` for as long as the state is unchanged.
    fn installed(&self) -> Rc<Cluster>;
    /// In order, each collection that an installed state has had, until its tables are dropped.
    fn registered(&self) -> Vec<CollectionId>;
    fn has_table(&self, collection: CollectionId) -> bool;
    fn change(&self, collection: CollectionId, change: TableChange) -> Result<(), Obstacle>;
    /// Logs a warning. `purpose` completes "could not".
    fn warn(&self, purpose: &str, cause: &str);
    /// Whether a role or a schema has changed since the last call.
    fn roles_or_schemas_changed(&self) -> bool;
    /// Lets sessions see whether tables are still being made.
    fn show_backlog(&self, has_backlog: bool);
}

/// An index to build or to drop.
#[derive(Clone, Debug, PartialEq)]
pub struct IndexWork {
    /// The index's name on this node.
    pub name: String,
    /// None for a drop.
    pub build: Option<(CollectionId, Index)>,
}

/// Builds and drops wait for old transactions, so each runs in a process of its own.
pub trait IndexJobs {
    type Job;

    fn now(&self) -> Instant;
    /// The builds and drops that are due, in order. None if they could not be determined.
    fn survey(&self) -> Option<Vec<IndexWork>>;
    /// Starts the work in a process, or returns None if none is available.
    fn start(&self, work: &IndexWork) -> Option<Self::Job>;
    fn has_stopped(&self, job: &Self::Job) -> bool;
    fn stop(&self, job: &Self::Job);
    /// Records, for the health checks, whether work is waiting for a free process.
    fn note_lack_of_process(&self, is_lacking: bool);
}
