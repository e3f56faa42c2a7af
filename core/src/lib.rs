//! pg_ring's protocols, with no Postgres, no I/O and no `unsafe`.
//!
//! Time, randomness and messages come in through [`host::Host`], and storage through
//! [`store::Store`]. The extension implements both with Postgres and the simulator with plain
//! data, so both run the same decisions. Code that waits is `async` for that reason only: there is
//! no runtime, just a loop that polls.

#![forbid(unsafe_code)]
// Hosts are single-threaded, so their futures need no `Send` bound.
#![allow(async_fn_in_trait)]

pub mod admin;
pub mod cluster;
pub mod control;
pub mod coordinator;
pub mod document;
pub mod maintenance;
pub mod ports;
pub mod protocol;
pub mod query;
pub mod replica;
pub mod stored;
pub mod transport;
