use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use pgrx_tests::{Cluster, outcome};
use postgres::{Client, NoTls};

use crate::sql::{Sql, entries_read, without_local_plans};

#[test]
fn filters_in_every_spelling_go_to_the_replicas_and_lose_no_row() {
    let (_cluster, mut a) = without_local_plans();
    a.run(r#"CREATE TABLE plain AS SELECT jsonb_build_object('n', n, 'f', n / 3.0, 'odd', n % 2 = 1, 's', 'it''s "' || n || '\',
                 'o', jsonb_build_object('p', n % 5, 'l', jsonb_build_array(n, 0)), 'k' || n % 3, 1) AS doc
             FROM generate_series(1, 60) n"#);
    a.run("INSERT INTO docs (doc) SELECT doc FROM plain");
    a.run("SET extra_float_digits = -5");
    for filter in [
        r#"doc @> '{"odd": true, "o": {"p": 1}}'"#,
        "doc ? 'k1'",
        "doc ?| '{k1,k2}'",
        "doc @? '$.o.l[*] ? (@ > 50)'",
        "doc @@ '$.n < 4'",
        "doc->'o'->'l'->0 = '7'",
        "doc#>>'{o,p}' <> '1'",
        "doc['o']['p'] IN ('1', '2')",
        "(doc->>'n')::int BETWEEN 3 AND 5",
        "(doc->'n')::numeric >= 59.5",
        "(doc->>'f')::float8 = (1 / 3.0)::float8",
        "NOT (doc->>'odd')::boolean",
        r#"doc->>'s' = ANY (ARRAY['it''s "1\', NULL, ''])"#,
        "doc->>'s' LIKE 'it''s _5%'",
        "doc->>'s' > 'it''s \"7'",
        "doc->'k0' IS NULL",
        "doc->>'n' NOT IN ('1', '2')",
        "(doc->>'n')::int > ALL ('{3, 57}')",
        "(doc->>'odd')::boolean IS TRUE",
        "(doc->>'k0' = '1') IS NOT TRUE",
        "(doc->>'k0' = '2') IS FALSE",
        "(doc->>'k0' = '2') IS NOT FALSE",
        "(doc->>'k0' = '2') IS UNKNOWN",
        "(doc->>'k0' = '2') IS NOT UNKNOWN",
        "doc->>'s' ILIKE 'IT''S _5%'",
        "doc->>'s' > 'it''s \"3' AND doc->>'s' NOT ILIKE ALL ('{I%5_, I%6_}')",
        "doc->>'n' = '1' OR doc ? 'k0'",
        "(doc->>'n')::varchar = '1'::varchar",
    ] {
        let query = |table| format!("SELECT doc->'n' FROM {table} WHERE {filter} ORDER BY 1");
        assert!(
            a.show(&format!("EXPLAIN {}", query("docs"))).contains("Replica Filter"),
            "{filter}"
        );
        let expected = a.show(&query("plain"));
        assert!(!expected.is_empty(), "{filter}");
        assert_eq!(a.show(&query("docs")), expected, "{filter}");
    }
}

#[test]
fn a_rare_match_is_found_however_many_pages_come_before_it() {
    let (_cluster, mut a) = without_local_plans();
    a.run("INSERT INTO docs (doc) SELECT jsonb_build_object('n', n % 9000) FROM generate_series(1, 45000) n");
    assert_eq!(a.show("SELECT count(*) FROM docs WHERE doc->>'n' = '7'"), "5");
    assert_eq!(a.show("SELECT count(*) FROM docs WHERE doc->>'n' <> '7'"), "44995");
}

