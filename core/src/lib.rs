//! pg_ring's protocols, with no Postgres, no I/O and no `unsafe`.
//!
//! Time, randomness and messages come in through [`ports::host::Host`], and storage through
//! [`ports::store::Store`]. The extension implements both with Postgres and the simulator with
//! plain data, so both run the same decisions. Code that waits is `async` only so that either can
//! drive it: there is no runtime, just a loop that polls.
//!
//! The modules below are layers, lowest first. Each uses only those before it, and `make lint`
//! checks that against this list. The blank lines keep rustfmt from sorting it.

#![forbid(unsafe_code)]
// Hosts are single-threaded, so their futures need no `Send` bound.
#![allow(async_fn_in_trait)]

// JSON, ids, versions, the clock, merging, counters, sets and lists.
pub mod document;

// Nodes, the ring, placement, quorums and collections, as plain data.
pub mod cluster;

// The values that a node keeps in its tables, and their bytes.
pub mod stored;

// The filters, bounds and aggregates that replicas evaluate.
pub mod query;

// The messages between nodes, and the properties of each request.
pub mod protocol;

// The traits for time, randomness, messages and storage.
pub mod ports;

// Batching, gossip and failure detection.
pub mod transport;

// A replica's answers to requests.
pub mod replica;

// The asking side: reads, scans, the write set and commits.
pub mod coordinator;

// Agreement, membership, declarations and fencing.
pub mod control;

// Repair, purge, folds, sweeps and migrations, and when they run.
pub mod maintenance;

// Health checks, readiness and dumps.
pub mod admin;
