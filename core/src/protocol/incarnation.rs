//! What nodes show each other to find a restored or cloned disk: see `control::incarnation`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IncarnationCounter {
    /// Random.
    pub incarnation: u64,
    pub count: u64,
}
