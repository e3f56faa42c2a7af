//! The cluster state: one value that holds members, ring and collections, numbered by an epoch.
//!
//! `control::agree` chooses one state for each epoch, and nearly every layer reads it. A successor
//! must come from [`State::next`], which raises `placement_epoch` whenever documents may belong
//! elsewhere. Replicas rely on that number to refuse requests that were routed by an old placement.

mod collection;
mod rights;
mod shape;
mod view;

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::collection::{
    Collection, CollectionId, CollectionName, Definition, Grant, HiddenKind, Index,
    IndexDefinition, OnDuplicate,
};
pub use self::view::Cluster;
use super::change::PlacementChange;
use super::error::{Error, MembershipError};
use super::feature_level::FeatureLevel;
use super::layout::{Copies, Layout, Site};
use super::lock::Lock;
use super::migration::Migration;
use super::placement::Placement;
use super::quorum::Level;
use super::watermark::Watermark;
use crate::document::version::NodeId;

pub const MAX_MEMBERS: usize = 1000;
pub const MAX_REPLICAS: usize = 32;
/// Counts only users' collections. It is limited because each declaration rewrites the whole state,
/// and each process keeps a copy of it.
pub const MAX_COLLECTIONS: usize = 2500;

/// Where a node is dialled. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    pub host: String,
    pub port: u16,
    pub dbname: String,
}

/// Prints the address as a libpq connection string.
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
    /// Only the node of a cluster of one may have no address.
    pub address: Option<Address>,
    pub site: Site,
}

/// The cluster state at one epoch. `stored` encodes it for the disk, and `protocol` for messages.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub level: FeatureLevel,
    pub id: Uuid,
    /// The id of the cluster out of which this one was forced, if any.
    pub former_id: Option<Uuid>,
    pub epoch: u64,
    /// The last epoch that changed where writes must go. Replicas check writes against this rather
    /// than `epoch`, so that creating a collection disturbs no write in flight.
    pub placement_epoch: u64,
    /// Ids are random and never used again, so a node that is not here is shut out for good.
    pub members: Vec<Member>,
    pub layout: Layout,
    pub change: Option<PlacementChange>,
    pub past_changes: Vec<PlacementChange>,
    pub collections: Vec<Collection>,
    pub watermark: Watermark,
}

impl State {
    /// What `CREATE EXTENSION` starts with.
    pub fn of_one(id: Uuid, node: NodeId) -> State {
        State {
            level: FeatureLevel::NEWEST,
            id,
            former_id: None,
            epoch: 1,
            placement_epoch: 1,
            members: vec![Member {
                id: node,
                name: "local".into(),
                address: None,
                site: Site::default(),
            }],
            layout: Layout::of_one(node, Site::default()),
            change: None,
            past_changes: Vec::new(),
            collections: Vec::new(),
            watermark: Watermark::default(),
        }
    }

    /// The state of the next epoch, with `change` applied.
    #[must_use]
    pub fn next(&self, change: impl FnOnce(&mut State)) -> State {
        let mut next = State { epoch: self.epoch + 1, ..self.clone() };
        change(&mut next);
        if (next.id, &next.layout, &next.change, next.member_ids())
            != (self.id, &self.layout, &self.change, self.member_ids())
        {
            next.placement_epoch = next.epoch;
        }
        next
    }

    /// The next epoch, with nothing changed but the feature level. A blank state stays blank.
    ///
    /// It counts as a new placement, so that replicas refuse a reader who does not know yet that
    /// commits may be staged.
    #[must_use]
    pub fn at_level(&self, level: FeatureLevel) -> State {
        self.next(|next| {
            next.level = level;
            if self.is_blank() || !self.is_alone() {
                next.placement_epoch = next.epoch;
            }
        })
    }

    /// Whether strong writes lock their rows and are staged, which every member must be able to do.
    pub fn has_locks(&self) -> bool {
        self.level >= FeatureLevel::V2
    }

    /// Whether writes at `level` lock these replicas' rows, and reads wait for staged writes.
    pub fn is_strong(&self, placement: &Placement, list: usize, level: Level) -> bool {
        self.has_locks() && placement.implies_majority(list, level)
    }

    pub fn is_followed_by(&self, later: &State) -> bool {
        later.id == self.id
            && later.epoch > self.epoch
            && later.is_well_formed()
            && later.descends_from(self)
    }

    pub fn is_alone(&self) -> bool {
        self.members.len() == 1
    }

