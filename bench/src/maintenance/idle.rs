//! The CPU time that nodes take when they have no clients, and maintenance is at its defaults.

use std::thread;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use pgrx_tests::processes;

use super::Figures;
use super::collection::Collection;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Seconds for which idle nodes are watched.
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u64).range(1..=86_400))]
    idle_seconds: u64,
}

pub fn measure(docs: &Collection, options: &Options) -> Figures {
    docs.announce("idle");
    let cluster = docs.ring.cluster();
    let cpu_times = || -> Vec<Duration> {
        cluster.names().iter().map(|name| processes::cpu_time(cluster.server(name))).collect()
    };
    docs.wake();
    let (before, start) = (cpu_times(), Instant::now());
    thread::sleep(Duration::from_secs(options.idle_seconds));
    let (after, elapsed) = (cpu_times(), start.elapsed());
    docs.check();

    let percent =
        |(after, before): (Duration, Duration)| 100.0 * (after - before).div_duration_f64(elapsed);
    let shares: Vec<f64> = after.into_iter().zip(before).map(percent).collect();
    docs.announce(&format!("% of a core, by node: {shares:.2?}"));
    vec![("busiest idle node, % of a core", shares.into_iter().fold(0.0, f64::max))]
}
