//! Starts and stops background workers, and sets them up from inside, for the `workers` layer. A
//! worker must exit when the postmaster dies, because no new server can start while it holds the
//! old shared memory.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::time::Duration;

use pgrx::bgworkers::{BackgroundWorker, BackgroundWorkerBuilder};
use pgrx::pg_sys::{self, BgwHandleStatus, Oid};

use super::{compat, in_context};

/// Exports `$main`, which takes the worker's database, under a name by which Postgres can find it.
macro_rules! entry_point {
    ($symbol:ident, $main:ident) => {
        #[allow(unsafe_code, reason = "the symbol has our prefix, so no other library defines it")]
        mod entry_point {
            #[pgrx::pg_guard]
            #[unsafe(no_mangle)]
            pub extern "C-unwind" fn $symbol(database: pgrx::pg_sys::Datum) {
                super::$main(pgrx::pg_sys::Oid::from(database.value() as u32));
            }
        }
    };
}
pub(crate) use entry_point;

thread_local! {
    static HAS_BEGUN: Cell<bool> = const { Cell::new(false) };
}

/// Whether this process is one of pg_ring's workers.
pub fn is_ours() -> bool {
    HAS_BEGUN.get()
}

pub fn is_preloading() -> bool {
    // SAFETY: reads a flag that only this process's main thread touches.
    unsafe { pg_sys::process_shared_preload_libraries_in_progress }
}

/// Workers start once recovery is over, so a standby runs none.
fn describe(name: &str, function: &str) -> BackgroundWorkerBuilder {
    BackgroundWorkerBuilder::new(name)
        .set_library("pg_ring")
        .set_function(function)
        .enable_spi_access()
}

/// Registers a server-wide worker that is restarted whenever it fails. It is left out during
/// `pg_upgrade`, which must run undisturbed.
pub fn register(name: &str, function: &str) {
    // SAFETY: reads a flag that was set from the command line.
    if !unsafe { pg_sys::IsBinaryUpgrade } {
        describe(name, function).set_restart_time(Some(Duration::from_secs(1))).load();
    }
}

/// A worker that this process started.
pub struct Child(*mut pg_sys::BackgroundWorkerHandle);

impl Child {
    /// Starts a worker, or returns None if `max_worker_processes` is used up. This process's latch
    /// is set when the worker stops.
    pub fn start(name: &str, function: &str, database: Oid, assignment: &str) -> Option<Child> {
        let mut handle = null_mut();
        // SAFETY: Postgres copies the description, and the handle lives until it is freed.
        let started = unsafe {
            let builder = describe(name, function)
                .set_argument(Some(database.into()))
                .set_extra(assignment)
                .set_notify_pid(pg_sys::MyProcPid);
            let mut description = pg_sys::BackgroundWorker::from(&builder);
            in_context(pg_sys::TopMemoryContext, || {
                pg_sys::RegisterDynamicBackgroundWorker(&raw mut description, &raw mut handle)
            })
        };
        started.then(|| Child(handle))
    }

    pub fn stop(&self) {
        // SAFETY: the handle is in `TopMemoryContext`, and is freed only by `drop`.
        unsafe { pg_sys::TerminateBackgroundWorker(self.0) };
    }

    pub fn has_stopped(&self) -> bool {
        // SAFETY: the handle is in `TopMemoryContext`, and is freed only by `drop`.
        let status = unsafe { pg_sys::GetBackgroundWorkerPid(self.0, &mut 0) };
        matches!(status, BgwHandleStatus::BGWH_STOPPED | BgwHandleStatus::BGWH_POSTMASTER_DIED)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the handle was allocated for this value alone.
        unsafe { pg_sys::pfree(self.0.cast()) };
    }
}

/// Sets up signals and connects, as a worker's first step. With no database, the worker can read
/// only the shared catalogs.
pub fn begin(database: Option<Oid>) {
    unsafe extern "C-unwind" {
        fn die(signal: c_int);
        fn SignalHandlerForConfigReload(signal: c_int);
    }
    HAS_BEGUN.set(true);
    // This comes first, because connecting already runs a transaction.
    super::guc::become_own_process();
    // SAFETY: both are Postgres's own handlers, which set flags for the next check for interrupts.
    unsafe {
        compat::set_signal_handler(libc::SIGTERM, die);
        compat::set_signal_handler(libc::SIGHUP, SignalHandlerForConfigReload);
        end_with_postmaster();
        pg_sys::BackgroundWorkerUnblockSignals();
        match database {
            Some(database) => {
                pg_sys::BackgroundWorkerInitializeConnectionByOid(database, Oid::INVALID, 0)
            }
            None => pg_sys::BackgroundWorkerInitializeConnection(null(), null(), 0),
        }
    }
}

/// Asks the kernel for SIGTERM when the postmaster dies. Postgres itself notices that only in a
/// wait. A job may compute for hours without one, and no new server can start while it holds the
/// old shared memory.
fn end_with_postmaster() {
    // SAFETY: the calls take no pointers, and SIGTERM has a handler by now. This replaces the
    // parent-death signal that Postgres asked for, which only saves some callers a system call:
    // waits watch the postmaster's pipe themselves.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM as libc::c_ulong);
        if libc::getppid() != pg_sys::PostmasterPid {
            libc::raise(libc::SIGTERM);
        }
    }
}

/// What [`Child::start`] told this worker to do.
pub fn assignment() -> String {
    BackgroundWorker::get_extra().into()
}

pub fn reload_settings_if_asked() {
    // SAFETY: the flag is set by a signal handler, hence the volatile access. Workers call this
    // between transactions.
    unsafe {
        let pending = &raw mut pg_sys::ConfigReloadPending;
        if pending.read_volatile() != 0 {
            pending.write_volatile(0);
            pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP);
        }
    }
}

pub fn exit() -> ! {
    // Declared here because pgrx's binding is marked as not returning only before PostgreSQL 18.
    unsafe extern "C-unwind" {
        fn proc_exit(code: c_int) -> !;
    }
    // SAFETY: Postgres's own way out, which aborts any transaction and releases what we hold. It
    // turns any error on the way into an exit, so nothing jumps over our frames.
    unsafe { proc_exit(0) }
}
