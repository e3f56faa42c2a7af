//! No node's table holds a right that the cluster does not give, and no name comes to mean another role.

use pgrx_tests::Sql;
use pgrx_tests::tending::untended;
use postgres::NoTls;

use crate::revoking::{ACCESS, cluster_with_roles};

#[test]
fn only_the_default_privileges_of_the_creating_node_count() {
    let cluster = cluster_with_roles(2, 2);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    a.run("SELECT ring.drop_collection('docs')");
    b.comes_to_show(ACCESS, "");
    b.run(
        "ALTER DEFAULT PRIVILEGES FOR ROLE maker, postgres GRANT ALL ON TABLES TO app, PUBLIC;
         ALTER DEFAULT PRIVILEGES FOR ROLE maker, postgres REVOKE ALL ON TABLES FROM maker, postgres",
    );
    let create = "SELECT ring.create_collection('docs')";
    a.run("SET ROLE maker; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader WITH GRANT OPTION");
    a.refuses(create, "0A000", "ALTER DEFAULT PRIVILEGES");
    a.run("ALTER DEFAULT PRIVILEGES REVOKE GRANT OPTION FOR SELECT ON TABLES FROM reader");
    a.run(create);
    b.comes_to_show(ACCESS, "maker, reader|SELECT");
    assert_eq!(b.show("SELECT has_table_privilege('maker', 'docs', 'DELETE')"), "t");
}

#[test]
fn a_node_with_privileges_that_others_cannot_have_forms_no_cluster() {
    let cluster = cluster_with_roles(1, 0);
    let mut a = cluster.session("a");
    let init = format!("SELECT ring.init('{}', 'a')", cluster.address("a"));
    let partial = ["SELECT (doc) ON docs TO app", "SELECT ON docs TO app WITH GRANT OPTION"];
    for grant in partial {
        a.run(&format!("GRANT {grant}"));
        a.refuses(&init, "0A000", "\"app\"");
        a.run("REVOKE SELECT ON docs FROM app");
    }
    a.run(&init);
    for grant in partial {
        a.refuses(&format!("GRANT {grant}"), "0A000", "whole privilege");
    }
}

#[test]
fn the_longest_names_have_the_same_rights_on_every_node() {
    let cluster = untended(2).start();
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    let [one, other] = ["1", "2"].map(|end| "r".repeat(62) + end);
    for node in [&mut a, &mut b] {
        node.run(&format!("CREATE ROLE {one}; CREATE ROLE {other}; CREATE SCHEMA closed"));
    }
    a.run("SELECT ring.create_collection('closed.docs')");
    a.run(&format!("GRANT REFERENCES, TRIGGER ON closed.docs TO {one}, {other}"));
    a.run(&format!("GRANT SELECT ON closed.docs TO {one}"));
    b.run(&format!("REVOKE REFERENCES ON closed.docs FROM {other}"));
    let expected = format!("postgres, {one}|REFERENCES SELECT TRIGGER, {other}|TRIGGER");
    for node in [&mut a, &mut b] {
        node.comes_to_show(ACCESS, &expected);
        assert_eq!(
            node.show(&format!("SELECT has_schema_privilege('{one}', 'closed', 'USAGE')")),
            "f"
        );
    }
}

#[test]
fn a_role_is_renamed_only_where_its_rights_can_follow() {
    let cluster = cluster_with_roles(1, 1);
    let server = cluster.server("a");
    cluster.session("a").run("GRANT SELECT ON docs TO app");
    let mut elsewhere = server.config().dbname("template1").connect(NoTls).unwrap();
    for role in ["app", "maker"] {
        elsewhere.refuses(&format!("ALTER ROLE {role} RENAME TO other"), "0A000", "\"postgres\"");
    }
    elsewhere.run("ALTER ROLE reader RENAME TO other");
}

