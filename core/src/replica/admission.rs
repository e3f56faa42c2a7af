//! Decides whether a request may be answered under this node's cluster state.
//!
//! Quorums overlap only among nodes that agree on the placement, so whichever of the two is behind
//! must catch up first. Every request but those for the link passes through [`admit`].

use crate::cluster::state::Cluster;
use crate::protocol::message::{Envelope, Failure};
use crate::protocol::properties::{Access, Admission, Properties};

/// Checks that the sender and this node agree on as much of the state as the request relies on.
pub(super) fn admit(cluster: &Cluster, envelope: &Envelope) -> Result<(), Failure> {
    let Properties { admission, access, .. } = envelope.request.properties();
    if admission != Admission::Anyone && (envelope.cluster, envelope.to) != (cluster.id, cluster.me)
    {
        let is_fenced = (envelope.cluster, envelope.to) == (cluster.id, cluster.unfenced_me());
        return Err(if is_fenced { Failure::Restored } else { Failure::Stranger });
    }
    let agreed = match admission {
        Admission::Anyone | Admission::Addressee | Admission::AnyRelease => true,
        Admission::SamePlacement | Admission::NoLaterPlacement => {
            let may_differ = admission == Admission::NoLaterPlacement;
            // Members are never two rounds of the GC watermark apart, unless one has lost data.
            (envelope.placement_epoch == cluster.placement_epoch
                || (may_differ && envelope.placement_epoch < cluster.placement_epoch))
                && envelope.round.abs_diff(cluster.watermark.round) <= 1
                && allows(cluster, envelope.epoch, access)
        }
        Admission::SameEpoch => envelope.epoch == cluster.epoch,
    };
    match envelope.epoch.cmp(&cluster.epoch) {
        _ if agreed => Ok(()),
        std::cmp::Ordering::Greater => Err(Failure::Behind),
        std::cmp::Ordering::Less => Err(Failure::Ahead(Box::new(cluster.state.clone()))),
        std::cmp::Ordering::Equal => Err(Failure::not_served()),
    }
}

/// Whether this node knows the collections, and the GC watermark has not passed the writes.
fn allows(cluster: &Cluster, senders_epoch: u64, access: Access) -> bool {
    let known = |collection| cluster.collection(collection).is_ok();
    match access {
        Access::ReadsOther | Access::ReadsLedger | Access::ChangesOther | Access::Stages(None) => {
            true
        }
        Access::Stages(Some(stage)) => {
            let writes = || stage.parts.iter().flat_map(|part| &part.writes);
            let are_known = writes().all(|write| known(write.collection));
            writes().all(|write| cluster.watermark.admits(write.round))
                && if stage.seals.is_empty() {
                    // A recovery must be able to copy writes to a collection that has been dropped.
                    are_known || senders_epoch <= cluster.epoch
                } else {
                    let mut locks = stage.seals.iter().flat_map(|(_, seal)| &seal.locks);
                    are_known
                        && locks.all(|lock| known(lock.collection))
                        && cluster.watermark.admits(stage.round)
                        && cluster.member(stage.txn.node).is_some()
                }
        }
        Access::ReadsCopies(collection, _)
        | Access::DropsCopies(collection)
        | Access::PurgesCopies(collection) => known(collection),
        Access::MergesCopies(writes) => writes
            .iter()
            .all(|write| known(write.collection) && cluster.watermark.admits(write.round)),
    }
}
