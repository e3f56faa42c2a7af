//! Decides whether clients should be sent to this node, for the readiness probe and the health
//! checks.
//!
//! It goes by what the link knows from gossip, and asks no peer. Load alone must not fail it, or
//! every node of a busy cluster would be taken out of service at once.

use std::collections::BTreeSet;
use std::time::Duration;

use super::PATIENCE;
use crate::cluster::change::ChangeKind;
use crate::cluster::layout::Copies;
use crate::cluster::placement::Placement;
use crate::cluster::quorum::Level;
use crate::cluster::state::{Cluster, CollectionId};
use crate::document::version::NodeId;
use crate::ports::host::{Destination, Host, TimerKind};
use crate::ports::trust::Trust;
use crate::protocol::gossip::PeerStatus;
use crate::protocol::message::{Envelope, Failure, Reply, Request};

/// A node with no collection yet is judged as if it had one with these copies.
const DEFAULT_COPIES: Copies = Copies::Anywhere(3);
/// How long to wait for the maintenance worker, which a database's first request may only now
/// start.
const MAINTENANCE_WORKER_START: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(10);

#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    /// The node has no cluster state that it may use. The reason and the hint are those with which
    /// other calls are refused.
    #[error("{reason}")]
    Unusable { reason: String, hint: Option<String> },
    #[error("it is fenced, or has left its cluster")]
    Fenced,
    #[error("its pg_ring link worker is not running, or does not answer")]
    NoLink,
    #[error("its pg_ring keeper is not running")]
    NoMaintenanceWorker,
    #[error("it is joining its cluster")]
    Joining,
    #[error("it is leaving its cluster")]
    Leaving,
    #[error("no peer has answered it since it started")]
    Starting,
    #[error("it was started from a copy of its data directory, and is catching up with its peers")]
    CatchingUp,
    #[error("its address in the cluster does not lead to it")]
    NotAtHome,
    #[error("it is a cluster of one, and may be where another cluster looks for a member")]
    Displaced,
    #[error("its clock is more than a minute from those of most other nodes")]
    ClockSkewed,
    #[error("too few replicas of {0} answer it for level {1}")]
    TooFewReplicas(String, Level),
}

impl Obstacle {
    pub fn hint(&self) -> &str {
        match self {
            Obstacle::Unusable { hint, .. } => hint.as_deref().unwrap_or("Use another node."),
            Obstacle::Fenced => {
                "ring.join makes it a member again. If its name is still listed, add replace => that name."
            }
            Obstacle::NoLink | Obstacle::NoMaintenanceWorker => {
                "See the server's log, and that max_worker_processes leaves a slot for it."
            }
            Obstacle::Joining | Obstacle::Leaving => {
                "Use another node. ring.jobs on one shows how far the change has got."
            }
            Obstacle::CatchingUp => {
                "That needs every other node up. Remove one that is gone for good, or without a \
                 majority call ring.force_new_cluster."
            }
            Obstacle::NotAtHome => "If it has moved, call ring.set_address on it.",
            Obstacle::Displaced => {
                "To make it that member again, DROP EXTENSION pg_ring CASCADE here, create it again, and \
                 call ring.join with replace => that member's name. To keep it as a cluster of its \
                 own, remove the member there, or drop the database on all other nodes, and call ring.init. \
                 If this is only a copy of a cluster that runs elsewhere, just call ring.init here, or \
                 restore the dump into a database of another name."
            }
            Obstacle::ClockSkewed => "Correct it.",
            Obstacle::Starting | Obstacle::TooFewReplicas(..) => {
                "Start the nodes that are down, or restore the connections to them: ring.nodes shows the errors."
            }
        }
    }
}

