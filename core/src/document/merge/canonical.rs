//! The canonical encoding of [`Versions`], field by field. It is also their stored formats 1 and 2.
//!
//! Digests and version tokens are made from it, so these records never change, whatever the types
//! gain. `stored` says how to add a field.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Base, Expiry, FieldWrite, Removal, Versions};
use crate::document::frozen::{Frozen, frozen_as};
use crate::document::json;
use crate::document::operations::{Journal, Operation, Tally};
use crate::document::version::{Micros, Stamp, Version};

frozen_as!(Versions => VersionsV1, Expiry => ExpiryV1, Removal => RemovalV1, Journal => JournalV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Versions")]
struct VersionsV1 {
    base: Option<Base>,
    fields: BTreeMap<String, FieldWrite>,
    #[serde(with = "Frozen")]
    expiry: Option<Expiry>,
    #[serde(with = "Frozen")]
    removal: Option<Box<Removal>>,
    migrated_by: u64,
    #[serde(with = "Frozen")]
    operations: BTreeMap<String, Journal>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Expiry")]
struct ExpiryV1 {
    version: Version,
    at: Option<Micros>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Removal")]
struct RemovalV1 {
    base: Version,
    fields: BTreeMap<String, Stamp>,
    expiry: Option<Stamp>,
    time: Micros,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Journal")]
struct JournalV1 {
    #[serde(deserialize_with = "json::optional_value_text")]
    under: Option<String>,
    older: Option<Tally>,
    listed: BTreeMap<Stamp, Operation>,
}
