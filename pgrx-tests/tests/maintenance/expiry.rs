//! A document is there until it expires, and then is gone for every kind of statement.

use std::io::Write;

use pgrx_tests::tending::copies_table;
use pgrx_tests::{Clock, Sql, assert_sqlstate};

use crate::support::{
    assert_on_each_node, await_on_each_node, await_sync, begin_tending, skip_to_hour, start,
    stored, untended, visible,
};

/// Hours to live, rounded, so that it does not matter how long a test takes.
const HOURS: &str = "CASE expires_at WHEN 'infinity' THEN 'infinity'
                     ELSE round(extract(epoch FROM expires_at - now()) / 3600)::text END";

#[test]
fn every_way_to_write_sets_keeps_or_clears_the_expiry() {
    let cluster = start(untended(1), &["docs", "brief, ttl => '2 hours'"]);
    let mut a = cluster.session("a");
    let lives = |collection| format!("SELECT number(id), {HOURS} FROM {collection} ORDER BY 1");

    for (collection, default, never) in [("docs", "null", "null"), ("brief", "2", "infinity")] {
        a.run(&format!(
            "SELECT ring.put('{collection}', u(1), '{{}}'),
                    ring.put('{collection}', u(2), '{{}}', ttl => '5 hours')"
        ));
        let inserted = a.show(&format!(
            "INSERT INTO {collection} VALUES (u(3), '{{}}', NULL), (u(4), '{{}}', now() + '7 hours'),
                 (u(5), '{{}}', 'infinity') RETURNING {HOURS}"
        ));
        assert_eq!(inserted, format!("{default}, 7, {never}"));
        let copy = format!("COPY {collection} (id, doc, expires_at) FROM STDIN");
        let rows =
            a.show(r"SELECT concat(u(6), E'\t{}\t', now() + '9 hours', E'\n', u(7), E'\t{}\t\\N')");
        let mut writer = a.copy_in(&copy).unwrap();
        writer.write_all(rows.as_bytes()).unwrap();
        writer.finish().unwrap();
        let expected = format!("1|{default}, 2|5, 3|{default}, 4|7, 5|{never}, 6|9, 7|{default}");
        assert_eq!(a.show(&lives(collection)), expected);
    }

    a.run(r#"SELECT ring.patch('brief', u(2), '{"n": 1}'); UPDATE brief SET doc = '{"n": 1}' WHERE id = u(4)"#);
    a.run("SELECT ring.put('brief', u(6), '{}'), ring.put('docs', u(6), '{}')");
    for (id, value, hours) in
        [(1, "expires_at + '1 hour'", "3"), (3, "NULL", "infinity"), (7, "'infinity'", "infinity")]
    {
        let update = format!("UPDATE brief SET expires_at = {value} WHERE id = u({id})");
        assert_eq!(a.show(&format!("{update} RETURNING {HOURS}")), hours, "{update}");
    }
    let expected = "1|3, 2|5, 3|infinity, 4|7, 5|infinity, 6|2, 7|infinity";
    assert_eq!(a.show(&lives("brief")), expected);
    a.run("CREATE TABLE saved AS TABLE brief; DELETE FROM brief; INSERT INTO brief TABLE saved");
    assert_eq!(a.show(&lives("brief")), expected);
    assert_eq!(a.show("SELECT expires_at FROM docs WHERE id = u(6)"), "null");
    assert_eq!(a.show(&format!("DELETE FROM brief WHERE id = u(2) RETURNING {HOURS}")), "5");
    a.run("UPDATE docs SET expires_at = '2999-01-02 03:04:05.678901+00' WHERE id = u(1)");
    assert_eq!(
        a.show("SELECT number(id) FROM docs WHERE expires_at = '2999-01-02 03:04:05.678901+00'"),
        "1"
    );

    a.run("TRUNCATE brief");
    for (n, ttl) in [(1, "NULL"), (2, "'4 hours'"), (3, "'0'")] {
        a.run(&format!("SELECT ring.alter_collection('brief', ttl => {ttl})"));
        a.run(&format!("SELECT ring.put('brief', u({n}), '{{}}')"));
    }
    assert_eq!(a.show(&lives("brief")), "1|2, 2|4, 3|null");
    assert_eq!(a.show("SELECT ttl FROM ring.collections WHERE name = 'brief'"), "null");

    for call in [
        "put('docs', u(1), '{}', ttl => '0')",
        "put('docs', u(1), '{}', ttl => '-1 second')",
        "create_collection('other', ttl => '-1 day')",
        "alter_collection('docs', ttl => '-1 day')",
    ] {
        a.refuses(&format!("SELECT ring.{call}"), "22023", "ttl");
    }
    a.run("SELECT ring.put('docs', u(8), '{}', ttl => '170000000 years')");
    assert_eq!(a.show("SELECT count(*) FROM docs WHERE id = u(8)"), "1");
}

#[test]
fn a_transaction_sees_the_expiry_of_its_own_writes() {
    let cluster = start(untended(1), &["docs"]);
    let mut a = cluster.session("a");
    a.run("INSERT INTO docs (id, doc) VALUES (u(1), '{}'), (u(2), '{}'), (u(3), '{}')");
    let state = format!("SELECT number(id), {HOURS} FROM docs ORDER BY 1");

    a.run(
        "BEGIN;
         UPDATE docs SET expires_at = now() - interval '1 second' WHERE id = u(1);
         UPDATE docs SET expires_at = now() + '3 hours' WHERE id = u(2);
         SELECT ring.patch('docs', u(2), '{\"n\": 1}');
         SAVEPOINT s; UPDATE docs SET expires_at = '-infinity' WHERE id = u(3); ROLLBACK TO s;
         INSERT INTO docs VALUES (u(4), '{}', '1960-01-01'), (u(5), '{}', '-infinity');
         SELECT ring.put('docs', u(6), '{}', ttl => '50 ms')",
    );
    a.comes_to_show("SELECT ring.get('docs', u(6))", "null");
    assert_eq!(a.show(&state), "2|3, 3|null");
    assert_eq!(a.show("SELECT count(*), ring.get('docs', u(1)) FROM docs"), "2|null");
    a.run("SAVEPOINT s");
    a.refuses(r#"SELECT ring.patch('docs', u(6), '{"n": 1}')"#, "P0002", "docs");
    a.run("ROLLBACK TO s; INSERT INTO docs (id, doc) VALUES (u(1), '{}'), (u(4), '{}'); COMMIT");
    assert_eq!(a.show(&state), "1|null, 2|3, 3|null, 4|null");
}

#[test]
fn expired_documents_leave_every_kind_of_read_can_be_inserted_anew_and_are_purged() {
    let cluster = start(untended(3).fake_clocks(), &["docs, ttl => '1 hour'"]);
    let mut a = cluster.session("a");
    let job = a.show("SELECT ring.create_index('docs', 'by_n', '(((doc->>''n'')::int))')");
    assert_eq!(a.show(&format!("SELECT ring.await_job({job})")), "t");
    // All but the hundreds expire, so that a first page may well hold no living document.
    a.run(
        "INSERT INTO docs SELECT u(n), jsonb_build_object('n', n, 'odd', n / 100 % 2),
             CASE WHEN n % 100 = 0 THEN now() + '9 hours' END
         FROM generate_series(1, 500) AS n",
    );
    a.run("UPDATE docs SET expires_at = NULL WHERE id = u(499)");
    await_sync(&mut a);

    let n = "(doc->>'n')::int";
    let reads = [
        (
            format!("SELECT {n} FROM docs WHERE {n} BETWEEN 99 AND 101 ORDER BY 1"),
            "by index",
            "99, 100, 101",
            "100",
        ),
        (
            format!("SELECT count(*), min({n}) FROM docs"),
            "Aggregation: on replicas",
            "500|1",
            "6|100",
        ),
        (
            format!("SELECT {n} FROM docs ORDER BY {n} LIMIT 3"),
            "Replica Limit",
            "1, 2, 3",
            "100, 200, 300",
        ),
        (
            "SELECT doc->>'odd', count(*) FROM docs GROUP BY 1 ORDER BY 1".into(),
            "Aggregation: on replicas",
            "0|299, 1|201",
            "0|3, 1|3",
        ),
        ("SELECT count(*) FROM ring.scan('docs', 0, 1)".into(), "Function Scan", "500", "6"),
        (
            "SELECT count(doc) FROM docs WHERE id IN (u(1), u(100))".into(),
            "Custom Scan (Ring)",
            "2",
            "1",
        ),
        (
            "SELECT ring.get('docs', u(1))->'n', ring.writetime('docs', u(1)) IS NULL".into(),
            "Result",
            "1|f",
            "null|t",
        ),
    ];
    for (query, plan, before, _) in &reads {
        let scanning = format!("SET LOCAL ring.enable_local_plans = off; EXPLAIN {query}");
        let explained = a.show(&scanning);
        assert!(explained.contains(plan), "{query}: {explained}");
        assert_eq!(a.show(query), *before, "{query}");
        assert_eq!(a.show(&scanning.replace("EXPLAIN", "")), *before, "{query}");
    }

    skip_to_hour(&cluster, 2);
    let mut b = cluster.session("b");
    for level in ["one", "quorum", "all"] {
        for (query, .., after) in &reads {
            assert_eq!(b.at(level).show(query), *after, "at {level}: {query}");
        }
    }
    b.refuses(r#"SELECT ring.patch('docs', u(1), '{"n": 0}')"#, "P0002", "docs");
    assert_eq!(b.show("UPDATE docs SET expires_at = NULL WHERE id = u(1) RETURNING id"), "");
    assert_eq!(b.show("DELETE FROM docs WHERE id = u(1) RETURNING id"), "");
    b.refuses("INSERT INTO docs (id, doc) VALUES (u(100), '{}')", "23505", "docs");
    b.run("INSERT INTO docs (id, doc) VALUES (u(1), '{}')");
    b.run("INSERT INTO docs (id, doc) VALUES (u(2), '{}') ON CONFLICT DO NOTHING");
    assert_eq!(b.show(&format!("SELECT doc, {HOURS} FROM docs WHERE id = u(1)")), "{}|1");

    assert_eq!(b.show("SELECT count(*) FROM ring.local('docs')"), "500");
    begin_tending(&cluster);
    let living = "1, 2, 100, 200, 300, 400, 499, 500";
    await_on_each_node(&cluster, &stored("docs"), living);
    assert_on_each_node(&cluster, &visible("docs"), living);
}

#[test]
fn a_late_commit_does_not_bring_back_a_document_that_has_expired() {
    let cluster = start(untended(1).fake_clocks(), &["docs"]);
    let mut other = cluster.session("a");
    other.run(
        "SELECT ring.put('docs', u(n), '{}', ttl => '1 hour') FROM generate_series(1, 7) AS n",
    );
    let (prolong, patch) = ("expires_at = now() + '1 day'", "doc['late'] = 'true'");
    let open = |(id, assignment)| {
        let mut session = cluster.session("a");
        // At a stronger level, its lock would keep the others out.
        session.at("any");
        let update = format!("BEGIN; UPDATE docs SET {assignment} WHERE id = u({id}) RETURNING 1");
        assert_eq!(session.show(&update), "1");
        session
    };
    let [mut lapsed, mut for_ever, mut cut_short, mut replaced] =
        [(1, prolong), (2, "expires_at = NULL"), (3, prolong), (4, patch)].map(open);
    let [mut patched_again, mut past_a_round] = [(4, patch), (4, patch)].map(open);
    let harmless = [(5, patch), (6, patch), (7, prolong)].map(open);

    other.run("UPDATE docs SET expires_at = '-infinity' WHERE id = u(3)");
    cut_short.refuses("COMMIT", "40001", "expired before the commit");
    other.run("UPDATE docs SET expires_at = now() + '3 hours' WHERE id IN (u(6), u(7))");
    cluster.set_clock("a", Clock::OffsetSeconds(2 * 3600));
    assert_eq!(other.show(&visible("docs")), "6, 7");
    other.run("INSERT INTO docs VALUES (u(4), '{}')");

    for session in [&mut lapsed, &mut for_ever, &mut replaced] {
        session.refuses("COMMIT", "40001", "expired before the commit");
    }
    patched_again.refuses("UPDATE docs SET doc['more'] = '1' WHERE id = u(4)", "40001", "expired");
    harmless.into_iter().for_each(|mut session| session.run("COMMIT"));
    other.run("SELECT ring.purge()");
    past_a_round.refuses("COMMIT", "40001", "expired before the commit");
    assert_eq!(
        other.show(&format!("SELECT number(id), doc, {HOURS} FROM docs ORDER BY 1")),
        r#"4|{}|null, 6|{"late": true}|1, 7|{}|22"#
    );
}

#[test]
fn a_commit_that_waits_for_its_own_copy_past_the_expiry_brings_nothing_back() {
    let cluster = start(untended(1).fake_clocks().setting("ring.timeout", "1d"), &["docs"]);
    let [mut late, mut holder] = ["a"; 2].map(|name| cluster.session(name));
    late.run("SELECT ring.put('docs', u(1), '{}', ttl => '1 hour')");
    late.run("BEGIN; UPDATE docs SET expires_at = NULL");
    let copies = copies_table(&mut holder, "docs");
    holder.run(&format!("BEGIN; LOCK {copies} IN SHARE MODE"));
    let waits = format!(
        "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = '{copies}'::regclass AND pid = {}",
        late.show("SELECT pg_backend_pid()")
    );
    let commit = late.start("COMMIT");
    holder.comes_to_show(&waits, "1");
    cluster.set_clock("a", Clock::OffsetSeconds(2 * 3600));
    holder.run("COMMIT");
    assert_sqlstate(commit.finish().1, "40001");
    assert_eq!(holder.show(&visible("docs")), "");
}

#[test]
fn an_interval_is_added_as_postgres_adds_it_or_is_refused() {
    let cluster = start(untended(1), &["docs", "users"]);
    let mut a = cluster.session("a");
    a.run("SET timezone = 'Europe/London'");
    for ttl in ["1 year", "7 months", "1 year -1 day", "100 days", "200 days", "300 days", "90 min"]
    {
        for call in
            ["put('docs', u(1), '{}'", "put_if('docs', u(1), '{}', ring.version('docs', u(1))"]
        {
            let agrees = format!(
                "SELECT FROM ring.{call}, ttl => '{ttl}') LIMIT 1;
                 SELECT expires_at BETWEEN now() + '{ttl}' AND clock_timestamp() + '{ttl}' FROM docs"
            );
            assert_eq!(a.show(&agrees), ", t", "{call}, {ttl}");
        }
    }
    for call in [
        "create_collection('other', ttl => '1 year')",
        "alter_collection('docs', ttl => '1 month')",
        "add_reference('docs', 'owner', 'users', 'delete', grace => '1 month')",
        "add_reference('docs', 'owner', 'users', 'delete', missing_grace => '1 year')",
    ] {
        a.refuses(&format!("SELECT ring.{call}"), "22023", "Give it in days");
    }
    assert_eq!(a.show("SELECT ring.await_sync('1 year')"), "t");
}

#[test]
fn a_write_that_reaches_its_quorum_after_the_expiry_that_it_prolongs_is_refused() {
    let cluster = start(untended(3).fake_clocks(), &["docs"]);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    a.run("SELECT ring.put('docs', u(1), '{}', ttl => '50 s')");
    assert_eq!(a.show("SELECT ring.await_sync()"), "t");
    let on_its_way = ["b", "c"].map(|name| cluster.hold_at(name, "peer-write"));
    let update = a.start("UPDATE docs SET expires_at = now() + '1 day'");
    for held in &on_its_way {
        held.await_arrival();
    }

    // Too little for any to take its clock for wrong.
    ["a", "b", "c"].into_iter().for_each(|name| cluster.set_clock(name, Clock::OffsetSeconds(55)));
    assert_eq!(b.show(&visible("docs")), "");
    drop(on_its_way);
    let refusal = assert_sqlstate(update.finish().1, "40001");
    assert!(refusal.message().contains("expired before the commit"), "{refusal}");
    assert_eq!(b.at("all").show(&visible("docs")), "");
}
