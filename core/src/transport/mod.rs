//! Carries messages between nodes: batching, gossip and failure detection.

pub mod gossip;
pub mod link;
pub mod phi;
pub mod queue;
pub mod reserved_connections;
