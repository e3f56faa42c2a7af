//! TLS between nodes, with certificates on both sides.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::{fs, thread};

use pgrx_tests::{Cluster, Server, Sql, assert_sqlstate, eventually};
use serde_json::json;
use tempfile::TempDir;

use crate::manual::{self, HOST, end_peer_sessions, enter, form, reload, write_secret};

const NODES: [&str; 3] = ["a", "b", "c"];
const SERVER: [&str; 2] = ["server.crt", "server.key"];
const PEER: [&str; 2] = ["peer.crt", "peer.key"];

struct Authority(TempDir);

impl Authority {
    fn new() -> Self {
        let ([create, ..], authority) = (steps(), Authority(TempDir::new().unwrap()));
        authority.run(&create, "", "");
        authority
    }

    fn run(&self, script: &str, node: &str, host: &str) {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).envs([("NODE", node), ("HOST", host)]).current_dir(&self.0);
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn give(&self, server: &Server, files: &[&str]) {
        files.iter().for_each(|name| write_secret(server, name, &self.file(name)));
    }

    fn certify(&self, server: &Server) {
        self.run(&steps()[1], server.name(), HOST);
        self.give(server, &[SERVER, PEER].concat());
    }
}

fn steps() -> [String; 5] {
    manual::blocks("Certificates")
}

fn certified_nodes(count: usize, authority: &Authority) -> Cluster {
    let ([.., login, hba, settings], cluster) = (steps(), manual::closed_nodes(count));
    for server in cluster.names().into_iter().map(|name| cluster.server(name)) {
        authority.certify(server);
        authority.give(server, &["ca.crt"]);
        manual::let_peers_in(server, &login, &hba, &settings);
    }
    cluster
}

#[test]
fn a_cluster_forms_and_carries_large_documents_and_scans_over_tls() {
    let cluster = certified_nodes(3, &Authority::new());
    form(&cluster, &NODES);
    cluster.create_collection("docs", 3);
    // With one copy, most of what a scan returns has to come from other nodes.
    cluster.create_collection("spread", 1);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));

    // Sizes on both sides of a TLS record, and up to far more than a socket's buffer.
    a.at("all").run(
        "CREATE TABLE plain AS
             SELECT jsonb_build_object('n', n, 'text', string_agg(md5(i::text), '')) AS doc
             FROM unnest('{1, 255, 256, 511, 512, 513, 4096, 250000}'::int[]) n, generate_series(1, n) i
             GROUP BY n
             UNION ALL SELECT jsonb_build_object('n', -n, 'text', repeat(md5(n::text), 30))
             FROM generate_series(1, 3000) n;
         INSERT INTO docs (doc) SELECT doc FROM plain WHERE doc['n']::int > 0;
         INSERT INTO spread (doc) SELECT doc FROM plain",
    );
    let digest = |rows: &str| {
        format!(
            "SELECT count(*), md5(string_agg(md5(doc::text), '' ORDER BY doc['n'])) FROM {rows}"
        )
    };
    let (large, all) = (a.show(&digest("plain WHERE doc['n']::int > 0")), a.show(&digest("plain")));
    assert_eq!(b.at("all").show(&digest("docs")), large);
    for name in NODES {
        let mut node = cluster.session(name);
        assert_eq!(node.show(&digest("ring.local('docs')")), large);
        assert_eq!(node.show(&digest("spread")), all);
        let sessions = node.show(
            "SELECT DISTINCT ssl, client_dn, issuer_dn FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
             WHERE usename = 'ring_peer' ORDER BY 2",
        );
        // A node also dials itself, now and then.
        let of = |node: &str| format!("t|/O={node}/CN=ring_peer|/CN=pg_ring");
        let of_peers: Vec<&str> = sessions.split(", ").filter(|it| *it != of(name)).collect();
        assert_eq!(of_peers, Vec::from_iter(NODES.into_iter().filter(|it| *it != name).map(of)));
    }
}

