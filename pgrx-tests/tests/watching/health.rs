//! Each check of `ring.health` reports its trouble, and clears once that is over.
//!
//! `readiness` has `this_node` and `placement`. The suite `maintenance` has `nodes`, `outbox`, `repair`,
//! `horizon`, `purge` and `sweep`.

use pgrx_tests::tending::{
    await_finding, await_good_health, configure_node, copies_table, start, tended, untended,
};
use pgrx_tests::{Clock, Cluster, Session, Sql, eventually};

use crate::manual;
use crate::metrics::sample;

const FAILING: &str = "SELECT name FROM ring.health WHERE ok IS NOT TRUE";

#[test]
fn the_checks_are_those_of_the_manual_and_all_pass_on_a_new_node() {
    let cluster = Cluster::builder(1).unjoined().start();
    let mut a = cluster.session("a");
    await_good_health(&mut a);
    let passing = a.show("SELECT name FROM ring.health WHERE ok");
    assert_eq!(passing, manual::names_under("Health").join(", "));
}

#[test]
fn a_wrong_clock_is_named_and_its_node_is_not_ready() {
    let cluster = start(untended(3).fake_clocks(), &[]);
    let (mut a, mut c) = (cluster.session("a"), cluster.session("c"));
    cluster.set_clock("c", Clock::OffsetSeconds(600));
    await_finding(&mut a, "clocks", r#"the clock of node "c""#, "Correct it");
    await_finding(&mut c, "this_node", "its clock", "Correct it");
    assert_eq!(c.show("SELECT ring.ready()"), "f");
    eventually_at_least(&mut c, "pg_ring_clock_offset_seconds", 500.0);

    cluster.set_clock("c", Clock::Real);
    await_good_health(&mut a);
    await_good_health(&mut c);
}

#[test]
fn of_two_clocks_that_disagree_both_are_named() {
    let cluster = start(untended(2).fake_clocks(), &[]);
    let mut a = cluster.session("a");
    cluster.set_clock("b", Clock::OffsetSeconds(600));
    for node in ["a", "b"] {
        await_finding(&mut a, "clocks", &format!(r#"the clock of node "{node}""#), "Correct it");
    }
    cluster.set_clock("b", Clock::Real);
    await_good_health(&mut a);
}

#[test]
fn a_backlog_is_named_once_it_is_old_and_keeps_its_age_through_a_restart() {
    let cluster = start(untended(2).fake_clocks(), &["docs"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    cluster.refuse("a", "b");
    a.at("one").run("SELECT ring.put('docs', '{}') FROM generate_series(1, 3)");
    let young = "SELECT ok, detail ~ 'has been owed' FROM ring.health WHERE name = 'backlog'";
    b.comes_to_show(young, "t|t");

    cluster.stop("a");
    cluster.names().iter().for_each(|name| cluster.set_clock(name, Clock::OffsetSeconds(600)));
    cluster.start_node("a");
    let owed = r#"node "a" owes node "b" 3 writes, the oldest for 6"#;
    await_finding(&mut b, "backlog", owed, "ring.nodes");
    let mut a = cluster.session("a");
    assert_eq!(sample(&mut a, r#"pg_ring_backlog_writes{node="b"}"#), Some(3.0));
    eventually_at_least(&mut a, r#"pg_ring_backlog_age_seconds{node="b"}"#, 600.0);

    cluster.heal();
    await_good_health(&mut b);
}

#[test]
fn the_lag_of_the_watermark_and_the_age_of_the_last_repair_are_shown() {
    let cluster = start(tended(2).fake_clocks(), &["docs"]);
    let mut a = cluster.session("a");
    let detail = |check| format!("SELECT detail FROM ring.health WHERE name = '{check}'");
    a.comes_to_show(&detail("horizon"), "it has never moved, and nothing holds it back");
    assert_eq!(sample(&mut a, "pg_ring_horizon_age_seconds"), None);
    a.comes_to_show(&format!("SELECT ({}) ~ 'finished a pass in the last'", detail("repair")), "t");
    a.run("SELECT ring.delete('docs', u(1))");
    a.comes_to_show("SELECT count(*) FROM ring.local('docs')", "0");

    a.run("ALTER SYSTEM SET ring.maintenance_interval = '1d'");
    a.run("SELECT pg_reload_conf()");
    cluster.stop("b");
    cluster.set_clock("a", Clock::OffsetSeconds(6000));
    await_finding(&mut a, "horizon", r#"s behind: node "b" does not answer"#, "Start it");
    eventually_at_least(&mut a, "pg_ring_horizon_age_seconds", 6000.0);
    // A pass that was under way may end after any one jump.
    let mut hours = 2..;
    eventually("the last repair is an hour old", || {
        cluster.set_clock("a", Clock::OffsetSeconds(hours.next().unwrap() * 3600));
        sample(&mut a, "pg_ring_last_repair_age_seconds") >= Some(3600.0)
    });
}

#[track_caller]
fn eventually_at_least(session: &mut Session, series: &str, least: f64) {
    let what = format!("{series} is at least {least}");
    eventually(&what, || sample(session, series) >= Some(least));
}

#[test]
fn rows_that_an_index_throws_on_are_counted_and_not_quoted() {
    let cluster = start(untended(2), &["docs"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    let job = a.show("SELECT ring.create_index('docs', 'n', $$(((doc->>'n')::int))$$)");
    assert_eq!(a.show(&format!("SELECT ring.await_job({job})")), "t");
    let put = |doc| format!("SELECT ring.put('docs', u(n), '{doc}') FROM generate_series(1, 2) n");
    a.run(&put(r#"{"n": "private"}"#));
    let finding = r#"node "a" has 2 unindexed rows of collection "public.docs""#;
    await_finding(&mut b, "indexes", finding, "Correct those documents");
    assert_eq!(b.show("SELECT name FROM ring.health WHERE health::text ~ 'private'"), "");

    a.run(&put(r#"{"n": 1}"#));
    await_good_health(&mut b);
}

#[test]
fn a_build_that_an_old_transaction_holds_up_is_named_with_that_process() {
    let cluster = start(untended(1).fake_clocks(), &["docs"]);
    let (mut a, mut holder) = (cluster.session("a"), cluster.session("a"));
    let (copies, pid) = (copies_table(&mut a, "docs"), holder.show("SELECT pg_backend_pid()"));
    holder.run(&format!("BEGIN; LOCK {copies} IN ROW EXCLUSIVE MODE"));
    let job = a.show("SELECT ring.create_index('docs', 'by_a', '((doc->''a''))')");
    let waiting = "SELECT backend_type FROM pg_stat_activity JOIN pg_locks USING (pid)
                   WHERE locktype = 'virtualxid' AND waitstart IS NOT NULL";
    a.comes_to_show(waiting, "pg_ring index");
    await_good_health(&mut a);

    cluster.set_clock("a", Clock::OffsetSeconds(600));
    await_finding(&mut a, "jobs", &format!("s for processes [{pid}]"), "End their transactions");
    holder.run("COMMIT");
    assert_eq!(a.show(&format!("SELECT ring.await_job({job})")), "t");
    await_good_health(&mut a);
}

#[test]
fn an_index_that_cannot_be_built_is_named_until_it_is_built_or_no_longer_wanted() {
    let cluster = start(untended(1), &["docs"]);
    let mut a = cluster.session("a");
    for (index, remedy) in [
        ("built", "GRANT CREATE ON SCHEMA ring_store TO ring_owner"),
        ("cancelled", "SELECT ring.cancel_job(id) FROM ring.jobs WHERE state = 'running'"),
        ("dropped", "SELECT ring.drop_collection('docs')"),
    ] {
        a.run("REVOKE CREATE ON SCHEMA ring_store FROM ring_owner");
        a.run(&format!("SELECT ring.create_index('docs', '{index}', $$((doc->'{index}'))$$)"));
        await_finding(&mut a, "jobs", "permission denied", "ring.cancel_job");
        a.run(remedy);
        await_good_health(&mut a);
    }
}

#[test]
fn a_change_of_placement_that_waits_for_a_backlog_is_named() {
    let cluster = start(tended(3), &["docs, replicas => 2"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    // Opened before the server has its short timeout, so it stays patient.
    let changer = cluster.session("a");
    // The first member takes the GC watermark to be held after a few timeouts.
    configure_node(&mut a, "ring.timeout", "500ms");
    // Every node answers a, but b cannot deliver to c.
    cluster.refuse("b", "c");
    b.at("any").run("SELECT ring.put('docs', '{}') FROM generate_series(1, 50)");
    let change = changer.start("SELECT ring.alter_collection('docs', replicas => 3)");
    await_finding(&mut a, "placement", r#""b""#, "the backlog");
    cluster.heal();
    change.finish().1.unwrap();
    await_good_health(&mut a);
}

#[test]
fn a_first_member_that_rejoins_reports_no_failure_of_work_that_is_no_longer_its_own() {
    let cluster = start(tended(3), &["docs"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    for (from, to) in [("a", "b"), ("a", "c"), ("b", "a"), ("c", "a")] {
        cluster.refuse(from, to);
    }
    a.at("one").run("SELECT ring.delete('docs', u(1))");
    cluster.await_down("b", "a");
    b.run("SELECT ring.remove_node('a')");
    cluster.heal();
    await_finding(&mut a, "this_node", "it is fenced", "ring.join");
    await_good_health(&mut b);
    cluster.join("a", "b").unwrap();
    await_good_health(&mut b);
}

#[test]
fn a_job_that_finds_no_worker_slot_is_named() {
    // The link, the maintenance worker and PostgreSQL's launcher of logical replication leave one.
    let cluster = start(untended(1).setting("max_worker_processes", "4"), &["docs"]);
    let mut a = cluster.session("a");
    let endless = "SELECT ring.migrate('docs', 'doc', filter => 'pg_sleep(3600) IS NULL')";
    a.run("SELECT ring.put('docs', '{}')");
    let migration = a.show(endless);
    let sleeping = "SELECT backend_type FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    a.comes_to_show(sleeping, "pg_ring migration");

    let index = a.show("SELECT ring.create_index('docs', 'by_a', '((doc->''a''))')");
    await_finding(&mut a, "workers", "no worker slot free for a job", "max_worker_processes");
    a.run(&format!("SELECT ring.cancel_job({migration})"));
    assert_eq!(a.show(&format!("SELECT ring.await_job({index})")), "t");
    await_good_health(&mut a);

    let mut holder = cluster.session("a");
    holder.run(&format!("BEGIN; LOCK {} IN ROW EXCLUSIVE MODE", copies_table(&mut a, "docs")));
    a.run("SELECT ring.create_index('docs', 'by_doc', 'USING gin (doc)')");
    a.comes_to_show(
        "SELECT phase FROM pg_stat_progress_create_index",
        "waiting for writers before build",
    );
    a.run("SELECT ring.migrate('docs', 'doc')");
    await_finding(&mut a, "workers", "no worker slot free for a job", "max_worker_processes");
    await_finding(&mut a, "jobs", "cannot go on", "ring.jobs");
    holder.run("COMMIT");
    await_good_health(&mut a);
}

#[test]
fn a_collection_whose_name_is_taken_on_one_node_is_named() {
    let cluster = start(untended(2), &[]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    b.run("CREATE TABLE docs ()");
    a.run("SELECT ring.create_collection('docs')");
    await_finding(&mut a, "tables", r#""public.docs" has no table on node "b""#, "rename");
    b.run("ALTER TABLE docs RENAME TO other");
    await_good_health(&mut a);
}

#[test]
fn a_role_that_one_node_lacks_is_named_for_as_long_as_a_collection_needs_it() {
    let cluster = start(untended(2), &["docs"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    a.run("CREATE ROLE reader; CREATE ROLE maker; GRANT CREATE ON SCHEMA public TO maker");
    a.run(
        "SELECT ring.grant('docs', '{select}', role) FROM unnest('{reader,public}'::text[]) role",
    );
    await_finding(&mut a, "roles", r#"role "reader" is missing on node "b""#, "Create it");
    a.comes_to_show(FAILING, "roles");
    b.run("CREATE ROLE reader");
    await_good_health(&mut a);

    a.run("CREATE ROLE unwanted; SELECT ring.grant('docs', '{select}', 'unwanted')");
    await_finding(&mut b, "roles", r#""unwanted" is missing on node "b""#, "ring.revoke");
    b.run("SELECT ring.revoke('docs', '{select}', 'unwanted')");
    await_good_health(&mut b);

    a.run("GRANT REFERENCES ON docs TO unwanted");
    await_finding(&mut b, "roles", r#""unwanted" is missing on node "b""#, "ring.revoke");
    b.run("SELECT ring.revoke('docs', '{all}', 'unwanted')");
    await_good_health(&mut b);

    a.run("SET ROLE maker; SELECT ring.create_collection('made'); RESET ROLE");
    await_finding(&mut b, "roles", r#"role "maker" is missing on node "b""#, "another owner");
    a.run("ALTER TABLE made OWNER TO postgres");
    await_good_health(&mut b);
}

#[test]
fn privileges_that_differ_between_nodes_are_named() {
    let cluster = untended(2).joined(1).start();
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    b.run("CREATE ROLE app; CREATE ROLE boss; CREATE ROLE reader");
    a.run("CREATE ROLE app; CREATE ROLE boss; CREATE ROLE reader; SELECT ring.create_collection('docs')");
    a.run("GRANT SELECT ON docs TO app");
    cluster.join("b", "a").unwrap();
    // As 0.1.0 has allowed on one node.
    a.run(
        "UPDATE pg_class SET relacl = array_replace(relacl, 'app=r/postgres', 'app=r*/postgres')
         WHERE relname = 'docs';
         UPDATE pg_attribute SET attacl = '{=w/postgres,boss=w/postgres}'
         WHERE attrelid = 'docs'::regclass AND attname = 'doc'",
    );
    b.run("UPDATE pg_class SET relacl = relacl || 'reader=d/postgres'::aclitem WHERE relname = 'docs'");
    for (finding, remedy) in [
        (
            r#""app" has SELECT WITH GRANT OPTION on "public.docs", but not on node "b""#,
            "SELECT ON docs FROM app",
        ),
        (
            r#""public" has UPDATE (doc) on "public.docs", but not on node "b""#,
            "UPDATE ON docs FROM PUBLIC",
        ),
        (
            r#""reader" has DELETE on "public.docs", but not on node "a""#,
            "DELETE ON docs FROM reader",
        ),
    ] {
        await_finding(&mut b, "grants", finding, "Repeat");
        b.run(&format!("REVOKE {remedy}"));
    }

    // A superuser has all that it has elsewhere.
    await_finding(&mut b, "grants", r#""boss" has UPDATE (doc) on"#, "Repeat");
    b.run("ALTER ROLE boss SUPERUSER");
    await_good_health(&mut a);
}

#[test]
fn indexes_and_keys_that_are_of_no_use_are_named() {
    let cluster = untended(2).joined(1).start();
    let mut a = cluster.session("a");
    a.run("SELECT ring.create_collection('docs', replicas => 1, partition_by => '{org}')");
    a.run(
        r"SELECT ring.create_index('docs', 'by_name', '(md5(doc->>''name''))'),
                 ring.create_index('docs', 'in_org', '((doc->>''org''), (doc->''at''))'),
                 ring.create_index('docs', 'all', 'USING gin (doc) WHERE doc ? ''at'''),
                 ring.create_collection('users', key => ARRAY['\lower(email)'])",
    );
    cluster.join("b", "a").unwrap();

    await_finding(&mut a, "indexes", r#"index "by_name" of collection "public.docs""#, "Drop it");
    await_finding(&mut a, "tables", r#""lower(email)" looks like an expression"#, "anew");
    a.run(
        r#"SELECT ring.drop_index('docs', 'by_name'), ring.put('users', '{"lower(email)": "x"}')"#,
    );
    await_good_health(&mut a);
}

#[test]
fn a_long_list_of_findings_is_cut_short() {
    let cluster = start(untended(2), &["docs"]);
    let mut a = cluster.session("a");
    (10..=22).for_each(|n| a.run(&format!("CREATE ROLE r{n}")));
    a.run("SELECT ring.grant('docs', '{select}', 'r' || n) FROM generate_series(10, 22) n");
    await_finding(&mut a, "roles", r#""r19" is missing on node "b"; and 3 more"#, "Create it");
}
