//! A fake wall clock for each server, which tests set through `Cluster::set_clock`. The monotonic
//! clock stays real.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::installation::INSTALLATION;

/// The library built from `fake_clock.c`. A program that has it in `LD_PRELOAD` takes its wall
/// clock from the file that `PG_RING_CLOCK` names.
pub static FAKE_CLOCK: LazyLock<PathBuf> =
    LazyLock::new(|| INSTALLATION.build_library("fake_clock", include_str!("fake_clock.c")));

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
    /// Writes this setting to a clock's file. The file is changed in place, since processes have
    /// mapped it and would not see a replacement.
    pub fn write_to(self, path: &Path) {
        let setting = match self {
            Self::Real => 0,
            Self::OffsetSeconds(seconds) => 2 * seconds,
            Self::FrozenAt(time) => {
                let since_epoch = time.duration_since(UNIX_EPOCH).expect("a time after 1970");
                2 * since_epoch.as_secs().cast_signed() + 1
            }
        };
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let file = file.expect("open a clock's file");
        file.set_permissions(Permissions::from_mode(0o644)).expect("let the server read its clock");
        file.write_all_at(&setting.to_ne_bytes(), 0).expect("set a clock");
    }
}
