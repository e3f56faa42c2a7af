//! A non-blocking libpq connection to a peer, for the link. It logs in, prepares one statement, and
//! then runs it in a pipeline, each call in a transaction of its own.
//!
//! In a pipeline, a statement's result arrives before its commit. So a result is handed out only
//! once the sync after it has arrived without an error. Otherwise a write could be acknowledged and
//! then rolled back.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{NonNull, null, null_mut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use pq_sys::{
    ConnStatusType, ExecStatusType, PGconn, PGresult, PostgresPollingStatusType as Polling,
};
use ring_core::transport::socket::Broken;

use super::conninfo::Options;
use super::wait::Interest;
use super::{c_string, copy_c_string, os};

const STATEMENT: &CStr = c"serve";
const BINARY: c_int = 1;
/// File descriptors that connections leave unused. Postgres needs some to wait and to attach a
/// channel, and raises an error if it gets none.
const SPARE_FILES: u64 = 128;

static OPEN: AtomicU64 = AtomicU64::new(0);

/// The server rolled a call back.
pub struct RolledBack {
    pub sqlstate: String,
    pub message: String,
}

enum Phase {
    LoggingIn { writing: bool },
    Preparing,
    Ready,
}

pub struct Connection {
    raw: NonNull<PGconn>,
    sql: CString,
    phase: Phase,
    serial: u64,
    has_unflushed: bool,
    /// The result of the call whose sync has not arrived yet.
    result: Option<Result<Bytes, RolledBack>>,
}

fn next_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    SERIAL.fetch_add(1, Relaxed)
}

impl Connection {
    /// Starts to connect. `options` must give a `hostaddr` or a socket directory, or libpq blocks
    /// to resolve the host. `sql` takes one `bytea` and returns one.
    pub fn start(options: &Options, sql: &str) -> Result<Connection, Broken> {
        if OPEN.load(Relaxed) + SPARE_FILES >= os::file_limit() {
            return Err(Broken(
                "the dialling server may open no more files: raise its ulimit -n".into(),
            ));
        }
        let sql = c_string(sql);
        let keywords: Vec<CString> = options.keys().map(|keyword| c_string(keyword)).collect();
        let values: Result<Vec<CString>, _> =
            options.values().map(|value| CString::new(value.as_str())).collect();
        let values = values.map_err(|_| Broken("the address holds a NUL character".into()))?;
        let pointers = |texts: &[CString]| -> Vec<_> {
            texts.iter().map(|text| text.as_ptr()).chain([null()]).collect()
        };
        // SAFETY: both arrays end in null and outlive the call.
        let raw = unsafe {
            pq_sys::PQconnectStartParams(
                pointers(&keywords).as_ptr(),
                pointers(&values).as_ptr(),
                0,
            )
        };
        let raw = NonNull::new(raw).ok_or_else(|| Broken("out of memory".into()))?;
        OPEN.fetch_add(1, Relaxed);
        // libpq would print the peer's notices straight into our log, as if they were this
        // server's.
        extern "C" fn ignore(_argument: *mut c_void, _notice: *const c_char) {}
        // SAFETY: the connection is live, and the callback touches neither of its arguments.
        unsafe { pq_sys::PQsetNoticeProcessor(raw.as_ptr(), Some(ignore), null_mut()) };
        let phase = Phase::LoggingIn { writing: true };
        let connection = Connection {
            raw,
            sql,
            phase,
            serial: next_serial(),
            has_unflushed: false,
            result: None,
        };
        connection.check(true).map(|()| connection)
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Ready)
    }

    pub fn is_among(&self, sockets: &[c_int]) -> bool {
        self.interest().is_some_and(|interest| sockets.contains(&interest.socket))
    }

    /// What to wait for on the socket. None if libpq has closed the socket, since waiting on it
    /// would be an error.
    pub fn interest(&self) -> Option<Interest> {
        let (read, write) = match self.phase {
            Phase::LoggingIn { writing } => (!writing, writing),
            _ => (true, self.has_unflushed),
        };
        // SAFETY: `raw` is a valid connection until `drop`.
        let socket = unsafe { pq_sys::PQsocket(self.raw.as_ptr()) };
        (socket >= 0).then_some(Interest { serial: self.serial, socket, read, write })
    }

    /// Sends one call of the prepared statement. The connection must be ready.
    pub fn call(&mut self, argument: &[u8]) -> Result<(), Broken> {
        let (value, length) = (argument.as_ptr().cast::<c_char>(), argument.len() as c_int);
        // SAFETY: `raw` is valid until `drop`. Each parameter array has the one element declared,
        // and libpq copies the value.
        let queued = unsafe {
            pq_sys::PQsendQueryPrepared(
                self.raw.as_ptr(),
                STATEMENT.as_ptr(),
                1,
                &value,
                &length,
                &BINARY,
                BINARY,
            )
        };
        self.sync(queued == 1)
    }

    /// Makes progress when the socket is ready, and appends the results of finished calls, in
    /// order.
    pub fn advance(&mut self, finished: &mut Vec<Result<Bytes, RolledBack>>) -> Result<(), Broken> {
        if matches!(self.phase, Phase::LoggingIn { .. }) {
            return self.log_in();
        }
        if self.has_unflushed {
            self.flush()?;
        }
        // SAFETY: `raw` is a valid connection until `drop`.
        let consumed = unsafe { pq_sys::PQconsumeInput(self.raw.as_ptr()) } == 1;
        self.check(consumed)?;
        // One null ends a statement's results. Two in a row mean that nothing is pending.
        let mut nulls = 0;
        // SAFETY: `raw` is a valid connection until `drop`.
        while nulls < 2 && unsafe { pq_sys::PQisBusy(self.raw.as_ptr()) } == 0 {
            // SAFETY: `raw` is valid, and `QueryResult` takes sole ownership of the result. libpq
            // is not busy, so this does not block.
            let Some(result) =
                NonNull::new(unsafe { pq_sys::PQgetResult(self.raw.as_ptr()) }).map(QueryResult)
            else {
                nulls += 1;
                continue;
            };
            nulls = 0;
            match result.status() {
                ExecStatusType::PGRES_PIPELINE_SYNC => self.on_sync(finished)?,
                ExecStatusType::PGRES_TUPLES_OK | ExecStatusType::PGRES_COMMAND_OK => {
                    self.result = Some(Ok(result.value()))
                }
                ExecStatusType::PGRES_FATAL_ERROR | ExecStatusType::PGRES_PIPELINE_ABORTED => {
                    self.result = Some(Err(result.error()))
                }
                // Any other status must end the loop: libpq would return the start of a COPY
                // forever.
                _ => return Err(Broken("it does not answer as pg_ring does".into())),
            }
            self.check(true)?;
        }
        Ok(())
    }

    fn on_sync(&mut self, finished: &mut Vec<Result<Bytes, RolledBack>>) -> Result<(), Broken> {
        let result =
            self.result.take().ok_or_else(|| Broken("the server sent no result".into()))?;
        match (&self.phase, result) {
            (Phase::Ready, result) => finished.push(result),
            (_, Ok(_)) => self.phase = Phase::Ready,
            (_, Err(error)) => {
                return Err(Broken(format!("pg_ring is not usable there: {}", error.message)));
            }
        }
        Ok(())
    }

    fn log_in(&mut self) -> Result<(), Broken> {
        // libpq may replace its socket at any step.
        self.serial = next_serial();
        let raw = self.raw.as_ptr();
        // SAFETY: `raw` is valid until `drop`, and libpq copies the strings.
        unsafe {
            match pq_sys::PQconnectPoll(raw) {
                Polling::PGRES_POLLING_READING => self.phase = Phase::LoggingIn { writing: false },
                Polling::PGRES_POLLING_WRITING => self.phase = Phase::LoggingIn { writing: true },
                Polling::PGRES_POLLING_OK => {
                    self.phase = Phase::Preparing;
                    let queued = pq_sys::PQsetnonblocking(raw, 1) == 0
                        && pq_sys::PQenterPipelineMode(raw) == 1
                        && pq_sys::PQsendPrepare(
                            raw,
                            STATEMENT.as_ptr(),
                            self.sql.as_ptr(),
                            0,
                            null(),
                        ) == 1;
                    return self.sync(queued);
                }
                _ => return self.check(false),
            }
        }
        Ok(())
    }

    fn sync(&mut self, queued: bool) -> Result<(), Broken> {
        // SAFETY: `raw` is a valid connection until `drop`.
        self.check(queued && unsafe { pq_sys::PQpipelineSync(self.raw.as_ptr()) } == 1)?;
        self.flush()
    }

    fn flush(&mut self) -> Result<(), Broken> {
        // SAFETY: `raw` is a valid connection until `drop`.
        let state = unsafe { pq_sys::PQflush(self.raw.as_ptr()) };
        self.has_unflushed = state == 1;
        self.check(state >= 0)
    }

    fn check(&self, succeeded: bool) -> Result<(), Broken> {
        // SAFETY: the connection is live, and its message is copied at once.
        let message = unsafe {
            if succeeded && pq_sys::PQstatus(self.raw.as_ptr()) != ConnStatusType::CONNECTION_BAD {
                return Ok(());
            }
            copy_c_string(pq_sys::PQerrorMessage(self.raw.as_ptr())).unwrap_or_default()
        };
        // Indented lines are libpq's general advice.
        let causes: Vec<&str> = message.lines().filter(|line| !line.starts_with('\t')).collect();
        Err(Broken(causes.join("; ")))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
        // SAFETY: this value is the connection's only owner, so it is freed once and not used
        // again.
        unsafe { pq_sys::PQfinish(self.raw.as_ptr()) };
    }
}

