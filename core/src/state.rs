//! The cluster's state: one value that holds members, ring and collections, numbered by an epoch.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::Error;
use crate::identity::Identity;
use crate::placement::Placement;
use crate::ring::Ring;
use crate::version::NodeId;

pub const MAX_MEMBERS: usize = 1000;
pub const MAX_REPLICAS: usize = 32;

/// Where a node is dialled. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    pub host: String,
    pub port: u16,
    pub dbname: String,
}

/// As a libpq connection string.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |value: &str| {
            if value.contains(|c: char| c.is_whitespace() || c == '\'' || c == '\\') {
                format!("'{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
            } else {
                value.to_string()
            }
        };
        write!(f, "host={} port={} dbname={}", quoted(&self.host), self.port, quoted(&self.dbname))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    pub name: String,
    /// Only a cluster of one can do without.
    pub address: Option<Address>,
}

/// Random, so that a collection which is dropped and made again shares nothing with the old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CollectionId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CollectionName {
    pub schema: String,
    pub table: String,
}

impl CollectionName {
    /// Postgres's schemas, temporary ones included, and our own.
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
    /// The id that it was created with. Truncating gives it a new id, and keeps its foreign table.
    pub origin: CollectionId,
    pub name: CollectionName,
    /// A role's name, since role ids differ between servers.
    pub owner: String,
    pub definition: Definition,
    pub indexes: Vec<Index>,
    pub grants: Vec<Grant>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Index {
    /// The epoch that declared it, which is also the id of the job that builds it.
    pub job: u64,
    pub name: String,
    pub definition: IndexDefinition,
}

/// As Postgres prints it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IndexDefinition {
    /// From `USING` up to any `WHERE`.
    pub columns: String,
    pub predicate: Option<String>,
}

/// The latest word on one privilege of one role. A revocation stays, for nodes that were away.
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

/// What `create_collection` was told.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Definition {
    pub replicas: usize,
    pub identity: Identity,
    pub on_duplicate: OnDuplicate,
}

/// What `INSERT` does with an id that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OnDuplicate {
    Error,
    Replace,
}

impl Definition {
    pub fn plain(replicas: usize) -> Self {
        Definition { replicas, identity: Identity::default(), on_duplicate: OnDuplicate::Error }
    }
}

impl OnDuplicate {
    pub fn name(self) -> &'static str {
        match self {
            OnDuplicate::Error => "error",
            OnDuplicate::Replace => "replace",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct State {
    pub id: Uuid,
    pub epoch: u64,
    /// The last epoch that changed where writes must go. Requests are refused by this one, so that
    /// creating a collection disturbs no write in flight.
    pub placement_epoch: u64,
    /// The ring refers to these by index.
    pub members: Vec<Member>,
    pub ring: Ring,
    /// While this is set no commit or read starts, so that an empty cluster stays empty until the
    /// join ends, and nobody reads under a ring that others have left.
    pub joining: Option<Member>,
    pub collections: Vec<Collection>,
}

impl State {
    /// What `CREATE EXTENSION` starts with.
    pub fn of_one(id: Uuid, node: NodeId) -> State {
        State {
            id,
            epoch: 1,
            placement_epoch: 1,
            members: vec![Member { id: node, name: "local".into(), address: None }],
            ring: Ring::of_one(),
            joining: None,
            collections: Vec::new(),
        }
    }

    /// The next epoch, with `change` made.
    #[must_use]
    pub fn next(&self, change: impl FnOnce(&mut State)) -> State {
        let mut next = State { epoch: self.epoch + 1, ..self.clone() };
        change(&mut next);
        if next.ring != self.ring || next.joining != self.joining || next.id != self.id {
            next.placement_epoch = next.epoch;
        }
        next
    }

    /// What everything else takes for granted, checked before a peer's state is voted on or kept.
    pub fn is_well_formed(&self) -> bool {
        self.ring.nodes() == self.members.len()
            && (self.members.len() == 1 || self.members.iter().all(|m| m.address.is_some()))
            && self.collections.iter().all(|c| {
                (1..=MAX_REPLICAS).contains(&c.definition.replicas) && !c.name.is_reserved()
            })
    }

    pub fn is_followed_by(&self, later: &State) -> bool {
        later.id == self.id && later.epoch > self.epoch && later.is_well_formed()
    }

    pub fn is_alone(&self) -> bool {
        self.members.len() == 1
    }

    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn member_ids(&self) -> Vec<NodeId> {
        self.members.iter().map(|member| member.id).collect()
    }

    pub fn name_of(&self, id: NodeId) -> &str {
        self.member(id).map_or("this node", |member| &member.name)
    }

    pub fn collection(&self, id: CollectionId) -> Result<&Collection, Error> {
        self.collections.iter().find(|c| c.id == id).ok_or(Error::CollectionDropped)
    }

    /// For messages.
    pub fn describe(&self, id: CollectionId) -> String {
        self.collection(id).map_or("a collection".into(), |c| format!("collection \"{}\"", c.name))
    }

    pub fn collection_named(&self, name: &CollectionName) -> Option<&Collection> {
        self.collections.iter().find(|collection| collection.name == *name)
    }
}

/// A state as one node sees it, with the placements worked out so far.
#[derive(Debug)]
pub struct Cluster {
    pub me: NodeId,
    pub state: State,
    placements: RefCell<BTreeMap<usize, Rc<Placement>>>,
}

impl Cluster {
    pub fn new(me: NodeId, state: State) -> Rc<Cluster> {
        Rc::new(Cluster { me, state, placements: RefCell::default() })
    }

    pub fn placement(&self, collection: CollectionId) -> Result<Rc<Placement>, Error> {
        Ok(self.placement_for(self.collection(collection)?.definition.replicas))
    }

    pub fn placement_for(&self, copies: usize) -> Rc<Placement> {
        let compute = || Rc::new(Placement::new(&self.ring, &self.member_ids(), copies));
        self.placements.borrow_mut().entry(copies).or_insert_with(compute).clone()
    }

    pub fn peers(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.id != self.me)
    }
}

impl Deref for Cluster {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}
