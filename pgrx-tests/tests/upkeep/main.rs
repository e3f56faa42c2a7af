//! The cluster looks after itself: repair, purge, expiry, the sweeper and migrations.
//!
//! In SQL here, `u(7)` is the UUID with that number, and `number(id)` is the way back.

mod deletes;
mod expiry;
mod health;
mod migrations;
mod outbox;
mod references;
mod repair;
mod sample;
mod support;
mod sweeper;
