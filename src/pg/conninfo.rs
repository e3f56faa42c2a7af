//! Parses connection strings with libpq, so that they mean exactly what they mean to libpq.
//! `api::address` and the link's dialling code call it.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr::null_mut;

use super::copy_c_string;

pub type Options = BTreeMap<String, String>;

/// The options that the string sets, or None if it does not parse. libpq's error message is
/// dropped, because it quotes the string, which may hold a password.
pub fn parse(conninfo: &CStr) -> Option<Options> {
    let mut options = Options::new();
    // SAFETY: libpq returns an array that ends in an entry with no keyword, or else null.
    // It is copied, and then freed as its documentation says.
    unsafe {
        let parsed = pq_sys::PQconninfoParse(conninfo.as_ptr(), null_mut());
        if parsed.is_null() {
            return None;
        }
        let mut entry = parsed;
        while let Some(keyword) = copy_c_string((*entry).keyword) {
            options.extend(copy_c_string((*entry).val).map(|value| (keyword, value)));
            entry = entry.add(1);
        }
        pq_sys::PQconninfoFree(parsed);
    }
    Some(options)
}
