//! Postcard, the encoding of messages and of stored values.
//!
//! Postcard does not describe its layout, so bytes of another layout could be misread unnoticed.
//! `protocol::frame` and `stored` therefore put a version before whatever is sent or stored.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

const KNOWN_LENGTHS: &str = "our types have known lengths";

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("{name} {found} is unknown to this release of pg_ring, whose latest is {known}")]
    Unknown { name: &'static str, found: u8, known: u8 },
    #[error("malformed data: {0}")]
    Malformed(#[from] postcard::Error),
}

/// Encodes with no version, for bytes that stay inside one running server or inside a versioned
/// value.
pub fn encode(value: &(impl Serialize + ?Sized)) -> Bytes {
    // Measure first: a growing vector would be copied several times, and converting one with spare
    // capacity to `Bytes` costs another allocation.
    let mut bytes = vec![0; postcard::experimental::serialized_size(value).expect(KNOWN_LENGTHS)];
    postcard::to_slice(value, &mut bytes).expect(KNOWN_LENGTHS);
    bytes.into()
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    Ok(postcard::from_bytes(bytes)?)
}
