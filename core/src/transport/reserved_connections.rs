//! How many of a server's connections are kept from clients, so that peers can always log in.
//!
//! Clients must always keep some too, or nobody could log in to raise the limit. The extension's
//! checks on logins, in `src/runtime/login.rs`, enforce these numbers.

use super::queue::TrafficClass;

/// One more node's worth of connections: for a joining node, or for sessions that log in to replace
/// stale ones.
pub const SPARE: usize = TrafficClass::EACH.len();

/// How many connections this many peers need.
pub fn needed(peers: usize) -> usize {
    if peers == 0 { 0 } else { peers * TrafficClass::EACH.len() + SPARE }
}

/// How many connections to reserve. It is at most three quarters of `limit`, so that where the
/// limit is too low for the cluster, somebody can still log in and raise it.
pub fn kept(needed: usize, limit: usize) -> usize {
    needed.min(limit * 3 / 4)
}
