//! The work that keeps a cluster in order: repair, purge, folding, sweeps, migrations, and
//! reconciling a node's tables and indexes. This layer may use every other but `admin`.
//!
//! Work on documents goes through requests, in small steps that hold no transaction or lock open.
//! So the maintenance worker can run it slowly in the background, and a session can run the same
//! code at full speed for a user who asks.

mod catch_up;
pub mod fold;
pub mod indexes;
pub mod migrate;
pub mod purge;
pub mod repair;
pub mod search;
mod stream;
pub mod sweep;
pub mod tables;
pub mod tasks;
pub mod watermark;

use std::time::Duration;

use crate::cluster::error::Error;
use crate::ports::host::Host;

const MOST_TRIES: usize = 10;

/// How long work rests after each step, as a multiple of the time that the step took. A busy
/// cluster makes steps slower, and so gets longer rests.
#[derive(Clone, Copy, Debug)]
pub struct Pace(pub f64);

impl Pace {
    pub const AT_ONCE: Pace = Pace(0.0);
    /// For work that writes cause, and that has to keep up with them.
    pub const BRISK: Pace = Pace(4.0);
    /// Caps the rest, so that one step that was held up does not stop the work for long.
    const LONGEST_REST: Duration = Duration::from_secs(30);

    /// Runs `work`, and rests afterwards if it succeeded.
    pub async fn step<T>(
        self,
        host: &impl Host,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let began = host.now();
        let result = work.await?;
        host.sleep((host.now() - began).mul_f64(self.0).min(Pace::LONGEST_REST)).await;
        Ok(result)
    }

    fn at_least_brisk(self) -> Pace {
        Pace(self.0.min(Pace::BRISK.0))
    }
}

/// Runs `step`, which reads and then writes, and repeats it if its writes were refused because the
/// GC watermark moved on after the read. Other work moves the watermark at any time, and on an idle
/// cluster two rounds take milliseconds.
async fn afresh<T>(mut step: impl AsyncFnMut() -> Result<T, Error>) -> Result<T, Error> {
    for _ in 1..MOST_TRIES {
        match step().await {
            Err(Error::Outdated) => {}
            result => return result,
        }
    }
    step().await
}
