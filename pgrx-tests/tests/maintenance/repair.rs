//! Copies that were damaged behind the extension's back are repaired, though nobody reads them.

use pgrx_tests::{Cluster, Session, Sql};

use crate::support::{
    assert_on_each_node, await_on_each_node, await_sync, begin_tending, copies_table, everywhere,
    start, untended,
};

const DAMAGED: &str = "35";

fn fingerprint(collection: &str) -> String {
    format!(
        "SELECT count(*), md5(string_agg(copy::text, '' ORDER BY id))
         FROM ring.local('{collection}') AS copy"
    )
}

/// Makes `node` lose 20 rows, and go back on 10 patches and 5 deletes, all with an `n` above
/// `base`. Returns the fingerprint of an undamaged node.
fn damage(cluster: &Cluster, node: &str, collection: &str, base: u32) -> String {
    let mut session = cluster.session(node);
    let copies = copies_table(&mut session, collection);
    let among = |first, last| format!("(doc->>'n')::int - {base} BETWEEN {first} AND {last}");
    session.run(&format!("CREATE TEMP TABLE old AS SELECT * FROM {copies} WHERE {}", among(1, 15)));
    session.at("all").run(&format!(
        r#"UPDATE {collection} SET doc = doc || '{{"new": true}}' WHERE {};
           DELETE FROM {collection} WHERE {}"#,
        among(1, 10),
        among(11, 15)
    ));
    await_sync(&mut session);
    let whole = session.show(&fingerprint(collection));
    session.run(&format!(
        "DELETE FROM {copies} WHERE id IN (SELECT id FROM old) OR {};
         INSERT INTO {copies} TABLE old",
        among(16, 35)
    ));
    assert_ne!(session.show(&fingerprint(collection)), whole);
    whole
}

fn fill(session: &mut Session, collection: &str, count: u32) {
    session.run(&format!(
        "INSERT INTO {collection} (doc)
         SELECT jsonb_build_object('n', n, 'room', 'lobby') FROM generate_series(1, {count}) AS n"
    ));
    await_sync(session);
}

#[test]
fn lost_and_stale_rows_are_repaired_on_request_and_unasked_even_in_one_hot_partition() {
    // Tombstones stay, so that a node's copies change only by repair.
    let plan = untended(3).setting("ring.tombstone_min_age", "1d");
    let cluster = start(plan, &["spread", "hot, partition_by => '{room}'"]);
    let mut a = cluster.session("a");
    for collection in ["spread", "hot"] {
        fill(&mut a, collection, 3000);
        let whole = damage(&cluster, "c", collection, 0);
        assert_eq!(a.show(&format!("SELECT ring.repair('{collection}')")), DAMAGED);
        assert_on_each_node(&cluster, &fingerprint(collection), &whole);
        assert_eq!(a.show("SELECT ring.repair()"), "0");
    }

    let wholes = [("spread", "a"), ("hot", "b")]
        .map(|(collection, node)| (collection, damage(&cluster, node, collection, 100)));
    begin_tending(&cluster);
    for (collection, whole) in &wholes {
        await_on_each_node(&cluster, &fingerprint(collection), whole);
    }

    // Not only the first pass after a start finds damage.
    let mut b = cluster.session("b");
    let copies = copies_table(&mut b, "spread");
    b.run(&format!("DELETE FROM {copies} WHERE (doc->>'n')::int % 100 = 0"));
    b.comes_to_show(&fingerprint("spread"), &wholes[0].1);
    assert_eq!(a.show("SELECT ring.repair()"), "0");
}

#[test]
fn a_node_that_lost_every_row_gets_back_only_its_own_share() {
    let cluster = start(untended(3), &["docs, replicas => 2"]);
    let mut c = cluster.session("c");
    fill(&mut c, "docs", 600);
    let shares = || Vec::from_iter(everywhere(&cluster).map(|mut s| s.show(&fingerprint("docs"))));
    let (before, lost) = (shares(), c.show("SELECT count(*) FROM ring.local('docs')"));
    let copies = copies_table(&mut c, "docs");
    c.run(&format!("DELETE FROM {copies}"));

    assert_eq!(c.show("SELECT ring.repair()"), lost);
    assert_eq!(shares(), before);

    cluster.stop("b");
    c.refuses("SELECT ring.repair('docs')", "53000", r#""b""#);
}
