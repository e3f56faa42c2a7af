//! A migration rewrites each document once, as the user who started it, and harms no other write.

use pgrx_tests::{Cluster, Session, Sql};
use serde_json::json;

use crate::support::{
    assert_on_each_node, await_finding, await_on_each_node, await_sync, begin_tending,
    migration_report, start, untended,
};

const DOUBLE: &str = "jsonb_set(doc, '{n}', to_jsonb((doc->>'n')::int * 2))";
/// For each factor by which `n` has grown, how many documents have it.
const FACTORS: &str =
    "SELECT (doc->>'n')::int / number(id), count(*) FROM docs GROUP BY 1 ORDER BY 1";
const AT_GATE: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
const WORKERS: &str =
    "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_ring migration'";

/// Documents 1 to 300, each with its number as `n`.
fn numbered(nodes: usize) -> (Cluster, Session) {
    let cluster = start(untended(nodes), &["docs"]);
    let mut a = cluster.session("a");
    a.run(
        "INSERT INTO docs (id, doc) SELECT u(n), jsonb_build_object('n', n) FROM generate_series(1, 300) AS n",
    );
    await_sync(&mut a);
    (cluster, a)
}

fn call(expression: &str, more: &str) -> String {
    format!("SELECT ring.migrate('docs', $sql${expression}$sql${more})")
}

/// Returns the job's `kind|state|done|total|errors`.
#[track_caller]
fn finish(session: &mut Session, job: &str) -> String {
    let is_done = session.show(&format!("SELECT ring.await_job({job}, '1 minute')")) == "t";
    let report = migration_report(session, job, "kind, state, done, total, errors");
    assert_eq!(is_done, report.contains("|done|") && report.ends_with("|0"), "{report}");
    report
}

#[track_caller]
fn await_detail(session: &mut Session, job: &str, words: &str) {
    let detail = format!("CASE WHEN strpos(detail, '{words}') > 0 THEN 'found' ELSE detail END");
    session.comes_to_show(&format!("SELECT {detail} FROM ring.jobs WHERE id = {job}"), "found");
}

/// Starts doubling `n`, and returns the call and the job once that waits at the 150th document.
/// `DELETE FROM gate` lets it go on.
fn double_up_to_a_gate(session: &mut Session) -> (String, String) {
    session.run(
        "CREATE TABLE gate AS SELECT id FROM docs ORDER BY ring.token('docs', id) OFFSET 149 LIMIT 1;
         CREATE FUNCTION passes(document uuid) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
             WHILE EXISTS (SELECT FROM gate WHERE id = document) LOOP PERFORM pg_sleep(0.05); END LOOP;
             RETURN true;
         END $$",
    );
    let call = call(DOUBLE, ", filter => 'passes(id)'");
    let job = session.show(&call);
    session.comes_to_show(AT_GATE, "1");
    (call, job)
}

