//! Forming a cluster, and watching it.

use pgrx::datum::Interval;
use pgrx::iter::TableIterator;
use pgrx::{name, pg_extern};
use ring_core::coordinator::{membership, sync};
use ring_core::gossip::PeerStatus;
use ring_core::state::{Address, Member, State};
use ring_core::version::NodeId;

use super::{address, duration};
use crate::error::{OrRaise, bad_argument, required};
use crate::pg::os;
use crate::session::cluster;
use crate::session::host;
use crate::session::transaction::CREATED_EXTENSION;
use crate::store::{self, catalog, outbox};

const LONGEST_NAME: usize = 255;

/// The last step of `CREATE EXTENSION`, which then drops this function.
#[pg_extern]
fn found_cluster() {
    let me = NodeId(os::random());
    let state = State::of_one(uuid::Uuid::from_u64_pair(os::random(), os::random()), me);
    store::open(|tables| catalog::found(tables, me, &state));
    CREATED_EXTENSION.set(true);
}

#[pg_extern]
fn init(address: Option<&str>, name: Option<String>) {
    let (name, address) = identity(name, address);
    cluster::change(c"ring.init", async |host| membership::init(host, &name, &address).await)
        .or_raise();
}

#[pg_extern]
fn join(seed: Option<&str>, address: Option<&str>, name: Option<String>) {
    let seeds = address::parse_list(required(seed, "seed"), "seed").or_raise();
    let (name, address) = identity(name, address);
    cluster::change(c"ring.join", async |host| {
        membership::join(host, &seeds, &name, &address).await
    })
    .or_raise();
}

fn identity(name: Option<String>, address: Option<&str>) -> (String, Address) {
    let address = address::parse(required(address, "address")).or_raise();
    let name = name.unwrap_or_else(|| format!("{}:{}", address.host, address.port));
    if name.is_empty() || name.len() > LONGEST_NAME || name.contains(char::is_control) {
        bad_argument(format!(
            "a node's name must have 1 to {LONGEST_NAME} bytes, and no control character"
        ))
        .raise();
    }
    (name, address)
}

#[pg_extern]
fn await_sync(timeout: Option<Interval>) -> bool {
    let timeout = duration(timeout);
    CREATED_EXTENSION.get() || host::run(async |host| sync::await_sync(host, timeout).await)
}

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
    ),
> {
    let cluster = catalog::current().cluster.clone();
    let peers = host::run(async |host| sync::peer_statuses(host).await).or_raise();
    let own = PeerStatus {
        node: cluster.me,
        alive: true,
        phi: 0.0,
        epoch: cluster.epoch,
        release: Some(crate::RELEASE.into()),
        trouble: None,
    };
    let row = |(member, state): (&Member, &str)| {
        let status = peers.iter().chain([&own]).find(|status| status.node == member.id);
        (
            member.name.clone(),
            member.address.as_ref().map(Address::to_string),
            state.to_string(),
            status.map(|status| status.alive),
            status.map(|status| status.phi),
            cluster.placement_for(1).share(member.id),
            store::open(|tables| outbox::owed_documents(tables, member.id)),
            status.and_then(|status| status.release.clone()),
            member.id == cluster.me,
            status.and_then(|status| Some(status.trouble.as_ref()?.to_string())),
        )
    };
    let members = cluster.members.iter().map(|member| (member, "normal"));
    let joining = cluster.joining.iter().map(|member| (member, "joining"));
    TableIterator::new(members.chain(joining).map(row).collect::<Vec<_>>())
}
