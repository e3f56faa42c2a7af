//! The bytes around a batch of requests or of outcomes, and the greeting that chooses their
//! version.
//!
//! A frame is a protocol version, the batch's number and its items. A connection begins with a
//! greeting: an empty frame of version 1, followed by the range of versions that its sender speaks.
//! The answer has the same form, and the highest version in both ranges is used from then on.
//! Release 0.1.0 ignores what follows a frame and answers with no range, which stands for version 1
//! alone.
//!
//! Every release must be able to read a greeting, so its bytes never change. `transport` writes and
//! reads frames for the asking side, and whoever serves a batch does so for the answering side.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::cluster::feature_level::FeatureLevel;
use crate::document::codec::{self, DecodeError};

const GREETING_VERSION: u8 = 1;
/// The most items in a frame. A request of a few bytes can ask for the whole state, so this bounds
/// the size of an answer.
pub const MOST_ITEMS: usize = 128;

/// What a frame begins with. An answer has the same as the batch that it answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub version: FeatureLevel,
    pub number: u64,
    pub count: usize,
}

impl Header {
    pub fn of(frame: &[u8]) -> Result<Header, DecodeError> {
        let (found, rest) = postcard::take_from_bytes::<u8>(frame)?;
        let (name, known) = ("peer protocol version", FeatureLevel::NEWEST.into());
        let version = found.try_into().map_err(|_| DecodeError::Unknown { name, found, known })?;
        let (number, count) = codec::decode(rest)?;
        Ok(Header { version, number, count })
    }
}

/// Each item is an encoded envelope or outcome.
pub fn encode(version: FeatureLevel, number: u64, items: &[Bytes]) -> Bytes {
    codec::encode(&(version, number, items))
}

pub fn items(frame: &[u8]) -> Result<Vec<&[u8]>, DecodeError> {
    // Check the count before decoding, since an empty item takes one byte on the wire and many in
    // memory.
    if Header::of(frame)?.count > MOST_ITEMS {
        return Err(postcard::Error::DeserializeBadEncoding.into());
    }
    Ok(codec::decode::<(u8, u64, _)>(frame)?.2)
}

/// The protocol versions that one side speaks. A peer's may include some that this release lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub oldest: u8,
    pub newest: u8,
}

impl Offer {
    pub fn of_this_release() -> Offer {
        Offer { oldest: FeatureLevel::OLDEST.into(), newest: FeatureLevel::NEWEST.into() }
    }

    /// A greeting, or the answer to one.
    pub fn greeting(self, number: u64) -> Bytes {
        codec::encode(&(GREETING_VERSION, number, 0usize, self))
    }

    /// None if this is neither a greeting nor the answer to one.
    pub fn in_greeting(frame: &[u8]) -> Option<Offer> {
        match postcard::take_from_bytes::<(u8, u64, usize)>(frame).ok()? {
            ((GREETING_VERSION, _, 0), []) => Some(Offer { oldest: 1, newest: 1 }),
            ((GREETING_VERSION, _, 0), range) => codec::decode(range).ok(),
            _ => None,
        }
    }

    /// The version to speak with a peer that made this offer, or why there is none.
    pub fn agree(self) -> Result<FeatureLevel, String> {
        let own = Offer::of_this_release();
        let highest = self.newest.min(own.newest);
        FeatureLevel::try_from(highest).ok().filter(|_| highest >= self.oldest).ok_or_else(|| {
            format!(
                "it speaks peer protocol versions {} to {}, and this node {} to {}: upgrade pg_ring \
                 on the older of the two",
                self.oldest, self.newest, own.oldest, own.newest
            )
        })
    }
}
