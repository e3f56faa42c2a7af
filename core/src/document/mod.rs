//! One document: its JSON, its id and key, its versions, and how two copies of it merge.
//!
//! This is the lowest layer, so it uses no other and knows nothing of the cluster. Its ids, tokens
//! and versions are stored, and must keep their meaning from release to release.

pub mod clock;
pub mod codec;
pub(crate) mod frozen;
pub mod identity;
pub mod json;
pub mod key;
pub mod merge;
pub mod operations;
pub mod path;
pub mod token;
pub mod version;
