//! Derives ids from a document's fields, and finds the spans of keys in which a query's matches
//! lie. Coordinators and the query planner call this. The derivation must never change: stored ids
//! depend on it.
//!
//! A collection with a key or a partition has version 8 UUIDs, in three parts:
//!
//! | Bytes | Hash of | Serves | |---|---|---| | 0 to 3 | the partition's fields, or else the key's,
//! folded | the token, and reading a partition | | 4 to 7 | the key's fields, folded | finding a
//! key | | 8 to 15 | the key's fields, exactly | telling keys apart |
//!
//! With no key, the last two parts are random. Folding normalizes a value's text, so that a query
//! is routed however it is spelt: `(doc->>'n')::int = 7` matches the number `7` and the strings
//! `"7"` and `" +07"`, and all of them fold alike. Values that only fold alike stay different
//! documents, next to each other.

pub mod spelling;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::codec;
use super::json::{Json, Scalar};
use super::key::{Key, Span};
use super::operations::number::without_trailing_zeros;
use crate::document::token::token;

const MAX_FIELDS: usize = 16;
/// A query that allows more combinations of values than this is routed by fewer fields.
const MOST_COMBINATIONS: usize = 100_000;
const PARTITION_BYTES: usize = 4;
const FOLDED_BYTES: usize = 8;

/// Field names, from the top of a document down through nested objects.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Path(pub Vec<String>);

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("."))
    }
}

impl Path {
    pub fn parse(text: &str) -> Result<Path, IdentityError> {
        let path = Path(text.split('.').map(String::from).collect());
        if path.0.iter().any(|name| name.is_empty() || name.ends_with("[]")) {
            return Err(IdentityError::BadPath(text.into()));
        }
        Ok(path)
    }

    pub fn is_well_formed(&self) -> bool {
        !self.0.is_empty()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    #[error("\"{0}\" is not a dotted path")]
    BadPath(String),
    #[error("\"{0}\" is not a path, and looks like an expression")]
    Expression(String),
    #[error("field \"{0}\" is listed twice, or lies inside another that is listed")]
    Overlapping(Path),
    #[error("a key or a partition must have 1 to {MAX_FIELDS} fields")]
    FieldCount,
    #[error("partition field \"{0}\" is not part of the key")]
    PartitionOutsideKey(Path),
    #[error("key field \"{0}\" must be present, and be a string, a number or a boolean")]
    MissingField(Path),
    #[error("id {given} does not match the document's {}", if *.keyed { "key" } else { "partition" })]
    WrongId { given: Uuid, keyed: bool },
    #[error("key field \"{0}\" cannot be changed")]
    Changed(Path),
    #[error("the collection has no key")]
    NoKey,
}

/// Which fields of a collection's documents decide their ids.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub key: Vec<Path>,
    pub partition_by: Vec<Path>,
}

/// The values that a query's filters allow for the id and for each field.
#[derive(Debug, Default)]
pub struct KnownValues {
    pub ids: Option<BTreeSet<Uuid>>,
    /// Each value is the text that `->>` would print, or the text of a cast from that.
    pub fields: BTreeMap<Path, Vec<String>>,
}

/// What narrows a read, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Id,
    Key,
    Partition,
    Everything,
}

impl Identity {
    pub fn new(
        key: Option<&[String]>,
        partition_by: Option<&[String]>,
    ) -> Result<Self, IdentityError> {
        let identity =
            Identity { key: parse_paths(key)?, partition_by: parse_paths(partition_by)? };
        // Otherwise one key could have several ids.
        match identity
            .partition_by
            .iter()
            .find(|path| key.is_some() && !identity.key.contains(path))
        {
            Some(path) => Err(IdentityError::PartitionOutsideKey(path.clone())),
            None => Ok(identity),
        }
    }

    /// Checks an identity that comes from a peer, and so has not been through [`Self::new`].
    pub fn is_well_formed(&self) -> bool {
        let is_sound =
            |paths: &[Path]| paths.len() <= MAX_FIELDS && paths.iter().all(Path::is_well_formed);
        is_sound(&self.key)
            && is_sound(&self.partition_by)
            && self.partition_by.iter().all(|path| self.fields().contains(path))
    }

    /// Whether ids have nothing to do with content.
    fn is_free(&self) -> bool {
        self.fields().is_empty()
    }

