//! Makes the password verifier that `Cluster` gives the servers' roles.

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

/// A SCRAM verifier (RFC 5802) with one round of hashing. PostgreSQL's own have 4,096, which each
/// client repeats at each login, and a test's nodes log in to each other dozens of times.
pub(crate) fn cheap_verifier(password: &str) -> String {
    const SALT: &[u8] = b"pg_ring";
    let hmac = |key: &[u8], text: &[u8]| {
        let hmac = Hmac::<Sha256>::new_from_slice(key).expect("a key may have any length");
        hmac.chain_update(text).finalize().into_bytes()
    };
    let salted = hmac(password.as_bytes(), &[SALT, &1u32.to_be_bytes()].concat());
    let (stored, server) =
        (Sha256::digest(hmac(&salted, b"Client Key")), hmac(&salted, b"Server Key"));
    let [salt, stored, server] = [SALT, &stored, &server].map(|it| BASE64_STANDARD.encode(it));
    format!("SCRAM-SHA-256$1:{salt}${stored}:{server}")
}
