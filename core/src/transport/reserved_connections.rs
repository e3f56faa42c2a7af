//! How many of a server's connections are kept from clients, so that peers can always log in.

use super::queue::TrafficClass;

/// One more node's worth: for a joiner, or for sessions that log in to replace stale ones.
pub const SPARE: usize = TrafficClass::EACH.len();

/// What this many peers need.
pub fn needed(peers: usize) -> usize {
    if peers == 0 { 0 } else { peers * TrafficClass::EACH.len() + SPARE }
}

/// Where `limit` is too low for the cluster, somebody must still be able to log in and raise it.
pub fn kept(needed: usize, limit: usize) -> usize {
    needed.min(limit * 3 / 4)
}