struct QueryResult(NonNull<PGresult>);

impl QueryResult {
    fn status(&self) -> ExecStatusType {
        // SAFETY: the result is valid until `drop`.
        unsafe { pq_sys::PQresultStatus(self.0.as_ptr()) }
    }

    /// The first column of the first row, or no bytes if there is no such cell.
    fn value(&self) -> Bytes {
        let raw = self.0.as_ptr();
        // SAFETY: the result is live, the cell exists, and libpq gives its length.
        unsafe {
            if pq_sys::PQntuples(raw) < 1 || pq_sys::PQnfields(raw) < 1 {
                return Bytes::new();
            }
            let (start, length) = (pq_sys::PQgetvalue(raw, 0, 0), pq_sys::PQgetlength(raw, 0, 0));
            Bytes::copy_from_slice(std::slice::from_raw_parts(start.cast(), length as usize))
        }
    }

    fn error(&self) -> RolledBack {
        // SAFETY: the result is live, and a field is null or a valid string.
        let field = |code: u8| unsafe {
            copy_c_string(pq_sys::PQresultErrorField(self.0.as_ptr(), code.into()))
        };
        RolledBack {
            sqlstate: field(pq_sys::PG_DIAG_SQLSTATE).unwrap_or_default(),
            message: field(pq_sys::PG_DIAG_MESSAGE_PRIMARY).unwrap_or_default(),
        }
    }
}

impl Drop for QueryResult {
    fn drop(&mut self) {
        // SAFETY: this value is the result's only owner, so it is freed once and not used again.
        unsafe { pq_sys::PQclear(self.0.as_ptr()) };
    }
}
