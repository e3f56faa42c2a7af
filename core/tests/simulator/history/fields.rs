//! A document as the model has it: a number for each field, and one for its expiry.

use std::collections::BTreeMap;
use std::sync::Arc;

use ring_core::document::json::Json;
use ring_core::document::key::Key;
use ring_core::document::merge::{Document, Versions};
use ring_core::document::version::{Micros, Version};
use serde_json::{Map, Value, json};
use uuid::Uuid;

/// Every put sets this field, and no patch touches it.
pub const BASE_FIELD: &str = "put";
pub const PATCHED_FIELDS: [&str; 3] = ["a", "b", MIGRATED_FIELD];
pub const MIGRATED_FIELD: &str = "c";
/// What a migration adds. No statement's number comes near it.
pub const MIGRATION_ADDS: u64 = 1 << 40;
/// Holds the number of an id.
pub const PARENT_FIELD: &str = "parent";
/// The path of the reference, in a shape that every sweep action applies to.
pub const PARENT_JSON_PATH: &str = "parent[].id";
/// It is no part of the content, and merges like a field.
pub const EXPIRY_FIELD: &str = "expiry";

pub type Fields = BTreeMap<String, u64>;

pub fn all_fields() -> impl Iterator<Item = &'static str> {
    [BASE_FIELD, PARENT_FIELD, EXPIRY_FIELD].into_iter().chain(PATCHED_FIELDS)
}

pub fn key_numbered(number: u64) -> Key {
    Key::of(Uuid::from_u64_pair(0, number))
}

pub fn to_json(fields: &Fields) -> Json {
    let field = |(name, &number): (&String, &u64)| match name.as_str() {
        EXPIRY_FIELD => None,
        PARENT_FIELD => Some((name.clone(), json!([{"id": key_numbered(number).id}]))),
        _ => Some((name.clone(), number.into())),
    };
    let object = Value::Object(fields.iter().filter_map(field).collect());
    Json::try_from(Arc::from(object.to_string())).unwrap()
}

pub fn to_fields(json: &Json) -> Fields {
    let object: Map<String, Value> = serde_json::from_str(json.as_str()).unwrap();
    let field = |(name, value): (String, Value)| match name.as_str() {
        PARENT_FIELD => {
            Some((name, value[0]["id"].as_str()?.parse::<Uuid>().unwrap().as_u64_pair().1))
        }
        _ => Some((name, value.as_u64().unwrap())),
    };
    object.into_iter().filter_map(field).collect()
}

pub fn with_expiry(copy: &Document) -> Fields {
    let expiry = expiry_of(&copy.versions).map(|at| (EXPIRY_FIELD.into(), at));
    to_fields(&copy.content).into_iter().chain(expiry).collect()
}

pub fn expiry_of(versions: &Versions) -> Option<Micros> {
    versions.expiry?.at
}

/// Of the last write that decided the field.
pub fn version_of(versions: &Versions, field: &str) -> Option<Version> {
    match field {
        EXPIRY_FIELD => versions.expiry.map(|expiry| expiry.version).or(versions.base_version()),
        _ => versions.of_field(field),
    }
}
