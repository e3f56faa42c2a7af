//! Which database has which slot of shared memory.
//!
//! A slot can pass to another database once no process uses it, so one for each of the server's
//! processes is enough for any number of databases. To its last tenant, whose maintenance worker has stopped too,
//! that is no more than a restart of the server.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use pgrx::pg_sys::{self, Datum, Oid};

/// Starts as zeroes.
pub(super) struct SlotAssignment {
    database: AtomicU32,
    processes: AtomicU32,
}

pub(super) struct SlotAssignments {
    all: &'static [SlotAssignment],
    lock: *mut pg_sys::LWLock,
    /// Slots are handed out in turn, so that a database keeps its own while its maintenance worker restarts.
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

    /// Once in a process, whose database then keeps the slot until it exits. `clear` gets one that
    /// changes hands.
    pub(super) fn enter(&self, database: Oid, clear: impl FnOnce(usize)) -> usize {
        unsafe extern "C-unwind" fn leave(_code: i32, slot_assignment: Datum) {
            // SAFETY: shared memory is mapped for as long as the process lives.
            unsafe {
                (*slot_assignment.cast_mut_ptr::<SlotAssignment>()).processes.fetch_sub(1, SeqCst)
            };
        }
        // SAFETY: the lock is valid, and an abort releases it too.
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
        // SAFETY: the lock is held. The callback runs after the last abort, and before another process
        // can take this one's place.
        unsafe {
            pg_sys::LWLockRelease(self.lock);
            pg_sys::on_shmem_exit(Some(leave), std::ptr::from_ref(slot_assignment).into());
        }
        slot
    }
}
