//! A restore brings all of a dump's collections, or none, and gives nobody a new right.

use pgrx_tests::tending::{start, untended};
use pgrx_tests::{Cluster, Sql};

use crate::support::{
    COUNT, assert_complains, dump, fill, inserts, new_database, new_server, restore,
};

const COLLECTIONS: &str = "SELECT name FROM ring.collections";

fn node_with_three_documents() -> Cluster {
    let cluster = start(untended(1), &["docs"]);
    fill(&cluster, 3);
    cluster
}

#[test]
fn a_restored_database_grows_into_a_cluster() {
    let (source, target) = (node_with_three_documents(), untended(2).unjoined().start());
    // Only the data: the extension is there, and the collection gets a new table.
    let data = dump(source.server("a"), &["--data-only", "--table=ring.dump"]).unwrap();
    restore(target.server("a"), "postgres", &data).unwrap();
    target.init("a").unwrap();
    target.join("b", "a").unwrap();
    assert_eq!(target.session("b").local(), source.session("a").local());
}

#[test]
fn a_restore_without_owners_gives_the_old_owner_nothing_on_nodes_that_join() {
    let (source, target) = (Cluster::start(1), untended(2).unjoined().start());
    source.client("a").run("CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app");
    source.session("a").run("SET ROLE app; SELECT ring.create_collection('docs')");
    target.client("b").run("CREATE ROLE app");
    let script = dump(source.server("a"), &["--no-owner", "--no-acl", "--clean", "--if-exists"]);
    restore(target.server("a"), "postgres", &script.unwrap()).unwrap();
    target.init("a").unwrap();
    target.join("b", "a").unwrap();
    let owner = "SELECT relowner::regrole FROM pg_class WHERE relname = 'docs'";
    target.client("b").comes_to_show(owner, "postgres");
}

#[test]
fn a_restore_leaves_a_cluster_that_is_in_use_alone() {
    let (source, pair) = (node_with_three_documents(), untended(2).start());
    let server = source.server("a");
    let [data, clean] = ["--data-only", "--clean"].map(|option| dump(server, &[option]).unwrap());
    fill(&source, 1);
    for (server, script) in [(server, &data), (server, &clean), (pair.server("a"), &data)] {
        assert_complains(restore(server, "postgres", script), &["Restore into a new database"]);
    }
    let complaints = ["member of a cluster", "ring.leave", "Restore into a new database"];
    assert_complains(restore(pair.server("a"), "postgres", &clean), &complaints);
    assert_eq!(source.client("a").show(COUNT), "4");
    assert_eq!(pair.client("a").show(COLLECTIONS), "");
    assert_eq!(pair.client("a").show("SELECT name FROM ring.nodes ORDER BY 1"), "a, b");

    pair.session("b").run("SELECT ring.leave()");
    pair.client("b").run("DROP EXTENSION pg_ring");
}

