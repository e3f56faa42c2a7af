//! The messages between nodes, grouped by the service that answers them.

pub mod message;
pub mod outbox;
pub mod paxos;
pub mod report;
