//! Stores the writes that this node owes to others: the outbox's two halves, the hints that they
//! are drained into, and the count of dropped hints. Commits append, and the maintenance worker
//! drains and delivers.
//!
//! An owed write must always show in one of those tables, because the GC watermark advances once
//! [`backlog`] no longer finds it.

use std::sync::atomic::Ordering::SeqCst;

use pgrx::pg_sys::Oid;
use ring_core::document::version::NodeId;
use ring_core::ports::outbox::{OutboxTables, Owed};
use ring_core::ports::task_store::{Hint, HintPlace};
use ring_core::protocol::copies::Write;
use ring_core::protocol::outbox::{Backlog, DroppedHints, EntryId, OutboxEntry, Receipt};

use super::Tables;
use crate::pg::lock::Mode;
use crate::pg::shmem::shared;
use crate::pg::{self, spi};
use crate::runtime::error::OrRaise;
use crate::runtime::settings;

const HINTS_PER_DELIVERY: i64 = 1000;
/// The bytes that an entry takes on disk, besides its writes.
const ENTRY_BYTES: u64 = 150;
/// An entry counts this many times its size, because a drain copies it into a hint for each node
/// while its half still exists.
const COPIES_IN_DRAIN: u64 = 3;
/// When no node has hints waiting, their table is truncated only if its files are larger than this.
const SPARE_HINT_BYTES: i64 = 128 << 10;

const ADD_TO_DROPPED: &str =
    "ON CONFLICT (node, is_claimed) DO UPDATE SET documents = debt.documents + excluded.documents,
    oldest_xact = least(debt.oldest_xact, excluded.oldest_xact),
    newest_xact = greatest(debt.newest_xact, excluded.newest_xact)";

pub(super) fn bytes() -> u64 {
    shared().this_database().outbox_bytes.load(SeqCst)
}

/// Outbox space that a commit has reserved and not yet filled. The next measurement of the files
/// cancels the reservation.
#[derive(Clone, Copy, Default)]
pub(super) struct OutboxReservation {
    bytes: u64,
    measurement: u64,
}

impl OutboxReservation {
    fn still_counted(self) -> OutboxReservation {
        let measurement = shared().this_database().outbox_measurements.load(SeqCst);
        if measurement == self.measurement {
            self
        } else {
            OutboxReservation { bytes: 0, measurement }
        }
    }
}

/// Reserves room for `more` bytes, and returns whether there was any. Checking and reserving are
/// one atomic step, or concurrent commits could all count on the same room.
///
/// A tenth of the limit is held back for entries that omit their writes, and for the next drain.
pub(super) fn claim_room(tables: &Tables, more: usize) -> bool {
    let claim = tables.outbox_claim.get().still_counted();
    let lacking = (COPIES_IN_DRAIN * more as u64).saturating_sub(claim.bytes);
    let take =
        |bytes| Some(bytes + lacking).filter(|&sum| sum <= settings::outbox_limit() / 10 * 9);
    let has_room = shared().this_database().outbox_bytes.try_update(SeqCst, SeqCst, take).is_ok();
    if has_room {
        tables.outbox_claim.set(OutboxReservation { bytes: claim.bytes + lacking, ..claim });
    }
    has_room
}

/// Corrects the outbox's byte count from the size of its files, since dead rows take disk too.
fn measure() {
    let sql = "SELECT pg_total_relation_size('ring_store.hints') + $1 *
               (pg_total_relation_size('ring_store.outbox_0') + pg_total_relation_size('ring_store.outbox_1'))";
    let (slot, counted) = (shared().this_database(), bytes());
    slot.outbox_measurements.fetch_add(1, SeqCst);
    let found: i64 = spi::query(sql, (COPIES_IN_DRAIN as i64,), |rows| rows[0].get(1));
    // The sizes may not include what was added during the query, so that stays counted.
    slot.outbox_bytes.update(SeqCst, SeqCst, |now| found as u64 + now.saturating_sub(counted));
}

fn active_half() -> usize {
    shared().this_database().second_half_is_active.load(SeqCst).into()
}

pub fn swap_halves() {
    shared().this_database().second_half_is_active.fetch_not(SeqCst);
}

