//! The background processes: one link for the server, a keeper for each database, and its jobs.

mod housekeeper;
mod job;
mod keeper;
pub mod link;
mod migration;
