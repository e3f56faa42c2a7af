//! Hooks that decide who gets the server's last connection slots. `runtime::login` supplies the
//! policy.
//!
//! The authentication hook runs before Postgres checks its own reserved slots, but knows neither
//! the role's rights nor the session's options. The commit that ends the login knows both, and can
//! still refuse it. So the hook turns off Postgres's check, which would keep a peer out, and the
//! commit callback must enforce it instead. Otherwise clients could take the superusers' slots.

mod hang_up;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, XactEvent};

use self::hang_up::HangUpWatch;
use crate::pg::{catalog, compat, xact};

type Hook = Option<unsafe extern "C-unwind" fn(port: *mut c_void, status: c_int)>;

unsafe extern "C" {
    static mut ClientAuthentication_hook: Hook;
}

/// The connection slots that Postgres reserves.
#[derive(Clone, Copy, Default)]
pub struct Reserved {
    pub for_superusers: usize,
    /// For members of `pg_use_reserved_connections`, from PostgreSQL 16.
    pub for_privileged: usize,
}

impl Reserved {
    pub fn configured() -> Reserved {
        compat::reserved_connections()
    }

    pub fn total(self) -> usize {
        self.for_superusers + self.for_privileged
    }

    /// How many of the reserved slots this session's role must leave free.
    pub fn beyond_reach(self) -> usize {
        match () {
            () if is_superuser() => 0,
            () if compat::may_use_reserved_connections() => self.for_superusers,
            () => self.total(),
        }
    }
}

pub struct LoginGate {
    /// Whether peers may need slots. If not, Postgres checks the login as usual.
    pub has_peers: fn(Reserved) -> bool,
    /// Called at the end of every login. If Postgres's check was turned off, this gets the reserved
    /// slots, and must keep them free. An error ends the session.
    pub on_logged_in: fn(Option<Reserved>),
}

static INSTALLED: OnceLock<(LoginGate, Hook)> = OnceLock::new();

thread_local! {
    static IS_LOGGING_IN: Cell<bool> = const { Cell::new(false) };
    static WAIVED: Cell<Option<(Reserved, HangUpWatch)>> = const { Cell::new(None) };
}

/// Installs the hooks. They act only on logins that count towards `max_connections`, and only on a
/// server that runs our workers.
pub fn install(login_gate: LoginGate) {
    #[pg_guard]
    extern "C-unwind" fn on_authentication(port: *mut c_void, status: c_int) {
        let Some((login_gate, earlier)) = INSTALLED.get() else { return };
        // SAFETY: the earlier hook expects these arguments, and the flags are this process's own.
        // The callback lives as long as the process, and takes no argument.
        unsafe {
            earlier.inspect(|hook| pg_sys::ffi::pg_guard_ffi_boundary(|| hook(port, status)));
            let is_exempt = pg_sys::am_walsender || pg_sys::IsBinaryUpgrade;
            if status != pg_sys::STATUS_OK as c_int || is_exempt || xact::is_in_recovery() {
                return;
            }
            pg_sys::RegisterXactCallback(Some(on_transaction), null_mut());
        }
        IS_LOGGING_IN.set(true);
        let reserved = Reserved::configured();
        if (login_gate.has_peers)(reserved) {
            compat::set_reserved_connections(Reserved::default());
            WAIVED.set(Some((reserved, HangUpWatch::start())));
        }
    }
    #[pg_guard]
    extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
        if event == XactEvent::XACT_EVENT_PRE_COMMIT && IS_LOGGING_IN.take() {
            let waived = WAIVED.take().map(|(reserved, watch)| {
                watch.stop();
                compat::set_reserved_connections(reserved);
                reserved
            });
            INSTALLED.get().inspect(|(login_gate, _)| (login_gate.on_logged_in)(waived));
        }
    }
    // SAFETY: this runs during preloading, when no other thread can touch the hook variable, whose
    // declaration above matches Postgres's.
    unsafe {
        INSTALLED.get_or_init(|| (login_gate, ClientAuthentication_hook));
        ClientAuthentication_hook = Some(on_authentication);
    }
}

pub fn max_connections() -> usize {
    // SAFETY: reads a setting that is fixed at server start.
    unsafe { pg_sys::MaxConnections as usize }
}

/// Whether `count` connection slots are free, besides this session's own.
pub fn has_free_slots(count: usize) -> bool {
    count == 0 || compat::has_free_backends(count as c_int)
}

pub fn is_superuser() -> bool {
    // SAFETY: a catalog look-up, and callers are in a transaction.
    unsafe { pg_sys::superuser_arg(pg_sys::GetSessionUserId()) }
}

pub fn is_as(role: &std::ffi::CStr) -> bool {
    // SAFETY: a catalog look-up by a valid string. No session has the invalid id.
    unsafe { pg_sys::GetSessionUserId() == pg_sys::get_role_oid(role.as_ptr(), true) }
}

/// This database's `CONNECTION LIMIT`, if it has one.
pub fn database_limit() -> Option<usize> {
    // SAFETY: the row begins with the fixed-size field that is read, and is released after that.
    unsafe {
        let cache = pg_sys::SysCacheIdentifier::DATABASEOID as c_int;
        let tuple = pg_sys::SearchSysCache1(cache, catalog::database().into()).as_mut()?;
        let limit = (*pg_sys::GETSTRUCT(tuple).cast::<pg_sys::FormData_pg_database>()).datconnlimit;
        pg_sys::ReleaseSysCache(tuple);
        limit.try_into().ok()
    }
}

/// How many sessions count towards [`database_limit`], including this one.
pub fn database_sessions() -> usize {
    // SAFETY: reads the list of processes, under its lock.
    unsafe { pg_sys::CountDBConnections(catalog::database()) as usize }
}
