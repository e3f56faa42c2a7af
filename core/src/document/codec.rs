//! Bytes for the wire and for the disk. Both lead with a version, and an unknown one is refused.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// What nodes say to each other.
pub const PROTOCOL: Format = Format { name: "peer protocol version", version: 1 };
/// What a node keeps in its tables.
pub const STORED: Format = Format { name: "stored format version", version: 1 };

const KNOWN_LENGTHS: &str = "our types have known lengths";

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("{name} {found} is unknown to this release of pg_ring, whose latest is {known}")]
    Unknown { name: &'static str, found: u8, known: u8 },
    #[error("malformed data: {0}")]
    Malformed(#[from] postcard::Error),
}

pub struct Format {
    name: &'static str,
    version: u8,
}

impl Format {
    pub fn encode(&self, value: &(impl Serialize + ?Sized)) -> Bytes {
        encode(&(self.version, value))
    }

    pub fn decode<'a, T: Deserialize<'a>>(&self, bytes: &'a [u8]) -> Result<T, DecodeError> {
        let (found, rest) = postcard::take_from_bytes::<u8>(bytes)?;
        if found != self.version {
            return Err(DecodeError::Unknown { name: self.name, found, known: self.version });
        }
        decode(rest)
    }
}

/// For bytes that stay inside one running server, or inside a versioned whole.
pub fn encode(value: &(impl Serialize + ?Sized)) -> Bytes {
    // A vector that grows would be copied several times, and its spare room is one more allocation.
    let mut bytes = vec![0; postcard::experimental::serialized_size(value).expect(KNOWN_LENGTHS)];
    postcard::to_slice(value, &mut bytes).expect(KNOWN_LENGTHS);
    bytes.into()
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    Ok(postcard::from_bytes(bytes)?)
}
