//! Ties the core's protocols to a PostgreSQL backend and its current transaction: the channel to
//! other nodes, the pending writes and declarations, and the steps that SQL functions and
//! statements on a collection have in common.
//!
//! `table`, `scan`, `workers` and `api` call this layer. It may use `storage`, `runtime` and `pg`.

pub mod aggregate;
pub mod cluster;
pub mod declarations;
pub mod document;
pub mod expression;
pub mod host;
pub mod insert;
pub mod locked_rows;
pub mod locks;
pub mod pg_dump;
pub mod rights;
pub mod serve;
pub mod transaction;
pub mod upsert;
