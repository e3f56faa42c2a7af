//! What the requests about index builds and migrations carry, and their replies.

use serde::{Deserialize, Serialize};

pub use crate::cluster::migration::{Assignment, MigrationProgress};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IndexProgress {
    pub job: u64,
    pub is_ready: bool,
    /// Of the index's collection, those on which any of its indexes throws.
    pub unindexed_rows: u64,
    pub failure: Option<String>,
}
