//! A dump is all of every collection, or it fails.

use pgrx_tests::tending::{await_finding, start, untended};
use pgrx_tests::{Clock, Cluster, Sql, eventually, outcome};

use crate::sample;
use crate::support::{
    COUNT, WRITE, assert_complains, connect, dump, fill, new_database, new_server, restore,
};

const INDEXES: &str = "SELECT count(*) FROM pg_index JOIN pg_class ON oid = indexrelid
                       WHERE relname LIKE 'index\\_%' AND indisvalid";

#[test]
fn a_dump_of_one_node_of_four_restores_everything_in_every_way_though_a_node_is_down() {
    let (cluster, target) = (untended(4).start(), new_server());
    [&cluster, &target].into_iter().for_each(sample::create_roles);
    let mut b = cluster.session("b");
    sample::create(&mut b);
    assert_eq!(b.show(COUNT), "1193");
    assert_eq!(b.show("SELECT count(*) < 1100 FROM ring.local('docs')"), "t");
    let expected = sample::describe(&mut b);
    cluster.kill("d");

    let (source, server) = (cluster.server("b"), target.server("a"));
    let plain = dump(source, &[]).unwrap();
    assert!(!plain.contains("ring_store"));
    assert!(!plain.contains("127.0.0.1"));
    dump(source, &["--format=custom", "--file=custom"]).unwrap();
    dump(source, &["--format=directory", "--jobs=2", "--file=directory"]).unwrap();
    let with_inserts = dump(source, &["--inserts"]).unwrap();
    let from_archive = |file: &str, option: &str| {
        let mut command = server.tool("pg_restore");
        outcome(command.args(["--dbname=copy", option]).arg(source.home().join(file))).map(drop)
    };
    let ways: [&dyn Fn() -> Result<(), String>; 4] = [
        &|| from_archive("custom", "--single-transaction"),
        &|| from_archive("directory", "--jobs=3"),
        &|| restore(server, "copy", &with_inserts),
        &|| restore(server, "copy", &plain),
    ];
    for way in ways {
        drop(new_database(server, "copy"));
        way().unwrap();
        let mut copy = connect(server, "copy");
        // The two of users, and three for references. They come with no call to prompt them.
        copy.comes_to_show(INDEXES, "5");
        sample::assert_is_as_described(&mut copy, &expected);
        assert_eq!(copy.show("SELECT name, address FROM ring.nodes"), "local|null");

        copy.run("SELECT ring.increment('docs', md5('3')::uuid, 'hits')");
        assert_eq!(copy.show("SELECT ring.get('docs', md5('3')::uuid)->'hits'"), "41.0");
        copy.refuses("ALTER TABLE docs RENAME TO other", "0A000", "on this node only");
        drop(copy);
        server.client().run("DROP DATABASE copy");
    }
    sample::assert_is_as_described(&mut b, &expected);
}

