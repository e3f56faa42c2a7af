//! The format in which `pg_dump` holds a cluster: rows of a format number, a [`DumpEntry`] as JSON,
//! and a document. The extension's dump and restore functions use it.
//!
//! Each collection has a `begin` row and then its documents. The last row has all the definitions,
//! and says how many documents came before. Nothing takes effect without that row, so neither a
//! reader nor the sweeper ever sees part of a restore.
//!
//! A document is dumped as readers see it, with its time but not its versions, which mean nothing
//! in another cluster. The names of all fields nested in a [`DumpEntry`] are part of the format, so
//! renaming one breaks existing dumps.

pub mod restore;
pub mod take;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::cluster::error::Error;
use crate::cluster::state::{Collection, CollectionId, CollectionName};
use crate::document::identity::Identity;
use crate::document::version::Micros;

pub const FORMAT: i32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum DumpError {
    #[error(transparent)]
    Cluster(#[from] Error),
    #[error("a migration of collection \"{0}\" began during the dump")]
    MigrationBegan(CollectionName),
    #[error("this node's clock is more than a minute from those of most other nodes")]
    ClockSkewed,
    #[error("dump format {0} is unknown to this release of pg_ring, which has format {FORMAT}")]
    UnknownFormat(i32),
    #[error("the dump is damaged: {0}")]
    Damaged(String),
    #[error("collections can be restored only into a cluster of one that has none")]
    NotNew,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DumpEntry {
    Begin { collection: CollectionId, identity: Identity },
    Document(DocumentRecord),
    End(Manifest),
}

/// Everything about a document except its content.
#[derive(Serialize, Deserialize)]
pub struct DocumentRecord {
    pub collection: CollectionId,
    pub id: Uuid,
    /// The time of the document's last write, or of its death if it is dead.
    time: Micros,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    death: Option<Death>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expires_at: Option<Micros>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    migrated_by: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Death {
    /// Deleted or expired. The row has no content.
    Deleted,
    Swept,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The epoch of the dumped cluster state. No job, reference or grant in it has a later epoch.
    epoch: u64,
    pub collections: Vec<Listing>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
}

/// The cluster that a dump was taken from, if it had several nodes. That cluster may still look for
/// a member where the dump is restored.
#[derive(Serialize, Deserialize)]
pub struct Source {
    /// The names of the members' databases. The rest of an address could not show that a server is
    /// in no member's place, since a port or a host name may be forwarded.
    pub databases: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub collection: Collection,
    /// Whether the dump's table of this name belongs to the collection. The name does not prove it,
    /// since anybody can create a similar table.
    pub has_table: bool,
    documents: u64,
    /// Whether a child may look orphaned only because the dump is no snapshot: it may have been
    /// pointed at another parent between its own read and its old parent's. A restore then pauses
    /// sweeping.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_seem_to_dangle: bool,
}

impl DumpEntry {
    pub fn print(&self) -> String {
        serde_json::to_string(self).expect("an entry can be printed")
    }

    pub fn parse(format: i32, text: &str) -> Result<DumpEntry, DumpError> {
        if format != FORMAT {
            return Err(DumpError::UnknownFormat(format));
        }
        serde_json::from_str(text).map_err(|error| DumpError::Damaged(error.to_string()))
    }
}