    /// The fields on which the id depends.
    pub fn fields(&self) -> &[Path] {
        if self.key.is_empty() { &self.partition_by } else { &self.key }
    }

    fn partition(&self) -> &[Path] {
        if self.partition_by.is_empty() { &self.key } else { &self.partition_by }
    }

    pub fn key_of(&self, id: Uuid) -> Key {
        if self.is_free() {
            return Key::of(id);
        }
        Key { token: token(&padded(&id.as_bytes()[..PARTITION_BYTES], 0)), id }
    }

    /// The id of a new document. `fresh` is an unused id, which supplies the bytes that the fields
    /// do not decide.
    pub fn id_for(&self, document: &Json, fresh: Uuid) -> Result<Uuid, IdentityError> {
        if self.is_free() {
            return Ok(fresh);
        }
        let partition = values(document, self.partition())?;
        let mut bytes = hash("fresh", [fresh.as_bytes()]);
        bytes[..PARTITION_BYTES]
            .copy_from_slice(&folded("partition", partition.iter().map(Scalar::text)));
        if !self.key.is_empty() {
            let key = values(document, &self.key)?;
            bytes[PARTITION_BYTES..FOLDED_BYTES]
                .copy_from_slice(&folded("key", key.iter().map(Scalar::text)));
            bytes[FOLDED_BYTES..]
                .copy_from_slice(&hash("exact", key.iter().map(exact))[FOLDED_BYTES..]);
        }
        Ok(uuid::Builder::from_custom_bytes(bytes).into_uuid())
    }

    /// The document's key fields and their values, for messages.
    pub fn describe_key(&self, document: &Json) -> String {
        let field = |path: &Path| {
            Some(format!("{path} = {}", Scalar::at(document.as_str(), &path.0)?.text()))
        };
        self.key.iter().filter_map(field).collect::<Vec<_>>().join(", ")
    }

    /// Whether `document` may be stored under `given`.
    pub fn check(&self, given: Uuid, document: &Json) -> Result<(), IdentityError> {
        let (derived, keyed) = (self.id_for(document, given)?, !self.key.is_empty());
        let decided = if keyed { derived.as_bytes().len() } else { PARTITION_BYTES };
        let matches = derived.as_bytes()[..decided] == given.as_bytes()[..decided];
        if matches { Ok(()) } else { Err(IdentityError::WrongId { given, keyed }) }
    }

    /// Checks that a patch leaves the id's fields unchanged. It writes the paths in `names`, with
    /// the values that `patch` has for them.
    pub fn check_patch(
        &self,
        before: &Json,
        names: &BTreeSet<String>,
        patch: &Json,
    ) -> Result<(), IdentityError> {
        let value = |document: &Json, path: &Path| {
            Scalar::at(document.as_str(), &path.0).as_ref().map(exact)
        };
        let changes = |path: &&Path| {
            super::path::lineage(&super::path::of(&path.0)).any(|it| names.contains(it))
                && value(patch, path) != value(before, path)
        };
        self.fields()
            .iter()
            .find(changes)
            .map_or(Ok(()), |path| Err(IdentityError::Changed(path.clone())))
    }

    /// The best route for a query that gives values for the id, or for the fields for which `has`
    /// is true.
    pub fn route(&self, has_id: bool, has: impl Fn(&Path) -> bool) -> Route {
        let has_all = |paths: &[Path]| !paths.is_empty() && paths.iter().all(&has);
        match () {
            () if has_id => Route::Id,
            () if has_all(&self.key) => Route::Key,
            () if has_all(&self.partition_by) => Route::Partition,
            () => Route::Everything,
        }
    }

    /// Disjoint, ascending spans that hold every document that fits `known`, and perhaps others.
    pub fn spans(&self, known: &KnownValues) -> (Route, Vec<Span>) {
        if let Some(ids) = &known.ids {
            let keys: BTreeSet<Key> = ids.iter().map(|&id| self.key_of(id)).collect();
            return (Route::Id, keys.into_iter().map(Span::of).collect());
        }
        for (route, paths) in [(Route::Key, &self.key), (Route::Partition, &self.partition_by)] {
            let Some(combinations) = combinations(paths, known) else { continue };
            let span = |combination: BTreeMap<&Path, &str>| {
                let part = |label, paths: &[Path]| {
                    folded(label, paths.iter().map(|path| combination[path]))
                };
                let mut prefix = part("partition", self.partition()).to_vec();
                if route == Route::Key {
                    prefix.extend(part("key", &self.key));
                    prefix[6] = prefix[6] & 0x0f | 0x80;
                }
                Span {
                    first: self.key_of(padded(&prefix, 0)),
                    last: self.key_of(padded(&prefix, 0xff)),
                }
            };
            let spans: BTreeSet<Span> = combinations.into_iter().map(span).collect();
            return (route, spans.into_iter().collect());
        }
        (Route::Everything, vec![Span::ALL])
    }
}

