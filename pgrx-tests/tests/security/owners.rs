//! Owners and grants, on nodes whose roles differ.

use pgrx_tests::{Cluster, Sql};

#[test]
fn a_collection_belongs_to_its_creator_on_every_node_that_has_the_role() {
    let cluster = Cluster::start(3);
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|name| cluster.client(name));
    b.run("CREATE ROLE app");
    a.run(
        "CREATE ROLE app; CREATE ROLE reader; GRANT CREATE ON SCHEMA public TO app; SET ROLE app",
    );
    a.run("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader");
    a.run("SELECT ring.create_collection('docs')");
    a.run("SELECT ring.put('docs', '{}')");

    let owner = "SELECT relowner::regrole FROM pg_class WHERE relname = 'docs'";
    for node in [&mut b, &mut c] {
        node.comes_to_show("SELECT count(*) FROM pg_class WHERE relname = 'docs'", "1");
    }
    assert_eq!([a.show(owner), b.show(owner), c.show(owner)], ["app", "app", "postgres"]);
    assert_eq!(a.show("SET ROLE reader; SELECT doc FROM docs"), "{}");
    b.run("SET ROLE app");
    b.run("SELECT ring.drop_collection('docs')");
    assert_eq!(c.show("SELECT to_regclass('docs')"), "null");
}

#[test]
fn a_role_does_not_come_to_own_a_schema_that_it_could_not_have_created() {
    let cluster = Cluster::start(2);
    let (mut a, mut b) = (cluster.client("a"), cluster.client("b"));
    b.run("CREATE ROLE app; SET ROLE app");
    a.run("CREATE ROLE app; CREATE SCHEMA mine AUTHORIZATION app; SET ROLE app");
    a.run("SELECT ring.create_collection('mine.docs')");
    b.comes_to_show("SELECT count(*) FROM pg_class WHERE relname = 'docs'", "1");
    b.run("INSERT INTO mine.docs (doc) VALUES ('{}')");
    b.refuses("CREATE TABLE mine.more ()", "42501", "mine");
}

#[test]
fn grants_reach_every_node_as_soon_as_it_has_the_role() {
    let cluster = Cluster::start(3);
    let (mut a, mut b) = (cluster.client("a"), cluster.client("b"));
    a.run("SELECT ring.create_collection('docs')");
    a.run(r#"CREATE ROLE "the app""#);
    cluster.kill("c");
    a.run("SELECT ring.grant('docs', '{all}', 'the app')");
    a.run("SELECT ring.revoke('docs', '{delete,TRUNCATE}', 'the app')");
    a.refuses(
        "SELECT ring.grant('docs', '{\"select; --\"}', 'the app')",
        "22023",
        "not a privilege",
    );

    let held = "SELECT privilege_type FROM information_schema.table_privileges WHERE grantee = 'the app' ORDER BY 1";
    assert_eq!(a.show(held), "INSERT, SELECT, UPDATE");
    cluster.start_node("c");
    for node in [&mut b, &mut cluster.client("c")] {
        node.run(r#"CREATE ROLE "the app""#);
        node.comes_to_show(held, "INSERT, SELECT, UPDATE");
    }

    // The latest word counts, whether it is a call or a plain statement.
    b.run(r#"GRANT DELETE ON docs TO "the app""#);
    a.run("SELECT ring.grant('docs', '{select}', 'public')");
    assert_eq!(a.show(held), "DELETE, INSERT, SELECT, UPDATE");
    a.run("SELECT ring.revoke('docs', '{delete}', 'the app')");
    assert_eq!(b.show(held), "INSERT, SELECT, UPDATE");

    a.run(r#"SET ROLE "the app""#);
    for call in [
        "grant('docs', '{delete}', 'the app')",
        "create_index('docs', 'i', '((doc->''a''))')",
        "drop_index('docs', 'i')",
    ] {
        a.refuses(&format!("SELECT ring.{call}"), "42501", "must be owner");
    }
}

#[test]
fn a_grant_opens_the_schema_only_where_the_owner_could() {
    let cluster = Cluster::start(3);
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|name| cluster.client(name));
    for node in [&mut a, &mut b, &mut c] {
        node.run("CREATE ROLE reader; CREATE ROLE stranger");
    }
    // The creator owns the schema on a, may only use it on b, and does not exist on c.
    b.run("CREATE ROLE app");
    a.run("CREATE ROLE app; CREATE SCHEMA mine AUTHORIZATION app; SET ROLE app");
    a.run("SELECT ring.create_collection('mine.docs')");
    a.run("SELECT ring.revoke('mine.docs', '{select}', 'stranger')");
    a.run("SELECT ring.grant('mine.docs', '{select}', 'reader')");

    let may = "SELECT has_table_privilege('reader', 'mine.docs', 'SELECT'),
                      has_schema_privilege('reader', 'mine', 'USAGE'),
                      has_schema_privilege('stranger', 'mine', 'USAGE')";
    a.comes_to_show(may, "t|t|f");
    b.comes_to_show(may, "t|f|f");
    c.comes_to_show(may, "t|f|f");
    assert_eq!(a.show("SET ROLE reader; SELECT count(*) FROM mine.docs"), "0");

    b.run("GRANT USAGE ON SCHEMA mine TO app WITH GRANT OPTION");
    b.comes_to_show(may, "t|t|f");
    b.run("REVOKE GRANT OPTION FOR USAGE ON SCHEMA mine FROM app CASCADE");
    assert_eq!(b.show(may), "t|f|f");
}
