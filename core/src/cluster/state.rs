//! The cluster's state: one value that holds members, ring and collections, numbered by an epoch.

mod rights;
mod shape;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::change::{ChangeKind, PlacementChange};
use super::error::{Error, MembershipError};
use super::feature_level::FeatureLevel;
use super::layout::{Copies, Layout, Site};
use super::migration::Migration;
use super::placement::Placement;
use super::reference::Reference;
use super::watermark::Watermark;
use crate::document::identity::Identity;
use crate::document::version::{Micros, NEVER, NodeId};

pub const MAX_MEMBERS: usize = 1000;
pub const MAX_REPLICAS: usize = 32;
/// Of users. Each declaration rewrites the whole state, and each process keeps a copy of it.
pub const MAX_COLLECTIONS: usize = 2500;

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
    pub site: Site,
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
    /// The definition before any `alter_collection`, so that a set-up script can be run again.
    pub declared: Definition,
    pub indexes: Vec<Index>,
    pub grants: Vec<Grant>,
    pub references: Vec<Reference>,
    pub is_sweep_paused: bool,
    /// In the order in which they were started.
    pub migrations: Vec<Migration>,
    /// Set if this is no user's collection, but our own records about the one with that origin.
    #[serde(rename = "ledger")]
    pub hidden: Option<(HiddenKind, CollectionId)>,
}

/// A hidden collection is stored, repaired and purged like any collection, and has no foreign table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum HiddenKind {
    Notes,
    Log,
    /// Those of `put_if`.
    Votes,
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

    /// The origin of the user's collection that this is, or is about.
    pub fn subject(&self) -> CollectionId {
        self.hidden.map_or(self.origin, |(_, origin)| origin)
    }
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
    pub copies: Copies,
    pub identity: Identity,
    pub on_duplicate: OnDuplicate,
    /// For a put that gives none of its own.
    pub ttl: Option<Micros>,
}

/// What `INSERT` does with an id that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OnDuplicate {
    Error,
    Replace,
}

impl Definition {
    /// `expires_at` as a reader sees it. Where writing NULL means the default, never must read as
    /// something else, or a row that is copied out and in again would begin to expire.
    pub fn shown_expiry(&self, at: Option<Micros>) -> Option<Micros> {
        at.or(self.ttl.map(|_| NEVER))
    }

