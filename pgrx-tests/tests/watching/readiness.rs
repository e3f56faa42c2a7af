//! A node that cannot serve is not ready, says why, and raises no error over it.

use pgrx_tests::tending::{await_finding, await_good_health, copies_table, start, untended};
use pgrx_tests::{Cluster, Session, Sql, Timer};

use crate::manual;
use crate::metrics::sample;

const READY: &str = "SELECT ring.ready()";
const KNOWN: &str = "SELECT name, ok FROM ring.health WHERE ok IS NOT NULL";

/// Every way of watching gives an answer, and they agree.
#[track_caller]
fn await_unready(session: &mut Session, cause: &str, hint: &str) {
    await_finding(session, "this_node", cause, hint);
    assert_eq!(session.show(READY), "f");
    assert_eq!(sample(session, "pg_ring_ready"), Some(0.0));
    assert!(session.show("SELECT ring.picture()").contains("this_node: "));
}

#[track_caller]
fn await_ready(session: &mut Session) {
    session.comes_to_show(READY, "t");
    await_good_health(session);
}

#[test]
fn a_node_is_ready_while_enough_replicas_answer_it() {
    let cluster = start(untended(3), &["docs"]);
    let mut a = cluster.session("a");
    await_ready(&mut a);

    cluster.stop("c");
    a.comes_to_show("SELECT ring.ready(), ring.ready(level => 'all')", "t|f");
    a.run("SELECT ring.create_collection('single', replicas => 1)");
    await_unready(&mut a, r#"too few replicas of collection "public.single""#, "Start the nodes");
    a.comes_to_show("SELECT ring.ready('docs'), ring.ready('single')", "t|f");
    a.run("SELECT ring.drop_collection('single')");

    // Gossip from b still says that it is alive.
    cluster.refuse("a", "b");
    await_unready(
        &mut a,
        r#"too few replicas of collection "public.docs""#,
        "restore the connections",
    );
    assert_eq!(a.show("SELECT ring.ready(level => 'one')"), "t");

    cluster.stop("b");
    cluster.stop("a");
    cluster.heal();
    cluster.start_node("a");
    let mut a = cluster.session("a");
    await_unready(&mut a, "since it started", "Start the nodes");
    cluster.start_node("b");
    cluster.start_node("c");
    await_ready(&mut a);

    a.refuses("SELECT ring.ready(level => 'most')", "22023", "local_quorum");
    a.refuses("SELECT ring.ready(level => NULL)", "22023", "level");
    a.refuses("SELECT ring.ready('pg_class')", "22023", "not a collection");
}

#[test]
fn a_peer_that_is_only_slow_takes_no_node_out() {
    // It waits for a to find b slow.
    let plan = untended(2).setting("ring.timeout", "1h").timers(Timer::Patience, 1.0);
    let cluster = start(plan, &["docs"]);
    let mut a = cluster.session("a");
    await_ready(&mut a);
    cluster.throttle("a", "b", 2000);
    let slow = "SELECT ring.put('docs', jsonb_build_object('text', repeat('x', 30000)))";
    let write = cluster.session("a").start(slow);
    a.comes_to_show(
        "SELECT error IS NOT NULL, ring.ready() FROM ring.nodes WHERE name = 'b'",
        "t|t",
    );
    cluster.heal();
    write.finish().1.unwrap();
}

#[test]
fn a_node_is_not_ready_while_it_makes_the_tables_of_many_collections() {
    let cluster = untended(3).start();
    let mut b = cluster.session("b");
    b.run(
        "CREATE FUNCTION hold_up() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
             WHILE (SELECT count(*) FROM pg_class WHERE relname ~ '^docs[0-9]+$') = 18
                  AND NOT pg_try_advisory_xact_lock(1) LOOP
                 PERFORM pg_sleep(0.01);
             END LOOP;
         END $$;
         CREATE EVENT TRIGGER hold_up ON ddl_command_end WHEN TAG IN ('CREATE TABLE')
             EXECUTE FUNCTION hold_up();
         ALTER EVENT TRIGGER hold_up ENABLE ALWAYS;
         SELECT pg_advisory_lock(1)",
    );
    // So that it hears of them all at once.
    for peer in ["a", "c"] {
        cluster.refuse(peer, "b");
        cluster.refuse("b", peer);
    }
    cluster
        .session("a")
        .run("SELECT ring.create_collection('docs' || n) FROM generate_series(1, 18) n");
    cluster.heal();
    let made = "FROM pg_class WHERE relname ~ '^docs[0-9]+$'";
    b.comes_to_show(&format!("SELECT count(*) {made}"), "17");
    b.comes_to_show(&format!("SELECT ring.ready((SELECT min(oid) {made})), ring.ready()"), "t|f");
    b.run("SELECT pg_advisory_unlock(1)");
    await_ready(&mut b);
}

/// No change of placement gets past its copying until this is dropped.
fn hold_changes(cluster: &Cluster) -> Session {
    let mut b = cluster.session("b");
    b.comes_to_show("SELECT id FROM ring.jobs WHERE state = 'running'", "");
    let copies = copies_table(&mut b, "docs");
    b.run(&format!("BEGIN; LOCK {copies}"));
    b
}

#[test]
fn a_node_is_not_ready_while_it_joins_or_leaves_or_is_no_member() {
    let cluster = untended(3).joined(2).start();
    let mut a = cluster.session("a");
    a.run("SELECT ring.create_collection('docs', replicas => 2)");
    a.run("SELECT ring.await_sync()");

    let hold = hold_changes(&cluster);
    let join = cluster.session("c").start(&cluster.join_call("c", "a", None));
    await_unready(&mut cluster.session("c"), "it is joining", "another node");
    cluster.kill("c");
    assert!(join.finish().1.is_err());
    await_finding(&mut a, "placement", r#"waits for node "c""#, "ring.cancel_job");
    a.run("SELECT ring.cancel_job(id) FROM ring.jobs WHERE state = 'running'");
    drop(hold);
    await_ready(&mut a);

    cluster.start_node("c");
    let mut c = cluster.session("c");
    await_unready(&mut c, "it is fenced", "ring.join");
    cluster.join("c", "a").unwrap();
    await_ready(&mut c);

    let hold = hold_changes(&cluster);
    let leave = cluster.session("c").start("SELECT ring.leave()");
    await_unready(&mut c, "it is leaving", "another node");
    drop(hold);
    leave.finish().1.unwrap();
    await_unready(&mut c, "has left", "ring.join");
    assert_eq!(c.show(KNOWN), "this_node|f");
    assert_eq!(c.show("SELECT name FROM ring.health"), manual::names_under("Health").join(", "));
}

#[test]
fn a_new_database_at_a_members_address_is_not_ready_until_it_takes_that_place() {
    let cluster = start(untended(3), &["docs"]);
    cluster.client("c").run("DROP EXTENSION pg_ring CASCADE; CREATE EXTENSION pg_ring");
    let mut c = cluster.session("c");
    await_unready(&mut c, "another cluster looks for a member", "replace =>");
    c.run(&cluster.join_call("c", "a", Some("c")));
    await_ready(&mut c);
}

/// PostgreSQL's launcher of logical replication takes the first slot, and the link the second.
fn node_with_worker_slots(slots: &str) -> Cluster {
    // Every look at the node waits out its patience with the worker that is missing.
    let plan = Cluster::builder(1).timers(Timer::Patience, 1.0);
    plan.setting("max_worker_processes", slots).unjoined().start()
}

fn add_worker_slots(cluster: &Cluster) {
    cluster.client("a").run("ALTER SYSTEM SET max_worker_processes = 8");
    cluster.stop("a");
    cluster.start_node("a");
    await_ready(&mut cluster.session("a"));
}

#[test]
fn a_node_without_a_link_says_so() {
    let cluster = node_with_worker_slots("1");
    let mut a = cluster.session("a");
    await_unready(&mut a, "link worker is not running", "max_worker_processes");
    add_worker_slots(&cluster);
}

#[test]
fn a_node_without_a_maintenance_worker_says_so_and_names_the_lack_of_a_slot() {
    let cluster = node_with_worker_slots("2");
    let mut a = cluster.session("a");
    await_unready(&mut a, "keeper is not running", "max_worker_processes");
    await_finding(
        &mut a,
        "workers",
        "no worker slot free for its pg_ring keeper",
        "max_worker_processes",
    );
    add_worker_slots(&cluster);
}

#[test]
fn a_node_in_recovery_says_so_until_it_is_promoted() {
    let cluster = start(untended(1), &["docs"]);
    cluster.stop("a");
    cluster.server("a").write_file("standby.signal", "");
    cluster.start_node("a");
    let mut a = cluster.session("a");
    await_unready(&mut a, "recovery", "not a standby");
    assert_eq!(a.show(KNOWN), "this_node|f");
    assert_eq!(a.show("SELECT ring.ready('docs'), sum(requests) FROM ring.stats"), "f|0");
    a.run("SELECT pg_promote()");
    await_ready(&mut a);
}
