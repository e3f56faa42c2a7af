//! Connection strings, read by libpq.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr::null_mut;

use super::copy_c_string;

pub type Options = BTreeMap<String, String>;

/// The options that the string sets, or libpq's complaint, which may quote the string.
pub fn parse(conninfo: &CStr) -> Result<Options, String> {
    let mut complaint = null_mut();
    let mut options = Options::new();
    // SAFETY: libpq returns an array that ends in an entry with no keyword, or else a message.
    // Each is copied, and then freed as its documentation says.
    unsafe {
        let parsed = pq_sys::PQconninfoParse(conninfo.as_ptr(), &raw mut complaint);
        if parsed.is_null() {
            let message = copy_c_string(complaint).unwrap_or_else(|| "out of memory".into());
            pq_sys::PQfreemem(complaint.cast());
            return Err(message.trim_end().into());
        }
        let mut entry = parsed;
        while let Some(keyword) = copy_c_string((*entry).keyword) {
            options.extend(copy_c_string((*entry).val).map(|value| (keyword, value)));
            entry = entry.add(1);
        }
        pq_sys::PQconninfoFree(parsed);
    }
    Ok(options)
}
