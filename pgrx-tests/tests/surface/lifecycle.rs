use pgrx_tests::{Cluster, assert_sqlstate, eventually};
use postgres::{Client, NoTls};

use crate::sql::{Sql, single_node};

const MAINTENANCE_WORKERS: &str =
    "SELECT datname FROM pg_stat_activity WHERE backend_type = 'pg_ring keeper' ORDER BY 1";

fn connect(cluster: &Cluster, node: &str, database: &str) -> Client {
    cluster.server(node).config().dbname(database).connect(NoTls).unwrap()
}

#[test]
fn databases_cloned_from_a_template_form_clusters_of_their_own() {
    let cluster = Cluster::start(2);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs')");
    connect(&cluster, "a", "template1").run("CREATE EXTENSION pg_ring");
    a.run("CREATE DATABASE one");
    a.run("CREATE DATABASE two");

    // By name, which the link must resolve. The passfile knows only the number.
    let passfile =
        a.show("SELECT substring(current_setting('ring.peer_conninfo') FROM '''(.*)''')");
    let entries = std::fs::read_to_string(&passfile).unwrap();
    std::fs::write(&passfile, entries.replace("127.0.0.1", "*")).unwrap();
    let here = cluster.address("a").replace("127.0.0.1", "localhost");
    let (mut one, mut two) = (connect(&cluster, "a", "one"), connect(&cluster, "a", "two"));
    one.run(&format!("SELECT ring.init('{here}', name => 'one')"));
    two.run(&format!("SELECT ring.join('{here} dbname=one', '{here}', name => 'two')"));
    one.run("SELECT ring.create_collection('docs')");
    one.run("SELECT ring.put('docs', '{}')");

    assert_eq!(two.show("SELECT doc FROM ring.local('docs')"), "{}");
    assert_eq!(a.show("SELECT count(*) FROM docs"), "0");
    assert_eq!(a.show("SELECT name FROM ring.nodes ORDER BY name"), "a, b");

    // Its maintenance worker and its peer's sessions are all that is still connected.
    drop(two);
    a.run("DROP DATABASE two");
    a.comes_to_show(MAINTENANCE_WORKERS, "one, postgres");
}

#[test]
fn the_maintenance_worker_steps_aside_for_a_copy_or_a_rename_and_comes_back() {
    let (cluster, mut a) = single_node();
    a.run("CREATE DATABASE original");
    let mut original = connect(&cluster, "a", "original");
    original.run("CREATE EXTENSION pg_ring");
    original.run("SELECT ring.create_collection('docs')");
    drop(original);

    a.run("CREATE DATABASE copied TEMPLATE original");
    a.comes_to_show(MAINTENANCE_WORKERS, "original, postgres");
    a.run("ALTER DATABASE original RENAME TO renamed");
    a.comes_to_show(MAINTENANCE_WORKERS, "postgres, renamed");
}

#[test]
fn dropping_the_extension_leaves_nothing_and_it_can_be_created_again() {
    let (_cluster, mut a) = single_node();
    a.run("SELECT ring.put('docs', '{}')");
    a.refuses("DROP EXTENSION pg_ring", "2BP01", "docs");
    a.run("DROP EXTENSION pg_ring CASCADE");
    a.comes_to_show(MAINTENANCE_WORKERS, "");
    assert_eq!(a.show("SELECT to_regclass('docs'), to_regnamespace('ring_store')"), "null|null");

    a.refuses(
        "CREATE EXTENSION pg_ring; SELECT ring.create_collection('docs')",
        "55000",
        "not committed",
    );
    for _ in 0..2 {
        a.run("DROP EXTENSION IF EXISTS pg_ring CASCADE; CREATE EXTENSION pg_ring");
        a.run("SELECT ring.create_collection('docs')");
        assert_eq!(a.show("SELECT count(*) FROM docs"), "0");
        a.run("SELECT ring.put('docs', '{}')");
    }
}

