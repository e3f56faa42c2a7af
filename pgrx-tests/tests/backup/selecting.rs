//! A dump of some tables or schemas has just the documents that were asked for, or it fails.

use std::path::Path;

use pgrx_tests::tending::{start, untended};
use pgrx_tests::{Cluster, Sql, newer_programs, outcome, staged_programs};

use crate::support::assert_complains;

/// The word in each table's one row.
const WORDS: [&str; 3] = ["in-docs", "in-secrets", "in-plain"];
const NO_DOCUMENTS: &str = r#"collection "public.docs" without its documents"#;
const LEAK: &str = r#"the documents of collection "vault.secrets", which"#;

/// Options, and the words that the dump then has, or the complaint.
type Case = (&'static str, Result<&'static str, &'static str>);

const CASES: &[Case] = &[
    ("--quote-all-identifiers", Ok("in-docs in-secrets in-plain")),
    ("-a", Ok("in-docs in-secrets in-plain")),
    ("-e pg_ring", Ok("in-docs in-secrets in-plain")),
    ("-T other.plain", Ok("in-docs in-secrets")),
    ("-N other", Ok("in-docs in-secrets")),
    ("--exclude-table-data=other.plain", Ok("in-docs in-secrets")),
    ("-t ring.dump", Ok("in-docs in-secrets")),
    ("-t docs -t vault.* -t ring.dump", Ok("in-docs in-secrets")),
    ("-n public -n vault -n ring", Ok("in-docs in-secrets")),
    ("-t other.plain", Ok("in-plain")),
    ("-n other", Ok("in-plain")),
    ("--exclude-table-data=ring.dump", Ok("in-plain")),
    ("-s -t docs", Ok("")),
    ("-s -T docs", Ok("")),
    ("-t docs --include-foreign-data=pg_ring", Ok("in-docs")),
    ("-t docs --include-foreign-data=pg_ring --inserts", Ok("in-docs")),
    ("-N vault -T ring.dump --include-foreign-data=pg_ring", Ok("in-docs in-plain")),
    ("-t docs", Err(NO_DOCUMENTS)),
    ("-a -t docs", Err(NO_DOCUMENTS)),
    ("-t docs --include-foreign-data=elsewhere", Err(NO_DOCUMENTS)),
    ("-n public", Err(NO_DOCUMENTS)),
    ("-n public -j2 -Fd -f first", Err(NO_DOCUMENTS)),
    ("-N ring", Err(NO_DOCUMENTS)),
    ("-T ring.*", Err(NO_DOCUMENTS)),
    ("-e plpgsql", Err(NO_DOCUMENTS)),
    ("-T vault.secrets", Err(LEAK)),
    ("-a -T vault.secrets", Err(LEAK)),
    ("-T vault.secrets -j2 -Fd -f second", Err(LEAK)),
    ("-N vault", Err(LEAK)),
    ("--exclude-table-data=vault.s*", Err(LEAK)),
    ("-t *.* --exclude-table-data=vault.secrets", Err(LEAK)),
    ("-n public -e pg_ring", Err(LEAK)),
    ("-t docs -t ring.dump", Err(LEAK)),
    ("-t ring.dump -T vault.secrets", Err(LEAK)),
    ("--include-foreign-data=pg_ring", Err("twice")),
];

fn node_with_three_tables() -> Cluster {
    let cluster = start(untended(1), &["docs"]);
    let mut a = cluster.client("a");
    a.run("CREATE SCHEMA vault; CREATE SCHEMA other");
    a.run("SELECT ring.create_collection('vault.secrets')");
    a.run(
        r#"INSERT INTO docs (doc) VALUES ('{"is": "in-docs"}');
           INSERT INTO vault.secrets (doc) VALUES ('{"is": "in-secrets"}');
           CREATE TABLE other.plain AS SELECT 'in-plain' AS word;
           CREATE FOREIGN DATA WRAPPER elsewhere;
           CREATE SERVER elsewhere FOREIGN DATA WRAPPER elsewhere"#,
    );
    cluster
}

fn check(cluster: &Cluster, programs: &Path, cases: &[Case]) {
    let program = programs.join("pg_dump");
    for (options, expected) in cases {
        println!("pg_dump {options}");
        let mut command = cluster.server("a").tool(program.to_str().unwrap());
        // Nothing may depend on the name that it gives.
        command.env("PGAPPNAME", "nightly").arg("--no-sync").args(options.split(' '));
        let words = outcome(&mut command)
            .map(|dump| Vec::from_iter(WORDS.into_iter().filter(|it| dump.contains(it))).join(" "));
        match expected {
            Ok(expected) => assert_eq!(words.as_deref(), Ok(*expected)),
            Err(complaint) => assert_complains(words, &[complaint, "Dump the whole database"]),
        }
    }
}

#[test]
fn options_that_choose_tables_lose_no_documents_and_bring_in_none_that_they_leave_out() {
    check(&node_with_three_tables(), &staged_programs(), CASES);
}

mod long {
    use super::*;

    #[test]
    fn the_same_holds_for_the_pg_dump_of_a_later_major_version() {
        let further: &[Case] = &[
            ("--table-and-children=docs", Err(NO_DOCUMENTS)),
            ("--exclude-table-and-children=vault.secrets", Err(LEAK)),
            ("--exclude-table-data-and-children=vault.secrets", Err(LEAK)),
        ];
        check(&node_with_three_tables(), &newer_programs(), &[CASES, further].concat());
    }
}
