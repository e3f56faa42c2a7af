//! Access that has ended on one node has ended on all, also on those that come later.

use pgrx_tests::tending::untended;
use pgrx_tests::{Cluster, Sql, outcome};
use postgres::NoTls;

/// The owner of `docs`, and what other roles may do with it.
pub const ACCESS: &str = "
    SELECT relowner::regrole FROM pg_class WHERE relname = 'docs';
    SELECT grantee::regrole::text, string_agg(privilege_type, ' ' ORDER BY privilege_type)
    FROM pg_class, aclexplode(relacl) WHERE relname = 'docs' AND grantee <> relowner
      AND privilege_type <> 'MAINTAIN' GROUP BY 1 ORDER BY 1";

pub fn cluster_with_roles(nodes: usize, joined: usize) -> Cluster {
    let cluster = untended(nodes).joined(joined).start();
    for name in cluster.names() {
        cluster.client(name).run(
            "CREATE ROLE maker; CREATE ROLE heir; CREATE ROLE app; CREATE ROLE reader;
             GRANT CREATE ON SCHEMA public TO maker",
        );
    }
    cluster.session("a").run("SET ROLE maker; SELECT ring.create_collection('docs')");
    for name in &cluster.names()[..joined] {
        cluster.client(name).comes_to_show(ACCESS, "maker");
    }
    cluster
}

#[test]
fn plain_statements_hold_on_every_node_once_they_commit() {
    let cluster = cluster_with_roles(2, 2);
    let mut nodes = ["a", "b"].map(|name| cluster.session(name));
    let steps = [
        (
            "GRANT ALL ON docs TO app",
            "maker, app|DELETE INSERT REFERENCES SELECT TRIGGER TRUNCATE UPDATE",
        ),
        (
            "REVOKE DELETE, REFERENCES, TRIGGER, TRUNCATE ON docs FROM app",
            "maker, app|INSERT SELECT UPDATE",
        ),
        (
            "GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC",
            "maker, -|SELECT, app|INSERT SELECT UPDATE",
        ),
        ("SELECT ring.revoke('docs', '{select}', 'PUBLIC')", "maker, app|INSERT SELECT UPDATE"),
        ("REVOKE UPDATE ON ALL TABLES IN SCHEMA public FROM app", "maker, app|INSERT SELECT"),
        (
            "DO $$ BEGIN GRANT DELETE ON docs TO heir; END $$",
            "maker, app|INSERT SELECT, heir|DELETE",
        ),
        ("ALTER TABLE docs OWNER TO heir", "heir, app|INSERT SELECT"),
        ("REASSIGN OWNED BY heir TO reader", "reader, app|INSERT SELECT"),
        ("DROP OWNED BY app", "reader"),
    ];
    for (turn, (statement, expected)) in steps.into_iter().enumerate() {
        nodes[turn % 2].run(statement);
        assert_eq!(nodes.each_mut().map(|node| node.show(ACCESS)), [expected; 2], "{statement}");
    }

    let [a, b] = &mut nodes;
    for partial in [
        "GRANT SELECT (doc) ON docs TO app",
        "GRANT SELECT ON docs TO app WITH GRANT OPTION",
        "REVOKE GRANT OPTION FOR SELECT ON docs FROM app",
    ] {
        a.refuses(partial, "0A000", "whole privilege");
    }
    for call in ["grant", "revoke"] {
        a.refuses(&format!("SELECT ring.{call}('docs', '{{select}}', 'App')"), "42704", "App");
    }

    // It is no owner, so Postgres only warns.
    a.run("GRANT SELECT ON docs TO app; SET ROLE app; GRANT ALL ON docs TO app; REVOKE ALL ON docs FROM reader");
    assert_eq!(b.show(ACCESS), "reader, app|SELECT");
    assert_eq!(b.show("SELECT has_table_privilege('reader', 'docs', 'DELETE')"), "t");
}

