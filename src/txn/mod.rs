//! A backend's side of things: its way to other nodes, its transaction's writes, and the steps that
//! SQL functions and statements on a collection have in common.

pub mod aggregate;
pub mod cluster;
pub mod declarations;
pub mod document;
pub mod expression;
pub mod host;
pub mod insert;
pub mod pg_dump;
pub mod rights;
pub mod serve;
pub mod transaction;
