//! Stores this node's incarnation counters, and those that it last heard from its peers, for
//! [`ring_core::control::incarnation`]. Writers and `txn::transaction` report commits here.
//!
//! The counter rises only after the commit that it stands for. Otherwise a backup could have the
//! count without the write, and a restored node would not be fenced.

pub mod directory;
pub mod displacement;

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;

use ring_core::document::version::NodeId;
use ring_core::ports::store::Store;
use ring_core::protocol::incarnation::IncarnationCounter;

use super::Tables;
use crate::pg::shmem::shared;
use crate::pg::{spi, sql_id, xact};

thread_local! {
    /// Whether the current transaction has written what the next incarnation counter must stand
    /// for.
    static IS_WRITING: Cell<bool> = const { Cell::new(false) };
}

/// Flushes this transaction's commit, and makes it raise the incarnation counter. Every transaction
/// whose loss would break a promise calls this.
pub(super) fn commit_durably() {
    note_write();
    xact::commit_durably();
}

/// As [`commit_durably`], but leaves it to the caller to ask for a flush. The counter's own commit
/// flushes all that came before it.
pub(super) fn note_write() {
    super::refusals::refuse_if_standalone();
    IS_WRITING.set(true);
}

/// Lets the incarnation counter rise, if the transaction wrote and has committed. A counter that
/// rose before the commit could be in a backup that lacks the write.
pub fn end_transaction(has_committed: bool) {
    if IS_WRITING.take() && has_committed {
        let has_written = &shared().this_database().has_written;
        // Reading first keeps the cache line shared among the cores.
        if !has_written.load(SeqCst) {
            has_written.store(true, SeqCst);
        }
    }
}

pub fn begin_incarnation(tables: &Tables, incarnation: u64) {
    xact::commit_durably();
    if !directory::is_copy(tables) {
        directory::adopt(tables);
    }
    spi::execute("UPDATE ring_store.runs SET is_current = false WHERE is_current", ());
    spi::execute("INSERT INTO ring_store.runs VALUES ($1, 0, true)", (incarnation as i64,));
}

/// This node's counter, raised first if it has written since the last call. So an idle node writes
/// nothing.
pub(super) fn own_incarnation_counter(_: &Tables) -> Option<IncarnationCounter> {
    if shared().this_database().has_written.swap(false, SeqCst) {
        xact::commit_durably();
        spi::execute("UPDATE ring_store.runs SET count = count + 1 WHERE is_current", ());
    }
    spi::rows("SELECT run, count FROM ring_store.runs WHERE is_current", (), counter).pop()
}

pub(super) fn count_of_incarnation(_: &Tables, incarnation: u64) -> Option<u64> {
    spi::rows(
        "SELECT run, count FROM ring_store.runs WHERE run = $1",
        (incarnation as i64,),
        counter,
    )
    .pop()
    .map(|its| its.count)
}

pub(super) fn incarnation_counter_of(tables: &Tables, node: NodeId) -> Option<IncarnationCounter> {
    let sql = "SELECT run, count FROM ring_store.marks WHERE node = $1 AND cluster = $2";
    spi::rows(sql, (node.0 as i64, sql_id(tables.cluster().id)), counter).pop()
}

pub fn remember(tables: &Tables, cluster: uuid::Uuid, node: NodeId, counter: IncarnationCounter) {
    if incarnation_counter_of(tables, node) != Some(counter) {
        spi::execute(
            "INSERT INTO ring_store.marks VALUES ($1, $2, $3, $4)
             ON CONFLICT (node) DO UPDATE SET cluster = $2, run = $3, count = $4",
            (node.0 as i64, sql_id(cluster), counter.incarnation as i64, counter.count as i64),
        );
    }
}

fn counter(row: &spi::Row) -> IncarnationCounter {
    IncarnationCounter { incarnation: row.get::<i64>(1) as u64, count: row.get::<i64>(2) as u64 }
}
