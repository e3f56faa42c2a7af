//! The writes that lose no concurrent update: counters, sets, lists and `put_if`.
//!
//! In SQL here, `u(7)` is the UUID with that number, and `number(id)` is the way back.

mod assignments;
mod bulk;
mod conditions;
mod counting;
mod history;
mod locks;
mod maintenance;
mod names;
mod nested;
mod operations;
mod queries;
mod races;
mod support;
mod votes;
