//! Past its cap the outbox gives way to repair, and drops no write that only it holds.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use pgrx_tests::{Session, Sql, assert_sqlstate, eventually};

use crate::support::{
    await_finding, await_good_health, await_sync, begin_tending, start, untended,
};

const LIMIT_BYTES: i64 = 1 << 20;
const COMMITS: usize = 400;
/// 10 kB that do not compress, so that the commits come to four times the limit.
const DOCUMENT: &str = "(SELECT jsonb_build_object('noise', string_agg(md5(random()::text), ''))
                         FROM generate_series(1, 320))";

#[track_caller]
fn assert_within_limit(session: &mut Session) {
    let sizes: Vec<i64> = session.value(
        "SELECT array_agg(pg_total_relation_size('ring_store.' || name))
         FROM unnest('{outbox_0, outbox_1, hints, debts}'::text[]) AS name",
    );
    assert!(sizes.iter().sum::<i64>() <= LIMIT_BYTES, "its tables have {sizes:?} bytes");
}

#[test]
fn the_outbox_stays_under_its_cap_through_an_outage_and_repair_fills_the_gap() {
    let plan = untended(3).setting("ring.outbox_limit", "1MB");
    let cluster = start(plan, &["docs", "single, replicas => 1"]);
    let (mut a, mut reader) = (cluster.session("a"), cluster.session("a"));
    a.refuses("ALTER SYSTEM SET ring.outbox_limit = '1023kB'", "22023", "1024");
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM pg_class");
    cluster.stop("c");

    // Only c is a replica of these, so nothing but a's outbox holds them.
    let ids = a.show(
        "SELECT n FROM generate_series(1, 1000) AS n WHERE ring.replicas('single', u(n)) = '{c}'",
    );
    let mut accepted = 0;
    a.at("any");
    let refusal = ids.split(", ").find_map(|n| {
        let result = a.batch_execute(&format!("SELECT ring.put('single', u({n}), {DOCUMENT})"));
        assert_within_limit(&mut a);
        accepted += usize::from(result.is_ok());
        result.err()
    });
    assert!(assert_sqlstate(refusal.map_or(Ok(()), Err), "53400").hint().is_some());
    assert!(accepted > 0);

    a.at("quorum");
    for _ in 0..COMMITS {
        a.run(&format!("SELECT ring.put('docs', {DOCUMENT})"));
        assert_within_limit(&mut a);
    }
    let owed = (accepted + COMMITS).to_string();
    a.comes_to_show("SELECT backlog FROM ring.nodes WHERE name = 'c'", &owed);
    assert_within_limit(&mut a);
    let mut b = cluster.session("b");
    await_finding(&mut b, "outbox", "has overflowed", "ring.outbox_limit");

    cluster.start_node("c");
    let mut c = cluster.session("c");
    a.comes_to_show("SELECT count(*) FROM ring_store.hints", "0");
    assert_eq!(own_copies(&mut c, "single"), accepted);
    assert!(own_copies(&mut c, "docs") < COMMITS);
    assert_eq!(b.show("SELECT ring.await_sync('1 second')"), "f");
    await_finding(&mut b, "repair", r#"owes node "c" writes"#, "by itself");

    begin_tending(&cluster);
    await_sync(&mut b);
    assert_eq!(own_copies(&mut c, "docs"), COMMITS);
    await_good_health(&mut b);
    a.at("any").run(&format!(
        "SELECT ring.put('single', u(n), '{{}}') FROM unnest('{{{ids}}}'::int[]) AS n"
    ));
}

#[test]
fn the_cap_holds_for_many_writers_behind_an_old_snapshot() {
    let cluster = start(untended(3).setting("ring.outbox_limit", "1MB"), &["docs"]);
    let (mut a, mut reader) = (cluster.session("a"), cluster.session("a"));
    // It keeps whatever locks these take, too.
    reader.run(
        "BEGIN ISOLATION LEVEL REPEATABLE READ;
         ANALYZE docs; TABLE ring.nodes; TABLE ring.health; SELECT ring.await_sync()",
    );
    cluster.freeze("c");

    let commits = AtomicUsize::new(0);
    let write = |_: &str, session: &mut Session| {
        session.at("one").run(&format!("SELECT ring.put('docs', {DOCUMENT})"));
        commits.fetch_add(1, SeqCst);
        Ok(())
    };
    let owed = "SELECT backlog FROM ring.nodes WHERE name = 'c'";
    cluster.with_clients(&["a"; 8], write, || {
        eventually("twenty times the limit is owed", || {
            assert_within_limit(&mut a);
            a.value::<i64>(owed) >= 5 * COMMITS as i64
        });
    });
    let commits = commits.into_inner();
    a.comes_to_show(owed, &commits.to_string());
    assert_within_limit(&mut a);

    cluster.thaw("c");
    begin_tending(&cluster);
    await_sync(&mut a);
    for name in cluster.names() {
        assert_eq!(own_copies(&mut cluster.session(name), "docs"), commits, "on {name}");
    }
    assert_within_limit(&mut a);
}

#[test]
fn one_commit_larger_than_the_cap_is_taken_and_repair_on_request_delivers_it() {
    let cluster = start(untended(3).setting("ring.outbox_limit", "1MB"), &["docs"]);
    let mut a = cluster.session("a");
    cluster.stop("c");
    a.run(&format!("INSERT INTO docs (doc) SELECT {DOCUMENT} FROM generate_series(1, 200)"));
    assert_within_limit(&mut a);
    await_finding(&mut a, "outbox", "has overflowed", "ring.outbox_limit");

    cluster.start_node("c");
    cluster.await_contact(&cluster.names());
    let mut b = cluster.session("b");
    b.run("SELECT ring.repair()");
    assert_eq!(own_copies(&mut cluster.session("c"), "docs"), 200);
}

fn own_copies(session: &mut Session, collection: &str) -> usize {
    session.value::<i64>(&format!("SELECT count(*) FROM ring.local('{collection}')")) as usize
}

#[test]
fn an_open_transaction_that_has_watched_the_cluster_keeps_no_delivered_hints_on_disk() {
    let cluster = start(untended(2), &["docs"]);
    let (mut a, mut watcher) = (cluster.session("a"), cluster.session("a"));
    cluster.refuse("a", "b");
    a.at("one").run(&format!("SELECT ring.put('docs', {DOCUMENT}) FROM generate_series(1, 50)"));
    a.comes_to_show("SELECT backlog FROM ring.nodes WHERE name = 'b'", "50");

    watcher.run(
        "BEGIN ISOLATION LEVEL REPEATABLE READ;
         TABLE ring.nodes; TABLE ring.health; TABLE ring.stats; TABLE ring.jobs; TABLE ring.collections;
         SELECT ring.metrics(), ring.ready(), ring.await_sync('0'); SELECT ring.picture()",
    );
    cluster.heal();
    a.comes_to_show("SELECT pg_relation_size('ring_store.hints')", "0");
    let locked = "SELECT relname FROM pg_locks JOIN pg_class ON pg_class.oid = relation
                  WHERE pid = pg_backend_pid() AND relnamespace = 'ring_store'::regnamespace";
    assert_eq!(watcher.show(locked), "");
}
