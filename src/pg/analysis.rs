//! The text of each query that a transaction with one snapshot is about to run, as `pg_dump`'s are.

use std::ffi::CStr;
use std::sync::OnceLock;

use pgrx::{pg_guard, pg_sys};

use super::xact;

type Installed = (fn(&str), pg_sys::post_parse_analyze_hook_type);

static HOOKS: OnceLock<Installed> = OnceLock::new();

/// An error that `listener` raises is the query's.
pub fn listen(listener: fn(&str)) {
    // SAFETY: the process has one thread, and the hook lives as long as it does.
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
    // SAFETY: the earlier hook gets what Postgres gave us, and may raise an error. The parser's text
    // is null or a string that lives as long as the parser does.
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
