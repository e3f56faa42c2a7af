//! Postgres transactions: their callbacks, their properties, subtransactions that catch errors, and
//! the transactions that workers run. Most layers call it. An error is only ever caught together
//! with a rollback, since Postgres's state is otherwise undefined after one.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::panic::AssertUnwindSafe;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use pgrx::pg_sys::panic::CaughtError;
use pgrx::pg_sys::{self, SubXactEvent, XactEvent};
use pgrx::{PgSqlErrorCode, PgTryBuilder, pg_guard};

#[derive(Clone, Copy)]
pub enum TransactionEvent {
    /// An error still rolls the transaction back.
    PreCommit,
    PrePrepare,
    /// In this event and all that follow, an error restarts the whole server.
    Committed,
    Aborted,
    Prepared,
    SavepointMade(u32),
    SavepointReleased(u32),
    SavepointRolledBack(u32),
}

/// The bits of an error code that hold its first two characters.
pub(super) const SQLSTATE_CLASS: c_int = (1 << 12) - 1;

static LISTENER: OnceLock<fn(TransactionEvent)> = OnceLock::new();

/// What the current transaction has asked of its commit. The greatest request counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Flush {
    AsUsual,
    Lazy,
    Forced,
    /// Forced even if the transaction has written nothing.
    WithEarlier,
}

thread_local! {
    static FLUSH: Cell<Flush> = const { Cell::new(Flush::AsUsual) };
}

/// Registers `listener` for transaction and savepoint events. Postgres runs callbacks in reverse
/// order of registration. So ours, being preloaded, hears of a commit after those of foreign data
/// wrappers have had their chance to fail it.
pub fn listen(listener: fn(TransactionEvent)) {
    #[pg_guard]
    extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
        tell(match event {
            XactEvent::XACT_EVENT_PRE_COMMIT => TransactionEvent::PreCommit,
            XactEvent::XACT_EVENT_PRE_PREPARE => TransactionEvent::PrePrepare,
            XactEvent::XACT_EVENT_COMMIT => TransactionEvent::Committed,
            XactEvent::XACT_EVENT_ABORT => TransactionEvent::Aborted,
            XactEvent::XACT_EVENT_PREPARE => TransactionEvent::Prepared,
            _ => return,
        });
    }
    #[pg_guard]
    extern "C-unwind" fn on_savepoint(
        event: SubXactEvent::Type,
        id: u32,
        _parent: u32,
        _argument: *mut c_void,
    ) {
        tell(match event {
            SubXactEvent::SUBXACT_EVENT_START_SUB => TransactionEvent::SavepointMade(id),
            SubXactEvent::SUBXACT_EVENT_COMMIT_SUB => TransactionEvent::SavepointReleased(id),
            SubXactEvent::SUBXACT_EVENT_ABORT_SUB => TransactionEvent::SavepointRolledBack(id),
            _ => return,
        });
    }
    fn tell(event: TransactionEvent) {
        LISTENER.get().inspect(|listener| listener(event));
        match event {
            TransactionEvent::PreCommit if FLUSH.get() == Flush::Lazy => {
                super::guc::set_local(c"synchronous_commit", c"off");
            }
            // Only a transaction with an id has a commit record to flush.
            TransactionEvent::PreCommit if FLUSH.get() == Flush::WithEarlier && !is_flushed() => {
                number();
            }
            TransactionEvent::Committed
            | TransactionEvent::Aborted
            | TransactionEvent::Prepared => {
                FLUSH.set(Flush::AsUsual);
            }
            _ => {}
        }
    }
    LISTENER.get_or_init(|| listener);
    // SAFETY: the callbacks live as long as the process, and take no argument.
    unsafe {
        pg_sys::RegisterXactCallback(Some(on_transaction), null_mut());
        pg_sys::RegisterSubXactCallback(Some(on_savepoint), null_mut());
    }
}

/// Whether SQL can run now. A parallel query allows no new snapshot.
pub fn can_query() -> bool {
    // SAFETY: both calls take no pointers, and only read this process's transaction state.
    unsafe { pg_sys::IsTransactionState() && !pg_sys::IsInParallelMode() }
}

/// The current subtransaction's id. Ids ascend within a transaction, so every subtransaction that
/// began inside this one has a higher id.
pub fn subtransaction() -> u32 {
    // SAFETY: the call takes no pointers, and only reads this process's transaction state.
    unsafe { pg_sys::GetCurrentSubTransactionId() }
}