fn parse_paths(texts: Option<&[String]>) -> Result<Vec<Path>, IdentityError> {
    if texts.is_some_and(|texts| !(1..=MAX_FIELDS).contains(&texts.len())) {
        return Err(IdentityError::FieldCount);
    }
    let mut paths: Vec<Path> = Vec::new();
    for text in texts.unwrap_or_default() {
        let path = Path::parse(text)?;
        if paths.iter().any(|other| other.0.starts_with(&path.0) || path.0.starts_with(&other.0)) {
            return Err(IdentityError::Overlapping(path));
        }
        paths.push(path);
    }
    Ok(paths)
}

fn values(document: &Json, paths: &[Path]) -> Result<Vec<Scalar>, IdentityError> {
    let value = |path: &Path| {
        Scalar::at(document.as_str(), &path.0)
            .ok_or_else(|| IdentityError::MissingField(path.clone()))
    };
    paths.iter().map(value).collect()
}

/// Every way to give each path one of its allowed values. None if a path is unconstrained, or if
/// there are too many ways.
fn combinations<'a>(
    paths: &'a [Path],
    known: &'a KnownValues,
) -> Option<Vec<BTreeMap<&'a Path, &'a str>>> {
    let allowed: Vec<&Vec<String>> =
        paths.iter().map(|path| known.fields.get(path)).collect::<Option<_>>()?;
    let count = allowed.iter().fold(1, |count: usize, values| count.saturating_mul(values.len()));
    let nth = |mut number: usize| {
        let pick = |(path, values): (&'a Path, &&'a Vec<String>)| {
            let value = values[number % values.len()].as_str();
            number /= values.len();
            (path, value)
        };
        paths.iter().zip(&allowed).map(pick).collect()
    };
    (!paths.is_empty() && count <= MOST_COMBINATIONS).then(|| (0..count).map(nth).collect())
}

fn padded(prefix: &[u8], filler: u8) -> Uuid {
    let mut bytes = [filler; 16];
    bytes[..prefix.len()].copy_from_slice(prefix);
    Uuid::from_bytes(bytes)
}

/// The id of one of pg_ring's own records about `subject`.
pub fn derived_id(label: &str, subject: &impl Serialize) -> Uuid {
    uuid::Builder::from_custom_bytes(hash(label, [codec::encode(subject)])).into_uuid()
}

/// SHA-256, because users choose keys and must not be able to make two collide.
fn hash(label: &str, parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> [u8; 16] {
    let mut hasher = Sha256::new_with_prefix(label);
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_be_bytes());
        hasher.update(part);
    }
    std::array::from_fn({
        let digest = hasher.finalize();
        move |at| digest[at]
    })
}

fn folded<'a>(label: &str, texts: impl Iterator<Item = &'a str>) -> [u8; PARTITION_BYTES] {
    let digest = hash(label, texts.map(fold));
    std::array::from_fn(|at| digest[at])
}

/// A text that is equal for two values exactly when they are equal as `jsonb`.
fn exact(value: &Scalar) -> String {
    match value {
        Scalar::String(text) => format!("s{text}"),
        Scalar::Literal(text) => format!("l{}", without_trailing_zeros(text)),
    }
}

/// A normal form that is equal for all texts that Postgres reads as the same integer or UUID, and
/// for equal numbers.
fn fold(text: &str) -> String {
    let significant = |c: &char| c.is_ascii_alphanumeric() || !c.is_ascii();
    let kept: String = without_trailing_zeros(text)
        .chars()
        .filter(significant)
        .map(|c| c.to_ascii_lowercase())
        .collect();
    let in_radix = |(prefix, radix)| u64::from_str_radix(kept.strip_prefix(prefix)?, radix).ok();
    let integer = [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().find_map(in_radix);
    integer.map_or(kept, |integer| integer.to_string()).trim_start_matches('0').into()
}
