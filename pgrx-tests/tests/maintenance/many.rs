//! With many collections, no transaction touches them all, and idle work does not grow with them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use pgrx_tests::tending::{await_sync, configure, copies_table};
use pgrx_tests::{Cluster, Session, Sql, StopOnDrop, eventually, outcome};
use postgres::{Client, NoTls};

const HEAPS: &str = "FROM pg_class WHERE relname LIKE 'copies\\_%' AND relkind = 'r'";
/// Of declarations or writes. Each takes its own locks, as on plain tables.
const PER_TRANSACTION: usize = 100;

/// Runs the statement for each of `c1` and so on, whose number stands in for `#`.
fn for_each(client: &mut Client, count: usize, statement: &str) {
    let each: Vec<_> = (1..=count).map(|n| statement.replace('#', &n.to_string())).collect();
    each.chunks(PER_TRANSACTION).for_each(|some| client.run(&some.join("; ")));
}

/// Node a, with a document in each collection. The others are ready to join.
fn founded(nodes: usize, count: usize) -> (Cluster, Session) {
    let cluster = Cluster::builder(nodes).joined(1).without_proxies().start();
    let mut a = cluster.session("a");
    for_each(&mut a, count, "SELECT ring.create_collection('c#')");
    for_each(&mut a, count, r#"SELECT ring.put('c#', '{"n": #}')"#);
    a.run("SELECT ring.create_collection('busy')");
    a.run("SELECT ring.await_job(ring.create_index('c1', 'by_n', $$((doc->'n'))$$))");
    (cluster, a)
}

/// Among the node's own copies.
#[track_caller]
fn assert_holds_all(client: &mut Client, count: usize) {
    let matching = "SELECT count(*) FROM ring.collections, ring.local(name::regclass)
                    WHERE name = 'c' || (doc->>'n')";
    let found: usize = (0..10)
        .map(|digit| client.show(&format!("{matching} AND name LIKE '%{digit}'")))
        .map(|it| it.parse::<usize>().unwrap())
        .sum();
    assert_eq!(found, count);
}

fn join_under_load(cluster: &Cluster, name: &str) {
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        scope.spawn(|| {
            let mut a = cluster.session("a");
            // The joiner comes to the oldest collection last.
            while !stop.load(SeqCst) {
                let id = a.show("SELECT ring.put('c1', '{}')");
                assert_eq!(a.show(&format!("SELECT ring.get('c1', '{id}')")), "{}");
                a.run(&format!("SELECT ring.delete('c1', '{id}'), pg_sleep(0.1)"));
            }
        });
        cluster.join(name, "a").unwrap();
    });
    cluster.session("a").comes_to_show("SELECT detail FROM ring.jobs WHERE state = 'running'", "");
}

/// A purge looks into the index on the time of death, once a turn for a collection that is written.
fn assert_quiet_collections_take_turns(cluster: &Cluster) {
    let mut a = cluster.session("a");
    let looks = format!(
        "SELECT sum(idx_scan) FILTER (WHERE relid = '{}'::regclass)::float, avg(idx_scan)::float
         FROM pg_stat_user_indexes WHERE indexrelname LIKE 'copies%dead_at%'",
        copies_table(&mut a, "busy")
    );
    let mut count = || {
        a.run("SELECT ring.put('busy', '{}')");
        let row = a.query_one(&looks, &[]).unwrap();
        (row.get::<_, f64>(0), row.get::<_, f64>(1))
    };
    let before = count();
    let mut after = before;
    configure(cluster, "ring.maintenance_interval", "100ms");
    eventually("the purge has had some turns", || {
        after = count();
        after.0 >= before.0 + 6.0
    });
    configure(cluster, "ring.maintenance_interval", "10s");
    let (at_busy, at_each) = (after.0 - before.0, after.1 - before.1);
    assert!(at_each < at_busy / 2.0, "{at_each} looks at each, and {at_busy} at the busy one");
}

fn assert_repair_locks_few(cluster: &Cluster) {
    let mut a = cluster.session("a");
    a.run("BEGIN; SELECT ring.repair()");
    let locked = "oid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid())";
    let locked: i64 = a.value(&format!("SELECT count(*) {HEAPS} AND {locked}"));
    assert!(locked <= 64, "{locked} heaps are locked");
}

