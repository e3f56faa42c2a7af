//! The lock table, and the levels that lock.

mod levels;
#[path = "../seed/mod.rs"]
mod seed;
mod table;