    pub fn plain(replicas: usize) -> Self {
        let (identity, on_duplicate) = (Identity::default(), OnDuplicate::Error);
        Definition { copies: Copies::Anywhere(replicas), identity, on_duplicate, ttl: None }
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

/// `stored` gives it its bytes on a disk, and `protocol` those in a message.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub level: FeatureLevel,
    pub id: Uuid,
    /// That of the cluster out of which this one was forced.
    pub former_id: Option<Uuid>,
    pub epoch: u64,
    /// The last epoch that changed where writes must go. Requests are refused by this one, so that
    /// creating a collection disturbs no write in flight.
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
            level: FeatureLevel::V1,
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

    /// The next epoch, with `change` made.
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

    pub fn is_followed_by(&self, later: &State) -> bool {
        later.id == self.id
            && later.epoch > self.epoch
            && later.level >= self.level
            && later.is_well_formed()
            && later.descends_from(self)
    }

    pub fn is_alone(&self) -> bool {
        self.members.len() == 1
    }

    /// Whether nothing has happened since this node took an identity of its own. A node that rejoins
    /// is in such a state until it is admitted.
    pub fn is_blank(&self) -> bool {
        self.epoch == self.placement_epoch
            && self.collections.is_empty()
            && self.first_member().address.is_none()
    }

    /// The oldest. It carries out the work that needs every member anyway.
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

    /// A misspelt data centre would silently get no copy.
    pub fn check_copies(&self, copies: &Copies) -> Result<(), MembershipError> {
        let Copies::PerDc(counts) = copies else { return Ok(()) };
        let unknown =
            counts.keys().find(|&dc| self.members.iter().all(|member| member.site.dc != *dc));
        unknown.map_or(Ok(()), |dc| Err(MembershipError::NoDc(dc.clone())))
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

    /// For messages.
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

    /// For messages.
    pub fn describe(&self, id: CollectionId) -> String {
        self.collection(id).map_or("a collection".into(), |c| format!("collection \"{}\"", c.name))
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

    /// A collection has the sweeper's hidden collections from its first reference on, and its votes from the start.
    pub fn hidden(&self, kind: HiddenKind, origin: CollectionId) -> Option<CollectionId> {
        self.collections.iter().find(|c| c.hidden == Some((kind, origin))).map(|c| c.id)
    }
}

/// Where each collection stands among a state's.
#[derive(Debug)]
struct Positions {
    by_id: BTreeMap<CollectionId, usize>,
    by_origin: BTreeMap<CollectionId, usize>,
    of_hidden: BTreeMap<(HiddenKind, CollectionId), usize>,
}

/// A state as one node sees it, with the placements worked out so far.
#[derive(Debug)]
pub struct Cluster {
    pub me: NodeId,
    pub state: State,
    placements: RefCell<BTreeMap<[Copies; 2], Rc<Placement>>>,
    positions: OnceCell<Positions>,
    /// Those that a transaction has yet to commit. They are no part of the state, so none is ever sent.
    drafts: Vec<Rc<Collection>>,
}

impl Cluster {
    pub fn new(me: NodeId, state: State) -> Rc<Cluster> {
        Cluster::with_drafts(me, state, Vec::new())
    }

    pub fn with_drafts(me: NodeId, state: State, drafts: Vec<Rc<Collection>>) -> Rc<Cluster> {
        let (placements, positions) = Default::default();
        Rc::new(Cluster { me, state, placements, positions, drafts })
    }

    fn positions(&self) -> &Positions {
        self.positions.get_or_init(|| {
            let each = || self.collections.iter().zip(0..);
            Positions {
                by_id: each().map(|(c, at)| (c.id, at)).collect(),
                by_origin: each().map(|(c, at)| (c.origin, at)).collect(),
                of_hidden: each().filter_map(|(c, at)| Some((c.hidden?, at))).collect(),
            }
        })
    }

    /// In [`State::collections`].
    pub fn position_of(&self, id: CollectionId) -> Result<usize, Error> {
        self.positions().by_id.get(&id).copied().ok_or(Error::CollectionDropped)
    }

    /// This and the next two are as [`State`]'s, without a search.
    pub fn collection(&self, id: CollectionId) -> Result<&Collection, Error> {
        let draft = |error| self.drafts.iter().rfind(|it| it.id == id).map(|it| &**it).ok_or(error);
        self.position_of(id).map(|at| &self.collections[at]).or_else(draft)
    }

    pub fn with_origin(&self, origin: CollectionId) -> Result<&Collection, Error> {
        let at = self.positions().by_origin.get(&origin).ok_or(Error::CollectionDropped)?;
        Ok(&self.collections[*at])
    }

    pub fn hidden(&self, kind: HiddenKind, origin: CollectionId) -> Option<CollectionId> {
        Some(self.collections[*self.positions().of_hidden.get(&(kind, origin))?].id)
    }

    /// The user's collection, if `hidden` is that of its votes.
    pub fn voted_on(&self, hidden: CollectionId) -> Option<CollectionId> {
        let (kind, origin) = self.collection(hidden).ok()?.hidden?;
        Some(self.with_origin(origin).ok().filter(|_| kind == HiddenKind::Votes)?.id)
    }

    pub fn placement(&self, collection: CollectionId) -> Result<Rc<Placement>, Error> {
        let collection = self.collection(collection)?;
        let copies = &collection.definition.copies;
        Ok(match self.change.as_ref().map(|change| &change.kind) {
            Some(ChangeKind::Copies(origin, new)) if *origin == collection.subject() => {
                self.placement_for(copies, new)
            }
            _ => self.placement_for(copies, copies),
        })
    }

    /// `in_target` counts only while documents move.
    pub fn placement_for(&self, copies: &Copies, in_target: &Copies) -> Rc<Placement> {
        let compute = || {
            let target = self.target().map(|target| (target, in_target));
            let stages: Vec<_> = [(&self.layout, copies)].into_iter().chain(target).collect();
            let own_dc = self.member(self.me).map_or("", |me| &me.site.dc);
            Rc::new(Placement::new(&stages, &self.member_ids(), own_dc))
        };
        let key = [copies.clone(), in_target.clone()];
        self.placements.borrow_mut().entry(key).or_insert_with(compute).clone()
    }

    /// Whether this node holds the same slots, of the same cluster, under both.
    pub fn is_placed_like(&self, other: &Cluster) -> bool {
        (self.me, self.id, self.placement_epoch) == (other.me, other.id, other.placement_epoch)
    }

    /// Each slot on its owner alone, whatever move is under way.
    pub fn owners(&self) -> Placement {
        Placement::new(&[(&self.layout, &Copies::Anywhere(1))], &self.member_ids(), "")
    }

    /// Fails on a node that has left, was removed or has fenced itself.
    pub fn check_member(&self) -> Result<(), Error> {
        self.member(self.me).map(drop).ok_or(Error::Removed)
    }

    /// The id that this node had, if it has fenced itself.
    pub fn unfenced_me(&self) -> NodeId {
        self.member(self.me.fenced()).map_or(self.me, |member| member.id)
    }

    /// How far a member is from this node: in its zone, in its data centre, or further.
    pub fn distance(&self, node: NodeId) -> u8 {
        match self.member(self.me).zip(self.member(node)) {
            Some((me, other)) if me.site.dc == other.site.dc => {
                u8::from(me.site.zone != other.site.zone)
            }
            _ => 2,
        }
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