/// Whether this node can read and write any document of one collection, or of all, at `level`.
pub async fn check(
    host: &impl Host,
    has_maintenance_worker: impl Fn() -> bool,
    collection: Option<CollectionId>,
    level: Level,
) -> Result<(), Obstacle> {
    host.cluster().check_member().map_err(|_| Obstacle::Fenced)?;
    let peers = peers_once_maintenance_worker_runs(host, has_maintenance_worker).await?;
    let cluster = &host.cluster();
    check_own_state(host, cluster)?;

    // A peer that is only slow counts as answering. A slow disk that all nodes share would
    // otherwise take every node out of service at once.
    let answering = peers.iter().filter(|it| {
        it.alive && it.missing_connection.is_none() && (it.trouble.is_none() || it.is_only_slow)
    });
    let answering: BTreeSet<NodeId> = answering.map(|peer| peer.node).chain([cluster.me]).collect();
    let check = |placement: &Placement, name: &dyn Fn() -> String| {
        let mut needs = (0..placement.lists().len()).flat_map(|list| placement.needs(list, level));
        let is_met = needs.all(|need| need.is_met_by(|node| answering.contains(&node)));
        is_met.then_some(()).ok_or_else(|| Obstacle::TooFewReplicas(name(), level))
    };
    if cluster.collections.is_empty() {
        let placement = cluster.placement_for(&DEFAULT_COPIES, &DEFAULT_COPIES);
        return check(&placement, &|| "a new collection".into());
    }
    // Collections with the same number of copies share a placement.
    let mut checked = BTreeSet::new();
    for each in cluster.users_collections().filter(|it| collection.is_none_or(|id| id == it.id)) {
        if let Ok(placement) = cluster.placement(each.id)
            && checked.insert(std::rc::Rc::as_ptr(&placement))
        {
            check(&placement, &|| cluster.describe(each.id))?;
        }
    }
    Ok(())
}

/// The link's view of the peers, once the maintenance worker is running. Only the link is asked,
/// because it never blocks. Asking a maintenance worker that is merely busy could make every node
/// of a loaded cluster look dead at once.
async fn peers_once_maintenance_worker_runs(
    host: &impl Host,
    has_maintenance_worker: impl Fn() -> bool,
) -> Result<Vec<PeerStatus>, Obstacle> {
    let (cluster, deadline) =
        (host.cluster(), host.now() + host.scaled(TimerKind::Patience, MAINTENANCE_WORKER_START));
    loop {
        let question = Envelope::new(&cluster, cluster.me, Request::Peers);
        match host
            .call(Destination::Local, question, host.scaled(TimerKind::Patience, PATIENCE))
            .await
        {
            Ok(Reply::Peers(peers)) if has_maintenance_worker() => return Ok(peers),
            Ok(_) | Err(Failure::Busy) if host.now() < deadline => host.sleep(POLL).await,
            Ok(_) | Err(Failure::Busy) => return Err(Obstacle::NoMaintenanceWorker),
            Err(_) => return Err(Obstacle::NoLink),
        }
    }
}

fn check_own_state(host: &impl Host, cluster: &Cluster) -> Result<(), Obstacle> {
    Err(match host.trust() {
        _ if cluster.check_member().is_err() => Obstacle::Fenced,
        _ if cluster.joiner() == Some(cluster.me) => Obstacle::Joining,
        _ if is_leaving(cluster, cluster.me) => Obstacle::Leaving,
        _ if cluster.is_alone() => return Ok(()),
        Trust::Unchecked | Trust::Isolated => Obstacle::Starting,
        Trust::CatchingUp => Obstacle::CatchingUp,
        Trust::Vouched => Obstacle::NotAtHome,
        Trust::AtHome if host.clock_is_skewed() => Obstacle::ClockSkewed,
        Trust::AtHome => return Ok(()),
    })
}

/// Whether `node` is leaving. This holds from the start of the leave, so that its clients have gone
/// by the time that it refuses them.
pub fn is_leaving(cluster: &Cluster, node: NodeId) -> bool {
    let change = cluster.change.as_ref();
    change.is_some_and(|change| change.kind == ChangeKind::Leave(node) && !change.is_cancelled)
}