/// As [`number`], or 0 if the transaction has none yet.
pub fn number_if_any() -> u64 {
    // SAFETY: the call takes no pointers, and only reads this process's transaction state.
    unsafe { pg_sys::GetTopFullTransactionIdIfAny() }.value
}

pub fn is_in_recovery() -> bool {
    // SAFETY: reads shared state that every backend may read.
    unsafe { pg_sys::RecoveryInProgress() }
}

/// REPEATABLE READ or SERIALIZABLE.
pub fn promises_isolation() -> bool {
    // SAFETY: reads a setting that only this process's main thread touches.
    unsafe { pg_sys::XactIsoLevel >= pg_sys::XACT_REPEATABLE_READ as c_int }
}

pub fn is_serializable() -> bool {
    // SAFETY: reads a setting that only this process's main thread touches.
    unsafe { pg_sys::XactIsoLevel == pg_sys::XACT_SERIALIZABLE as c_int }
}

pub fn refuse_if_read_only(call: &CStr) {
    // SAFETY: `call` is a valid C string, which Postgres only copies into an error message.
    unsafe {
        pg_sys::PreventCommandIfReadOnly(call.as_ptr());
        pg_sys::PreventCommandIfParallelMode(call.as_ptr());
    }
}

/// Clears the read-only flag, so that a commit can store the writes that were made before
/// `SET TRANSACTION READ ONLY`.
pub fn allow_writes_at_commit() {
    // SAFETY: sets a flag that the next transaction sets anew.
    unsafe { pg_sys::XactReadOnly = false };
}

/// Makes the rest of the transaction read-only. A subtransaction cannot undo that.
pub fn become_read_only() {
    // SAFETY: sets a flag that the next transaction sets anew.
    unsafe { pg_sys::XactReadOnly = true };
}

/// The transaction's 64-bit id, which is assigned now if need be. Ids ascend over a server's life,
/// and do not wrap.
pub fn number() -> u64 {
    // SAFETY: callers are in a transaction that may write.
    unsafe { pg_sys::GetTopFullTransactionId() }.value
}

/// The transaction's start time. It tells this transaction from the session's previous one, unless
/// both began in the same statement or microsecond.
pub fn began_at() -> pg_sys::TimestampTz {
    // SAFETY: the call takes no pointers, and only reads this process's transaction state.
    unsafe { pg_sys::GetCurrentTransactionStartTimestamp() }
}

/// The command that a write made now belongs to. The next command then gets a higher number.
pub fn writing_command() -> u32 {
    // SAFETY: callers are in a transaction that may write, and so not in parallel mode.
    unsafe { pg_sys::GetCurrentCommandId(true) }
}

/// The first of this transaction's commands whose writes the running statement must not see.
pub fn reading_command() -> u32 {
    // SAFETY: the active snapshot is read only if there is one.
    unsafe {
        if pg_sys::ActiveSnapshotSet() { (*pg_sys::GetActiveSnapshot()).curcid } else { u32::MAX }
    }
}

/// Flushes this transaction's commit, whatever `synchronous_commit` says.
pub fn commit_durably() {
    FLUSH.set(FLUSH.get().max(Flush::Forced));
    // SAFETY: sets a flag that the next transaction clears.
    unsafe { pg_sys::ForceSyncCommit() };
}

/// Makes this transaction's commit flush all earlier ones, and so all that it may yet read. If those
/// are on disk by then, it writes nothing for that.
pub fn flush_earlier_commits() {
    commit_durably();
    FLUSH.set(Flush::WithEarlier);
}

fn is_flushed() -> bool {
    // SAFETY: both calls only read positions in shared memory, and the time line is not asked for.
    unsafe { pg_sys::GetXLogInsertRecPtr() <= pg_sys::GetFlushRecPtr(null_mut()) }
}

/// Lets this transaction commit with no flush and no wait for a standby, unless it also calls
/// [`commit_durably`].
pub fn commit_lazily() {
    FLUSH.set(FLUSH.get().max(Flush::Lazy));
}

/// A caught error, which ended a worker's transaction or a subtransaction.
pub struct Aborted {
    pub code: PgSqlErrorCode,
    pub message: String,
    pub hint: Option<String>,
}

