//! `pg_upgrade` of one member, while the others serve.

use std::path::Path;
use std::process::Command;

use pgrx_tests::tending::untended;
use pgrx_tests::{Sql, newer_programs, outcome, staged_programs};

use crate::sample;
use crate::support::{ABC, WRITE, connect, dump, new_database, restore};

/// PostgreSQL 15.20 gives every column an option that 18.6 rejects, so between those two `pg_upgrade`
/// fails on any table. Without the option the old server is as an earlier minor version left it.
const FORGET_COLUMN_VERSIONS: &str =
    "UPDATE pg_attribute SET attoptions = NULL WHERE attoptions::text ~ '^[{]pg_attver=[0-9]+[}]$'";

#[test]
fn an_upgraded_member_keeps_its_identity_its_copies_and_what_it_owes() {
    upgrade_one_member(&staged_programs());
}

fn upgrade_one_member(new_programs: &Path) {
    // In a database of its own, since `postgres` has the same id on every server.
    let cluster = untended(3).unjoined().start();
    sample::create_roles(&cluster);
    let session = |name| connect(cluster.server(name), "store");
    for name in ABC {
        let mut node = new_database(cluster.server(name), "store");
        node.run("CREATE EXTENSION pg_ring");
        node.run(&if name == "a" {
            format!("SELECT ring.init('{}', 'a')", cluster.address("a"))
        } else {
            cluster.join_call(name, "a", None)
        });
    }
    let (server, mut c) = (cluster.server("c"), session("c"));
    sample::create(&mut c);
    assert_eq!(c.show("SELECT ring.await_sync()"), "t");
    // A grant that is made again would undo this.
    c.run(r#"REVOKE INSERT ON docs FROM "the reader""#);
    c.run("SELECT ring.create_collection('more')");
    let expected = sample::describe(&mut c);
    let own = "SELECT (SELECT id FROM ring_store.node), count(*) FROM ring.local('docs')";
    let own_before = c.show(own);

    ["a", "b"].into_iter().for_each(|peer| cluster.refuse("c", peer));
    c.run(r#"SET ring.write_consistency = one; SELECT ring.put('more', '{"is": "owed"}')"#);
    if new_programs != staged_programs() {
        [&mut c, &mut cluster.client("c")]
            .into_iter()
            .for_each(|it| it.run(FORGET_COLUMN_VERSIONS));
    }
    cluster.stop("c");
    cluster.heal();
    server.upgrade(new_programs);
    let mut a = session("a");
    a.run(r#"SELECT ring.put('more', '{"is": "missed"}')"#);
    cluster.start_node("c");

    let mut c = session("c");
    assert_eq!(c.show(own), own_before);
    for node in [&mut a, &mut c] {
        node.comes_to_show("SELECT doc->>'is' FROM ring.local('more') ORDER BY 1", "missed, owed");
    }
    c.run("SET ring.read_consistency = 'all'; SET ring.write_consistency = 'all'");
    sample::assert_is_as_described(&mut c, &expected);
    let version = outcome(Command::new(new_programs.join("pg_config")).arg("--version")).unwrap();
    assert_eq!(c.show("SELECT 'PostgreSQL ' || current_setting('server_version')"), version.trim());
    assert_eq!(c.show("SELECT ring.await_sync(), ring.repair()"), "t|0");

    let mut copy = new_database(server, "copy");
    restore(server, "copy", &dump(server, &["store"]).unwrap()).unwrap();
    assert_eq!(copy.show("SELECT count(*) FROM more"), "2");
    c.run(WRITE);
    c.refuses("DROP TABLE more", "0A000", "on this node only");
    c.run("SELECT ring.drop_collection('more')");
    c.comes_to_show("SELECT to_regclass('more')", "null");
}

mod long {
    use super::*;

    #[test]
    fn so_does_one_that_is_upgraded_to_a_later_major_version() {
        upgrade_one_member(&newer_programs());
    }
}
