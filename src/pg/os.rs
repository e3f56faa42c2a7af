//! What all layers need from the operating system: clocks, randomness, signals, limits and host
//! names. The resolver's thread must never call Postgres or receive its signals, because Postgres
//! is not thread-safe.

pub mod backtrace;

use std::cell::RefCell;
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, ToSocketAddrs};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use pgrx::pg_sys;
use ring_core::document::version::Micros;
use ring_core::ports::host::Instant;

/// The monotonic clock. The standard library's instants cannot be compared between processes.
pub fn now() -> Instant {
    read_clock(libc::CLOCK_MONOTONIC)
}

/// As [`now`], but it goes on while the machine is suspended.
pub fn since_boot() -> Duration {
    read_clock(libc::CLOCK_BOOTTIME)
}

fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn wall_clock() -> Micros {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as Micros
}

/// A random number for ids and choices, not for secrets. The postmaster must not call this, or
/// every process that it forks would draw the same numbers.
pub fn random() -> u64 {
    thread_local! {
        static GENERATOR: RefCell<fastrand::Rng> = RefCell::new(fastrand::Rng::with_seed(seed()));
    }
    GENERATOR.with_borrow_mut(|generator| generator.u64(..))
}

pub(super) fn seed() -> u64 {
    let mut bytes = [0; 8];
    // SAFETY: the call writes only to `bytes`.
    let filled = unsafe { pg_sys::pg_strong_random(bytes.as_mut_ptr().cast(), bytes.len()) };
    assert!(filled, "could not generate a random number");
    u64::from_ne_bytes(bytes)
}

fn file_limits() -> libc::rlimit {
    let mut limits = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the call writes only to `limits`.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limits) };
    limits
}

/// How many descriptors this process may have open.
pub fn file_limit() -> u64 {
    file_limits().rlim_cur
}

/// Raises the limit on open files to the hard limit. The usual 1,024 protects users of `select`,
/// which nothing here calls.
pub fn raise_file_limit() {
    let most = file_limits().rlim_max;
    // SAFETY: the call only reads its argument. If it fails, the limit stays.
    unsafe {
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: most, rlim_max: most })
    };
}

/// Ignores SIGINT, for a worker that runs no statement and that `pg_cancel_backend` would otherwise
/// end.
pub fn ignore_cancels() {
    // SAFETY: `SIG_IGN` installs no handler, so no code of ours runs in a signal.
    unsafe { libc::signal(libc::SIGINT, libc::SIG_IGN) };
}

/// This server's host name, padded with zeroes, and its port.
pub fn host_and_port() -> ([u8; 256], i32) {
    let mut name = [0; 256];
    // SAFETY: `gethostname` writes at most `name.len()` bytes. The port is fixed at server start.
    unsafe {
        libc::gethostname(name.as_mut_ptr().cast(), name.len());
        (name, pg_sys::PostPortNumber)
    }
}

pub type Lookup = JoinHandle<io::Result<Vec<IpAddr>>>;

/// Resolves a host name on a thread, because the resolver can only block.
pub fn look_up(host: String) -> io::Result<Lookup> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. The thread inherits the full mask, so
    // Postgres's signals keep going to the main thread.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let lookup = thread::Builder::new().spawn(move || {
        Ok((host.as_str(), 0).to_socket_addrs()?.map(|address| address.ip()).collect())
    });
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    lookup
}
