//! The traits through which time, randomness, messages and storage reach the core.

pub mod host;
pub mod outbox;
pub mod stats;
pub mod store;
pub mod tables;
pub mod task_store;
pub mod trust;
