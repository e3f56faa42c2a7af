//! docs/security.md and docs/privileges.md, whose steps and tables the tests follow.

use pgrx_tests::{Cluster, Server, Sql, eventually};

const PAGES: &str =
    concat!(include_str!("../../../docs/security.md"), include_str!("../../../docs/privileges.md"));
/// A name, so that it has to be resolved, and to match a certificate or a line of the passfile.
pub const HOST: &str = "localhost";

fn section(heading: &str) -> &'static str {
    let (_, rest) = PAGES.split_once(&format!("# {heading}\n")).expect(heading);
    rest.split("\n#").next().unwrap()
}

/// The code in a section, which must have exactly this many blocks.
pub fn blocks<const N: usize>(heading: &str) -> [String; N] {
    let code = |block: &str| block.lines().skip(1).map(|it| format!("{}\n", it.trim())).collect();
    let blocks: Vec<String> = section(heading).split("```").skip(1).step_by(2).map(code).collect();
    blocks.try_into().expect(heading)
}

/// The cells of each row of a section's table.
pub fn rows(heading: &str) -> impl Iterator<Item = Vec<&'static str>> {
    let lines = section(heading).lines().filter(|line| line.starts_with('|')).skip(2);
    lines.map(|line| line.trim_matches('|').split('|').map(str::trim).collect())
}

/// Nodes that have the extension, and none of the harness's own arrangements for peers.
pub fn closed_nodes(count: usize) -> Cluster {
    let plan = Cluster::builder(count).without_extension().without_proxies();
    let cluster = plan.setting("ring.peer_conninfo", "").start();
    cluster.names().into_iter().for_each(|it| cluster.client(it).run("CREATE EXTENSION pg_ring"));
    cluster
}

/// Writes a file to the server's home, which stands in for the manual's folder of secrets.
pub fn write_secret(server: &Server, name: &str, content: &str) {
    server.write_file(server.home().join(name).to_str().unwrap(), content);
}

pub fn let_peers_in(server: &Server, login: &str, hba: &str, settings: &str) {
    server.client().run(login);
    let hba = hba.replace("192.0.2.0/24", "127.0.0.1/32") + &server.read_file("pg_hba.conf");
    server.write_file("pg_hba.conf", &hba);
    let settings = settings.replace("/etc/pg_ring", server.home().to_str().unwrap());
    server.write_file("postgresql.conf", &(server.read_file("postgresql.conf") + &settings));
    reload(server);
}

/// Returns once new connections get what the files say.
pub fn reload(server: &Server) {
    let loaded_at = || server.client().show("SELECT pg_conf_load_time()");
    let before = loaded_at();
    server.client().run("SELECT pg_reload_conf()");
    eventually("the server has reloaded", || loaded_at() != before);
}

pub fn address(cluster: &Cluster, name: &str) -> String {
    format!("host={HOST} port={}", cluster.server(name).port())
}

/// `a` founds the cluster, and any other node joins it.
pub fn enter(cluster: &Cluster, name: &str) -> Result<(), postgres::Error> {
    let (seed, own) = (address(cluster, "a"), address(cluster, name));
    cluster.client(name).batch_execute(&match name {
        "a" => format!("SELECT ring.init('{own}', 'a')"),
        _ => format!("SELECT ring.join('{seed}', '{own}', '{name}')"),
    })
}

/// The link takes up new settings a moment after the server does, so a first try may fail.
pub fn form(cluster: &Cluster, names: &[&str]) {
    for name in names {
        eventually(&format!("{name} is a member"), || enter(cluster, name).is_ok());
    }
    cluster.await_contact(names);
}

/// Makes the other nodes log in here again.
pub fn end_peer_sessions(server: &Server) {
    let mut client = server.client();
    let sessions = "SELECT array_agg(pid) FROM pg_stat_activity WHERE usename = 'ring_peer'";
    let old: Option<Vec<i32>> = client.query_one(sessions, &[]).unwrap().get(0);
    let [terminate] = blocks("Replacing certificates");
    client.run(&terminate);
    let remaining = "SELECT FROM pg_stat_activity WHERE pid = ANY ($1)";
    eventually("the sessions have ended", || client.query(remaining, &[&old]).unwrap().is_empty());
}