#[test]
fn a_filter_throws_only_where_the_query_would() {
    let (_cluster, mut a) = without_local_plans();
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"kind": "int", "v": 1}'), ('{"kind": "text", "v": "one"}')"#);
    assert_eq!(
        a.show("SELECT count(*) FROM docs WHERE doc->>'kind' LIKE 'int' AND (doc->>'v')::int = 1"),
        "1"
    );
    a.refuses("SELECT count(*) FROM docs WHERE (doc->>'v')::int = 1", "22P02", "one");

    a.run("SET plan_cache_mode = force_generic_plan");
    a.run("PREPARE optional (text) AS SELECT count(*) FROM docs WHERE $1 = '' OR doc->'v' = to_jsonb($1::int)");
    assert_eq!(a.show("EXECUTE optional(''); EXECUTE optional('1')"), "2, 1");
}

#[test]
fn a_transactions_own_patch_can_make_a_match() {
    let (_cluster, mut a) = without_local_plans();
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"state": "open", "n": 1}')"#);
    a.run(r#"BEGIN; UPDATE docs SET doc['state'] = '"closed"'"#);
    assert_eq!(a.show("SELECT doc->'n' FROM docs WHERE doc->>'state' = 'closed'"), "1");
    assert_eq!(a.show("SELECT doc->'n' FROM docs WHERE doc->>'state' = 'open'"), "");

    a.run("INSERT INTO docs (doc) SELECT jsonb_build_object('n', n, 's', repeat('x', 900)) FROM generate_series(2, 4000) n; COMMIT");
    a.run("BEGIN; UPDATE docs SET doc['late'] = 'true' WHERE (doc->>'n')::int % 4 > 0; UPDATE docs SET doc['other'] = '1' WHERE (doc->>'n')::int < 99");
    assert_eq!(a.show("SELECT count(DISTINCT doc->'n') FROM docs WHERE doc ? 'late'"), "3000");
}

/// Node a has the C locale, and b differs from it by `options`. Each holds half of `docs`.
fn join_with_locales(cluster: &Cluster, options: &str) -> [Client; 2] {
    let [mut a, mut b] =
        [("a", "LC_COLLATE 'C' LC_CTYPE 'C'"), ("b", options)].map(|(node, options)| {
            let create = format!("CREATE DATABASE words TEMPLATE template0 {options}");
            cluster.client(node).run(&create);
            let mut client = cluster.server(node).config().dbname("words").connect(NoTls).unwrap();
            client.run("CREATE EXTENSION pg_ring");
            client
        });
    a.run(&format!("SELECT ring.init('{}')", cluster.address("a")));
    b.run(&format!("SELECT ring.join('{}', '{}')", cluster.address("a"), cluster.address("b")));
    a.run("SELECT ring.create_collection('docs', replicas => 1)");
    [a, b]
}

