//! Carries messages between nodes: batching, gossip and failure detection.

pub mod connection;
pub mod gossip;
mod gossiper;
pub mod inbox;
pub mod link;
mod peer;
pub mod phi;
pub mod queue;
pub mod reserved_connections;
pub mod router;
pub mod socket;
