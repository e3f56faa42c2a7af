//! The clients and operators of a run. They call the real core, and record what they are told in
//! the history.

pub mod calls;
pub mod client;
pub mod maintenance_user;
pub mod mover;
pub mod operator;
pub mod statements;
