//! Keeps Rust backtraces out of errors. `_PG_init` calls this once, while preloading.

use std::backtrace::Backtrace;
use std::env;

/// Under `RUST_BACKTRACE`, pgrx resolves a backtrace for each error that passes through Rust, which
/// is slow, and sends it to the client as the detail.
///
/// This library's copy of `std` reads the environment at its first capture, and never again. So the
/// server's other libraries and the programs that it runs still see what the operator has set.
pub fn turn_off() {
    const SWITCH: &str = "RUST_LIB_BACKTRACE";
    let before = env::var_os(SWITCH);
    // SAFETY: this runs during preloading, when no other thread can be reading the environment.
    unsafe {
        env::set_var(SWITCH, "0");
        drop(Backtrace::capture());
        match before {
            Some(value) => env::set_var(SWITCH, value),
            None => env::remove_var(SWITCH),
        }
    }
}
