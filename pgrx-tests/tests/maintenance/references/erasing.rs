//! A `DELETE` on the log leaves nothing of what was swept.

use pgrx_tests::{Cluster, Sql, eventually};

use super::{DOCS, SWEEP, UNDO, delete_user, node, put_docs, refer};
use crate::support::{everywhere, start, tally, untended};

const ERASE: &str = "DELETE FROM ring.sweep_log";
const LOG: &str = "SELECT number(id) FROM ring.sweep_log ORDER BY 1";

/// How many rows of all nodes' own tables, hidden ones included, have this word in a document.
fn copies_with(cluster: &Cluster, word: &str) -> i64 {
    let heaps = "SELECT string_agg('SELECT doc FROM ring_store.' || tablename, ' UNION ALL ')
                 FROM pg_tables WHERE schemaname = 'ring_store' AND tablename LIKE 'copies%'";
    let count = |mut node: pgrx_tests::Session| {
        let all = node.show(heaps);
        node.value::<i64>(&format!(
            "SELECT count(*) FROM ({all}) AS its WHERE doc::text ~ '{word}'"
        ))
    };
    everywhere(cluster).map(count).sum()
}

#[test]
fn what_is_deleted_from_the_log_is_gone_from_every_replica_when_the_commit_returns() {
    let cluster = start(untended(3), &["docs", "users, key => '{k}'"]);
    let mut a = cluster.session("a");
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    refer(&mut a, "'docs', 'editor', 'users', 'unset'");
    a.at("all").run(r#"INSERT INTO users (doc) VALUES ('{"k": "zoe"}'), ('{"k": "max"}')"#);
    put_docs(&mut a, &[r#"{"owner": "zoe"}"#, r#"{"editor": "zoe"}"#, r#"{"owner": "max"}"#]);
    a.run("DELETE FROM users");
    tally(&mut a, SWEEP, 3);
    // Two entries and one swept document, on each node.
    eventually("every replica has what the sweep wrote", || copies_with(&cluster, "zoe") == 9);

    let erase = format!("{ERASE} WHERE 'zoe' = ANY (targets)");
    cluster.refuse("a", "c");
    // A commit that finds out only as it sends would end in doubt.
    a.comes_to_show("SELECT error IS NOT NULL FROM ring.nodes WHERE name = 'c'", "t");
    a.at("one").refuses(&erase, "53000", r#""c""#);
    cluster.heal();
    cluster.await_contact(&["a", "b", "c"]);
    assert_eq!(a.execute(&erase, &[]).unwrap(), 2);
    assert_eq!(copies_with(&cluster, "zoe"), 0);
    assert_eq!(cluster.session("c").show(LOG), "3");
    assert_eq!(a.show(UNDO), "1");
    assert_eq!(a.show(DOCS), r#"2|{}, 3|{"owner": "max"}"#);
}

#[test]
fn erasing_needs_delete_on_the_collection_follows_its_transaction_and_spares_live_documents() {
    let (_cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    put_docs(&mut a, &[r#"{"owner": 1}"#; 3]);
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 3);

    a.run("CREATE ROLE stranger; CREATE ROLE reader; CREATE ROLE eraser");
    a.run("GRANT SELECT ON docs TO reader; GRANT SELECT, DELETE ON docs TO eraser");
    a.run(&format!("SET ROLE stranger; {ERASE}"));
    a.refuses(&format!("SET ROLE reader; {ERASE}"), "42501", "docs");
    let erased = format!("BEGIN; SET ROLE eraser; {ERASE}; RESET ROLE; {LOG}; {UNDO}; ROLLBACK");
    assert_eq!(a.show(&erased), "0");
    a.run("RESET ROLE");
    assert_eq!(a.show(LOG), "1, 2, 3");

    a.run("SELECT ring.put('docs', u(1), '{}')");
    a.run(&format!("SELECT ring.undo_sweep('docs', '-infinity', u(2)); {ERASE}"));
    assert_eq!(a.show(&format!("{LOG}; {UNDO}")), "0");
    assert_eq!(a.show(DOCS), r#"1|{}, 2|{"owner": 1}"#);
}
