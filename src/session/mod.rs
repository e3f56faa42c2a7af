//! A backend's side of things: its way to other nodes, and its transaction's writes.

pub mod host;
pub mod transaction;
