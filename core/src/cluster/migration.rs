//! A migration as the cluster's state holds it. `maintenance::migrate` does the work.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::document::version::NodeId;

/// What the cluster's state knows of one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Migration {
    /// The epoch that declared it.
    pub job: u64,
    /// A hash of its expression and filter.
    pub text: Uuid,
    pub dry_run: bool,
    pub runner: NodeId,
    /// Names its [`Assignment`] on the runner.
    pub ticket: u64,
    pub status: Status,
}

impl Migration {
    pub fn end(&mut self, status: Status) {
        if self.status == Status::Running {
            self.status = status;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Status {
    Running,
    Done,
    Cancelled,
    Failed,
}
