//! One document: its JSON, its id and key, its versions, and how two copies of it merge.

pub mod clock;
pub mod codec;
pub mod identity;
pub mod json;
pub mod key;
pub mod merge;
pub mod operations;
pub mod token;
pub mod version;
