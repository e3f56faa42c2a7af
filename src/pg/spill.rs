//! A write set's contents: the last part in memory, and the rest in a temporary file.
//!
//! A commit reads them in the order of their keys, which is no order in the file. So this is not a
//! `BufFile`, which would fetch a whole block for each.

use std::io;

use pgrx::PgSqlErrorCode::{ERRCODE_DISK_FULL, ERRCODE_IO_ERROR};
use pgrx::pg_sys;
use ring_core::coordinator::write_set::Spill;

use super::compat;

const BYTES_PER_WRITE: usize = 1 << 20;

/// Must not outlive the transaction that first writes to it, which frees the file if it aborts.
#[derive(Default)]
pub struct TempSpill {
    file: Option<pg_sys::File>,
    file_bytes: u64,
    memory: Vec<u8>,
}

impl TempSpill {
    /// A transaction that commits must close its files itself.
    pub fn close(self) {
        if let Some(file) = self.file {
            // SAFETY: the file is open, and nothing can use it after this.
            unsafe { pg_sys::FileClose(file) };
        }
    }

    /// If this fails, all that was appended can still be read.
    fn empty_memory(&mut self) {
        let file = *self.file.get_or_insert_with(create_file);
        let mut done = 0;
        while done < self.memory.len() {
            let part = &self.memory[done..self.memory.len().min(done + BYTES_PER_WRITE)];
            // SAFETY: the file is open.
            let written = unsafe { compat::write_file(file, part, self.file_bytes + done as u64) };
            done += usize::try_from(written).unwrap_or_else(|_| fail("write to"));
        }
        self.file_bytes += done as u64;
        self.memory.clear();
    }
}

impl Spill for TempSpill {
    fn append(&mut self, bytes: &[u8]) -> u64 {
        // SAFETY: reads a setting.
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
        // SAFETY: the file is open.
        let read = unsafe { compat::read_file(file, &mut bytes, offset) };
        let read = usize::try_from(read).unwrap_or_else(|_| fail("read from"));
        assert_eq!(read, length, "a temporary file is shorter than what was written to it");
        bytes
    }
}

/// It belongs to the whole transaction, and not to the statement or savepoint that fills memory.
fn create_file() -> pg_sys::File {
    // SAFETY: the top-level owner is live in a transaction. An abort resets the current one.
    unsafe {
        let owner = pg_sys::CurrentResourceOwner;
        pg_sys::CurrentResourceOwner = pg_sys::TopTransactionResourceOwner;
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
