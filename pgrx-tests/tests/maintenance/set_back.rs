//! After all clocks were far ahead, the GC watermark and every new stamp are too. Maintenance still goes on.

use pgrx_tests::{Clock, Cluster, Session, Sql};

use crate::support::{begin_tending, configure, copies_table, start, stored, tally, untended};

const YEAR_SECS: i64 = 365 * 86_400;

fn after_a_year_ahead() -> (Cluster, Session) {
    let cluster = start(untended(1).fake_clocks(), &["docs", "children"]);
    let mut a = cluster.session("a");
    cluster.set_clock("a", Clock::OffsetSeconds(YEAR_SECS));
    a.run("SELECT ring.put('docs', u(n), '{}') FROM generate_series(1, 2) AS n");
    a.run("SELECT ring.delete('docs', u(1))");
    tally(&mut a, "ring.purge()", 1);
    cluster.set_clock("a", Clock::Real);
    (cluster, a)
}

#[test]
fn what_dies_is_purged_and_swept_and_what_has_yet_to_expire_stays() {
    let (cluster, mut a) = after_a_year_ahead();
    a.run("SELECT ring.put('docs', u(3), '{}'), ring.put('docs', u(4), '{}', ttl => '1 day')");
    a.run("INSERT INTO docs VALUES (u(5), '{}', '2000-01-01')");
    a.run("SELECT ring.delete('docs', u(2)), ring.delete('docs', u(3))");
    tally(&mut a, "ring.purge()", 3);
    assert_eq!(a.show(&stored("docs")), "4");

    a.run("SELECT ring.increment('docs', u(4), 'n', 1)");
    begin_tending(&cluster);
    let copies = copies_table(&mut a, "docs");
    a.comes_to_show(&format!("SELECT doc, operated FROM {copies}"), r#"{"n": 1}|{}"#);

    a.run("SELECT ring.add_reference('children', 'parent', 'docs', 'delete', grace => '0')");
    a.run("SELECT ring.put('children', jsonb_build_object('parent', u(4)))");
    a.run("SELECT ring.delete('docs', u(4))");
    a.comes_to_show("SELECT count(*) FROM children", "0");
    a.comes_to_show(&stored("docs"), "");
}

#[test]
fn a_tombstone_stays_for_its_minimum_age_and_no_longer() {
    let (cluster, mut a) = after_a_year_ahead();
    let round = "SELECT md5(state) FROM ring_store.node";
    a.run("SELECT ring.delete('docs', u(2))");
    let before = a.show(round);
    configure(&cluster, "ring.tombstone_min_age", "1h");
    begin_tending(&cluster);
    a.comes_to_show(&format!("SELECT ({round}) <> '{before}'"), "t");
    assert_eq!(a.show("SET ring.tombstone_min_age = '1h'; SELECT ring.purge()"), "0");
    assert_eq!(a.show(&stored("docs")), "2");

    // The maintenance worker may note the start of the wait only after the first skip.
    let mut hours = 0;
    pgrx_tests::eventually("the tombstone is purged", || {
        hours += 1;
        cluster.set_clock("a", Clock::OffsetSeconds(hours * 3600));
        a.show(&stored("docs")).is_empty()
    });
}
