//! The requests that give and revoke the grants behind read leases, and what leases add to other
//! replies.
//!
//! The lease tasks of `maintenance` and `coordinator::gather` ask, and `replica::leases` answers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::copies::Page;
use super::message::Reply;
use crate::document::key::Key;
use crate::document::version::NodeId;
use crate::query::Summary;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum LeaseRequest {
    /// From this node: name me in your answers, and promise to go on for a while.
    Grant(NodeId),
    /// Stop naming this holder, as soon as your promise allows.
    Revoke(NodeId),
    /// Which of your transactions may yet commit a write?
    Writers,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LeaseReply {
    /// The grant's generation, or None for a refusal.
    Granted(Option<u64>),
    /// How long the promise still runs. None once the holder is no longer named.
    Revoked(Option<Duration>),
    Writers(Vec<u64>),
}

/// What a replica says about leases, beside its answer to a write or a strong read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Standing {
    /// The nodes that it has given grants.
    pub holders: Vec<NodeId>,
    /// Whether it read under a lease of its own, and met no mark.
    pub is_alone: bool,
}

/// The replies that can have a [`Standing`]. Holding a [`Reply`] instead would let a peer nest them
/// without end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Done,
    LacksBase,
    Page(Page),
    TopN(Vec<(Key, String)>),
    Summary(Option<Summary>),
}

impl Reply {
    /// Any other kind of reply counts towards no quorum, and stays as it is.
    #[must_use]
    pub fn with_standing(self, standing: Standing) -> Reply {
        let answer = match self {
            reply if standing.holders.is_empty() && !standing.is_alone => return reply,
            Reply::Done => Answer::Done,
            Reply::LacksBase => Answer::LacksBase,
            Reply::Page(page) => Answer::Page(page),
            Reply::TopN(values) => Answer::TopN(values),
            Reply::Summary(summary) => Answer::Summary(summary),
            other => return other,
        };
        Reply::UnderLeases(answer, standing)
    }

    /// Undoes [`Self::with_standing`].
    pub fn split(self) -> (Reply, Standing) {
        let Reply::UnderLeases(answer, standing) = self else { return (self, Standing::default()) };
        let reply = match answer {
            Answer::Done => Reply::Done,
            Answer::LacksBase => Reply::LacksBase,
            Answer::Page(page) => Reply::Page(page),
            Answer::TopN(values) => Reply::TopN(values),
            Answer::Summary(summary) => Reply::Summary(summary),
        };
        (reply, standing)
    }

    pub fn is_done(&self) -> bool {
        matches!(self, Reply::Done | Reply::UnderLeases(Answer::Done, _))
    }
}
