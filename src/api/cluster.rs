//! The SQL functions that form a cluster and change its members, such as `ring.init`, `ring.join`
//! and `ring.leave`.
//!
//! A rollback cannot undo such a change, so each waits for the commit unless it is the whole
//! transaction.

use pgrx::pg_extern;
use ring_core::cluster::layout::{Site, USUAL_WEIGHT, WEIGHTS};
use ring_core::cluster::state::State;
use ring_core::control::membership::{self, Candidate};
use ring_core::control::{changes, forcing};
use ring_core::document::version::NodeId;

use super::address;
use crate::pg::lock::{self, Sole};
use crate::pg::os;
use crate::runtime::error::{OrRaise, bad_argument, required};
use crate::runtime::settings;
use crate::storage::incarnation::displacement;
use crate::storage::{self, node};
use crate::txn::declarations::{Then, now_or_at_commit};
use crate::txn::transaction::CREATED_EXTENSION;
use crate::txn::{cluster, host, rights};

const LONGEST_NAME: usize = 255;

/// Creates a cluster of this one node. It is the last step of `CREATE EXTENSION`, which then drops
/// this function.
#[pg_extern]
fn found_cluster() {
    let me = NodeId(os::random());
    let state = State::of_one(uuid::Uuid::from_u64_pair(os::random(), os::random()), me);
    storage::open(|tables| node::found(tables, me, &state));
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
    now_or_at_commit("init", Then::Anything, move |_| {
        displacement::take_over(&storage::catalog::current().cluster, || {
            rights::adopt_tables();
            cluster::change(c"ring.init", async |host| membership::init(host, &candidate).await)
                .or_raise()
        });
    });
}

#[pg_extern]
fn join(
    seed: Option<&str>,
    address: Option<&str>,
    name: Option<String>,
    dc: Option<String>,
    zone: Option<String>,
    weight: Option<f64>,
    replace: Option<String>,
) {
    let seeds = address::parse_list(required(seed, "seed"), "seed").or_raise();
    let site = site(dc, zone, weight);
    let candidate = candidate(address, name, site(Site::default()));
    now_or_at_commit("join", Then::OnlyCommit, move |_| {
        let job = cluster::change_in_turn(c"ring.join", async |host| match &replace {
            Some(name) => membership::replace(host, &seeds, &candidate, name, &site).await,
            None => membership::join(host, &seeds, &candidate, None).await,
        });
        job.into_iter().for_each(cluster::await_switch);
        // Wait for the collections' tables, which the maintenance worker makes a few at a time.
        cluster::follow(|_| !lock::is_running(Sole::MakingTables));
    });
}

#[pg_extern]
fn leave() {
    now_or_at_commit("leave", Then::OnlyCommit, move |_| {
        cluster::await_switch(cluster::change_in_turn(c"ring.leave", async |host| {
            changes::leave(host).await
        }));
        cluster::follow(|cluster| cluster.check_member().is_err());
    });
}

#[pg_extern]
fn remove_node(name: Option<String>) {
    let name = required(name, "name");
    now_or_at_commit("remove_node", Then::OnlyCommit, move |_| {
        let node =
            cluster::change(c"ring.remove_node", async |host| changes::remove(host, &name).await)
                .or_raise();
        cluster::follow(|cluster| !cluster.layout.holds(node));
    });
}

#[pg_extern]
fn set_address(address: Option<&str>) {
    let address = address::parse(required(address, "address")).or_raise();
    now_or_at_commit("set_address", Then::Anything, move |_| {
        cluster::change(c"ring.set_address", async |host| {
            membership::set_address(host, &address).await
        })
        .or_raise();
    });
}

#[pg_extern]
fn force_new_cluster(survivors: Option<Vec<Option<String>>>) {
    let names = required(survivors, "survivors")
        .into_iter()
        .map(|name| required(name, "a survivor's name"));
    let names: Vec<String> = names.collect();
    now_or_at_commit("force_new_cluster", Then::OnlyCommit, move |_| {
        cluster::change(c"ring.force_new_cluster", async |host| {
            forcing::force_new_cluster(host, &names, settings::allow_resurrection()).await
        })
        .or_raise();
        host::run(async |host| forcing::await_catching_up(host).await);
        cluster::follow(|cluster| cluster.all_node_ids() == cluster.member_ids());
    });
}

fn candidate(address: Option<&str>, name: Option<String>, site: Site) -> Candidate {
    let address = address::parse(required(address, "address")).or_raise();
    let name = name.unwrap_or_else(|| format!("{}:{}", address.host, address.port));
    Candidate { name: label(name, "a node's name"), address, site }
}

/// Checks the arguments, and returns a function that fills in the missing ones from another site.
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
