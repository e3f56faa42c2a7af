//! The rows of `ring.nodes`: the members, as this node sees them.

use pgrx::iter::TableIterator;
use pgrx::{name, pg_extern};
use ring_core::admin::health::readiness::is_leaving;
use ring_core::cluster::layout::USUAL_WEIGHT;
use ring_core::cluster::state::{Address, Member};
use ring_core::control::sync;
use ring_core::protocol::gossip::PeerStatus;

use super::backlog;
use crate::runtime::error::OrRaise;
use crate::storage::catalog;
use crate::txn::host;

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn node_list() -> TableIterator<
    'static,
    (
        name!(name, String),
        name!(address, Option<String>),
        name!(state, String),
        name!(alive, Option<bool>),
        name!(phi, Option<f64>),
        name!(share, f64),
        name!(backlog, i64),
        name!(version, Option<String>),
        name!(is_self, bool),
        name!(error, Option<String>),
        name!(dc, String),
        name!(zone, String),
        name!(weight, f64),
    ),
> {
    let cluster = catalog::current().cluster.clone();
    cluster.check_member().or_raise();
    let peers = host::run(async |host| sync::peer_statuses(host).await).or_raise();
    let own = PeerStatus {
        node: cluster.me,
        alive: true,
        phi: 0.0,
        epoch: cluster.epoch,
        release: Some(crate::runtime::RELEASE.into()),
        trouble: None,
        is_only_slow: false,
        lags: false,
        missing_connection: None,
    };
    let owners = cluster.owners();
    let row = |member: &Member| {
        let state = match member.id {
            node if cluster.joiner() == Some(node) => "joining",
            node if is_leaving(&cluster, node) => "leaving",
            _ => "normal",
        };
        let status = peers.iter().chain([&own]).find(|status| status.node == member.id);
        (
            member.name.clone(),
            member.address.as_ref().map(Address::to_string),
            state.to_string(),
            status.map(|status| status.alive),
            status.map(|status| status.phi),
            owners.share(member.id),
            backlog(member.id),
            status.and_then(|status| status.release.clone()),
            member.id == cluster.me,
            status.and_then(error),
            member.site.dc.clone(),
            member.site.zone.clone(),
            f64::from(member.site.weight) / f64::from(USUAL_WEIGHT),
        )
    };
    let rows: Vec<_> = cluster.members.iter().map(row).collect();
    TableIterator::new(rows)
}

fn error(status: &PeerStatus) -> Option<String> {
    status.trouble.as_ref().map(ToString::to_string).or_else(|| status.missing_connection.clone())
}
