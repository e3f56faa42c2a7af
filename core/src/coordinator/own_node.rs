//! What a coordinator needs of its own node: the right to write, a clock to judge expiries by, and
//! the latest state installed.
//!
//! A node that may be a restored backup or a clone must not count its own disk towards a write or a
//! vote. Commits, `control`, `maintenance` and dumps call this.

use std::time::Duration;

use super::gather::{ask_one, done};
use crate::cluster::error::Error;
use crate::cluster::state::Cluster;
use crate::ports::host::Host;
use crate::ports::trust::Trust;
use crate::protocol::message::Request;

const POLL: Duration = Duration::from_millis(10);

/// Waits until this node is trusted to write, and fails after the timeout. A commit counts this
/// node's own disk without sending it a request, so no replica's check would stop it.
pub async fn await_right_to_write(host: &impl Host) -> Result<(), Error> {
    let deadline = host.now() + host.timeout();
    while let trust @ (Trust::Unchecked | Trust::CatchingUp | Trust::Vouched) = host.trust()
        && !host.cluster().is_alone()
    {
        host.cluster().check_member()?;
        if host.now() >= deadline {
            return Err(match trust {
                Trust::Vouched => Error::NotAtHome,
                Trust::CatchingUp => Error::CatchingUp,
                _ => Error::Starting,
            });
        }
        host.sleep(POLL).await;
    }
    Ok(())
}

/// Fails if an expiry is involved and this node's clock may be wrong.
pub fn check_clock(host: &impl Host, involves_expiry: bool) -> Result<(), Error> {
    if involves_expiry && host.clock_is_disputed() { Err(Error::ClockSkewed) } else { Ok(()) }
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
