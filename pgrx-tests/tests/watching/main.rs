//! What a DBA sees of a cluster, in good health and in bad.
//!
//! In SQL here, `u(7)` is the UUID with that number.

mod activity;
mod comments;
mod health;
mod manual;
mod metrics;
mod partitions;
mod picture;
mod readiness;
mod stats;
mod transactions;