    /// Whether nothing has happened since this node took an identity of its own. A node that
    /// rejoins is in such a state until it is admitted.
    pub fn is_blank(&self) -> bool {
        self.epoch == self.placement_epoch
            && self.collections.is_empty()
            && self.first_member().address.is_none()
    }

    /// The oldest member. It carries out the work that needs every member anyway.
    pub fn first_member(&self) -> &Member {
        &self.members[0]
    }

    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn member_named(&self, name: &str) -> Result<&Member, MembershipError> {
        let member = self.members.iter().find(|member| member.name == name);
        member.ok_or_else(|| MembershipError::NoMember(name.into()))
    }

    pub fn check_no_change(&self) -> Result<(), Error> {
        let busy = |change: &PlacementChange| {
            Error::ChangeUnderWay(change.job, change.description.clone())
        };
        self.change.as_ref().map(busy).map_or(Ok(()), Err)
    }

    pub fn check_room_for_collection(&self) -> Result<(), Error> {
        let has_room = self.users_collections().count() < MAX_COLLECTIONS;
        has_room.then_some(()).ok_or(Error::TooManyCollections(MAX_COLLECTIONS))
    }

    /// Refuses a data centre that has no member, since a misspelt name would silently get no copy.
    pub fn check_copies(&self, copies: &Copies) -> Result<(), Error> {
        if *copies == Copies::EVERYWHERE {
            return self.level.allows("a copy on every node", FeatureLevel::V2);
        }
        let Copies::PerDc(counts) = copies else { return Ok(()) };
        let unknown =
            counts.keys().find(|&dc| self.members.iter().all(|member| member.site.dc != *dc));
        unknown.map_or(Ok(()), |dc| Err(MembershipError::NoDc(dc.clone()).into()))
    }

    /// The members, and the removed nodes that still have a share.
    pub fn all_node_ids(&self) -> Vec<NodeId> {
        let removed = self
            .layout
            .nodes
            .iter()
            .map(|(node, _)| *node)
            .filter(|&node| self.member(node).is_none());
        self.member_ids().into_iter().chain(removed).collect()
    }

    pub fn member_ids(&self) -> Vec<NodeId> {
        self.members.iter().map(|member| member.id).collect()
    }

    pub fn name_of(&self, id: NodeId) -> &str {
        self.member(id).map_or("this node", |member| &member.name)
    }

    /// Names the nodes for a message, as in `nodes "a", "b"`.
    pub fn list(&self, nodes: &[NodeId]) -> String {
        let names: Vec<_> =
            nodes.iter().map(|&node| format!("\"{}\"", self.name_of(node))).collect();
        format!("node{} {}", if nodes.len() == 1 { "" } else { "s" }, names.join(", "))
    }

    pub fn migration(&self, job: u64) -> Option<(&Collection, &Migration)> {
        let mut each =
            self.collections.iter().flat_map(|c| c.migrations.iter().map(move |m| (c, m)));
        each.find(|(_, migration)| migration.job == job)
    }

    pub fn collection(&self, id: CollectionId) -> Result<&Collection, Error> {
        self.collections.iter().find(|c| c.id == id).ok_or(Error::CollectionDropped)
    }

    /// Names the collection for a message.
    pub fn describe(&self, id: CollectionId) -> String {
        self.collection(id).map_or("a collection".into(), |c| format!("collection \"{}\"", c.name))
    }

    /// Names the lock for a message. It leaves out the id, which the reader may have no right to see.
    pub fn describe_lock(&self, lock: &Lock) -> String {
        format!("a row of {}", self.describe(lock.collection))
    }

    pub fn collection_named(&self, name: &CollectionName) -> Option<&Collection> {
        self.users_collections().find(|collection| collection.name == *name)
    }

    pub fn users_collections(&self) -> impl Iterator<Item = &Collection> {
        self.collections.iter().filter(|collection| collection.hidden.is_none())
    }

    pub fn with_origin(&self, origin: CollectionId) -> Result<&Collection, Error> {
        self.collections.iter().find(|c| c.origin == origin).ok_or(Error::CollectionDropped)
    }

    /// The id of one of a collection's hidden collections. The sweeper's exist from the
    /// collection's first reference on, and the votes from the start.
    pub fn hidden(&self, kind: HiddenKind, origin: CollectionId) -> Option<CollectionId> {
        self.collections.iter().find(|c| c.hidden == Some((kind, origin))).map(|c| c.id)
    }
}
