//! Waits for the process's latch, for sockets or for a deadline. Sessions and workers wait on the
//! latch, and the link also on sockets. Every wait checks for interrupts and ends the process if
//! the postmaster dies, so that no wait blocks a shutdown or a restart.

use std::ffi::{c_int, c_long};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use pgrx::pg_sys;
use ring_core::ports::host::Instant;

use super::{compat, os, worker};

/// What `pg_stat_activity` shows while a process waits here.
#[derive(Clone, Copy)]
enum WaitReason {
    Session,
    Worker,
    Link,
}

static EVENT_IDS: [AtomicU32; 3] = [const { AtomicU32::new(pg_sys::PG_WAIT_EXTENSION) }; 3];

/// Registers the wait events in the postmaster, whose children inherit the ids. Registering takes a
/// lock and can fail, and some waits come after a commit, where an error would restart the server.
pub(super) fn name_events() {
    for (event, name) in [
        (WaitReason::Session, c"PgRingNodes"),
        (WaitReason::Worker, c"PgRingWorkerMain"),
        (WaitReason::Link, c"PgRingLinkMain"),
    ] {
        EVENT_IDS[event as usize].store(compat::new_wait_event(name), Relaxed);
    }
}

impl WaitReason {
    fn id(self) -> u32 {
        EVENT_IDS[self as usize].load(Relaxed)
    }
}

/// Waits until the latch is set or it is `until`. A cancel or a shutdown raises its error here,
/// unless Postgres is holding interrupts.
pub fn for_latch(until: Instant) {
    let event = if worker::is_ours() { WaitReason::Worker } else { WaitReason::Session };
    for_latch_as(event.id(), until);
}

/// As [`for_latch`], but shown as a wait for a row of a plain table is, which is what tools look for.
pub fn for_row_lock(until: Instant) {
    for_latch_as(pg_sys::PG_WAIT_LOCK | pg_sys::LockTagType::LOCKTAG_TUPLE, until);
}

fn for_latch_as(event: u32, until: Instant) {
    let events = (pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH) as c_int;
    // SAFETY: `MyLatch` is set at process start, and this process owns it, as both calls require.
    unsafe {
        pg_sys::WaitLatch(pg_sys::MyLatch, events, millis_until(until), event);
        pg_sys::ResetLatch(pg_sys::MyLatch);
    }
    pgrx::check_for_interrupts!();
}

fn millis_until(until: Instant) -> c_long {
    until.saturating_sub(os::now()).as_micros().div_ceil(1000).min(c_int::MAX as u128) as c_long
}

/// A socket, and what to wait for on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Interest {
    /// Unique for each socket ever opened, unlike a descriptor's number, which is soon reused.
    pub serial: u64,
    pub socket: c_int,
    pub read: bool,
    pub write: bool,
}

/// A `WaitEventSet`, which is rebuilt only when the interests change.
#[derive(Default)]
pub struct Sockets {
    set: Option<*mut pg_sys::WaitEventSet>,
    interests: Vec<Interest>,
    events: Vec<pg_sys::WaitEvent>,
}

impl Sockets {
    /// As [`for_latch`], and returns the sockets that are ready.
    pub fn wait(&mut self, interests: &[Interest], until: Instant) -> Vec<c_int> {
        let set = match self.set {
            Some(set) if self.interests == interests => set,
            _ => self.rebuild(interests),
        };
        // SAFETY: the set is live, and `events` has room for all that it holds.
        let count = unsafe {
            let (events, room) = (self.events.as_mut_ptr(), self.events.len() as c_int);
            let count = pg_sys::WaitEventSetWait(
                set,
                millis_until(until),
                events,
                room,
                WaitReason::Link.id(),
            );
            pg_sys::ResetLatch(pg_sys::MyLatch);
            count
        };
        pgrx::check_for_interrupts!();
        let events = &self.events[..count as usize];
        match events {
            // Postgres may skip the sockets when the latch is set, which under load it nearly
            // always is.
            [only] if only.events == pg_sys::WL_LATCH_SET => ready_now(interests),
            _ => events.iter().map(|event| event.fd).filter(|&socket| socket >= 0).collect(),
        }
    }

    fn rebuild(&mut self, interests: &[Interest]) -> *mut pg_sys::WaitEventSet {
        self.interests = interests.to_vec();
        self.events = vec![pg_sys::WaitEvent::default(); interests.len() + 2];
        // SAFETY: the old set is freed once, and the new one has room for all that is added.
        unsafe {
            self.set.take().inspect(|&old| pg_sys::FreeWaitEventSet(old));
            let set = compat::new_wait_event_set(self.events.len() as c_int);
            let add = |events, socket, latch| {
                pg_sys::AddWaitEventToSet(set, events, socket, latch, null_mut())
            };
            add(pg_sys::WL_LATCH_SET, pg_sys::PGINVALID_SOCKET, pg_sys::MyLatch);
            add(pg_sys::WL_EXIT_ON_PM_DEATH, pg_sys::PGINVALID_SOCKET, null_mut());
            for interest in interests {
                let read = u32::from(interest.read) * pg_sys::WL_SOCKET_READABLE;
                let write = u32::from(interest.write) * pg_sys::WL_SOCKET_WRITEABLE;
                add(read | write, interest.socket, null_mut());
            }
            *self.set.insert(set)
        }
    }
}

fn ready_now(interests: &[Interest]) -> Vec<c_int> {
    let request = |interest: &Interest| {
        let events =
            (i16::from(interest.read) * libc::POLLIN) | (i16::from(interest.write) * libc::POLLOUT);
        libc::pollfd { fd: interest.socket, events, revents: 0 }
    };
    let mut requests: Vec<_> = interests.iter().map(request).collect();
    // SAFETY: the pointer and the length are those of `requests`. If the call fails, no socket is
    // marked ready, and the next wait finds them.
    unsafe { libc::poll(requests.as_mut_ptr(), requests.len() as libc::nfds_t, 0) };
    requests.iter().filter(|request| request.revents != 0).map(|request| request.fd).collect()
}
