//! What the requests about index builds and migrations carry, and their replies.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::cluster::state::CollectionId;
use crate::document::key::Span;
use crate::document::version::Micros;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IndexProgress {
    pub job: u64,
    pub is_ready: bool,
    /// Of the index's collection, those on which any of its indexes throws.
    pub unindexed_rows: u64,
    pub failure: Option<String>,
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
