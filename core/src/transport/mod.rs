//! Carries messages between nodes: batching, gossip and failure detection.

pub mod gossip;
pub mod lane;
pub mod link;
pub mod phi;
pub mod reserved_connections;
