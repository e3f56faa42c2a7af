//! Clusters that are formed once, stopped, and then copied for each test by
//! `ClusterBuilder::start`.
//!
//! Forming a cluster costs more than most tests do, and unlike a shared cluster, a copy may be
//! broken by its test. The cluster state holds the nodes' addresses, so a copy must run on the
//! ports of its original, and tests that run at the same time need an original each.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use crate::builder::ClusterBuilder;
use crate::cluster::Cluster;
use crate::installation::INSTALLATION;
use crate::port::Port;
use crate::sql::Sql;
use crate::timers::Timer;

pub(crate) struct Formed {
    /// Holds a data directory under each node's name.
    pub folder: PathBuf,
    /// The port at which peers reach each node.
    pub ports: Vec<Port>,
}

impl Formed {
    /// Reserves an original with the plan's nodes and sites whose ports are free, or forms one.
    pub fn take(plan: &ClusterBuilder) -> Self {
        let mut shape = DefaultHasher::new();
        (plan.nodes, plan.joined, &plan.sites).hash(&mut shape);
        let stack = INSTALLATION.shared_folder(&format!("formed-{:x}", shape.finish()));
        let originals = fs::read_dir(&stack).expect("list the formed clusters");
        let free = originals.flatten().find_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let ports = name.split('-').map(|number| Port::try_reserve(number.parse().ok()?));
            Some(Self { ports: ports.collect::<Option<_>>()?, folder: entry.path() })
        });
        free.unwrap_or_else(|| Self::form(plan, stack))
    }

    fn form(plan: &ClusterBuilder, stack: PathBuf) -> Self {
        let plain = ClusterBuilder::new(plan.nodes).joined(plan.joined).without_proxies();
        // A new node listens for calls from another cluster before it serves. None can call these
        // nodes, so shorten that wait.
        let mut plain = plain.timers(Timer::Period, 0.1);
        plain.sites.clone_from(&plan.sites);
        let cluster = Cluster::form(&plain);
        let draft = INSTALLATION.new_home("formed").keep();
        for name in cluster.names() {
            // Get that wait over with now, so that the copies need not repeat it.
            cluster.client(name).run("SELECT ring.ready()");
            // Without this record a node cannot tell that it runs on a copy, so it does not stop to
            // catch up with its peers.
            cluster.client(name).run("DELETE FROM ring_store.data_directory");
        }
        for name in cluster.names() {
            cluster.stop(name);
        }
        let ports: Vec<Port> =
            cluster.into_servers().map(|server| server.put_away(&draft)).collect();
        let numbers: Vec<String> = ports.iter().map(|port| port.number.to_string()).collect();
        let folder = stack.join(numbers.join("-"));
        fs::rename(draft, &folder).expect("keep a formed cluster");
        Self { folder, ports }
    }
}
