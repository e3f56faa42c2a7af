//! The counter that nodes show each other to detect a restored or cloned disk.
//!
//! `control::incarnation` asks for it and explains the design, and `replica::fencing` answers.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IncarnationCounter {
    /// A random id for one run of the node, from a start to the next.
    pub incarnation: u64,
    pub count: u64,
}
