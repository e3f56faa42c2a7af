//! The bytes between nodes while `ring.repair()` repairs a few rows that were damaged on one of them.

use pgrx_tests::Session;
use postgres::types::ToSql;
use serde_json::json;
use uuid::Uuid;

use super::Figures;
use super::collection::Collection;
use crate::system::COPIES;
use crate::timing::timed;

const DIFFERENCES: usize = 100;

pub fn measure(docs: &Collection) -> Figures {
    docs.announce("repair");
    let (mut caller, mut victim) = (docs.session(0), docs.session(COPIES - 1));
    let ids = damage(docs, &mut victim);
    let rows = |session: &mut Session| -> Vec<String> {
        let query = format!(
            "SELECT copy::text FROM {} AS copy WHERE id = ANY ($1) ORDER BY id",
            docs.copies
        );
        session.query(&query, &[&ids]).expect("read copies").iter().map(|row| row.get(0)).collect()
    };
    let intact = rows(&mut caller);

    let mut repair = |expected: usize| {
        let before = docs.ring.cluster().bytes_between_nodes();
        let (repaired, time) = timed(|| caller.value::<i64>("SELECT ring.repair()"));
        assert_eq!(repaired, expected as i64, "documents repaired");
        ((docs.ring.cluster().bytes_between_nodes() - before) as f64, time)
    };
    let (bytes, time) = repair(DIFFERENCES);
    assert!(rows(&mut victim) == intact, "the repaired rows differ from the intact ones");
    let (bytes_in_vain, _) = repair(0);
    docs.check();

    vec![
        ("repair of 100 differences, s", time.as_secs_f64()),
        ("  kB between nodes", bytes / 1024.0),
        ("  % of the collection's bytes", 100.0 * bytes / docs.bytes as f64),
        ("  kB for a second repair, which finds none", bytes_in_vain / 1024.0),
    ]
}

/// Removes half of the chosen rows from the session's node, and sets the others back by one write.
fn damage(docs: &Collection, victim: &mut Session) -> Vec<Uuid> {
    let (copies, step) = (&docs.copies, docs.size as usize / DIFFERENCES);
    // Tokens are hashes, so these lie all over the ring.
    victim.run(&format!(
        "CREATE TEMPORARY TABLE old AS SELECT * FROM {copies} WHERE (doc->>'number')::bigint % {step} = 0"
    ));
    let ids: Vec<Uuid> = victim.value("SELECT array_agg(id) FROM old");
    assert_eq!(ids.len(), DIFFERENCES, "rows chosen");
    let stale = &ids[..DIFFERENCES / 2];
    for id in stale {
        victim.at("all").patch(id.as_u128(), json!({"patched": true})).expect("patch a document");
    }
    docs.ring.await_copies();

    let mut change = |sql: String, ids: &(dyn ToSql + Sync)| {
        victim.execute(&sql, &[ids]).expect("damage the copies") as usize
    };
    assert_eq!(change(format!("DELETE FROM {copies} WHERE id = ANY ($1)"), &ids), DIFFERENCES);
    let restore = format!("INSERT INTO {copies} SELECT * FROM old WHERE id = ANY ($1)");
    assert_eq!(change(restore, &stale), stale.len());
    ids
}
