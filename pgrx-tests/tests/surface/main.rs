//! The SQL surface on real servers: what each call does, refuses and requires, and how the
//! extension behaves as a guest of Postgres.

mod bad_input;
mod collections;
mod documents;
mod errors;
mod excerpts;
mod indexes;
mod isolation;
mod keys;
mod lifecycle;
mod local_plans;
mod membership;
mod pushdown;
mod rollbacks;
mod routing;
mod settings;
mod snapshots;
mod sql;
mod statements;
mod tables;
mod values;
