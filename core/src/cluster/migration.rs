//! The records of a migration: one in the cluster state, and the rest on the node that runs it.
//!
//! The SQL text and the role stay out of the cluster state, where they would let any peer run code
//! as any role. `control::migrations` starts a migration, and `maintenance::migrate` does the work.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::state::CollectionId;
use crate::document::key::Span;
use crate::document::version::{Micros, NodeId};

/// What the cluster state records about a migration.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Migration {
    /// The job's id, which is the epoch that declared the migration.
    pub job: u64,
    /// A hash of its expression and filter.
    pub text: Uuid,
    pub dry_run: bool,
    pub runner: NodeId,
    /// Identifies the migration's [`Assignment`] on the node that runs it.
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

/// The details of a migration that only the node which runs it keeps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub ticket: u64,
    pub origin: CollectionId,
    pub expression: String,
    pub filter: Option<String>,
    pub dry_run: bool,
    /// The role that started the migration. `settings` has those of its session's settings that
    /// affect what an expression means.
    pub role: u32,
    pub settings: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MigrationProgress {
    pub expression: String,
    pub unread: Option<Span>,
    /// How many documents have been examined.
    pub done: u64,
    pub changed: u64,
    pub errors: u64,
    pub first_error: Option<(Uuid, String)>,
    /// Why the last step failed, if it did.
    pub trouble: Option<String>,
    /// The time up to which the migration folds operations, set when it first has to fold any.
    pub folds_until: Option<Micros>,
}

impl MigrationProgress {
    pub fn new(Assignment { expression, filter, .. }: &Assignment) -> Self {
        let filter = filter.iter().map(|filter| format!(" WHERE {filter}")).collect::<String>();
        MigrationProgress {
            expression: format!("{expression}{filter}").chars().take(500).collect(),
            unread: Some(Span::ALL),
            done: 0,
            changed: 0,
            errors: 0,
            first_error: None,
            trouble: None,
            folds_until: None,
        }
    }

    /// Estimates the number of documents from the fraction of the ring that has been read, since
    /// tokens are spread evenly.
    pub fn total(&self) -> Option<u64> {
        let Some(unread) = self.unread else { return Some(self.done) };
        let share = unread.first.token.abs_diff(i64::MIN) as f64 / u64::MAX as f64;
        (self.done > 0).then(|| ((self.done as f64 / share) as u64).max(self.done))
    }
}