#[test]
fn a_dump_fails_with_a_hint_if_it_could_miss_a_document_or_a_collection() {
    let cluster = untended(3).setting("ring.read_consistency", "one").start();
    let hint = "A dump needs a majority";
    cluster.refuse("c", "a");
    cluster.refuse("c", "b");
    assert_complains(dump(cluster.server("c"), &[]), &["list the collections", hint]);
    cluster.heal();

    cluster.create_collection("docs", 2);
    cluster.await_contact(&["a", "b", "c"]);
    fill(&cluster, 50);
    cluster.kill("c");
    assert_eq!(cluster.session("a").show(COUNT), "50");
    assert_complains(dump(cluster.server("a"), &[]), &["public.docs", r#""c""#, hint]);
    dump(cluster.server("a"), &["--exclude-table-data=ring.dump"]).unwrap();
}

#[test]
fn a_node_whose_clock_would_expire_documents_early_is_not_dumped() {
    let cluster = start(untended(3).fake_clocks(), &["docs, ttl => '1 hour'"]);
    fill(&cluster, 1);
    cluster.set_clock("a", Clock::OffsetSeconds(86_400));
    await_finding(&mut cluster.session("a"), "this_node", "its clock", "Correct it");
    eventually("the dump fails", || dump(cluster.server("a"), &[]).is_err());
    assert_complains(dump(cluster.server("a"), &[]), &["clock", "dump another node"]);
    assert!(dump(cluster.server("b"), &[]).unwrap().contains(r#"{"document":"#));
}

#[test]
fn a_dump_needs_the_right_to_read_every_collection_and_no_more() {
    let cluster = start(untended(2), &["docs", "secrets"]);
    let (server, mut a) = (cluster.server("a"), cluster.client("a"));
    a.run(r#"SELECT ring.put('secrets', '{"word": "swordfish"}')"#);
    a.run("CREATE ROLE reader; GRANT SELECT ON docs TO reader");
    a.run("CREATE ROLE backup IN ROLE pg_read_all_data");
    assert_complains(dump(server, &["--role=reader"]), &["permission denied", "secrets"]);
    a.run("GRANT SELECT ON secrets TO reader");
    for role in ["--role=reader", "--role=backup"] {
        let dump = dump(server, &[role]).unwrap();
        assert!(dump.contains("swordfish"));
        assert!(!dump.contains("127.0.0.1"));
    }
}

#[test]
fn a_dump_is_read_as_it_is_sent_and_fails_if_a_migration_begins_meanwhile() {
    let cluster = start(untended(1), &["docs"]);
    fill(&cluster, 3);
    let [mut dumper, mut a] = ["a"; 2].map(|name| cluster.session(name));
    let rest = dumper.show("SELECT extcondition[1] FROM pg_extension WHERE extname = 'pg_ring'");
    dumper
        .run(&format!("BEGIN; DECLARE rows CURSOR FOR SELECT * FROM ring.dump {rest}; FETCH rows"));
    a.run(r#"SELECT ring.await_job(ring.migrate('docs', '''{"new": true}''::jsonb'))"#);
    dumper.refuses("FETCH ALL rows", "55006", "began during the dump");
}

#[test]
fn a_partial_dump_has_the_tables_alone_and_they_say_so() {
    let cluster = start(untended(1), &["docs"]);
    let server = cluster.server("a");
    fill(&cluster, 3);

    let mut halves = new_database(server, "halves");
    restore(server, "halves", &dump(server, &["--schema-only"]).unwrap()).unwrap();
    for statement in [COUNT, WRITE] {
        halves.refuses(statement, "22023", "the data of ring.dump is yet to be restored");
    }
    restore(server, "halves", &dump(server, &["--data-only"]).unwrap()).unwrap();
    assert_eq!(halves.show(COUNT), "3");

    let mut single = new_database(server, "single");
    single.run("CREATE EXTENSION pg_ring");
    restore(server, "single", &dump(server, &["--table=docs", "--schema-only"]).unwrap()).unwrap();
    single.refuses(COUNT, "22023", "only ring.create_collection makes a collection");
    single.run("DROP TABLE docs");
    single.run("SELECT ring.create_collection('docs')");
    let documents =
        dump(server, &["--table=docs", "--data-only", "--include-foreign-data=pg_ring"]);
    restore(server, "single", &documents.unwrap()).unwrap();
    assert_eq!(single.show("TABLE docs ORDER BY id"), halves.show("TABLE docs ORDER BY id"));
}

#[test]
fn copies_that_were_set_aside_are_dumped_as_the_plain_tables_that_they_are() {
    let cluster = Cluster::start(2);
    cluster.create_collection("docs", 2);
    fill(&cluster, 3);
    cluster.kill("b");
    cluster.session("a").run("SELECT ring.force_new_cluster('{a}')");
    cluster.start_node("b");
    cluster.join("b", "a").unwrap();

    let (server, mut b) = (cluster.server("b"), cluster.client("b"));
    let aside = b.show("SELECT oid::regclass FROM pg_class WHERE relname LIKE 'aside%'");
    let mut copy = new_database(server, "copy");
    restore(server, "copy", &dump(server, &[]).unwrap()).unwrap();
    assert_eq!(copy.show(&format!("SELECT ({COUNT}), count(*) FROM {aside}")), "3|3");
    b.run(&format!("DROP TABLE {aside}"));
}
