//! The advisory locks of the ledger, and those by which sessions announce their transactions.
//!
//! They are ordinary heavyweight locks, so a wait obeys `lock_timeout`, and a transaction's end
//! releases them only once its commit is visible.

use std::collections::BTreeSet;

use pgrx::pg_sys::{self, LOCKMODE, LOCKTAG, LockAcquireResult};
use ring_core::cluster::transaction::TxnId;

use super::{Mode, advisory, would_wait};
use crate::pg::in_scratch;

const ANNOUNCEMENT: [u8; 2] = *b"rx";

#[derive(Clone, Copy)]
pub enum LedgerLock {
    Terms,
    Record(TxnId),
    /// Shared by the transactions whose records the directory has no room for.
    Unlisted,
}

impl LedgerLock {
    fn tag(self) -> LOCKTAG {
        match self {
            LedgerLock::Terms => tag(*b"rl", 0),
            LedgerLock::Unlisted => tag(*b"rl", 1),
            LedgerLock::Record(txn) => tag(*b"rr", txn.nonce),
        }
    }

    pub fn hold(self, mode: Mode) {
        // SAFETY: the tag is valid, and callers are in a transaction.
        unsafe { pg_sys::LockAcquire(&self.tag(), mode as LOCKMODE, false, false) };
    }

    /// Runs `work` under the lock, unless that would mean waiting for another process.
    pub fn try_with<T>(self, mode: Mode, work: impl FnOnce() -> T) -> Option<T> {
        let (tag, mode) = (&self.tag(), mode as LOCKMODE);
        // SAFETY: the tag is valid, and the lock is released only if it was taken. If `work` fails,
        // the abort releases it.
        unsafe {
            if pg_sys::LockAcquire(tag, mode, false, true)
                == LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
            {
                return None;
            }
            let result = work();
            pg_sys::LockRelease(tag, mode, false);
            Some(result)
        }
    }
}

/// This process's id.
pub fn process() -> u32 {
    // SAFETY: set once, as the process starts.
    unsafe { pg_sys::MyProcPid as u32 }
}

/// Makes [`is_announced`] true until the top-level transaction ends.
pub fn announce(txn: TxnId) {
    // SAFETY: the tag is valid, and callers are in a transaction, which has a top resource owner. A
    // lock of that owner outlasts every subtransaction. After an error, the abort resets the owner.
    unsafe {
        let owner =
            (&raw mut pg_sys::CurrentResourceOwner).replace(pg_sys::TopTransactionResourceOwner);
        pg_sys::LockAcquire(
            &tag(ANNOUNCEMENT, txn.nonce),
            Mode::Exclusive as LOCKMODE,
            false,
            false,
        );
        pg_sys::CurrentResourceOwner = owner;
    }
}

/// Whether a process of this database has announced the transaction, and has not ended it.
pub fn is_announced(txn: TxnId) -> bool {
    // A process never waits for its own lock.
    if txn.process == process() {
        return sessions().announced.contains(&(txn.process, txn.nonce));
    }
    would_wait(&tag(ANNOUNCEMENT, txn.nonce), Mode::RowShare)
}

/// What the server's lock table says of its sessions. A parallel worker counts as its leader.
#[derive(Default)]
pub struct Sessions {
    /// Each process of this database, with the nonce of each transaction that it has announced.
    pub announced: Vec<(u32, u64)>,
    /// The processes that wait for a heavyweight lock, in any database.
    pub waiting: BTreeSet<u32>,
}

pub fn sessions() -> Sessions {
    let mut sessions = Sessions::default();
    let kind = |tag: &LOCKTAG| (tag.locktag_type, tag.locktag_field1, tag.locktag_field4);
    let wanted = kind(&tag(ANNOUNCEMENT, 0));
    in_scratch(|| {
        // SAFETY: the call returns a copy of the lock table, with that many entries, in the scratch
        // context.
        let locks = unsafe {
            let data = &*pg_sys::GetLockStatusData();
            std::slice::from_raw_parts(data.locks, data.nelements as usize)
        };
        for pg_sys::LockInstanceData { locktag, holdMask, waitLockMode, leaderPid, .. } in locks {
            if *waitLockMode != pg_sys::NoLock as LOCKMODE {
                sessions.waiting.insert(*leaderPid as u32);
            } else if kind(locktag) == wanted && holdMask & 1 << Mode::Exclusive as i32 != 0 {
                let nonce =
                    u64::from(locktag.locktag_field2) << 32 | u64::from(locktag.locktag_field3);
                sessions.announced.push((*leaderPid as u32, nonce));
            }
        }
    });
    sessions
}

/// `kind` keeps these tags apart from our other locks, and from users'.
fn tag(kind: [u8; 2], number: u64) -> LOCKTAG {
    LOCKTAG {
        locktag_field2: (number >> 32) as u32,
        locktag_field4: u16::from_be_bytes(kind),
        ..advisory(number as u32)
    }
}
