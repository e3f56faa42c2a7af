//! The outbox, which makes hinted handoff as durable as the commit. Coordinators append to it, and
//! `maintenance` drains it.
//!
//! A commit appends an entry for the writes that some replica has not acknowledged. Normally the
//! link is about to get those acknowledgements, and notes each as a receipt. Deleting entries one
//! by one would leave dead rows behind any old snapshot, so the outbox has two halves that take
//! turns. The maintenance worker turns whatever has no receipt in the idle half into hints, and
//! truncates it. Only then do the halves swap, so a long commit delays one drain, and many cannot
//! prevent all.
//!
//! Once the outbox is full, an entry leaves out the writes that some replica already holds. If no
//! receipt comes for such an entry, it becomes a record of dropped hints, and a repair delivers the
//! data.
//!
//! A lost receipt only causes a second delivery, which is harmless because merging is idempotent.

use serde::{Deserialize, Serialize};

use super::copies::Write;
use crate::document::version::NodeId;

/// The random id of an outbox entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EntryId(pub u64);

#[derive(Clone, Debug)]
pub struct OutboxEntry {
    pub id: EntryId,
    /// Empty if the outbox had no room for the writes.
    pub writes: Vec<Write>,
    /// The replicas that have not acknowledged, each with the number of writes that are for it.
    pub owed: Vec<(NodeId, u32)>,
}

/// Proof that `node` has committed its share of `entry`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Receipt {
    pub entry: EntryId,
    pub node: NodeId,
}

/// The least and the greatest number of the transactions whose writes are not all delivered.
/// A node numbers its transactions upwards.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Backlog {
    pub oldest: u64,
    pub newest: u64,
}

/// A record that writes for `node` were left out of the outbox. `writes` changes whenever more are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DroppedHints {
    pub node: NodeId,
    pub writes: u64,
}
