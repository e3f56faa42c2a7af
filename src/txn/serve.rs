//! Serves an encoded batch of requests, and encodes the outcomes. `ring.serve` calls it for peers,
//! and the maintenance worker for this node.
//!
//! It all runs in the caller's transaction, so an outcome holds only once that has committed.

use bytes::Bytes;
use ring_core::ports::host::Host;
use ring_core::protocol::frame::Header;
use ring_core::protocol::message::{Envelope, Failure, Request};
use ring_core::replica;
use ring_core::transport::queue::{batch_reply, open_batch};

use crate::pg::guc;
use crate::runtime::error::OrRaise;
use crate::storage::incarnation::displacement;
use crate::storage::{self, Tables};

/// Serves a batch that this node has sent to itself.
pub fn own(batch: &[u8]) -> Bytes {
    let envelopes = open_batch(batch).or_raise();
    batch_reply(batch, &storage::open(|tables| replica::serve(tables, envelopes)))
}

/// Serves a batch from another node.
pub async fn peer(host: &impl Host, tables: &Tables, batch: &[u8]) -> Bytes {
    guc::become_own_process();
    let envelopes = open_batch(batch).or_raise();
    let gossip = match envelopes[..] {
        [Envelope { cluster, to, request: Request::Gossip(_), .. }] => Some((cluster, to)),
        _ => None,
    };
    let brings_writes = |it: &Request| matches!(it, Request::Stage(_)) || !it.writes().is_empty();
    if envelopes.iter().any(|envelope| brings_writes(&envelope.request)) {
        host.failpoint("peer-write").await;
    }
    let version = Header::of(batch).or_raise().version;
    let outcomes = replica::serve_peer(host, tables, version, envelopes).await;
    if let (Some((cluster, to)), [Err(Failure::Stranger | Failure::Busy)]) = (gossip, &outcomes[..])
    {
        displacement::hear_gossip(&host.cluster(), cluster, to);
    }
    batch_reply(batch, &outcomes)
}

/// The failure to report for each request of a batch whose transaction was rolled back.
pub fn rolled_back(waited_for_lock: bool, message: String) -> Failure {
    if waited_for_lock { Failure::Busy } else { Failure::NotDone(message) }
}