#[test]
fn a_node_that_orders_alike_but_folds_case_otherwise_loses_no_row() {
    let cluster = Cluster::builder(2).unjoined().start();
    let locale = cluster.client("a").show(
        "SELECT collctype FROM pg_collation WHERE collprovider = 'c' AND collctype ILIKE '%.utf%8' LIMIT 1",
    );
    assert!(!locale.is_empty(), "this test needs a machine with a UTF-8 locale");
    let [mut ascii, mut unicode] =
        join_with_locales(&cluster, &format!("LC_COLLATE 'C' LC_CTYPE '{locale}'"));
    ascii.run(r#"INSERT INTO docs (doc) SELECT '{"w": "É"}' FROM generate_series(1, 40)"#);
    for count in ["count(*)", "count(DISTINCT id)"] {
        for (operator, expected) in [("ILIKE", ["0", "40"]), ("NOT ILIKE", ["40", "0"])] {
            let query = format!("SELECT {count} FROM docs WHERE doc->>'w' {operator} 'é'");
            assert_eq!([ascii.show(&query), unicode.show(&query)], expected, "{query}");
        }
        let query =
            format!(r#"SELECT {count} FROM docs WHERE doc @@ '$.w like_regex "é" flag "i"'"#);
        assert_eq!([ascii.show(&query), unicode.show(&query)], ["0", "40"], "{query}");
    }
}

#[test]
fn a_node_with_another_collation_loses_no_row() {
    let locales =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
    let plan = Cluster::builder(2).environment("LOCPATH", &locales.path().to_string_lossy());
    let cluster = plan.unjoined().start();
    let has_icu = "SELECT EXISTS (SELECT FROM pg_collation WHERE collname = 'en-x-icu')";
    let options = if cluster.client("b").show(has_icu) == "t" {
        "LC_COLLATE 'C' LOCALE_PROVIDER icu ICU_LOCALE 'en'"
    } else {
        // Such as conda-forge's 16. The machine may have no English locale installed either.
        let mut compile = Command::new("localedef");
        compile.args(["--inputfile=en_US", "--charmap=UTF-8"]);
        outcome(compile.arg(locales.path().join("en_US.UTF-8"))).unwrap();
        "LC_COLLATE 'en_US.UTF-8'"
    };
    let [mut bytewise, mut english] = join_with_locales(&cluster, options);
    bytewise.run("INSERT INTO docs (doc) SELECT jsonb_build_object('w', w) FROM unnest('{a,B,c,D}'::text[]) w, generate_series(1, 20)");

    for filter in ["doc->>'w' < 'b'", r#"doc->'w' < '"b"'"#] {
        let query =
            format!("SELECT doc->>'w', count(*) FROM docs WHERE {filter} GROUP BY 1 ORDER BY 1");
        assert_eq!(bytewise.show(&query), "B|20, D|20, a|20");
        assert_eq!(english.show(&query), "a|20");
    }
    let extremes = "SELECT (SELECT doc->>'w' FROM docs ORDER BY 1 LIMIT 1 OFFSET 20), min(doc->>'w'), max(doc->>'w') FROM docs";
    assert_eq!([bytewise.show(extremes), english.show(extremes)], ["D|B|c", "B|a|D"]);
}

#[test]
fn aggregates_are_worked_out_on_replicas_and_equal_a_plain_tables() {
    let cluster = Cluster::start(4);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs')");
    a.run("CREATE TABLE plain AS SELECT ring.new_id() AS id, jsonb_strip_nulls(jsonb_build_object(
               'n', n, 'g', nullif(n % 4, 0), 'x', n * 1.25, 's', md5(n::text))) AS doc FROM generate_series(1, 3000) n");
    a.run("INSERT INTO docs (doc) SELECT doc FROM plain");
    let queries = [
        "SELECT count(*) FROM {}",
        "SELECT count(id) FROM {} WHERE doc->>'g' NOT IN ('1', '2') AND (doc->>'s' ILIKE 'C%') IS NOT TRUE",
        "SELECT count(*), count(doc->'g'), sum((doc->>'n')::int), avg((doc->>'n')::bigint) FROM {} WHERE doc ? 's'",
        "SELECT count(*), sum((doc->>'n')::int), avg((doc->>'x')::float8) FROM {} WHERE doc ? 'none'",
        "SELECT doc->'g', min(doc->>'s'), max((doc->'x')::numeric), avg((doc->>'x')::float8) FROM {} GROUP BY 1 ORDER BY 1",
        "SELECT upper(doc->>'g'), sum((doc->>'x')::numeric) / count(*) FROM {} WHERE (doc->>'n')::int > 7 AND doc ? 'g'
         GROUP BY doc->>'g', doc ? 's' HAVING count(*) > 748 ORDER BY 1",
        "SELECT count(*) FROM (SELECT doc->>'s' FROM {} GROUP BY 1) AS groups",
    ];
    for own_writes in [
        "",
        "UPDATE {} SET doc['n'] = '0' WHERE doc->>'s' LIKE 'a%'; DELETE FROM {} WHERE doc->>'s' LIKE 'b%'",
    ] {
        a.run("BEGIN; SET LOCAL work_mem = '64kB'");
        for table in ["docs", "plain"] {
            a.run(&own_writes.replace("{}", table));
        }
        for query in queries {
            let [of_docs, of_plain] = ["docs", "plain"].map(|table| query.replace("{}", table));
            assert!(
                a.show(&format!("EXPLAIN {of_docs}")).contains("Aggregation: on replicas"),
                "{query}"
            );
            assert_eq!(a.show(&of_docs), a.show(&of_plain), "{query}");
        }
        a.run("COMMIT");
    }
    // Which row throws first is up to the ids, and one that begins with ten digits would overflow.
    a.refuses(
        "SELECT sum((doc->>'s')::int) FROM docs WHERE doc->>'s' LIKE 'c%'",
        "22P02",
        "integer",
    );
}

#[test]
fn the_latest_of_a_partition_reads_only_its_replicas_and_a_few_index_entries() {
    let cluster = Cluster::start(3);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('events', replicas => 1, partition_by => '{device}')");
    a.run("INSERT INTO events (doc) SELECT jsonb_build_object('device', n % 20, 'at', n) FROM generate_series(1, 30000) n");
    a.run("SELECT ring.create_index('events', 'latest', $$((doc->>'device'), ((doc->>'at')::int) DESC)$$)");
    a.comes_to_show("SELECT state FROM ring.jobs WHERE kind <> 'join'", "done");
    let device: i32 = a
        .show("SELECT doc->'device' FROM events WHERE ring.replicas('events', id) = '{a}' LIMIT 1")
        .parse()
        .unwrap();
    cluster.kill("b");
    cluster.kill("c");

    let latest = format!(
        "SELECT doc->'at' FROM events WHERE doc->>'device' = '{device}' ORDER BY (doc->>'at')::int DESC LIMIT 3"
    );
    assert!(a.show(&format!("EXPLAIN {latest}")).contains("Replica Limit: 3 by"));
    let last = (29981..=30000).find(|n| n % 20 == device).unwrap();
    let read = entries_read(&mut a, |a| {
        assert_eq!(a.show(&latest), format!("{last}, {}, {}", last - 20, last - 40));
    });
    assert!(read <= 20, "{read} entries were read, of the partition's 1500");
}

#[test]
fn a_limit_that_falls_short_reads_on() {
    let (_cluster, mut a) = without_local_plans();
    a.run("CREATE TABLE plain AS SELECT jsonb_strip_nulls(jsonb_build_object('n', n, 'v', nullif(n / 3, 5))) AS doc FROM generate_series(1, 2000) n");
    a.run("INSERT INTO docs (doc) SELECT doc FROM plain");
    // Replicas cannot know of these deletes, nor evaluate the remainder.
    a.run("BEGIN; DELETE FROM docs WHERE (doc->>'n')::int < 10; DELETE FROM plain WHERE (doc->>'n')::int < 10");
    for filter in ["true", "(doc->>'n')::int % 7 = 0", "(doc->>'n')::int % 900 = 0"] {
        for order in [
            "(doc->>'v')::int",
            "(doc->>'v')::int DESC",
            "doc->>'v' DESC NULLS LAST",
            "doc->'v' NULLS FIRST",
        ] {
            let query = |table| {
                format!(
                    "SELECT doc FROM {table} WHERE {filter} ORDER BY {order}, doc->'n' LIMIT 4 OFFSET 1"
                )
            };
            assert!(a.show(&format!("EXPLAIN {}", query("docs"))).contains("Replica Limit: 5 by"));
            assert_eq!(a.show(&query("docs")), a.show(&query("plain")), "{filter}, {order}");
        }
    }
}

#[test]
fn groups_that_postgres_rewrites_and_volatile_filters_still_give_right_results() {
    let (_cluster, mut a) = without_local_plans();
    a.run("CREATE TABLE plain AS SELECT jsonb_build_object('a', 'v' || n % 3, 'n', n) AS doc FROM generate_series(1, 200) n");
    a.run("INSERT INTO docs (doc) SELECT doc FROM plain");
    for query in [
        "SELECT upper((doc->>'a')::varchar), count(*) FROM {} GROUP BY (doc->>'a')::varchar ORDER BY 1",
        "SELECT (doc->>'a')::varchar FROM {} GROUP BY 1 HAVING count(*) > 67 OR (doc->>'a')::varchar = 'v0'",
        "SELECT NOT (doc->>'a' = 'v0'), count(*) FROM {} GROUP BY doc->>'a' = 'v0' ORDER BY 1",
        "SELECT true FROM {} WHERE (SELECT random() < 0.5 WHERE doc IS NOT NULL) ORDER BY (doc->>'n')::int LIMIT 10",
    ] {
        assert_eq!(
            a.show(&query.replace("{}", "docs")),
            a.show(&query.replace("{}", "plain")),
            "{query}"
        );
    }
}

#[test]
fn the_first_few_by_an_index_are_not_costed_as_a_full_scan() {
    let (_cluster, mut a) = without_local_plans();
    a.run(
        "INSERT INTO docs (doc) SELECT jsonb_build_object('n', n) FROM generate_series(1, 100) n",
    );
    a.run("SELECT ring.create_index('docs', 'by_n', $$(((doc->>'n')::int))$$)");
    a.comes_to_show("SELECT state FROM ring.jobs", "done");
    a.run("UPDATE pg_class SET reltuples = 1e8 WHERE oid = 'docs'::regclass");
    let jit_above: f64 = a.show("SHOW jit_above_cost").parse().unwrap();
    let mut is_compiled = |settings: &str, query: &str| {
        let plan = a.show(&format!("{settings}; EXPLAIN (FORMAT JSON) {query}"));
        let plan: serde_json::Value = plan.parse().unwrap();
        plan[0]["Plan"]["Total Cost"].as_f64().unwrap() > jit_above
    };
    let all = "SELECT doc FROM docs ORDER BY (doc->>'n')::int DESC";
    assert!(is_compiled("", all));
    for settings in ["", "SET ring.allow_full_scan = off"] {
        assert!(!is_compiled(settings, &format!("{all} LIMIT 10")), "{settings}");
    }
}

mod long {
    use super::*;

    #[test]
    fn work_on_large_documents_is_split_into_requests_that_end_in_time() {
        // A request must get no more time than in a release.
        let cluster = Cluster::builder(2).timers(pgrx_tests::Timer::Patience, 1.0).start();
        let mut a = cluster.client("a");
        a.run("SELECT ring.create_collection('docs', replicas => 1, partition_by => '{p}')");
        // One slot of the other node holds half, so that aggregating even that alone is too much.
        a.run("INSERT INTO docs (doc) SELECT jsonb_build_object('p', p) FROM generate_series(1, 40) p");
        let far =
            a.show("SELECT doc->'p' FROM docs WHERE ring.replicas('docs', id) = '{b}' LIMIT 1");
        a.run("DELETE FROM docs");
        a.run(&format!(
            "INSERT INTO docs (doc)
             SELECT jsonb_build_object('p', CASE WHEN n % 2 = 0 THEN {far} ELSE 100 + n END,
                                       'o', jsonb_build_object('n', n, 's', repeat('x', 1000000) || n % 10))
             FROM generate_series(1, 40) n"
        ));
        let slow = "doc->'o'->>'s' LIKE '%y%' OR ".repeat(20) + "doc->'o'->>'s' LIKE '%4'";
        let n = "(doc->'o'->>'n')::int";
        let check = |a: &mut Client| {
            a.run("SET ring.timeout = '2s'");
            let top = format!("SELECT {n} FROM docs WHERE {slow} ORDER BY 1 DESC LIMIT 2");
            assert_eq!(a.in_time(&top).unwrap(), "34, 24");
            let sum = format!("SELECT count(*), sum({n}) FROM docs WHERE {n} > 0 AND ({slow})");
            assert_eq!(a.in_time(&sum).unwrap(), "4|76");
        };
        check(&mut a);
        a.run(&format!(
            "RESET ring.timeout; SELECT ring.create_index('docs', 'by_n', $$(({n}))$$)"
        ));
        a.comes_to_show("SELECT state FROM ring.jobs WHERE kind <> 'join'", "done");
        check(&mut a);
    }
}