#[test]
fn a_node_that_was_down_or_joins_later_and_a_restore_have_no_right_that_has_ended() {
    let cluster = cluster_with_roles(4, 3);
    let mut a = cluster.session("a");
    a.run("SELECT ring.grant('docs', '{select,delete}', 'app'), ring.grant('docs', '{select}', 'reader')");
    cluster.client("d").run("ALTER DEFAULT PRIVILEGES FOR ROLE heir GRANT DELETE ON TABLES TO app");
    cluster.kill("c");
    a.run("REVOKE DELETE ON docs FROM app; REVOKE ALL ON docs FROM reader; ALTER TABLE docs OWNER TO heir");
    let expected = "heir, app|SELECT";

    cluster.start_node("c");
    let mut c = cluster.session("c");
    c.run("SET ROLE maker");
    for statement in ["SELECT ring.drop_collection('docs')", "TRUNCATE docs"] {
        c.refuses(statement, "42501", "docs");
    }
    cluster.await_contact(&["a", "b", "c"]);
    cluster.join("d", "a").unwrap();
    c.comes_to_show(ACCESS, expected);
    cluster.session("d").comes_to_show(ACCESS, expected);

    let server = cluster.server("b");
    let file = server.data_directory().join("all.dump");
    outcome(server.tool("pg_dump").args(["--no-sync", "--format=custom", "--file"]).arg(&file))
        .unwrap();
    for (database, option, expected) in [
        ("usual", "--exit-on-error", expected),
        ("single", "--single-transaction", expected),
        ("bare", "--no-acl", "heir"),
    ] {
        server.client().run(&format!("CREATE DATABASE {database}"));
        outcome(server.tool("pg_restore").args([option, "--dbname", database]).arg(&file)).unwrap();
        let mut copy = server.config().dbname(database).connect(NoTls).unwrap();
        assert_eq!(copy.show(ACCESS), expected, "{option}");
    }
}

#[test]
fn a_former_owner_cannot_keep_a_collection_by_holding_its_table() {
    let cluster = cluster_with_roles(2, 2);
    let [mut holder, mut b] = ["b", "b"].map(|name| cluster.session(name));
    cluster.session("a").run("GRANT DELETE ON docs TO app");
    holder.run("SET ROLE maker; BEGIN; TABLE docs");
    cluster.session("a").run("ALTER TABLE docs OWNER TO heir; REVOKE ALL ON docs FROM app");
    let may_delete = "SELECT has_table_privilege(role, 'docs', 'DELETE')
                      FROM unnest('{maker,app,heir}'::name[]) AS role";
    b.comes_to_show(may_delete, "f, f, t");
    b.run("SET ROLE maker");
    for statement in [
        "DELETE FROM docs",
        "SELECT ring.drop_collection('docs')",
        "SELECT ring.grant('docs', '{all}', 'maker')",
        "GRANT ALL ON docs TO app",
    ] {
        b.refuses(statement, "42501", "docs");
    }
    holder.refuses("TRUNCATE docs", "42501", "docs");
    b.comes_to_show(ACCESS, "heir");
}

#[test]
fn access_ends_on_a_node_where_an_open_transaction_keeps_the_table_from_following() {
    const USES: [&str; 6] = [
        "TABLE docs",
        "COPY docs TO STDOUT",
        "SELECT ring.get('docs', gen_random_uuid())",
        "SELECT ring.put('docs', '{}')",
        "DELETE FROM docs",
        "INSERT INTO docs (doc) VALUES ('{}')",
    ];
    let cluster = cluster_with_roles(2, 2);
    let [mut a, mut holder, mut b] = ["a", "b", "b"].map(|name| cluster.session(name));
    a.run("GRANT ALL ON docs TO app, reader; GRANT SELECT ON docs TO PUBLIC");
    let may_delete = "SELECT has_table_privilege('app', 'docs', 'DELETE')";
    b.comes_to_show(may_delete, "t");
    b.run("SET ROLE app; CREATE TEMP VIEW apps AS TABLE docs; RESET ROLE");
    holder.run("BEGIN; UPDATE pg_class SET relname = relname WHERE relname = 'docs'");

    a.run("REVOKE ALL ON docs FROM app, PUBLIC; ALTER TABLE docs OWNER TO heir");
    b.comes_to_show("SELECT created_by FROM ring.collections", "heir");
    b.refuses("TABLE apps", "42501", "docs");
    for role in ["app", "maker"] {
        b.run(&format!("SET ROLE {role}"));
        USES.into_iter().for_each(|statement| b.refuses(statement, "42501", "docs"));
    }
    assert_eq!(b.show(may_delete), "t");
    b.run("SET ROLE reader; INSERT INTO docs (doc) VALUES ('{}')");
    assert_eq!(b.show("SELECT count(*) FROM docs"), "1");
}

