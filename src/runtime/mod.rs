//! What every process has beside PostgreSQL itself: settings, errors and the check on logins.

pub mod error;
pub mod login;
pub mod settings;
#[cfg(feature = "testing")]
pub mod testing;

/// The version of this library.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
