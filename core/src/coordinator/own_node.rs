//! What a coordinator needs of its own node: that it may write, and that it has the latest state.

use std::time::Duration;

use super::gather::{ask_one, done};
use crate::cluster::error::Error;
use crate::cluster::state::Cluster;
use crate::ports::host::Host;
use crate::ports::trust::Trust;
use crate::protocol::message::Request;

const POLL: Duration = Duration::from_millis(10);

/// A commit counts this node's own disk without asking it.
pub async fn await_right_to_write(host: &impl Host) -> Result<(), Error> {
    let deadline = host.now() + host.timeout();
    while let trust @ (Trust::Unchecked | Trust::CatchingUp | Trust::Vouched) = host.trust()
        && !host.cluster().is_alone()
    {
        host.cluster().check_member()?;
        if host.now() >= deadline {
            return Err(if trust == Trust::Vouched { Error::NotAtHome } else { Error::Starting });
        }
        host.sleep(POLL).await;
    }
    Ok(())
}

/// Returns once this node has installed `cluster`'s state, or a later one.
pub async fn install_here(host: &impl Host, cluster: &Cluster) -> Result<(), Error> {
    match ask_self(host, cluster, &Request::Install(Box::new(cluster.state.clone()))).await {
        Err(Error::Stale(_)) => Ok(()),
        result => result,
    }
}

pub(crate) async fn ask_self(
    host: &impl Host,
    cluster: &Cluster,
    request: &Request,
) -> Result<(), Error> {
    ask_one(host, cluster, cluster.me, "install the cluster's state", request, done).await
}
