//! pg_ring as a guest of Postgres: it leaves when asked, and keeps to its share of memory and disk.
//!
//! In SQL here, `u(7)` is the UUID with that number.

mod churn;
mod connections;
mod databases;
mod dialling;
mod endings;
mod environment;
mod limits;
mod link;
