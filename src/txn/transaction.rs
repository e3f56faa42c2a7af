//! The current transaction's write set and locks, tied to Postgres's commits, aborts and savepoints.
//! `api` and `table` record writes here, and Postgres's callbacks arrive at [`on_event`].
//!
//! No write leaves this process before the pre-commit callback, or a rollback could not undo it.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::SeqCst;

use pgrx::PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::CollectionId;
use ring_core::coordinator::commit::{AfterCommit, commit};
use ring_core::coordinator::write_set::{Floor, LogPosition, PendingChange, WriteSet};
use ring_core::document::key::Key;
use ring_core::ports::stats::{StatsKind, Timer};

use super::locks::{self, SavepointMark};
use super::{declarations, host};
use crate::pg::doubt::DOUBT;
use crate::pg::shmem::shared;
use crate::pg::spill::TempSpill;
use crate::pg::time::timeout::within_statement_timeout;
use crate::pg::xact::{self, TransactionEvent};
use crate::runtime::error::{self, OrRaise};
use crate::storage;

thread_local! {
    pub static WRITES: RefCell<WriteSet<TempSpill>> = RefCell::default();
    /// The id of each command that has written, in order, with the write set's position before that
    /// command's first write.
    static COMMANDS: RefCell<Vec<(u32, LogPosition)>> = const { RefCell::new(Vec::new()) };
    static SAVEPOINTS: RefCell<Vec<Savepoint>> = const { RefCell::new(Vec::new()) };
    /// The requests to send once Postgres has committed.
    static AFTER_COMMIT: Cell<Option<AfterCommit>> = const { Cell::new(None) };
    /// Whether this transaction created the extension, which other processes then cannot see yet.
    pub static CREATED_EXTENSION: Cell<bool> = const { Cell::new(false) };
}

struct Savepoint {
    id: u32,
    mark: LogPosition,
    commands: usize,
    locks: Option<SavepointMark>,
}

/// The write set's current position.
pub fn mark() -> LogPosition {
    WRITES.with_borrow(WriteSet::mark)
}

/// The position at which a reader sees no writes of `command` or of later commands, as with a
/// snapshot of a plain table.
pub fn mark_before(command: u32) -> LogPosition {
    COMMANDS.with_borrow(|commands| {
        let first_hidden = commands.partition_point(|&(earlier, _)| earlier < command);
        commands.get(first_hidden).map_or_else(mark, |&(_, before)| before)
    })
}

/// What this transaction has written to the document so far.
pub fn pending(collection: CollectionId, key: Key) -> Option<PendingChange> {
    WRITES.with_borrow(|writes| writes.pending(collection, key, writes.mark()))
}

/// Where the document's last write is, if that is at `mark` or after it.
pub fn written_since(collection: CollectionId, key: Key, mark: LogPosition) -> Option<LogPosition> {
    WRITES.with_borrow(|writes| writes.last_written(collection, key)).filter(|&at| at >= mark)
}

pub fn record(
    collection: CollectionId,
    key: Key,
    change: &PendingChange,
    level: Level,
    floor: Floor,
) {
    begin_write();
    WRITES.with_borrow_mut(|writes| writes.record(collection, key, change, level, floor));
}

/// Notes the current command for [`mark_before`]. Call it before adding anything to [`WRITES`].
pub fn begin_write() {
    storage::refusals::refuse_if_standalone();
    let command = xact::writing_command();
    COMMANDS.with_borrow_mut(|commands| {
        if commands.last().is_none_or(|&(last, _)| last != command) {
            commands.push((command, mark()));
        }
    });
}

