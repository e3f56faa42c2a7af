//! The asking side of reads, scans and commits, as straight-line async code over a [`Host`].
//!
//! An operation picks replicas by one cluster state, and starts over if a peer shows it a later
//! one, since its quorums might otherwise not overlap. The extension's sessions and the layers
//! above call this one. It may use `replica` and the layers below that.

pub mod commit;
mod conditional;
pub mod documents;
pub mod excerpts;
pub mod gather;
pub(crate) mod ledger;
pub mod locks;
pub mod own_copies;
pub mod own_node;
pub mod query;
pub mod read;
pub mod recovery;
pub(crate) mod replicate;
pub mod scan;
pub mod terms;
pub mod write_set;

use std::rc::Rc;

use crate::cluster::error::Error;
use crate::cluster::state::Cluster;
use crate::ports::host::Host;

/// Runs `operation`, and again each time a peer shows a later state, which is left in `cluster`.
/// Each repeat needs a higher epoch, so this cannot spin on one state.
pub(crate) async fn following<T>(
    cluster: &mut Rc<Cluster>,
    mut operation: impl AsyncFnMut(&Cluster) -> Result<T, Error>,
) -> Result<T, Error> {
    loop {
        match operation(cluster).await {
            Err(Error::Stale(later)) => *cluster = Cluster::new(cluster.me, *later),
            result => return result,
        }
    }
}

/// Runs [`following`] from the installed state, and fails if this node is not a member.
pub(crate) async fn under_latest_state<T>(
    host: &impl Host,
    mut operation: impl AsyncFnMut(&Cluster) -> Result<T, Error>,
) -> Result<T, Error> {
    following(&mut host.cluster(), async |cluster| {
        cluster.check_member()?;
        operation(cluster).await
    })
    .await
}
