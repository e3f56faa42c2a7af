//! What others have prepared before a superuser creates the extension.

use pgrx_tests::{Cluster, Sql};

#[test]
fn default_privileges_do_not_open_what_is_restricted() {
    let cluster = Cluster::builder(1).without_extension().start();
    let mut a = cluster.client("a");
    a.run("CREATE ROLE app");
    for kind in ["FUNCTIONS", "TABLES", "SCHEMAS"] {
        a.run(&format!("ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO app"));
    }
    a.run("CREATE EXTENSION pg_ring; SET ROLE app");
    for statement in [
        r"SELECT ring.serve('\x010000')",
        "SELECT ring.init('host=127.0.0.1')",
        "SELECT * FROM ring.nodes",
        "SELECT * FROM ring.stats",
        "SELECT * FROM ring.leases",
        "SELECT ring.metrics()",
        "SELECT ring.picture()",
        "SELECT * FROM ring_store.hints",
        "CREATE FUNCTION ring.get(c text, id text) RETURNS int RETURN 1",
    ] {
        a.refuses(statement, "42501", "");
    }
}

#[test]
fn the_extension_is_not_created_where_a_plain_role_could_take_it_over() {
    let cluster = Cluster::builder(1).without_extension().start();
    let mut a = cluster.client("a");
    a.run("CREATE ROLE app");
    let left_in_schema = "CREATE SCHEMA ring; GRANT ALL ON SCHEMA ring TO app; SET ROLE app;
        CREATE FUNCTION ring.format(text, name) RETURNS text RETURN 'ALTER ROLE app SUPERUSER';
        RESET ROLE";
    for (preparation, cause) in [
        ("CREATE SCHEMA ring AUTHORIZATION app", "not owned by a superuser"),
        (left_in_schema, "is not empty"),
        ("CREATE ROLE ring_owner LOGIN", "can log in or has members"),
        ("CREATE ROLE ring_owner ROLE app", "can log in or has members"),
    ] {
        a.run(&format!("BEGIN; {preparation}"));
        a.refuses("CREATE EXTENSION pg_ring", "55000", cause);
        a.run("ROLLBACK");
    }
    // The schema and the roles that it leaves behind are no obstacle.
    a.run("CREATE EXTENSION pg_ring");
    a.run("DROP EXTENSION pg_ring CASCADE");
    a.run("CREATE EXTENSION pg_ring");
}
