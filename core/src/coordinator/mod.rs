//! The asking side: each operation as straight-line code over a [`Host`].

pub mod commit;
mod conditional;
pub mod documents;
pub mod gather;
pub mod own_node;
pub mod query;
pub mod read;
pub(crate) mod replicate;
pub mod scan;
pub mod write_set;

use std::rc::Rc;

use crate::cluster::error::Error;
use crate::cluster::state::Cluster;
use crate::ports::host::Host;

/// Runs `operation` again each time a peer shows a later state, and leaves the latest in `cluster`.
/// Each repeat needs a higher epoch, so it ends.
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

/// [`following`], from the installed state, on a member.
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
