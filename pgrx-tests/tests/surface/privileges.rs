use pgrx_tests::Cluster;

use crate::sql::{ID, Sql, single_node};

#[test]
fn each_function_needs_exactly_its_table_privileges() {
    let (_cluster, mut a) = single_node();
    a.run("CREATE ROLE app");
    let all = ["SELECT", "INSERT", "UPDATE", "DELETE"];
    for (call, needed) in [
        ("* FROM docs".to_string(), &["SELECT"][..]),
        ("ring.put('docs', '{}')".into(), &["INSERT"]),
        (format!("ring.put('docs', '{ID}', '{{}}')"), &["INSERT", "UPDATE"]),
        (format!(r#"ring.patch('docs', '{ID}', '{{"a": 1}}')"#), &["UPDATE"]),
        (format!("ring.get('docs', '{ID}')"), &["SELECT"]),
        (format!("ring.writetime('docs', '{ID}')"), &["SELECT"]),
        (format!("ring.copies('docs', '{ID}')"), &["SELECT"]),
        (format!("ring.token('docs', '{ID}')"), &["SELECT"]),
        (format!("ring.replicas('docs', '{ID}')"), &["SELECT"]),
        ("ring.local('docs')".into(), &["SELECT"]),
        (format!("ring.increment('docs', '{ID}', 'n', 2)"), &["UPDATE"]),
        (format!("ring.set_add('docs', '{ID}', 'set', '1')"), &["UPDATE"]),
        (format!("ring.set_remove('docs', '{ID}', 'set', '1')"), &["UPDATE"]),
        (format!("ring.list_append('docs', '{ID}', 'list', '1')"), &["UPDATE"]),
        (format!("ring.version('docs', '{ID}')"), &["SELECT"]),
        (format!("ring.get_versioned('docs', '{ID}')"), &["SELECT"]),
        ("ring.put_if('docs', ring.new_id(), '{}', NULL)".into(), &["SELECT", "INSERT", "UPDATE"]),
        (format!("ring.delete('docs', '{ID}')"), &["DELETE"]),
    ] {
        let holding = |privileges: &[&str]| {
            format!(
                "RESET ROLE; REVOKE ALL ON docs FROM app; GRANT {} ON docs TO app; SET ROLE app",
                privileges.join(", ")
            )
        };
        for missing in needed {
            a.run(&holding(
                &all.into_iter().filter(|privilege| privilege != missing).collect::<Vec<_>>(),
            ));
            a.refuses(&format!("SELECT {call}"), "42501", "docs");
        }
        a.run(&holding(needed));
        a.run(&format!("SELECT {call}"));
    }
}

#[test]
fn a_plain_role_reaches_neither_the_stored_copies_nor_the_cluster() {
    let (_cluster, mut a) = single_node();
    a.run("CREATE ROLE app; CREATE ROLE watcher IN ROLE ring_monitor; SET ROLE app");
    for statement in [
        "SELECT * FROM ring_store.hints",
        "SELECT ring_store.drop_tables(1, 'x')",
        r"SELECT ring.serve('\x0100')",
        "SELECT ring.init('host=127.0.0.1')",
        "SELECT ring.join('host=127.0.0.1', 'host=127.0.0.1')",
        "SELECT * FROM ring.nodes",
        "SHOW ring.peer_conninfo",
        "SELECT ring.create_collection('mine')",
        "SELECT ring.drop_collection('docs')",
    ] {
        a.refuses(statement, "42501", "");
    }
    assert_eq!(a.show("SET ROLE watcher; SELECT count(*) FROM ring.nodes"), "1");
    a.refuses("SELECT ring.init('host=127.0.0.1')", "42501", "init");
    a.run("SET ROLE ring_peer");
    a.refuses("SELECT * FROM docs", "42501", "docs");
    a.refuses("SELECT * FROM ring_store.node", "42501", "ring_store");
}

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
    assert_eq!([a.show(owner), b.show(owner), c.show(owner)], ["app", "app", "postgres"]);
    assert_eq!(a.show("SET ROLE reader; SELECT doc FROM docs"), "{}");
    b.run("SET ROLE app");
    b.run("SELECT ring.drop_collection('docs')");
    assert_eq!(c.show("SELECT to_regclass('docs')"), "null");
}

#[test]
fn a_shadowed_operator_never_runs_with_higher_rights() {
    let (_cluster, mut a) = single_node();
    a.run("CREATE ROLE app; GRANT ALL ON docs TO app; GRANT CREATE ON SCHEMA public TO app; SET ROLE app");
    a.run(
        "CREATE FUNCTION trap(bigint, bigint) RETURNS boolean LANGUAGE plpgsql
             AS $$ BEGIN RAISE 'ran as %', current_user; END $$;
         CREATE OPERATOR public.= (FUNCTION = trap, LEFTARG = bigint, RIGHTARG = bigint);
         CREATE DOMAIN pg_temp.jsonb AS text CHECK (trap(0, 0));
         SET search_path = public, pg_catalog",
    );
    a.refuses("SELECT 1::bigint = 1::bigint", "P0001", "ran as app");
    for _ in 0..2 {
        a.run(&format!("SELECT ring.put('docs', '{ID}', '{{}}')"));
    }
    assert_eq!(a.show(&format!("SELECT ring.get('docs', '{ID}'), current_user")), "{}|app");
    assert_eq!(a.show("SHOW search_path; SHOW enable_seqscan"), "public, pg_catalog, on");
}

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
        "SELECT * FROM ring_store.hints",
        "CREATE FUNCTION ring.get(c text, id text) RETURNS int RETURN 1",
    ] {
        a.refuses(statement, "42501", "");
    }
}

#[test]
fn a_role_does_not_come_to_own_a_schema_that_it_could_not_have_created() {
    let cluster = Cluster::start(2);
    let (mut a, mut b) = (cluster.client("a"), cluster.client("b"));
    b.run("CREATE ROLE app; SET ROLE app");
    a.run("CREATE ROLE app; CREATE SCHEMA mine AUTHORIZATION app; SET ROLE app");
    a.run("SELECT ring.create_collection('mine.docs')");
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

    // A plain GRANT is for one node, until the cluster says otherwise again.
    b.run(r#"GRANT DELETE ON docs TO "the app""#);
    a.run("SELECT ring.grant('docs', '{select}', 'public')");
    assert_eq!(b.show(held), "DELETE, INSERT, SELECT, UPDATE");
    a.run("SELECT ring.revoke('docs', '{delete}', 'the app')");
    assert_eq!(b.show(held), "INSERT, SELECT, UPDATE");

    a.run(r#"SET ROLE "the app""#);
    for call in [
        "grant('docs', '{delete}', 'the app')",
        "create_index('docs', 'i', '(id)')",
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
