//! The traits through which time, randomness, messages and storage reach the core.
//!
//! The extension implements them with Postgres, and the simulator with plain data, so both run the
//! same protocol code. This layer may use `protocol` and the layers below it.

pub mod host;
pub mod leases;
pub mod ledger;
pub mod outbox;
pub mod stats;
pub mod store;
pub mod tables;
pub mod task_store;
pub mod trust;
