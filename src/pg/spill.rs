//! A write set's contents: the first part in memory, and the rest in a temporary file.

use std::ptr::NonNull;

use pgrx::pg_sys;
use ring_core::write_set::Spill;

use super::in_context;

/// Must not outlive the transaction that first writes to it, which frees the file if it aborts.
#[derive(Default)]
pub struct TempSpill {
    memory: Vec<u8>,
    file: Option<NonNull<pg_sys::BufFile>>,
    file_bytes: u64,
}

impl TempSpill {
    /// A transaction that commits must close its files itself.
    pub fn close(self) {
        if let Some(file) = self.file {
            // SAFETY: the file is open, and nothing can use it after this.
            unsafe { pg_sys::BufFileClose(file.as_ptr()) };
        }
    }
}

impl Spill for TempSpill {
    fn append(&mut self, bytes: &[u8]) -> u64 {
        // SAFETY: reads a setting.
        let memory_limit = unsafe { pg_sys::work_mem } as usize * 1024;
        if self.file.is_none() && self.memory.len() + bytes.len() <= memory_limit {
            return Spill::append(&mut self.memory, bytes);
        }
        let file = *self.file.get_or_insert_with(create_file);
        let offset = self.file_bytes;
        seek(file, offset);
        // SAFETY: the file is open, and Postgres only reads the bytes.
        unsafe {
            pg_sys::BufFileWrite(
                file.as_ptr(),
                bytes.as_ptr().cast_mut().cast::<std::ffi::c_void>(),
                bytes.len(),
            )
        };
        self.file_bytes += bytes.len() as u64;
        self.memory.len() as u64 + offset
    }

    fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let (Some(file), Some(offset)) = (self.file, offset.checked_sub(self.memory.len() as u64))
        else {
            return self.memory.read(offset, length);
        };
        let mut bytes = vec![0; length];
        seek(file, offset);
        // SAFETY: the file is open, and the buffer has that length.
        let read = unsafe { pg_sys::BufFileRead(file.as_ptr(), bytes.as_mut_ptr().cast(), length) };
        assert_eq!(read, length, "a temporary file is shorter than what was written to it");
        bytes
    }
}

/// It belongs to the whole transaction, and not to the statement or savepoint that fills memory.
fn create_file() -> NonNull<pg_sys::BufFile> {
    // SAFETY: both top-level objects are live in a transaction. An abort resets the owner.
    unsafe {
        let owner = pg_sys::CurrentResourceOwner;
        pg_sys::CurrentResourceOwner = pg_sys::TopTransactionResourceOwner;
        let file = in_context(pg_sys::TopTransactionContext, || {
            pg_sys::PrepareTempTablespaces();
            pg_sys::BufFileCreateTemp(false)
        });
        pg_sys::CurrentResourceOwner = owner;
        NonNull::new(file).expect("Postgres raises an error rather than return no file")
    }
}

fn seek(file: NonNull<pg_sys::BufFile>, offset: u64) {
    // SAFETY: the file is open. Postgres carries an offset past one segment over to the next.
    let failed =
        unsafe { pg_sys::BufFileSeek(file.as_ptr(), 0, offset as libc::off_t, libc::SEEK_SET) };
    assert_eq!(failed, 0, "could not seek in a temporary file");
}