pub(super) fn append(tables: &Tables, entry: &OutboxEntry) {
    super::incarnation::commit_durably();
    let name = format!("outbox_{}", tables.outbox_half.get_or_init(active_half));
    let table = pg::catalog::relation("ring_store", &name).expect("the outbox exists");
    let owed = entry.owed.iter().map(|&(node, documents)| (node.0 as i64, documents as i32));
    let (nodes, documents): (Vec<i64>, Vec<i32>) = owed.unzip();
    let writes =
        if entry.writes.is_empty() { Default::default() } else { Write::to_stored(&entry.writes) };
    pg::heap::append(
        table,
        (pg::xact::number() as i64, entry.id.0 as i64, nodes, documents, &writes[..]),
    );
    let bytes = COPIES_IN_DRAIN * (ENTRY_BYTES + writes.len() as u64);
    let claim = tables.outbox_claim.get().still_counted();
    shared().this_database().outbox_bytes.fetch_add(bytes.saturating_sub(claim.bytes), SeqCst);
    tables
        .outbox_claim
        .set(OutboxReservation { bytes: claim.bytes.saturating_sub(bytes), ..claim });
}

/// The range of transactions whose writes are still owed.
///
/// TRUNCATE ignores snapshots, so a concurrent drain could hide entries. So the halves are read
/// first, which locks them against the next drain, and the other tables with later snapshots, which
/// see what the last drain moved.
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
    spans.extend(spi::rows(
        "SELECT min(oldest_xact), max(newest_xact) FROM ring_store.debts",
        (),
        span,
    ));
    let (oldest, newest) =
        spans.into_iter().flatten().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
    Some(Backlog { oldest: oldest as u64, newest: newest as u64 })
}

fn half_table(half: usize) -> Option<Oid> {
    pg::catalog::relation("ring_store", &format!("outbox_{half}"))
}

/// Runs `insert`, which reads these entries of the half from a CTE named `owed`.
fn insert_from_entries(half: usize, owed: Vec<Owed<String>>, insert: &str) {
    let sql = format!(
        "WITH owed AS NOT MATERIALIZED (
             SELECT owed.node, xact, entry, owed.documents, writes
             FROM unnest($1, $2, $3) AS owed (place, node, documents),
             LATERAL (SELECT * FROM ring_store.outbox_{half} WHERE ctid = place::tid OFFSET 0) AS entries)
         {insert}"
    );
    let columns: (Vec<_>, Vec<_>, Vec<_>) =
        owed.into_iter().map(|it| (it.row, it.receipt.node.0 as i64, it.count as i32)).collect();
    spi::execute(&sql, columns);
}

impl OutboxTables for Tables {
    /// A `ctid`, which stays the same while the half is locked.
    type Row = String;

    fn active_half(&self) -> usize {
        active_half()
    }

    fn is_empty(&self, half: usize) -> bool {
        let sql = "SELECT pg_relation_size($1::regclass) = 0";
        half_table(half).is_some_and(|table| spi::query(sql, (table,), |rows| rows[0].get(1)))
    }

    fn try_lock(&self, half: usize) -> bool {
        half_table(half).is_some_and(|table| pg::lock::try_table(table, Mode::AccessExclusive))
    }

    fn owed(&self, half: usize) -> Vec<Owed<String>> {
        let sql = format!(
            "SELECT ctid::text, entry, node, count, octet_length(writes) > 0
             FROM ring_store.outbox_{half}, unnest(nodes, documents) AS owed (node, count)"
        );
        spi::rows(&sql, (), |row| Owed {
            row: row.get(1),
            receipt: Receipt {
                entry: EntryId(row.get::<i64>(2) as u64),
                node: NodeId(row.get::<i64>(3) as u64),
            },
            count: row.get::<i32>(4) as u32,
            has_writes: row.get(5),
        })
    }

    fn add_hints(&self, half: usize, owed: Vec<Owed<String>>) {
        insert_from_entries(half, owed, "INSERT INTO ring_store.hints SELECT * FROM owed");
    }

    fn add_dropped_hints(&self, half: usize, owed: Vec<Owed<String>>) {
        let insert = format!(
            "INSERT INTO ring_store.debts AS debt
             SELECT node, sum(documents), min(xact), max(xact) FROM owed GROUP BY node {ADD_TO_DROPPED}"
        );
        insert_from_entries(half, owed, &insert);
    }

    fn truncate(&self, half: usize) {
        spi::execute(&format!("TRUNCATE ring_store.outbox_{half}"), ());
    }