pub fn on_event(event: TransactionEvent) {
    storage::ledger::listing::on_event(event);
    match event {
        TransactionEvent::PreCommit if has_work() => within_statement_timeout(pre_commit),
        TransactionEvent::PrePrepare if has_work() => error::new(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            "cannot PREPARE a transaction that has written or locked documents, or changed a collection",
        )
        .raise(),
        TransactionEvent::PreCommit | TransactionEvent::PrePrepare => {
            WRITES.take().into_spill().close()
        }
        TransactionEvent::Committed | TransactionEvent::Prepared => {
            storage::incarnation::end_transaction(true);
            end();
            if let Some(after) = AFTER_COMMIT.take() {
                host::send_only(|host| after.send(host));
            }
            locks::end(true);
        }
        TransactionEvent::Aborted => {
            storage::incarnation::end_transaction(false);
            AFTER_COMMIT.take();
            if end() {
                shared().this_database().doubts.fetch_add(1, SeqCst);
            }
            locks::end(false);
        }
        TransactionEvent::SavepointMade(id) => {
            let (commands, locks) = (COMMANDS.with_borrow(Vec::len), locks::mark_for_savepoint());
            let savepoint = Savepoint { id, mark: mark(), commands, locks };
            SAVEPOINTS.with_borrow_mut(|savepoints| savepoints.push(savepoint));
        }
        TransactionEvent::SavepointReleased(id) => drop(pop_savepoint(id)),
        TransactionEvent::SavepointRolledBack(id) => {
            declarations::forget_from(id);
            if let Some(Savepoint { mark, commands, locks, .. }) = pop_savepoint(id) {
                COMMANDS.with_borrow_mut(|all| all.truncate(commands));
                unless_exiting(|writes| writes.roll_back_to(mark));
                locks.into_iter().for_each(locks::roll_back_to);
            }
        }
    }
}

fn has_work() -> bool {
    has_writes() || locks::exist() || declarations::exist()
}

fn has_writes() -> bool {
    !WRITES.with_borrow(WriteSet::is_empty)
}

fn pre_commit() {
    // A displaced node, whose database has taken the place of another cluster's member, refuses to
    // commit. `ring.init` and `ring.join` are exempt, because they end that condition.
    if has_writes() || !["init", "join"].into_iter().any(declarations::has_call_of) {
        storage::incarnation::displacement::refuse_if_displaced(
            &storage::catalog::current().cluster,
        );
    }
    let mut writes = WRITES.take();
    xact::allow_writes_at_commit();
    let after = DOUBT.with(|doubt| {
        doubt.begin();
        let rest = declarations::DeclarationCommit::begin(&mut writes, &doubt.exposed);
        if writes.records().next().is_none() && !locks::exist() {
            rest.map(declarations::DeclarationCommit::finish);
            return AfterCommit::default();
        }
        let after = locks::for_commit(|locks| {
            storage::open(|tables| {
                host::run(async |host| {
                    let timer = Timer::start(host, StatsKind::Commit);
                    timer.stop(commit(host, tables, &mut writes, locks, &doubt.exposed).await)
                })
            })
        });
        let after = after.or_raise();
        rest.map(declarations::DeclarationCommit::finish);
        after
    });
    writes.into_spill().close();
    if !after.is_empty() || locks::exist() {
        host::connect();
        AFTER_COMMIT.set(Some(after));
    }
}

/// Resets the transaction's state. Returns whether other nodes may have its writes.
fn end() -> bool {
    unless_exiting(|writes| *writes = WriteSet::default());
    declarations::forget_from(0);
    COMMANDS.take();
    SAVEPOINTS.with_borrow_mut(Vec::clear);
    CREATED_EXTENSION.set(false);
    DOUBT.with(|doubt| doubt.end())
}

fn pop_savepoint(id: u32) -> Option<Savepoint> {
    SAVEPOINTS.with_borrow_mut(|savepoints| savepoints.pop_if(|innermost| innermost.id == id))
}

/// Changes the write set unless it is borrowed. A `FATAL` error aborts the transaction without
/// unwinding, so the code that it interrupted may still hold the borrow.
fn unless_exiting(change: impl FnOnce(&mut WriteSet<TempSpill>)) {
    WRITES.with(|writes| {
        if let Ok(mut writes) = writes.try_borrow_mut() {
            change(&mut writes);
        }
    });
}
