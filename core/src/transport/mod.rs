//! Carries messages between nodes: routing, batching, gossip and failure detection. It also keeps
//! the row locks that this node manages, since the link is the one process that never blocks.
//!
//! These are the link's decisions only. The extension's link worker and the simulator supply the
//! sockets, and nothing here waits. This layer may use `ports` and the layers below it.

pub mod connection;
pub mod gossip;
mod gossiper;
pub mod inbox;
pub mod link;
pub mod lock_manager;
pub mod lock_table;
mod peer;
pub mod phi;
pub mod queue;
pub mod reserved_connections;
pub mod router;
pub mod socket;
