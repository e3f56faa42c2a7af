//! The cluster looks after itself: repair, purge, expiry, the sweeper and migrations.
//!
//! In SQL here, `u(7)` is the UUID with that number, and `number(id)` is the way back.

mod deletes;
mod expiry;
mod health;
mod many;
mod migrations;
mod obstacles;
mod outbox;
mod references;
mod repair;
mod sample;
mod set_back;
mod support;
mod sweeper;
