//! The background processes: one link for the server, a maintenance worker for each database, and
//! the jobs that it starts for indexes and migrations.
//!
//! They give the core's logic processes, sockets and transactions to run on. This layer may use
//! every other layer of the extension but `api`.

mod job;
pub mod link;
mod maintenance_worker;
mod migration;
mod table_reconciler;
