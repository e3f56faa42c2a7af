//! The later write wins, whatever the clocks say.

use std::time::{Duration, SystemTime};

use pgrx_tests::{Clock, Cluster, Documents, Sql, eventually, sql_id, sqlstate};
use serde_json::json;

use crate::support::{
    assert_settles_on, await_sync, documents, fill, nodes, reconnect, sessions, with_docs,
};

const YEAR_SECS: i64 = 365 * 86_400;
const DAY: Duration = Duration::from_secs(86_400);

fn cluster_with_fake_clocks() -> Cluster {
    with_docs(nodes(3).fake_clocks())
}

#[test]
fn a_later_write_through_a_slow_clock_wins() {
    let cluster = cluster_with_fake_clocks();
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);
    cluster.set_clock("b", Clock::OffsetSeconds(-5));

    // So b has to ask for the versions that it must beat. Each is newer than any that b has seen.
    cluster.cut("a", "b");
    fill(&mut a, 1..=1);
    b.put(1, json!({"later": true})).unwrap();
    fill(&mut a, 2..=2);
    b.delete(2).unwrap();
    fill(&mut a, 3..=3);
    b.patch(3, json!({"n": "later"})).unwrap();
    a.delete(4).unwrap();
    b.put(4, json!({"anew": true})).unwrap();

    let expected = documents([
        (1, json!({"later": true})),
        (3, json!({"n": "later"})),
        (4, json!({"anew": true})),
    ]);
    assert_eq!(a.scan().unwrap(), expected);
    reconnect(&cluster);
    assert_settles_on(&cluster, &expected);
}

#[test]
fn an_insert_through_a_slow_clock_wins_over_the_dead_document_that_it_finds() {
    let cluster = cluster_with_fake_clocks();
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);
    let uuid = |id: u8| format!("00000000-0000-0000-0000-{id:012x}");
    let insert = |id| format!("INSERT INTO docs VALUES ('{}', '{{}}')", uuid(id));
    cluster.set_clock("b", Clock::OffsetSeconds(-50));
    cluster.cut("a", "b");

    // Each is newer than any that b has seen.
    a.delete(1).unwrap();
    b.run(&insert(1));
    a.delete(2).unwrap();
    b.run(&format!("{} ON CONFLICT DO NOTHING", insert(2)));
    a.delete(3).unwrap();
    b.run(&format!("COPY docs (id, doc) FROM PROGRAM $$printf '{}\\t{{}}\\n'$$", uuid(3)));
    a.run(&format!("INSERT INTO docs VALUES ('{}', '{{}}', '2000-01-01')", uuid(4)));
    b.run(&insert(4));
    a.delete(5).unwrap();
    b.run(&format!("BEGIN; {}; SAVEPOINT inserted", insert(5)));
    b.put(5, json!({"undone": true})).unwrap();
    b.run("ROLLBACK TO inserted; COMMIT");

    let expected: Documents = (1..=5).map(|id| (id, json!({}))).collect();
    assert_eq!(a.scan().unwrap(), expected);
    reconnect(&cluster);
    assert_settles_on(&cluster, &expected);
}

#[test]
fn a_clock_a_year_ahead_refuses_writes_until_it_is_corrected() {
    let cluster = cluster_with_fake_clocks();
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);

    cluster.set_clock("a", Clock::OffsetSeconds(YEAR_SECS));
    eventually("a refuses to write", || sqlstate(&a.put(1, json!({}))) == Some("55000"));
    b.at("all").put(1, json!({"by": "b"})).unwrap();
    assert_eq!(a.get(1).unwrap(), Some(json!({"by": "b"})));

    cluster.set_clock("a", Clock::Real);
    eventually("a writes again", || a.put(1, json!({"by": "a"})).is_ok());
    assert_settles_on(&cluster, &documents([(1, json!({"by": "a"}))]));
}

#[test]
fn a_clock_a_year_ahead_takes_no_document_for_expired() {
    let cluster = cluster_with_fake_clocks();
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);
    b.at("all").run(&format!("SELECT ring.put('docs', {}, '{{}}', ttl => '1 day')", sql_id("1")));

    cluster.set_clock("a", Clock::OffsetSeconds(YEAR_SECS));
    eventually("a refuses to read it", || sqlstate(&a.get(1)) == Some("55000"));
    let get = format!("SELECT ring.get('docs', {})", sql_id("1"));
    for level in ["one", "quorum"] {
        for read in [&get, "TABLE docs", "SELECT count(*) FROM docs"] {
            a.at(level).refuses(read, "55000", "clock");
        }
    }
    assert_eq!(b.show("SELECT count(*) FROM docs"), "1");
}

