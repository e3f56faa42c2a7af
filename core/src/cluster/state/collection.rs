//! A collection as the cluster state holds it: its name, definition, indexes and grants.
//!
//! Declarations in `control` edit these types. They are stored, sent and dumped, so changing the
//! order or the names of their fields would make existing data unreadable.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cluster::layout::Copies;
use crate::cluster::migration::Migration;
use crate::cluster::reference::Reference;
use crate::document::identity::Identity;
use crate::document::version::{Micros, NEVER};

/// Random, so that a collection which is dropped and made again shares nothing with the old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CollectionId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CollectionName {
    pub schema: String,
    pub table: String,
}

impl CollectionName {
    /// Whether the schema is one of Postgres's, temporary ones included, or one of pg_ring's own.
    pub fn is_reserved(&self) -> bool {
        self.schema.starts_with("pg_")
            || ["information_schema", "ring", "ring_store"].contains(&self.schema.as_str())
    }
}

impl fmt::Display for CollectionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.table)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collection {
    pub id: CollectionId,
    /// The id that the collection was created with. Truncating gives it a new `id`, but keeps its
    /// origin and its table.
    pub origin: CollectionId,
    pub name: CollectionName,
    /// A role's name, since role ids differ between servers.
    pub owner: String,
    pub definition: Definition,
    /// The definition before any `alter_collection`, so that a set-up script can be run again.
    pub declared: Definition,
    pub indexes: Vec<Index>,
    pub grants: Vec<Grant>,
    pub references: Vec<Reference>,
    pub is_sweep_paused: bool,
    /// In the order in which they were started.
    pub migrations: Vec<Migration>,
    /// Set for a hidden collection, which holds pg_ring's own records about the user's collection
    /// with that origin.
    #[serde(rename = "ledger")]
    pub hidden: Option<(HiddenKind, CollectionId)>,
}

impl Collection {
    pub fn new(
        id: CollectionId,
        name: CollectionName,
        owner: &str,
        definition: Definition,
    ) -> Self {
        Collection {
            id,
            origin: id,
            name,
            owner: owner.into(),
            declared: definition.clone(),
            definition,
            indexes: Vec::new(),
            grants: Vec::new(),
            references: Vec::new(),
            is_sweep_paused: false,
            migrations: Vec::new(),
            hidden: None,
        }
    }

    /// The collection's origin, or for a hidden collection the origin of the one that it is about.
    pub fn subject(&self) -> CollectionId {
        self.hidden.map_or(self.origin, |(_, origin)| origin)
    }
}

/// A hidden collection is stored, repaired and purged like any collection, and has no
/// table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum HiddenKind {
    Notes,
    Log,
    /// The Paxos votes of `put_if`.
    Votes,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Index {
    /// The epoch that declared the index, which is also the id of the job that builds it.
    pub job: u64,
    pub name: String,
    pub definition: IndexDefinition,
}

/// An index's definition as Postgres prints it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IndexDefinition {
    /// From `USING` up to any `WHERE`.
    pub columns: String,
    pub predicate: Option<String>,
}

/// The latest grant or revocation of one privilege for one role. A revocation is kept, so that a
/// node which was away still applies it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Grant {
    pub role: String,
    /// One of [`Grant::PRIVILEGES`].
    pub privilege: String,
    pub is_granted: bool,
    pub epoch: u64,
}

impl Grant {
    pub const PRIVILEGES: [&str; 5] = ["SELECT", "INSERT", "UPDATE", "DELETE", "TRUNCATE"];
}

/// The options given to `create_collection`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Definition {
    pub copies: Copies,
    pub identity: Identity,
    pub on_duplicate: OnDuplicate,
    /// The time to live for a put that gives none of its own.
    pub ttl: Option<Micros>,
}

impl Definition {
    /// `expires_at` as a reader sees it. In a collection with a TTL, writing NULL means that TTL.
    /// So a document that never expires must read as [`NEVER`] rather than NULL, or copying it out
    /// and in again would make it expire.
    pub fn shown_expiry(&self, at: Option<Micros>) -> Option<Micros> {
        at.or(self.ttl.map(|_| NEVER))
    }

    pub fn plain(replicas: usize) -> Self {
        let (identity, on_duplicate) = (Identity::default(), OnDuplicate::Error);
        Definition { copies: Copies::Anywhere(replicas), identity, on_duplicate, ttl: None }
    }
}

/// What `INSERT` does with an id that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OnDuplicate {
    Error,
    Replace,
}

impl OnDuplicate {
    pub fn name(self) -> &'static str {
        match self {
            OnDuplicate::Error => "error",
            OnDuplicate::Replace => "replace",
        }
    }
}
