//! What a server's own settings, triggers and locks do to the maintenance worker's work.

use pgrx_tests::tending::{await_finding, await_good_health, copies_table, start, untended};
use pgrx_tests::{Session, Sql, assert_sqlstate};
use serde_json::json;

/// Of a new collection's heap and indexes, one of them a user's.
fn tablespaces_of_new(session: &mut Session, name: &str) -> String {
    session.run(&format!("SELECT ring.create_collection('{name}')"));
    session.run(&format!("SELECT ring.put('{name}', '{{}}')"));
    let index = format!("ring.create_index('{name}', 'by_n', $$((doc->'n'))$$)");
    assert_eq!(session.show(&format!("SELECT ring.await_job({index}, '1 minute')")), "t");
    let heap = copies_table(session, name);
    session.show(&format!(
        "SELECT DISTINCT spcname FROM pg_class LEFT JOIN pg_tablespace space ON space.oid = reltablespace
         WHERE '{heap}'::regclass IN (pg_class.oid, (SELECT indrelid FROM pg_index WHERE indexrelid = pg_class.oid))"
    ))
}

#[test]
fn copies_go_to_the_default_tablespace_of_the_server_or_the_database() {
    let cluster = start(untended(1).setting("allow_in_place_tablespaces", "on"), &[]);
    let mut a = cluster.session("a");
    for name in ["of_server", "of_database", "of_session"] {
        a.run(&format!("CREATE TABLESPACE {name} LOCATION ''"));
    }
    a.run("CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler");
    a.run("SET default_tablespace = of_session");
    assert_eq!(tablespaces_of_new(&mut a, "first"), "null");

    a.run("ALTER SYSTEM SET default_table_access_method = other");
    a.run("ALTER SYSTEM SET default_tablespace = of_server");
    cluster.stop("a");
    cluster.start_node("a");
    let mut a = cluster.session("a");
    assert_eq!(tablespaces_of_new(&mut a, "second"), "of_server");

    a.run("ALTER DATABASE postgres SET default_tablespace = of_database");
    a.run("ALTER ROLE postgres SET default_tablespace = of_session");
    assert_eq!(tablespaces_of_new(&mut a, "third"), "of_database");

    // Its owner may not put a plain table there either.
    a.run("CREATE ROLE plain; ALTER DATABASE postgres OWNER TO plain");
    a.run("ALTER DATABASE postgres SET default_tablespace = of_session");
    assert_eq!(tablespaces_of_new(&mut a, "fourth"), "null");
}

#[test]
fn a_node_that_cannot_make_one_collections_tables_holds_up_nothing_else() {
    let cluster = start(untended(2), &["docs", "dropped"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    b.run(
        "CREATE FUNCTION forbid() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no new tables'; END $$;
         CREATE EVENT TRIGGER forbid ON ddl_command_start WHEN TAG IN ('CREATE TABLE') EXECUTE FUNCTION forbid()",
    );
    a.run("SELECT ring.create_collection('blocked')");
    a.run("SELECT ring.drop_collection('dropped')");
    a.run("SELECT ring.grant('docs', '{select}', 'ring_monitor')");
    b.comes_to_show("SELECT has_table_privilege('ring_monitor', 'docs', 'select')", "t");
    a.at("all").put(1, json!({})).unwrap();

    assert_eq!(a.show("SELECT count(*), ring.get('blocked', u(1)) FROM blocked"), "0|null");
    a.refuses("SELECT ring.put('blocked', u(1), '{}')", "53000", "no new tables");
    await_finding(&mut a, "tables", "\"public.blocked\" has no table", "log");

    b.run("DROP EVENT TRIGGER forbid");
    a.run("SELECT ring.put('blocked', u(1), '{}')");
    await_good_health(&mut a);
    assert_eq!(b.show("SELECT doc FROM ring.local('blocked')"), "{}");
}

#[test]
fn a_lock_timeout_of_the_maintenance_worker_or_a_peers_session_is_not_logged() {
    let cluster = start(untended(2), &["docs", "dropped"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    let [docs, dropped] = ["docs", "dropped"].map(|name| copies_table(&mut b, name));
    let mut holder = cluster.session("b");
    holder.run(&format!("BEGIN; LOCK {docs}, {dropped} IN SHARE MODE"));
    a.run("SELECT ring.drop_collection('dropped')");
    a.at("one").put(1, json!({})).unwrap();

    // A second wait shows that the first has timed out.
    for table in [&docs, &dropped] {
        let waits = format!("FROM pg_locks WHERE relation = '{table}'::regclass AND waitstart");
        b.comes_to_show(&format!("SELECT true {waits} IS NOT NULL LIMIT 1"), "t");
        let now = b.show("SELECT now()");
        b.comes_to_show(&format!("SELECT true {waits} > '{now}' LIMIT 1"), "t");
    }
    let log = cluster.server("b").log();
    assert!(!log.contains("lock timeout"), "{log}");

    assert_sqlstate(b.batch_execute(&format!("SET lock_timeout = 1; LOCK {docs}")), "55P03");
    assert!(cluster.server("b").log().contains("lock timeout"), "a user's own is still logged");
}
