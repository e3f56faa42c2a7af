//! Reads and overrides Postgres's own settings (GUCs). pg_ring's work must not depend on what an
//! operator or a user has set for clients, so workers, peers' sessions and `pg::spi` fix the
//! settings that matter through this module. The `ring.*` settings are in `runtime::settings`.

use std::ffi::{CStr, c_void};
use std::sync::Once;
use std::time::Duration;

use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, pg_guard, pg_sys};

use super::{c_string, copy_c_string};

/// Overrides for settings that a server, a database or a role may set for its clients, but that
/// would end or stall our processes, or change the DDL that they run. Not every version of Postgres
/// has them all.
const FOR_OWN_PROCESSES: [(&CStr, &str); 10] = [
    (c"transaction_timeout", "0"),
    (c"idle_in_transaction_session_timeout", "0"),
    (c"exit_on_error", "off"),
    (c"default_transaction_isolation", "read committed"),
    (c"default_transaction_read_only", "off"),
    (c"default_transaction_deferrable", "off"),
    (c"default_table_access_method", "heap"),
    (c"max_parallel_workers_per_gather", "0"),
    (c"array_nulls", "on"),
    (c"transform_null_equals", "off"),
];

/// Applies [`FOR_OWN_PROCESSES`] once, in a worker or in a session that serves a peer. The peer
/// cannot send these as login options, because a setting that this server lacks would fail the
/// login.
pub fn become_own_process() {
    static DONE: Once = Once::new();
    DONE.call_once_force(|_| {
        for (name, value) in FOR_OWN_PROCESSES {
            // SAFETY: a look-up by a valid string, which gives null for an unknown name.
            if !unsafe { pg_sys::GetConfigOption(name.as_ptr(), true, false) }.is_null() {
                force(&name.to_string_lossy(), value);
            }
        }
    });
}

/// Makes an unknown setting under this prefix an error.
pub fn reserve_prefix(prefix: &CStr) {
    // SAFETY: Postgres copies the string.
    unsafe { pg_sys::MarkGUCPrefixReserved(prefix.as_ptr()) }
}

/// Sets a value for the rest of this process, overriding configuration files, the database and the
/// role.
pub fn force(name: &str, value: &str) {
    // SAFETY: Postgres copies both strings.
    unsafe {
        pg_sys::SetConfigOption(
            c_string(name).as_ptr(),
            c_string(value).as_ptr(),
            pg_sys::GucContext::PGC_SUSET,
            pg_sys::GucSource::PGC_S_OVERRIDE,
        );
    }
}

/// As `SET LOCAL`.
pub fn set_local(name: &CStr, value: &CStr) {
    set(name, value, pg_sys::GucContext::PGC_SUSET, pg_sys::GucAction::GUC_ACTION_LOCAL);
}

fn set(
    name: &CStr,
    value: &CStr,
    rights: pg_sys::GucContext::Type,
    action: pg_sys::GucAction::Type,
) {
    let (name, value, source) = (name.as_ptr(), value.as_ptr(), pg_sys::GucSource::PGC_S_SESSION);
    // SAFETY: Postgres copies both strings, and raises an error if either is not valid.
    unsafe { pg_sys::set_config_option(name, value, rights, source, action, true, 0, false) };
}

pub fn show(name: &str) -> String {
    // SAFETY: the look-up returns a valid string, or raises an error.
    unsafe { copy_c_string(pg_sys::GetConfigOption(c_string(name).as_ptr(), false, false)) }
        .unwrap_or_default()
}

/// None if there is no limit.
pub fn lock_timeout() -> Option<Duration> {
    // SAFETY: reads a setting that only this process's main thread touches.
    Some(millis(unsafe { pg_sys::LockTimeout })).filter(|timeout| !timeout.is_zero())
}

pub fn deadlock_timeout() -> Duration {
    // SAFETY: reads a setting that only this process's main thread touches.
    millis(unsafe { pg_sys::DeadlockTimeout })
}

fn millis(setting: i32) -> Duration {
    Duration::from_millis(setting.unsigned_abs().into())
}

/// Runs a user's code under these settings, and then undoes both them and any that the code set.
pub fn undoing_changes<T>(settings: &[(String, String)], work: impl FnOnce() -> T) -> T {
    let texts: Vec<_> =
        settings.iter().map(|(name, value)| (c_string(name), c_string(value))).collect();
    let settings = texts.iter().map(|(name, value)| (&**name, &**value));
    nested(settings, pg_sys::GucContext::PGC_USERSET, false, work)
}

/// Runs `work` under these settings. If it fails, the abort restores them.
pub(super) fn with<T>(settings: &[(&CStr, &CStr)], work: impl FnOnce() -> T) -> T {
    // Most settings already have the wanted value, and comparing costs less than setting and
    // restoring.
    // SAFETY: the look-up returns a valid string, which is compared at once, or raises an error.
    let differs = |&(name, value): &(&CStr, &CStr)| unsafe {
        CStr::from_ptr(pg_sys::GetConfigOption(name.as_ptr(), false, false)) != value
    };
    nested(settings.iter().copied().filter(differs), pg_sys::GucContext::PGC_SUSET, true, work)
}

fn nested<'s, T>(
    settings: impl Iterator<Item = (&'s CStr, &'s CStr)>,
    rights: pg_sys::GucContext::Type,
    keeps_changes: bool,
    work: impl FnOnce() -> T,
) -> T {
    // SAFETY: this is how a function's SET clause is applied, with strings that Postgres copies.
    unsafe {
        let level = pg_sys::NewGUCNestLevel();
        for (name, value) in settings {
            set(name, value, rights, pg_sys::GucAction::GUC_ACTION_SAVE);
        }
        let result = work();
        pg_sys::AtEOXact_GUC(keeps_changes, level);
        result
    }
}

/// Defines a switch for any session. A plan that was cached before it was turned on is made again.
pub fn define_for_planning(
    name: &'static CStr,
    description: &'static CStr,
    setting: &'static GucSetting<bool>,
) {
    #[pg_guard]
    unsafe extern "C-unwind" fn forget_plans(is_on: bool, _extra: *mut c_void) {
        if is_on {
            // SAFETY: this only marks plans as invalid, as Postgres's own hooks do at any time.
            unsafe { pg_sys::ResetPlanCache() }
        }
    }
    let (context, flags) = (GucContext::Userset, GucFlags::EXPLAIN);
    // SAFETY: the hook is guarded, and raises no error.
    unsafe {
        let hook = Some(forget_plans as _);
        GucRegistry::define_bool_guc_with_hooks(
            name,
            description,
            c"",
            setting,
            context,
            flags,
            None,
            hook,
            None,
        );
    }
}
