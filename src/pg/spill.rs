//! Holds the contents of a transaction's write set, for `txn`: the latest part in memory, and past
//! `work_mem` the rest in a temporary file.
//!
//! A commit reads the contents in key order, which is random access in the file. So this is not a
//! `BufFile`, which would fetch a whole block for each read.

use std::io;

use pgrx::PgSqlErrorCode::{ERRCODE_DISK_FULL, ERRCODE_IO_ERROR};
use pgrx::pg_sys;
use ring_core::coordinator::write_set::Spill;

use super::compat;

const BYTES_PER_WRITE: usize = 1 << 20;

/// Must not outlive the transaction that first writes to it, because an abort closes the file.
#[derive(Default)]
pub struct TempSpill {
    file: Option<pg_sys::File>,
    file_bytes: u64,
    memory: Vec<u8>,
    /// Who owns the file, if not the top-level transaction.
    owner: Option<pg_sys::ResourceOwner>,
}

impl TempSpill {
    /// For a plan node that is being initialized, and must close it when it ends. The file goes if
    /// the statement fails.
    pub fn of_statement() -> TempSpill {
        // SAFETY: copies a pointer from a global that only this process's main thread touches.
        TempSpill { owner: Some(unsafe { pg_sys::CurrentResourceOwner }), ..TempSpill::default() }
    }

    /// Closes the file. A transaction that commits must call this, since only an abort closes it
    /// silently.
    pub fn close(self) {
        if let Some(file) = self.file {
            // SAFETY: the file is open, and nothing can use it after this.
            unsafe { pg_sys::FileClose(file) };
        }
    }

    /// Moves the buffer to the file. If that fails, everything appended so far can still be read.
    fn empty_memory(&mut self) {
        let file = *self.file.get_or_insert_with(|| create_file(self.owner));
        write_all(file, &self.memory, self.file_bytes);
        self.file_bytes += self.memory.len() as u64;
        self.memory.clear();
    }
}

impl Spill for TempSpill {
    fn append(&mut self, bytes: &[u8]) -> u64 {
        // SAFETY: reads a setting that only this process's main thread touches.
        let memory_limit = unsafe { pg_sys::work_mem } as usize * 1024;
        if !self.memory.is_empty() && self.memory.len() + bytes.len() > memory_limit {
            self.empty_memory();
        }
        self.file_bytes + Spill::append(&mut self.memory, bytes)
    }

    fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let Some(file) = self.file.filter(|_| offset < self.file_bytes) else {
            return self.memory.read(offset - self.file_bytes, length);
        };
        let mut bytes = vec![0; length];
        // SAFETY: the file stays open until `close` or the transaction's abort, neither of which
        // `self` outlives.
        let read = unsafe { compat::read_file(file, &mut bytes, offset) };
        let read = usize::try_from(read).unwrap_or_else(|_| fail("read from"));
        assert_eq!(read, length, "a temporary file is shorter than what was written to it");
        bytes
    }

    fn overwrite(&mut self, offset: u64, bytes: &[u8]) {
        match self.file.filter(|_| offset < self.file_bytes) {
            Some(file) => write_all(file, bytes, offset),
            None => self.memory.overwrite(offset - self.file_bytes, bytes),
        }
    }
}

fn write_all(file: pg_sys::File, bytes: &[u8], offset: u64) {
    let mut done = 0;
    while done < bytes.len() {
        let part = &bytes[done..bytes.len().min(done + BYTES_PER_WRITE)];
        // SAFETY: callers pass a spill's file, which stays open until `close` or the transaction's
        // abort. The spill outlives neither.
        let written = unsafe { compat::write_file(file, part, offset + done as u64) };
        done += usize::try_from(written).unwrap_or_else(|_| fail("write to"));
    }
}

/// Opens a temporary file that belongs to `its_owner`, or else to the top-level transaction, so that
/// it outlives the statement or savepoint that happened to fill the buffer.
fn create_file(its_owner: Option<pg_sys::ResourceOwner>) -> pg_sys::File {
    // SAFETY: either owner outlives the spill. An abort resets the current one.
    unsafe {
        let owner = pg_sys::CurrentResourceOwner;
        pg_sys::CurrentResourceOwner = its_owner.unwrap_or(pg_sys::TopTransactionResourceOwner);
        pg_sys::PrepareTempTablespaces();
        let file = pg_sys::OpenTemporaryFile(false);
        pg_sys::CurrentResourceOwner = owner;
        file
    }
}

fn fail(verb: &str) -> ! {
    let cause = io::Error::last_os_error();
    let is_full = cause.kind() == io::ErrorKind::StorageFull;
    let code = if is_full { ERRCODE_DISK_FULL } else { ERRCODE_IO_ERROR };
    pgrx::ereport!(ERROR, code, format!("could not {verb} a temporary file: {cause}"));
}