#[test]
fn a_dry_run_counts_what_the_migration_then_does_once() {
    let (_cluster, mut a) = numbered(1);
    a.run(r#"UPDATE docs SET doc = '{"n": "text"}' WHERE id = u(7); UPDATE docs SET doc = '{}' WHERE id = u(8)"#);
    a.run("UPDATE docs SET expires_at = '2999-01-01' WHERE id = u(1); DELETE FROM docs WHERE id = u(2)");
    a.run("CREATE TABLE before AS TABLE docs");
    let changed = "SELECT count(*), count(*) FILTER (WHERE doc->'n' = to_jsonb(2 * number(id))), count(expires_at)
                   FROM (TABLE docs EXCEPT TABLE before) AS changed";
    let expression = format!("CASE WHEN id = u(9) THEN '[]' ELSE {DOUBLE} END");
    let filter = ", filter => 'number(id) <= 100'";

    let dry = a.show(&call(&expression, &format!("{filter}, dry_run => true")));
    assert_eq!(finish(&mut a, &dry), "dry run|failed|299|299|3");
    await_detail(&mut a, &dry, "would change 96 documents; first error");
    assert_eq!(a.show(changed), "0|0|0");

    let job = a.show(&call(&expression, filter));
    assert_eq!(finish(&mut a, &job), "migration|failed|299|299|3");
    assert_eq!(a.show(changed), "96|96|1");

    // The same call tries the documents that failed, and changes no other again.
    a.run(r#"UPDATE docs SET doc = '{"n": 8}' WHERE id = u(8); UPDATE before SET doc = '{"n": 8}' WHERE id = u(8)"#);
    assert_eq!(a.show(&call(&expression, filter)), job);
    assert_eq!(finish(&mut a, &job), "migration|failed|299|299|2");
    let later = a.show(&call("doc", ""));
    assert_eq!(finish(&mut a, &later), "migration|done|299|299|0");
    assert_eq!(a.show(&call("doc", "")), later);
    assert_eq!(a.show(&call(&expression, filter)), job);
    assert_eq!(finish(&mut a, &job), "migration|failed|299|299|2");
    assert_eq!(a.show(changed), "97|97|1");

    let anew = a.show(&call(&expression, &format!("{filter}, again => true")));
    finish(&mut a, &anew);
    assert_eq!(a.show("SELECT ring.get('docs', u(1)), ring.get('docs', u(2))"), r#"{"n": 4}|null"#);
}

#[test]
fn a_migration_shows_its_progress_stops_when_cancelled_and_goes_on_when_called_again() {
    let (_cluster, mut a) = numbered(1);
    let (double, job) = double_up_to_a_gate(&mut a);
    let progress = "state, done BETWEEN 1 AND 149, total > done";
    assert_eq!(migration_report(&mut a, &job, progress), "running|t|t");
    assert_eq!(a.show(&format!("SELECT ring.await_job({job}, '0')")), "f");
    a.refuses(&call("doc", ""), "55006", "ring.cancel_job");

    let cancel = format!("SELECT ring.cancel_job({job})");
    assert_eq!(a.show(&cancel), "t");
    a.comes_to_show(WORKERS, "0");
    a.run("DELETE FROM gate");
    assert_eq!(migration_report(&mut a, &job, progress), "cancelled|t|t");
    assert_eq!(a.show(&cancel), "f");
    let done: i64 = migration_report(&mut a, &job, "done").parse().unwrap();
    assert_eq!(a.show(FACTORS), format!("1|{}, 2|{done}", 300 - done));

    assert_eq!(a.show(&double), job);
    assert_eq!(finish(&mut a, &job), "migration|done|300|300|0");
    assert_eq!(a.show(FACTORS), "2|300");
}

#[test]
fn a_migration_leaves_writes_made_while_it_holds_a_page_and_ends_with_its_collection() {
    let (_cluster, mut a) = numbered(1);
    let (_, job) = double_up_to_a_gate(&mut a);
    // It has read the gate's document, and is yet to write it.
    a.run(r#"SELECT ring.patch('docs', id, '{"n": 0}') FROM gate"#);
    a.run("DELETE FROM gate");
    finish(&mut a, &job);
    assert_eq!(a.show(FACTORS), "0|1, 2|299");

    a.run("INSERT INTO gate SELECT id FROM docs");
    a.run(&call(r#"doc || '{"old": true}'"#, ", filter => 'passes(id)'"));
    a.comes_to_show(AT_GATE, "1");
    a.run("SELECT ring.drop_collection('docs')");
    a.comes_to_show(WORKERS, "0");
    assert_eq!(a.show("SELECT * FROM ring.jobs WHERE kind <> 'join'"), "");
}

#[test]
fn a_migration_that_is_killed_between_a_page_and_its_progress_doubles_nothing_twice() {
    let (cluster, mut a) = numbered(3);
    let (_, job) = double_up_to_a_gate(&mut a);
    let mut blocker = cluster.session("a");
    blocker.run("BEGIN; SELECT FROM ring_store.migrations FOR UPDATE");
    let gate = a.show("DELETE FROM gate RETURNING id");
    let mut b = cluster.session("b");
    b.comes_to_show(
        &format!("SELECT (doc->>'n')::int / number(id) FROM docs WHERE id = '{gate}'"),
        "2",
    );

    cluster.kill("a");
    await_finding(&mut b, "jobs", &format!(r#"migration {job} waits for node "a""#), "Start");
    cluster.start_node("a");
    assert_eq!(finish(&mut b, &job), "migration|done|300|300|0");
    assert_on_each_node(&cluster, FACTORS, "2|300");
}

#[test]
fn writes_that_have_not_reached_a_migration_survive_it() {
    let (cluster, mut a) = numbered(3);
    let mut c = cluster.session("c");
    cluster.isolate("c");
    c.at("one").patch(1, json!({"n": 1000})).unwrap();
    c.patch(2, json!({"early": true})).unwrap();
    c.delete(3).unwrap();
    c.put(4, json!({"anew": true})).unwrap();
    for id in [1, 2] {
        a.patch(id, json!({"later": true})).unwrap();
    }
    let job = a.show(&call(DOUBLE, ""));
    finish(&mut a, &job);
    assert_eq!(a.show(FACTORS), "2|300");

    cluster.lose_held_traffic();
    cluster.heal();
    begin_tending(&cluster);
    await_on_each_node(
        &cluster,
        "SELECT doc FROM ring.local('docs') WHERE id <= u(5) AND NOT deleted ORDER BY id",
        r#"{"n": 1000, "later": true}, {"n": 4, "early": true, "later": true}, {"anew": true}, {"n": 10}"#,
    );
}

#[test]
fn a_bad_migration_is_refused_and_none_changes_a_key() {
    let (_cluster, mut a) = numbered(1);
    for (expression, more, sqlstate, cause) in [
        ("doc ||", "", "42601", "syntax"),
        ("nothing", "", "42703", "nothing"),
        ("1", "", "42846", "jsonb"),
        ("doc", ", filter => 'doc'", "42804", "boolean"),
        ("doc", ", dry_run => NULL", "22023", "dry_run"),
    ] {
        a.refuses(&call(expression, more), sqlstate, cause);
    }
    a.refuses("SELECT ring.migrate('docs', NULL)", "22023", "expression");
    a.refuses("SELECT ring.cancel_job(12345)", "22023", "12345");
    a.refuses(&format!("BEGIN; {}", call(DOUBLE, "")), "25001", "transaction block");
    a.run("ROLLBACK");
    assert_eq!(a.show("SELECT count(*) FROM ring.jobs WHERE kind <> 'join'"), "0");

    a.run("SELECT ring.create_collection('keyed', key => '{k}')");
    a.run(r#"INSERT INTO keyed (doc) VALUES ('{"k": 1}'), ('{"k": 2}')"#);
    let job = a.show(r#"SELECT ring.migrate('keyed', $$'{"k": 1, "new": true}'$$)"#);
    assert_eq!(finish(&mut a, &job), "migration|failed|2|2|1");
    assert_eq!(
        a.show("SELECT doc FROM keyed ORDER BY doc->'k'"),
        r#"{"k": 1, "new": true}, {"k": 2}"#
    );
}

#[test]
fn a_migration_has_its_callers_rights_and_can_neither_write_nor_change_role() {
    let cluster = start(untended(1), &["theirs"]);
    let mut a = cluster.session("a");
    a.run(
        "CREATE ROLE app; CREATE ROLE other; GRANT CREATE ON SCHEMA public TO app;
         GRANT ALL ON theirs TO app; CREATE TABLE private (n int); SET ROLE app",
    );
    a.refuses("SELECT ring.migrate('theirs', 'doc')", "42501", "theirs");
    a.run("SELECT ring.create_collection('docs')");
    a.run(
        "SELECT ring.put('docs', u(1), '{}'); CREATE TABLE notes (n int);
         CREATE FUNCTION note() RETURNS int LANGUAGE sql AS 'INSERT INTO notes VALUES (1) RETURNING n'",
    );

    let job = a.show(&call("jsonb_build_object('by', current_user, 'in', session_user)", ""));
    finish(&mut a, &job);
    for (value, refusal) in [
        ("(SELECT count(*) FROM private)", "permission denied"),
        ("note()", "read-only"),
        ("ring.put('docs', u(2), '{}')", "read-only"),
        ("set_config('transaction_read_only', 'off', true) || note()", "read-write"),
        ("set_config('role', 'none', true)", "cannot set parameter"),
        ("set_config('session_authorization', 'postgres', true)", "cannot set parameter"),
    ] {
        let job = a.show(&call(&format!("jsonb_build_object('got', {value})"), ""));
        await_detail(&mut a, &job, refusal);
        let cancel = format!("SELECT ring.cancel_job({job})");
        a.run("SET ROLE other");
        assert_eq!(a.show("SELECT count(*) FROM ring.jobs WHERE kind <> 'join'"), "0");
        a.refuses(&cancel, "42501", "docs");
        a.run("SET ROLE app");
        a.run(&cancel);
    }
    assert_eq!(a.show("SELECT doc FROM docs; TABLE notes"), r#"{"by": "app", "in": "app"}"#);
}

#[test]
fn a_replica_that_missed_a_migration_is_not_in_sync_until_it_is_repaired() {
    let (cluster, mut a) = numbered(3);
    cluster.kill("c");
    let job = a.show(&call(DOUBLE, ""));
    finish(&mut a, &job);
    cluster.start_node("c");
    cluster.await_contact(&["a", "b", "c"]);
    assert_eq!(a.show("SELECT ring.await_sync('1 second')"), "f");

    begin_tending(&cluster);
    await_sync(&mut a);
    assert_on_each_node(
        &cluster,
        &FACTORS.replace("FROM docs", "FROM ring.local('docs')"),
        "2|300",
    );
}

#[test]
fn a_page_that_outlasts_a_purge_is_written_and_revives_nothing() {
    let (_cluster, mut a) = numbered(3);
    let (_, job) = double_up_to_a_gate(&mut a);
    a.run("DELETE FROM docs WHERE id IN (TABLE gate)");
    crate::support::tally(&mut a, "ring.purge('docs')", 1);
    a.run("DELETE FROM gate");
    finish(&mut a, &job);
    assert_eq!(a.show(FACTORS), "2|299");
}

#[test]
fn a_migration_that_never_ends_holds_up_no_other() {
    let (_cluster, mut a) = numbered(1);
    double_up_to_a_gate(&mut a);
    a.run("SELECT ring.create_collection('other'); CREATE SEQUENCE counter");
    a.run("SELECT ring.put('other', '{}')");
    let job =
        a.show("SELECT ring.migrate('other', $$jsonb_build_object('n', nextval('counter'))$$)");
    assert_eq!(finish(&mut a, &job), "migration|failed|1|1|1");
}
