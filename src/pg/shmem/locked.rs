//! A value in shared memory that one of Postgres's lightweight locks guards, for `pg::shmem`.

use std::cell::UnsafeCell;

use pgrx::pg_sys::{self, LWLockMode};

pub struct Locked<T> {
    lock: *mut pg_sys::LWLock,
    value: UnsafeCell<T>,
}

/// Releases the lock when it is dropped, since a panic may be caught before any abort does.
struct Held(*mut pg_sys::LWLock);

impl<T> Locked<T> {
    /// # Safety
    /// The lock is in shared memory, and guards nothing else. `value` has no pointers.
    pub(super) unsafe fn new(lock: *mut pg_sys::LWLock, value: T) -> Locked<T> {
        Locked { lock, value: UnsafeCell::new(value) }
    }

    /// `read` must not call Postgres, or use this value again.
    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        let _held = self.hold(LWLockMode::LW_SHARED);
        // SAFETY: nobody changes the value while the lock is shared.
        read(unsafe { &*self.value.get() })
    }

    /// As [`Self::read`].
    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let _held = self.hold(LWLockMode::LW_EXCLUSIVE);
        // SAFETY: the lock keeps out all others, and this process too, which would wait for itself.
        change(unsafe { &mut *self.value.get() })
    }

    fn hold(&self, mode: LWLockMode::Type) -> Held {
        // SAFETY: `new` requires the lock to be in shared memory.
        unsafe { pg_sys::LWLockAcquire(self.lock, mode) };
        Held(self.lock)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: this process holds the lock. Postgres was not called meanwhile, so no error of its own
        // has released it.
        unsafe { pg_sys::LWLockRelease(self.0) };
    }
}
