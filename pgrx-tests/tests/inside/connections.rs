//! Peers get their connections before clients do, and keep none that they have given up.

use std::fs;

use pgrx_tests::tending::{await_finding, await_good_health, configure_node, start, untended};
use pgrx_tests::{Cluster, Session, Sql, assert_sqlstate, eventually};
use postgres::{Client, NoTls};

const PEERS: &str = "FROM pg_stat_activity WHERE usename = 'ring_peer'";
/// It takes the connections for reads, for writes and for bulk work.
const WORK: &str = "SELECT ring.get('docs', u(1)); SELECT ring.put('docs', u(1), '{}'); TABLE docs";

/// With the superuser's password.
fn create_app(session: &mut Session, cluster: &Cluster) {
    let config = cluster.server("a").config();
    let password = String::from_utf8_lossy(config.get_password().unwrap());
    session.run(&format!("CREATE ROLE app LOGIN PASSWORD '{password}'"));
}

/// Logs in until that is refused.
fn fill(cluster: &Cluster, name: &str, role: &str) -> Vec<Client> {
    let mut clients = Vec::new();
    loop {
        match cluster.server(name).config().user(role).connect(NoTls) {
            Ok(client) => clients.push(client),
            refusal => {
                assert_sqlstate(refusal.map(drop), "53300");
                return clients;
            }
        }
    }
}

fn await_full_service(session: &mut Session) {
    session.comes_to_show("SELECT ring.ready(level => 'all')", "t");
    eventually("every replica serves", || session.at("all").try_show(WORK).is_ok());
    await_good_health(session);
}

#[test]
fn clients_that_fill_two_nodes_keep_no_peer_out() {
    let cluster = start(untended(3).setting("max_connections", "30"), &["docs"]);
    let mut admins = ["a", "b"].map(|name| cluster.session(name));
    let mut clients = Vec::new();
    for (admin, name) in admins.iter_mut().zip(["a", "b"]) {
        create_app(admin, &cluster);
        clients.extend(fill(&cluster, name, "app"));
        let superusers = fill(&cluster, name, "postgres");
        assert!(!superusers.is_empty(), "superusers have lost their own slots");
        clients.extend(superusers);
    }
    let mut refill =
        || clients.extend(["a", "b"].iter().flat_map(|it| fill(&cluster, it, "postgres")));
    cluster.session("c").at("all").run(WORK);

    cluster.refuse("c", "a");
    cluster.refuse("c", "b");
    for admin in &mut admins {
        admin.comes_to_show(&format!("SELECT count(*) {PEERS} AND application_name = 'c'"), "0");
    }
    refill();
    cluster.heal();
    await_full_service(&mut cluster.session("c"));

    cluster.stop("c");
    refill();
    cluster.start_node("c");
    await_full_service(&mut cluster.session("c"));

    // Its clients are back before its peers are.
    cluster.stop("a");
    cluster.refuse("b", "a");
    cluster.refuse("c", "a");
    cluster.start_node("a");
    refill();
    cluster.heal();
    await_full_service(&mut cluster.session("c"));
}

#[test]
fn clients_that_fill_a_database_keep_no_peer_out() {
    let cluster = start(untended(2), &["docs"]);
    let mut b = cluster.session("b");
    create_app(&mut b, &cluster);
    b.run("ALTER DATABASE postgres CONNECTION LIMIT 16");
    cluster.refuse("a", "b");
    b.comes_to_show(&format!("SELECT count(*) {PEERS}"), "0");
    let clients = fill(&cluster, "b", "app");
    assert!(!clients.is_empty());
    cluster.heal();
    await_full_service(&mut cluster.session("a"));
}

#[test]
fn a_node_that_lacks_one_kind_of_connection_is_neither_healthy_nor_ready() {
    let cluster = start(untended(2), &["docs"]);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    for kind in ["reads", "writes", "bulk work"] {
        b.comes_to_show(&format!("SELECT count(*) {PEERS} AND query LIKE '%ring.serve%'"), "5");
        b.run("ALTER ROLE ring_peer CONNECTION LIMIT 4");
        b.run(&format!("SELECT pg_terminate_backend(pid) {PEERS} AND query LIKE '%{kind}'"));
        await_finding(
            &mut a,
            "nodes",
            &format!("no connection to it for {kind}"),
            "CONNECTION LIMIT",
        );
        let error = "SELECT error LIKE '%too many connections%' FROM ring.nodes WHERE name = 'b'";
        a.comes_to_show(error, "t");
        assert_eq!(a.show("SELECT ring.ready(), ring.ready(level => 'one')"), "f|t");
        b.run("ALTER ROLE ring_peer CONNECTION LIMIT -1");
        await_full_service(&mut a);
    }
}

