//! The background processes: one link for the server, and one keeper for each database.

mod keeper;
pub mod link;
