//! A wall clock for each server, through libfaketime. The monotonic clock stays real.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs};

use crate::installation::INSTALLATION;

static REAL_SELECT: LazyLock<PathBuf> =
    LazyLock::new(|| INSTALLATION.build_library("real_select", include_str!("real_select.c")));

/// What a server's wall clock shows.
#[derive(Clone, Copy, Debug)]
pub enum Clock {
    Real,
    /// Ahead of the real time by this many seconds; behind it if negative.
    OffsetSeconds(i64),
    /// Stopped at this whole second. PostgreSQL's own timers, such as `statement_timeout` and
    /// `pg_sleep`, follow the wall clock and so never end.
    FrozenAt(SystemTime),
}

impl Clock {
    /// The content of libfaketime's file.
    pub(crate) fn specification(self) -> String {
        match self {
            Self::Real => "+0".to_owned(),
            Self::OffsetSeconds(seconds) => format!("{seconds:+}"),
            Self::FrozenAt(time) => {
                let since_epoch = time.duration_since(UNIX_EPOCH).expect("a time after 1970");
                since_epoch.as_secs().to_string()
            }
        }
    }
}

/// Makes a program read `file` at each look at the clock, so that a change applies at once.
pub(crate) fn follow_file(command: &mut Command, file: &Path) {
    let library = env::var_os("PG_RING_LIBFAKETIME")
        .expect("PG_RING_LIBFAKETIME is not set: use `make test`, which finds the library");
    let libraries = env::join_paths([REAL_SELECT.as_os_str(), &library]);
    command
        .env("LD_PRELOAD", libraries.expect("paths without a colon"))
        .env("FAKETIME_TIMESTAMP_FILE", file)
        .env("FAKETIME_FMT", "%s")
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        .env("NO_FAKE_STAT", "1")
        .env("TZ", "UTC");
}

/// Removes what libfaketime leaves behind when a process does not exit by itself.
pub(crate) fn clean_up_after(process: u32) {
    for name in ["faketime_shm", "sem.faketime_sem"] {
        let _ = fs::remove_file(format!("/dev/shm/{name}_{process}"));
    }
}
