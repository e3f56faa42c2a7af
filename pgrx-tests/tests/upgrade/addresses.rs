//! Servers whose addresses are the same in every run, so that stored rows can hold them.

use std::os::unix::fs::symlink;

use pgrx_tests::{Cluster, ClusterBuilder, Sql};

/// A socket in the data directory of whichever server dials it.
pub fn address(name: &str) -> String {
    format!("host=/proc/self/cwd port={}", number(name))
}

/// 1 for a, 2 for b, and so on.
fn number(name: &str) -> u8 {
    name.as_bytes()[0] - b'a' + 1
}

/// None has the extension yet.
pub fn start(plan: ClusterBuilder) -> Cluster {
    let plan = plan.without_extension().without_proxies();
    let cluster = plan.setting("unix_socket_directories", ".").start();
    let servers = Vec::from_iter(cluster.names().into_iter().map(|name| cluster.server(name)));
    for server in &servers {
        for peer in &servers {
            let socket = peer.data_directory().join(format!(".s.PGSQL.{}", peer.port()));
            let link = server.data_directory().join(format!(".s.PGSQL.{}", number(peer.name())));
            symlink(socket, link).unwrap();
        }
        // Only the servers' user can reach a data directory.
        let rules = server.read_file("pg_hba.conf");
        server.write_file("pg_hba.conf", &format!("local all ring_peer trust\n{rules}"));
        server
            .client()
            .run("CREATE ROLE ring_peer LOGIN; CREATE ROLE reader; SELECT pg_reload_conf()");
    }
    cluster
}
