//! The format 1 layout of the types that are likely to gain fields. Disks hold it, so it never
//! changes. The rest of `stored` encodes those types only through these records.

use serde::{Deserialize, Serialize};

use crate::cluster::layout::{Copies, Site};
use crate::cluster::migration::Migration;
use crate::cluster::reference::Reference;
use crate::cluster::state::{
    Address, Collection, CollectionId, CollectionName, Definition, Grant, HiddenKind, Index,
    Member, OnDuplicate,
};
use crate::document::frozen::{Frozen, frozen_as};
use crate::document::identity::Identity;
use crate::document::json::Json;
use crate::document::merge::{Document, Versions};
use crate::document::version::{Micros, NodeId};

frozen_as!(
    Member => MemberV1,
    Collection => CollectionV1,
    Definition => DefinitionV1,
    Document => DocumentV1
);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Member")]
struct MemberV1 {
    id: NodeId,
    name: String,
    address: Option<Address>,
    site: Site,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Collection")]
struct CollectionV1 {
    id: CollectionId,
    origin: CollectionId,
    name: CollectionName,
    owner: String,
    #[serde(with = "Frozen")]
    definition: Definition,
    #[serde(with = "Frozen")]
    declared: Definition,
    indexes: Vec<Index>,
    grants: Vec<Grant>,
    references: Vec<Reference>,
    is_sweep_paused: bool,
    migrations: Vec<Migration>,
    hidden: Option<(HiddenKind, CollectionId)>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Definition")]
struct DefinitionV1 {
    copies: Copies,
    identity: Identity,
    on_duplicate: OnDuplicate,
    ttl: Option<Micros>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Document")]
struct DocumentV1 {
    #[serde(with = "Frozen")]
    versions: Versions,
    content: Json,
}
