//! Clusters that are formed once, stopped, and then copied for each test.
//!
//! Forming one costs more than most tests do. A copy is a test's own, so unlike a shared cluster it may
//! be broken. A cluster's state holds its nodes' addresses, so a copy must run on the ports of its
//! original, and tests that run at the same time need an original each.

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
    /// Has a data directory under each node's name.
    pub folder: PathBuf,
    /// Where its peers reach each node.
    pub ports: Vec<Port>,
}

impl Formed {
    /// One of this shape whose ports are free, which is formed if there is none.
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
        // No other cluster can call these nodes, so they need not listen for one for long.
        let mut plain = plain.timers(Timer::Period, 0.1);
        plain.sites.clone_from(&plan.sites);
        let cluster = Cluster::form(&plain);
        let draft = INSTALLATION.new_home("formed").keep();
        for name in cluster.names() {
            // A cluster of one listens for other clusters before it first answers. Its copies need not.
            cluster.client(name).run("SELECT ring.ready()");
            // Nor need they catch up, as a node does that can tell that it runs on a copy.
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
