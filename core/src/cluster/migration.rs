//! A migration as the cluster's state holds it, and as the node that runs it does.
//! `maintenance::migrate` does the work.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::state::CollectionId;
use crate::document::key::Span;
use crate::document::version::{Micros, NodeId};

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

/// What only its runner knows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub ticket: u64,
    pub origin: CollectionId,
    pub expression: String,
    pub filter: Option<String>,
    pub dry_run: bool,
    /// Who started it, and those of their settings that an expression's meaning depends on.
    pub role: u32,
    pub settings: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MigrationProgress {
    pub expression: String,
    pub unread: Option<Span>,
    /// Documents looked at.
    pub done: u64,
    pub changed: u64,
    pub errors: u64,
    pub first_error: Option<(Uuid, String)>,
    /// Why the last step failed, if it did.
    pub trouble: Option<String>,
    /// The time up to which it folds operations, once it has had to.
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

    /// Tokens are spread evenly, so the share of them that is read says how many documents there are.
    pub fn total(&self) -> Option<u64> {
        let Some(unread) = self.unread else { return Some(self.done) };
        let share = unread.first.token.abs_diff(i64::MIN) as f64 / u64::MAX as f64;
        (self.done > 0).then(|| ((self.done as f64 / share) as u64).max(self.done))
    }
}
