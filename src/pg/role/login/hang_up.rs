//! Ends a login whose client has hung up.
//!
//! A login waits for as long as a command has its database to itself, and Postgres checks the socket only
//! once statements run. Peers dial again every few seconds, so their abandoned logins would fill the server.

use std::ffi::c_int;

use pgrx::pg_sys;

const EVERY_MILLIS: c_int = 1000;
/// Any id from `USER_TIMEOUT` up asks for a free one. That is 12 or 13, by the version.
const ANY_FREE_TIMER: c_int = 16;

#[cfg(target_os = "linux")]
const HUNG_UP: i16 = libc::POLLRDHUP;
#[cfg(not(target_os = "linux"))]
const HUNG_UP: i16 = libc::POLLHUP;

unsafe extern "C-unwind" {
    fn RegisterTimeout(id: c_int, handler: extern "C" fn()) -> c_int;
    fn enable_timeout_every(id: c_int, first: pg_sys::TimestampTz, millis: c_int);
    fn disable_timeout(id: c_int, keep_indicator: bool);
}

#[derive(Clone, Copy)]
pub(super) struct HangUpWatch(c_int);

impl HangUpWatch {
    /// Once, in a process that has a client.
    pub(super) fn start() -> HangUpWatch {
        // SAFETY: timers are set up before authentication. If none is free, the process exits.
        unsafe {
            let timer = RegisterTimeout(ANY_FREE_TIMER, check);
            let first = pg_sys::GetCurrentTimestamp() + i64::from(EVERY_MILLIS) * 1000;
            enable_timeout_every(timer, first, EVERY_MILLIS);
            HangUpWatch(timer)
        }
    }

    pub(super) fn stop(self) {
        // SAFETY: the timer is registered.
        unsafe { disable_timeout(self.0, false) };
    }
}

/// It runs in a signal handler, which has set the latch.
extern "C" fn check() {
    // SAFETY: a `Port` begins with its socket, `poll` is safe in a signal handler, and the flags are
    // those that Postgres's own check sets.
    unsafe {
        let fd = pg_sys::MyProcPort.cast::<c_int>().read();
        if libc::poll(&mut libc::pollfd { fd, events: HUNG_UP, revents: 0 }, 1, 0) > 0 {
            (&raw mut pg_sys::ClientConnectionLost).write_volatile(1);
            (&raw mut pg_sys::InterruptPending).write_volatile(1);
        }
    }
}
