//! Every value that a node keeps in its tables, and its bytes there.
//!
//! This folder comes before `protocol`, so it can name no message, and a change to one alters no stored
//! byte. Only the types here can be stored, and `core/tests/stored.rs` pins the bytes of each. The
//! extension's `storage` calls it.
//!
//! A value begins with the number of its format, and an unknown one is refused. To change a layout, give
//! it the next number, write that only from the feature level that brings it, and keep the arm that reads
//! the old one: rows are never rewritten just to upgrade them.
//!
//! Types that are likely to grow are stored through records of their own, apart from the derives that
//! messages use: `Member`, `Collection`, `Definition` and `Document` in `records`, and `Versions`,
//! `Expiry`, `Removal` and `Journal` in `document::merge::canonical`. To add a field to one:
//!
//! 1. List it in the record with `#[serde(skip)]`. Format 1 then leaves it out, and reads its default.
//! 2. Store a value that uses it in a new format, with a new record. Versions that use it also need a
//!    canonical encoding that begins with that format's number, and those that do not must keep theirs.
//! 3. Keep it out of the messages of earlier feature levels, and give it a default in dumps. Both use
//!    the type's own derive.
//!
//! Every other type inside a stored value shares its derive with messages, and is frozen. A struct gains
//! no field until it has a record, and an enum gains variants only at its end. These types are:
//!
//! - In the state and the vote: `Address`, `Site`, `Layout`, `Ring`, `PlacementChange`, `ChangeKind`,
//!   `Watermark`, `Ballot` and `FeatureLevel`.
//! - In a collection: `CollectionId`, `CollectionName`, `Copies`, `Identity`, `Path`, `OnDuplicate`,
//!   `Index`, `IndexDefinition`, `Grant`, `Reference`, `ParentLink`, `JsonPath`, `Action`, `Migration`,
//!   `Status` and `HiddenKind`.
//! - In a document: `Base`, `FieldWrite`, `Version`, `Stamp`, `NodeId`, `Tally`, `Operation`, `Number`,
//!   `ElementChange` and `Json`.
//! - In the ledger: `Record` and all that it holds, `ReplicaSet`, `Term` and `Opening`.
//! - Beside those: `Key`, `Span`, `Chunk`, `Assignment` and `MigrationProgress`.

mod records;
mod register;
mod state;

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::register::Register;
use crate::cluster::migration::{Assignment, MigrationProgress};
use crate::cluster::reference::ParentLink;
use crate::cluster::replica_set::{Opening, ReplicaSet, Term};
use crate::cluster::state::CollectionId;
use crate::cluster::transaction::Record;
use crate::document::codec::{self, DecodeError};
use crate::document::frozen::{Format1, Frozen};
use crate::document::identity::Identity;
use crate::document::key::Key;
use crate::document::merge::{Document, Versions};
use crate::document::operations::Chunk;
use crate::document::version::Version;

/// No node writes versions in this format, which has their parts in reverse. Tests put it on a disk, to
/// show that nothing depends on how a copy is stored.
#[cfg(feature = "testing")]
const TRIAL_FORMAT: u8 = 255;

pub trait Stored: Sized + Sealed {
    fn to_stored(&self) -> Bytes;
    fn from_stored(bytes: &[u8]) -> Result<Self, DecodeError>;
}

use private::Sealed;
mod private {
    pub trait Sealed {}
}

/// One of the writes in an outbox entry or a hint.
#[derive(Debug, Serialize, Deserialize)]
pub struct OwedWrite<'a> {
    pub collection: CollectionId,
    pub key: Key,
    #[serde(with = "Frozen")]
    pub document: Cow<'a, Document>,
    pub needs_base: Option<Version>,
    pub round: u64,
}

/// For types that have had only one format.
macro_rules! stored_in_format_1 {
    ($($type:ty),*) => {$(
        impl Sealed for $type {}

        impl Stored for $type {
            fn to_stored(&self) -> Bytes {
                encode(1, self)
            }

            fn from_stored(bytes: &[u8]) -> Result<Self, DecodeError> {
                match format_of(bytes)? {
                    (1, rest) => codec::decode(rest),
                    (found, _) => Err(unknown(found, 1)),
                }
            }
        }
    )*};
}

// A link's bytes are also part of an index's definition, which a query must repeat exactly to use it.
stored_in_format_1!(Chunk, Identity, ParentLink, Assignment, MigrationProgress);

impl Sealed for Vec<OwedWrite<'_>> {}

impl Stored for Vec<OwedWrite<'_>> {
    /// The format is the latest that any of the writes' versions need.
    fn to_stored(&self) -> Bytes {
        encode(self.iter().map(|it| it.document.versions.format()).fold(1, u8::max), self)
    }

    fn from_stored(bytes: &[u8]) -> Result<Self, DecodeError> {
        match format_of(bytes)? {
            (1 | 2, rest) => codec::decode(rest),
            (found, _) => Err(unknown(found, 2)),
        }
    }
}

stored_in_format_1!(Record, ReplicaSet, Term, Opening, Vec<Key>);

impl Sealed for Versions {}

impl Stored for Versions {
    /// Formats 1 and 2 are the canonical form, so a digest can hash such a row without decoding it.
    fn to_stored(&self) -> Bytes {
        self.canonical()
    }

    fn from_stored(bytes: &[u8]) -> Result<Versions, DecodeError> {
        match format_of(bytes)? {
            (1 | 2, rest) => codec::decode(rest).map(|Format1(versions)| versions),
            #[cfg(feature = "testing")]
            (TRIAL_FORMAT, rest) => {
                let (operations, migrated_by, removal, expiry, fields, base) = codec::decode(rest)?;
                Ok(Versions { base, fields, expiry, removal, migrated_by, operations })
            }
            (found, _) => Err(unknown(found, 2)),
        }
    }
}

/// For tests: other bytes than [`Stored::to_stored`] gives, with the same meaning.
#[cfg(feature = "testing")]
pub fn in_trial_format(versions: &Versions) -> Bytes {
    let Versions { base, fields, expiry, removal, migrated_by, operations } = versions;
    encode(TRIAL_FORMAT, &(operations, migrated_by, removal, expiry, fields, base))
}

fn encode(format: u8, value: &impl Serialize) -> Bytes {
    codec::encode(&(format, value))
}

fn format_of(bytes: &[u8]) -> Result<(u8, &[u8]), DecodeError> {
    Ok(postcard::take_from_bytes(bytes)?)
}

fn unknown(found: u8, known: u8) -> DecodeError {
    DecodeError::Unknown { name: "stored format version", found, known }
}