    fn measure(&self) {
        measure();
    }

    fn hinted_among(&self, nodes: &[NodeId]) -> Vec<NodeId> {
        let sql = "SELECT member FROM unnest($1) AS member,
                   LATERAL (SELECT FROM ring_store.hints WHERE node = member LIMIT 1) AS any_hint";
        spi::rows(sql, (sql_ids(nodes),), |row| NodeId(row.get::<i64>(1) as u64))
    }

    /// Truncates the table, because vacuum would not shrink its files, and an old snapshot can keep
    /// vacuum from doing anything.
    fn free_hints(&self) {
        let sql = "SELECT 'ring_store.hints'::regclass::oid WHERE pg_total_relation_size('ring_store.hints') > $1";
        if let Some(table) = spi::rows(sql, (SPARE_HINT_BYTES,), |row| row.get(1)).pop()
            && pg::lock::try_table(table, Mode::AccessExclusive)
        {
            spi::execute("TRUNCATE ring_store.hints", ());
        }
    }
}

/// Records that these nodes missed a background write, which has no outbox entry, so that a repair
/// follows.
pub fn add_dropped_hints(_: &Tables, nodes: &[NodeId]) {
    if !nodes.is_empty() {
        let sql = format!(
            "INSERT INTO ring_store.debts AS debt SELECT unnest($1), 1, $2, $2 {ADD_TO_DROPPED}"
        );
        spi::execute(&sql, (sql_ids(nodes), pg::xact::number() as i64));
    }
}

pub(super) fn receivers(_: &Tables) -> Vec<NodeId> {
    spi::rows("SELECT DISTINCT node FROM ring_store.debts", (), |row| {
        NodeId(row.get::<i64>(1) as u64)
    })
}

/// Claims the dropped hints for a repair, and returns them. Later ones are counted in a separate
/// row, so that the repair can clear these even if more keep coming.
pub fn claim_dropped_hints(_: &Tables) -> Vec<DroppedHints> {
    let claim = format!(
        "WITH unclaimed AS (DELETE FROM ring_store.debts WHERE NOT is_claimed RETURNING *)
         INSERT INTO ring_store.debts AS debt
         SELECT node, documents, oldest_xact, newest_xact, true FROM unclaimed {ADD_TO_DROPPED}"
    );
    spi::execute(&claim, ());
    spi::rows(
        "SELECT node, documents FROM ring_store.debts WHERE is_claimed ORDER BY node",
        (),
        |row| DroppedHints {
            node: NodeId(row.get::<i64>(1) as u64),
            writes: row.get::<i64>(2) as u64,
        },
    )
}

pub fn clear_dropped_hints(_: &Tables, dropped_hints: &[DroppedHints]) {
    for dropped in dropped_hints {
        let sql = "DELETE FROM ring_store.debts WHERE node = $1 AND is_claimed AND documents = $2";
        spi::execute(sql, (dropped.node.0 as i64, dropped.writes as i64));
    }
}

pub fn hints(_: &Tables, node: NodeId, budget_bytes: usize) -> Vec<Hint> {
    let sql = "SELECT xact, entry, writes FROM ring_store.hints WHERE node = $1 ORDER BY xact, entry LIMIT $2";
    spi::query(sql, (node.0 as i64, HINTS_PER_DELIVERY), |rows| {
        let mut bytes = 0;
        let within_budget = |row: &spi::Row| {
            let writes: Vec<u8> = (bytes < budget_bytes).then(|| row.get(3))?;
            bytes += writes.len();
            let place = (row.get::<i64>(1) as u64, EntryId(row.get::<i64>(2) as u64));
            Some(Hint { place, writes: Write::from_stored(&writes).or_raise() })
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

/// How many document writes wait for this node, in hints or as a record of dropped hints.
pub fn owed_documents(_: &Tables, node: NodeId) -> i64 {
    let sql = "SELECT coalesce(sum(documents), 0) + coalesce((SELECT sum(documents)::bigint FROM ring_store.debts WHERE node = $1), 0)
               FROM ring_store.hints WHERE node = $1";
    spi::query(sql, (node.0 as i64,), |rows| rows[0].get(1))
}

fn sql_ids(nodes: &[NodeId]) -> Vec<i64> {
    nodes.iter().map(|node| node.0 as i64).collect()
}