#[test]
fn a_role_is_not_renamed_or_stripped_on_a_node_where_its_rights_have_not_arrived() {
    let cluster = untended(2).start();
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    // There the collection gets no table, and so no role gets a right.
    b.run("CREATE TABLE docs (); CREATE ROLE maker; CREATE ROLE app; CREATE ROLE other");
    a.run("CREATE ROLE maker; CREATE ROLE app; GRANT CREATE ON SCHEMA public TO maker");
    a.run("SET ROLE maker; SELECT ring.create_collection('docs')");
    a.run("GRANT SELECT ON docs TO app; RESET ROLE");
    for statement in [
        "ALTER ROLE app RENAME TO renamed",
        "ALTER ROLE maker RENAME TO renamed",
        "DROP OWNED BY app",
        "REASSIGN OWNED BY maker TO other",
    ] {
        b.refuses(statement, "55006", "has yet to give it");
    }

    for node in [&mut a, &mut b] {
        node.run("ALTER ROLE app RENAME TO renamed");
    }
    b.run("DROP TABLE docs");
    b.comes_to_show(ACCESS, "maker, renamed|SELECT");
}

#[test]
fn a_role_is_not_renamed_or_stripped_on_a_node_that_may_have_missed_a_grant() {
    let cluster = cluster_with_roles(3, 3);
    cluster.stop("c");
    cluster.session("a").run("GRANT SELECT ON docs TO app");
    ["a", "b"].into_iter().for_each(|name| cluster.stop(name));
    cluster.start_node("c");
    let mut c = cluster.session("c").impatient();
    for statement in
        ["ALTER ROLE app RENAME TO renamed", "DROP OWNED BY app", "REASSIGN OWNED BY app TO reader"]
    {
        c.refuses(statement, "53000", "NOLOGIN");
    }
    c.run("ALTER ROLE app NOLOGIN");

    ["a", "b"].into_iter().for_each(|name| cluster.start_node(name));
    cluster.await_contact(&cluster.names());
    let mut c = cluster.session("c");
    c.comes_to_show(ACCESS, "maker, app|SELECT");
    c.run("DROP OWNED BY app");
    for name in cluster.names() {
        cluster.session(name).comes_to_show(ACCESS, "maker");
    }
}

#[test]
fn a_node_outside_its_cluster_changes_no_privilege_and_rejoins_with_only_the_clusters() {
    let cluster = cluster_with_roles(2, 2);
    let mut b = cluster.session("b");
    b.run("GRANT SELECT ON docs TO reader");
    // As if by a grant that a forced cluster never heard of.
    b.run("UPDATE pg_class SET relacl = relacl || 'app=d/maker'::aclitem WHERE relname = 'docs'");
    b.run("SELECT ring.leave()");
    for statement in [
        "GRANT ALL ON docs TO app",
        "REVOKE ALL ON docs FROM reader",
        "ALTER TABLE docs OWNER TO app",
    ] {
        b.refuses(statement, "55000", "member");
    }
    b.run("REVOKE CREATE ON SCHEMA public FROM maker");
    cluster.join("b", "a").unwrap();
    b.comes_to_show(ACCESS, "maker, reader|SELECT");
}

#[test]
fn a_join_revives_no_privilege_that_the_seed_has_revoked_on_its_own() {
    let cluster = cluster_with_roles(2, 1);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    a.run("GRANT SELECT ON docs TO app, reader, maker, postgres");
    // As by a plain REVOKE under 0.1.0.
    a.run(
        "UPDATE pg_class SET relacl = array_remove(relacl, 'app=r/maker') WHERE relname = 'docs'",
    );
    b.refuses(&cluster.join_call("b", "a", None), "55000", r#""app" SELECT on "public.docs""#);
    a.run("REVOKE SELECT ON docs FROM app, postgres");
    cluster.join("b", "a").unwrap();
    b.comes_to_show(ACCESS, "maker, reader|SELECT");
}

#[test]
fn a_join_revives_no_privilege_that_a_member_other_than_the_seed_has_revoked() {
    let cluster = cluster_with_roles(3, 2);
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|name| cluster.session(name));
    b.run("GRANT SELECT ON docs TO app, reader");
    a.comes_to_show(ACCESS, "maker, app|SELECT, reader|SELECT");
    // As by a plain REVOKE under 0.1.0.
    b.run(
        "UPDATE pg_class SET relacl = array_remove(relacl, 'app=r/maker') WHERE relname = 'docs'",
    );
    c.refuses(&cluster.join_call("c", "a", None), "55000", r#"which it lacks on node "b""#);
    b.run("REVOKE SELECT ON docs FROM app");
    cluster.join("c", "a").unwrap();
    for node in [&mut a, &mut c] {
        node.comes_to_show(ACCESS, "maker, reader|SELECT");
    }
}
