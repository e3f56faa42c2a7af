//! Scenarios give the same transcript on a collection, with their sessions on different nodes, as on
//! an ordinary table. That includes which steps wait, and when they stop.
//!
//! A `script` lists the steps, a `side` plays them on one of the two tables, and the `tester`
//! compares. The other modules are the scenarios. No expected output is written down, since
//! PostgreSQL itself gives it. The two cases that are known to differ are in `waiting`.

mod lock_modes;
mod rechecks;
mod savepoints;
mod script;
mod side;
mod tester;
mod upserts;
mod waits;
