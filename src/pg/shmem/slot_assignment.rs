//! Assigns each database one of the slots in shared memory, for `pg::shmem`.
//!
//! A slot passes to another database only once no process uses it, so one slot for each of the
//! server's processes is enough for any number of databases. The former database has no maintenance
//! worker by then either, so losing its slot is no worse than a server restart.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use pgrx::pg_sys::{self, Datum, Oid};

/// A slot's database, and how many processes use the slot. It starts as zeroes.
pub(super) struct SlotAssignment {
    database: AtomicU32,
    processes: AtomicU32,
}

pub(super) struct SlotAssignments {
    all: &'static [SlotAssignment],
    lock: *mut pg_sys::LWLock,
    /// Where the search for a free slot starts. Going round-robin lets a database keep its slot
    /// while its maintenance worker restarts.
    next: AtomicUsize,
}

impl SlotAssignments {
    /// # Safety
    /// The lock is in shared memory.
    pub(super) unsafe fn new(
        all: &'static [SlotAssignment],
        lock: *mut pg_sys::LWLock,
    ) -> SlotAssignments {
        SlotAssignments { all, lock, next: AtomicUsize::new(0) }
    }

    pub(super) fn find(&self, database: Oid) -> Option<usize> {
        self.all.iter().position(|it| it.database.load(SeqCst) == database.to_u32())
    }

    /// Returns the database's slot, which the database keeps until this process exits. Call it once
    /// per process. `clear` is called for a slot that is being reassigned.
    pub(super) fn enter(&self, database: Oid, clear: impl FnOnce(usize)) -> usize {
        unsafe extern "C-unwind" fn leave(_code: i32, slot_assignment: Datum) {
            // SAFETY: the argument is the entry that `enter` passed, in shared memory that is still
            // mapped when exit callbacks run.
            unsafe {
                (*slot_assignment.cast_mut_ptr::<SlotAssignment>()).processes.fetch_sub(1, SeqCst)
            };
        }
        // SAFETY: `new` requires the lock to be in shared memory. After an error, the abort
        // releases it.
        unsafe { pg_sys::LWLockAcquire(self.lock, pg_sys::LWLockMode::LW_EXCLUSIVE) };
        let slot = self.find(database).unwrap_or_else(|| {
            let next = self.next.load(SeqCst);
            let mut in_turn = (next..self.all.len()).chain(0..next);
            let unused = in_turn.find(|&slot| self.all[slot].processes.load(SeqCst) == 0);
            let slot = unused.expect("there is a slot for each process");
            self.next.store(slot + 1, SeqCst);
            self.all[slot].database.store(u32::MAX, SeqCst);
            clear(slot);
            self.all[slot].database.store(database.to_u32(), SeqCst);
            slot
        });
        let slot_assignment = &self.all[slot];
        slot_assignment.processes.fetch_add(1, SeqCst);
        // SAFETY: the lock was acquired above. The callback's argument is in shared memory. The
        // callback runs after the last abort, and before another process can take this one's
        // backend slot.
        unsafe {
            pg_sys::LWLockRelease(self.lock);
            pg_sys::on_shmem_exit(Some(leave), std::ptr::from_ref(slot_assignment).into());
        }
        slot
    }
}