#[test]
fn two_clocks_that_disagree_refuse_only_what_involves_an_expiry() {
    let cluster = nodes(2).fake_clocks().start();
    for name in ["docs", "children"] {
        cluster.create_collection(name, 2);
    }
    let [mut a, mut b] = sessions(&cluster, ["a", "b"]);
    let id = sql_id("1");
    let expiring = format!("SELECT ring.put('docs', {id}, '{{}}', ttl => '1 day')");
    a.run(&expiring);
    a.run(
        "SELECT ring.create_collection('parts', key => '{k,n}', partition_by => '{k}', ttl => '1 day')",
    );
    a.run("SELECT ring.put('parts', jsonb_build_object('k', 1, 'n', 1))");
    a.run("SELECT ring.add_reference('children', 'of', 'docs', 'delete')");
    a.run(&format!("SELECT ring.put('children', jsonb_build_object('of', {id}))"));

    cluster.set_clock("a", Clock::OffsetSeconds(YEAR_SECS));
    for session in [&mut a, &mut b] {
        eventually("it refuses to read it", || sqlstate(&session.get(1)) == Some("55000"));
        for statement in [
            &expiring,
            &format!("INSERT INTO docs VALUES ({id}, '{{}}')"),
            "SELECT count(*) FROM docs",
            "SELECT ring.dangling('children')",
            "SELECT ring.largest_partitions('parts')",
        ] {
            session.refuses(statement, "55000", "clock");
        }
        session.put(2, json!({})).unwrap();
        assert_eq!(session.get(2).unwrap(), Some(json!({})));
    }

    cluster.set_clock("a", Clock::Real);
    eventually("a reads it again", || matches!(a.get(1), Ok(Some(_))));
}

#[test]
fn a_write_from_next_year_can_be_overwritten_and_moves_no_clock() {
    let cluster = cluster_with_fake_clocks();
    let tomorrow = Some(SystemTime::now() + DAY);

    // Started alone, a has nobody to compare its clock with.
    cluster.stop("a");
    cluster.isolate("a");
    cluster.set_clock("a", Clock::OffsetSeconds(YEAR_SECS));
    cluster.start_node("a");
    let [mut a, mut b, mut c] = sessions(&cluster, ["a", "b", "c"]);
    fill(a.at("one"), 1..=3);

    cluster.set_clock("a", Clock::Real);
    reconnect(&cluster);
    await_sync(&cluster);
    assert!(b.writetime(1).unwrap() > tomorrow);

    a.at("quorum").put(1, json!({"later": true})).unwrap();
    b.patch(2, json!({"n": "later"})).unwrap();
    c.delete(3).unwrap();
    let expected = documents([(1, json!({"later": true})), (2, json!({"n": "later"}))]);
    assert_settles_on(&cluster, &expected);

    for mut session in [a, b, c] {
        let id = session.put_new(json!({})).unwrap();
        assert!(session.writetime(id).unwrap() < tomorrow);
    }
}

#[test]
fn under_frozen_clocks_one_whole_document_wins_everywhere() {
    let cluster = cluster_with_fake_clocks();
    let [mut a, mut b, mut c] = sessions(&cluster, ["a", "b", "c"]);
    let moment = Clock::FrozenAt(SystemTime::now());
    cluster.names().into_iter().for_each(|name| cluster.set_clock(name, moment));

    let rivals = [json!({"a": 1, "both": "a"}), json!({"c": 1, "both": "c"})];
    cluster.isolate("c");
    a.put(1, rivals[0].clone()).unwrap();
    c.at("one").put(1, rivals[1].clone()).unwrap();
    assert_eq!(a.writetime(1).unwrap(), c.writetime(1).unwrap());

    reconnect(&cluster);
    await_sync(&cluster);
    let winner: Documents = b.local();
    assert!(rivals.contains(&winner[&1]), "{winner:?}");
    assert_settles_on(&cluster, &winner);

    // In both directions, so that no order of the nodes' ids could explain it.
    for (turn, name) in ["a", "b", "c", "b", "a"].into_iter().enumerate() {
        cluster.session(name).put(1, json!({"turn": turn})).unwrap();
        assert_eq!(b.get(1).unwrap(), Some(json!({"turn": turn})));
    }
}
