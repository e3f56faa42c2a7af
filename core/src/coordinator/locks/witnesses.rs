//! Asks other members whether a transaction is open, when this node cannot reach the node that runs it.
//!
//! A cut may go one way only. A coordinator then gets its locks as usual, and if its manager's node
//! took it for dead, none of its longer transactions could ever commit. Maintenance calls this before
//! it gives a transaction up.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use futures_lite::future;

use super::open_among;
use crate::cluster::state::Cluster;
use crate::cluster::transaction::TxnId;
use crate::coordinator::gather::{SLOW_AFTER, send};
use crate::coordinator::terms;
use crate::document::version::NodeId;
use crate::ports::host::{Host, Ticket};
use crate::protocol::message::{Reply, Request};

const WITNESSES: usize = 2;

/// As [`open_among`]. The witnesses are asked meanwhile, and get as long as the node itself would if
/// it could be reached. So a live transaction is no likelier to be given up because of a cut.
pub async fn open_by_any_account(
    host: &impl Host,
    cluster: &Cluster,
    txns: impl IntoIterator<Item = TxnId>,
) -> BTreeMap<TxnId, Option<bool>> {
    let (txns, direct, began) = (BTreeSet::from_iter(txns), OnceCell::new(), host.now());
    let ask_directly =
        async { direct.set(open_among(host, cluster, txns.iter().copied()).await).ok() };
    let ask_around = async {
        while direct.get().is_none() && host.now() < began + SLOW_AFTER {
            host.sleep(SLOW_AFTER / 10).await;
        }
        let is_unknown = |txn: &&TxnId| direct.get().is_none_or(|known| known[*txn].is_none());
        ask_witnesses(host, cluster, &Vec::from_iter(txns.iter().filter(is_unknown).copied()))
    };
    let (_, asked) = future::zip(ask_directly, ask_around).await;
    let (mut are_open, patience) = (direct.into_inner().unwrap_or_default(), terms::patience(host));
    for (txns, witness, ticket) in asked {
        if txns.iter().any(|txn| are_open[txn].is_none())
            && let Ok(Reply::AreOpen(answers)) =
                terms::receive_unless_dead(host, witness, ticket, began, patience).await
        {
            are_open.extend(txns.into_iter().zip(answers.into_iter().map(Some)));
        }
        host.forget(ticket);
    }
    are_open
}

/// Returns each request's transactions, witness and ticket. `txns` ascend, and so are grouped by node.
fn ask_witnesses(
    host: &impl Host,
    cluster: &Cluster,
    txns: &[TxnId],
) -> Vec<(Vec<TxnId>, NodeId, Ticket)> {
    let (mut asked, patience) = (Vec::new(), terms::patience(host));
    for txns in txns.chunk_by(|one, next| one.node == next.node) {
        let (silent, mut witnesses) = (txns[0].node, cluster.member_ids());
        witnesses.retain(|&it| it != silent && it != cluster.me && !host.suspects(it));
        for witness in witnesses.into_iter().take(WITNESSES).filter(|_| silent != cluster.me) {
            let request = Request::AreOpenOn(silent, txns.to_vec());
            asked.push((
                txns.to_vec(),
                witness,
                send(host, cluster, witness, request, None, patience),
            ));
        }
    }
    asked
}
