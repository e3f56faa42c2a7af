//! What a Paxos acceptor must remember across a crash. An acceptor that forgot a promise or a vote
//! could let two values be chosen.
//!
//! `protocol::paxos` has the rules by which it votes, and `stored` encodes it for the disk.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ballot {
    pub round: u64,
    /// Unique to one attempt. A node's id would not do, since one node can run several at once.
    pub attempt: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Acceptor<V> {
    pub(crate) promised: Option<Ballot>,
    pub(crate) accepted: Option<(Ballot, V)>,
}

impl<V> Default for Acceptor<V> {
    fn default() -> Self {
        Acceptor { promised: None, accepted: None }
    }
}
