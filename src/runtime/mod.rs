//! The layer that every process needs before it touches any data: settings, errors, the check on
//! logins, and in test builds failpoints. It may use only `pg`, and runs no SQL. Every layer above
//! uses it.

pub mod error;
pub mod login;
pub mod settings;
#[cfg(feature = "testing")]
pub mod testing;

/// The version of this library.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
