//! Forming and changing a cluster, and watching it.

use pgrx::datum::Interval;
use pgrx::iter::TableIterator;
use pgrx::{name, pg_extern};
use ring_core::change::Kind;
use ring_core::coordinator::membership::{self, Candidate};
use ring_core::coordinator::{changes, sync};
use ring_core::gossip::PeerStatus;
use ring_core::layout::{Copies, Site, USUAL_WEIGHT, WEIGHTS};
use ring_core::replicas::Placement;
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
fn init(
    address: Option<&str>,
    name: Option<String>,
    dc: Option<String>,
    zone: Option<String>,
    weight: Option<f64>,
) {
    let candidate = candidate(address, name, site(dc, zone, weight)(Site::default()));
    cluster::change(c"ring.init", async |host| membership::init(host, &candidate).await).or_raise();
}

#[pg_extern]
fn join(
    seed: Option<&str>,
    address: Option<&str>,
    name: Option<String>,
    dc: Option<String>,
    zone: Option<String>,
    weight: Option<f64>,
    replace: Option<&str>,
) {
    let seeds = address::parse_list(required(seed, "seed"), "seed").or_raise();
    let site = site(dc, zone, weight);
    let candidate = candidate(address, name, site(Site::default()));
    let job = cluster::change_in_turn(c"ring.join", async |host| match replace {
        Some(name) => membership::succeed(host, &seeds, &candidate, name, &site).await,
        None => membership::join(host, &seeds, &candidate, None).await,
    });
    job.into_iter().for_each(cluster::await_switch);
}

#[pg_extern]
fn leave() {
    cluster::await_switch(cluster::change_in_turn(c"ring.leave", async |host| {
        changes::leave(host).await
    }));
    cluster::follow(|cluster| cluster.check_member().is_err());
}

#[pg_extern]
fn remove_node(name: Option<&str>) {
    let name = required(name, "name");
    let node = cluster::change(c"ring.remove_node", async |host| changes::remove(host, name).await)
        .or_raise();
    cluster::follow(|cluster| !cluster.layout.holds(node));
}

#[pg_extern]
fn set_address(address: Option<&str>) {
    let address = address::parse(required(address, "address")).or_raise();
    cluster::change(c"ring.set_address", async |host| {
        membership::set_address(host, &address).await
    })
    .or_raise();
}

#[pg_extern]
fn force_new_cluster(survivors: Option<Vec<Option<String>>>) {
    let names = required(survivors, "survivors")
        .into_iter()
        .map(|name| required(name, "a survivor's name"));
    let names: Vec<String> = names.collect();
    cluster::change(c"ring.force_new_cluster", async |host| {
        changes::force_new_cluster(host, &names).await
    })
    .or_raise();
    cluster::follow(|cluster| cluster.all_node_ids() == cluster.member_ids());
}

fn candidate(address: Option<&str>, name: Option<String>, site: Site) -> Candidate {
    let address = address::parse(required(address, "address")).or_raise();
    let name = name.unwrap_or_else(|| format!("{}:{}", address.host, address.port));
    Candidate { name: label(name, "a node's name"), address, site }
}

/// Checks what is given, and returns a function that takes the rest from another site.
fn site(dc: Option<String>, zone: Option<String>, weight: Option<f64>) -> impl Fn(Site) -> Site {
    let scale = f64::from(USUAL_WEIGHT);
    let weight = weight.map(|weight| (weight * scale).round() as u32);
    if weight.is_some_and(|weight| !WEIGHTS.contains(&weight)) {
        let [least, most] = [WEIGHTS.start(), WEIGHTS.end()].map(|&end| f64::from(end) / scale);
        bad_argument(format!("weight must be from {least} to {most}")).raise();
    }
    let (dc, zone) = (dc.map(|dc| label(dc, "dc")), zone.map(|zone| label(zone, "zone")));
    move |other| Site {
        dc: dc.clone().unwrap_or(other.dc),
        zone: zone.clone().unwrap_or(other.zone),
        weight: weight.unwrap_or(other.weight),
    }
}

fn label(text: String, what: &str) -> String {
    if text.is_empty() || text.len() > LONGEST_NAME || text.contains(char::is_control) {
        bad_argument(format!(
            "{what} must have 1 to {LONGEST_NAME} bytes, and no control character"
        ))
        .raise();
    }
    text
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
        release: Some(crate::RELEASE.into()),
        trouble: None,
        lags: false,
    };
    let one = Copies::Anywhere(1);
    let owners = Placement::new(&[(&cluster.layout, &one)], &cluster.member_ids(), "");
    let row = |member: &Member| {
        let state = match cluster
            .change
            .as_ref()
            .filter(|change| !change.is_cancelled)
            .map(|change| &change.kind)
        {
            _ if cluster.joiner() == Some(member.id) => "joining",
            Some(Kind::Leave(node)) if *node == member.id => "leaving",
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
            store::open(|tables| outbox::owed_documents(tables, member.id)),
            status.and_then(|status| status.release.clone()),
            member.id == cluster.me,
            status.and_then(|status| Some(status.trouble.as_ref()?.to_string())),
            member.site.dc.clone(),
            member.site.zone.clone(),
            f64::from(member.site.weight) / f64::from(USUAL_WEIGHT),
        )
    };
    let rows: Vec<_> = cluster.members.iter().map(row).collect();
    TableIterator::new(rows)
}
