//! The outbox's two halves, and the hints that come out of them.

use std::sync::atomic::Ordering::SeqCst;

use ring_core::codec::STORED;
use ring_core::keeper::{Hint, HintPlace};
use ring_core::outbox::{Backlog, Entry, EntryId, Receipt};
use ring_core::version::NodeId;

use super::Tables;
use crate::error::OrRaise;
use crate::pg::lock::Mode;
use crate::pg::shmem::shared;
use crate::pg::{self, spi};

const HINTS_PER_DELIVERY: i64 = 1000;

fn active_half() -> usize {
    shared().this_database().second_half_is_active.load(SeqCst).into()
}

pub fn swap_halves() {
    shared().this_database().second_half_is_active.fetch_not(SeqCst);
}

pub(super) fn append(tables: &Tables, entry: &Entry) {
    pg::xact::commit_durably();
    let name = format!("outbox_{}", tables.outbox_half.get_or_init(active_half));
    let table = pg::catalog::relation("ring_store", &name).expect("the outbox exists");
    let owed = entry.owed.iter().map(|&(node, documents)| (node.0 as i64, documents as i32));
    let (nodes, documents): (Vec<i64>, Vec<i32>) = owed.unzip();
    pg::heap::append(
        table,
        (
            pg::xact::number() as i64,
            entry.id.0 as i64,
            nodes,
            documents,
            &STORED.encode(&entry.writes)[..],
        ),
    );
}

/// TRUNCATE ignores snapshots. So the halves are read first, which locks them against the next
/// drain, and the hints with a later snapshot, which sees what the last drain moved.
pub(super) fn backlog(_: &Tables, members: &[NodeId]) -> Option<Backlog> {
    let span = |row: &spi::Row| Some((row.optional::<i64>(1)?, row.optional::<i64>(2)?));
    let mut spans = Vec::new();
    for half in 0..2 {
        spans.extend(spi::rows(
            &format!("SELECT min(xact), max(xact) FROM ring_store.outbox_{half}"),
            (),
            span,
        ));
    }
    let of_hints = "SELECT span.* FROM unnest($1) AS member,
                    LATERAL (SELECT min(xact), max(xact) FROM ring_store.hints WHERE node = member) AS span";
    spans.extend(spi::rows(of_hints, (sql_ids(members),), span));
    let (oldest, newest) =
        spans.into_iter().flatten().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
    Some(Backlog { oldest: oldest as u64, newest: newest as u64 })
}

pub fn drain(_: &Tables, delivered: &dyn Fn(Receipt) -> bool) -> bool {
    let name = format!("outbox_{}", 1 - active_half());
    let Some(table) = pg::catalog::relation("ring_store", &name) else { return false };
    let is_empty =
        spi::query("SELECT pg_relation_size($1::regclass) = 0", (table,), |rows| rows[0].get(1));
    if is_empty || !pg::lock::try_table(table, Mode::AccessExclusive) {
        return is_empty;
    }
    let sql = format!(
        "SELECT ctid::text, entry, node, count FROM ring_store.{name}, unnest(nodes, documents) AS owed (node, count)"
    );
    let (mut places, mut nodes, mut documents) =
        (Vec::<String>::new(), Vec::<i64>::new(), Vec::<i32>::new());
    spi::rows(&sql, (), |row| {
        let (entry, node) = (row.get::<i64>(2), row.get::<i64>(3));
        if !delivered(Receipt { entry: EntryId(entry as u64), node: NodeId(node as u64) }) {
            places.push(row.get(1));
            nodes.push(node);
            documents.push(row.get(4));
        }
    });
    let keep = format!(
        "INSERT INTO ring_store.hints (node, xact, entry, documents, writes)
         SELECT owed.node, xact, entry, owed.documents, writes
         FROM unnest($1, $2, $3) AS owed (place, node, documents),
         LATERAL (SELECT * FROM ring_store.{name} WHERE ctid = place::tid OFFSET 0) AS entries"
    );
    if !places.is_empty() {
        spi::execute(&keep, (places, nodes, documents));
    }
    spi::execute(&format!("TRUNCATE ring_store.{name}"), ());
    true
}

pub fn hinted_nodes(_: &Tables, members: &[NodeId]) -> Vec<NodeId> {
    let sql = "SELECT member FROM unnest($1) AS member,
               LATERAL (SELECT FROM ring_store.hints WHERE node = member LIMIT 1) AS any_hint";
    spi::rows(sql, (sql_ids(members),), |row| NodeId(row.get::<i64>(1) as u64))
}

pub fn hints(_: &Tables, node: NodeId, budget_bytes: usize) -> Vec<Hint> {
    let sql = "SELECT xact, entry, writes FROM ring_store.hints WHERE node = $1 ORDER BY xact, entry LIMIT $2";
    spi::query(sql, (node.0 as i64, HINTS_PER_DELIVERY), |rows| {
        let mut bytes = 0;
        let within_budget = |row: &spi::Row| {
            let writes: Vec<u8> = (bytes < budget_bytes).then(|| row.get(3))?;
            bytes += writes.len();
            let place = (row.get::<i64>(1) as u64, EntryId(row.get::<i64>(2) as u64));
            Some(Hint { place, writes: STORED.decode(&writes).or_raise() })
        };
        rows.iter().map_while(within_budget).collect()
    })
}

pub fn remove_hints(_: &Tables, node: NodeId, places: &[HintPlace]) {
    let sql = "DELETE FROM ring_store.hints WHERE ctid = ANY (ARRAY(
                   SELECT (SELECT ctid FROM ring_store.hints WHERE (node, xact, entry) = ($1, done.xact, done.entry))
                   FROM unnest($2, $3) AS done (xact, entry)))";
    let (xacts, entries): (Vec<i64>, Vec<i64>) =
        places.iter().map(|&(xact, entry)| (xact as i64, entry.0 as i64)).unzip();
    spi::execute(sql, (node.0 as i64, xacts, entries));
}

/// How many document writes wait in hints for this node.
pub fn hinted_documents(_: &Tables, node: NodeId) -> i64 {
    let sql = "SELECT coalesce(sum(documents), 0) FROM ring_store.hints WHERE node = $1";
    spi::query(sql, (node.0 as i64,), |rows| rows[0].get(1))
}

fn sql_ids(nodes: &[NodeId]) -> Vec<i64> {
    nodes.iter().map(|node| node.0 as i64).collect()
}
