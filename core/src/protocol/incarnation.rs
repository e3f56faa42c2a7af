//! The counter that nodes show each other to detect a restored or cloned disk, and the requests
//! between nodes that are catching up.
//!
//! `control::incarnation` asks for it and explains the design, and `replica::fencing` answers.

use serde::{Deserialize, Serialize};

use super::copies::{Read, Write};
use super::maintenance::Part;
use super::message::Request;
use super::paxos::{Ballot, Proposal};
use super::staging::{Learn, LedgerRequest, Stage};
use crate::cluster::state::CollectionId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IncarnationCounter {
    /// A random id for one run of the node, from a start to the next.
    pub incarnation: u64,
    pub count: u64,
}

/// The requests that catching up needs, in a form that a node answers while it is catching up too.
/// The asker needs every replica's answer, so a disk that lacks writes cannot mislead it.
///
/// This holds no [`Request`], since a message could then nest deeply enough to overflow the stack.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CatchUp {
    Read(Read),
    Merge(Vec<Write>),
    Digests(CollectionId, Vec<Part>),
    Prepare(Ballot),
    Ledger(Box<LedgerRequest>),
    Stage(Box<Stage>),
    Learn(Box<Learn>),
}

impl CatchUp {
    /// Returns `request` in this form, or unchanged if it has none.
    pub fn wrap(request: Request) -> Request {
        Request::CatchUp(match request {
            Request::Read(read) => CatchUp::Read(read),
            Request::Merge(writes) => CatchUp::Merge(writes),
            Request::Digests(collection, parts) => CatchUp::Digests(collection, parts),
            Request::Agree(ref proposal) => match **proposal {
                Proposal::Prepare(ballot) => CatchUp::Prepare(ballot),
                Proposal::Accept(..) => return request,
            },
            Request::Ledger(request) => CatchUp::Ledger(request),
            Request::Stage(stage) => CatchUp::Stage(stage),
            Request::Learn(learn) => CatchUp::Learn(learn),
            _ => return request,
        })
    }

    pub fn into_plain(self) -> Request {
        match self {
            CatchUp::Read(read) => Request::Read(read),
            CatchUp::Merge(writes) => Request::Merge(writes),
            CatchUp::Digests(collection, parts) => Request::Digests(collection, parts),
            CatchUp::Prepare(ballot) => Request::Agree(Box::new(Proposal::Prepare(ballot))),
            CatchUp::Ledger(request) => Request::Ledger(request),
            CatchUp::Stage(stage) => Request::Stage(stage),
            CatchUp::Learn(learn) => Request::Learn(learn),
        }
    }
}
