//! A hook that passes on the text of each `SELECT` in a REPEATABLE READ or SERIALIZABLE
//! transaction, which is how `pg_dump` runs its queries. `_PG_init` installs it for `txn::pg_dump`.
//! It always calls the previous hook, so that other extensions still see every query.

use std::ffi::CStr;
use std::sync::OnceLock;

use pgrx::{pg_guard, pg_sys};

use super::xact;

type Installed = (fn(&str), pg_sys::post_parse_analyze_hook_type);

static HOOKS: OnceLock<Installed> = OnceLock::new();

/// Installs the hook. An error that `listener` raises fails the query.
pub fn listen(listener: fn(&str)) {
    // SAFETY: this runs during preloading, when no other thread can touch the hook variable. The
    // library is never unloaded, so the function pointer stays valid.
    HOOKS.get_or_init(|| unsafe {
        (listener, (&raw mut pg_sys::post_parse_analyze_hook).replace(Some(after_analysis)))
    });
}

#[pg_guard]
unsafe extern "C-unwind" fn after_analysis(
    parser: *mut pg_sys::ParseState,
    query: *mut pg_sys::Query,
    jumble: *mut pg_sys::JumbleState,
) {
    let Some(&(listener, earlier)) = HOOKS.get() else { return };
    // SAFETY: Postgres passes a live parser and query. The previous hook gets the same arguments,
    // inside a guard because it may raise an error. The source text is null or a C string that
    // lives as long as the parser.
    unsafe {
        if let Some(earlier) = earlier {
            pg_sys::ffi::pg_guard_ffi_boundary(|| earlier(parser, query, jumble));
        }
        if xact::promises_isolation()
            && (*query).commandType == pg_sys::CmdType::CMD_SELECT
            && !(*parser).p_sourcetext.is_null()
            && let Ok(text) = CStr::from_ptr((*parser).p_sourcetext).to_str()
        {
            listener(text);
        }
    }
}
