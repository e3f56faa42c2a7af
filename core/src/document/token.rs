//! A document's position on the ring: its id gives a token, and the token a slot.
//!
//! Keys and placement are built on these two functions. Stored rows are keyed by their results, so
//! neither can ever change.

use siphasher::sip::SipHasher24;
use uuid::Uuid;

/// How many equal parts the token space is cut into.
pub const SLOTS: usize = 4096;

const _: () = assert!(SLOTS.is_power_of_two() && SLOTS <= u16::MAX as usize);

/// Stored rows are keyed by their token, so this can never change. It is not a secret.
const TOKEN_KEY: &[u8; 16] = b"pg_ring token v1";

/// A position on the ring. Signed, so that it is stored and ordered as a `bigint`.
pub type Token = i64;

/// The position of a document: SipHash-2-4 of its id's 16 bytes.
pub fn token(id: &Uuid) -> Token {
    SipHasher24::new_with_key(TOKEN_KEY).hash(id.as_bytes()).cast_signed()
}

/// The slot that holds a token. It rises with the token, so a slot is one range of an index.
pub fn slot_of(token: Token) -> usize {
    (token.abs_diff(Token::MIN) >> (Token::BITS - SLOTS.ilog2())) as usize
}