impl Aborted {
    fn of(caught: &CaughtError) -> Aborted {
        let (CaughtError::PostgresError(report)
        | CaughtError::ErrorReport(report)
        | CaughtError::RustPanic { ereport: report, .. }) = caught;
        let hint = report.hint().map(String::from);
        Aborted { code: report.sql_error_code(), message: report.message().into(), hint }
    }

    /// Whether a bad value may have caused the error. Functions reject values with all sorts of
    /// codes, so this works by ruling out the errors that are about the server or the transaction.
    pub fn is_data_error(&self) -> bool {
        use PgSqlErrorCode::*;
        let other_classes = [
            ERRCODE_CONNECTION_EXCEPTION,
            ERRCODE_INVALID_TRANSACTION_STATE,
            ERRCODE_TRANSACTION_ROLLBACK,
            ERRCODE_INSUFFICIENT_RESOURCES,
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            ERRCODE_OPERATOR_INTERVENTION,
            ERRCODE_SYSTEM_ERROR,
        ];
        match self.code {
            ERRCODE_DATA_CORRUPTED | ERRCODE_INDEX_CORRUPTED => false,
            // An expression tried to write.
            ERRCODE_READ_ONLY_SQL_TRANSACTION => true,
            code => other_classes
                .into_iter()
                .all(|class| code as c_int & SQLSTATE_CLASS != class as c_int),
        }
    }
}

/// Runs `work` in a subtransaction. A data error rolls that back and gives None, and any other
/// error is raised again.
pub fn unless_data_error<T>(work: impl FnOnce() -> T) -> Option<T> {
    catching_data_errors(work).ok()
}

/// As [`unless_data_error`], with the error's message.
pub fn catching_data_errors<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catching(Aborted::is_data_error, work).map_err(|aborted| aborted.message)
}

/// Runs `work` in a subtransaction. An error rolls that back, and is returned if `is_expected`
/// accepts it, or else raised again.
pub fn catching<T>(
    is_expected: fn(&Aborted) -> bool,
    work: impl FnOnce() -> T,
) -> Result<T, Aborted> {
    // SAFETY: these are the steps of a PL/pgSQL block with an exception handler. Context callbacks
    // are set aside, so that none restates the error before we have seen it.
    unsafe {
        let (context, owner, callbacks) = (
            pg_sys::CurrentMemoryContext,
            pg_sys::CurrentResourceOwner,
            pg_sys::error_context_stack,
        );
        pg_sys::BeginInternalSubTransaction(null());
        pg_sys::MemoryContextSwitchTo(context);
        pg_sys::error_context_stack = null_mut();
        // Under `exit_on_error`, even an error that we expect would end the session.
        let exits = (&raw mut pg_sys::ExitOnAnyError).replace(false);
        let result = PgTryBuilder::new(AssertUnwindSafe(|| Ok(work())))
            .catch_others(|caught| Err(Box::new(caught)))
            .execute();
        pg_sys::ExitOnAnyError = exits;
        pg_sys::error_context_stack = callbacks;
        match result {
            Ok(_) => pg_sys::ReleaseCurrentSubTransaction(),
            Err(_) => pg_sys::RollbackAndReleaseCurrentSubTransaction(),
        }
        pg_sys::MemoryContextSwitchTo(context);
        pg_sys::CurrentResourceOwner = owner;
        result.map_err(|caught| match Aborted::of(&caught) {
            aborted if is_expected(&aborted) => aborted,
            _ => caught.rethrow(),
        })
    }
}

/// Runs `work` in a new transaction of a worker, and returns any error after aborting. The commit
/// is flushed, since sessions and peers act on what it wrote, unless `work` calls [`commit_lazily`].
pub fn run<T>(work: impl FnOnce() -> T) -> Result<T, Aborted> {
    // SAFETY: workers call this outside any transaction, and the pair of calls is balanced.
    let attempt = || unsafe {
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        let result = work();
        if FLUSH.get() == Flush::AsUsual {
            commit_durably();
        }
        pg_sys::CommitTransactionCommand();
        Ok(result)
    };
    let result = PgTryBuilder::new(AssertUnwindSafe(attempt))
        .catch_others(|caught| Err(Aborted::of(&caught)))
        .execute();
    // SAFETY: an abort is valid in any state, and statistics are reported outside a transaction, as
    // required. Without that report, autovacuum would not learn of our dead rows.
    unsafe {
        if result.is_err() {
            pg_sys::AbortCurrentTransaction();
        }
        pg_sys::pgstat_report_stat(false);
    }
    result
}
