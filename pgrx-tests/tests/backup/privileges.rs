//! A restored collection has the owner and the privileges that the dump's own statements give it.

use pgrx_tests::tending::untended;
use pgrx_tests::{Cluster, Sql, outcome};

use crate::support::{assert_complains, connect, dump, new_database, restore};

const ROLES: &str = "CREATE ROLE maker; CREATE ROLE heir; CREATE ROLE app; CREATE ROLE former";
/// The owner, who may read the table, and who may enter its schema.
const ACCESS: &str = "
    SELECT relowner::regrole, array_agg(role) FILTER (WHERE has_table_privilege(role, oid, 'SELECT')),
           array_agg(role) FILTER (WHERE has_schema_privilege(role, relnamespace, 'USAGE'))
    FROM pg_class, unnest('{app,former,maker}'::name[]) AS role WHERE relname = 'docs' GROUP BY 1";
const AS_DUMPED: &str = "heir|{app}|{app,former}";

/// Its state still grants to `former`, whose privilege has ended as by a plain `REVOKE` under 0.1.0.
fn source() -> Cluster {
    let cluster = untended(1).start();
    let mut a = cluster.session("a");
    a.run(ROLES);
    a.run("CREATE SCHEMA shop AUTHORIZATION heir; SELECT ring.create_collection('shop.docs')");
    a.run("ALTER TABLE shop.docs OWNER TO maker");
    a.run("ALTER TABLE shop.docs OWNER TO heir");
    a.run(
        "SELECT ring.grant('shop.docs', '{select}', role) FROM unnest('{app,former}'::text[]) role",
    );
    a.run(
        "UPDATE pg_class SET relacl = array_remove(relacl, 'former=r/heir') WHERE relname = 'docs'",
    );
    assert_eq!(a.show(ACCESS), AS_DUMPED);
    cluster
}

#[test]
fn options_that_leave_out_privileges_or_owners_do_so_for_collections() {
    let cluster = source();
    let server = cluster.server("a");
    dump(server, &["--format=custom", "--file=custom"]).unwrap();
    for (database, option, expected) in [
        ("whole", "--single-transaction", AS_DUMPED),
        ("no_acl", "--no-acl", "heir|null|null"),
        ("no_owner", "--no-owner", "postgres|{app}|{app,former}"),
        ("only_data", "--data-only", "postgres|null|null"),
    ] {
        let mut copy = new_database(server, database);
        if option == "--data-only" {
            copy.run("CREATE EXTENSION pg_ring");
        }
        let file = server.home().join("custom");
        outcome(server.tool("pg_restore").args([option, "--dbname", database]).arg(file)).unwrap();
        assert_eq!(copy.show(ACCESS), expected, "{option}");
    }
}

#[test]
fn nodes_that_join_a_restored_database_get_the_same() {
    let (source, target) = (source(), untended(2).start());
    let server = source.server("a");
    let whole = dump(server, &["--clean", "--if-exists"]).unwrap();
    // In a member's place, where the dump's statements cannot be declared before ring.init.
    for name in target.names() {
        target.client(name).run(ROLES);
        target.client(name).run("DROP EXTENSION pg_ring CASCADE");
    }
    // Its link may call a little longer.
    target.stop("b");
    target.start_node("b");
    assert_complains(restore(target.server("a"), "postgres", &whole), &["refuses to serve"]);
    target.init("a").unwrap();
    target.client("b").run("CREATE EXTENSION pg_ring; CREATE SCHEMA shop AUTHORIZATION heir");
    target.join("b", "a").unwrap();
    target.client("b").comes_to_show(ACCESS, "heir|{app}|{app}");
    assert_eq!(target.client("a").show(ACCESS), AS_DUMPED);
}

#[test]
fn privileges_that_are_restored_before_the_data_reach_nodes_that_join() {
    let (source, target) = (source(), untended(2).joined(1).start());
    target.names().iter().for_each(|name| target.client(name).run(ROLES));
    for half in [&["--schema-only", "--schema=shop"][..], &["--data-only"]] {
        let script = dump(source.server("a"), half).unwrap();
        restore(target.server("a"), "postgres", &script).unwrap();
    }
    let mut b = connect(target.server("b"), "postgres");
    b.run("CREATE SCHEMA shop AUTHORIZATION heir");
    target.join("b", "a").unwrap();
    b.comes_to_show(ACCESS, "heir|{app}|{app}");
}

#[test]
fn a_table_that_still_has_its_former_owner_is_not_dumped() {
    let cluster = untended(2).start();
    let [mut a, mut holder] = ["a", "b"].map(|name| cluster.session(name));
    a.run(ROLES);
    holder.run(ROLES);
    a.run("SELECT ring.create_collection('docs')");
    holder.comes_to_show("SELECT to_regclass('docs')", "docs");
    holder.run("BEGIN; TABLE docs");
    a.run("ALTER TABLE docs OWNER TO heir");
    assert_complains(dump(cluster.server("b"), &[]), &["public.docs", "former owner"]);
    holder.run("COMMIT");
    holder.comes_to_show(ACCESS, "heir|null|{app,former,maker}");
    dump(cluster.server("b"), &[]).unwrap();
}

#[test]
fn a_privilege_that_was_revoked_since_the_snapshot_is_not_dumped() {
    let cluster = source();
    let [mut a, mut dumper] = ["a", "a"].map(|name| cluster.session(name));
    let rows = "SELECT count(*) FROM ring.dump_rows(ARRAY(SELECT oid FROM pg_class))";
    dumper.run("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; SELECT");
    // Neither of these makes the dump give too much.
    a.run("GRANT INSERT ON shop.docs TO maker; REVOKE DELETE ON shop.docs FROM app");
    dumper.run(rows);
    a.run("REVOKE SELECT ON shop.docs FROM app");
    dumper.refuses(rows, "55006", r#""app" a revoked privilege"#);
    assert!(!dump(cluster.server("a"), &[]).unwrap().contains("shop.docs TO app"));
}

#[test]
fn a_node_that_lacks_an_owner_or_a_grantee_is_not_dumped() {
    let cluster = untended(2).start();
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    a.run(ROLES);
    a.run("SELECT ring.create_collection('docs')");
    b.comes_to_show("SELECT to_regclass('docs')", "docs");
    a.run("GRANT TRIGGER ON docs TO app");
    assert_complains(dump(cluster.server("b"), &[]), &[r#"role "app""#, "lacks that role"]);
    a.run("REVOKE TRIGGER ON docs FROM app");
    dump(cluster.server("b"), &[]).unwrap();

    a.run("ALTER TABLE docs OWNER TO heir");
    b.comes_to_show(
        "SELECT count(*) FROM ring_store.applied_grants WHERE privilege = 'OWNER'",
        "1",
    );
    assert_complains(dump(cluster.server("b"), &[]), &[r#"role "heir""#, "lacks that role"]);
    dump(cluster.server("a"), &[]).unwrap();
}
