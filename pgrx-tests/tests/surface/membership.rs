use std::thread;

use pgrx_tests::{Cluster, assert_sqlstate};

use crate::sql::{ID, Sql};

const NODES: &str = "SELECT name, state FROM ring.nodes ORDER BY name";

#[test]
fn a_node_that_has_just_joined_has_a_new_collections_table_on_return() {
    let cluster = Cluster::builder(3).joined(2).start();
    let (mut a, mut c) = (cluster.client("a"), cluster.client("c"));
    cluster.join("c", "a").unwrap();
    a.run("SELECT ring.create_collection('docs')");
    assert_eq!(c.show("SELECT count(*) FROM docs"), "0");
}

#[test]
fn a_bad_address_is_refused_with_its_cause() {
    let cluster = Cluster::builder(3).unjoined().start();
    let [here, other, dead] = ["a", "b", "c"].map(|name| cluster.address(name));
    cluster.kill("c");
    let mut a = cluster.client("a");
    for (address, sqlstate, cause) in [
        ("nonsense", "22023", "invalid address"),
        ("port=5432", "22023", "no host"),
        ("host=127.0.0.1 port=70000", "22023", "not a port"),
        ("host=127.0.0.1,127.0.0.2", "22023", "more than one host"),
        (&format!("{here} password=secret"), "22023", "passfile"),
        (&other, "22023", "another node"),
        (&dead, "53000", "could not reach"),
        (&format!("{here} dbname=missing"), "53000", r#"database "missing" does not exist"#),
        (&format!("{here} dbname=template1"), "53000", "pg_ring is not usable there"),
    ] {
        a.refuses(&format!("SELECT ring.init('{address}')"), sqlstate, cause);
    }
    let error =
        assert_sqlstate(a.batch_execute("SELECT ring.init('postgresql://u:secret@[::1')"), "22023");
    assert!(!error.to_string().contains("secret"));
    a.refuses(&format!("SELECT ring.init('{here}', name => '')"), "22023", "name");
    a.refuses(&format!("SELECT ring.join('{here}', '{here}')"), "22023", "this node itself");
    a.refuses(&format!("SELECT ring.join('{dead}', '{here}')"), "53000", "could not reach");
    a.refuses(&format!("SELECT ring.join('{other}', '{here}')"), "55000", "ring.init on the seed");

    cluster.init("b").unwrap();
    a.refuses(
        &format!("SELECT ring.join('{other}', '{dead}')"),
        "53000",
        r#"node "b" could not reach"#,
    );
    a.refuses(
        &format!("SELECT ring.join('{other}', '{other}')"),
        "22023",
        "already has that address",
    );
    a.refuses(&format!("SELECT ring.join('{other}', '{here}', 'b')"), "22023", r#"named "b""#);
    assert_eq!([a.show(NODES), cluster.client("b").show(NODES)], ["local|normal", "b|normal"]);
}

#[test]
fn a_joiner_gets_the_collections_and_repeating_the_calls_does_nothing() {
    let cluster = Cluster::builder(3).joined(2).start();
    cluster.client("a").run("SELECT ring.create_collection('docs')");
    cluster.kill("a");
    assert_sqlstate(cluster.join("c", "b"), "53000");
    cluster.start_node("a");

    let port = |name| cluster.address(name).replace("host=127.0.0.1 port=", "");
    let seeds = format!("host=127.0.0.1,127.0.0.1 port={},{}", port("c"), port("b"));
    let mut c = cluster.client("c");
    c.run(&format!("SELECT ring.join('{seeds}', '{}', name => 'c')", cluster.address("c")));
    c.run("SET ring.write_consistency = 'three'; SELECT ring.put('docs', '{}')");

    cluster.init("a").unwrap();
    cluster.join("c", "a").unwrap();
    c.refuses(
        &format!("SELECT ring.init('{}', 'other')", cluster.address("c")),
        "55000",
        "already a member",
    );
    for name in cluster.names() {
        assert_eq!(cluster.client(name).show(NODES), "a|normal, b|normal, c|normal");
    }
}

#[test]
fn a_join_is_refused_only_while_the_joiner_has_something_to_lose() {
    let cluster = Cluster::builder(3).joined(2).start();
    let (mut a, mut c) = (cluster.client("a"), cluster.client("c"));
    c.run("SELECT ring.create_collection('own')");
    assert!(
        assert_sqlstate(cluster.join("c", "a"), "55000")
            .message()
            .contains("collections of its own")
    );
    c.run("SELECT ring.drop_collection('own')");

    a.run("SELECT ring.create_collection('docs', replicas => 1)");
    a.run(&format!("SELECT ring.put('docs', '{ID}', '{{}}')"));
    assert_eq!([a.show(NODES), c.show(NODES)], ["a|normal, b|normal", "local|normal"]);
    cluster.join("c", "a").unwrap();
    assert_eq!(c.show(NODES), "a|normal, b|normal, c|normal");
    assert_eq!(c.show("SELECT id, doc FROM docs"), format!("{ID}|{{}}"));
}

#[test]
fn nodes_may_join_at_the_same_time() {
    let cluster = Cluster::builder(4).joined(1).start();
    thread::scope(|scope| {
        for name in ["b", "c", "d"] {
            let cluster = &cluster;
            scope.spawn(move || cluster.join(name, "a").unwrap());
        }
    });
    for name in cluster.names() {
        let mut node = cluster.client(name);
        node.comes_to_show("SELECT count(*), sum(share) FROM ring.nodes WHERE alive", "4|1");
    }
}

#[test]
fn a_write_that_races_a_join_is_never_lost() {
    const PUT: &str =
        "SELECT ring.put('docs', md5(n::text)::uuid, '{}') FROM generate_series(1, 50) n";
    const FOUND: &str =
        "SELECT count(ring.get('docs', md5(n::text)::uuid)) FROM generate_series(1, 50) n";
    let cluster = Cluster::builder(5).joined(1).start();
    let mut a = cluster.session("a");
    let join = |name| cluster.session(name).start(&cluster.join_call(name, "a", None));
    a.run("SELECT ring.create_collection('docs', replicas => 1)");

    // Stamped under the placement from before the join, and sent after the join has begun.
    let stamped = cluster.hold_at("a", "commit-stamped");
    let write = cluster.session("a").start(PUT);
    stamped.await_arrival();
    let joining = join("b");
    a.comes_to_show(NODES, "a|normal, b|joining");
    stamped.release();
    [write, joining].into_iter().for_each(|it| it.finish().1.unwrap());
    assert_eq!(a.show(FOUND), "50");

    for (joiner, point) in [("c", "move-copying"), ("d", "move-copied"), ("e", "move-switched")] {
        a.comes_to_show("SELECT detail FROM ring.jobs WHERE state = 'running'", "");
        a.run("TRUNCATE docs");
        let step = cluster.hold_at("a", point);
        let joining = join(joiner);
        step.await_arrival();
        a.run(PUT);
        step.release();
        joining.finish().1.unwrap();
        a.comes_to_show("SELECT detail FROM ring.jobs WHERE state = 'running'", "");
        assert_eq!(a.show(FOUND), "50", "written at {point}");
    }
}

#[test]
fn a_joiner_that_dies_half_way_gets_no_vote_so_one_node_can_cancel_its_join() {
    let cluster = Cluster::builder(2).joined(1).start();
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs')");
    // Holds the join at its first step, as a long commit would.
    let mut blocker = cluster.client("a");
    blocker.run("BEGIN; LOCK ring_store.node IN ROW SHARE MODE");
    let join = cluster.session("b").start(&cluster.join_call("b", "a", None));
    a.comes_to_show(
        "SELECT count(*) > 0 FROM pg_locks WHERE NOT granted AND mode = 'ExclusiveLock'",
        "t",
    );
    cluster.kill("b");
    assert!(join.finish().1.is_err());
    blocker.run("ROLLBACK");

    a.comes_to_show(NODES, "a|normal, b|joining");
    a.refuses("SELECT ring.put('docs', '{}')", "53000", r#""b""#);
    assert_eq!(a.show("SELECT ring.cancel_job(id) FROM ring.jobs WHERE kind = 'join'"), "t");
    assert_eq!(a.show(NODES), "a|normal");
    a.run("SELECT ring.put('docs', '{}')");
    assert_eq!(a.show("SELECT count(*) FROM docs"), "1");
}

#[test]
fn a_stranger_at_a_members_address_counts_as_down() {
    let cluster = Cluster::start(3);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs')");
    cluster.wipe("c");
    cluster.start_node("c");
    cluster.create_extension("c");

    a.comes_to_show(
        "SELECT alive, error LIKE '%another cluster' FROM ring.nodes WHERE name = 'c'",
        "f|t",
    );
    a.run("SELECT ring.put('docs', '{}')");
    a.refuses("SET ring.read_consistency = 'all'; SELECT * FROM docs", "53000", "another cluster");
    assert_eq!(cluster.client("c").show("SELECT count(*) FROM ring.collections"), "0");
}