#[test]
fn a_call_that_meets_a_maintenance_worker_stepping_aside_is_served_by_the_next() {
    let (cluster, mut a) = single_node();
    let mut caller = cluster.session("a");
    caller.run("SET ring.timeout = '1min'; SELECT count(*) FROM docs");
    // The maintenance worker looks for a reason to step aside once it has this lock.
    let mut holder = cluster.client("a");
    holder.run("BEGIN; LOCK ring_store.node");
    let call = caller.start("SELECT ring.create_collection('more')");
    a.comes_to_show(
        "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT ring.create%more%' AND state = 'active'",
        "1",
    );
    let copying = cluster.session("a").start("CREATE DATABASE copy TEMPLATE postgres");
    let wants_database = "SELECT FROM pg_locks WHERE locktype = 'object' AND mode = 'ShareLock'";
    eventually("the database is wanted", || {
        copying.has_ended() || !a.query(wants_database, &[]).unwrap().is_empty()
    });
    holder.run("COMMIT");

    call.finish().1.unwrap();
    assert_sqlstate(copying.finish().1, "55006");
    assert_eq!(a.show("SELECT count(*) FROM more"), "0");
}

#[test]
fn a_restart_finds_the_databases_that_need_a_maintenance_worker() {
    let (cluster, mut a) = single_node();
    (0..10).for_each(|number| a.run(&format!("CREATE DATABASE plain{number}")));
    connect(&cluster, "a", "plain9").run("CREATE EXTENSION pg_ring");
    a.run("SELECT ring.put('docs', '{}')");
    cluster.stop("a");
    cluster.start_node("a");

    let mut a = cluster.client("a");
    a.comes_to_show(MAINTENANCE_WORKERS, "plain9, postgres");
    assert_eq!(a.show("SELECT doc FROM docs"), "{}");
}

#[test]
fn a_database_that_is_not_utf8_is_refused() {
    let (cluster, mut a) = single_node();
    a.run("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0");
    for words in ["LATIN1", "--encoding=UTF8"] {
        connect(&cluster, "a", "latin").refuses("CREATE EXTENSION pg_ring", "55000", words);
    }
}

#[test]
fn a_full_worker_pool_is_named() {
    let cluster = Cluster::builder(1).setting("max_worker_processes", "2").unjoined().start();
    cluster.client("a").refuses(
        "SELECT ring.create_collection('docs')",
        "53000",
        "max_worker_processes",
    );
}

#[test]
fn a_databases_own_defaults_and_publications_do_not_disturb_replication() {
    let cluster = Cluster::builder(2).unjoined().start();
    for name in cluster.names() {
        cluster.client(name).run(
            "CREATE SCHEMA plain; CREATE PUBLICATION own FOR TABLES IN SCHEMA plain;
             ALTER DATABASE postgres SET default_transaction_isolation = 'serializable';
             ALTER DATABASE postgres SET search_path = '';
             ALTER ROLE ring_peer SET default_transaction_read_only = on;
             ALTER ROLE ring_peer SET statement_timeout = 1",
        );
        cluster.stop(name);
        cluster.start_node(name);
    }
    cluster.init("a").unwrap();
    cluster.join("b", "a").unwrap();
    let mut a = cluster.client("a");
    a.run("SET default_transaction_isolation = 'read committed'");
    a.run("SELECT ring.create_collection('public.docs')");
    a.run("SELECT ring.put('public.docs', '{}') FROM generate_series(1, 2000)");
    let mut b = cluster.client("b");
    b.run("SET default_transaction_isolation = 'read committed'");
    assert_eq!(b.show("SELECT count(*) FROM ring.local('public.docs')"), "2000");
}

#[test]
fn a_copy_of_a_members_database_does_not_act_as_the_member() {
    let cluster = Cluster::start(2);
    cluster.client("a").run("SELECT ring.create_collection('docs')");
    connect(&cluster, "a", "template1").run("CREATE DATABASE staging TEMPLATE postgres");

    let mut staging = connect(&cluster, "a", "staging");
    for statement in [
        "SELECT ring.put('docs', '{}')",
        "SELECT * FROM docs",
        "SELECT ring.drop_collection('docs')",
    ] {
        staging.refuses(statement, "55000", "copy of a member");
    }
    staging.run("DROP EXTENSION pg_ring CASCADE; CREATE EXTENSION pg_ring");
    staging.run("SELECT ring.create_collection('docs')");
    staging.run("SELECT ring.put('docs', '{}')");
    assert_eq!(cluster.client("b").show("SELECT count(*) FROM docs"), "0");
}
