//! Documents, and the merge that makes replicas converge.
//!
//! A document is a base (the last put or delete) and the top-level fields written since. Merging
//! keeps the later base and the later write of each field, and drops field writes that the base
//! covers. That is a join: commutative, associative and idempotent.
//!
//! Content is kept assembled. A field write lists only its version: its value is in the content,
//! or missing from it if the field was unset. Field writes over a delete, or over a base that has
//! not arrived, stay hidden in the content, because a put that belongs under them may still come.
//!
//! [`Base`] and [`FieldWrite`] are stored by variant number. A new kind of either, such as an
//! expiring put or a counter, is a new last variant, and leaves stored bytes as they are.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher24;

use crate::codec;
use crate::json::Json;
use crate::version::{Micros, Version};

const VERSION_BYTES: usize = 64;
/// How far a user's patch may grow [`Versions::bytes`]: about 50,000 fields. Every read decodes them.
pub const MAX_VERSIONS_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Base {
    Put(Version),
    Delete(Version),
}

impl Base {
    pub fn version(self) -> Version {
        match self {
            Base::Put(version) | Base::Delete(version) => version,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FieldWrite {
    /// Set or unset.
    Assigned(Version),
}

impl FieldWrite {
    pub fn version(self) -> Version {
        match self {
            FieldWrite::Assigned(version) => version,
        }
    }
}

/// Everything about a document but its content. Equal versions imply equal content.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Versions {
    pub base: Option<Base>,
    /// Each is later than the base.
    pub fields: BTreeMap<String, FieldWrite>,
}

impl Versions {
    pub fn is_live(&self) -> bool {
        matches!(self.base, Some(Base::Put(_)))
    }

    pub fn is_deleted(&self) -> bool {
        matches!(self.base, Some(Base::Delete(_)))
    }

    pub fn base_version(&self) -> Option<Version> {
        self.base.map(Base::version)
    }

    /// The version of the last write that decided this field.
    pub fn of_field(&self, name: &str) -> Option<Version> {
        self.fields.get(name).map(|write| write.version()).or(self.base_version())
    }

    /// The time of the latest write, or zero if there was none.
    pub fn latest_time(&self) -> Micros {
        let fields = self.fields.values().map(|write| write.version());
        fields.chain(self.base_version()).max().map_or(0, |version| version.user.time)
    }

    /// Whether merging `other` into this would change nothing.
    pub fn covers(&self, other: &Versions) -> bool {
        self.base_version() >= other.base_version() && self.missing(other).next().is_none()
    }

    fn missing<'o>(
        &self,
        other: &'o Versions,
    ) -> impl Iterator<Item = (&'o String, &'o FieldWrite)> {
        other.fields.iter().filter(|(name, write)| Some(write.version()) > self.of_field(name))
    }

    /// Roughly how much room this takes, for budgets.
    pub fn bytes(&self) -> usize {
        VERSION_BYTES + self.fields.keys().map(|name| Self::field_bytes(name)).sum::<usize>()
    }

    pub fn field_bytes(name: &str) -> usize {
        VERSION_BYTES + name.len()
    }
}

/// For people: the latest time, then a digest that differs whenever any version does.
impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digest = SipHasher24::new().hash(&codec::encode(self));
        write!(f, "{}-{digest:016x}", self.latest_time())
    }
}

/// The default is the document that was never written, which merging leaves no trace of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Document {
    pub versions: Versions,
    pub content: Json,
}

impl Document {
    pub fn put(version: Version, content: Json) -> Self {
        Self::based(Base::Put(version), content)
    }

    pub fn tombstone(version: Version) -> Self {
        Self::based(Base::Delete(version), Json::default())
    }

    /// Writes the named fields: those in `values` are set, and the others unset.
    pub fn patch(version: Version, names: impl IntoIterator<Item = String>, values: Json) -> Self {
        let fields = names.into_iter().map(|name| (name, FieldWrite::Assigned(version))).collect();
        Document { versions: Versions { base: None, fields }, content: values }
    }

    fn based(base: Base, content: Json) -> Self {
        Document { versions: Versions { base: Some(base), fields: BTreeMap::new() }, content }
    }

    /// What a reader sees.
    pub fn visible(&self) -> Option<&Json> {
        self.versions.is_live().then_some(&self.content)
    }

    #[must_use]
    pub fn merge(self, other: Document) -> Document {
        let (mut kept, other) = if self.versions.base_version() >= other.versions.base_version() {
            (self, other)
        } else {
            (other, self)
        };
        let taken: Vec<_> = kept.versions.missing(&other.versions).collect();
        kept.content = kept.content.graft(&other.content, taken.iter().map(|(name, _)| *name));
        kept.versions.fields.extend(taken.into_iter().map(|(name, write)| (name.clone(), *write)));
        kept
    }

    pub fn bytes(&self) -> usize {
        self.versions.bytes() + self.content.bytes()
    }
}
