//! The messages between nodes, grouped by the service that answers them.
//!
//! Nodes of different releases exchange these, so each keeps its encoding. Nothing here sends or
//! answers a message. This layer may use `query`, `stored`, `cluster` and `document`.

pub mod copies;
pub mod frame;
pub mod gossip;
pub mod incarnation;
pub mod jobs;
pub mod leasing;
pub mod locking;
pub mod maintenance;
pub mod message;
pub mod outbox;
pub mod paxos;
pub mod properties;
pub mod report;
pub mod staging;
mod state;
