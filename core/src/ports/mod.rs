//! The traits through which time, randomness, messages and storage reach the core.

pub mod host;
pub mod stats;
pub mod store;
pub mod task_store;
pub mod trust;
