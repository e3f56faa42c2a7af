//! Ends a login whose client has hung up. `role::login` runs this timer on a server with peers.
//!
//! A login blocks while a command holds an exclusive lock on its database, and Postgres checks the
//! socket only once statements run. Peers redial every few seconds, so their abandoned logins would
//! fill the server.

use std::ffi::c_int;

use pgrx::pg_sys;

const EVERY_MILLIS: c_int = 1000;
/// Any id from `USER_TIMEOUT` up asks Postgres for a free timer. `USER_TIMEOUT` is 12 or 13,
/// depending on the version.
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
    /// Starts the timer. Call this at most once, and only in a process that has a client.
    pub(super) fn start() -> HangUpWatch {
        // SAFETY: Postgres initializes timers before authentication, and `check` is safe in a
        // signal handler. If no timer is free, the process exits rather than jump over our frames.
        unsafe {
            let timer = RegisterTimeout(ANY_FREE_TIMER, check);
            let first = pg_sys::GetCurrentTimestamp() + i64::from(EVERY_MILLIS) * 1000;
            enable_timeout_every(timer, first, EVERY_MILLIS);
            HangUpWatch(timer)
        }
    }

    pub(super) fn stop(self) {
        // SAFETY: the id can only have come from `RegisterTimeout`, in `start`.
        unsafe { disable_timeout(self.0, false) };
    }
}

/// The timer's callback. It runs in Postgres's SIGALRM handler, which has already set the latch.
extern "C" fn check() {
    // SAFETY: a process with a client has a `Port`, whose first field is the socket. `poll` is
    // async-signal-safe, and both flags are volatile ones that Postgres's own handlers may set.
    unsafe {
        let fd = pg_sys::MyProcPort.cast::<c_int>().read();
        if libc::poll(&mut libc::pollfd { fd, events: HUNG_UP, revents: 0 }, 1, 0) > 0 {
            (&raw mut pg_sys::ClientConnectionLost).write_volatile(1);
            (&raw mut pg_sys::InterruptPending).write_volatile(1);
        }
    }
}