#[test]
fn a_wrong_certificate_is_refused_with_its_cause_and_nothing_is_written() {
    let (ours, foreign) = (Authority::new(), Authority::new());
    let cluster = certified_nodes(3, &ours);
    form(&cluster, &["a", "b"]);
    cluster.session("a").run("SELECT ring.create_collection('docs')");
    let ([a, b, c], issue) = (NODES.map(|name| cluster.server(name)), &steps()[1]);
    let mut writer = cluster.session("b");

    let mut rows = manual::rows("Certificates");
    // b and c dial a. Each fault is that of the table's next row.
    let mut check = |authority: &Authority, script: &str, host: &str, files: &[&str]| {
        let cause = rows.next().unwrap()[1].trim_matches('`');
        // A dial that is under way has passed the old certificates, and has no session to end yet.
        let sessions = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'ring_peer'";
        a.client().comes_to_show(sessions, "5");
        for server in if files == SERVER { vec![a] } else { vec![b, c] } {
            authority.run(script, server.name(), host);
            authority.give(server, files);
            if files.is_empty() {
                fs::remove_file(server.home().join("peer.crt")).unwrap();
            }
            reload(server);
        }
        end_peer_sessions(a);

        let seen = "SELECT error FROM ring.nodes WHERE name = 'a'";
        eventually(&format!("b says {cause:?}"), || {
            let error = assert_sqlstate(writer.get(1), "53000").to_string();
            error.contains(cause) && writer.show(seen).contains(cause)
        });
        assert_sqlstate(writer.put_new(json!({})), "53000");
        let refusal = assert_sqlstate(enter(&cluster, "c"), "53000").to_string();
        assert!(refusal.contains(cause), "{refusal}");

        for server in [a, b, c] {
            ours.certify(server);
            reload(server);
        }
        cluster.await_contact(&["a", "b"]);
    };
    check(&ours, issue, "elsewhere.invalid", &SERVER);
    check(&foreign, issue, HOST, &SERVER);
    check(&ours, "", HOST, &[]);
    check(&foreign, issue, HOST, &PEER);
    check(&ours, &issue.replace("CN=ring_peer", "CN=postgres"), HOST, &PEER);
    assert_eq!(rows.next(), None);

    assert_eq!(writer.show("SELECT ring.await_sync()"), "t");
    let held = "SELECT (SELECT count(*) FROM ring.local('docs')), count(*) FROM ring.nodes";
    assert_eq!([a.client().show(held), b.client().show(held)], ["0|2", "0|2"]);

    let mut without_tls = a.config();
    let refusal = without_tls.user("ring_peer").connect(postgres::NoTls).map(drop);
    assert!(assert_sqlstate(refusal, "28000").message().contains("rejects connection"));
}

#[test]
fn certificates_and_their_authority_are_replaced_while_no_write_fails() {
    let (old, new) = (Authority::new(), Authority::new());
    let cluster = certified_nodes(3, &old);
    form(&cluster, &NODES);
    cluster.create_collection("docs", 3);
    let serials = |name| {
        cluster.client(name).show("SELECT client_serial FROM pg_stat_ssl WHERE client_serial > 0")
    };
    let before = NODES.map(serials).join(", ");

    let (written, is_over) = (AtomicU32::new(0), AtomicBool::new(false));
    let replace = || {
        let on_each_node = |step: &dyn Fn(&Server)| {
            for server in NODES.map(|name| cluster.server(name)) {
                step(server);
                reload(server);
                let so_far = written.load(SeqCst);
                eventually("another write is done", || written.load(SeqCst) > so_far);
            }
        };
        on_each_node(&|it| write_secret(it, "ca.crt", &(old.file("ca.crt") + &new.file("ca.crt"))));
        on_each_node(&|it| new.certify(it));
        on_each_node(&|it| new.give(it, &["ca.crt"]));
        on_each_node(&|it| {
            end_peer_sessions(it);
            cluster.await_contact(&NODES);
        });
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut a = cluster.session("a");
            while !is_over.load(SeqCst) {
                a.put_new(json!({})).unwrap();
                written.fetch_add(1, SeqCst);
            }
        });
        let replaced = scope.spawn(replace).join();
        is_over.store(true, SeqCst);
        replaced.unwrap();
    });

    let mut c = cluster.session("c");
    assert_eq!(c.show("SELECT ring.await_sync()"), "t");
    assert_eq!(c.local().len(), written.into_inner() as usize);
    let after = NODES.map(serials).join(", ");
    assert!(after.split(", ").all(|serial| !before.contains(serial)), "{before} and {after}");
}