#[test]
fn a_peers_new_session_replaces_the_one_that_waits_for_a_standby() {
    let cluster = start(untended(2), &["docs"]);
    let mut b = cluster.session("b");
    configure_node(&mut b, "synchronous_standby_names", "missing");
    let stuck = format!("SELECT pid {PEERS} AND wait_event = 'SyncRep'");
    let break_connections = || {
        cluster.refuse("a", "b");
        cluster.heal();
    };
    let restart = || {
        cluster.kill("a");
        cluster.start_node("a");
    };
    let mut a = cluster.session("a");
    for (round, fault) in [&break_connections as &dyn Fn(), &restart].into_iter().enumerate() {
        let mut sessions = String::new();
        eventually("a write waits for the standby", || {
            a.at("one").put_new(serde_json::json!({"round": round})).unwrap();
            sessions = b.show(&stuck);
            !sessions.is_empty()
        });
        fault();
        b.comes_to_show(&format!("{stuck} AND pid IN ({sessions})"), "");
    }
}

#[test]
fn logins_that_a_peer_has_given_up_do_not_wait_for_the_database() {
    let cluster = start(untended(2), &["docs"]);
    let mut b = cluster.server("b").config().dbname("template1").connect(NoTls).unwrap();
    // The maintenance worker ends the peer's sessions for this, and the lock then holds up its new ones.
    eventually("b has the database to itself", || {
        b.batch_execute("ROLLBACK; BEGIN; ALTER DATABASE postgres RENAME TO other").is_ok()
    });
    // pg_stat_activity lists no login until it is over.
    let waiting = "SELECT pid FROM pg_locks WHERE NOT granted
                   AND pg_read_binary_file(format('/proc/%s/cmdline', pid), 0, 99, true) LIKE '%ring_peer%'";
    let mut logins = String::new();
    eventually("a login waits", || {
        logins = b.show(waiting);
        !logins.is_empty()
    });
    cluster.refuse("a", "b");
    b.comes_to_show(&format!("SELECT count(*) FROM pg_locks WHERE pid IN ({logins})"), "0");
}

/// The seconds until the kernel probes the socket that has these ports, if it is idle and will.
fn next_keepalive(local: i32, remote: i32) -> Option<u64> {
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    let ends = format!("0100007F:{local:04X} 0100007F:{remote:04X}");
    let timer = sockets.lines().find(|line| line.contains(&ends))?.split_whitespace().nth(5)?;
    Some(u64::from_str_radix(timer.strip_prefix("02:")?, 16).unwrap() / 100)
}

#[test]
fn both_ends_of_an_idle_connection_probe_the_other_within_a_minute() {
    let cluster = untended(2).without_proxies().start();
    let (mut b, server) = (cluster.client("b"), i32::from(cluster.server("b").port()));
    let probes_soon = |local, remote| next_keepalive(local, remote).is_some_and(|it| it < 60);
    eventually("both ends have a timer", || {
        let rows = b.query(&format!("SELECT client_port {PEERS}"), &[]).unwrap();
        let mut ports = rows.iter().map(|row| row.get(0));
        !rows.is_empty() && ports.all(|it| probes_soon(server, it) && probes_soon(it, server))
    });
}

#[test]
fn a_join_leaves_superusers_a_way_into_a_full_node() {
    let cluster = untended(3).joined(2).setting("max_connections", "30").start();
    let mut a = cluster.session("a");
    create_app(&mut a, &cluster);
    let _clients = fill(&cluster, "a", "app");
    cluster.join("c", "a").unwrap();
    a.comes_to_show(&format!("SELECT count(*) {PEERS} AND application_name IN ('b', 'c')"), "10");
    eventually("a superuser gets in", || cluster.server("a").config().connect(NoTls).is_ok());
}

#[test]
fn the_session_that_asked_for_a_first_join_counts_as_a_peers() {
    let cluster = untended(2).joined(1).setting("max_connections", "30").start();
    let mut a = cluster.session("a");
    create_app(&mut a, &cluster);
    cluster.join("b", "a").unwrap();
    a.comes_to_show(&format!("SELECT count(*) {PEERS}"), "5");
    // Three are for superusers, five for b and five spare, and this session has one.
    let mut clients = Vec::new();
    eventually("clients get all other connections", || {
        clients.extend(fill(&cluster, "a", "app"));
        clients.len() == 16
    });
}
