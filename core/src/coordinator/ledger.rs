//! Asks replicas what is unfinished in their ledgers, and has them merge a decided transaction.
//!
//! Both are safe at any time, and from any node. Commits, `control` and `maintenance` call this.

use super::gather::{Fanout, Gather};
use crate::cluster::error::Error;
use crate::cluster::quorum::Need;
use crate::cluster::state::Cluster;
use crate::cluster::transaction::{Record, TxnId};
use crate::ports::host::Host;
use crate::protocol::message::{Reply, Request};
use crate::protocol::staging::{Learn, LedgerReply, LedgerRequest};

pub fn list_unfinished() -> Request {
    Request::Ledger(Box::new(LedgerRequest::Unfinished))
}

/// The `accept` function for [`list_unfinished`].
pub fn unfinished_in(reply: Reply) -> Option<Vec<(TxnId, Record)>> {
    if let Reply::Ledger(LedgerReply::Unfinished(records)) = reply { Some(records) } else { None }
}

/// Sends `learn` until nodes that meet `needs` have merged all their parts, of which none has more
/// than `most_parts`. Each request merges at least one.
pub async fn merge_parts(
    host: &impl Host,
    cluster: &Cluster,
    needs: &[Need],
    purpose: &str,
    learn: Learn,
    most_parts: u32,
) -> Result<(), Error> {
    let gather =
        Gather { cluster, needs, purpose: &|| purpose.into(), fanout: Fanout::Everyone(None) };
    let request = |_| Request::Learn(Box::new(learn.clone()));
    let is_done = |reply| Some(matches!(reply, Reply::Done));
    for _ in 0..=most_parts {
        if gather.run(host, request, is_done).await?.into_values().all(|is_done| is_done) {
            return Ok(());
        }
    }
    Err(Error::Contended)
}