#[test]
fn a_role_that_takes_a_former_name_gets_none_of_its_rights() {
    let cluster = cluster_with_roles(3, 2);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    a.run("SELECT ring.grant('docs', '{select}', 'app'), ring.grant('docs', '{insert}', 'reader')");
    b.comes_to_show(ACCESS, "maker, app|SELECT, reader|INSERT");
    cluster.client("c").run("CREATE ROLE renamed; CREATE ROLE boss");
    for node in [&mut a, &mut b] {
        node.run("DROP OWNED BY reader; DROP ROLE reader; CREATE ROLE reader");
        node.run("ALTER ROLE app RENAME TO renamed; CREATE ROLE app");
        node.run("ALTER ROLE maker RENAME TO boss; CREATE ROLE maker");
    }
    cluster.join("c", "a").unwrap();
    for name in cluster.names() {
        cluster.session(name).comes_to_show(ACCESS, "boss, renamed|SELECT");
    }
}

#[test]
fn a_grant_that_a_member_has_yet_to_apply_does_not_stop_a_join() {
    let cluster = cluster_with_roles(3, 2);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    // An open change of the table's privileges keeps the maintenance worker from applying others.
    b.run("BEGIN; GRANT INSERT ON docs TO reader");
    a.run("GRANT SELECT ON docs TO app");
    cluster.join("c", "a").unwrap();
    b.run("ROLLBACK");
    for name in cluster.names() {
        cluster.session(name).comes_to_show(ACCESS, "maker, app|SELECT");
    }
}

#[test]
fn default_privileges_reach_every_node_and_a_plain_grant_opens_no_schema() {
    let cluster = untended(2).joined(1).start();
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    for node in [&mut a, &mut b] {
        node.run("CREATE ROLE app; CREATE ROLE reader; CREATE ROLE former; CREATE SCHEMA closed");
    }
    a.run("ALTER DEFAULT PRIVILEGES GRANT INSERT ON TABLES TO app");
    a.run("SELECT ring.create_collection('closed.docs')");
    a.run("SELECT ring.grant('closed.docs', '{update}', 'former')");
    a.run("GRANT SELECT ON closed.docs TO reader");
    a.run("REVOKE USAGE ON SCHEMA closed FROM former");
    cluster.join("b", "a").unwrap();

    b.comes_to_show(ACCESS, "postgres, app|INSERT, former|UPDATE, reader|SELECT");
    let may_enter = "SELECT bool_or(has_schema_privilege(role, 'closed', 'USAGE'))
                     FROM unnest('{app,reader,former}'::text[]) role";
    assert_eq!([a.show(may_enter), b.show(may_enter)], ["f"; 2]);

    // As 0.1.0 has allowed on one node.
    a.run(
        "UPDATE pg_attribute SET attacl = '{app=w/postgres}'
         WHERE attrelid = 'closed.docs'::regclass AND attname = 'doc'",
    );
    b.run("REVOKE ALL ON closed.docs FROM app, reader");
    let may_use = "SELECT has_any_column_privilege('app', 'closed.docs', 'UPDATE'),
                          has_table_privilege('reader', 'closed.docs', 'SELECT')";
    assert_eq!(a.show(may_use), "f|f");
}

#[test]
fn the_lingering_table_of_a_dropped_collection_stops_no_statement_on_its_schema() {
    let cluster = cluster_with_roles(2, 2);
    let [mut holder, mut b] = ["b", "b"].map(|name| cluster.session(name));
    holder.run("BEGIN; TABLE docs");
    cluster.session("a").run("SELECT ring.drop_collection('docs')");
    b.comes_to_show("SELECT count(*) FROM ring.collections", "0");
    b.run("CREATE TABLE plain (); GRANT SELECT ON ALL TABLES IN SCHEMA public TO app");
    assert_eq!(b.show("SELECT has_table_privilege('app', 'plain', 'SELECT')"), "t");
}

#[test]
fn a_grant_on_a_column_that_the_commit_would_undo_is_refused() {
    let cluster = cluster_with_roles(1, 0);
    let mut a = cluster.session("a");
    let (revoke, grant) = ("REVOKE ALL ON docs FROM app", "GRANT SELECT (id) ON docs TO app");
    a.run("GRANT ALL ON docs TO app");
    a.refuses(&format!("{revoke}; {grant}"), "25001", "Commit first");
    a.run(revoke);
    a.run(grant);
    assert_eq!(a.show("SELECT has_column_privilege('app', 'docs', 'id', 'SELECT')"), "t");
}
