//! A batch of requests in, a batch of outcomes out, in the caller's transaction.

use bytes::Bytes;
use ring_core::host::Host;
use ring_core::link::lane::{batch_reply, open_batch};
use ring_core::message::Failure;
use ring_core::replica;

use crate::error::OrRaise;
use crate::store::{self, Tables};

/// For this node's own requests.
pub fn own(batch: &[u8]) -> Bytes {
    let envelopes = open_batch(batch).or_raise();
    batch_reply(batch, &store::open(|tables| replica::serve(tables, envelopes)))
}

pub async fn peer(host: &impl Host, tables: &Tables, batch: &[u8]) -> Bytes {
    batch_reply(batch, &replica::serve_peer(host, tables, open_batch(batch).or_raise()).await)
}

/// What it means to the askers that a batch's transaction was rolled back.
pub fn rolled_back(waited_for_lock: bool, message: String) -> Failure {
    if waited_for_lock { Failure::Busy } else { Failure::NotDone(message) }
}
