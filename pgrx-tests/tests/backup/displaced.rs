//! A new cluster of one in a member's place serves nothing, until the member's cluster is gone.

use pgrx_tests::tending::{start, untended};
use pgrx_tests::{Cluster, Sql, outcome};

use crate::support::{COUNT, WRITE, assert_complains, connect, dump, fill, new_database, restore};

const REFUSAL: &str = "another cluster looks for a member";
const CREATE: &str = "SELECT ring.create_collection('others')";

#[track_caller]
fn assert_refuses(cluster: &Cluster, name: &str, statements: &[&str]) {
    let mut node = cluster.client(name);
    for statement in statements {
        node.refuses(statement, "55000", REFUSAL);
    }
    assert_eq!(node.show("SELECT ring.ready()"), "f");
}

fn restart(cluster: &Cluster, name: &str) {
    cluster.kill(name);
    cluster.start_node(name);
}

fn assert_init_is_refused(cluster: &Cluster, name: &str) {
    let error = cluster.init(name).expect_err("ring.init");
    assert!(error.as_db_error().unwrap().to_string().contains("has just called"), "{error:?}");
    let in_block = format!("BEGIN; SELECT ring.init('{}'); COMMIT", cluster.address(name));
    cluster.client(name).refuses(&in_block, "55000", "has just called");
}

#[test]
fn a_dump_that_is_restored_in_a_members_place_is_refused_though_no_peer_has_called() {
    let cluster = start(untended(2), &["docs"]);
    let b = cluster.server("b");
    fill(&cluster, 3);
    dump(b, &["--format=custom", "--file=app.dump"]).unwrap();
    let script = dump(b, &[]).unwrap();
    cluster.session("a").at("all").run("DELETE FROM docs");

    cluster.refuse("a", "b");
    cluster.refuse("b", "a");
    let options = ["--clean", "--create", "--dbname=template1", "app.dump"];
    outcome(b.tool("pg_restore").args(options)).unwrap();
    let statements = [COUNT, WRITE, CREATE, "SELECT ring.get('docs', ring.new_id())"];
    assert_refuses(&cluster, "b", &statements);
    assert_complains(dump(b, &[]), &[REFUSAL]);
    restart(&cluster, "b");
    assert_refuses(&cluster, "b", &statements);

    // Under another name, it is in nobody's place.
    drop(new_database(b, "spare"));
    restore(b, "spare", &script).unwrap();
    assert_eq!(connect(b, "spare").show(COUNT), "3");

    // To go back to the dump, the other node must go too.
    cluster.heal();
    let has_dialled = "SELECT count(*) > 0 FROM pg_stat_activity WHERE application_name = 'a'";
    cluster.client("b").comes_to_show(has_dialled, "t");
    assert_init_is_refused(&cluster, "b");
    cluster.client("a").run("DROP EXTENSION pg_ring CASCADE; CREATE EXTENSION pg_ring");
    assert_refuses(&cluster, "a", &[CREATE]);
    cluster.init("b").unwrap();
    assert_eq!(cluster.client("b").show(COUNT), "3");
    cluster.join("a", "b").unwrap();
    assert_eq!(cluster.client("a").show(COUNT), "3");

    // A node that has left is free to be anything.
    cluster.client("a").run("SELECT ring.leave()");
    cluster.client("a").run("DROP EXTENSION pg_ring CASCADE; CREATE EXTENSION pg_ring");
    cluster.client("a").run(CREATE);
}

#[test]
fn a_wiped_server_at_a_members_address_listens_before_it_serves_and_remembers_what_it_heard() {
    let cluster = start(untended(2), &["docs"]);
    cluster.wipe("b");
    cluster.start_node("b");
    cluster.create_extension("b");
    assert_refuses(&cluster, "b", &[CREATE]);
    assert_init_is_refused(&cluster, "b");

    cluster.stop("a");
    restart(&cluster, "b");
    assert_refuses(&cluster, "b", &[CREATE]);
}

#[test]
fn writes_that_were_made_before_the_first_call_are_not_committed_after_it() {
    let cluster = start(untended(2), &["docs"]);
    cluster.refuse("a", "b");
    cluster.wipe("b");
    cluster.start_node("b");
    cluster.create_extension("b");
    let mut b = cluster.client("b");
    b.run("SELECT ring.create_collection('docs')");
    b.run(WRITE);
    b.run(&format!("BEGIN; {WRITE}"));
    cluster.heal();
    cluster.client("b").comes_to_show("SELECT ring.ready()", "f");
    b.refuses("COMMIT", "55000", REFUSAL);

    // What it took while it could not know can still be read.
    cluster.server("b").add_setting("ring.standalone", "on");
    restart(&cluster, "b");
    assert_eq!(cluster.client("b").show(COUNT), "1");
}

/// Each member's address is that of a proxy, as if it were forwarded.
#[test]
fn a_dump_that_is_restored_on_a_wiped_server_under_a_members_name_serves_only_after_init() {
    let cluster = start(untended(2), &["docs"]);
    fill(&cluster, 3);
    cluster.session("a").run("CREATE ROLE reader; GRANT SELECT ON docs TO reader");
    let script = dump(cluster.server("a"), &["--role=reader", "--no-acl"]).unwrap();
    cluster.stop("a");
    cluster.wipe("b");
    cluster.start_node("b");
    let restore_on_b = || {
        assert_complains(restore(cluster.server("b"), "postgres", &script), &[REFUSAL]);
        assert_refuses(&cluster, "b", &[COUNT, WRITE, CREATE]);
    };
    restore_on_b();
    restart(&cluster, "b");
    assert_refuses(&cluster, "b", &[COUNT]);

    // No peer has called, so the suspicion goes with what was restored.
    cluster.client("b").run("DROP EXTENSION pg_ring CASCADE");
    cluster.create_extension("b");
    cluster.client("b").run(CREATE);
    cluster.client("b").run("DROP EXTENSION pg_ring CASCADE");

    restore_on_b();
    cluster.init("b").unwrap();
    assert_eq!(cluster.client("b").show(COUNT), "3");
}
