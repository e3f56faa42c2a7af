//! Lets tests on real servers set failpoints and scale fixed timers.
//!
//! Only the cargo feature `testing` compiles this, so no release has it. Even then it changes
//! nothing unless the harness in `pgrx-tests/` asks. Protocol code reaches it through its [`Host`].

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs, process};

use pgrx::PgSqlErrorCode::ERRCODE_INTERNAL_ERROR;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use ring_core::ports::host::{Host, TimerKind};

use super::error;

const POLL: Duration = Duration::from_millis(10);

static PATIENCE: GucSetting<f64> = GucSetting::<f64>::new(1.0);
static HEDGE: GucSetting<f64> = GucSetting::<f64>::new(1.0);
static PERIOD: GucSetting<f64> = GucSetting::<f64>::new(1.0);

/// The directory that has a folder for each failpoint that is set. Unlike a lock or a setting, a
/// folder can be made while the server is down, takes effect in every process at once, and is not
/// ended by `lock_timeout`.
static FAILPOINTS: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| env::var_os("PG_RING_FAILPOINTS").map(PathBuf::from));

/// Defines the timers' scale factors. Their prefix is not `ring`, so that a release build, which
/// lacks them, starts with the same configuration file.
pub fn define_settings() {
    for (name, factor) in [
        (c"ring_test.patience", &PATIENCE),
        (c"ring_test.hedge", &HEDGE),
        (c"ring_test.period", &PERIOD),
    ] {
        GucRegistry::define_float_guc(
            name,
            c"The factor by which a test scales timers of this kind.",
            c"",
            factor,
            0.01,
            1000.0,
            GucContext::Suset,
            GucFlags::NO_SHOW_ALL,
        );
    }
}

pub fn scaled(kind: TimerKind, usual: Duration) -> Duration {
    usual.mul_f64(match kind {
        TimerKind::Patience => PATIENCE.get(),
        TimerKind::Hedge => HEDGE.get(),
        TimerKind::Period => PERIOD.get(),
    })
}

/// Raises an error or waits, if a test has set this failpoint. A waiting task can be cancelled as
/// in any wait, and the process's other tasks go on.
pub async fn failpoint(host: &impl Host, name: &str) {
    if arrive("fail", name).is_some() {
        error::new(ERRCODE_INTERNAL_ERROR, format!("failpoint {name} is set")).raise();
    }
    if let Some(arrival) = arrive("hold", name) {
        while arrival.exists() {
            host.sleep(POLL).await;
        }
    }
}

/// Creates a file that tells the test which process has reached the failpoint, and returns its
/// path. None if the failpoint is not set.
fn arrive(action: &str, name: &str) -> Option<PathBuf> {
    let arrival = FAILPOINTS.as_ref()?.join(format!("{action}-{name}/{}", process::id()));
    fs::write(&arrival, "").ok().map(|()| arrival)
}
