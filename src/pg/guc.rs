//! Postgres's own settings.

use std::ffi::CStr;

use pgrx::pg_sys;

use super::{c_string, copy_c_string};

/// Makes an unknown setting under this prefix an error.
pub fn reserve_prefix(prefix: &CStr) {
    // SAFETY: Postgres copies the string.
    unsafe { pg_sys::MarkGUCPrefixReserved(prefix.as_ptr()) }
}

/// For the rest of this process, above what files, the database or the role say.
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

pub fn show(name: &str) -> String {
    // SAFETY: the look-up returns a valid string, or raises an error.
    unsafe { copy_c_string(pg_sys::GetConfigOption(c_string(name).as_ptr(), false, false)) }
        .unwrap_or_default()
}

/// Runs a user's code under these settings, and then undoes every setting that it made too.
pub fn undoing_changes<T>(settings: &[(String, String)], work: impl FnOnce() -> T) -> T {
    let texts: Vec<_> =
        settings.iter().map(|(name, value)| (c_string(name), c_string(value))).collect();
    nested(&texts.iter().map(|(name, value)| (&**name, &**value)).collect::<Vec<_>>(), false, work)
}

/// Runs `work` under these settings. If it fails, the abort restores them.
pub(super) fn with<T>(settings: &[(&CStr, &CStr)], work: impl FnOnce() -> T) -> T {
    nested(settings, true, work)
}

fn nested<T>(settings: &[(&CStr, &CStr)], keeps_changes: bool, work: impl FnOnce() -> T) -> T {
    // SAFETY: this is how a function's SET clause is applied, with strings that Postgres copies.
    unsafe {
        let level = pg_sys::NewGUCNestLevel();
        for (name, value) in settings {
            pg_sys::set_config_option(
                name.as_ptr(),
                value.as_ptr(),
                pg_sys::GucContext::PGC_USERSET,
                pg_sys::GucSource::PGC_S_SESSION,
                pg_sys::GucAction::GUC_ACTION_SAVE,
                true,
                0,
                false,
            );
        }
        let result = work();
        pg_sys::AtEOXact_GUC(keeps_changes, level);
        result
    }
}
