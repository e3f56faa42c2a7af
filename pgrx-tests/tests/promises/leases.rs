//! A replica that is read often gets a lease, and then answers at `quorum` alone, as freshly as a quorum.

use pgrx_tests::tending::{await_lease_on, await_sync, everywhere, start, untended};
use pgrx_tests::{Cluster, Session, Sql, eventually, has_lost_locks, sqlstate};

const READS: u64 = 200;
/// Each way to read the field `n` of the first document.
const WAYS: [&str; 4] = [
    "SELECT ring.get('docs', u(1))->>'n'",
    "SELECT doc->>'n' FROM docs WHERE id = u(1)",
    "SELECT doc->>'n' FROM docs WHERE doc->>'first' = 'true'",
    "SELECT max((doc->>'n')::int) FROM docs",
];

fn with_a_document(nodes: usize) -> Cluster {
    let cluster = start(untended(nodes), &["docs"]);
    let mut a = cluster.session("a");
    set(&mut a, 1);
    await_sync(&mut a);
    cluster
}

/// As a program must, it writes again if a failover has cost it its lock.
#[track_caller]
fn set(session: &mut Session, n: usize) {
    let put = format!(r#"SELECT ring.put('docs', u(1), '{{"n": {n}, "first": true}}')"#);
    eventually("the write keeps its lock", || {
        let result = session.try_show(&put);
        !has_lost_locks(&result) && result.map(|_| true).expect("put")
    });
}

#[track_caller]
fn await_lease(session: &mut Session) {
    await_lease_on(session, "docs");
}

/// The bytes that pass between nodes for each of many such reads, with all that nodes send anyway.
fn traffic(cluster: &Cluster, session: &mut Session, read: &str) -> u64 {
    let before = cluster.bytes_between_nodes();
    session.run(&format!("{read};").repeat(READS as usize));
    (cluster.bytes_between_nodes() - before) / READS
}

/// Less than a request takes.
const NEXT_TO_NOTHING: u64 = 40;

#[test]
fn a_node_that_is_read_often_asks_no_other_unless_clocks_must_not_matter() {
    let cluster = with_a_document(3);
    let mut a = cluster.session("a");
    assert_eq!(a.show("TABLE ring.leases"), "");
    await_lease(&mut a);
    assert_eq!(a.show("SELECT collection FROM ring.leases"), "public.docs");
    for read in WAYS {
        eventually(read, || traffic(&cluster, &mut a, read) < NEXT_TO_NOTHING);
        for exception in [
            "SET LOCAL ring.read_leases = off",
            "SET LOCAL ring.read_consistency = 'all'",
            "SELECT FROM docs WHERE id = u(1) FOR KEY SHARE",
        ] {
            a.run(&format!("BEGIN; {exception}"));
            assert!(traffic(&cluster, &mut a, read) > NEXT_TO_NOTHING, "{exception}; {read}");
            a.run("ROLLBACK");
        }
    }
    assert_eq!(a.show("SELECT sum(errors) FROM ring.stats"), "0");
}

#[test]
fn each_node_reads_each_write_as_soon_as_it_is_acknowledged() {
    for nodes in [3, 4] {
        let cluster = with_a_document(nodes);
        let mut sessions = Vec::from_iter(everywhere(&cluster));
        sessions.iter_mut().for_each(await_lease);
        for n in 2..50 {
            set(&mut sessions[n % nodes], n);
            for (number, session) in sessions.iter_mut().enumerate() {
                assert_eq!(session.show(WAYS[(n / 4 + number) % 4]), n.to_string());
            }
        }
    }
}

#[test]
fn a_holder_that_is_cut_off_frozen_or_dead_delays_a_write_and_never_reads_what_it_replaced() {
    let cluster = with_a_document(3);
    let (mut a, mut c) = (cluster.session("a"), cluster.session("c"));
    let is_fresh_or_fails = |c: &mut Session, n: usize| {
        c.run("SET ring.timeout = '100ms'");
        for read in WAYS {
            let result = c.try_show(read);
            assert!(
                sqlstate(&result) == Some("53000") || result.unwrap() == n.to_string(),
                "{read}"
            );
        }
        c.run("RESET ring.timeout");
    };

    await_lease(&mut c);
    cluster.freeze("c");
    set(&mut a, 2);
    cluster.thaw("c");
    is_fresh_or_fails(&mut c, 2);

    cluster.await_contact(&cluster.names());
    await_lease(&mut c);
    cluster.isolate("c");
    set(&mut a, 3);
    is_fresh_or_fails(&mut c, 3);
    cluster.heal();

    cluster.await_contact(&cluster.names());
    await_lease(&mut c);
    assert_eq!(c.show(WAYS[0]), "3");
    cluster.kill("c");
    set(&mut a, 4);
    assert_eq!(cluster.session("b").show(WAYS[0]), "4");
}

#[test]
fn a_holder_does_not_show_a_weak_write_that_no_other_replica_has() {
    let cluster = with_a_document(3);
    let mut a = cluster.session("a");
    await_lease(&mut a);
    cluster.isolate("a");
    a.run("SET ring.write_consistency = 'one'; SET ring.timeout = '100ms'");
    set(&mut a, 2);
    for read in WAYS {
        assert_eq!(sqlstate(&a.try_show(read)), Some("53000"), "{read}");
    }
    assert_eq!(cluster.session("b").show(WAYS[0]), "1");
}

#[test]
fn a_holder_that_misses_a_truncation_does_not_go_on_reading() {
    let cluster = with_a_document(3);
    let mut c = cluster.session("c");
    await_lease(&mut c);
    c.run("SET ring.timeout = '100ms'");
    cluster.isolate("c");
    cluster.session("a").run("TRUNCATE docs");
    assert_eq!(sqlstate(&c.try_show(WAYS[0])), Some("53000"));
}
