//! Logins by SCRAM, and what is said when they fail.

use pgrx_tests::{Cluster, Sql, assert_sqlstate, eventually};

use crate::manual::{self, HOST, end_peer_sessions, enter, form};

const SECRET: &str = "a long secret";
const OTHER_SECRET: &str = "another long secret";

fn nodes_with_passwords(count: usize) -> Cluster {
    let [login, hba, mut passfile, settings] = manual::blocks("Passwords");
    assert!(login.contains(SECRET));
    let cluster = manual::closed_nodes(count);
    for name in cluster.names() {
        let address = format!("{HOST}:{}", cluster.server(name).port());
        passfile = passfile.replace(&format!("{name}:5432"), &address);
    }
    for server in cluster.names().into_iter().map(|name| cluster.server(name)) {
        manual::write_secret(server, "peers.pass", &passfile);
        manual::let_peers_in(server, &login, &hba, &settings);
    }
    cluster
}

fn set_password(cluster: &Cluster, name: &str, password: &str) {
    cluster.client(name).run(&format!("ALTER ROLE ring_peer PASSWORD '{password}'"));
    end_peer_sessions(cluster.server(name));
}

/// Neither password, and no verifier.
#[track_caller]
fn assert_no_secret(text: &str) {
    assert!(!text.contains("long secret") && !text.contains("SCRAM-SHA-256$"), "{text}");
}

#[test]
fn a_wrong_password_on_either_side_stops_a_join_and_leaks_nothing() {
    let cluster = nodes_with_passwords(2);
    form(&cluster, &["a"]);
    for (refusing, dialling) in [("a", "this node"), ("b", r#"node "a""#)] {
        cluster.stop("b");
        cluster.start_node("b");
        set_password(&cluster, refusing, OTHER_SECRET);
        let error = assert_sqlstate(enter(&cluster, "b"), "53000").to_string();
        assert!(error.contains(dialling) && error.contains("password authentication"), "{error}");
        assert_no_secret(&(error + &cluster.server(refusing).log()));
        assert_eq!(cluster.client("a").show("SELECT name FROM ring.nodes"), "a");
        set_password(&cluster, refusing, SECRET);
    }
    enter(&cluster, "b").unwrap();
    let verifier =
        "SELECT rolpassword LIKE 'SCRAM-SHA-256$%' FROM pg_authid WHERE rolname = 'ring_peer'";
    assert_eq!(cluster.client("a").show(verifier), "t");
}

#[test]
fn a_member_that_is_down_or_refuses_the_password_brings_no_secret_to_light() {
    let cluster = nodes_with_passwords(3);
    form(&cluster, &["a", "b", "c"]);
    cluster.create_collection("docs", 3);
    let mut a = cluster.session("a");
    a.run("SELECT ring.create_index('docs', 'by_a', '((doc->''a''))')");
    set_password(&cluster, "b", OTHER_SECRET);
    cluster.kill("c");

    let causes = ["password authentication failed", "Connection refused"];
    let names_both = |text: &str| causes.iter().all(|cause| text.contains(cause));
    let mut said = String::new();
    for view in ["ring.nodes", "ring.health", "ring.copies('docs', ring.new_id())"] {
        eventually(&format!("{view} gives both causes"), || {
            let rows = a.show(&format!("SELECT * FROM {view}"));
            said += &rows;
            names_both(&rows)
        });
    }
    for statement in ["TABLE docs", "SELECT ring.put('docs', '{}')", "SELECT ring.repair()"] {
        said += &format!("{:?}", assert_sqlstate(a.batch_execute(statement), "53000"));
    }
    let tables = a.show(
        "SELECT oid::regclass FROM pg_class
         WHERE relnamespace::regnamespace::text IN ('ring', 'ring_store') AND relkind IN ('r', 'v')",
    );
    for table in tables.split(", ").chain(["pg_stat_activity", "pg_settings"]) {
        said += &a.show(&format!("SET bytea_output = escape; TABLE {table}"));
    }
    assert!(names_both(&cluster.server("a").log()));
    said.extend(["a", "b", "c"].map(|name| cluster.server(name).log()));
    assert_no_secret(&said);
}