#[test]
fn a_dump_that_is_damaged_or_of_another_format_restores_nothing_and_can_be_tried_again() {
    let cluster = node_with_three_documents();
    let (server, rows) = (cluster.server("a"), inserts(cluster.server("a")));
    let whole = rows.join("\n");
    let mut copy = new_database(server, "copy");
    restore(server, "copy", &dump(server, &["--schema-only"]).unwrap()).unwrap();

    let without = |at: usize| [&rows[..at], &rows[at + 1..]].concat().join("\n");
    let disabled = format!("BEGIN; ALTER TABLE ring.dump DISABLE TRIGGER ALL; {whole} COMMIT;");
    for (script, complaint) in [
        (whole.replace("VALUES (1,", "VALUES (2,"), "dump format 2 is unknown"),
        (without(0), "comes before its collection's first row"),
        (without(1), r#""public.docs" had 3 documents, and 2 arrived"#),
        (whole.replace("'{}'", "'[]'"), "is no JSON object"),
        (whole.replace(r#""time""#, r#""when""#), "missing field `time`"),
        (whole.replace(r#""public""#, r#""pg_catalog""#), "definition is not valid"),
        (disabled, "restore_needs_triggers_enabled"),
    ] {
        assert_complains(restore(server, "copy", &script), &[complaint]);
        assert_eq!(copy.show(COLLECTIONS), "");
        copy.refuses(COUNT, "22023", "yet to be restored");
    }
    assert_complains(dump(server, &["copy"]), &["a restore is unfinished"]);

    copy.run(&format!("BEGIN; {whole} ROLLBACK"));
    assert_eq!(copy.show(COLLECTIONS), "");
    copy.run(&format!("SET session_replication_role = replica; {whole}"));
    assert_eq!(copy.show(COUNT), "3");
}

#[test]
fn a_new_collection_ends_an_unfinished_restore() {
    let cluster = node_with_three_documents();
    let (server, rows) = (cluster.server("a"), inserts(cluster.server("a")));
    let mut copy = new_database(server, "copy");
    copy.run("CREATE EXTENSION pg_ring");
    copy.run(&rows[..2].concat());
    copy.run("SELECT ring.create_collection('other')");
    copy.refuses(&rows[2], "55000", "a cluster of one that has none");
    // The collection's own, and that of its votes.
    assert_eq!(copy.show("SELECT count(*) FROM pg_tables WHERE tablename LIKE 'copies%'"), "2");
}

#[test]
fn only_a_superuser_restores() {
    let (source, target) = (node_with_three_documents(), new_server());
    let (first_row, mut a) = (&inserts(source.server("a"))[0], target.client("a"));
    a.run("CREATE ROLE app; CREATE ROLE writer IN ROLE pg_write_all_data");
    a.run(
        "ALTER DATABASE postgres OWNER TO app; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO app",
    );
    a.run("CREATE EXTENSION pg_ring; GRANT ring_admin, ring_peer TO app");
    assert_eq!(a.show("SELECT has_table_privilege('app', 'ring.dump', 'INSERT, TRIGGER')"), "f");
    for role in ["app", "writer"] {
        a.run(&format!("SET ROLE {role}"));
        a.refuses(first_row, "42501", "");
    }
    a.run(&format!("RESET ROLE; {first_row}"));
}

#[test]
fn a_table_that_only_had_a_collections_name_does_not_become_the_collection() {
    let cluster = Cluster::start(2);
    let (server, mut b) = (cluster.server("b"), cluster.client("b"));
    b.run("CREATE ROLE squatter; GRANT CREATE ON SCHEMA public TO squatter; SET ROLE squatter");
    b.run("CREATE TABLE docs (id uuid, doc jsonb, expires_at timestamptz) USING ring");
    cluster.session("a").run("SELECT ring.create_collection('docs')");
    fill(&cluster, 3);

    let mut copy = new_database(server, "copy");
    let script = dump(server, &[]).unwrap();
    assert_complains(restore(server, "copy", &script), &["WARNING", "restored, but has no table"]);
    copy.run("SET ROLE squatter");
    copy.refuses(COUNT, "22023", "is not a collection");
    copy.run("DROP TABLE docs; RESET ROLE");
    copy.comes_to_show("SELECT relowner::regrole FROM pg_class WHERE relname = 'docs'", "postgres");
    assert_eq!(copy.show(COUNT), "3");
}

#[test]
fn a_migration_that_is_declared_again_changes_no_document_twice() {
    const MIGRATE: &str = r#"SELECT ring.await_job(ring.migrate('docs',
        $$jsonb_build_object('n', coalesce((doc->>'n')::int, 0) + 1)$$))"#;
    let cluster = node_with_three_documents();
    let server = cluster.server("a");
    assert_eq!(cluster.session("a").show(MIGRATE), "t");
    fill(&cluster, 1);
    let done = dump(server, &[]).unwrap();
    // As if it had yet to reach the last document.
    let running = done.replace(r#""Done""#, r#""Running""#);

    for (script, state, migrated) in [(done, "done", "3"), (running, "cancelled", "4")] {
        let mut copy = new_database(server, state);
        restore(server, state, &script).unwrap();
        assert_eq!(copy.show("SELECT state FROM ring.jobs"), state);
        assert_eq!(copy.show(MIGRATE), "t");
        assert_eq!(copy.show(r#"SELECT count(*) FROM docs WHERE doc = '{"n": 1}'"#), migrated);
    }
}

/// People keep dumps for years. This one stays as it is, whatever later releases write.
#[test]
fn a_dump_of_format_1_is_restored() {
    let target = new_server();
    let mut a = target.client("a");
    a.run("CREATE EXTENSION pg_ring; CREATE ROLE reader");
    restore(target.server("a"), "postgres", include_str!("format_1.sql")).unwrap();
    for (query, expected) in [
        (
            "SELECT name, key, partition_by, on_duplicate, ttl, dc_replicas FROM ring.collections ORDER BY name",
            r#"posts|null|null|replace|1 day|{"default": 2}, users|{org,name}|{org}|error|null|null"#,
        ),
        (
            "SELECT path, parent, on_dangling, copy FROM ring.references",
            r#"by|public.users|delete|{"who": "name"}"#,
        ),
        ("SELECT kind FROM ring.jobs ORDER BY id", "index, migration"),
        // Its state names the role, but data alone brings no privileges.
        ("SELECT has_table_privilege('reader', 'posts', 'SELECT')", "f"),
        (r#"SELECT doc->'born' FROM users WHERE doc @> '{"org": 1, "name": "Ada"}'"#, "1815.0"),
        ("SELECT doc->>'who', extract(year FROM expires_at) FROM posts", "Ada|2999"),
        ("SELECT count(*) FROM ring.local('users') WHERE deleted", "1"),
        ("SELECT count(*) FROM ring.local('posts') WHERE deleted", "1"),
    ] {
        assert_eq!(a.show(query), expected, "{query}");
    }
}

#[test]
fn a_parallel_restore_keeps_the_documents_that_arrive_before_their_tables_turn() {
    let cluster = node_with_three_documents();
    let server = cluster.server("a");
    let mut copy = new_database(server, "copy");
    let [early, late] = [&["--section=pre-data", "--section=data"][..], &["--section=post-data"]]
        .map(|sections| dump(server, sections).unwrap());
    restore(server, "copy", &early).unwrap();
    let as_pg_restore_sends_it = "TRUNCATE TABLE ONLY public.docs;\n\n";
    copy.run(as_pg_restore_sends_it);
    assert_eq!(copy.show(COUNT), "3");
    copy.refuses(
        "INSERT INTO docs (doc) VALUES ('{}') ON CONFLICT DO NOTHING",
        "42P10",
        "primary key",
    );

    restore(server, "copy", &late).unwrap();
    copy.run(as_pg_restore_sends_it);
    assert_eq!(copy.show(COUNT), "0");
}
