//! The background processes: one link for the server, a maintenance worker for each database, and its jobs.

mod job;
pub mod link;
mod maintenance_worker;
mod migration;
mod table_reconciler;