fn assert_dump_restores(cluster: &Cluster, count: usize) {
    let server = cluster.server("a");
    outcome(server.tool("pg_dump").args(["--no-sync", "--file", "dump.sql"])).unwrap();
    server.client().run("CREATE DATABASE restored");
    let mut psql = server.tool("psql");
    psql.args([
        "--no-psqlrc",
        "--dbname",
        "restored",
        "--single-transaction",
        "--file",
        "dump.sql",
    ]);
    let locks = "SELECT 'locks: ' || count(*), 'names: ' || count(*) FILTER (WHERE locktype = 'advisory') || '.'
                 FROM pg_locks WHERE pid = pg_backend_pid()";
    let printed = outcome(psql.args(["--command", locks])).unwrap();
    let locks = printed.split("locks: ").nth(1).and_then(|it| it.split('|').next()).unwrap();
    assert!(printed.contains("names: 0."), "{printed}");
    // Those of the collections' tables, and of the extension itself.
    assert!(locks.trim().parse::<usize>().unwrap() < 3 * count + 500, "{locks} locks");
    assert_holds_all(&mut server.config().dbname("restored").connect(NoTls).unwrap(), count);
    server.client().run("DROP DATABASE restored WITH (FORCE)");
}

/// It sets all its old copies aside.
fn remove_and_rejoin(cluster: &Cluster, count: usize) {
    cluster.stop("b");
    // One of two is no majority.
    cluster.session("a").run(match cluster.names().len() {
        2 => "SELECT ring.force_new_cluster('{a}')",
        _ => "SELECT ring.remove_node('b')",
    });
    cluster.start_node("b");
    join_under_load(cluster, "b");
    let mut b = cluster.session("b");
    let aside = "SELECT count(*) FROM pg_class WHERE relname ~ '^aside_.*_c[0-9]+$'";
    assert_eq!(b.show(aside), count.to_string());
    assert_holds_all(&mut b, count);
    b.run("SELECT ring.leave()");
}

#[test]
fn a_joiner_makes_one_table_at_a_time_and_maintenance_takes_collections_in_turns() {
    const COUNT: usize = 48;
    let (cluster, _) = founded(2, COUNT);
    assert_quiet_collections_take_turns(&cluster);
    join_under_load(&cluster, "b");
    let mut b = cluster.session("b");
    let made = format!("SELECT count(*), count(DISTINCT xmin::text) {HEAPS}");
    b.comes_to_show(&made, &format!("{0}|{0}", 2 * (COUNT + 1)));
    assert_holds_all(&mut b, COUNT);
    assert_repair_locks_few(&cluster);
    assert_dump_restores(&cluster, COUNT);

    remove_and_rejoin(&cluster, COUNT);
}

mod long {
    use std::time::Duration;

    use pgrx_tests::eventually_within;

    use super::*;

    #[test]
    fn two_thousand_collections_go_through_a_clusters_whole_life() {
        const COUNT: usize = 2000;
        let (cluster, mut a) = founded(3, COUNT);
        for name in ["b", "c"] {
            join_under_load(&cluster, name);
            assert_holds_all(&mut cluster.session(name), COUNT);
        }
        assert_quiet_collections_take_turns(&cluster);

        cluster.kill("c");
        for_each(&mut a, COUNT, "SELECT ring.put('c#', '{}')");
        cluster.start_node("c");
        await_sync(&mut a);
        // The purge that the kill broke off is reported until a turn ends, and this one has all of them.
        eventually_within(Duration::from_secs(600), "health is good", || {
            a.show("SELECT name FROM ring.health WHERE NOT ok").is_empty()
        });
        assert_repair_locks_few(&cluster);
        assert_dump_restores(&cluster, COUNT);
        remove_and_rejoin(&cluster, COUNT);

        cluster.session("c").run("SELECT ring.leave()");
        (1..=COUNT).for_each(|n| a.run(&format!("SELECT ring.drop_collection('c{n}')")));
        a.comes_to_show(&format!("SELECT count(*) {HEAPS}"), "2");
    }
}
