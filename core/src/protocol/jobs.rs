//! The payloads of the requests about index builds and migrations, and of their replies.
//!
//! `control` and the SQL functions use them to follow jobs. They go on the wire, so a change of
//! layout would break nodes of an earlier release.

use serde::{Deserialize, Serialize};

pub use crate::cluster::migration::{Assignment, MigrationProgress};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IndexProgress {
    pub job: u64,
    pub is_ready: bool,
    /// How many rows of the index's collection make any of its indexes throw.
    pub unindexed_rows: u64,
    pub failure: Option<String>,
}
