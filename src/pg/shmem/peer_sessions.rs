//! A registry in shared memory of the sessions that peers have on this server. `runtime::login`
//! counts them to keep slots free, and ends those that a peer has replaced by dialling again. Only
//! a session that was dialled earlier is ever ended, so a delayed login cannot end its successor.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

use pgrx::pg_sys::{self, Datum, Oid};
use ring_core::document::version::Micros;

use super::shared;
use crate::pg::{c_string, catalog, copy_c_string};

/// Identifies which of a peer's connections a session serves. The peer sends it as a setting,
/// outside the prefix `ring`, since a 0.1.0 server refuses unknown settings under that prefix.
#[derive(Clone, Copy)]
pub struct Label {
    pub connection_id: u64,
    /// By the peer's clock. It keeps a delayed login from replacing a later one.
    pub dialled_at: Micros,
}

impl Label {
    const SETTING: &str = "pg_ring.line";

    pub fn as_option(self) -> String {
        format!("-c {}={}.{}", Self::SETTING, self.connection_id, self.dialled_at)
    }

    fn of_this_session() -> Option<Label> {
        let name = c_string(Self::SETTING);
        // SAFETY: the look-up returns null or a valid string.
        let text = unsafe { copy_c_string(pg_sys::GetConfigOption(name.as_ptr(), true, false)) }?;
        let (connection_id, dialled_at) = text.split_once('.')?;
        Some(Label {
            connection_id: connection_id.parse().ok()?,
            dialled_at: dialled_at.parse().ok()?,
        })
    }
}

/// An entry of the registry. `process` is zero while it is free.
pub(super) struct PeerSession {
    process: AtomicI32,
    database: AtomicU32,
    connection_id: AtomicU64,
    dialled_at: AtomicU64,
}

/// How many peer sessions one database has, or with None the whole server.
pub fn count(database: Option<Oid>) -> usize {
    let counts = |its: u32| its != 0 && database.is_none_or(|wanted| its == wanted.to_u32());
    shared().peer_sessions.iter().filter(|session| counts(session.database.load(SeqCst))).count()
}

/// Registers this session until it exits, and signals earlier sessions of the same connection to
/// end. The peer has given up on those, but they cannot notice that while they wait for a standby
/// or for a host that has lost power. Returns how many were signalled.
pub fn enter() -> usize {
    unsafe extern "C-unwind" fn leave(_code: i32, session: Datum) {
        // SAFETY: the argument is the entry that `enter` passed, in shared memory that is still
        // mapped when exit callbacks run.
        let session = unsafe { &*session.cast_mut_ptr::<PeerSession>() };
        session.connection_id.store(0, SeqCst);
        session.database.store(0, SeqCst);
        session.process.store(0, SeqCst);
    }
    let (sessions, database) = (shared().peer_sessions, catalog::database().to_u32());
    // SAFETY: set once, as the process starts.
    let process = unsafe { pg_sys::MyProcPid };
    let take = |it: &&PeerSession| it.process.compare_exchange(0, process, SeqCst, SeqCst).is_ok();
    let own = sessions.iter().find(take).expect("there is an entry for each process");
    // SAFETY: the callback and the entry last as long as the process. The callback frees the entry
    // before another process can take this one's backend slot.
    unsafe { pg_sys::on_shmem_exit(Some(leave), std::ptr::from_ref(own).into()) };
    own.database.store(database, SeqCst);
    let Some(label) = Label::of_this_session().filter(|label| label.connection_id != 0) else {
        return 0;
    };
    own.dialled_at.store(label.dialled_at, SeqCst);
    own.connection_id.store(label.connection_id, SeqCst);

    let mut earlier = 0;
    for session in sessions {
        let process = session.process.load(SeqCst);
        if session.connection_id.load(SeqCst) == label.connection_id
            && session.database.load(SeqCst) == database
            && session.dialled_at.load(SeqCst) < label.dialled_at
            && process > 0
            && session.process.load(SeqCst) == process
        {
            // SAFETY: `kill` touches no memory. The pid is positive, so it names one process, which
            // was registered a moment ago. `pg_terminate_backend` does the same.
            unsafe { libc::kill(process, libc::SIGTERM) };
            earlier += 1;
        }
    }
    earlier
}
